//! A result file: one run on one device.

use crate::input::{read_text, write_whole};
use crate::machine::Machine;
use crate::model::ModelSize;
use crate::{InputError, Library};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use turboquant_autotune::trial::{Cell, Timing, TrialError};
use turboquant_verify::Mismatch;

const VERSION: u32 = 1;

/// What was measured on one device.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Results {
    version: u32,
    #[serde(flatten)]
    pub(crate) machine: Machine,
    pub(crate) peer_versions: BTreeMap<Library, String>,
    pub(crate) rows: Vec<Row>,
}

/// One cell's results.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub(crate) group: String,
    #[serde(flatten)]
    pub(crate) cell: Cell,
    /// One that the matrix asked for. It is a name, since results outlive routines.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) routine: Option<String>,
    pub(crate) plan: Option<String>,
    pub(crate) plan_source: Option<String>,
    pub(crate) bytes: usize,
    pub(crate) relative_error: Option<f64>,
    pub(crate) time: Outcome,
    pub(crate) peers: Vec<Peer>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) model: Option<ModelSteps>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Outcome {
    Measured(Timing),
    /// It could not run, for this reason.
    Skipped(String),
    /// It gave a wrong result, and so was not timed.
    Wrong(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Peer {
    pub library: Library,
    pub kernel: String,
    pub time: Outcome,
    /// Of a whole model while it decodes, beyond its weights.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peak_bytes: Option<u64>,
}

/// The time of a whole model's step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ModelSteps {
    pub size: ModelSize,
    pub quantized: Outcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pooled: Option<Outcome>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub aged: Option<AgedSteps>,
    pub dense: Outcome,
}

/// The same in an ageing format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct AgedSteps {
    pub format: String,
    pub quantized: Outcome,
    pub pooled: Outcome,
}

impl Outcome {
    /// A driver's failure may reach us as a panic, and should cost only its own cell.
    pub fn of(measure: impl FnOnce() -> anyhow::Result<Timing>) -> Self {
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(measure)) {
            Ok(Ok(timing)) => Self::Measured(timing),
            Ok(Err(error))
                if error.is::<Mismatch>()
                    || matches!(error.downcast_ref(), Some(TrialError::Wrong(_))) =>
            {
                Self::Wrong(format!("{error:#}"))
            }
            Ok(Err(error)) => Self::Skipped(format!("{error:#}")),
            Err(_) => Self::Skipped("it panicked".into()),
        }
    }

    pub fn median_us(&self) -> Option<f64> {
        match self {
            Self::Measured(timing) => Some(timing.median_us),
            Self::Skipped(_) | Self::Wrong(_) => None,
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Measured(timing) => write!(f, "{:.1} µs", timing.median_us),
            Self::Skipped(reason) => write!(f, "skipped ({reason})"),
            Self::Wrong(reason) => write!(f, "WRONG ({reason})"),
        }
    }
}

impl Results {
    pub(crate) fn new(machine: Machine) -> Self {
        Self { version: VERSION, machine, peer_versions: BTreeMap::new(), rows: Vec::new() }
    }

    /// Reads a file that [`save`](Self::save) wrote.
    pub fn load(path: &Path) -> Result<Self, InputError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let text = read_text(path)?;
        let malformed = |error| {
            InputError::in_file(
                path,
                format!("it is not a result file of `turboquant bench` ({error})"),
            )
        };
        match serde_json::from_str(&text).map_err(malformed)? {
            Versioned { version: VERSION } => serde_json::from_str(&text).map_err(malformed),
            Versioned { version } => Err(InputError::in_file(
                path,
                format!("expected a result file of version {VERSION}, got {version}"),
            )),
        }
    }

    /// Writes them as JSON, whole or not at all.
    pub fn save(&self, path: &Path) -> anyhow::Result<()> {
        write_whole(path, &(serde_json::to_string_pretty(self)? + "\n"))
    }

    /// How many of our own measurements gave a wrong result.
    pub fn wrong(&self) -> usize {
        let ours = self.rows.iter().flat_map(|row| {
            let steps = row.model.iter().flat_map(|model| {
                let aged = model.aged.iter().flat_map(|aged| [&aged.quantized, &aged.pooled]);
                model.pooled.iter().chain([&model.quantized]).chain(aged)
            });
            steps.chain([&row.time])
        });
        ours.filter(|outcome| matches!(outcome, Outcome::Wrong(_))).count()
    }
}

impl Row {
    pub(crate) fn label(&self) -> String {
        self.routine
            .as_ref()
            .map_or(self.cell.to_string(), |routine| format!("{}, {routine}", self.cell))
    }

    /// The least time among the peers that `counts`.
    pub(crate) fn fastest_peer_us(&self, counts: impl Fn(&Peer) -> bool) -> Option<f64> {
        self.peers
            .iter()
            .filter(|peer| counts(peer))
            .filter_map(|peer| peer.time.median_us())
            .min_by(f64::total_cmp)
    }

    /// That of the fastest peer on a dense cache.
    pub(crate) fn baseline_us(&self) -> Option<f64> {
        self.fastest_peer_us(|peer| peer.library.is_dense())
    }

    /// That of the fastest one on an FP8 cache.
    pub(crate) fn fp8_us(&self) -> Option<f64> {
        self.fastest_peer_us(|peer| peer.library.is_fp8())
    }

    pub(crate) fn speed_up(&self) -> Option<f64> {
        Some(self.baseline_us()? / self.time.median_us()?)
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.label(), self.time)?;
        for Peer { library, kernel, time, .. } in &self.peers {
            write!(f, "; {library} {kernel} {time}")?;
        }
        match &self.model {
            Some(ModelSteps { quantized, pooled, dense, .. }) => {
                write!(f, "; model {quantized}, dense {dense}")?;
                pooled.iter().try_for_each(|pooled| write!(f, ", pooled {pooled}"))
            }
            None => Ok(()),
        }
    }
}
