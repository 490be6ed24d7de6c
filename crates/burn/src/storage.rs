//! A cache's tensors, and how they grow.

use crate::capture::tensors::Fixed;
use crate::inputs::{Batch, dtype_of};
use crate::ops::Buffers;
use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Int, StreamId, Tensor, TensorData};
use std::sync::{Arc, Mutex, MutexGuard};
use turboquant_core::{Layout, PageTable};

/// All are flat, so that no backend pads their rows.
struct Tensors {
    pool: Tensor<1, Int>,
    exact: Tensor<1>,
    lengths: Tensor<1, Int>,
    table: Tensor<1, Int>,
    /// The stream that last used them. Each thread has its own.
    stream: StreamId,
}

/// The tensors are written in place, so no clone of one may outlive a call.
pub(crate) struct Storage {
    pub batch: Batch,
    pub table: Arc<PageTable>,
    /// Every operation takes them and gives them back, even one that only reads. That is what
    /// orders operations under fusion.
    tensors: Mutex<Option<Tensors>>,
}

/// What an append overwrites that still had a meaning.
pub(crate) struct Snapshot {
    exact: Tensor<1>,
    lengths: Tensor<1, Int>,
}

const LOST: &str = "the cache was lost when an earlier operation on it panicked";

impl Storage {
    pub fn new(layout: Layout, batch: Batch, table: PageTable, device: &Device) -> Self {
        let streams = batch.sequences * layout.kv_heads();
        let tensors = Tensors {
            pool: zero_words(table.pool_pages() * layout.page_words(), device),
            exact: Tensor::zeros(
                [streams * layout.exact_elements_per_head()],
                (device, dtype_of(batch.precision)),
            ),
            lengths: zero_words(streams, device),
            table: upload(&table, device),
            stream: StreamId::current(),
        };
        Self { batch, table: Arc::new(table), tensors: Mutex::new(Some(tensors)) }
    }

    /// Bytes of a storage with so many pages for each sequence.
    pub fn bytes(layout: Layout, batch: Batch, pages_per_sequence: usize) -> usize {
        batch.sequences * layout.sequence_bytes(pages_per_sequence, batch.precision)
    }

    /// Moves to a longer `table` that starts with the same pages.
    pub fn grow(&mut self, layout: Layout, table: PageTable, device: &Device) {
        self.update(|old| {
            let [old_words] = old.pool.dims();
            let pool = zero_words(table.pool_pages() * layout.page_words(), device);
            Tensors {
                pool: pool.slice_assign(0..old_words, old.pool),
                table: upload(&table, device),
                ..old
            }
        });
        self.table = Arc::new(table);
    }

    pub fn clear(&mut self, device: &Device) {
        self.update(|old| Tensors { lengths: zero_words(old.lengths.dims()[0], device), ..old });
    }

    /// A copy by way of the host, which shares nothing with this one even on the same device.
    pub fn copy_to(&self, device: &Device) -> Self {
        let guard = self.lock();
        let Tensors { pool, exact, lengths, .. } = guard.as_ref().expect(LOST);
        let words =
            |tensor: &Tensor<1, Int>| Tensor::from_data(tensor.to_data(), (device, DType::U32));
        let tensors = Tensors {
            pool: words(pool),
            exact: Tensor::from_data(exact.to_data(), (device, exact.dtype())),
            lengths: words(lengths),
            table: upload(&self.table, device),
            stream: StreamId::current(),
        };
        Self { batch: self.batch, table: self.table.clone(), tensors: Mutex::new(Some(tensors)) }
    }

    pub fn snapshot(&self) -> Snapshot {
        let guard = self.lock();
        let Tensors { exact, lengths, .. } = guard.as_ref().expect(LOST);
        Snapshot { exact: exact.duplicate(), lengths: lengths.duplicate() }
    }

    /// In place, since a graph may hold the buffers.
    pub fn restore(&self, snapshot: &Snapshot) {
        self.update(|old| Tensors {
            exact: old.exact.overwrite(&snapshot.exact),
            lengths: old.lengths.overwrite(&snapshot.lengths),
            ..old
        });
    }

    /// Lends the tensors to an operation.
    pub fn run<T>(&self, operation: impl FnOnce(Buffers<Dispatch>) -> (Buffers<Dispatch>, T)) -> T {
        let mut guard = self.lock();
        let Tensors { pool, exact, lengths, table, stream } = guard.take().expect(LOST);
        let (Buffers { pool, exact, lengths, table }, result) = operation(Buffers {
            pool: pool.into_dispatch(),
            exact: exact.into_dispatch(),
            lengths: lengths.into_dispatch(),
            table: table.into_dispatch(),
        });
        *guard = Some(Tensors {
            pool: Tensor::from_dispatch(pool),
            exact: Tensor::from_dispatch(exact),
            lengths: Tensor::from_dispatch(lengths),
            table: Tensor::from_dispatch(table),
            stream,
        });
        result
    }

    fn update(&self, change: impl FnOnce(Tensors) -> Tensors) {
        let mut guard = self.lock();
        *guard = Some(change(guard.take().expect(LOST)));
    }

    /// CubeCL orders a buffer's users after the stream that allocated it, and does not see writes in
    /// place from any other. So a cache that comes to another thread first waits for the last one.
    fn lock(&self) -> MutexGuard<'_, Option<Tensors>> {
        let mut guard = self.tensors.lock().expect(LOST);
        if let Some(tensors) =
            guard.as_mut().filter(|tensors| tensors.stream != StreamId::current())
        {
            // A failed launch leaves its error on the buffers, and reading a result reports it.
            let _ = tensors.stream.executes(|| tensors.pool.device().sync());
            tensors.stream = StreamId::current();
        }
        guard
    }
}

fn zero_words(words: usize, device: &Device) -> Tensor<1, Int> {
    Tensor::zeros([words], (device, DType::U32))
}

fn upload(table: &PageTable, device: &Device) -> Tensor<1, Int> {
    Tensor::from_data(
        TensorData::new(table.ids().to_vec(), [table.pool_pages()]),
        (device, DType::U32),
    )
}
