//! The CPU engine as a subject of the cases.

use super::{Cache, Failure, HostTensor, Setup, Subject, Tolerance};
use crate::cpu::{Attended, Buffers, Chunk, Engine, Queries};
use crate::{Element, Masking, Precision, QueryShape, Side};
use half::{bf16, f16};

/// The CPU engine.
#[derive(Clone, Copy, Debug)]
pub struct CpuSubject;

impl Subject for CpuSubject {
    fn open(&self, setup: &Setup) -> Result<Box<dyn Cache>, Failure> {
        Ok(match setup.precision {
            Precision::F32 => Box::new(CpuCache::<f32>::new(setup)),
            Precision::F16 => Box::new(CpuCache::<f16>::new(setup)),
            Precision::Bf16 => Box::new(CpuCache::<bf16>::new(setup)),
        })
    }

    fn tolerance(&self) -> Tolerance {
        Tolerance::Single
    }
}

struct CpuCache<E> {
    setup: Setup,
    engine: Engine,
    pool: Vec<u32>,
    exact: Vec<E>,
    lengths: Vec<u32>,
}

impl<E: Element> CpuCache<E> {
    fn new(setup: &Setup) -> Self {
        let Setup { layout, table, .. } = setup;
        let streams = table.sequences() * layout.kv_heads();
        let mut exact = vec![E::zeroed(); streams * layout.exact_elements_per_head()];
        bytemuck::cast_slice_mut::<E, u8>(&mut exact).fill(0xff);
        let pool = vec![u32::MAX; table.pool_pages() * layout.page_words()];
        Self {
            setup: setup.clone(),
            engine: Engine::new(*layout),
            pool,
            exact,
            lengths: vec![0; streams],
        }
    }

    fn parts(&mut self) -> (&Engine, Buffers<'_, E>) {
        let Self { setup, engine, pool, exact, lengths } = self;
        (engine, Buffers { pool, exact, lengths, table: &setup.table })
    }

    fn attention(
        &mut self,
        queries: &HostTensor,
        masking: Masking,
        scale: f32,
        call: impl FnOnce(&Engine, &mut Buffers<E>, Queries<E>) -> Attended<E>,
    ) -> HostTensor {
        let [sequences, heads, tokens, _] = queries.dims();
        let layout = self.setup.layout;
        let shape = QueryShape { group: heads / layout.kv_heads(), tokens, masking };
        let (data, Setup { sparse_values, soft_cap, sink_logits, .. }) =
            (narrow(queries), self.setup.clone());
        let queries = Queries {
            data: &data,
            shape,
            scale,
            sparse_values,
            soft_cap,
            sink_logits: sink_logits.as_deref(),
        };
        let (engine, mut buffers) = self.parts();
        widen(
            [sequences, heads, tokens, layout.values().dim],
            call(engine, &mut buffers, queries).output,
        )
    }
}

fn narrow<E: Element>(tensor: &HostTensor) -> Vec<E> {
    tensor.data().iter().copied().map(E::narrow).collect()
}

fn widen<E: Element>(dims: [usize; 4], data: Vec<E>) -> HostTensor {
    HostTensor::new(dims, data.into_iter().map(E::widen).collect())
}

impl<E: Element> Cache for CpuCache<E> {
    fn append_with(
        &mut self,
        queries: Option<&HostTensor>,
        keys: &HostTensor,
        values: &HostTensor,
    ) -> Result<(), Failure> {
        let (engine, mut buffers) = self.parts();
        let (queries, tokens) = (&queries.map_or(Vec::new(), narrow), keys.dims()[2]);
        engine.append(
            &mut buffers,
            Chunk { keys: &narrow(keys), values: &narrow(values), queries, tokens },
        );
        Ok(())
    }

    fn forward(
        &mut self,
        queries: &HostTensor,
        keys: &HostTensor,
        values: &HostTensor,
        scale: f32,
    ) -> Result<HostTensor, Failure> {
        let chunk = Chunk {
            keys: &narrow(keys),
            values: &narrow(values),
            queries: &[],
            tokens: keys.dims()[2],
        };
        Ok(self.attention(queries, Masking::Causal, scale, |engine, buffers, queries| {
            engine.forward(buffers, chunk, queries)
        }))
    }

    fn attend(&mut self, queries: &HostTensor, scale: f32) -> Result<HostTensor, Failure> {
        Ok(self.attention(queries, Masking::Full, scale, |engine, buffers, queries| {
            engine.attend(buffers, queries)
        }))
    }

    fn dequantize(&mut self, side: Side, length: usize) -> Result<HostTensor, Failure> {
        let Setup { layout, table, .. } = &self.setup;
        let dims = [table.sequences(), layout.kv_heads(), length, layout.side(side).dim];
        let (engine, buffers) = self.parts();
        Ok(widen(dims, engine.dequantize(&buffers, side, 0..length)))
    }

    fn pool(&mut self) -> Result<Vec<u32>, Failure> {
        Ok(self.pool.clone())
    }

    fn exact(&mut self) -> Result<Vec<f32>, Failure> {
        Ok(self.exact.iter().copied().map(E::widen).collect())
    }
}
