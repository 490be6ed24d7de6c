//! The TurboQuant KV cache's formats and sessions, and an [`index`] of coded vectors, with no GPU code
//! and no burn.
//!
//! Model code wants the `burn-turboquant` crate, which has the same formats and sessions.
//!
//! The page layout, the CPU path and the pool's books are here too. They are hidden from
//! these docs: they serve the other turboquant crates, and may change in any release.

mod element;
mod format;
pub mod index;
mod layout;
mod mask;
mod matrix;
mod memory;
mod pages;
mod plan_source;
mod random;
mod rotation;
mod session;
mod sparse;
mod step;
mod vector;

pub use element::Precision;
pub use format::{
    Codec, Format, FormatBuilder, FormatError, ModelFormat, PairWidth, Preset, RotationKind,
    ScalarWidth,
};
pub use layout::{MAX_TOKENS, ShapeError};
pub use mask::{MAX_DRAFTS, MaskError};
pub use plan_source::PlanSource;
pub use pool::{PoolError, Resumed, SequenceId};
pub use session::{Session, SessionError};
pub use sparse::{SparseValues, ThresholdError};
pub use vector::{MAX_HEAD_DIM, Side};

#[doc(hidden)]
pub mod codebook;
#[doc(hidden)]
pub mod cpu;
#[doc(hidden)]
pub mod file;
#[doc(hidden)]
pub mod pool;
#[doc(hidden)]
pub mod protection;

#[doc(hidden)]
pub use {
    element::Element,
    layout::{Field, HeadShape, Layout, Seen, SideLayout, Tier, Variant},
    mask::{Mask, Sight},
    matrix::Matrix,
    memory::can_allocate,
    pages::{PageError, PageTable},
    random::SplitMix64,
    rotation::Rotation,
    step::{Masking, NO_LOGIT, Operation, QueryShape, StepSequence, Workload},
    vector::SEGMENT,
};
