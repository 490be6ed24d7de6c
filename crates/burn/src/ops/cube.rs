//! The extension on burn's CubeCL backend.

use super::{Attention, Buffers, Context, KvOps, Part, Rows};
use crate::engine::{Engine, Listed, Plan};
use crate::gpu::GpuEngine;
use crate::inputs::precision_of;
use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::untile;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use cubecl::std::tensor::copy_into;
use std::ops::Range;
use turboquant_core::{Format, Masking, Precision, Side};
use turboquant_kernels::{
    AttentionPlan, CacheHandles, Chunk, DeviceCache, DeviceTensor, Kernels, Queries,
};

const CHECKED: &str = "the arguments were checked before the operation was registered";

impl KvOps for CubeBackend {
    fn kv_append(
        buffers: Buffers<Self>,
        queries: CubeTensor,
        keys: CubeTensor,
        values: CubeTensor,
        context: Context,
        has_queries: bool,
    ) -> Buffers<Self> {
        let (kernels, mut cache) = open(&buffers, &context);
        let mut chunk = chunk(keys, values, &context);
        chunk.queries = has_queries.then(|| view(queries));
        kernels.append(&mut cache, &chunk).expect(CHECKED);
        buffers
    }

    fn kv_keep_queries(
        buffers: Buffers<Self>,
        queries: CubeTensor,
        context: Context,
    ) -> Buffers<Self> {
        let (kernels, mut cache) = open(&buffers, &context);
        kernels.keep_queries(&mut cache, &view(queries)).expect(CHECKED);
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
        let (queries, plan) = planned(queries, attention, &context);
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
        let (queries, plan) = planned(queries, attention, &context);
        with_output(buffers, kernels.attend(&cache, &queries, plan).expect(CHECKED))
    }

    fn kv_partial(
        buffers: Buffers<Self>,
        queries: CubeTensor,
        keys: CubeTensor,
        values: CubeTensor,
        context: Context,
        attention: Attention,
    ) -> (Buffers<Self>, CubeTensor, CubeTensor) {
        let (kernels, mut cache) = open(&buffers, &context);
        let sums = empty_like(&buffers.exact, attention.sum_dims(&queries.shape()), DType::F32);
        let (mut queries, plan) = planned(queries, attention, &context);
        queries.log_sum_exp = Some(view(sums.clone()));
        let output = match queries.masking {
            Masking::Causal => {
                kernels.forward(&mut cache, &chunk(keys, values, &context), &queries, plan)
            }
            Masking::Full => kernels.attend(&cache, &queries, plan),
        };
        let (buffers, output) = with_output(buffers, output.expect(CHECKED));
        (buffers, output, sums)
    }

    fn kv_refill(
        buffers: Buffers<Self>,
        context: Context,
        positions: Range<usize>,
    ) -> Buffers<Self> {
        let (kernels, mut cache) = open(&buffers, &context);
        kernels.refill(&mut cache, positions).expect(CHECKED);
        buffers
    }

    fn kv_gather(buffers: Buffers<Self>, rows: Rows) -> (Buffers<Self>, CubeTensor) {
        let words = empty_like(&buffers.pool, [rows.ids.len() * rows.words], DType::U32);
        engine(&rows.engine)
            .kernels
            .gather(rows_of(&buffers, &rows), &words.handle)
            .expect(CHECKED);
        (buffers, words)
    }

    fn kv_scatter(buffers: Buffers<Self>, words: CubeTensor, rows: Rows) -> Buffers<Self> {
        engine(&rows.engine)
            .kernels
            .scatter(rows_of(&buffers, &rows), &words.handle)
            .expect(CHECKED);
        buffers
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

fn rows_of<'a>(buffers: &'a Buffers<CubeBackend>, rows: &'a Rows) -> turboquant_kernels::Rows<'a> {
    let buffer = if rows.part == Part::Pages { &buffers.pool } else { &buffers.exact };
    turboquant_kernels::Rows { buffer: &buffer.handle, ids: &rows.ids, words: rows.words }
}

/// A contiguous tensor on the same device.
fn empty_like<const D: usize>(other: &CubeTensor, dims: [usize; D], dtype: DType) -> CubeTensor {
    empty_device_contiguous_dtype(other.client.clone(), other.device.clone(), dims.into(), dtype)
}

fn engine(engine: &Engine) -> &GpuEngine {
    let Engine::Gpu(gpu) = engine else { unreachable!("a cache's engine is its device's") };
    gpu
}

fn chunk(keys: CubeTensor, values: CubeTensor, context: &Context) -> Chunk {
    let mut chunk = Chunk::new(view(keys), view(values));
    let [sequences, _, tokens, _] = chunk.keys.dims();
    if tokens > Format::SPARE_TOKENS {
        chunk.plan = engine(&context.engine).planner.store(sequences, tokens).plan;
    }
    chunk
}

/// The buffers are written in place without asking `can_mut`. They are never shared, but a launch
/// still queued, or one from another thread, can make them look so.
fn open<'a>(buffers: &Buffers<CubeBackend>, context: &'a Context) -> (&'a Kernels, DeviceCache) {
    let gpu = engine(&context.engine);
    let (lengths, table) = match context.listed.as_deref() {
        Some(Listed::Gpu { lengths, table }) => (lengths, table),
        _ => (&buffers.lengths.handle, &buffers.table.handle),
    };
    let handles = CacheHandles {
        pool: buffers.pool.handle.clone(),
        exact: buffers.exact.handle.clone(),
        lengths: lengths.clone(),
        table: table.clone(),
    };
    // SAFETY: the buffers were made for this layout, after `check_cache`. A cache's own lengths have
    // been written only by the kernels since they were zero. Listed ones come with their table from
    // the pool's ledger, whose pages and slots are those of these buffers.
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

fn planned(
    queries: CubeTensor,
    attention: Attention,
    context: &Context,
) -> (Queries, AttentionPlan) {
    let Plan::Gpu(plan, split_table) = attention.plan else {
        unreachable!("a plan is its engine's")
    };
    let mut queries =
        Queries::new(view(queries), attention.workload.queries.masking, attention.scale);
    (queries.sparse_values, queries.soft_cap) = (attention.sparse_values, attention.soft_cap);
    queries.split_table = split_table;
    queries.sink_logits = context.sink_logits.as_ref().and_then(|logits| logits.on_gpu.clone());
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
