//! The prefix cache. An entry is a frozen sequence with its token ids, and a hit is a fork of it that
//! is rolled back to what the prompt shares. Ids are compared whole, so there is no hash to collide.

use super::group::Holder;
use super::{Edits, Ledger, PoolError, SequenceId, State};
use crate::Format;
use std::cmp::Reverse;

#[derive(Debug)]
pub(super) struct Entry {
    namespace: String,
    tokens: Vec<u32>,
    state: State,
    /// Those at its end, which no other entry could have served exactly.
    hits: usize,
    /// Whether a later entry goes on from it, and so holds nearly all of its pages.
    is_outgrown: bool,
}

/// A sequence that starts with as much of a prompt as the pool remembered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resumed {
    /// The sequence.
    pub sequence: SequenceId,
    /// How many of the prompt's tokens it has. That is never all, so that the last gives logits.
    pub tokens: usize,
    /// Whether it is just what a cold run of those gives.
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
        let (copy, edits) = self.copy(state, Holder::Cache);
        self.insert(namespace, tokens, copy);
        Ok(edits)
    }

    /// Remembers a sequence and ends it, which needs no room.
    pub fn retire(
        &mut self,
        id: SequenceId,
        namespace: &str,
        tokens: &[u32],
    ) -> Result<(), PoolError> {
        self.named(id, tokens)?;
        let state = self.sequences.remove(&id).expect("it was just found");
        self.count(&state, Holder::Cache, 1);
        self.count(&state, Holder::Sequence, -1);
        self.insert(namespace, tokens, state);
        Ok(())
    }

    /// A new sequence with the longest start of `prompt` that is remembered in `namespace`.
    pub fn resume(
        &mut self,
        namespace: &str,
        prompt: &[u32],
    ) -> Result<(Resumed, Edits), PoolError> {
        self.check_slot()?;
        let wanted = &prompt[..prompt.len().saturating_sub(1)];
        let hit = |(index, entry): (usize, &Entry)| {
            let shared =
                entry.tokens.iter().zip(wanted).take_while(|(own, given)| own == given).count();
            let (state, progress) = (&entry.state, entry.state.progress);
            let is_exact = progress.is_exact && progress.length - shared <= progress.spare;
            // Running a few tokens again is worth an exact result.
            let worth = shared + if is_exact { Format::SPARE_TOKENS } else { 0 };
            (shared >= self.shortest(state).max(1)).then_some((
                worth,
                is_exact,
                Reverse(progress.length),
                index,
                shared,
            ))
        };
        let own = self.entries.iter().enumerate().filter(|(_, entry)| entry.namespace == namespace);
        let Some((.., index, tokens)) = own.filter_map(hit).max() else {
            return Ok((
                Resumed { sequence: self.open()?, tokens: 0, is_exact: true },
                Edits::default(),
            ));
        };

        let mut entry = self.entries.remove(index);
        let state = entry.state.clone();
        entry.hits += usize::from(tokens + state.progress.spare >= state.progress.length);
        self.entries.push(entry);
        let (copy, edits) = self.copy(state, Holder::Sequence);
        let (extra, sequence) = (copy.progress.length - tokens, self.admit(copy));
        let refills = self.roll_back(sequence, extra)?.refills;
        let is_exact = self.progress(sequence)?.is_exact;
        Ok((Resumed { sequence, tokens, is_exact }, Edits { refills, ..edits }))
    }

    /// Drops all that is remembered in `namespace`.
    pub fn forget(&mut self, namespace: &str) {
        while let Some(index) = self.entries.iter().position(|entry| entry.namespace == namespace) {
            self.evict(index);
        }
    }

    pub(super) fn evict(&mut self, index: usize) {
        let Entry { state, .. } = self.entries.remove(index);
        self.count(&state, Holder::Cache, -1);
        self.free_slots.push(state.slot);
    }

    /// The entry to give up for its slot. A conversation's earlier turns go before any one's latest.
    pub(super) fn least_needed(&self) -> usize {
        self.entries.iter().position(|entry| entry.is_outgrown && entry.hits < 2).unwrap_or(0)
    }

    fn named(&self, id: SequenceId, tokens: &[u32]) -> Result<&State, PoolError> {
        let (state, given) = (self.state(id)?, tokens.len());
        let expected = state.progress.length;
        if given == expected { Ok(state) } else { Err(PoolError::TokenIds { expected, given }) }
    }

    /// Of two entries of the same tokens, the newer stays unless only the older is exact.
    fn insert(&mut self, namespace: &str, tokens: &[u32], state: State) {
        let is_start =
            |entry: &Entry| entry.namespace == namespace && tokens.starts_with(&entry.tokens);
        let twin = self
            .entries
            .iter()
            .position(|entry| entry.tokens.len() == tokens.len() && is_start(entry));
        self.entries
            .iter_mut()
            .filter(|entry| is_start(entry))
            .for_each(|entry| entry.is_outgrown = true);
        let last = self.entries.len();
        self.entries.push(Entry {
            namespace: namespace.to_owned(),
            tokens: tokens.to_vec(),
            state,
            hits: 0,
            is_outgrown: false,
        });
        if let Some(twin) = twin {
            let [older, newer] = self.entries.get_disjoint_mut([twin, last]).expect("they differ");
            if older.state.progress.is_exact && !newer.state.progress.is_exact {
                std::mem::swap(&mut older.state, &mut newer.state);
            }
            newer.hits = older.hits;
            self.evict(twin);
        }
    }
}
