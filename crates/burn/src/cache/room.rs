//! How much a cache may hold, and when it grows.

use super::packed::{Packed, Storage};
use crate::Error;
use crate::engine::check_memory;
use crate::inputs::Batch;
use crate::ops::{KvOps, Part, Rows};
use crate::settings::Budget;
use crate::tensors::{Guarded, Tensors, zero_words};
use burn::backend::Dispatch;
use burn::tensor::Tensor;
use turboquant_core::{Format, MAX_TOKENS, PageTable};

impl Packed {
    pub(super) fn reserve(&mut self, tokens: usize) -> Result<(), Error> {
        match self.batch() {
            Some(batch) => self.grow_to(batch, tokens, 0, Format::SPARE_TOKENS),
            None => {
                self.limits(Batch::SMALLEST, tokens, Format::SPARE_TOKENS)?;
                self.reserved = tokens;
                Ok(())
            }
        }
    }

    /// Growing by half keeps the copying linear in the length.
    pub(super) fn make_room(&mut self, batch: Batch, tokens: usize) -> Result<(), Error> {
        let chunk = (tokens - self.len).max(Format::SPARE_TOKENS);
        self.grow_to(batch, tokens.max(self.reserved), self.len + self.len / 2, chunk)?;
        self.reserved = 0;
        Ok(())
    }

    /// Has room afterwards to reach `needed` tokens in chunks of up to `chunk`. If that takes growing,
    /// it goes on towards `wanted`.
    fn grow_to(
        &mut self,
        batch: Batch,
        needed: usize,
        wanted: usize,
        chunk: usize,
    ) -> Result<(), Error> {
        if let Some(pin) = self.pin.as_ref().filter(|pin| needed > pin.max_tokens) {
            return Err(Error::Budget { needed, available: pin.max_tokens });
        }
        let (layout, most) = (self.layer.layout(), self.limits(batch, needed, chunk)?);
        let held = |tokens| layout.held_tokens(tokens, chunk);
        let current = self.storage.as_ref().filter(|storage| storage.batch == batch);
        let pages_now =
            current.as_ref().map_or(0, |storage| storage.pages.table().pages_per_sequence());
        if layout.pages_for(held(needed)) <= pages_now {
            self.shrink_to(layout.pages_for(held(usize::MAX)));
            return Ok(());
        }
        let pages = layout.pages_for(match self.budget {
            Some(_) => most,
            None => held(wanted).clamp(held(needed), most),
        });
        self.layer.engine.check_cache(batch.sequences * pages, batch.sequences, batch.precision)?;
        let buffers = Guarded::large_buffers(layout, batch, batch.sequences * pages);
        // A cache that grows keeps its exact tokens.
        check_memory(
            &self.layer.engine,
            &self.device,
            &buffers[..if current.is_some() { 1 } else { 2 }],
        )?;

        let lengths = self.lengths(batch);
        let (table, tensors) = match self.storage.take().filter(|storage| storage.batch == batch) {
            Some(Storage { pages: old, tensors, .. }) => {
                tensors.update(|old| {
                    let grown =
                        zero_words(batch.sequences * pages * layout.page_words(), &self.device);
                    Tensors { pages: grown.slice_assign(0..old.pages.dims()[0], old.pages), ..old }
                });
                (
                    old.table().grown(pages, |sequence| layout.kept_pages(lengths[sequence]).start),
                    tensors,
                )
            }
            None => (
                PageTable::interleaved(batch.sequences, pages),
                Guarded::new(layout, batch, batch.sequences * pages, &self.device),
            ),
        };
        let pages = self.own_pages(batch, table.expect("the limits keep page ids in range"));
        self.storage = Some(Storage { batch, pages, tensors });
        Ok(())
    }

    /// A long chunk needs a long ring of recent pages, which would otherwise outlast it.
    fn shrink_to(&mut self, pages: usize) {
        let layout = self.layer.layout();
        let is_loose = |storage: &mut Storage| {
            let spare = storage.pages.table().pages_per_sequence().saturating_sub(pages);
            layout.recent_age().is_some() && self.pin.is_none() && spare > pages
        };
        let Some(Storage { batch, pages: old, tensors }) = self.storage.take_if(is_loose) else {
            return;
        };
        let table = PageTable::interleaved(batch.sequences, pages).expect("it had more pages");
        let mut ids = vec![0; table.pool_pages()];
        for (sequence, length) in self.lengths(batch).into_iter().enumerate() {
            let (from, to) = (old.table().row(sequence), table.row(sequence));
            layout
                .kept_pages(length)
                .for_each(|page| ids[to[page % pages] as usize] = from[page % from.len()]);
        }
        let rows =
            Rows { layer: self.layer.clone(), part: Part::Pages, ids, words: layout.page_words() };
        let kept = Tensor::from_dispatch(tensors.run(|buffers| Dispatch::kv_gather(buffers, rows)));
        tensors.update(|old| Tensors { pages: kept, ..old });
        self.storage = Some(Storage { batch, pages: self.own_pages(batch, table), tensors });
        self.last_chunk = None;
    }

    /// The most tokens that the budget and the device let a sequence hold, if it can reach `needed`.
    fn limits(&self, batch: Batch, needed: usize, chunk: usize) -> Result<usize, Error> {
        let layout = self.layer.layout();
        let (page_tokens, held) = (layout.page_tokens(), layout.held_tokens(needed, chunk));
        let on_device =
            (self.layer.engine.max_pool_pages() / batch.sequences * page_tokens).min(MAX_TOKENS);
        let in_budget = match self.budget {
            None => None,
            Some(Budget::Tokens(available)) if needed > available => {
                return Err(Error::Budget { needed, available });
            }
            Some(Budget::Tokens(tokens)) => Some(layout.held_tokens(tokens, chunk)),
            Some(Budget::Bytes(bytes)) => {
                let [fixed, with_a_page] = [0, 1]
                    .map(|pages| batch.sequences * layout.sequence_bytes(pages, batch.precision));
                Some(bytes.saturating_sub(fixed) / (with_a_page - fixed) * page_tokens)
            }
        };
        match in_budget {
            Some(available) if held > available => Err(Error::Budget { needed: held, available }),
            _ if in_budget.unwrap_or(held) > on_device => {
                Err(Error::Capacity { needed: in_budget.unwrap_or(held), available: on_device })
            }
            _ if needed > MAX_TOKENS => Err(Error::Capacity { needed, available: MAX_TOKENS }),
            _ => Ok(in_budget.unwrap_or(on_device)),
        }
    }
}
