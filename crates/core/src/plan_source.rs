//! Why a call was launched as it was.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// Where a launch plan came from. The first that has one is used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PlanSource {
    /// A profile that the caller named.
    Named(Arc<Path>),
    /// The profile that `turboquant tune` wrote for this user.
    User(Arc<Path>),
    /// A profile in the library.
    Shipped {
        /// Whether its plans were timed on such a device.
        measured: bool,
    },
    /// The device's properties alone.
    Heuristic,
}

impl fmt::Display for PlanSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(path) => write!(f, "the profile {}", path.display()),
            Self::User(path) => write!(f, "the user's profile {}", path.display()),
            Self::Shipped { measured: true } => f.write_str("the shipped profile"),
            Self::Shipped { measured: false } => f.write_str("the shipped profile (not measured)"),
            Self::Heuristic => f.write_str("the heuristic"),
        }
    }
}
