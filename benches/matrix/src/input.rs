//! Reading what a user gives, and writing files whole.

use anyhow::Context;
use std::fmt::Display;
use std::path::Path;
use turboquant_core::file;

/// A fault in a matrix, a result file or a document.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InputError(pub(crate) String);

impl InputError {
    pub(crate) fn in_file(path: &Path, reason: impl Display) -> Self {
        Self(format!("{}: {reason}", path.display()))
    }
}

pub(crate) fn read_text(path: &Path) -> Result<String, InputError> {
    file::read_text(path).map_err(|error| InputError::in_file(path, error))
}

pub(crate) fn write_whole(path: &Path, text: &str) -> anyhow::Result<()> {
    file::write_whole(path, text).with_context(|| format!("cannot write {}", path.display()))
}
