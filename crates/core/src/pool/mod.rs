//! The bookkeeping of a pool that many sequences share. It has no tensors: each call changes the
//! books, and returns the [`Edits`] that make the memory agree with them.
//!
//! Layers that page their tokens alike form a group, and share its page ids. A sequence also has one
//! slot, the place of its exact tokens in every layer.

mod entries;
mod error;
mod group;
mod prefix;
mod rollback;
mod step;

pub use error::PoolError;
pub use group::Paging;
pub use prefix::Resumed;
pub use rollback::returns_exactly;

use crate::{Format, StepSequence};
use entries::Entries;
use group::{Group, Held, Holder};
use prefix::Checkpoint;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

/// The largest count below `2^bits` that `fits`, where every smaller one does too; or else 0.
#[doc(hidden)]
pub fn most_that_fit(bits: u32, fits: impl Fn(usize) -> bool) -> usize {
    let with_bit = |most, bit: u32| if fits(most | 1 << bit) { most | 1 << bit } else { most };
    (0..bits).rev().fold(0, with_bit)
}

/// A sequence of a pool. No two are ever the same, in any pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(u64);

/// How far a sequence has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Progress {
    /// Its tokens.
    pub length: usize,
    /// How many of them its exact tokens let it take back without loss.
    pub spare: usize,
    /// Whether it is just what a cold run of its tokens gives.
    pub is_exact: bool,
}

impl Progress {
    const START: Self = Self { length: 0, spare: Format::SPARE_TOKENS, is_exact: true };

    /// The least length whose exact window it still has.
    fn intact(&self) -> usize {
        self.length.saturating_sub(self.spare)
    }

    fn after(self, added: usize) -> Self {
        let spare = (self.spare + added).min(Format::SPARE_TOKENS);
        Self { length: self.length + added, spare, ..self }
    }
}

#[derive(Clone, Debug)]
struct State {
    progress: Progress,
    slot: u32,
    /// By group.
    held: Vec<Held>,
    checkpoint: Option<Box<Checkpoint>>,
}

/// Rows to copy as if all at once.
#[derive(Clone, Debug, Default)]
pub struct Copies {
    /// The sources.
    pub from: Vec<u32>,
    /// Their targets.
    pub to: Vec<u32>,
}

impl Copies {
    fn push(&mut self, from: u32, to: u32) {
        if from != to {
            self.from.push(from);
            self.to.push(to);
        }
    }
}

/// Exact tokens of one sequence that must be made from their codes.
#[derive(Clone, Debug)]
pub struct Refill {
    /// The group whose layers it is for.
    pub group: usize,
    /// The sequence, at a length where they are coded.
    pub sequence: StepSequence,
    /// Their positions.
    pub positions: Range<usize>,
}

/// What to do to the memory, in this order and before the next call.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Edits {
    /// By group, or none.
    pub pages: Vec<Copies>,
    /// In every layer.
    pub slots: Copies,
    /// Last.
    pub refills: Vec<Refill>,
}

/// A group's pages, by who holds them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageCounts {
    /// Some sequence.
    pub live: usize,
    /// Only the prefix cache.
    pub cached: usize,
    /// Nobody.
    pub free: usize,
}

/// The books. A call that returns an error changes nothing.
#[derive(Debug)]
pub struct Ledger {
    groups: Vec<Group>,
    /// Each that some layer has.
    formats: Vec<Format>,
    sequences: HashMap<SequenceId, State>,
    slots: usize,
    free_slots: Vec<u32>,
    /// The prefix cache.
    entries: Entries,
}

impl Ledger {
    /// For groups of so many pages, whose layers have these formats, and so many slots.
    pub fn new(
        groups: impl IntoIterator<Item = (Paging, u32)>,
        formats: Vec<Format>,
        slots: u32,
    ) -> Self {
        Self {
            groups: groups.into_iter().map(|(paging, pages)| Group::new(paging, pages)).collect(),
            formats,
            sequences: HashMap::new(),
            slots: slots as usize,
            free_slots: (0..slots).rev().collect(),
            entries: Entries::default(),
        }
    }

    /// A sequence with no tokens.
    pub fn open(&mut self) -> Result<SequenceId, PoolError> {
        self.open_at(Progress::START, vec![0..0; self.groups.len()])
    }

    /// A sequence that has new pages of these numbers in each group, which the caller fills.
    pub fn open_at(
        &mut self,
        progress: Progress,
        pages: Vec<Range<usize>>,
    ) -> Result<SequenceId, PoolError> {
        self.check_slot()?;
        self.groups
            .iter()
            .zip(&pages)
            .try_for_each(|(group, pages)| group.check_room(pages.len()))?;
        while self.groups.iter().zip(&pages).any(|(group, pages)| group.counts().free < pages.len())
        {
            self.evict(self.entries.least_recent());
        }
        let held =
            self.groups.iter_mut().zip(pages).map(|(group, pages)| group.take(pages)).collect();
        let slot = self.take_slot();
        Ok(self.admit(State { progress, slot, held, checkpoint: None }))
    }

    /// Ends a sequence.
    pub fn close(&mut self, id: SequenceId) -> Result<(), PoolError> {
        let state = self.sequences.remove(&id).ok_or(PoolError::UnknownSequence { id })?;
        self.count(&state, Holder::Sequence, -1);
        self.free_slots.push(state.slot);
        Ok(())
    }

    /// A copy of a sequence, which shares its pages.
    pub fn fork(&mut self, id: SequenceId) -> Result<(SequenceId, Edits), PoolError> {
        let state = self.state(id)?.clone();
        self.check_slot()?;
        let (copy, edits) = self.copy(state, Holder::Sequence);
        Ok((self.admit(copy), edits))
    }

    /// Makes each of `ids` a copy of what `ids[sources[i]]` was.
    pub fn reorder(&mut self, ids: &[SequenceId], sources: &[usize]) -> Result<Edits, PoolError> {
        let old = self.distinct(ids.iter().copied())?.into_iter().cloned().collect::<Vec<_>>();
        if sources.len() != ids.len() || sources.iter().any(|&source| source >= ids.len()) {
            return Err(PoolError::Sources { sequences: ids.len(), given: sources.to_vec() });
        }
        let mut edits = Edits::default();
        for ((id, own), &source) in ids.iter().zip(&old).zip(sources) {
            let state = State { slot: own.slot, checkpoint: None, ..old[source].clone() };
            edits.slots.push(old[source].slot, own.slot);
            self.count(&state, Holder::Sequence, 1);
            self.sequences.insert(*id, state);
        }
        old.iter().for_each(|state| self.count(state, Holder::Sequence, -1));
        Ok(edits)
    }

    /// Keeps a sequence out of the prefix cache, since its token ids no longer say what it holds.
    pub fn mark_inexact(&mut self, id: SequenceId) {
        let state = self.state_mut(id);
        (state.progress.is_exact, state.checkpoint) = (false, None);
    }

    /// How far a sequence has come.
    pub fn progress(&self, id: SequenceId) -> Result<Progress, PoolError> {
        Ok(self.state(id)?.progress)
    }

    /// A sequence's slot.
    pub fn slot(&self, id: SequenceId) -> Result<u32, PoolError> {
        Ok(self.state(id)?.slot)
    }

    /// The number of a sequence's first page in a group, and the ids of that one and the rest.
    pub fn pages(&self, id: SequenceId, group: usize) -> Result<(usize, &[u32]), PoolError> {
        let held = &self.state(id)?.held[group];
        Ok((held.first, &held.ids))
    }

    /// A sequence as a group's layers see it in a step, once `done` of the step's tokens are stored.
    pub fn in_step(
        &self,
        id: SequenceId,
        group: usize,
        done: usize,
        tokens: Range<usize>,
    ) -> Result<StepSequence, PoolError> {
        let State { held, slot, progress, .. } = self.state(id)?;
        Ok(self.groups[group].in_step(&held[group], *slot, progress.length + done, tokens))
    }

    /// A group's pages.
    pub fn page_counts(&self, group: usize) -> PageCounts {
        self.groups[group].counts()
    }

    /// How many sequences there are, and how many prefixes are remembered.
    pub fn population(&self) -> [usize; 2] {
        [self.sequences.len(), self.entries.len()]
    }

    fn state(&self, id: SequenceId) -> Result<&State, PoolError> {
        self.sequences.get(&id).ok_or(PoolError::UnknownSequence { id })
    }

    fn state_mut(&mut self, id: SequenceId) -> &mut State {
        self.sequences.get_mut(&id).expect("the id was checked")
    }

    fn distinct(&self, ids: impl Iterator<Item = SequenceId>) -> Result<Vec<&State>, PoolError> {
        let mut seen = std::collections::HashSet::new();
        ids.map(|id| if seen.insert(id) { self.state(id) } else { Err(PoolError::Repeated { id }) })
            .collect()
    }

    fn admit(&mut self, state: State) -> SequenceId {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = SequenceId(NEXT.fetch_add(1, Ordering::Relaxed));
        self.sequences.insert(id, state);
        id
    }

    fn count(&mut self, state: &State, holder: Holder, change: i32) {
        for (group, held) in self.groups.iter_mut().zip(&state.held) {
            held.ids.iter().for_each(|&page| group.count(page, holder, change));
        }
    }

    /// The pages are held first, since taking a slot may evict the very entry that is copied.
    fn copy(&mut self, source: State, holder: Holder) -> (State, Edits) {
        self.count(&source, holder, 1);
        let (slot, mut edits) = (self.take_slot(), Edits::default());
        edits.slots.push(source.slot, slot);
        (State { slot, checkpoint: None, ..source }, edits)
    }

    fn check_slot(&self) -> Result<(), PoolError> {
        if self.sequences.len() < self.slots {
            Ok(())
        } else {
            Err(PoolError::Sequences { most: self.slots })
        }
    }

    fn take_slot(&mut self) -> u32 {
        if self.free_slots.is_empty() {
            self.evict(self.entries.least_needed());
        }
        self.free_slots.pop().expect("an entry has just given up its slot")
    }

    /// Gives back the pages that the sequence does not need there.
    fn set_progress(&mut self, id: SequenceId, progress: Progress) {
        let state = self.sequences.get_mut(&id).expect("the id was checked");
        state.progress = progress;
        for (group, held) in self.groups.iter_mut().zip(&mut state.held) {
            group.trim(held, progress.length);
        }
    }
}
