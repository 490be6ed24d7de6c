//! Chooses how to launch the TurboQuant kernels on a device. `docs/tuning.md` has the method.
//!
//! Programs tune through `burn-turboquant`, whose `tune` module has the types that are listed here. The
//! planner, the tuner and the profiles are hidden from these docs, and may change in any release.

mod grid;
mod heuristic;
mod key;
mod occupancy;
mod plan;
mod planner;
mod profile;
mod search;
#[doc(hidden)]
pub mod text;
#[doc(hidden)]
pub mod trial;
mod tuner;

pub use key::{Call, Key};
pub use plan::Plan;
pub use profile::Entry;
pub use search::{Fault, Search};
pub use trial::{Heads, InvalidInput, TrialError};
pub use tuner::{Outcome, Tuned, Tuning};

#[doc(hidden)]
pub use {
    grid::vary,
    heuristic::{default_plan, default_plan_of, for_lengths},
    planner::{Choice, Planner},
    profile::{Identity, Profile, ProfileError, ProfileFault},
    tuner::{Checked, Checker, TuneError, Tuner},
};
