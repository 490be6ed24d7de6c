//! Tuning a list of keys into a profile.

mod check;
mod destination;
mod device_lock;
mod on_device;
mod tuning;

pub use check::{Checked, Checker};
pub use tuning::Tuning;

use crate::search::{Fault, Finding};
use crate::trial::{Cell, TrialError, Work};
use cubecl::prelude::Client;
use destination::Destination;
use on_device::{Deadlines, OnDevice};
use std::collections::VecDeque;
use std::path::Path;
use std::time::{Duration, Instant};
use turboquant_runtime::plans::profile::{Entry, Identity, ProfileError};
use turboquant_runtime::plans::{InvalidInput, Key};

/// Why tuning could not start or go on. The profile has all that was finished.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum TuneError {
    #[error(transparent)]
    Invalid(#[from] InvalidInput),
    #[error(transparent)]
    Profile(#[from] ProfileError),
    #[error("this user has no configuration folder: name a file, or set TURBOQUANT_PROFILE_DIR")]
    NoFolder,
    #[error("there is no profile of {device}: tune it first")]
    NoProfile { device: Identity },
}

/// What became of one key.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuned {
    /// The key.
    pub key: Key,
    /// Its result.
    pub outcome: Outcome,
    /// Plans that gave a wrong result. None was timed, and each is worth a bug report.
    pub faults: Vec<Fault>,
}

/// A key's result.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// It was searched, and the profile has its entry.
    Measured {
        /// That entry.
        entry: Entry,
        /// How many plans were tried.
        tried: usize,
    },
    /// The profile already had this.
    Kept(Entry),
    /// The budget ended first.
    OutOfTime,
    /// Not even the default could be timed.
    Failed(TrialError),
}

struct Task {
    key: Key,
    known: Option<Entry>,
    need: Need,
}

/// What a key asks of the budget.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Need {
    /// The profile has it.
    Nothing,
    /// An earlier key compiles its kernels.
    Search,
    CompileAndSearch,
}

impl Need {
    fn shares(self) -> u32 {
        match self {
            Self::Nothing => 0,
            Self::Search => 1,
            Self::CompileAndSearch => 8,
        }
    }
}

/// Tunes one key for each item, on caches of its own, and saves it before the next.
pub struct Tuner {
    client: Client,
    tuning: Tuning,
    destination: Destination,
    tasks: VecDeque<Task>,
    deadline: Option<Instant>,
    /// What a kernel may take to compile. It is not known before the first key.
    longest_compile: Option<Duration>,
}

impl Tuner {
    /// Opens the profile, and starts the budget's clock.
    pub fn new(client: &Client, keys: &[Key], tuning: &Tuning) -> Result<Self, TuneError> {
        let device = Identity::of(client);
        let path =
            tuning.out.clone().or_else(|| device.user_profile()).ok_or(TuneError::NoFolder)?;
        let destination = Destination { path, device, is_users: tuning.out.is_none() };
        let profile = destination.open()?;

        let mut tasks = VecDeque::<Task>::new();
        for &key in keys {
            let known = profile.entries().iter().find(|entry| entry.key == key).copied();
            // A small batch's step stores in its attention's launch, which is another kernel.
            let is_compiled = tasks.iter().any(|task| {
                task.need != Need::Nothing
                    && task.key.has_kernels_of(&key)
                    && task.key.batch == key.batch
            });
            let need = match known {
                Some(entry) if entry.complete && !tuning.force => Need::Nothing,
                _ if is_compiled => Need::Search,
                _ => Need::CompileAndSearch,
            };
            tasks.push_back(Task { key, known, need });
        }
        let deadline = Instant::now().checked_add(tuning.budget);
        Ok(Self {
            client: client.clone(),
            tuning: tuning.clone(),
            destination,
            tasks,
            deadline,
            longest_compile: None,
        })
    }

    /// The profile that it writes.
    pub fn path(&self) -> &Path {
        &self.destination.path
    }

    /// The key that the next item is of.
    pub fn next_key(&self) -> Option<Key> {
        self.tasks.front().map(|task| task.key)
    }

    fn tune(&mut self, task: &Task, faults: &mut Vec<Fault>) -> Result<Outcome, TuneError> {
        if let (Need::Nothing, Some(entry)) = (task.need, task.known) {
            return Ok(Outcome::Kept(entry));
        }
        // A key that shares its kernels with an earlier one finds its default compiled.
        let (now, check) = (Instant::now(), self.longest_compile.unwrap_or_default());
        let needed = if task.need == Need::CompileAndSearch { check } else { Duration::ZERO };
        if self.longest_compile.is_some() && self.deadline.is_some_and(|end| now + needed >= end) {
            return Ok(Outcome::OutOfTime);
        }
        // What a key leaves of its share goes to the rest. It may overrun by a check.
        let own = task.need.shares();
        let shares = own + self.tasks.iter().map(|task| task.need.shares()).sum::<u32>();
        let share = |end: Instant| now + end.saturating_duration_since(now + check) / shares * own;
        let deadlines = Deadlines { key: self.deadline.map(share), whole: self.deadline };

        let finding = match self.search(task, deadlines, faults) {
            Ok(finding) => finding,
            Err(error) => return Ok(Outcome::Failed(error)),
        };
        let entry = Entry::timed(
            task.key,
            finding.plan,
            finding.default.median_us,
            finding.best.median_us,
            finding.complete,
        );
        self.destination.save(&entry)?;
        Ok(Outcome::Measured { entry, tried: finding.tried })
    }

    fn search(
        &mut self,
        task: &Task,
        deadlines: Deadlines,
        faults: &mut Vec<Fault>,
    ) -> Result<Finding, TrialError> {
        let (cell, known) = (Cell::of(task.key)?, task.known.map(|entry| entry.plan));
        let (finding, default) =
            OnDevice::with(&self.client, &cell, deadlines, |device, space| {
                device.longest_compile = self.longest_compile.unwrap_or_default();
                let found = self.tuning.search.run(space, known, device, faults);
                self.longest_compile = Some(device.longest_compile);
                Ok((found?, space.default))
            })?;
        if cell.work != Work::Step || finding.plan == default {
            return Ok(finding);
        }
        // A plan that gains only in its store would lose at the longer contexts that borrow it.
        let alone = Cell { work: Work::Decode, ..cell };
        OnDevice::with(&self.client, &alone, deadlines, |device, _| {
            finding.confirmed(default, device, faults)
        })
    }
}

impl Iterator for Tuner {
    type Item = Result<Tuned, TuneError>;

    fn next(&mut self) -> Option<Self::Item> {
        let (task, mut faults) = (self.tasks.pop_front()?, Vec::new());
        Some(self.tune(&task, &mut faults).map(|outcome| Tuned { key: task.key, outcome, faults }))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.tasks.len(), Some(self.tasks.len()))
    }
}

impl ExactSizeIterator for Tuner {}
