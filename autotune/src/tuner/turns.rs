//! Tuners on one kind of device take turns, so that neither is in the other's timings.
//!
//! They compile and check together, and time alone. Without the files they only lose that quiet.

use crate::Identity;
use crate::search::Phase;
use std::fs::{File, TryLockError};
use std::time::{Duration, Instant};

/// A tuner that has been suspended must not stop the others for good.
const PATIENCE: Duration = Duration::from_secs(60);

struct Locks {
    device: File,
    /// Held while waiting for the device, so that one who waits to time is not passed for ever.
    queue: File,
}

pub(super) struct Turns {
    locks: Option<Locks>,
    phase: Option<Phase>,
}

impl Turns {
    pub fn new(device: &Identity) -> Self {
        let open = |role| {
            let path = std::env::temp_dir().join(format!("turboquant-{}.{role}", device.slug()));
            // Another user's can be locked, though not written.
            File::create_new(&path).or_else(|_| File::open(&path)).ok()
        };
        let locks =
            open("device").zip(open("queue")).map(|(device, queue)| Locks { device, queue });
        Self { locks, phase: None }
    }

    /// Waits for a turn, but not past `deadline`.
    pub fn enter(&mut self, phase: Phase, deadline: Option<Instant>) {
        let Some(Locks { device, queue }) = &self.locks else { return };
        if self.phase.replace(phase) == Some(phase) {
            return;
        }
        let limit = Instant::now() + PATIENCE;
        let limit = deadline.map_or(limit, |deadline| deadline.min(limit));
        let wait = |file, lock: fn(&File) -> Result<(), TryLockError>| {
            while matches!(lock(file), Err(TryLockError::WouldBlock)) && Instant::now() < limit {
                std::thread::sleep(Duration::from_millis(1));
            }
        };
        let _ = device.unlock();
        wait(queue, File::try_lock);
        wait(device, if phase == Phase::Timing { File::try_lock } else { File::try_lock_shared });
        let _ = queue.unlock();
    }
}
