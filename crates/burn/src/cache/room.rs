//! How much a cache may hold, and when it grows.

use super::QuantizedKv;
use crate::Error;
use crate::config::Budget;
use crate::inputs::Batch;
use crate::storage::Storage;
use turboquant_core::PageTable;

impl QuantizedKv {
    /// Growing by half keeps the copying linear in the length.
    pub(super) fn make_room(&mut self, batch: Batch, tokens: usize) -> Result<(), Error> {
        self.grow_to(batch, tokens.max(self.reserved), self.len + self.len / 2)?;
        self.reserved = 0;
        Ok(())
    }

    /// Has room for `needed` tokens afterwards. If that takes growing, it goes on towards `wanted`.
    pub(super) fn grow_to(
        &mut self,
        batch: Batch,
        needed: usize,
        wanted: usize,
    ) -> Result<(), Error> {
        if let Some(pin) = self.pin.as_ref().filter(|pin| needed > pin.max_tokens) {
            return Err(Error::Budget { needed, available: pin.max_tokens });
        }
        let most = self.limits(batch, needed)?;
        let current = self.storage.as_mut().filter(|storage| storage.batch == batch);
        let pages_now = current.as_ref().map_or(0, |storage| storage.table.pages_per_sequence());
        if self.settings.layout.pages_for(needed) <= pages_now {
            return Ok(());
        }
        let pages = self.settings.layout.pages_for(if self.settings.budget.is_some() {
            most
        } else {
            wanted.clamp(needed, most)
        });
        self.engine.check_storage(batch, pages)?;
        let table = PageTable::interleaved(batch.sequences, pages)
            .expect("the limits keep page ids in range");
        match current {
            Some(storage) => storage.grow(self.settings.layout, table, &self.home),
            None => {
                self.storage = Some(Storage::new(self.settings.layout, batch, table, &self.home))
            }
        }
        Ok(())
    }

    /// The most tokens per sequence that the budget and the device allow, if `needed` is among them.
    pub(super) fn limits(&self, batch: Batch, needed: usize) -> Result<usize, Error> {
        let page_tokens = self.settings.layout.page_tokens();
        let on_device =
            self.engine.max_pool_pages(self.settings.layout) / batch.sequences * page_tokens;
        let in_budget = self.settings.budget.map(|budget| match budget {
            Budget::Tokens(tokens) => tokens,
            Budget::Bytes(bytes) => {
                let [fixed, with_a_page] =
                    [0, 1].map(|pages| Storage::bytes(self.settings.layout, batch, pages));
                bytes.saturating_sub(fixed) / (with_a_page - fixed) * page_tokens
            }
        });
        match in_budget {
            Some(available) if needed > available => Err(Error::Budget { needed, available }),
            _ if in_budget.unwrap_or(needed) > on_device => {
                Err(Error::Capacity { needed: in_budget.unwrap_or(needed), available: on_device })
            }
            _ => Ok(in_budget.unwrap_or(on_device)),
        }
    }
}
