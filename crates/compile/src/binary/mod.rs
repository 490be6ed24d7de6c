//! PTX and code objects, from the compiler that the runtimes use by default.

#[cfg(feature = "hip")]
mod amd;
#[cfg(feature = "hip")]
mod hot_loop;
#[cfg(feature = "cuda")]
mod nvidia;

use crate::target::Family;
use crate::{CompileError, Kernel, Output};
use std::path::Path;

impl Kernel {
    /// Writes its PTX or its AMD code object into `folder`. Under wgpu there is none.
    ///
    /// # Errors
    /// [`CompileError::Unavailable`] names what this build or machine lacks for it.
    #[cfg_attr(
        not(any(feature = "cuda", feature = "hip")),
        allow(unused_variables, reason = "there is no compiler")
    )]
    pub fn write_binary(&self, folder: &Path) -> Result<Option<Output>, CompileError> {
        match self.target.family {
            #[cfg(feature = "cuda")]
            Family::Nvidia { version } => nvidia::write(self, version, folder).map(Some),
            #[cfg(feature = "hip")]
            Family::Amd(_) => amd::write(self, folder).map(Some),
            Family::Spirv | Family::Wgsl => Ok(None),
            #[allow(unreachable_patterns, reason = "a build may have both")]
            _ => {
                Err(self
                    .unavailable(format!("a build with `--features {}`", self.target.runtime())))
            }
        }
    }

    fn unavailable(&self, needs: impl Into<String>) -> CompileError {
        CompileError::Unavailable {
            what: format!("a binary for {}", self.target),
            needs: needs.into(),
        }
    }
}
