//! Tuners on one kind of device time one at a time, so that neither is in the other's timings. Without the
//! lock files they lose only that quiet.

use std::fs::{File, TryLockError};
use std::time::{Duration, Instant};
use turboquant_runtime::plans::profile::Identity;

/// A tuner that has been suspended must not stop the others for good.
const PATIENCE: Duration = Duration::from_secs(600);

struct Locks {
    device: File,
    /// Held while waiting for the device, so that whoever gives it up cannot take it straight back.
    queue: File,
}

pub(super) struct DeviceLock {
    locks: Option<Locks>,
    is_held: bool,
}

impl DeviceLock {
    pub fn new(device: &Identity) -> Self {
        let open = |role| {
            let path = std::env::temp_dir().join(format!("turboquant-{}.{role}", device.slug()));
            // Another user's can be locked, though not written.
            File::create_new(&path).or_else(|_| File::open(&path)).ok()
        };
        let locks =
            open("device").zip(open("queue")).map(|(device, queue)| Locks { device, queue });
        Self { locks, is_held: false }
    }

    /// Waits for the device, but not past `deadline`.
    pub fn acquire(&mut self, deadline: Option<Instant>) {
        let Some(Locks { device, queue }) = self.locks.as_ref().filter(|_| !self.is_held) else {
            return;
        };
        let limit = Instant::now() + PATIENCE;
        let limit = deadline.map_or(limit, |deadline| deadline.min(limit));
        for file in [queue, device] {
            while matches!(file.try_lock(), Err(TryLockError::WouldBlock)) && Instant::now() < limit
            {
                std::thread::sleep(Duration::from_millis(2));
            }
        }
        let _ = queue.unlock();
        self.is_held = true;
    }

    pub fn release(&mut self) {
        if let Some(Locks { device, .. }) = &self.locks {
            let _ = device.unlock();
        }
        self.is_held = false;
    }
}
