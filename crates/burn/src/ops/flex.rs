//! The extension on burn's CPU backend.

use super::{Attention, Buffers, Context, KvOps};
use crate::engine::Engine;
use burn::backend::tensor::FloatTensor;
use burn::backend::{Flex, TensorMetadata};
use burn::tensor::{DType, Element, TensorData};
use half::{bf16, f16};
use turboquant_core::{Side, cpu};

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
        let $cache = &mut cpu::Buffers::<$E> {
            pool: $buffers.pool.storage_mut(),
            exact: $buffers.exact.storage_mut(),
            lengths: $buffers.lengths.storage_mut(),
            table: &$context.table,
        };
        $body
    }};
}

impl KvOps for Flex {
    fn kv_append(
        mut buffers: Buffers<Self>,
        keys: FlexTensor,
        values: FlexTensor,
        context: Context,
    ) -> Buffers<Self> {
        let (keys, values) = (keys.to_contiguous(), values.to_contiguous());
        with_cache!(buffers, context, |engine, cache: E| engine
            .append(cache, chunk(&keys, &values)));
        buffers
    }

    fn kv_forward(
        mut buffers: Buffers<Self>,
        queries: FlexTensor,
        keys: FlexTensor,
        values: FlexTensor,
        context: Context,
        attention: Attention,
    ) -> (Buffers<Self>, FlexTensor) {
        let [queries, keys, values] = [queries, keys, values].map(|tensor| tensor.to_contiguous());
        let output = with_cache!(buffers, context, |engine, cache: E| {
            let output =
                engine.forward(cache, chunk(&keys, &values), queries_of(&queries, attention));
            tensor(output, attention.output_dims(&queries.shape()))
        });
        (buffers, output)
    }

    fn kv_attend(
        mut buffers: Buffers<Self>,
        queries: FlexTensor,
        context: Context,
        attention: Attention,
    ) -> (Buffers<Self>, FlexTensor) {
        let queries = queries.to_contiguous();
        let output = with_cache!(buffers, context, |engine, cache: E| {
            tensor(
                engine.attend(cache, queries_of(&queries, attention)),
                attention.output_dims(&queries.shape()),
            )
        });
        (buffers, output)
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
    cpu::Chunk { keys: elements(keys), values: elements(values), tokens: keys.shape()[2] }
}

fn queries_of<E: Element + bytemuck::Pod>(
    queries: &FlexTensor,
    attention: Attention,
) -> cpu::Queries<'_, E> {
    let mut queries =
        cpu::Queries::new(elements(queries), attention.workload.queries, attention.scale);
    queries.sparse_values = attention.sparse_values;
    queries
}

fn tensor<E: Element>(data: Vec<E>, dims: [usize; 4]) -> FlexTensor {
    FlexTensor::from_data(TensorData::new(data, dims))
}
