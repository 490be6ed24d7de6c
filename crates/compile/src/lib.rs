//! Compiles the TurboQuant kernels for a GPU that need not be present.
//!
//! The library's own launch code runs against a stand-in for the device, which has the target's limits
//! and features and only notes what it is asked to launch. So a [`Kernel`] is just what such a GPU
//! would be given. It can then be written as source, or built into a binary.
//!
//! It is a part of the `turboquant` command, and no API: any release may change it.

#![doc(hidden)]

mod binary;
mod kernel;
mod launches;
mod target;

pub use kernel::{HotLoop, Kernel, Output, Resources};
pub use launches::kernels;
pub use target::Target;

use turboquant_kernels::KernelError;

/// Why there is no output.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum CompileError {
    #[error("unknown target `{name}`: expected one of {}", Target::ALL.iter().map(Target::to_string).collect::<Vec<_>>().join(", "))]
    UnknownTarget { name: String },
    #[error(transparent)]
    Shape(#[from] turboquant_runtime::plans::InvalidInput),
    #[error(transparent)]
    Refused(#[from] KernelError),
    #[error("{what} needs {needs}")]
    Unavailable { what: String, needs: String },
    #[error("{kernel} does not compile: {reason}")]
    Compiler { kernel: String, reason: String },
    #[error("cannot write {}: {reason}", path.display())]
    Write { path: std::path::PathBuf, reason: std::io::Error },
}
