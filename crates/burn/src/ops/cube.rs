//! The extension on burn's CubeCL backend.

use super::{Attention, Buffers, Context, KvOps};
use crate::engine::{Engine, Plan};
use crate::gpu::GpuEngine;
use crate::inputs::precision_of;
use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::untile;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use cubecl::std::tensor::copy_into;
use turboquant_core::{Format, Precision, Side};
use turboquant_kernels::{
    AttentionPlan, CacheHandles, Chunk, DeviceCache, DeviceTensor, Kernels, Queries,
};

const CHECKED: &str = "the arguments were checked before the operation was registered";

impl KvOps for CubeBackend {
    fn kv_append(
        buffers: Buffers<Self>,
        keys: CubeTensor,
        values: CubeTensor,
        context: Context,
    ) -> Buffers<Self> {
        let (kernels, mut cache) = open(&buffers, &context);
        kernels.append(&mut cache, &chunk(keys, values, &context)).expect(CHECKED);
        buffers
    }

    fn kv_forward(
        buffers: Buffers<Self>,
        queries: CubeTensor,
        keys: CubeTensor,
        values: CubeTensor,
        context: Context,
        attention: Attention,
    ) -> (Buffers<Self>, CubeTensor) {
        let (kernels, mut cache) = open(&buffers, &context);
        let (queries, plan) = planned(queries, attention);
        let chunk = chunk(keys, values, &context);
        with_output(buffers, kernels.forward(&mut cache, &chunk, &queries, plan).expect(CHECKED))
    }

    fn kv_attend(
        buffers: Buffers<Self>,
        queries: CubeTensor,
        context: Context,
        attention: Attention,
    ) -> (Buffers<Self>, CubeTensor) {
        let (kernels, cache) = open(&buffers, &context);
        let (queries, plan) = planned(queries, attention);
        with_output(buffers, kernels.attend(&cache, &queries, plan).expect(CHECKED))
    }

    fn kv_dequantize(
        buffers: Buffers<Self>,
        context: Context,
        side: Side,
        first: usize,
        dims: [usize; 4],
    ) -> (Buffers<Self>, CubeTensor) {
        let (kernels, cache) = open(&buffers, &context);
        with_output(
            buffers,
            kernels.dequantize(&cache, side, first..first + dims[2]).expect(CHECKED),
        )
    }

    fn kv_length(buffers: Buffers<Self>) -> (Buffers<Self>, CubeTensor) {
        let CubeTensor { client, device, handle, dtype, .. } = buffers.lengths.clone();
        (buffers, duplicate(CubeTensor::new_contiguous(client, device, [1].into(), handle, dtype)))
    }

    fn overwrite_floats(target: CubeTensor, source: CubeTensor) -> CubeTensor {
        overwrite(target, source)
    }

    fn overwrite_ints(target: CubeTensor, source: CubeTensor) -> CubeTensor {
        overwrite(target, source)
    }

    fn duplicate_floats(source: CubeTensor) -> CubeTensor {
        duplicate(source)
    }

    fn duplicate_ints(source: CubeTensor) -> CubeTensor {
        duplicate(source)
    }
}

fn engine(context: &Context) -> &GpuEngine {
    let Engine::Gpu(gpu) = &*context.engine else {
        unreachable!("a cache's engine is its device's")
    };
    gpu
}

fn chunk(keys: CubeTensor, values: CubeTensor, context: &Context) -> Chunk {
    let mut chunk = Chunk::new(view(keys), view(values));
    let [sequences, _, tokens, _] = chunk.keys.dims();
    if tokens > Format::SPARE_TOKENS {
        chunk.plan = engine(context).planner.store(sequences, tokens).plan;
    }
    chunk
}

/// The buffers are written in place without asking `can_mut`. They are never shared, but a launch
/// still queued, or one from another thread, can make them look so.
fn open<'a>(buffers: &Buffers<CubeBackend>, context: &'a Context) -> (&'a Kernels, DeviceCache) {
    let gpu = engine(context);
    let handles = CacheHandles {
        pool: buffers.pool.handle.clone(),
        exact: buffers.exact.handle.clone(),
        lengths: buffers.lengths.handle.clone(),
        table: buffers.table.handle.clone(),
    };
    // SAFETY: `Storage` made these four for this layout and table, after `check_cache`, and only
    // the kernels have written the lengths since they were zero.
    let cache = unsafe {
        DeviceCache::from_handles(
            handles,
            gpu.kernels.layout(),
            &context.table,
            precision(&buffers.exact),
        )
    };
    (&gpu.kernels, cache)
}

fn precision(tensor: &CubeTensor) -> Precision {
    precision_of(tensor.dtype).expect(CHECKED)
}

fn view(tensor: CubeTensor) -> DeviceTensor {
    let tensor = untile(tensor);
    let strides = std::array::from_fn(|axis| tensor.meta.strides()[axis]);
    DeviceTensor::new(tensor.handle.clone(), tensor.shape().dims(), strides, precision(&tensor))
        .expect(CHECKED)
}

fn planned(queries: CubeTensor, attention: Attention) -> (Queries, AttentionPlan) {
    let Plan::Gpu(plan) = attention.plan else { unreachable!("a plan is its engine's") };
    let mut queries =
        Queries::new(view(queries), attention.workload.queries.masking, attention.scale);
    queries.sparse_values = attention.sparse_values;
    (queries, plan)
}

fn overwrite(target: CubeTensor, source: CubeTensor) -> CubeTensor {
    let element = dtype_to_storage_type(target.dtype);
    copy_into(&target.client, untile(source).binding(), target.clone().binding(), element);
    target
}

fn duplicate(source: CubeTensor) -> CubeTensor {
    let CubeTensor { client, device, dtype, .. } = source.clone();
    overwrite(empty_device_contiguous_dtype(client, device, source.shape(), dtype), source)
}

fn with_output(
    buffers: Buffers<CubeBackend>,
    output: DeviceTensor,
) -> (Buffers<CubeBackend>, CubeTensor) {
    let CubeTensor { client, device, dtype, .. } = &buffers.exact;
    let output = CubeTensor::new_contiguous(
        client.clone(),
        device.clone(),
        output.dims().into(),
        output.handle().clone(),
        *dtype,
    );
    (buffers, output)
}
