//! One run at a time on a session.

use crate::output::note;
use same_file::Handle;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use turboquant_core::file;

/// Holds a session's file, which is made empty if there is none.
pub struct Lock {
    path: PathBuf,
    file: File,
}

impl Lock {
    /// Waits for any other run, and fails if the session could not be saved.
    pub fn take(session: &Path) -> io::Result<Self> {
        let mut path = file::target(session)?;
        if path.metadata().is_ok_and(|old| !old.is_file()) {
            return Err(io::Error::other("it is not a plain file"));
        }
        drop(file::draft_of(&path, true)?);
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false);
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        if cfg!(windows) {
            // A lock there would keep us from reading and replacing the file too.
            path.add_extension("lock");
        }
        loop {
            let file = options.open(&path)?;
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    note(format_args!("waiting for another run on {}", session.display()));
                    file.lock()?;
                }
                result => result?,
            }
            // The other run has put a new file in its place.
            if is_at(&file, &path) {
                return Ok(Self { path, file });
            }
        }
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    let own = file.try_clone().and_then(Handle::from_file);
    matches!((own, Handle::from_path(path)), (Ok(own), Ok(there)) if own == there)
}

impl Drop for Lock {
    fn drop(&mut self) {
        if is_at(&self.file, &self.path) && self.file.metadata().is_ok_and(|own| own.len() == 0) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
