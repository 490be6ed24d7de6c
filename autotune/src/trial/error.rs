use std::fmt::Display;
use std::panic::{self, AssertUnwindSafe};
use turboquant_kernels::KernelError;
use turboquant_runtime::plans::InvalidInput;
use turboquant_verify::Mismatch;

/// Why a call has no time.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TrialError {
    /// There is no such call.
    #[error(transparent)]
    Invalid(#[from] InvalidInput),
    /// The device cannot run it.
    #[error(transparent)]
    Unsupported(#[from] KernelError),
    /// It ran, and its result is not the oracle's.
    #[error("it differs from the oracle at {0}")]
    Wrong(Mismatch),
    /// The driver failed.
    #[error("the device failed: {0}")]
    Device(String),
}

impl TrialError {
    /// A failure of the driver.
    #[doc(hidden)]
    pub fn device(reason: impl Display) -> Self {
        Self::Device(reason.to_string())
    }

    /// A driver's failure may reach us as a panic, and should cost only its own trial.
    pub(crate) fn catch<T>(trial: impl FnOnce() -> Result<T, Self>) -> Result<T, Self> {
        panic::catch_unwind(AssertUnwindSafe(trial))
            .unwrap_or_else(|_| Err(Self::device("it panicked")))
    }
}
