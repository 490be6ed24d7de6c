//! Turning samples into a time.

use anyhow::Context;
use cubecl::client::Graph;
use cubecl::future::block_on;
use cubecl::prelude::Client;
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};

const SAMPLES: usize = 21;
/// A slow call gets fewer samples, down to these, so as to end in about [`PATIENCE`].
const FEWEST_SAMPLES: usize = 5;
const PATIENCE: Duration = Duration::from_secs(3);
/// Long enough for an idle GPU to raise its clocks.
const WARM_UP: Duration = Duration::from_millis(30);
/// Several times any processor's last-level cache.
const COLD_BYTES: usize = 512 << 20;

/// Runs a few calls, and returns the time of one in microseconds.
pub type Sampler<'a> = Box<dyn FnMut() -> anyhow::Result<f64> + 'a>;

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
    /// Warms up, and takes the samples.
    pub fn measure(mut sample: impl FnMut() -> anyhow::Result<f64>) -> anyhow::Result<Self> {
        let start = Instant::now();
        while start.elapsed() < WARM_UP {
            sample()?;
        }
        let (start, mut samples) = (Instant::now(), Vec::new());
        while samples.len() < if start.elapsed() < PATIENCE { SAMPLES } else { FEWEST_SAMPLES } {
            samples.push(sample()?);
        }
        samples.sort_by(f64::total_cmp);
        // More digits would only be noise in a result file.
        let quartile =
            |index: usize| (samples[(samples.len() - 1) * index / 4] * 100.0).round() / 100.0;
        Ok(Self { median_us: quartile(2), low_us: quartile(1), high_us: quartile(3) })
    }

    /// From the first quartile to the third.
    pub fn spread_us(&self) -> f64 {
        self.high_us - self.low_us
    }
}

/// The calls of one sample. They cycle through copies of their memory, so that none finds its bytes
/// in the processor's cache.
#[derive(Clone, Copy, Debug)]
pub struct Rounds {
    /// Copies of the memory.
    pub copies: usize,
    /// Calls in all.
    pub calls: usize,
}

impl Rounds {
    /// Calls that spread the cost of starting a graph.
    pub const AMORTIZING: usize = 20;

    /// For calls that each touch `bytes`: at least `calls`, and as many on each copy.
    pub fn new(bytes: usize, calls: usize) -> Self {
        let copies = COLD_BYTES.div_ceil(bytes.max(1)).min(256);
        Self { copies, calls: calls.next_multiple_of(copies) }
    }

    /// The copy of each call.
    pub fn each(self) -> impl Iterator<Item = usize> {
        (0..self.calls).map(move |call| call % self.copies)
    }
}

/// Records what `launch` queues. It is run once before that.
pub(crate) fn record(
    client: &Client,
    mut launch: impl FnMut() -> anyhow::Result<()>,
) -> anyhow::Result<Graph> {
    client.graph_prepare()?;
    let warmed = launch();
    client.start_capture()?;
    let launched = warmed.and_then(|()| launch());
    let graph = client.stop_capture();
    launched?;
    Ok(graph?)
}

/// One replay, in microseconds on the device's clock.
pub(crate) fn time_replay(client: &Client, graph: &Graph) -> anyhow::Result<f64> {
    // SAFETY: the graph keeps its buffers alive, and nothing else runs on them meanwhile.
    let (replayed, duration) = client.profile(|| unsafe { graph.replay() }, "replay")?;
    replayed?;
    let ticks = block_on(duration.resolve()).context("the device gave no timestamps")?;
    Ok(ticks.duration().as_secs_f64() * 1e6)
}
