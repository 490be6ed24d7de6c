//! The extension on burn's CPU backend.

use super::{Attention, Buffers, Context, KvOps, Part, Rows};
use crate::engine::{Engine, Listed};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Flex, TensorMetadata};
use burn::tensor::{DType, Element, TensorData};
use half::{bf16, f16};
use std::ops::Range;
use turboquant_core::{Masking, Side, cpu};

type FlexTensor = FloatTensor<Flex>;

/// Evaluates `$body` with `$E` as the cache's element type, and `$cache` as its memory.
macro_rules! with_cache {
    ($buffers:ident, $context:ident, |$engine:ident, $cache:ident: $E:ident| $body:expr) => {
        match $buffers.exact.dtype() {
            DType::F16 => with_cache!(@as f16, $buffers, $context, $engine, $cache, $E, $body),
            DType::BF16 => with_cache!(@as bf16, $buffers, $context, $engine, $cache, $E, $body),
            _ => with_cache!(@as f32, $buffers, $context, $engine, $cache, $E, $body),
        }
    };
    (@as $element:ty, $buffers:ident, $context:ident, $engine:ident, $cache:ident, $E:ident, $body:expr) => {{
        type $E = $element;
        let $engine = engine(&$context);
        let mut listed = listed_lengths(&$context);
        let $cache = &mut cpu::Buffers::<$E> {
            pool: $buffers.pool.storage_mut(),
            exact: $buffers.exact.storage_mut(),
            lengths: listed.as_deref_mut().unwrap_or($buffers.lengths.storage_mut()),
            table: &$context.table,
        };
        $body
    }};
}

impl KvOps for Flex {
    fn kv_append(
        mut buffers: Buffers<Self>,
        queries: FlexTensor,
        keys: FlexTensor,
        values: FlexTensor,
        context: Context,
        has_queries: bool,
    ) -> Buffers<Self> {
        let (keys, values) = (keys.to_contiguous(), values.to_contiguous());
        let queries = has_queries.then(|| queries.to_contiguous());
        with_cache!(buffers, context, |engine, cache: E| {
            let queries = queries.as_ref().map_or(&[][..], elements);
            engine.append(cache, cpu::Chunk { queries, ..chunk(&keys, &values) })
        });
        buffers
    }

    fn kv_keep_queries(
        mut buffers: Buffers<Self>,
        queries: FlexTensor,
        context: Context,
    ) -> Buffers<Self> {
        let queries = queries.to_contiguous();
        with_cache!(buffers, context, |engine, cache: E| engine.keep_queries(
            cache,
            elements(&queries),
            queries.shape()[2]
        ));
        buffers
    }

    fn kv_forward(
        buffers: Buffers<Self>,
        queries: FlexTensor,
        keys: FlexTensor,
        values: FlexTensor,
        context: Context,
        attention: Attention,
    ) -> (Buffers<Self>, FlexTensor) {
        let (buffers, output, _) =
            Self::kv_partial(buffers, queries, keys, values, context, attention);
        (buffers, output)
    }

    fn kv_attend(
        buffers: Buffers<Self>,
        queries: FlexTensor,
        context: Context,
        attention: Attention,
    ) -> (Buffers<Self>, FlexTensor) {
        Self::kv_forward(buffers, queries.clone(), queries.clone(), queries, context, attention)
    }

    fn kv_partial(
        mut buffers: Buffers<Self>,
        queries: FlexTensor,
        keys: FlexTensor,
        values: FlexTensor,
        context: Context,
        attention: Attention,
    ) -> (Buffers<Self>, FlexTensor, FlexTensor) {
        let (shape, queries) = (queries.shape(), queries.to_contiguous());
        let (output, sums) = with_cache!(buffers, context, |engine, cache: E| {
            let queries = queries_of(&queries, &attention, &context);
            let attended = match queries.shape.masking {
                Masking::Causal => engine.forward(
                    cache,
                    chunk(&keys.to_contiguous(), &values.to_contiguous()),
                    queries,
                ),
                Masking::Full => engine.attend(cache, queries),
            };
            (tensor(attended.output, attention.output_dims(&shape)), attended.log_sum_exp)
        });
        (buffers, output, tensor(sums, attention.sum_dims(&shape)))
    }

    fn kv_refill(
        mut buffers: Buffers<Self>,
        context: Context,
        positions: Range<usize>,
    ) -> Buffers<Self> {
        with_cache!(buffers, context, |engine, cache: E| engine.refill(cache, positions));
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
        context: Context,
        side: Side,
        first: usize,
        dims: [usize; 4],
    ) -> (Buffers<Self>, FlexTensor) {
        let output = with_cache!(buffers, context, |engine, cache: E| tensor(
            engine.dequantize(cache, side, first..first + dims[2]),
            dims
        ));
        (buffers, output)
    }

    fn kv_length(buffers: Buffers<Self>) -> (Buffers<Self>, FlexTensor) {
        let length = elements::<u32>(&buffers.lengths)[0];
        (buffers, FlexTensor::from_data(TensorData::from([length])))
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

/// A copy, since a pool counts its own tokens.
fn listed_lengths(context: &Context) -> Option<Vec<u32>> {
    match context.listed.as_deref() {
        Some(Listed::Cpu { lengths }) => Some(lengths.clone()),
        _ => None,
    }
}

fn bytes_of(buffers: &mut Buffers<Flex>, part: Part) -> &mut [u8] {
    match (part, buffers.exact.dtype()) {
        (Part::Pages, _) => bytemuck::cast_slice_mut(buffers.pool.storage_mut::<u32>()),
        (_, DType::F16) => bytemuck::cast_slice_mut(buffers.exact.storage_mut::<f16>()),
        (_, DType::BF16) => bytemuck::cast_slice_mut(buffers.exact.storage_mut::<bf16>()),
        _ => bytemuck::cast_slice_mut(buffers.exact.storage_mut::<f32>()),
    }
}

fn engine(context: &Context) -> &cpu::Engine {
    match &*context.engine {
        Engine::Cpu(engine) => engine,
        #[cfg(feature = "cube")]
        Engine::Gpu(_) => unreachable!("a cache's engine is its device's"),
    }
}

fn elements<E: Element + bytemuck::Pod>(tensor: &FlexTensor) -> &[E] {
    tensor.as_slice().expect("the tensor is contiguous, and of the cache's dtype")
}

fn chunk<'a, E: Element + bytemuck::Pod>(
    keys: &'a FlexTensor,
    values: &'a FlexTensor,
) -> cpu::Chunk<'a, E> {
    cpu::Chunk {
        keys: elements(keys),
        values: elements(values),
        queries: &[],
        tokens: keys.shape()[2],
    }
}

fn queries_of<'a, E: Element + bytemuck::Pod>(
    queries: &'a FlexTensor,
    attention: &Attention,
    context: &'a Context,
) -> cpu::Queries<'a, E> {
    let mut queries =
        cpu::Queries::new(elements(queries), attention.workload.queries, attention.scale);
    (queries.sparse_values, queries.soft_cap) = (attention.sparse_values, attention.soft_cap);
    queries.sink_logits = context.sink_logits.as_ref().map(|logits| &*logits.on_host);
    queries
}

fn tensor<E: Element, const D: usize>(data: Vec<E>, dims: [usize; D]) -> FlexTensor {
    FlexTensor::from_data(TensorData::new(data, dims))
}
