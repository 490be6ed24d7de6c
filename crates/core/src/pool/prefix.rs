//! The prefix cache. An entry is a frozen sequence with its token ids, and a hit is a fork of it, which is
//! just what a cold run gives. Ids are compared whole, so there is no hash to collide.

use super::entries::{Entry, SHARED_HITS, Stamp, shared_tokens};
use super::group::Holder;
use super::rollback::Return;
use super::{Edits, Ledger, PoolError, SequenceId, State};
use crate::Format;
use std::cmp::Reverse;

/// Where a prompt parts from an earlier one in mid-turn. Nothing exact is kept there yet, so the sequence is
/// remembered when it passes.
#[derive(Clone, Debug)]
pub(super) struct Checkpoint {
    namespace: String,
    tokens: Vec<u32>,
}

/// A sequence that starts with as much of a prompt as the pool remembered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resumed {
    /// The sequence.
    pub sequence: SequenceId,
    /// How many of the prompt's tokens it has. That is never all, so that the last gives logits.
    pub tokens: usize,
    /// Whether it is just what a cold run of those gives, as every hit is.
    pub is_exact: bool,
}

impl Ledger {
    /// Keeps a sequence as it is now, whose token ids are `tokens`, until its room is needed.
    pub fn remember(
        &mut self,
        id: SequenceId,
        namespace: &str,
        tokens: &[u32],
    ) -> Result<Edits, PoolError> {
        let state = self.named(id, tokens)?.clone();
        self.check_slot()?;
        if !state.progress.is_exact {
            return Ok(Edits::default());
        }
        let (copy, edits) = self.copy(state, Holder::Cache);
        self.insert(namespace, tokens, copy, 0);
        Ok(edits)
    }

    /// Remembers a sequence and ends it, which needs no room.
    pub fn retire(
        &mut self,
        id: SequenceId,
        namespace: &str,
        tokens: &[u32],
    ) -> Result<(), PoolError> {
        if !self.named(id, tokens)?.progress.is_exact {
            return self.close(id);
        }
        let state = self.sequences.remove(&id).expect("it was just found");
        self.count(&state, Holder::Cache, 1);
        self.count(&state, Holder::Sequence, -1);
        self.insert(namespace, tokens, State { checkpoint: None, ..state }, 0);
        Ok(())
    }

    /// A new sequence with the longest start of `prompt` whose exact state is kept in `namespace`.
    pub fn resume(
        &mut self,
        namespace: &str,
        prompt: &[u32],
    ) -> Result<(Resumed, Edits), PoolError> {
        self.check_slot()?;
        let wanted = &prompt[..prompt.len().saturating_sub(1)];
        let (mut best, mut longest) = (None, 0);
        for (stamp, Entry { tokens, state, .. }) in self.entries.in_namespace(namespace) {
            let shared = shared_tokens(tokens, wanted);
            longest = longest.max(shared);
            if shared >= self.shortest(state).max(1)
                && self.return_to(state.progress.intact(), shared) == Return::Exact
            {
                best = best.max(Some((shared, Reverse(tokens.len()), stamp)));
            }
        }

        let (tokens, sequence, edits) = match best {
            None => (0, self.open()?, Edits::default()),
            Some((tokens, Reverse(length), stamp)) => {
                let state = self.entries.hit(stamp);
                let (copy, edits) = self.copy(state, Holder::Sequence);
                let sequence = self.admit(copy);
                let _exact = self.roll_back(sequence, length - tokens, &[])?;
                (tokens, sequence, edits)
            }
        };
        // Running a few tokens again costs less than a slot.
        if longest > tokens + Format::SPARE_TOKENS {
            let (namespace, tokens) = (namespace.to_owned(), wanted[..longest].to_vec());
            self.state_mut(sequence).checkpoint = Some(Box::new(Checkpoint { namespace, tokens }));
        }
        Ok((Resumed { sequence, tokens, is_exact: true }, edits))
    }

    /// After how many of its `added` tokens a sequence is to be remembered, if it is.
    pub fn checkpoint_in(&self, id: SequenceId, added: usize) -> Option<usize> {
        let state = &self.sequences[&id];
        Some(state.checkpoint.as_ref()?.tokens.len() - state.progress.length)
            .filter(|&before| before <= added)
    }

    /// Makes the entry of such a sequence, before its step is counted, and returns the slot. Later tokens of
    /// the step share its last page, in rows that the entry does not read.
    pub(super) fn keep_checkpoint(&mut self, id: SequenceId, added: usize) -> Option<u32> {
        let before = self.checkpoint_in(id, added)?;
        let Checkpoint { namespace, tokens } = *self.state_mut(id).checkpoint.take()?;
        if self.check_slot().is_err() || self.entries.find(&namespace, &tokens).is_some() {
            return None;
        }
        let State { progress, slot, ref held, .. } = self.sequences[&id];
        let held = self.groups.iter().zip(held).map(|(group, held)| group.kept(held, tokens.len()));
        let state = State {
            progress: progress.after(before),
            slot,
            held: held.collect(),
            checkpoint: None,
        };
        let (copy, _) = self.copy(state, Holder::Cache);
        let slot = copy.slot;
        self.insert(&namespace, &tokens, copy, SHARED_HITS);
        Some(slot)
    }

    /// Drops all that is remembered in `namespace`.
    pub fn forget(&mut self, namespace: &str) {
        let stamps: Vec<Stamp> =
            self.entries.in_namespace(namespace).map(|(stamp, _)| stamp).collect();
        stamps.into_iter().for_each(|stamp| self.evict(Some(stamp)));
        for state in self.sequences.values_mut() {
            state.checkpoint.take_if(|checkpoint| checkpoint.namespace == namespace);
        }
    }

    /// The caller has found that evicting gives it room, so there is an entry.
    pub(super) fn evict(&mut self, stamp: Option<Stamp>) {
        let entry = self.entries.remove(stamp.expect("the cache holds what is missing"));
        self.release(entry);
    }

    fn release(&mut self, Entry { state, .. }: Entry) {
        self.count(&state, Holder::Cache, -1);
        self.free_slots.push(state.slot);
    }

    fn named(&self, id: SequenceId, tokens: &[u32]) -> Result<&State, PoolError> {
        let (state, given) = (self.state(id)?, tokens.len());
        let expected = state.progress.length;
        if given == expected { Ok(state) } else { Err(PoolError::TokenIds { expected, given }) }
    }

    fn insert(&mut self, namespace: &str, tokens: &[u32], state: State, hits: usize) {
        if let Some(twin) = self.entries.insert(namespace, tokens, state, hits) {
            self.release(twin);
        }
    }
}
