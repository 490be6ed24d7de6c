//! Holding a cache's memory in place for a graph, and undoing the steps that prepare one.

use super::QuantizedKv;
use crate::Error;
use crate::storage::Snapshot;
use std::sync::Arc;
use turboquant_core::PageTable;

pub(super) struct Pin {
    pub max_tokens: usize,
    /// `reset` cannot fail, so it notes that it was refused.
    pub was_reset: bool,
}

/// A state of a cache, to come back to after appends.
pub(crate) struct Mark {
    len: usize,
    /// It tells this cache from any other.
    table: Arc<PageTable>,
    snapshot: Snapshot,
}

impl QuantizedKv {
    /// Makes room for `max_tokens`, and refuses more until [`unpin`](Self::unpin).
    pub(crate) fn pin(&mut self, max_tokens: usize) -> Result<Mark, Error> {
        self.filled_context()?;
        self.reserve(max_tokens)?;
        self.pin = Some(Pin { max_tokens, was_reset: false });
        let (storage, context) = self.context()?;
        Ok(Mark { len: self.len, table: context.table, snapshot: storage.snapshot() })
    }

    pub(crate) fn unpin(&mut self) {
        self.pin = None;
    }

    /// Tokens appended since `mark`, if nothing else has happened to the cache.
    pub(crate) fn growth_since(&self, mark: &Mark) -> Option<usize> {
        let is_intact = self.pin.as_ref().is_some_and(|pin| !pin.was_reset);
        (self.is_marked_by(mark) && is_intact).then(|| self.len - mark.len)
    }

    /// The codes that later tokens left in the pool mean nothing, and are written again.
    pub(crate) fn return_to(&mut self, mark: &Mark) {
        if self.is_marked_by(mark) {
            self.len = mark.len;
            *self.dense_copy() = None;
            self.storage.iter().for_each(|storage| storage.restore(&mark.snapshot));
        }
    }

    /// Counts tokens that a graph appended.
    pub(crate) fn count_replayed(&mut self, tokens: usize) {
        self.len += tokens;
    }

    fn is_marked_by(&self, mark: &Mark) -> bool {
        self.storage.as_ref().is_some_and(|storage| Arc::ptr_eq(&storage.table, &mark.table))
    }
}
