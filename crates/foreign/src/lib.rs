//! The engine of a TurboQuant cache, in the memory and streams of another framework.
//!
//! The caller owns every buffer, and lends them to a [`Layer`] by their addresses. CubeCL can take neither a foreign
//! pointer nor a foreign stream. So on a GPU the launch code runs against a recorder, once for each kind of call, and
//! what it recorded is then launched through the driver, on the caller's thread.
//!
//! It serves the Python package, and may change in any release.

#![doc(hidden)]

mod call;
mod error;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod gpu;
mod host;
mod layer;
#[cfg(feature = "gpu")]
mod recorder;

pub use call::{Action, Buffer, COUNT_PLANES, Call, Role, Tensor};
pub use error::Error;
pub use layer::{Layer, Place, Settings};
#[cfg(feature = "gpu")]
pub use recorder::{Event, Recorder};
