//! Making room for a step, and counting it once every layer has run.

use super::group::Holder;
use super::rollback::Return;
use super::{Copies, Edits, Ledger, PoolError, Progress, SequenceId};
use crate::{Format, MAX_TOKENS};
use std::collections::HashMap;

/// Pages that a step takes from one group.
struct Needs {
    /// As things stand.
    now: usize,
    /// With the prefix cache empty.
    least: usize,
}

impl Ledger {
    /// Gives each sequence pages of its own for so many more tokens.
    pub fn begin(&mut self, step: &[(SequenceId, usize)]) -> Result<Edits, PoolError> {
        let states = self.distinct(step.iter().map(|&(id, _)| id))?;
        if step.is_empty() || step.iter().any(|&(_, added)| added == 0) {
            return Err(PoolError::NoTokens);
        } else if states
            .iter()
            .zip(step)
            .any(|(state, &(_, added))| added > MAX_TOKENS - state.progress.length)
        {
            return Err(PoolError::TooLong);
        }
        let groups = 0..self.groups.len();
        groups
            .clone()
            .try_for_each(|group| self.groups[group].check_room(self.needs(step, group).least))?;
        while groups
            .clone()
            .any(|group| self.groups[group].counts().free < self.needs(step, group).now)
        {
            self.evict(self.entries.least_recent());
        }

        let mut pages = vec![Copies::default(); self.groups.len()];
        for (id, added) in step {
            let state = self.sequences.get_mut(id).expect("the ids were checked");
            for ((group, held), copies) in
                self.groups.iter_mut().zip(&mut state.held).zip(&mut pages)
            {
                for number in group.written(state.progress.length, *added) {
                    let Some(page) = held.ids.get_mut(number - held.first) else {
                        held.ids.push(group.take_page());
                        continue;
                    };
                    if group.holders(*page, Holder::Sequence) + group.holders(*page, Holder::Cache)
                        > 1
                    {
                        let shared = std::mem::replace(page, group.take_page());
                        group.count(shared, Holder::Sequence, -1);
                        copies.push(shared, *page);
                    }
                }
            }
        }
        Ok(Edits { pages, ..Edits::default() })
    }

    /// Counts a step that has begun. Returns each sequence whose [checkpoint](Self::checkpoint_in) is kept,
    /// with the slot that its exact tokens go to, in this order.
    pub fn commit(&mut self, step: &[(SequenceId, usize)]) -> Vec<(SequenceId, u32)> {
        let mut kept = Vec::new();
        for &(id, added) in step {
            kept.extend(self.keep_checkpoint(id, added).map(|slot| (id, slot)));
            self.set_progress(id, self.sequences[&id].progress.after(added));
        }
        kept
    }

    /// Whether so many more tokens overwrite exact ones that the sequence would need without them.
    pub fn needs_backup(&self, id: SequenceId, added: usize) -> bool {
        let now = self.sequences[&id].progress;
        self.return_to(now.after(added).intact(), now.length) != Return::Exact
    }

    /// Undoes a step that has begun. In any layer that has run, the caller restores the exact tokens of each
    /// sequence that [needs that](Self::needs_backup).
    pub fn abandon(&mut self, step: &[(SequenceId, usize)], has_run: bool) {
        for &(id, added) in step {
            let now = self.sequences[&id].progress;
            let overwritten = if has_run && !self.needs_backup(id, added) { added } else { 0 };
            let spare = now.spare.min(Format::SPARE_TOKENS.saturating_sub(overwritten));
            self.set_progress(id, Progress { spare, ..now });
        }
    }

    fn needs(&self, step: &[(SequenceId, usize)], index: usize) -> Needs {
        let (group, mut new, mut writers) = (&self.groups[index], 0, HashMap::<u32, usize>::new());
        for (id, added) in step {
            let state = &self.sequences[id];
            let (held, written) =
                (&state.held[index], group.written(state.progress.length, *added));
            let old = written.clone().map_while(|number| held.ids.get(number - held.first));
            new += written.len() - old.map(|&page| *writers.entry(page).or_default() += 1).count();
        }
        // The last writer of a page keeps it, unless something else holds it too.
        let mut needs = Needs { now: new, least: new };
        for (page, writers) in writers {
            let is_theirs = group.holders(page, Holder::Sequence) == writers;
            needs.least += writers - usize::from(is_theirs);
            needs.now +=
                writers - usize::from(is_theirs && group.holders(page, Holder::Cache) == 0);
        }
        needs
    }
}
