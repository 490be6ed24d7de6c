//! Tuning from a program. `turboquant tune` does the same from a shell.

use crate::{Error, QuantizedKvConfig, engine};
use burn::tensor::Device;
use turboquant_autotune::Tuner;
use turboquant_runtime::Engine;

pub use turboquant_autotune::{
    Call, Entry, Fault, Heads, Key, Outcome, Plan, Search, TrialError, Tuned, Tuning,
};
pub use turboquant_kernels::{AttentionPlan, Routine, StorePlan};

impl QuantizedKvConfig {
    /// Finds the fastest plans of such a cache under `query_heads`, for caches that are made
    /// afterwards. They are saved in the file of [`with_profile`](Self::with_profile), or else in the
    /// user's profile. Keys that it already has are kept, so a second call returns at once.
    ///
    /// It touches no cache of the caller's. The CPU has nothing to tune.
    ///
    /// ```no_run
    /// use burn_turboquant::{QuantizedKvConfig, tune::Tuning};
    ///
    /// let (device, config) = (Default::default(), QuantizedKvConfig::new(8, 128));
    /// let mut tuning = Tuning::default();
    /// tuning.batches = vec![1, 16];
    /// config.tune(&device, 32, &tuning)?;
    /// let kv = config.init(&device)?;
    /// # Ok::<(), burn_turboquant::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`init`](Self::init), or if the sizes make no call, the profile cannot be written, or
    /// a plan gave a wrong result. The profile then has the keys that were finished.
    pub fn tune(
        &self,
        device: &Device,
        query_heads: usize,
        tuning: &Tuning,
    ) -> Result<Vec<Tuned>, Error> {
        let settings = self.settings()?;
        let gpu = match engine::open(settings.layout, None, device)? {
            Engine::Gpu(gpu) => gpu,
            Engine::Cpu(_) => return Ok(Vec::new()),
            Engine::Remote(..) => {
                return Err(failed("a remote device is tuned on its own machine"));
            }
        };
        let heads = Heads { query: query_heads, ..Heads::of(settings.layout, 1) };
        if heads.value_dim() != settings.layout.values().dim {
            return Err(failed("keys and values of different widths have only the heuristic"));
        }
        let keys =
            tuning.keys(settings.format, heads, gpu.kernels.capabilities()).map_err(failed)?;
        let mut tuning = tuning.clone();
        tuning.out = tuning.out.or(settings.profile.map(|path| path.to_path_buf()));

        let tuner = Tuner::new(gpu.kernels.client(), &keys, &tuning).map_err(failed)?;
        let tuned: Vec<Tuned> = tuner.collect::<Result<_, _>>().map_err(failed)?;
        let fault = tuned
            .iter()
            .find_map(|tuned| Some(format!("{}: {}", tuned.key, tuned.faults.first()?)));
        fault.map_or(Ok(tuned), |fault| Err(failed(fault)))
    }
}

fn failed(reason: impl ToString) -> Error {
    Error::Tune { reason: reason.to_string() }
}
