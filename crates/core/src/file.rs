//! Reading files within limits, and text as any editor saves it; writing files whole.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Twice the largest tokenizers. Tokenizing a text takes many times its size in memory.
const MAX_TEXT_BYTES: u64 = 64 << 20;
/// A pipe or a device does not say its size beforehand, and may have no end.
const MAX_STREAM_BYTES: u64 = 1 << 30;

/// A file of any size that the memory holds.
pub fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    read_at_most(path, u64::MAX)
}

/// UTF-8, or UTF-16 with a byte-order mark, as a redirection in PowerShell writes.
pub fn read_text(path: &Path) -> io::Result<String> {
    decode_text(&read_at_most(path, MAX_TEXT_BYTES)?)
        .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "it is not UTF-8 or UTF-16 text"))
}

fn read_at_most(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    let limit = if metadata.is_file() { limit } else { limit.min(MAX_STREAM_BYTES) };
    let refuse = |reason| Err(io::Error::new(io::ErrorKind::FileTooLarge, reason));
    let too_large = || refuse(format!("it is larger than the limit of {} MiB", limit >> 20));
    let (size, mut bytes) = (metadata.len(), Vec::new());
    if size > limit {
        return too_large();
    }
    // What it holds is made into values while its bytes are still there.
    if !usize::try_from(size).is_ok_and(|size| crate::can_allocate(size.saturating_mul(2))) {
        return refuse(format!("its {size} bytes are too many for this machine's memory"));
    }
    bytes.try_reserve_exact(size as usize)?;
    file.take(limit.saturating_add(1)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit { too_large() } else { Ok(bytes) }
}

pub(crate) fn decode_text(bytes: &[u8]) -> Option<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| odd.is_empty())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
}

/// The file has its old content or its new, whatever happens. Its folder is made if need be, and a
/// link to it stays a link.
pub fn write_whole(path: &Path, content: impl AsRef<[u8]>) -> io::Result<()> {
    static DRAFTS: AtomicUsize = AtomicUsize::new(0);
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let old = fs::metadata(&path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) {
        // Renaming would replace a device or a pipe.
        return fs::write(path, content);
    }
    fs::create_dir_all(path.with_file_name(""))?;
    let number = DRAFTS.fetch_add(1, Ordering::Relaxed);
    let draft = path.with_file_name(format!(".turboquant-{}-{number}.tmp", std::process::id()));
    let written = File::create(&draft).and_then(|mut file| {
        file.write_all(content.as_ref())?;
        old.map_or(Ok(()), |old| file.set_permissions(old.permissions()))?;
        file.sync_all()
    });
    written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| _ = fs::remove_file(&draft))
}
