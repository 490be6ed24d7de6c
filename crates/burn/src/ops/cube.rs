//! The extension on burn's CubeCL backend.

use super::{Buffers, Call, Counted, KvOps, Part, Rows};
use crate::inputs::{batched, precision_of};
use crate::layer::Layer;
use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn::tensor::DType;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::untile;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use cubecl::std::tensor::copy_into;
use turboquant_core::{Precision, Side};
use turboquant_kernels::{
    Attention, CacheBuffers, Chunk, DeviceStep, DeviceTensor, Kernels, Tier, run_tiers,
};
use turboquant_runtime::{Engine, Step};

const CHECKED: &str = "the arguments were checked before the operation was registered";

impl KvOps for CubeBackend {
    fn kv_append(
        buffers: Buffers<Self>,
        queries: CubeTensor,
        keys: CubeTensor,
        values: CubeTensor,
        call: Call,
        has_queries: bool,
    ) -> Buffers<Self> {
        let (kernels, step, cache) = open(&buffers, &call);
        let chunk = Chunk {
            keys: view(keys),
            values: view(values),
            queries: has_queries.then(|| view(queries)),
        };
        kernels.run(step, &cache, Some(&chunk), None).expect(CHECKED);
        buffers
    }

    fn kv_keep_queries(buffers: Buffers<Self>, queries: CubeTensor, call: Call) -> Buffers<Self> {
        let (kernels, step, cache) = open(&buffers, &call);
        kernels.keep_queries(step, &cache, &view(queries)).expect(CHECKED);
        buffers
    }

    fn kv_attend(
        buffers: Buffers<Self>,
        output: CubeTensor,
        queries: CubeTensor,
        keys: CubeTensor,
        values: CubeTensor,
        call: Call,
    ) -> (Buffers<Self>, CubeTensor) {
        attend(&buffers, &call, [queries, keys, values], &output, None);
        (buffers, output)
    }

    fn kv_partial(
        buffers: Buffers<Self>,
        output: CubeTensor,
        sums: CubeTensor,
        queries: CubeTensor,
        keys: CubeTensor,
        values: CubeTensor,
        call: Call,
    ) -> (Buffers<Self>, CubeTensor, CubeTensor) {
        attend(&buffers, &call, [queries, keys, values], &output, Some(&sums));
        (buffers, output, sums)
    }

    fn kv_tiers(
        recent: Buffers<Self>,
        old: Buffers<Self>,
        output: CubeTensor,
        sums: CubeTensor,
        queries: CubeTensor,
        keys: CubeTensor,
        values: CubeTensor,
        calls: [Call; 2],
    ) -> (Buffers<Self>, Buffers<Self>, CubeTensor, CubeTensor) {
        let (chunk, attention) =
            tensors_of(&calls[0], [queries, keys, values], &output, Some(&sums));
        let opened = [open(&recent, &calls[0]), open(&old, &calls[1])];
        let tiers = opened.each_ref().map(|(kernels, step, cache)| Tier { kernels, step, cache });
        run_tiers(tiers, chunk.as_ref(), &attention).expect(CHECKED);
        (recent, old, output, sums)
    }

    fn kv_refill(buffers: Buffers<Self>, call: Call, behind: usize) -> Buffers<Self> {
        let (kernels, step, cache) = open(&buffers, &call);
        kernels.refill(step, &cache, behind).expect(CHECKED);
        buffers
    }

    fn kv_gather(buffers: Buffers<Self>, rows: Rows) -> (Buffers<Self>, CubeTensor) {
        let CubeTensor { client, device, .. } = buffers.pages.clone();
        let words = empty_device_contiguous_dtype(
            client,
            device,
            [rows.ids.len() * rows.words].into(),
            DType::U32,
        );
        kernels(&rows.layer).gather(rows_of(&buffers, &rows), &words.handle).expect(CHECKED);
        (buffers, words)
    }

    fn kv_scatter(buffers: Buffers<Self>, words: CubeTensor, rows: Rows) -> Buffers<Self> {
        kernels(&rows.layer).scatter(rows_of(&buffers, &rows), &words.handle).expect(CHECKED);
        buffers
    }

    fn kv_dequantize(
        buffers: Buffers<Self>,
        output: CubeTensor,
        call: Call,
        side: Side,
        behind: usize,
        dims: [usize; 4],
    ) -> (Buffers<Self>, CubeTensor) {
        let (kernels, step, cache) = open(&buffers, &call);
        let dense =
            DeviceTensor::contiguous(output.handle.clone(), dims, cache.precision).expect(CHECKED);
        kernels.dequantize(step, &cache, side, behind, &dense).expect(CHECKED);
        (buffers, output)
    }

    fn kv_length(
        buffers: Buffers<Self>,
        counted: Counted,
        sequence: usize,
    ) -> (Buffers<Self>, CubeTensor) {
        let CubeTensor { client, device, .. } = buffers.pages.clone();
        let lengths = counted.pages.lengths().expect("a GPU counts");
        let length = empty_device_contiguous_dtype(client, device, [1].into(), DType::U32);
        kernels(&counted.layer)
            .copy_word(lengths, sequence * counted.layer.layout().kv_heads(), &length.handle)
            .expect(CHECKED);
        (buffers, length)
    }

    fn kv_set_lengths(
        buffers: Buffers<Self>,
        counted: Counted,
        lengths: Vec<usize>,
    ) -> Buffers<Self> {
        counted.pages.set_lengths(&counted.layer.engine, &lengths);
        buffers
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
    let buffer = if rows.part == Part::Pages { &buffers.pages } else { &buffers.exact };
    turboquant_kernels::Rows { buffer: &buffer.handle, ids: &rows.ids, words: rows.words }
}

fn kernels(layer: &Layer) -> &Kernels {
    let Engine::Gpu(gpu) = &*layer.engine else { unreachable!("a cache's engine is its device's") };
    &gpu.kernels
}

/// The buffers are written in place without asking `can_mut`. They are never shared, but a launch
/// still queued, or one from another thread, can make them look so.
fn open<'a>(
    buffers: &Buffers<CubeBackend>,
    call: &'a Call,
) -> (&'a Kernels, &'a DeviceStep, CacheBuffers) {
    let Buffers { pages, exact } = buffers;
    (
        kernels(&call.layer),
        step_of(call),
        CacheBuffers {
            pages: pages.handle.clone(),
            exact: exact.handle.clone(),
            precision: precision(exact),
        },
    )
}

fn attend(
    buffers: &Buffers<CubeBackend>,
    call: &Call,
    inputs: [CubeTensor; 3],
    output: &CubeTensor,
    sums: Option<&CubeTensor>,
) {
    let ((kernels, step, cache), (chunk, attention)) =
        (open(buffers, call), tensors_of(call, inputs, output, sums));
    kernels.run(step, &cache, chunk.as_ref(), Some(&attention)).expect(CHECKED);
}

fn tensors_of(
    call: &Call,
    [queries, keys, values]: [CubeTensor; 3],
    output: &CubeTensor,
    sums: Option<&CubeTensor>,
) -> (Option<Chunk>, Attention) {
    let softmax = &call.layer.softmax;
    let mut attention = Attention::new(view(queries), view(output.clone()), softmax.scale);
    (attention.sparse_values, attention.soft_cap) = (softmax.sparse_values, softmax.soft_cap);
    attention.sink_logits = call.layer.sinks_on_gpu.clone();
    attention.log_sum_exp = sums.cloned().map(view);
    let chunk = || Chunk {
        keys: view(keys),
        values: view(values),
        queries: Some(attention.queries.clone()),
    };
    (step_of(call).operation().has_chunk().then(chunk), attention)
}

fn step_of(call: &Call) -> &DeviceStep {
    let Step::Gpu(step) = &call.step else { unreachable!("a step is its engine's") };
    step
}

fn precision(tensor: &CubeTensor) -> Precision {
    precision_of(tensor.dtype).expect(CHECKED)
}

fn view(tensor: CubeTensor) -> DeviceTensor {
    let tensor = untile(tensor);
    let (dims, strides) = (batched(&tensor.shape()), batched(tensor.meta.strides()));
    DeviceTensor::new(tensor.handle.clone(), dims, strides, precision(&tensor)).expect(CHECKED)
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
