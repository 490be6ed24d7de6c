//! A cell's caches on the host, in f32.

use super::check::{Expected, Stream, exact_row};
use super::source::Source;
use super::{Cell, InvalidInput, Rounds, TrialError, Work, require};
use std::ops::Range;
use std::time::Instant;
use turboquant_core::{Layout, Operation, PageTable, Precision, Side};
use turboquant_runtime::cpu::{self, CpuEngine, Tensors, View};
use turboquant_runtime::{Request, Softmax};
use turboquant_verify::{HostTensor, Tolerance};

/// The keys and values of a cell, dense. More is for a GPU.
const MAX_VALUES: usize = 1 << 30;

#[derive(Clone)]
struct Memory {
    pool: Vec<u32>,
    exact: Vec<f32>,
}

impl Memory {
    fn lend(&mut self) -> cpu::Memory<'_, f32> {
        cpu::Memory { pages: &mut self.pool, exact: &mut self.exact }
    }
}

struct Tokens {
    sides: [View<Vec<f32>>; 2],
}

impl Tokens {
    fn new(cell: &Cell, source: &Source, positions: Range<usize>) -> Self {
        let side = |side| {
            let start = move |stream: usize| {
                source.start(side, stream / cell.heads.kv, stream % cell.heads.kv)
            };
            let starts = (0..cell.batch.sequences() * cell.heads.kv).map(start);
            let tokens = starts.flat_map(|start| start + positions.start..start + positions.end);
            let dim = source.channels[side as usize].len();
            View::new(
                tokens.flat_map(|token| source.token(side, token)).copied().collect(),
                [cell.batch.sequences(), cell.heads.kv, positions.len(), dim],
            )
        };
        Self { sides: Side::BOTH.map(side) }
    }

    fn tensors(&self) -> Tensors<'_, f32> {
        let chunk = Some(self.sides.each_ref().map(|side| View::new(&side.data[..], side.dims)));
        Tensors { queries: None, chunk, output: None, log_sum_exp: None }
    }
}

/// A cell, ready to be checked and timed.
pub struct CpuFixture {
    cell: Cell,
    layout: Layout,
    engine: CpuEngine,
    table: PageTable,
    source: Source,
    appended: Tokens,
    /// The state before the call.
    before: Memory,
}

impl CpuFixture {
    /// Fills the cache.
    pub fn new(cell: &Cell) -> Result<Self, TrialError> {
        let (layout, workload, sequences) =
            (cell.layout()?, cell.workload(), cell.batch.sequences());
        require!(!cell.batch.is_ragged(), "the CPU has no ragged benchmark");
        let values = sequences
            * (workload.context * layout.shape().values_per_token()
                + cell.queries * cell.heads.query * cell.heads.query_dim());
        require!(values <= MAX_VALUES, "its {values} values are more than the CPU's {MAX_VALUES}");
        let table = PageTable::interleaved(sequences, layout.pages_for(workload.context))
            .map_err(InvalidInput::because)?
            .shuffled(1);
        let (engine, source) = (CpuEngine::new(layout), Source::new(cell, Precision::F32)?);
        let streams = sequences * cell.heads.kv;
        let mut before = Memory {
            pool: vec![0; table.pool_pages() * layout.page_words()],
            exact: vec![0.0; streams * layout.exact_elements_per_head()],
        };
        let stored = workload.context - cell.appended();
        let sequences =
            (0..sequences).map(|sequence| table.in_step(sequence, 0, 0..stored)).collect();
        let fill = Request { sequences, operation: Operation::Append, precision: Precision::F32 };
        engine.run(
            &fill,
            before.lend(),
            Tokens::new(cell, &source, 0..stored).tensors(),
            &Softmax::new(1.0),
        );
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
        let dims = self.cell.output_dims();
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
            let start = Instant::now();
            std::hint::black_box(self.call(memory));
            Ok(start.elapsed().as_secs_f64() * 1e6)
        }
    }

    fn call(&self, memory: &mut Memory) -> Option<Vec<f32>> {
        let (queries, attends) = (&self.source.queries, self.cell.work != Work::Store);
        let dims = self.cell.output_dims();
        let mut output = attends.then(|| vec![f32::NAN; dims.iter().product()]);
        let mut tensors = self.appended.tensors();
        tensors.chunk = tensors.chunk.filter(|_| self.cell.appended() > 0);
        tensors.queries = attends.then_some(View::new(queries.data(), queries.dims()));
        tensors.output = output.as_deref_mut().map(|data| View::new(data, dims));
        let softmax =
            Softmax { sparse_values: self.cell.sparse(), ..Softmax::new(self.cell.scale()) };
        self.engine.run(
            &self.cell.request(&self.table, Precision::F32),
            memory.lend(),
            tensors,
            &softmax,
        );
        output
    }
}
