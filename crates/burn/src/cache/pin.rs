//! Holding a cache's memory in place for a graph, and undoing the steps that prepare one.

use super::QuantizedKv;
use super::packed::{Pin, Storage};
use super::pre_dequant::PreDequant;
use crate::Error;
use crate::fixed::Fixed;
use crate::tensors::Tensors;
use burn::tensor::Tensor;
use std::sync::Arc;
use turboquant_runtime::OwnPages;

/// A state of a cache, to come back to after appends.
pub(crate) struct Mark {
    len: usize,
    /// It tells this cache from any other.
    pages: Arc<OwnPages>,
    /// What an append overwrites that still had a meaning, in each tier.
    exact: Vec<Tensor<1>>,
}

impl QuantizedKv {
    /// Makes room for `max_tokens`, and refuses more until [`unpin`](Self::unpin).
    pub(crate) fn pin(&mut self, max_tokens: usize) -> Result<Mark, Error> {
        self.packed.batch().ok_or(Error::Empty)?;
        if self.packed.has_padding_left() {
            return Err(Error::Capture { reason: "a sequence has not yet passed its padding" });
        }
        self.reserve(max_tokens)?;
        self.tiers_mut().for_each(|tier| tier.pin = Some(Pin { max_tokens, was_reset: false }));
        let storages = || self.tiers().filter_map(|tier| tier.storage.as_ref());
        Ok(Mark {
            len: self.len(),
            pages: storages().next().ok_or(Error::Empty)?.pages.clone(),
            exact: storages().map(|own| own.tensors.read(|own| own.exact.duplicate())).collect(),
        })
    }

    pub(crate) fn unpin(&mut self) {
        self.tiers_mut().for_each(|tier| tier.pin = None);
    }

    /// Tokens appended since `mark`, if nothing else has happened to the cache.
    pub(crate) fn growth_since(&self, mark: &Mark) -> Option<usize> {
        let is_intact = self.packed.pin.as_ref().is_some_and(|pin| !pin.was_reset);
        self.marked_by(mark).filter(|_| is_intact).map(|_| self.len() - mark.len)
    }

    /// The codes that later tokens left in the pages mean nothing, and are written again.
    pub(crate) fn return_to(&mut self, mark: &Mark) {
        if self.marked_by(mark).is_none() {
            return;
        }
        for (tier, exact) in self.tiers_mut().zip(&mark.exact) {
            // In place, since a graph may hold the buffers.
            let restore = |old: Tensors| Tensors { exact: old.exact.overwrite(exact), ..old };
            tier.storage.iter().for_each(|storage| storage.tensors.update(restore));
            (tier.len, tier.last_chunk) = (mark.len, None);
            tier.set_device_lengths();
        }
        self.pre_dequant.iter().for_each(PreDequant::clear);
    }

    /// Counts tokens that a graph appended.
    pub(crate) fn count_replayed(&mut self, tokens: usize) {
        self.tiers_mut().for_each(|tier| tier.len += tokens);
    }

    fn marked_by(&self, mark: &Mark) -> Option<&Storage> {
        self.packed.storage.as_ref().filter(|storage| Arc::ptr_eq(&storage.pages, &mark.pages))
    }
}
