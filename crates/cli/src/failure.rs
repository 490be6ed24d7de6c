//! Errors, and the exit code of each.

use crate::output::note;
use std::io;
use std::process::ExitCode;
use turboquant_compile::CompileError;
use turboquant_kernels::GpuError;

/// A fault in what the user gave.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(pub String);

pub fn report(error: &anyhow::Error) -> ExitCode {
    // A reader such as `head` has all that it wants.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    note(format_args!("error: {error:#}"));
    let is_bad_input = error.is::<BadInput>()
        || error.is::<GpuError>()
        || matches!(error.downcast_ref(), Some(turboquant_core::SessionError::Read { .. }))
        || error.is::<turboquant_core::FormatError>()
        || error.is::<turboquant_core::index::VectorFileError>()
        || error.is::<turboquant_verify::tensor_file::ReadError>()
        || error.is::<turboquant_matrix::InputError>()
        || error.is::<turboquant_runtime::plans::InvalidInput>()
        || error.is::<turboquant_autotune::TuneError>()
        || matches!(
            error.downcast_ref(),
            Some(
                CompileError::Shape(_)
                    | CompileError::Refused(_)
                    | CompileError::Unavailable { .. }
            )
        )
        || error.downcast_ref().is_some_and(|error: &burn_turboquant::Error| {
            !matches!(error, burn_turboquant::Error::DeviceFailed { .. })
        })
        || error.downcast_ref().is_some_and(turboquant_llama::Error::is_bad_input);
    ExitCode::from(if is_bad_input { 2 } else { 1 })
}
