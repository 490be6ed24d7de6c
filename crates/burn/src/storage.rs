//! A cache's own memory, and how it grows.

use crate::Error;
use crate::capture::tensors::Fixed;
use crate::inputs::Batch;
use crate::tensors::{Guarded, Tensors, copied, upload_words, zero_words};
use burn::tensor::{Device, Int, StreamId, Tensor};
use std::sync::Arc;
use turboquant_core::{Layout, PageTable};

pub(crate) struct Storage {
    pub batch: Batch,
    pub table: Arc<PageTable>,
    pub tensors: Guarded,
}

/// What an append overwrites that still had a meaning.
pub(crate) struct Snapshot {
    exact: Tensor<1>,
    lengths: Tensor<1, Int>,
}

impl Storage {
    pub fn new(layout: Layout, batch: Batch, table: PageTable, device: &Device) -> Self {
        let tensors = Guarded::new(layout, batch, table.pool_pages(), table.ids(), device);
        Self { batch, table: Arc::new(table), tensors }
    }

    /// Bytes of a storage with so many pages for each sequence.
    pub fn bytes(layout: Layout, batch: Batch, pages_per_sequence: usize) -> usize {
        batch.sequences * layout.sequence_bytes(pages_per_sequence, batch.precision)
    }

    /// Moves to a longer `table` that has the same pages and more.
    pub fn grow(&mut self, layout: Layout, table: PageTable, device: &Device) {
        self.tensors.update(|old| {
            let [old_words] = old.pool.dims();
            let pool = zero_words(table.pool_pages() * layout.page_words(), device);
            Tensors {
                pool: pool.slice_assign(0..old_words, old.pool),
                table: upload_words(table.ids().to_vec(), device),
                ..old
            }
        });
        self.table = Arc::new(table);
    }

    pub fn clear(&mut self, device: &Device) {
        self.tensors
            .update(|old| Tensors { lengths: zero_words(old.lengths.dims()[0], device), ..old });
    }

    /// A copy by way of the host, which shares nothing with this one even on the same device.
    pub fn copy_to(&self, device: &Device) -> Result<Self, Error> {
        let tensors = self.tensors.read(|own| {
            Ok::<_, Error>(Tensors {
                pool: copied(own.pool.clone(), device)?,
                exact: copied(own.exact.clone(), device)?,
                lengths: copied(own.lengths.clone(), device)?,
                table: upload_words(self.table.ids().to_vec(), device),
                stream: StreamId::current(),
            })
        })?;
        Ok(Self { batch: self.batch, table: self.table.clone(), tensors: tensors.into() })
    }

    pub fn snapshot(&self) -> Snapshot {
        self.tensors
            .read(|own| Snapshot { exact: own.exact.duplicate(), lengths: own.lengths.duplicate() })
    }

    /// In place, since a graph may hold the buffers.
    pub fn restore(&self, snapshot: &Snapshot) {
        self.tensors.update(|old| Tensors {
            exact: old.exact.overwrite(&snapshot.exact),
            lengths: old.lengths.overwrite(&snapshot.lengths),
            ..old
        });
    }
}
