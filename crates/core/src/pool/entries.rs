//! The prefix cache's entries, by their last use and by their tokens, so that adding or dropping one scans no others.

use super::State;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::Arc;

/// An entry that this many requests have gone on from is shared, and not just an earlier turn.
pub(super) const SHARED_HITS: usize = 2;

/// When an entry was last used, which also names it.
pub(super) type Stamp = u64;

#[derive(Debug)]
pub(super) struct Entry {
    namespace: String,
    pub tokens: Arc<[u32]>,
    pub state: State,
    /// Requests that it has served.
    hits: usize,
    /// Whether a later entry goes on from it, and so holds nearly all of its pages.
    is_outgrown: bool,
}

impl Entry {
    fn is_earlier_turn(&self) -> bool {
        self.is_outgrown && self.hits < SHARED_HITS
    }
}

#[derive(Debug, Default)]
pub(super) struct Entries {
    by_use: BTreeMap<Stamp, Entry>,
    by_tokens: HashMap<String, BTreeMap<Arc<[u32]>, Stamp>>,
    earlier_turns: BTreeSet<Stamp>,
    clock: Stamp,
}

pub(super) fn shared_tokens(left: &[u32], right: &[u32]) -> usize {
    left.iter().zip(right).take_while(|(left, right)| left == right).count()
}

impl Entries {
    pub fn len(&self) -> usize {
        self.by_use.len()
    }

    pub fn in_namespace(&self, namespace: &str) -> impl Iterator<Item = (Stamp, &Entry)> {
        let stamps = self.by_tokens.get(namespace).into_iter().flat_map(BTreeMap::values);
        stamps.map(|stamp| (*stamp, &self.by_use[stamp]))
    }

    pub fn find(&self, namespace: &str, tokens: &[u32]) -> Option<Stamp> {
        self.by_tokens.get(namespace)?.get(tokens).copied()
    }

    pub fn least_recent(&self) -> Option<Stamp> {
        self.by_use.keys().next().copied()
    }

    /// The one to give up for its slot. A conversation's earlier turns go before any one's latest.
    pub fn least_needed(&self) -> Option<Stamp> {
        self.earlier_turns.first().copied().or(self.least_recent())
    }

    /// Counts a request that an entry serves, and returns its state.
    pub fn hit(&mut self, stamp: Stamp) -> State {
        let mut entry = self.remove(stamp);
        entry.hits += 1;
        let state = entry.state.clone();
        self.add(entry);
        state
    }

    /// Of two entries of the same tokens, the newer stays, and the other is returned.
    pub fn insert(
        &mut self,
        namespace: &str,
        tokens: &[u32],
        state: State,
        hits: usize,
    ) -> Option<Entry> {
        let twin = self.find(namespace, tokens).map(|twin| self.remove(twin));
        let mut rest = tokens;
        // In the order of their tokens, no start of `rest` lies between it and the entry before it.
        while let Some((before, stamp)) = self.last_up_to(namespace, rest) {
            let shared = shared_tokens(&before, rest);
            if shared < before.len() {
                rest = &rest[..shared];
                continue;
            }
            let entry = self.by_use.get_mut(&stamp).expect("both maps have each entry");
            entry.is_outgrown = true;
            self.earlier_turns.extend(entry.is_earlier_turn().then_some(stamp));
            let Some(shorter) = shared.checked_sub(1) else { break };
            rest = &rest[..shorter];
        }
        let (namespace, hits) =
            (namespace.to_owned(), twin.as_ref().map_or(hits, |twin| twin.hits));
        self.add(Entry { namespace, tokens: tokens.into(), state, hits, is_outgrown: false });
        twin
    }

    pub fn remove(&mut self, stamp: Stamp) -> Entry {
        let entry = self.by_use.remove(&stamp).expect("the stamp is an entry's");
        self.earlier_turns.remove(&stamp);
        let own = self.by_tokens.get_mut(&entry.namespace).expect("both maps have each entry");
        own.remove(&entry.tokens);
        if own.is_empty() {
            self.by_tokens.remove(&entry.namespace);
        }
        entry
    }

    fn last_up_to(&self, namespace: &str, tokens: &[u32]) -> Option<(Arc<[u32]>, Stamp)> {
        let mut earlier = self
            .by_tokens
            .get(namespace)?
            .range::<[u32], _>((Bound::Unbounded, Bound::Included(tokens)));
        earlier.next_back().map(|(tokens, &stamp)| (tokens.clone(), stamp))
    }

    fn add(&mut self, entry: Entry) {
        self.clock += 1;
        self.by_tokens
            .entry(entry.namespace.clone())
            .or_default()
            .insert(entry.tokens.clone(), self.clock);
        self.earlier_turns.extend(entry.is_earlier_turn().then_some(self.clock));
        self.by_use.insert(self.clock, entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SplitMix64;
    use crate::pool::Progress;

    #[test]
    fn an_entry_outgrows_just_the_earlier_ones_that_it_starts_with() {
        let (mut random, mut entries, mut expected) =
            (SplitMix64::new(1), Entries::default(), BTreeMap::new());
        for _ in 0..400 {
            let tokens: Vec<u32> =
                (0..random.next_u64() % 7).map(|_| random.next_u64() as u32 % 3).collect();
            let namespace = ["a", "b"][random.next_u64() as usize % 2];
            for ((space, earlier), is_outgrown) in &mut expected {
                *is_outgrown |= *space == namespace && tokens.starts_with(Vec::as_slice(earlier));
            }
            let state =
                State { progress: Progress::START, slot: 0, held: Vec::new(), checkpoint: None };
            let twin = entries.insert(namespace, &tokens, state, 0);
            assert_eq!(twin.is_some(), expected.insert((namespace, tokens), false).is_some());
            for ((space, tokens), &is_outgrown) in &expected {
                assert_eq!(
                    entries.earlier_turns.contains(&entries.find(space, tokens).unwrap()),
                    is_outgrown
                );
            }
        }
    }
}
