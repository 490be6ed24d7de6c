//! Searches for the fastest launch plans of the TurboQuant kernels on a device. `docs/reference/tuner.md` has the method.
//!
//! Programs tune through `burn-turboquant`, whose `tune` module has the types that are listed here. The tuner
//! itself is hidden from these docs, and may change in any release.

mod search;
#[doc(hidden)]
pub mod trial;
mod tuner;

pub use search::{Fault, Search};
pub use trial::TrialError;
pub use tuner::{Outcome, Tuned, Tuning};
pub use turboquant_runtime::plans::profile::Entry;
pub use turboquant_runtime::plans::{Call, Heads, InvalidInput, Key, Plan};

#[doc(hidden)]
pub use tuner::{Checked, Checker, TuneError, Tuner};
