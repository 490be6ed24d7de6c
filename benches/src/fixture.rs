//! A cell's caches on a device: filled with random tokens, in shuffled pages.

use crate::timing::time_replays;
use crate::{Cell, Timing, Work};
use anyhow::Context;
use cubecl::bytes::Bytes;
use cubecl::prelude::Client;
use cubecl::server::Handle;
use turboquant_core::verify::{HostTensor, Oracle, Tolerance, compare_vectors};
use turboquant_core::{Masking, PageTable, Precision, Side};
use turboquant_kernels::{AttentionPlan, Chunk, DeviceCache, DeviceTensor, Kernels, Queries};

/// Calls cycle through copies of the cache that together are this large, several times any GPU's
/// last-level cache, so that none finds its bytes there.
const COLD_BYTES: usize = 512 << 20;
/// The fewest attention calls in a sample. They spread the cost of starting a graph.
const CALLS: usize = 20;
/// Tokens are drawn from a ring of this many random values, a prime.
const RING: usize = 1_000_003;

/// The tokens of every stream: windows into one buffer of random values.
struct Source {
    host: Vec<f32>,
    device: Handle,
    /// Elements from one stream's window to the next, and from keys to values.
    stream_stride: usize,
    side_stride: usize,
}

/// A cell, ready to be checked and timed under any plan.
pub struct Fixture {
    cell: Cell,
    kernels: Kernels,
    precision: Precision,
    table: PageTable,
    source: Source,
    host_queries: HostTensor,
    queries: Queries,
    caches: Vec<DeviceCache>,
    /// The oracle's output for a few rows, once it is known.
    expected: Vec<([usize; 3], Vec<f64>)>,
}

impl Fixture {
    /// Tensors are bf16 where the device has it, and otherwise f32.
    pub fn new(client: &Client, cell: Cell) -> anyhow::Result<Self> {
        let layout = cell.layout()?;
        let kernels = Kernels::new(client, layout)?;
        let has_bf16 = kernels.capabilities().precisions.contains(&Precision::Bf16);
        let precision = if has_bf16 { Precision::Bf16 } else { Precision::F32 };
        let room =
            cell.length_after() + if cell.work == Work::Step { CALLS * cell.queries } else { 0 };
        let table = PageTable::interleaved(cell.batch, layout.pages_for(room))?.shuffled(1);

        // Windows may overlap, unless reading them is what is timed.
        let (dim, streams) = (cell.heads.dim, cell.batch * cell.heads.kv);
        let window = cell.length_after() * dim;
        let stream_stride =
            if cell.work == Work::Store { window } else { (cell.appended() + 7) * dim };
        let side_stride = streams * stream_stride;
        let ring = HostTensor::normal([1, 1, 1, RING], 1).rounded(precision);
        let host: Vec<f32> =
            ring.data().iter().copied().cycle().take(2 * side_stride + window).collect();
        let device = client.create_from_slice(&precision.to_bytes(&host));
        let source = Source { host, device, stream_stride, side_stride };

        let host_queries = HostTensor::normal([cell.batch, cell.heads.query, cell.queries, dim], 2)
            .rounded(precision);
        let tensor = DeviceTensor::upload(client, &host_queries, precision)?;
        let queries =
            Queries { tensor, masking: Masking::Causal, scale: 1.0 / (dim as f32).sqrt() };

        let cold_bytes = if kernels.capabilities().is_software || cell.work == Work::Prefill {
            1
        } else {
            COLD_BYTES
        };
        let copies = cold_bytes.div_ceil(4 * table.pool_pages() * layout.page_words()).min(256);
        let caches = (0..copies)
            .map(|_| DeviceCache::new(&kernels, &table, precision))
            .collect::<Result<_, _>>()?;
        let mut fixture = Self {
            cell,
            kernels,
            precision,
            table,
            source,
            host_queries,
            queries,
            caches,
            expected: Vec::new(),
        };
        (0..copies).try_for_each(|copy| fixture.refill(copy))?;
        Ok(fixture)
    }

    /// The kernels, to choose a plan with.
    pub fn kernels(&self) -> &Kernels {
        &self.kernels
    }

    /// Runs the call once and compares it with the oracle, on the first and last streams. Returns
    /// the largest relative error.
    pub fn check(&mut self, plan: AttentionPlan) -> anyhow::Result<f64> {
        self.refill(0)?;
        let output = self.call(0, plan)?;
        if self.expected.is_empty() {
            self.expected = self.consult_oracle()?;
        }
        let Some(output) = output else { return Ok(0.0) };
        let output = output.download(self.kernels.client())?;
        let tolerance = if self.precision == Precision::F32 {
            plan.routine.tolerance()
        } else {
            Tolerance::Half
        };
        self.expected.iter().try_fold(0f64, |worst, ([sequence, head, token], expected)| {
            let error = compare_vectors(
                output.vector(*sequence, *head, *token),
                expected,
                tolerance.bound(),
            )
            .with_context(|| {
                format!("sequence {sequence}, head {head}, token {token} differs from the oracle")
            })?;
            Ok(worst.max(error))
        })
    }

    /// Times the call, replayed from a graph.
    pub fn time(&mut self, plan: AttentionPlan) -> anyhow::Result<Timing> {
        let copies = self.caches.len();
        let calls = match self.cell.work {
            Work::Decode | Work::Step => CALLS.next_multiple_of(copies),
            Work::Store | Work::Prefill => copies,
        };
        let (client, lengths) =
            (self.kernels.client().clone(), self.lengths(self.cell.length_before()));
        let grown = self.caches.iter().filter(|_| self.cell.appended() > 0);
        let grown: Vec<Handle> = grown.map(|cache| cache.handles().lengths.clone()).collect();
        let reset = || {
            grown.iter().for_each(|handle| client.write(handle, Bytes::from_elems(lengths.clone())))
        };
        time_replays(&client, calls, reset, || {
            (0..calls).try_for_each(|call| self.call(call % copies, plan).map(drop))
        })
    }

    fn lengths(&self, length: usize) -> Vec<u32> {
        vec![length as u32; self.cell.batch * self.cell.heads.kv]
    }

    fn chunk(&self, first: usize, tokens: usize) -> anyhow::Result<Chunk> {
        let Source { device, stream_stride, side_stride, .. } = &self.source;
        let heads = self.cell.heads;
        let side = |start: usize| {
            let handle = device
                .clone()
                .offset_start(((start + first * heads.dim) * self.precision.bytes()) as u64);
            let strides = [heads.kv * stream_stride, *stream_stride, heads.dim, 1];
            DeviceTensor::new(
                handle,
                [self.cell.batch, heads.kv, tokens, heads.dim],
                strides,
                self.precision,
            )
        };
        Ok(Chunk { keys: side(0)?, values: side(*side_stride)? })
    }

    /// Brings a copy to the state before the call.
    fn refill(&mut self, copy: usize) -> anyhow::Result<()> {
        self.kernels
            .client()
            .write(&self.caches[copy].handles().lengths, Bytes::from_elems(self.lengths(0)));
        if self.cell.length_before() > 0 {
            let chunk = self.chunk(0, self.cell.length_before())?;
            self.kernels.append(&mut self.caches[copy], &chunk)?;
        }
        Ok(())
    }

    fn call(&mut self, copy: usize, plan: AttentionPlan) -> anyhow::Result<Option<DeviceTensor>> {
        if self.cell.work == Work::Decode {
            return Ok(Some(self.kernels.attend(&self.caches[copy], &self.queries, plan)?));
        }
        let chunk = self.chunk(self.cell.length_before(), self.cell.appended())?;
        let cache = &mut self.caches[copy];
        Ok(match self.cell.work {
            Work::Store => self.kernels.append(cache, &chunk).map(|()| None)?,
            _ => Some(self.kernels.forward(cache, &chunk, &self.queries, plan)?),
        })
    }

    /// Checks what a store wrote, and computes the first and last rows of the two streams.
    fn consult_oracle(&self) -> anyhow::Result<Vec<([usize; 3], Vec<f64>)>> {
        let Cell { batch, heads, format, .. } = self.cell;
        let (shape, length) = (self.cell.workload().queries, self.cell.length_after());
        let oracle = Oracle::new(format, self.kernels.layout().shape());
        let pool = self.kernels.client().read_one(self.caches[0].handles().pool.clone())?;
        let mut expected = Vec::new();
        for (sequence, head) in [(0, 0), (batch - 1, heads.kv - 1)] {
            let Source { host, stream_stride, side_stride, .. } = &self.source;
            let start = (sequence * heads.kv + head) * stream_stride;
            let original = move |side: Side, position: usize| {
                &host[side as usize * side_stride + start + position * heads.dim..][..heads.dim]
            };
            let stored = oracle.read_head(
                bytemuck::cast_slice(&pool),
                self.table.row(sequence),
                head,
                length,
                original,
            );
            if self.cell.work == Work::Store {
                stored.check_stored().context("the store differs from the oracle")?;
            }
            for row in [0, shape.rows() - 1] {
                let (query_head, token) =
                    (head * shape.group + row % shape.group, row / shape.group);
                let query = self.host_queries.vector(sequence, query_head, token);
                expected.push((
                    [sequence, query_head, token],
                    stored.attend(query, shape.visible(token, length), self.queries.scale),
                ));
            }
        }
        Ok(expected)
    }
}
