//! The launch plan of each call, from a profile or the heuristic. `docs/tuning.md` has the method.

mod heuristic;
mod key;
mod occupancy;
mod plan;
mod planner;
pub mod profile;
mod ragged;
mod sizes;
pub mod text;

pub use heuristic::{default_plan, default_plan_of};
pub(crate) use heuristic::{default_unstaged_plan, with_default_splits};
pub use key::{Call, Key};
pub use occupancy::Occupancy;
pub use plan::Plan;
pub use planner::{Choice, Planner};
pub use ragged::for_contexts;
pub(crate) use ragged::{split_tokens, splits_by_tokens, splits_of};
pub use sizes::{Heads, InvalidInput, Tokens, check_batch};
