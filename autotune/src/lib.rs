//! Chooses how to launch the TurboQuant kernels on a device.
//!
//! A [`Planner`] answers at once, from a profile or else from the device's properties. A [`Tuner`]
//! searches for the best plans and writes a profile, and a [`Checker`] times one again.
//! `docs/tuning.md` has the method.

mod grid;
mod heuristic;
mod key;
mod occupancy;
mod plan;
mod planner;
mod profile;
mod search;
pub mod text;
pub mod trial;
mod tuner;

#[doc(hidden)]
pub use grid::vary;
pub use heuristic::{default_plan, default_plan_of, for_lengths};
pub use key::{Call, Key};
pub use plan::Plan;
pub use planner::{Choice, Planner};
pub use profile::{Entry, Identity, Profile, ProfileError, ProfileFault};
pub use search::{Fault, Search};
pub use tuner::{Checked, Checker, Outcome, TuneError, Tuned, Tuner, Tuning};
