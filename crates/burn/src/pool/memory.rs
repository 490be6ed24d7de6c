//! Moving a pool's pages and exact tokens: within it, out to a session, and back.

use super::{Cache, KvPool};
use crate::ops::{KvOps, Part, Rows};
use crate::tensors::upload_words;
use crate::{Error, SequenceId, Session};
use burn::backend::Dispatch;
use burn::tensor::{Int, Tensor};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use turboquant_core::Operation;
use turboquant_core::pool::{Edits, Refill};
use turboquant_core::protection::read_anchor;
use turboquant_runtime::Request;

impl KvPool {
    /// A copy of a sequence on the host, to [save](Session::save) or to [import](Self::import) into any
    /// pool of the same layers. It waits for the device.
    ///
    /// # Errors
    /// If the sequence is not open, or the device has failed.
    pub fn export(&self, sequence: SequenceId) -> Result<Session, Error> {
        let mut session = Session::new(self.ledger.progress(sequence)?, self.precision);
        let slot = self.ledger.slot(sequence)?;
        for own in &self.caches {
            let (first, pages) = self.ledger.pages(sequence, own.group)?;
            let (pages, exact) =
                (self.read(own, Part::Pages, pages)?, self.read(own, Part::Slots, &[slot])?);
            session.push_layer(own.layer.layout(), first, &pages, bytemuck::cast_slice(&exact));
        }
        Ok(session)
    }

    /// A new sequence with a session's tokens. Exact tokens of another dtype are converted.
    ///
    /// # Errors
    /// If its layers differ from the pool's in any way, or it does not fit.
    pub fn import(&mut self, session: &Session) -> Result<SequenceId, Error> {
        let layouts: Vec<_> = self.caches.iter().map(|own| own.layer.layout()).collect();
        let progress = session.progress_in(&layouts, self.precision)?;
        let first_of = |group| self.caches.iter().position(|own| own.group == group);
        let pages = (0..).map_while(first_of).map(|layer| session.pages(layer).0).collect();
        let sequence = self.ledger.open_at(progress, pages)?;
        let slot = self.ledger.slot(sequence)?;
        for (layer, own) in self.caches.iter().enumerate() {
            let write = |part, ids: &[u32], words: Vec<u32>| {
                if !ids.is_empty() {
                    self.scatter(own, part, ids, upload_words(words, &self.device));
                }
            };
            write(
                Part::Pages,
                self.ledger.pages(sequence, own.group)?.1,
                session.pages(layer).1.to_vec(),
            );
            write(Part::Slots, &[slot], session.exact(layer, self.precision));
        }
        Ok(sequence)
    }

    /// Where each head of each layer took a sequence's balance. It waits for the device.
    pub(super) fn anchors(&self, sequence: SequenceId) -> Result<Vec<usize>, Error> {
        let (slot, mut anchors) = (self.ledger.slot(sequence)?, Vec::new());
        for own in &self.caches {
            let layout = own.layer.layout();
            if layout.format().protects_keys() {
                let words = self.read(own, Part::Slots, &[slot])?;
                let exact = self.precision.from_bytes(bytemuck::cast_slice(&words));
                let rows = exact.chunks_exact(layout.exact_elements_per_head());
                anchors.extend(rows.map(|row| read_anchor(&row[layout.anchor_start()..])));
            }
        }
        Ok(anchors)
    }

    /// A copy of a sequence's exact tokens in a cache, on the device.
    pub(super) fn save_slot(&self, cache: usize, sequence: SequenceId) -> Tensor<1, Int> {
        let slot = self.ledger.slot(sequence).expect("a step's sequences are open");
        self.gather(&self.caches[cache], Part::Slots, &[slot]).expect("there is a row")
    }

    pub(super) fn restore_slot(&self, cache: usize, slot: u32, saved: Tensor<1, Int>) {
        self.scatter(&self.caches[cache], Part::Slots, &[slot], saved);
    }

    pub(super) fn apply(&self, edits: &Edits) -> Result<(), Error> {
        let mut steps = HashMap::new();
        for own in &self.caches {
            let pages = edits.pages.get(own.group).map(|copies| (Part::Pages, copies));
            for (part, copies) in pages.into_iter().chain([(Part::Slots, &edits.slots)]) {
                if let Some(words) = self.gather(own, part, &copies.from) {
                    self.scatter(own, part, &copies.to, words);
                }
            }
            let refills = edits.refills.iter().enumerate();
            for (index, Refill { sequence, positions, .. }) in
                refills.filter(|(_, refill)| refill.group == own.group)
            {
                let request = Request {
                    sequences: vec![sequence.clone()],
                    operation: Operation::Append,
                    precision: self.precision,
                };
                let step = match steps.entry([own.kind, index]) {
                    Entry::Occupied(step) => step.into_mut(),
                    Entry::Vacant(entry) => entry.insert(own.layer.engine.plan(request)?),
                };
                let (call, behind) = (own.call(step.clone()), sequence.length - positions.end);
                own.tensors.run(|buffers| (Dispatch::kv_refill(buffers, call, behind), ()));
            }
        }
        Ok(())
    }

    fn read(&self, own: &Cache, part: Part, ids: &[u32]) -> Result<Vec<u32>, Error> {
        let Some(words) = self.gather(own, part, ids) else { return Ok(Vec::new()) };
        let data = words.try_into_data().map_err(Error::device_failed)?;
        Ok(bytemuck::pod_collect_to_vec(data.as_bytes()))
    }

    fn gather(&self, own: &Cache, part: Part, ids: &[u32]) -> Option<Tensor<1, Int>> {
        let gather = |buffers| Dispatch::kv_gather(buffers, self.rows(own, part, ids));
        (!ids.is_empty()).then(|| Tensor::from_dispatch(own.tensors.run(gather)))
    }

    fn scatter(&self, own: &Cache, part: Part, ids: &[u32], words: Tensor<1, Int>) {
        let rows = self.rows(own, part, ids);
        own.tensors.run(|buffers| (Dispatch::kv_scatter(buffers, words.into_dispatch(), rows), ()));
    }

    fn rows(&self, own: &Cache, part: Part, ids: &[u32]) -> Rows {
        let layout = own.layer.layout();
        let words = match part {
            Part::Pages => layout.page_words(),
            Part::Slots => {
                layout.kv_heads() * layout.exact_elements_per_head() * self.precision.bytes() / 4
            }
        };
        Rows { layer: own.layer.clone(), part, ids: ids.to_vec(), words }
    }
}
