//! Timing launches on the device.

use anyhow::Context;
use cubecl::future::block_on;
use cubecl::prelude::Client;
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

const SAMPLES: usize = 21;
/// Long enough for an idle GPU to raise its clocks.
const WARM_UP: Duration = Duration::from_millis(30);

/// The time of one call, over several samples.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    /// The median, in microseconds.
    pub median_us: f64,
    /// The first quartile.
    pub low_us: f64,
    /// The third quartile.
    pub high_us: f64,
}

impl Timing {
    pub(crate) fn of(mut samples_us: Vec<f64>) -> Self {
        samples_us.sort_by(f64::total_cmp);
        let quartile = |index: usize| samples_us[(samples_us.len() - 1) * index / 4];
        Self { median_us: quartile(2), low_us: quartile(1), high_us: quartile(3) }
    }
}

/// Captures `launch`, which makes `calls` calls, and times replays of it, each after a `reset`.
pub(crate) fn time_replays(
    client: &Client,
    calls: usize,
    reset: impl Fn(),
    mut launch: impl FnMut() -> anyhow::Result<()>,
) -> anyhow::Result<Timing> {
    reset();
    client.graph_prepare()?;
    launch()?;
    client.start_capture()?;
    launch()?;
    let graph = client.stop_capture()?;

    let sample = || {
        reset();
        // SAFETY: the graph keeps its buffers alive, and nothing else runs on them meanwhile.
        let (replayed, duration) = client.profile(|| unsafe { graph.replay() }, "replay")?;
        replayed?;
        let ticks = block_on(duration.resolve()).context("the device gave no timestamps")?;
        anyhow::Ok(ticks.duration().as_secs_f64() * 1e6 / calls as f64)
    };
    let start = Instant::now();
    while start.elapsed() < WARM_UP {
        sample()?;
    }
    Ok(Timing::of((0..SAMPLES).map(|_| sample()).collect::<anyhow::Result<_>>()?))
}
