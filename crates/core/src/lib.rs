//! The TurboQuant KV cache format, with no GPU code and no burn.
//!
//! A [`Format`] says how vectors are coded, a [`Layout`] says where their bytes go, and a
//! [`PageTable`] says which pages a sequence owns. [`cpu`] stores and attends over those bytes on
//! the host, and [`verify`] checks any implementation against an f64 oracle.
//!
//! Model code wants the `burn-turboquant` crate instead.

pub mod codebook;
pub mod cpu;
mod element;
pub mod file;
mod format;
pub mod index;
mod layout;
mod matrix;
mod pages;
mod plan_source;
pub mod pool;
mod random;
mod rotation;
mod session;
mod sparse;
mod step;
pub mod verify;

pub use element::{Element, Precision};
pub use format::{
    Codec, Format, FormatBuilder, FormatError, ModelFormat, PairWidth, Preset, RotationKind,
    ScalarWidth,
};
pub use layout::{
    Field, HeadShape, Layout, MAX_HEAD_DIM, MAX_TOKENS, ShapeError, Side, SideLayout,
};
pub use matrix::Matrix;
pub use pages::{PageError, PageTable};
pub use plan_source::PlanSource;
pub use random::SplitMix64;
pub use rotation::{Rotation, SEGMENT};
pub use session::{Session, SessionError};
pub use sparse::{SparseValues, ThresholdError};
pub use step::{Masking, NO_LOGIT, QueryShape, Workload};
