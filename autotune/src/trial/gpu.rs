//! A cell's caches on a GPU.

use super::check::{Expected, Stream, checked_streams, exact_row};
use super::source::Source;
use super::timing::time_on_device;
use super::{Cell, InvalidInput, Recording, Rounds, Timing, TrialError, Work, require};
use cubecl::bytes::Bytes;
use cubecl::prelude::Client;
use cubecl::server::Handle;
use std::collections::HashMap;
use std::ops::Range;
use turboquant_core::{Operation, PageTable, Precision, Side};
use turboquant_kernels::{
    Attention, AttentionPlan, CacheBuffers, Chunk, DeviceStep, DeviceTensor, KernelError, Kernels,
    Routine, StorePlan,
};
use turboquant_runtime::Request;
use turboquant_runtime::gpu::schedule;
use turboquant_runtime::plans::{Choice, Plan, Planner, default_plan_of, for_contexts};
use turboquant_verify::{Tolerance, download, upload};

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
    queries: DeviceTensor,
    rounds: Rounds,
    caches: Vec<CacheBuffers>,
    /// As in a pool, one descriptor serves every copy. It does not count, so each call does the same. Recordings need
    /// theirs to stay.
    steps: HashMap<Plan, DeviceStep>,
    expected: Option<Expected>,
    /// What a store wrote that the oracle has passed.
    passed_blocks: Vec<Vec<u32>>,
}

impl GpuFixture {
    /// Fills the caches.
    pub fn new(client: &Client, cell: &Cell) -> Result<Self, TrialError> {
        let (layout, context) = (cell.layout()?, cell.workload().context);
        let kernels = Kernels::new(client, layout)?;
        let precision = kernels.capabilities().usual_precision();
        let rounds = match cell.work {
            _ if kernels.capabilities().is_software => Rounds { copies: 1, calls: 1 },
            Work::Decode | Work::Step | Work::Tree => {
                Rounds::new(cell.bytes(precision)?, Rounds::AMORTIZING)
            }
            Work::Store | Work::Prefill | Work::Mixed | Work::Prompt => {
                Rounds::new(cell.bytes(precision)?, 1)
            }
        };
        let (sequences, pages) = (cell.batch.sequences(), layout.pages_for(context));
        let bytes = kernels.cache_bytes(sequences * pages, sequences, precision)?;
        let query_dims = [sequences, cell.heads.query, cell.queries, cell.heads.query_dim()];
        kernels.check_tensor("the queries", query_dims, precision)?;
        let table =
            PageTable::interleaved(sequences, pages).map_err(InvalidInput::because)?.shuffled(1);

        let source = Source::new(cell, precision)?;
        let count = source.start(Side::Values, sequences - 1, cell.heads.kv - 1) + context;
        kernels.check_tensor(
            "the keys and values",
            [1, 1, count, cell.heads.query_dim()],
            precision,
        )?;
        let tokens = client.create(Bytes::from_bytes_vec(source.unrolled(count, precision)));
        let queries = upload(client, &source.queries, precision)?;
        let cache = |_| {
            let [pages, exact] = bytes.map(|bytes| client.empty(bytes));
            CacheBuffers { pages, exact, precision }
        };
        let caches = (0..rounds.copies).map(cache).collect();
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
            steps: HashMap::new(),
            expected: None,
            passed_blocks: Vec::new(),
        };
        (0..rounds.copies).try_for_each(|copy| fixture.refill(copy))?;
        Ok(fixture)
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
        let given = download(self.kernels.client(), &output).map_err(TrialError::device)?;
        // The same call at the usual scale overwrites the answer.
        drop(output);
        self.glance(plan)?;
        let is_f32 = self.precision == Precision::F32;
        let tolerance = if is_f32 { Tolerance::of(attention.routine) } else { Tolerance::Half };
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
        let client = self.kernels.client().clone();
        time_on_device(&client, || self.call(0, plan, self.cell.scale()).map(drop))
    }

    /// Records the calls of a sample.
    pub(crate) fn record(&mut self, plan: Plan) -> Result<Recording, TrialError> {
        self.prepare(plan)?;
        let (client, rounds, scale) =
            (self.kernels.client().clone(), self.rounds, self.cell.scale());
        Recording::new(&client, || {
            rounds.each().try_for_each(|copy| self.call(copy, plan, scale).map(drop))
        })
    }

    /// # Safety
    /// This fixture made `recording`.
    pub(crate) unsafe fn sample(&mut self, recording: &Recording) -> Result<f64, TrialError> {
        // SAFETY: the caches, the inputs and the descriptors are this fixture's.
        Ok(unsafe { recording.time() }? / self.rounds.calls as f64)
    }

    /// Every plan writes the same bytes, so the oracle, which is slow, is asked only about new ones.
    fn check_store(&mut self, plan: Plan) -> Result<(), TrialError> {
        let pool = &self.caches[0].pages;
        let poison = vec![0xff; pool.size_in_used() as usize];
        self.kernels.client().write(pool, Bytes::from_bytes_vec(poison));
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
            let bytes = self
                .kernels
                .client()
                .read_one(self.caches[0].exact.clone())
                .map_err(TrialError::device)?;
            let size = self.precision.bytes();
            let exact = self.precision.from_bytes(&bytes[row.start * size..row.end * size]);
            Ok(Stream { pages: self.blocks(sequence, head)?, exact })
        })
    }

    fn balanced(&self, plan: AttentionPlan) -> Plan {
        let (batch, queries) = (&self.cell.batch, self.cell.workload().queries);
        Plan::Attention(for_contexts(&self.kernels, plan, batch.lengths(), queries, usize::MAX))
    }

    fn prepare(&mut self, plan: Plan) -> Result<(), TrialError> {
        let is_store = self.cell.work == Work::Store;
        require!(
            matches!(plan, Plan::Store(_)) == is_store,
            "`{plan}` is no plan of a {}",
            self.cell.work
        );
        if !self.steps.contains_key(&plan) {
            plan.check(&self.kernels)?;
            self.steps
                .insert(plan, self.step(&self.cell.request(&self.table, self.precision), plan)?);
        }
        Ok(())
    }

    fn step(&self, request: &Request, plan: Plan) -> Result<DeviceStep, KernelError> {
        let mut planned = schedule(&self.kernels, request, &plan)?;
        // The plan is the chunk's, and the decodes beside it get what a pool gives them.
        if let [decodes, _] = &mut planned.parts[..] {
            *decodes = schedule(&self.kernels, request, &Planner::new(&self.kernels, None))?
                .parts
                .remove(0);
        }
        self.kernels.step(&request.sequences, &planned, None)
    }

    fn chunk(
        &self,
        sequences: Range<usize>,
        positions: Range<usize>,
    ) -> Result<Chunk, KernelError> {
        let (heads, source) = (self.cell.heads, &self.source);
        let side = |side| {
            let first = source.start(side, sequences.start, 0) + positions.start;
            let (dim, channels) = (heads.query_dim(), &source.channels[side as usize]);
            let handle = self
                .tokens
                .clone()
                .offset_start(((first * dim + channels.start) * self.precision.bytes()) as u64);
            let strides = [source.sequence_stride * dim, source.head_stride * dim, dim, 1];
            DeviceTensor::new(
                handle,
                [sequences.len(), heads.kv, positions.len(), channels.len()],
                strides,
                self.precision,
            )
        };
        Ok(Chunk { keys: side(Side::Keys)?, values: side(Side::Values)?, queries: None })
    }

    /// Brings a copy to the state before the call.
    fn refill(&mut self, copy: usize) -> Result<(), KernelError> {
        for (sequence, length) in
            self.cell.lengths_before().enumerate().filter(|&(_, length)| length > 0)
        {
            let chunk = self.chunk(sequence..sequence + 1, 0..length)?;
            let sequences = vec![self.table.in_step(sequence, 0, 0..length)];
            let request =
                Request { sequences, operation: Operation::Append, precision: self.precision };
            let step = self.step(&request, Plan::Store(StorePlan::default()))?;
            self.kernels.run(&step, &self.caches[copy], Some(&chunk), None)?;
        }
        Ok(())
    }

    fn call(
        &mut self,
        copy: usize,
        plan: Plan,
        scale: f32,
    ) -> Result<Option<DeviceTensor>, TrialError> {
        let (context, operation) = (self.cell.workload().context, self.cell.operation());
        let attend = |_| {
            let output =
                self.kernels.allocate("the output", self.cell.output_dims(), self.precision)?;
            let mut attention = Attention::new(self.queries.clone(), output, scale);
            attention.sparse_values = self.cell.sparse();
            Ok::<_, KernelError>(attention)
        };
        let attention = operation.queries(1).map(attend).transpose()?;
        let chunk = || {
            let chunk =
                self.chunk(0..self.table.sequences(), context - self.cell.appended()..context)?;
            Ok::<_, KernelError>(Chunk {
                queries: attention.as_ref().map(|_| self.queries.clone()),
                ..chunk
            })
        };
        let chunk = operation.has_chunk().then(chunk).transpose()?;
        self.kernels.run(
            &self.steps[&plan],
            &self.caches[copy],
            chunk.as_ref(),
            attention.as_ref(),
        )?;
        Ok(attention.map(|attention| attention.output))
    }

    fn blocks(&self, sequence: usize, head: usize) -> Result<Vec<u32>, TrialError> {
        let (layout, pool) = (self.kernels.layout(), &self.caches[0].pages);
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
