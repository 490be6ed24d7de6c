//! A cell's caches on the host, in f32.

use super::check::{Expected, Stream, exact_row};
use super::source::Source;
use super::{Cell, InvalidInput, Rounds, TrialError, Work, require};
use std::ops::Range;
use std::time::Instant;
use turboquant_core::cpu::{Buffers, Chunk, Engine, Queries};
use turboquant_core::verify::{HostTensor, Tolerance};
use turboquant_core::{Layout, PageTable, Precision, Side};

/// The keys and values of a cell, dense. More is for a GPU.
const MAX_VALUES: usize = 1 << 30;

#[derive(Clone)]
struct Memory {
    pool: Vec<u32>,
    exact: Vec<f32>,
    lengths: Vec<u32>,
}

impl Memory {
    fn buffers<'a>(&'a mut self, table: &'a PageTable) -> Buffers<'a, f32> {
        Buffers { pool: &mut self.pool, exact: &mut self.exact, lengths: &mut self.lengths, table }
    }
}

struct Tokens {
    sides: [Vec<f32>; 2],
    count: usize,
}

impl Tokens {
    fn new(cell: &Cell, source: &Source, positions: Range<usize>) -> Self {
        let side = |side| {
            let start = move |stream: usize| {
                source.start(side, stream / cell.heads.kv, stream % cell.heads.kv)
            };
            let starts = (0..cell.batch.sequences() * cell.heads.kv).map(start);
            let tokens = starts.flat_map(|start| start + positions.start..start + positions.end);
            tokens.flat_map(|token| source.token(token)).copied().collect()
        };
        Self { sides: Side::BOTH.map(side), count: positions.len() }
    }

    fn chunk(&self) -> Chunk<'_, f32> {
        Chunk { keys: &self.sides[0], values: &self.sides[1], queries: &[], tokens: self.count }
    }
}

/// A cell, ready to be checked and timed.
pub struct CpuFixture {
    cell: Cell,
    layout: Layout,
    engine: Engine,
    table: PageTable,
    source: Source,
    appended: Tokens,
    /// The state before the call.
    before: Memory,
}

impl CpuFixture {
    /// Fills the cache.
    pub fn new(cell: &Cell) -> Result<Self, TrialError> {
        let (layout, workload) = (cell.layout()?, cell.workload());
        require!(!cell.batch.is_ragged(), "the CPU has no ragged benchmark");
        let values = workload.sequences
            * (workload.context * layout.shape().values_per_token()
                + cell.queries * cell.heads.query * cell.heads.dim);
        require!(values <= MAX_VALUES, "its {values} values are more than the CPU's {MAX_VALUES}");
        let table = PageTable::interleaved(workload.sequences, layout.pages_for(workload.context))
            .map_err(InvalidInput::because)?
            .shuffled(1);
        let (engine, source) = (Engine::new(layout), Source::new(cell, Precision::F32)?);
        let streams = workload.sequences * cell.heads.kv;
        let mut before = Memory {
            pool: vec![0; table.pool_pages() * layout.page_words()],
            exact: vec![0.0; streams * layout.exact_elements_per_head()],
            lengths: vec![0; streams],
        };
        let stored = workload.context - cell.appended();
        engine.append(&mut before.buffers(&table), Tokens::new(cell, &source, 0..stored).chunk());
        let appended = Tokens::new(cell, &source, stored..workload.context);
        Ok(Self { cell: cell.clone(), layout, engine, table, source, appended, before })
    }

    /// Runs the call once and compares it with the oracle. Returns the largest relative error of its
    /// output, if it has one.
    pub fn check(&self) -> Result<Option<f64>, TrialError> {
        let mut memory = self.before.clone();
        let output = self.call(&mut memory);
        let words = self.layout.block_words();
        let expected =
            Expected::new(&self.cell, &self.source, self.cell.scale(), |sequence, head| {
                let block = |&page: &u32| {
                    &memory.pool[(page as usize * self.cell.heads.kv + head) * words..][..words]
                };
                let pages = self.table.row(sequence).iter().flat_map(block).copied().collect();
                Ok(Stream {
                    pages,
                    exact: memory.exact[exact_row(&self.layout, sequence, head)].to_vec(),
                })
            })?;
        let dims = self.source.queries.dims();
        output
            .map(|output| expected.compare(&HostTensor::new(dims, output), Tolerance::Single))
            .transpose()
    }

    /// Each sample is one call, on the next copy of the cache.
    pub fn sampler(&self) -> impl FnMut() -> Result<f64, TrialError> {
        let copies = Rounds::new(4 * self.before.pool.len(), 1).copies;
        let (mut memories, mut calls) = (vec![self.before.clone(); copies], 0);
        move || {
            calls += 1;
            let memory = &mut memories[calls % copies];
            memory.lengths.clone_from(&self.before.lengths);
            let start = Instant::now();
            std::hint::black_box(self.call(memory));
            Ok(start.elapsed().as_secs_f64() * 1e6)
        }
    }

    fn call(&self, memory: &mut Memory) -> Option<Vec<f32>> {
        let mut queries = Queries::new(
            self.source.queries.data(),
            self.cell.workload().queries,
            self.cell.scale(),
        );
        queries.sparse_values = self.cell.sparse();
        let (cache, chunk) = (&mut memory.buffers(&self.table), self.appended.chunk());
        match self.cell.work {
            Work::Decode => Some(self.engine.attend(cache, queries).output),
            Work::Step | Work::Prefill => Some(self.engine.forward(cache, chunk, queries).output),
            Work::Store => {
                self.engine.append(cache, chunk);
                None
            }
        }
    }
}
