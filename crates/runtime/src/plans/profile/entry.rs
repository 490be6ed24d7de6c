//! One key's plan.

use crate::plans::{Call, Key, Plan};
use serde::Deserialize;

/// The plan of one key.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Written")]
#[non_exhaustive]
pub struct Entry {
    /// What it is for.
    pub key: Key,
    /// The winner, which is the default unless one beat it by more than the noise.
    pub plan: Plan,
    /// The time of the heuristic's plan, in microseconds, if it was measured.
    pub default_us: Option<f64>,
    /// That of this plan.
    pub best_us: Option<f64>,
    /// Whether the search ended before its time did. If not, the next tuning takes it up again.
    pub complete: bool,
}

impl Entry {
    /// One that has been timed.
    #[doc(hidden)]
    pub fn timed(key: Key, plan: Plan, default_us: f64, best_us: f64, complete: bool) -> Self {
        Self { key, plan, default_us: Some(default_us), best_us: Some(best_us), complete }
    }
}

/// The key says which kind of plan it has.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    key: Key,
    plan: toml::Table,
    default_us: Option<f64>,
    best_us: Option<f64>,
    #[serde(default)]
    complete: bool,
}

impl TryFrom<Written> for Entry {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let Written { key, plan, default_us, best_us, complete } = written;
        key.check().map_err(|error| error.to_string())?;
        let plan = match key.call {
            Call::Store => plan.try_into().map(Plan::Store),
            Call::Decode | Call::Prefill => plan.try_into().map(Plan::Attention),
        };
        let plan = plan.map_err(|error| format!("the plan of `{key}`: {}", error.message()))?;
        match [default_us, best_us]
            .into_iter()
            .flatten()
            .find(|time| !(time.is_finite() && *time >= 0.0))
        {
            Some(time) => Err(format!("expected microseconds as the times of `{key}`, got {time}")),
            None => Ok(Self { key, plan, default_us, best_us, complete }),
        }
    }
}
