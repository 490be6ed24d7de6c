//! Attention.
//!
//! A decode routine reads the codes. Each of its cubes takes one stream, a block of query rows and
//! a split of the tokens, and leaves a partial softmax for each row. The merge then adds the splits
//! and the exact tokens by log-sum-exp, and rotates the result back. The [staged](mma::staged) routines need none.

mod blueprint;
mod destination;
mod exact;
pub(crate) mod launch;
mod merge;
mod mma;
mod portable;
mod queries;
mod routine;
pub(crate) mod routines;
mod seen;
mod sparse;
mod work;

use turboquant_core::NO_LOGIT;

/// The logit of a token that a row must not see. It has no weight even against [`NO_LOGIT`].
const MASKED: f32 = -2.0e30;

/// How far a logit may pass its row's reference before the reference is raised. Weights have
/// the range for it, and it makes rescaling the sums rare.
const HEADROOM: f32 = 8.0;
