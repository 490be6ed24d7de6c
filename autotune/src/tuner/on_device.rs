//! A search's trials on a real device, against a clock.

use super::device_lock::DeviceLock;
use crate::search::{Space, Trials};
use crate::trial::{Cell, GpuFixture, Recording, TrialError};
use cubecl::prelude::Client;
use std::time::{Duration, Instant};
use turboquant_runtime::plans::Plan;
use turboquant_runtime::plans::profile::Identity;

/// When to stop. `None` is never.
#[derive(Clone, Copy, Default)]
pub(super) struct Deadlines {
    pub key: Option<Instant>,
    pub whole: Option<Instant>,
}

pub(super) struct OnDevice {
    pub fixture: GpuFixture,
    lock: DeviceLock,
    deadlines: Deadlines,
    /// The plans compiled so far, less their grids.
    compiled: Vec<Plan>,
    /// What the next check may cost, if it has a kernel to compile.
    pub longest_compile: Duration,
}

impl OnDevice {
    /// Runs `work` on caches of its own, and then gives their memory back.
    pub fn with<T>(
        client: &Client,
        cell: &Cell,
        deadlines: Deadlines,
        work: impl FnOnce(&mut Self, &Space) -> Result<T, TrialError>,
    ) -> Result<T, TrialError> {
        let result = TrialError::catch(|| {
            let lock = DeviceLock::new(&Identity::of(client));
            let fixture = GpuFixture::new(client, cell)?;
            let space = Space::new(fixture.kernels(), cell)?;
            work(
                &mut Self {
                    fixture,
                    lock,
                    deadlines,
                    compiled: Vec::new(),
                    longest_compile: Duration::ZERO,
                },
                &space,
            )
        });
        // A failure here has already been seen by the work.
        let _ = cubecl::future::block_on(client.sync());
        let _ = client.memory_cleanup();
        result
    }
}

impl Trials for OnDevice {
    type Recording = Recording;

    fn has_time(&self) -> bool {
        let now = Instant::now();
        self.deadlines.key.is_none_or(|end| now < end)
            && self.deadlines.whole.is_none_or(|end| now + self.longest_compile < end)
    }

    /// That takes seconds and leaves the device all but idle, so others can have it meanwhile.
    fn compile(&mut self, plan: Plan) {
        if self.compiled.contains(&plan.with_grid(1)) {
            return;
        }
        self.compiled.push(plan.with_grid(1));
        self.lock.release();
        let start = Instant::now();
        // A plan that fails here fails its check too.
        let _ = TrialError::catch(|| self.fixture.glance(plan));
        self.longest_compile = self.longest_compile.max(start.elapsed());
    }

    fn check(&mut self, plan: Plan) -> Result<(), TrialError> {
        self.compile(plan);
        self.lock.acquire(self.deadlines.whole);
        TrialError::catch(|| self.fixture.check(plan)).map(drop)
    }

    fn glance(&mut self, plan: Plan) -> Result<f64, TrialError> {
        self.lock.acquire(self.deadlines.whole);
        self.fixture.glance(plan)
    }

    fn record(&mut self, plan: Plan) -> Result<Recording, TrialError> {
        self.lock.acquire(self.deadlines.whole);
        self.fixture.record(plan)
    }

    fn sample(&mut self, recording: &Recording) -> Result<f64, TrialError> {
        // SAFETY: a search has the recordings of this fixture alone.
        unsafe { self.fixture.sample(recording) }
    }
}
