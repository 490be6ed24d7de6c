//! One layer's tensors, which operations borrow and write in place.

use crate::Error;
use crate::inputs::{Batch, dtype_of};
use crate::ops::{Buffers, Call, KvOps};
use burn::backend::Dispatch;
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Device, Int, StreamId, Tensor, TensorData};
use std::sync::{Mutex, MutexGuard};
use turboquant_core::{Layout, NO_LOGIT, Side};

/// All are flat, so that no backend pads their rows.
pub(crate) struct Tensors {
    pub pages: Tensor<1, Int>,
    pub exact: Tensor<1>,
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
    /// With a slot for each sequence of `batch`.
    pub fn new(layout: Layout, batch: Batch, pages: usize, device: &Device) -> Self {
        let streams = batch.sequences * layout.kv_heads();
        Self::from(Tensors {
            // First, since Flex copies these zeros once.
            exact: zeros(
                streams * layout.exact_elements_per_head(),
                dtype_of(batch.precision),
                device,
            ),
            pages: zero_words(pages * layout.page_words(), device),
            stream: StreamId::current(),
        })
    }

    /// Bytes of the pages and of the exact tokens that [`new`](Self::new) makes.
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
        let Tensors { pages, exact, stream } = guard.take().expect(LOST);
        let (Buffers { pages, exact }, result) =
            operation(Buffers { pages: pages.into_dispatch(), exact: exact.into_dispatch() });
        *guard = Some(Tensors {
            pages: Tensor::from_dispatch(pages),
            exact: Tensor::from_dispatch(exact),
            stream,
        });
        result
    }

    /// Runs a step that only appends.
    pub fn append<const D: usize>(
        &self,
        call: Call,
        queries: Option<Tensor<D>>,
        keys: Tensor<D>,
        values: Tensor<D>,
    ) {
        let has_queries = queries.is_some();
        let [queries, keys, values] =
            [queries.unwrap_or(keys.clone()), keys, values].map(Tensor::into_dispatch);
        self.run(|buffers| {
            (Dispatch::kv_append(buffers, queries, keys, values, call, has_queries), ())
        });
    }

    /// Runs a step that has queries, and writes its tokens of `output`. The keys and values are read only if it has a chunk.
    pub fn attend<const D: usize>(
        &self,
        call: Call,
        inputs: [Tensor<D>; 3],
        output: Tensor<D>,
    ) -> Tensor<D> {
        let ([queries, keys, values], output) =
            (inputs.map(Tensor::into_dispatch), output.into_dispatch());
        Tensor::from_dispatch(
            self.run(|buffers| Dispatch::kv_attend(buffers, output, queries, keys, values, call)),
        )
    }

    /// The same, with the log-sum-exp after the output.
    pub fn partial<const D: usize>(
        &self,
        call: Call,
        inputs: [Tensor<D>; 3],
        outputs: [Tensor<D>; 2],
    ) -> [Tensor<D>; 2] {
        let ([queries, keys, values], [output, sums]) =
            (inputs.map(Tensor::into_dispatch), outputs.map(Tensor::into_dispatch));
        let outputs = self.run(|buffers| {
            let (buffers, output, sums) =
                Dispatch::kv_partial(buffers, output, sums, queries, keys, values, call);
            (buffers, [output, sums])
        });
        outputs.map(Tensor::from_dispatch)
    }

    /// The same on this, a recent tier, and its `old` one.
    pub fn with_old<const D: usize>(
        &self,
        old: &Self,
        calls: [Call; 2],
        inputs: [Tensor<D>; 3],
        outputs: [Tensor<D>; 2],
    ) -> [Tensor<D>; 2] {
        let ([queries, keys, values], [output, sums]) =
            (inputs.map(Tensor::into_dispatch), outputs.map(Tensor::into_dispatch));
        let outputs = self.run(|recent| {
            old.run(|old| {
                let (recent, old, output, sums) =
                    Dispatch::kv_tiers(recent, old, output, sums, queries, keys, values, calls);
                (old, (recent, [output, sums]))
            })
        });
        outputs.map(Tensor::from_dispatch)
    }

    /// One side of the step's `tokens`, which end `behind` each sequence's last. Those of no sequence are zero.
    pub fn dequantize(
        &self,
        call: Call,
        batch: Batch,
        side: Side,
        tokens: usize,
        behind: usize,
    ) -> Result<Tensor<4>, Error> {
        let layout = call.layer.layout();
        let dims = [batch.sequences, layout.kv_heads(), tokens, layout.side(side).dim];
        call.layer.engine.check_tensor("the dequantized cache", dims, batch.precision)?;
        let output = zeros(
            dims.iter().product(),
            dtype_of(batch.precision),
            &self.read(|own| own.pages.device()),
        )
        .into_dispatch();
        let output =
            self.run(|buffers| Dispatch::kv_dequantize(buffers, output, call, side, behind, dims));
        Ok(Tensor::<1>::from_dispatch(output).reshape(dims))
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
            let _ = tensors.stream.executes(|| tensors.pages.device().sync());
            tensors.stream = StreamId::current();
        }
        guard
    }
}

/// A place for the attention of `queries`. Where a step has padding, which it does not write, that is zero.
pub(crate) fn output_for<const D: usize>(
    queries: &Tensor<D>,
    layout: Layout,
    has_padding: bool,
) -> Tensor<D> {
    let (mut dims, options) = (queries.dims(), (&queries.device(), queries.dtype()));
    dims[D - 1] = layout.values().dim;
    if has_padding { Tensor::zeros(dims, options) } else { Tensor::empty(dims, options) }
}

/// The same for their log-sum-exp.
pub(crate) fn sums_for<const D: usize>(queries: &Tensor<D>, has_padding: bool) -> Tensor<D> {
    let (mut dims, options) = (queries.dims(), (&queries.device(), DType::F32));
    dims[D - 1] = 1;
    if has_padding { Tensor::full(dims, NO_LOGIT, options) } else { Tensor::empty(dims, options) }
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
