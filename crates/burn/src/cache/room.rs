//! How much a cache may hold, and when it grows.

use super::QuantizedKv;
use crate::Error;
use crate::config::Budget;
use crate::inputs::Batch;
use crate::storage::Storage;
use crate::tensors::Guarded;
use turboquant_core::{Format, MAX_TOKENS, PageTable};

impl QuantizedKv {
    /// Growing by half keeps the copying linear in the length.
    pub(super) fn make_room(&mut self, batch: Batch, tokens: usize) -> Result<(), Error> {
        let chunk = (tokens - self.len).max(Format::SPARE_TOKENS);
        self.grow_to(batch, tokens.max(self.reserved), self.len + self.len / 2, chunk)?;
        self.reserved = 0;
        Ok(())
    }

    /// Has room afterwards to reach `needed` tokens in chunks of up to `chunk`. If that takes growing,
    /// it goes on towards `wanted`.
    pub(super) fn grow_to(
        &mut self,
        batch: Batch,
        needed: usize,
        wanted: usize,
        chunk: usize,
    ) -> Result<(), Error> {
        if let Some(pin) = self.pin.as_ref().filter(|pin| needed > pin.max_tokens) {
            return Err(Error::Budget { needed, available: pin.max_tokens });
        }
        let (layout, most) = (self.layer.settings.layout, self.limits(batch, needed, chunk)?);
        let held = |tokens| layout.held_tokens(tokens, chunk);
        let current = self.storage.as_mut().filter(|storage| storage.batch == batch);
        let pages_now = current.as_ref().map_or(0, |storage| storage.table.pages_per_sequence());
        if layout.pages_for(held(needed)) <= pages_now {
            return Ok(());
        }
        let pages = layout.pages_for(match self.layer.settings.budget {
            Some(_) => most,
            None => held(wanted).clamp(held(needed), most),
        });
        self.layer.engine.check_storage(batch, pages)?;
        let buffers = Guarded::large_buffers(layout, batch, batch.sequences * pages);
        // A cache that grows keeps its exact tokens.
        self.layer
            .engine
            .check_memory(&self.home, &buffers[..if current.is_some() { 1 } else { 2 }])?;
        const IN_RANGE: &str = "the limits keep page ids in range";
        match current {
            Some(storage) => {
                let table = storage.table.grown(pages, layout.kept_pages(self.len).start);
                storage.grow(layout, table.expect(IN_RANGE), &self.home)
            }
            None => {
                let table = PageTable::interleaved(batch.sequences, pages).expect(IN_RANGE);
                self.storage = Some(Storage::new(layout, batch, table, &self.home))
            }
        }
        Ok(())
    }

    /// The most tokens that the budget and the device let a sequence hold, if it can reach `needed`.
    pub(super) fn limits(&self, batch: Batch, needed: usize, chunk: usize) -> Result<usize, Error> {
        let layout = self.layer.settings.layout;
        let (page_tokens, held) = (layout.page_tokens(), layout.held_tokens(needed, chunk));
        let on_device = (self.layer.engine.max_pool_pages(layout) / batch.sequences * page_tokens)
            .min(MAX_TOKENS);
        let in_budget = match self.layer.settings.budget {
            None => None,
            Some(Budget::Tokens(available)) if needed > available => {
                return Err(Error::Budget { needed, available });
            }
            Some(Budget::Tokens(tokens)) => Some(layout.held_tokens(tokens, chunk)),
            Some(Budget::Bytes(bytes)) => {
                let [fixed, with_a_page] = [0, 1].map(|pages| Storage::bytes(layout, batch, pages));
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
