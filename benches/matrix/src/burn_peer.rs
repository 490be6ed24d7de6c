//! burn's own attention, on a dense cache.

use anyhow::ensure;
use burn::tensor::module::attention;
use burn::tensor::{DType, Device, Distribution, Tensor, capture};
use turboquant_autotune::trial::{Cell, Rounds, Timing};
use turboquant_core::Precision;

/// The workspace asks for this one.
pub(crate) const VERSION: &str = "0.22";

#[derive(Clone, Copy)]
pub(crate) struct BurnDevice<'a> {
    pub device: &'a Device,
    pub precision: Precision,
    pub is_gpu: bool,
}

impl BurnDevice<'_> {
    pub fn dtype(self) -> DType {
        match self.precision {
            Precision::F32 => DType::F32,
            Precision::F16 => DType::F16,
            Precision::Bf16 => DType::BF16,
        }
    }

    pub fn normal(self, dims: [usize; 4]) -> Tensor<4> {
        Tensor::random(dims, Distribution::Normal(0.0, 1.0), (self.device, self.dtype()))
    }

    /// On the CPU, burn aborts where it cannot allocate. Its attention takes about as much again as one of
    /// the `caches`, and so does making one.
    pub fn require_memory(self, cell: &Cell, caches: usize) -> anyhow::Result<()> {
        let sizes = cache_dims(cell).into_iter().chain([2, self.precision.bytes(), caches + 1]);
        let bytes = sizes.fold(1, usize::saturating_mul);
        ensure!(
            self.is_gpu || turboquant_core::can_allocate(bytes),
            "its dense caches need {bytes} bytes, which is more than this machine's memory"
        );
        Ok(())
    }

    /// A baseline has to be burn at its best.
    pub fn require_autotune(self) -> anyhow::Result<()> {
        ensure!(
            cfg!(feature = "autotune") || !self.is_gpu,
            "this build lacks the `autotune` feature"
        );
        Ok(())
    }

    /// In microseconds, from one wait for the device to the next. A sample lasts milliseconds.
    pub fn time_of<T>(self, work: impl FnOnce() -> T) -> anyhow::Result<(T, f64)> {
        self.device.sync()?;
        let start = std::time::Instant::now();
        let result = work();
        self.device.sync()?;
        Ok((result, start.elapsed().as_secs_f64() * 1e6))
    }

    /// Times replays of `step`, which makes `calls` calls.
    pub fn time_replays<T>(
        self,
        calls: usize,
        mut step: impl FnMut() -> T,
    ) -> anyhow::Result<Timing> {
        // Tuning allocates much that the graph should not hold on to.
        self.time_of(&mut step)?;
        let mut graph = capture(self.device, step);
        ensure!(graph.is_hardware() || !self.is_gpu, "burn could not capture it as a graph");
        Timing::measure(|| {
            // SAFETY: the step borrows its tensors for as long as the graph lives, on this thread.
            let ((), time) = self.time_of(|| _ = unsafe { graph.replay() })?;
            Ok(time / calls as f64)
        })
    }
}

/// `[batch, kv_heads, context, dim]`.
pub(crate) fn cache_dims(cell: &Cell) -> [usize; 4] {
    [cell.batch.sequences(), cell.heads.kv, cell.batch.longest(), cell.heads.dim]
}

/// One token's attention. burn has no grouped queries, so a group goes in as queries of one head,
/// which also reads the cache only once.
pub(crate) fn attend(queries: Tensor<4>, [keys, values]: [Tensor<4>; 2]) -> Tensor<4> {
    let ([batch, heads, _, dim], kv_heads) = (queries.dims(), keys.dims()[1]);
    let packed = queries.reshape([batch, kv_heads, heads / kv_heads, dim]);
    attention(packed, keys, values, None, None, Default::default()).reshape([batch, heads, 1, dim])
}

pub(crate) fn time(burn: BurnDevice, cell: &Cell) -> anyhow::Result<Timing> {
    burn.require_autotune()?;
    let dims = cache_dims(cell);
    let rounds = Rounds::new(
        2 * dims.iter().product::<usize>() * burn.precision.bytes(),
        if burn.is_gpu { Rounds::AMORTIZING } else { 1 },
    );
    burn.require_memory(cell, rounds.copies)?;
    let caches: Vec<_> =
        (0..rounds.copies).map(|_| [burn.normal(dims), burn.normal(dims)]).collect();
    let queries = burn.normal([dims[0], cell.heads.query, 1, cell.heads.dim]);
    burn.time_replays(rounds.calls, || {
        rounds.each().map(|copy| attend(queries.clone(), caches[copy].clone())).collect::<Vec<_>>()
    })
}
