//! Turning samples into a time.

use super::TrialError;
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
    /// Warms up, and takes the samples. Each is the time of one call, in microseconds.
    pub fn measure<E>(mut sample: impl FnMut() -> Result<f64, E>) -> Result<Self, E> {
        Ok(Self::interleaved(1, |_| sample())?[0])
    }

    /// The same for several calls, which take turns so that a drift of the clocks favours none.
    pub fn interleaved<E>(
        calls: usize,
        mut sample: impl FnMut(usize) -> Result<f64, E>,
    ) -> Result<Vec<Self>, E> {
        let start = Instant::now();
        while start.elapsed() < WARM_UP {
            (0..calls).try_for_each(|call| sample(call).map(drop))?;
        }
        let (start, mut samples) = (Instant::now(), vec![Vec::new(); calls]);
        for round in 0..SAMPLES {
            if round >= FEWEST_SAMPLES && start.elapsed() > PATIENCE {
                break;
            }
            for call in (0..calls).map(|turn| (turn + round) % calls) {
                samples[call].push(sample(call)?);
            }
        }
        Ok(samples.into_iter().map(Self::of).collect())
    }

    /// There must be a sample.
    pub(crate) fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        // More digits would only be noise in a result file.
        let quartile =
            |index: usize| (samples[(samples.len() - 1) * index / 4] * 100.0).round() / 100.0;
        Self { median_us: quartile(2), low_us: quartile(1), high_us: quartile(3) }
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

/// Launches that were recorded as a graph, so that the host takes no part in their time.
pub struct Recording {
    client: Client,
    graph: Graph,
}

impl Recording {
    /// Records what `launch` queues. It is run once before that.
    pub fn new(
        client: &Client,
        mut launch: impl FnMut() -> Result<(), TrialError>,
    ) -> Result<Self, TrialError> {
        client.graph_prepare().map_err(TrialError::device)?;
        let warmed = TrialError::catch(&mut launch);
        // Only stopping returns the stream to normal, so it happens whatever has failed.
        client.start_capture().map_err(TrialError::device)?;
        let launched = warmed.and_then(|()| TrialError::catch(launch));
        let graph = client.stop_capture();
        launched?;
        Ok(Self { client: client.clone(), graph: graph.map_err(TrialError::device)? })
    }

    /// Times one replay, in microseconds.
    ///
    /// # Safety
    /// The buffers that the launches were given must still be alive, and used by this thread alone.
    pub unsafe fn time(&self) -> Result<f64, TrialError> {
        // SAFETY: the caller's promise.
        time_on_device(&self.client, || unsafe { self.graph.replay() }.map_err(TrialError::device))
    }
}

/// What `launch` queues, in microseconds on the device's clock.
pub(super) fn time_on_device(
    client: &Client,
    launch: impl FnOnce() -> Result<(), TrialError> + Send,
) -> Result<f64, TrialError> {
    let (launched, duration) = client.profile(launch, "trial").map_err(TrialError::device)?;
    launched?;
    let ticks = block_on(duration.resolve()).ok_or(TrialError::device("it gave no timestamps"))?;
    Ok(ticks.duration().as_secs_f64() * 1e6)
}
