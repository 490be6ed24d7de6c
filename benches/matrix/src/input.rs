//! Reading what a user gives, and writing files whole.

use anyhow::Context;
use std::fmt::Display;
use std::fs;
use std::io::Write;
use std::path::Path;

/// A fault in a matrix, a result file or a document.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InputError(pub(crate) String);

impl InputError {
    pub(crate) fn in_file(path: &Path, reason: impl Display) -> Self {
        Self(format!("{}: {reason}", path.display()))
    }
}

/// UTF-8, or UTF-16 with a byte-order mark, as a redirection in PowerShell writes.
pub(crate) fn read_text(path: &Path) -> Result<String, InputError> {
    let bytes = fs::read(path).map_err(|error| InputError::in_file(path, error))?;
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>())
            .ok()
            .filter(|_| odd.is_empty())
    };
    match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
    .ok_or_else(|| InputError::in_file(path, "it is not UTF-8 or UTF-16 text"))
}

/// The file has its old content or its new, whatever happens.
pub(crate) fn write_whole(path: &Path, text: &str) -> anyhow::Result<()> {
    let write = || {
        let folder = std::path::absolute(path)?.with_file_name("");
        fs::create_dir_all(&folder)?;
        // A plain `create` gives the file the usual permissions.
        let mut file =
            tempfile::Builder::new().make_in(folder, |path| fs::File::create_new(path))?;
        file.write_all(text.as_bytes())?;
        file.persist(path)?;
        anyhow::Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
