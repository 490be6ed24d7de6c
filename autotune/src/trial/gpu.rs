//! A cell's caches on a GPU.

use super::check::{Expected, Stream, checked_streams, exact_row};
use super::source::Source;
use super::timing::time_on_device;
use super::{Cell, InvalidInput, Recording, Rounds, Timing, TrialError, Work, require};
use crate::{Choice, Plan, Planner, default_plan_of, for_lengths};
use cubecl::bytes::Bytes;
use cubecl::prelude::Client;
use cubecl::server::Handle;
use std::ops::Range;
use turboquant_core::verify::Tolerance;
use turboquant_core::{Masking, PageTable, Precision, Side};
use turboquant_kernels::{
    AttentionPlan, Capabilities, Chunk, DeviceCache, DeviceTensor, KernelError, Kernels, Queries,
    Routine, SplitTable,
};

/// A check has a scale of its own, so that no other call leaves its answer in memory that is reused.
const CHECK_SCALE: f32 = 1.125;

/// A cell, ready to be checked and timed under any plan.
pub struct GpuFixture {
    cell: Cell,
    kernels: Kernels,
    precision: Precision,
    table: PageTable,
    source: Source,
    tokens: Handle,
    queries: Queries,
    rounds: Rounds,
    caches: Vec<DeviceCache>,
    expected: Option<Expected>,
    /// What a store wrote that the oracle has passed.
    passed_blocks: Vec<Vec<u32>>,
}

impl GpuFixture {
    /// Fills the caches.
    pub fn new(client: &Client, cell: &Cell) -> Result<Self, TrialError> {
        let (layout, context) = (cell.layout()?, cell.workload().context);
        let kernels = Kernels::new(client, layout)?;
        let precision = Self::precision_on(kernels.capabilities());
        let rounds = match cell.work {
            _ if kernels.capabilities().is_software => Rounds { copies: 1, calls: 1 },
            Work::Decode | Work::Step => Rounds::new(cell.bytes(precision)?, Rounds::AMORTIZING),
            Work::Store | Work::Prefill => Rounds::new(cell.bytes(precision)?, 1),
        };
        let room = context + (rounds.calls / rounds.copies - 1) * cell.appended();
        let (sequences, pages) = (cell.batch.sequences(), layout.pages_for(room));
        kernels.check_cache(sequences, pages, precision)?;
        let query_dims = [sequences, cell.heads.query, cell.queries, cell.heads.dim];
        kernels.check_tensor("the queries", query_dims, precision)?;
        let table =
            PageTable::interleaved(sequences, pages).map_err(InvalidInput::because)?.shuffled(1);

        let source = Source::new(cell, precision)?;
        let count = source.start(Side::Values, sequences - 1, cell.heads.kv - 1) + context;
        kernels.check_tensor("the keys and values", [1, 1, count, cell.heads.dim], precision)?;
        let tokens = client.create(Bytes::from_bytes_vec(source.unrolled(count, precision)));
        let tensor = DeviceTensor::upload(client, &source.queries, precision)?;
        let mut queries = Queries::new(tensor, Masking::Causal, cell.scale());
        queries.sparse_values = cell.sparse();

        let caches = (0..rounds.copies)
            .map(|_| DeviceCache::new(&kernels, &table, precision))
            .collect::<Result<_, _>>()?;
        let cell = cell.clone();
        let mut fixture = Self {
            cell,
            kernels,
            precision,
            table,
            source,
            tokens,
            queries,
            rounds,
            caches,
            expected: None,
            passed_blocks: Vec::new(),
        };
        (0..rounds.copies).try_for_each(|copy| fixture.refill(copy))?;
        Ok(fixture)
    }

    /// The type of every tensor: bf16 where the device has it, and otherwise f32.
    pub fn precision_on(device: &Capabilities) -> Precision {
        if device.precisions.contains(&Precision::Bf16) { Precision::Bf16 } else { Precision::F32 }
    }

    /// The kernels of its layout.
    pub fn kernels(&self) -> &Kernels {
        &self.kernels
    }

    /// The plan that `planner` gives the call.
    pub fn planned(&self, planner: &Planner) -> Result<Choice<Plan>, KernelError> {
        let workload = self.cell.workload();
        if self.cell.work == Work::Store {
            return Ok(planner.store(workload.sequences, workload.context).map(Plan::Store));
        }
        let choice = planner.attention(&self.kernels, workload)?;
        Ok(choice.map(|plan| self.balanced(plan)))
    }

    /// The heuristic's plan of one routine.
    pub fn plan_of(&self, routine: Routine) -> Result<Plan, KernelError> {
        Ok(self.balanced(default_plan_of(&self.kernels, routine, self.cell.workload())?))
    }

    /// Runs the call and compares it with the oracle. Returns the largest relative error of its
    /// output, if it has one.
    pub fn check(&mut self, plan: Plan) -> Result<Option<f64>, TrialError> {
        self.prepare(plan)?;
        let Plan::Attention(attention) = plan else { return self.check_store(plan).map(|()| None) };
        if self.cell.appended() > 0 {
            self.refill(0)?;
        }
        let scale = CHECK_SCALE * self.cell.scale();
        let output = self.call(0, plan, scale)?.expect("attention has an output");
        let expected = self.expected.take().map_or_else(|| self.ask_oracle(scale), Ok)?;
        let given = output.download(self.kernels.client()).map_err(TrialError::device)?;
        // The same call at the usual scale overwrites the answer.
        drop(output);
        self.glance(plan)?;
        let is_f32 = self.precision == Precision::F32;
        let tolerance = if is_f32 { attention.routine.tolerance() } else { Tolerance::Half };
        self.expected.insert(expected).compare(&given, tolerance).map(Some)
    }

    /// Times the call.
    pub fn time(&mut self, plan: Plan) -> Result<Timing, TrialError> {
        Timing::measure(self.sampler(plan)?)
    }

    /// Each sample is the time of one call among several, in microseconds.
    pub fn sampler(
        &mut self,
        plan: Plan,
    ) -> Result<impl FnMut() -> Result<f64, TrialError>, TrialError> {
        let recording = self.record(plan)?;
        // SAFETY: this fixture made it, and is borrowed meanwhile.
        Ok(move || unsafe { self.sample(&recording) })
    }

    /// A rough time: one call, with the host's launches in it.
    pub(crate) fn glance(&mut self, plan: Plan) -> Result<f64, TrialError> {
        self.prepare(plan)?;
        self.rewind(1);
        let client = self.kernels.client().clone();
        time_on_device(&client, || self.call(0, plan, self.cell.scale()).map(drop))
    }

    /// Records the calls of a sample.
    pub(crate) fn record(&mut self, plan: Plan) -> Result<Recording, TrialError> {
        self.prepare(plan)?;
        self.rewind(self.rounds.copies);
        let (client, rounds, scale) =
            (self.kernels.client().clone(), self.rounds, self.cell.scale());
        Recording::new(&client, || {
            rounds.each().try_for_each(|copy| self.call(copy, plan, scale).map(drop))
        })
    }

    /// # Safety
    /// This fixture made `recording`. If the batch is ragged, it has tried no other plan since.
    pub(crate) unsafe fn sample(&mut self, recording: &Recording) -> Result<f64, TrialError> {
        self.rewind(self.rounds.copies);
        // SAFETY: the caches, the inputs and the split table are this fixture's.
        Ok(unsafe { recording.time() }? / self.rounds.calls as f64)
    }

    /// Every plan writes the same bytes, so the oracle, which is slow, is asked only about new ones.
    fn check_store(&mut self, plan: Plan) -> Result<(), TrialError> {
        let pool = self.caches[0].pool();
        let poison = vec![0xff; pool.size_in_used() as usize];
        self.kernels.client().write(pool, Bytes::from_bytes_vec(poison));
        self.rewind(1);
        self.call(0, plan, 1.0)?;
        let streams = checked_streams(&self.cell).into_iter();
        let blocks: Vec<_> = streams
            .map(|[sequence, head]| self.blocks(sequence, head))
            .collect::<Result<_, _>>()?;
        if blocks != self.passed_blocks {
            self.ask_oracle(1.0)?;
            self.passed_blocks = blocks;
        }
        Ok(())
    }

    fn ask_oracle(&self, scale: f32) -> Result<Expected, TrialError> {
        Expected::new(&self.cell, &self.source, scale, |sequence, head| {
            let row = exact_row(&self.kernels.layout(), sequence, head);
            let exact =
                self.kernels.exact_tokens(&self.caches[0], row).map_err(TrialError::device)?;
            Ok(Stream { pages: self.blocks(sequence, head)?, exact })
        })
    }

    fn balanced(&self, plan: AttentionPlan) -> Plan {
        let (batch, queries) = (&self.cell.batch, self.cell.workload().queries);
        let ragged = || for_lengths(&self.kernels, plan, batch.lengths(), queries);
        Plan::Attention(if batch.is_ragged() { ragged() } else { plan })
    }

    fn prepare(&mut self, plan: Plan) -> Result<(), TrialError> {
        let is_store = self.cell.work == Work::Store;
        require!(
            matches!(plan, Plan::Store(_)) == is_store,
            "`{plan}` is no plan of a {}",
            self.cell.work
        );
        plan.check(&self.kernels)?;
        if let (Plan::Attention(plan), true) = (plan, self.cell.batch.is_ragged()) {
            self.queries.split_table =
                Some(SplitTable::new(&self.kernels, self.cell.batch.lengths(), plan)?);
        }
        Ok(())
    }

    fn set_lengths(&self, copy: usize, lengths: Vec<u32>) {
        self.kernels
            .set_lengths(&self.caches[copy], lengths)
            .expect("the cache was made for the cell");
    }

    /// Makes room for the calls on the first copies to append again.
    fn rewind(&self, copies: usize) {
        for copy in (0..copies).filter(|_| self.cell.appended() > 0) {
            self.set_lengths(copy, self.cell.stream_lengths_before());
        }
    }

    fn chunk(
        &self,
        sequences: Range<usize>,
        positions: Range<usize>,
    ) -> Result<Chunk, KernelError> {
        let (heads, source) = (self.cell.heads, &self.source);
        let side = |side| {
            let first = source.start(side, sequences.start, 0) + positions.start;
            let handle = self
                .tokens
                .clone()
                .offset_start((first * heads.dim * self.precision.bytes()) as u64);
            let strides =
                [source.sequence_stride * heads.dim, source.head_stride * heads.dim, heads.dim, 1];
            DeviceTensor::new(
                handle,
                [sequences.len(), heads.kv, positions.len(), heads.dim],
                strides,
                self.precision,
            )
        };
        Ok(Chunk::new(side(Side::Keys)?, side(Side::Values)?))
    }

    /// Brings a copy to the state before the call.
    fn refill(&mut self, copy: usize) -> Result<(), KernelError> {
        self.set_lengths(copy, vec![0; self.table.sequences() * self.cell.heads.kv]);
        for (sequence, length) in
            self.cell.lengths_before().enumerate().filter(|&(_, length)| length > 0)
        {
            let chunk = self.chunk(sequence..sequence + 1, 0..length)?;
            self.kernels.append_to(&mut self.caches[copy], sequence, &chunk)?;
        }
        Ok(())
    }

    fn call(
        &mut self,
        copy: usize,
        plan: Plan,
        scale: f32,
    ) -> Result<Option<DeviceTensor>, TrialError> {
        let context = self.cell.workload().context;
        self.queries.scale = scale;
        let mut chunk =
            self.chunk(0..self.table.sequences(), context - self.cell.appended().max(1)..context)?;
        let cache = &mut self.caches[copy];
        Ok(match (self.cell.work, plan) {
            (_, Plan::Store(plan)) => {
                chunk.plan = plan;
                self.kernels.append(cache, &chunk).map(|()| None)?
            }
            (Work::Decode, Plan::Attention(plan)) => {
                Some(self.kernels.attend(cache, &self.queries, plan)?)
            }
            (_, Plan::Attention(plan)) => {
                Some(self.kernels.forward(cache, &chunk, &self.queries, plan)?)
            }
        })
    }

    fn blocks(&self, sequence: usize, head: usize) -> Result<Vec<u32>, TrialError> {
        let (layout, pool) = (self.kernels.layout(), self.caches[0].pool());
        let bytes = 4 * layout.block_words() as u64;
        let block = |&page: &u32| {
            let start = (u64::from(page) * layout.kv_heads() as u64 + head as u64) * bytes;
            pool.clone().offset_start(start).offset_end(pool.size_in_used() - start - bytes)
        };
        let blocks = self
            .kernels
            .client()
            .read(self.table.row(sequence).iter().map(block).collect())
            .map_err(TrialError::device)?;
        Ok(blocks.iter().flat_map(|block| bytemuck::pod_collect_to_vec::<u8, u32>(block)).collect())
    }
}
