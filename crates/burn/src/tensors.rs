//! One layer's tensors, which operations borrow and write in place.

use crate::Error;
use crate::inputs::{Batch, dtype_of};
use crate::ops::Buffers;
use burn::backend::Dispatch;
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Device, Int, StreamId, Tensor, TensorData};
use std::sync::{Mutex, MutexGuard};
use turboquant_core::Layout;

/// All are flat, so that no backend pads their rows.
pub(crate) struct Tensors {
    pub pool: Tensor<1, Int>,
    pub exact: Tensor<1>,
    pub lengths: Tensor<1, Int>,
    pub table: Tensor<1, Int>,
    /// The stream that last used them. Each thread has its own.
    pub stream: StreamId,
}

/// No clone of one may outlive a call. Every operation takes them and gives them back, even one that
/// only reads, since that is what orders operations under fusion.
pub(crate) struct Guarded(Mutex<Option<Tensors>>);

const LOST: &str = "the cache was lost when an earlier operation on it panicked";

impl From<Tensors> for Guarded {
    fn from(tensors: Tensors) -> Self {
        Self(Mutex::new(Some(tensors)))
    }
}

impl Guarded {
    /// With no tokens. A shared pool lists its sequences with each call, and leaves `table` unused.
    pub fn new(layout: Layout, batch: Batch, pages: usize, table: &[u32], device: &Device) -> Self {
        let streams = batch.sequences * layout.kv_heads();
        Self::from(Tensors {
            // First, since Flex copies these zeros once.
            exact: zeros(
                streams * layout.exact_elements_per_head(),
                dtype_of(batch.precision),
                device,
            ),
            pool: zero_words(pages * layout.page_words(), device),
            lengths: zero_words(streams, device),
            table: upload_words(table.to_vec(), device),
            stream: StreamId::current(),
        })
    }

    /// Bytes of the pool and of the exact tokens that [`new`](Self::new) makes.
    pub fn large_buffers(layout: Layout, batch: Batch, pages: usize) -> [usize; 2] {
        let exact = batch.sequences * layout.kv_heads() * layout.exact_elements_per_head();
        [4 * pages * layout.page_words(), exact * batch.precision.bytes()]
    }

    pub fn read<T>(&self, read: impl FnOnce(&Tensors) -> T) -> T {
        read(self.lock().as_ref().expect(LOST))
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

    pub fn update(&self, change: impl FnOnce(Tensors) -> Tensors) {
        let mut guard = self.lock();
        *guard = Some(change(guard.take().expect(LOST)));
    }

    /// CubeCL orders a buffer's users after the stream that allocated it, and does not see writes in
    /// place from any other. So a cache that comes to another thread first waits for the last one.
    fn lock(&self) -> MutexGuard<'_, Option<Tensors>> {
        let mut guard = self.0.lock().expect(LOST);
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

fn zeros(count: usize, dtype: DType, device: &Device) -> Tensor<1> {
    // As for the words below.
    if *device == Device::flex() {
        let data = TensorData::from_bytes_vec(vec![0; count * dtype.size()], [count], dtype);
        return Tensor::from_data(data, (device, dtype));
    }
    Tensor::zeros([count], (device, dtype))
}

pub(crate) fn zero_words(words: usize, device: &Device) -> Tensor<1, Int> {
    // Flex's own zeros are allocated twice over, and these are not touched until they are used.
    if *device == Device::flex() {
        return upload_words(vec![0; words], device);
    }
    Tensor::zeros([words], (device, DType::U32))
}

/// A copy by way of the host, which works between any two backends.
pub(crate) fn copied<const D: usize, K: Basic>(
    tensor: Tensor<D, K>,
    device: &Device,
) -> Result<Tensor<D, K>, Error> {
    let dtype = tensor.dtype();
    Ok(Tensor::from_data(tensor.try_into_data().map_err(Error::device_failed)?, (device, dtype)))
}

pub(crate) fn moved(tensor: Tensor<4>, device: &Device) -> Result<Tensor<4>, Error> {
    if tensor.device() == *device { Ok(tensor) } else { copied(tensor, device) }
}

pub(crate) fn upload_words(words: Vec<u32>, device: &Device) -> Tensor<1, Int> {
    let count = words.len();
    Tensor::from_data(TensorData::new(words, [count]), (device, DType::U32))
}
