//! A cell's caches on a GPU.

use crate::check::Expected;
use crate::source::Source;
use crate::timing::{record, time_replay};
use crate::{Cell, Rounds, Sampler, Work};
use cubecl::bytes::Bytes;
use cubecl::prelude::Client;
use cubecl::server::Handle;
use std::fmt;
use std::ops::Range;
use turboquant_autotune::{default_plan, default_plan_of, for_lengths};
use turboquant_core::verify::Tolerance;
use turboquant_core::{Masking, PageTable, Precision, Side};
use turboquant_kernels::{
    AttentionPlan, Capabilities, Chunk, DeviceCache, DeviceTensor, KernelError, Kernels, Queries,
    Routine, SplitTable, StorePlan,
};

/// How to launch a cell's call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    /// That of [`Work::Store`].
    Store(StorePlan),
    /// That of any other work.
    Attention(AttentionPlan),
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Store(plan) => plan.fmt(f),
            Self::Attention(plan) => plan.fmt(f),
        }
    }
}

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
}

impl GpuFixture {
    /// Fills the caches.
    pub fn new(client: &Client, cell: &Cell) -> anyhow::Result<Self> {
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
        let table = PageTable::interleaved(sequences, pages)?.shuffled(1);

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
        };
        (0..rounds.copies).try_for_each(|copy| fixture.refill(copy))?;
        Ok(fixture)
    }

    /// The type of every tensor: bf16 where the device has it, and otherwise f32.
    pub fn precision_on(device: &Capabilities) -> Precision {
        if device.precisions.contains(&Precision::Bf16) { Precision::Bf16 } else { Precision::F32 }
    }

    /// The library's plan, of one routine or of its own choice.
    pub fn default_plan(&self, routine: Option<Routine>) -> Result<Plan, KernelError> {
        let (batch, workload) = (&self.cell.batch, self.cell.workload());
        let plan = match routine {
            _ if self.cell.work == Work::Store => return Ok(Plan::Store(StorePlan::default())),
            Some(routine) => default_plan_of(&self.kernels, routine, workload)?,
            None => default_plan(&self.kernels, workload)?,
        };
        let ragged = || for_lengths(&self.kernels, plan, batch.lengths(), workload.queries);
        Ok(Plan::Attention(if batch.is_ragged() { ragged() } else { plan }))
    }

    /// Runs the call once and compares it with the oracle. Returns the largest relative error of its
    /// output, if it has one.
    pub fn check(&mut self, plan: Plan) -> anyhow::Result<Option<f64>> {
        self.prepare(plan)?;
        self.refill(0)?;
        let output = self.call(0, plan)?;
        let expected = match self.expected.take().filter(|_| output.is_some()) {
            Some(expected) => expected,
            None => Expected::new(&self.cell, &self.source, |sequence, head| {
                self.blocks(sequence, head)
            })?,
        };
        let expected = self.expected.insert(expected);
        let (Some(output), Plan::Attention(plan)) = (output, plan) else { return Ok(None) };
        let tolerance = if self.precision == Precision::F32 {
            plan.routine.tolerance()
        } else {
            Tolerance::Half
        };
        expected.compare(&output.download(self.kernels.client())?, tolerance).map(Some)
    }

    /// Records the calls of a sample as a graph.
    pub fn sampler(&mut self, plan: Plan) -> anyhow::Result<Sampler<'_>> {
        self.prepare(plan)?;
        self.rewind();
        let (client, rounds) = (self.kernels.client().clone(), self.rounds);
        let graph =
            record(&client, || rounds.each().try_for_each(|copy| self.call(copy, plan).map(drop)))?;
        Ok(Box::new(move || {
            self.rewind();
            Ok(time_replay(&client, &graph)? / rounds.calls as f64)
        }))
    }

    fn prepare(&mut self, plan: Plan) -> Result<(), KernelError> {
        match plan {
            Plan::Store(plan) => self.kernels.set_store_plan(plan)?,
            Plan::Attention(plan) if self.cell.batch.is_ragged() => {
                self.queries.split_table =
                    Some(SplitTable::new(&self.kernels, self.cell.batch.lengths(), plan)?);
            }
            Plan::Attention(plan) => self.kernels.check_plan(plan)?,
        }
        Ok(())
    }

    fn set_lengths(&self, copy: usize, lengths: Vec<u32>) {
        self.kernels
            .client()
            .write(&self.caches[copy].handles().lengths, Bytes::from_elems(lengths));
    }

    /// Makes room for the calls to append again.
    fn rewind(&self) {
        for copy in (0..self.caches.len()).filter(|_| self.cell.appended() > 0) {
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

    fn call(&mut self, copy: usize, plan: Plan) -> anyhow::Result<Option<DeviceTensor>> {
        let context = self.cell.workload().context;
        let chunk =
            self.chunk(0..self.table.sequences(), context - self.cell.appended().max(1)..context)?;
        let cache = &mut self.caches[copy];
        Ok(match (self.cell.work, plan) {
            (_, Plan::Store(_)) => self.kernels.append(cache, &chunk).map(|()| None)?,
            (Work::Decode, Plan::Attention(plan)) => {
                Some(self.kernels.attend(cache, &self.queries, plan)?)
            }
            (_, Plan::Attention(plan)) => {
                Some(self.kernels.forward(cache, &chunk, &self.queries, plan)?)
            }
        })
    }

    fn blocks(&self, sequence: usize, head: usize) -> anyhow::Result<Vec<u32>> {
        let (layout, pool) = (self.kernels.layout(), &self.caches[0].handles().pool);
        let bytes = 4 * layout.block_words() as u64;
        let block = |&page: &u32| {
            let start = (u64::from(page) * layout.kv_heads() as u64 + head as u64) * bytes;
            pool.clone().offset_start(start).offset_end(pool.size_in_used() - start - bytes)
        };
        let blocks =
            self.kernels.client().read(self.table.row(sequence).iter().map(block).collect())?;
        Ok(blocks.iter().flat_map(|block| bytemuck::pod_collect_to_vec::<u8, u32>(block)).collect())
    }
}
