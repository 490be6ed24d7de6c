//! The extension on burn's CPU backend.

use super::{Buffers, Call, Counted, KvOps, Part, Rows, tiers_in_turn};
use crate::inputs::batched;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Flex, TensorMetadata};
use burn::tensor::{DType, Element, TensorData};
use half::{bf16, f16};
use turboquant_core::Side;
use turboquant_runtime::cpu::{CpuEngine, Memory, Tensors, View};
use turboquant_runtime::{Engine, Request, Step};

type FlexTensor = FloatTensor<Flex>;

/// Evaluates `$body` with `$memory` in the cache's element type.
macro_rules! with_memory {
    ($buffers:ident, |$memory:ident| $body:expr) => {
        match $buffers.exact.dtype() {
            DType::F16 => with_memory!(@as f16, $buffers, $memory, $body),
            DType::BF16 => with_memory!(@as bf16, $buffers, $memory, $body),
            _ => with_memory!(@as f32, $buffers, $memory, $body),
        }
    };
    (@as $element:ty, $buffers:ident, $memory:ident, $body:expr) => {{
        let $memory = Memory::<$element> { pages: $buffers.pages.storage_mut(), exact: $buffers.exact.storage_mut() };
        $body
    }};
}

impl KvOps for Flex {
    fn kv_append(
        mut buffers: Buffers<Self>,
        queries: FlexTensor,
        keys: FlexTensor,
        values: FlexTensor,
        call: Call,
        has_queries: bool,
    ) -> Buffers<Self> {
        run(&mut buffers, &call, has_queries.then_some(queries), [keys, values], None, None);
        buffers
    }

    fn kv_keep_queries(
        mut buffers: Buffers<Self>,
        queries: FlexTensor,
        call: Call,
    ) -> Buffers<Self> {
        let ((engine, request), queries) = (open(&call), queries.to_contiguous());
        with_memory!(buffers, |memory| engine.keep_queries(request, memory, view(&queries)));
        buffers
    }

    fn kv_attend(
        mut buffers: Buffers<Self>,
        mut output: FlexTensor,
        queries: FlexTensor,
        keys: FlexTensor,
        values: FlexTensor,
        call: Call,
    ) -> (Buffers<Self>, FlexTensor) {
        run(&mut buffers, &call, Some(queries), [keys, values], Some(&mut output), None);
        (buffers, output)
    }

    fn kv_partial(
        mut buffers: Buffers<Self>,
        mut output: FlexTensor,
        mut sums: FlexTensor,
        queries: FlexTensor,
        keys: FlexTensor,
        values: FlexTensor,
        call: Call,
    ) -> (Buffers<Self>, FlexTensor, FlexTensor) {
        run(&mut buffers, &call, Some(queries), [keys, values], Some(&mut output), Some(&mut sums));
        (buffers, output, sums)
    }

    fn kv_tiers(
        recent: Buffers<Self>,
        old: Buffers<Self>,
        output: FlexTensor,
        sums: FlexTensor,
        queries: FlexTensor,
        keys: FlexTensor,
        values: FlexTensor,
        calls: [Call; 2],
    ) -> (Buffers<Self>, Buffers<Self>, FlexTensor, FlexTensor) {
        tiers_in_turn([recent, old], [output, sums, queries, keys, values], calls)
    }

    fn kv_refill(mut buffers: Buffers<Self>, call: Call, behind: usize) -> Buffers<Self> {
        let (engine, request) = open(&call);
        with_memory!(buffers, |memory| engine.refill(request, memory, behind));
        buffers
    }

    fn kv_gather(mut buffers: Buffers<Self>, rows: Rows) -> (Buffers<Self>, FlexTensor) {
        let (all, size) = (bytes_of(&mut buffers, rows.part), 4 * rows.words);
        let mut words = vec![0u32; rows.ids.len() * rows.words];
        for (row, &id) in
            bytemuck::cast_slice_mut::<_, u8>(&mut words).chunks_exact_mut(size).zip(&rows.ids)
        {
            row.copy_from_slice(&all[id as usize * size..][..size]);
        }
        let count = words.len();
        (buffers, tensor(words, [count]))
    }

    fn kv_scatter(mut buffers: Buffers<Self>, words: FlexTensor, rows: Rows) -> Buffers<Self> {
        let (all, size) = (bytes_of(&mut buffers, rows.part), 4 * rows.words);
        for (row, &id) in
            bytemuck::cast_slice::<u32, u8>(elements(&words)).chunks_exact(size).zip(&rows.ids)
        {
            all[id as usize * size..][..size].copy_from_slice(row);
        }
        buffers
    }

    fn kv_dequantize(
        mut buffers: Buffers<Self>,
        mut output: FlexTensor,
        call: Call,
        side: Side,
        behind: usize,
        dims: [usize; 4],
    ) -> (Buffers<Self>, FlexTensor) {
        let (engine, request) = open(&call);
        with_memory!(buffers, |memory| engine.dequantize(
            request,
            memory,
            side,
            behind,
            View::new(output.storage_mut(), dims)
        ));
        (buffers, output)
    }

    fn kv_length(_: Buffers<Self>, _: Counted, _: usize) -> (Buffers<Self>, FlexTensor) {
        unreachable!("the host counts for the CPU")
    }

    fn kv_set_lengths(buffers: Buffers<Self>, _: Counted, _: Vec<usize>) -> Buffers<Self> {
        buffers
    }

    // There are no graphs here, and a shared tensor is copied when it is written.
    fn overwrite_floats(_: FlexTensor, source: FlexTensor) -> FlexTensor {
        source
    }

    fn overwrite_ints(_: FlexTensor, source: FlexTensor) -> FlexTensor {
        source
    }

    fn duplicate_floats(source: FlexTensor) -> FlexTensor {
        source
    }

    fn duplicate_ints(source: FlexTensor) -> FlexTensor {
        source
    }
}

fn bytes_of(buffers: &mut Buffers<Flex>, part: Part) -> &mut [u8] {
    match (part, buffers.exact.dtype()) {
        (Part::Pages, _) => bytemuck::cast_slice_mut(buffers.pages.storage_mut::<u32>()),
        (_, DType::F16) => bytemuck::cast_slice_mut(buffers.exact.storage_mut::<f16>()),
        (_, DType::BF16) => bytemuck::cast_slice_mut(buffers.exact.storage_mut::<bf16>()),
        _ => bytemuck::cast_slice_mut(buffers.exact.storage_mut::<f32>()),
    }
}

fn open(call: &Call) -> (&CpuEngine, &Request) {
    let (Engine::Cpu(engine), Step::Cpu(request)) = (&*call.layer.engine, &call.step) else {
        unreachable!("a cache's engine is its device's")
    };
    (engine, request)
}

fn run(
    buffers: &mut Buffers<Flex>,
    call: &Call,
    queries: Option<FlexTensor>,
    chunk: [FlexTensor; 2],
    output: Option<&mut FlexTensor>,
    sums: Option<&mut FlexTensor>,
) {
    let ((engine, request), queries) = (open(call), queries.map(|queries| queries.to_contiguous()));
    let chunk = request.operation.has_chunk().then(|| chunk.map(|side| side.to_contiguous()));
    with_memory!(buffers, |memory| {
        let tensors = Tensors {
            queries: queries.as_ref().map(view),
            chunk: chunk.as_ref().map(|sides| sides.each_ref().map(view)),
            output: output.map(view_mut),
            log_sum_exp: sums.map(view_mut),
        };
        engine.run(request, memory, tensors, &call.layer.softmax)
    })
}

fn elements<E: Element + bytemuck::Pod>(tensor: &FlexTensor) -> &[E] {
    tensor.as_slice().expect("the tensor is contiguous, and of the cache's dtype")
}

fn view<E: Element + bytemuck::Pod>(tensor: &FlexTensor) -> View<&[E]> {
    View {
        data: elements(tensor),
        dims: batched(&tensor.shape()),
        is_token_major: tensor.shape().len() == 3,
    }
}

/// Of a new tensor, which is all of its storage.
fn view_mut<E: Element + bytemuck::Pod>(tensor: &mut FlexTensor) -> View<&mut [E]> {
    let shape = tensor.shape();
    View { data: tensor.storage_mut(), dims: batched(&shape), is_token_major: shape.len() == 3 }
}

fn tensor<E: Element, const D: usize>(data: Vec<E>, dims: [usize; D]) -> FlexTensor {
    FlexTensor::from_data(TensorData::new(data, dims))
}
