//! Reading files within limits, and text as any editor saves it; writing files whole.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

/// Twice the largest tokenizers. Tokenizing a text takes many times its size in memory.
const MAX_TEXT_BYTES: u64 = 64 << 20;
/// A pipe or a device does not say its size beforehand, and may have no end.
const MAX_STREAM_BYTES: u64 = 1 << 30;
/// Linux follows as many.
const MAX_LINKS: usize = 40;

/// A file of any size that the memory holds.
pub fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    read_file(path, u64::MAX)
}

/// UTF-8, or UTF-16 with a byte-order mark, as a redirection in PowerShell writes.
pub fn read_text(path: &Path) -> io::Result<String> {
    decode(&read_file(path, MAX_TEXT_BYTES)?)
}

/// The same from standard input.
pub fn read_stdin() -> io::Result<String> {
    decode(&read_at_most(io::stdin(), 0, MAX_TEXT_BYTES)?)
}

/// The same text, whichever system's editor saved it.
pub fn with_unix_line_ends(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

fn decode(bytes: &[u8]) -> io::Result<String> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "it is not UTF-8 or UTF-16 text")),
    }
}

fn read_file(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let limit = if metadata.is_file() { limit } else { limit.min(MAX_STREAM_BYTES) };
    read_at_most(file, metadata.len(), limit)
}

fn read_at_most(source: impl Read, size: u64, limit: u64) -> io::Result<Vec<u8>> {
    let refuse = |reason| Err(io::Error::new(io::ErrorKind::FileTooLarge, reason));
    let too_large = || refuse(format!("it is larger than the limit of {} MiB", limit >> 20));
    if size > limit {
        return too_large();
    }
    // What it holds is made into values while its bytes are still there.
    if !usize::try_from(size).is_ok_and(|size| crate::can_allocate(size.saturating_mul(2))) {
        return refuse(format!("its {size} bytes are too many for this machine's memory"));
    }
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(size as usize)?;
    source.take(limit.saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit { too_large() } else { Ok(bytes) }
}

/// The file has its old content or its new, whatever happens, and keeps its permissions. Its folder is made
/// if need be, and a link to it stays a link.
pub fn write_whole(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    replace(path, content.as_ref(), false)
}

/// The same, where a new file is its owner's alone.
pub fn write_private(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    replace(path, content.as_ref(), true)
}

fn replace(path: &Path, content: &[u8], is_private: bool) -> io::Result<()> {
    let old = fs::metadata(path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        // Renaming would replace a device or a pipe.
        return fs::write(path, content);
    }
    let path = target(path)?;
    let mut draft = draft_of(&path, is_private || old.is_some())?;
    draft.as_file_mut().write_all(content)?;
    draft.as_file().sync_all()?;
    old.map_or(Ok(()), |old| draft.as_file().set_permissions(old.permissions()))?;
    Ok(draft.persist(path).map(drop)?)
}

/// Where `path` leads, even by a link to a file that is not yet made.
pub fn target(path: &Path) -> io::Result<PathBuf> {
    let mut path = std::path::absolute(path)?;
    for _ in 0..MAX_LINKS {
        match fs::read_link(&path) {
            Ok(next) => path = path.with_file_name("").join(next),
            Err(_) => return Ok(path),
        }
    }
    Err(io::Error::other("its links go round in a circle"))
}

/// An empty file of a random name beside `path`.
pub fn draft_of(path: &Path, is_private: bool) -> io::Result<NamedTempFile> {
    let (folder, mut builder) = (path.with_file_name(""), tempfile::Builder::new());
    fs::create_dir_all(&folder)?;
    if !is_private {
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
    }
    builder.prefix(".turboquant-").suffix(".tmp").tempfile_in(folder)
}
