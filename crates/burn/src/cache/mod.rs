mod dense;
mod pin;
mod room;

pub(crate) use pin::Mark;

use crate::config::Settings;
use crate::engine::Engine;
use crate::inputs::{Batch, Expected, dtype_of};
use crate::layer::Layer;
use crate::ops::{Attention, Context, KvOps};
use crate::storage::Storage;
use crate::tensors::{Guarded, moved};
use crate::{Error, Memory, Mode, Partial, PlanReport, Routine};
use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Int, Tensor};
use dense::Dense;
use std::fmt;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use turboquant_core::{Format, QueryShape, Side, Workload};

/// One layer's keys and values, quantized, and attention over them. [`QuantizedKvConfig`] makes one.
///
/// Tensors are `[batch, heads, tokens, dim]`, in f32, f16 or bf16, with any strides. Keys and
/// queries come after their position encoding. Query heads are any multiple of the KV heads. The
/// first append fixes the batch size and the dtype.
///
/// The cache stays on its device and is updated in place, and a call does not wait for the device,
/// except one that allocates, [`to_device`](Self::to_device), and the first after a move to another
/// thread. A call that returns an error changes nothing.
///
/// [`QuantizedKvConfig`]: crate::QuantizedKvConfig
pub struct QuantizedKv {
    layer: Layer,
    device: Device,
    /// Where the packed bytes are: on that device, or in pre-dequant mode on the host.
    home: Device,
    dense_copy: Mutex<Option<Dense>>,
    /// Tokens per sequence to have room for, once the batch is known.
    reserved: usize,
    /// The device counts the same tokens; this copy spares reading them back.
    len: usize,
    /// Whether the last token was appended with no queries, and none have attended since.
    awaits_queries: AtomicBool,
    storage: Option<Storage>,
    pin: Option<pin::Pin>,
    last_attention: Mutex<Option<Workload>>,
}

impl QuantizedKv {
    pub(crate) fn new(settings: Settings, device: &Device) -> Result<Self, Error> {
        let home = match settings.mode {
            Mode::PreDequant if !device.is_autodiff() => Device::flex(),
            _ => device.clone(),
        };
        let engine = Arc::new(Engine::new(settings.layout, settings.profile.as_deref(), &home)?);
        Ok(Self {
            layer: Layer::new(settings, engine)?,
            device: device.clone(),
            home,
            dense_copy: Mutex::new(None),
            reserved: 0,
            len: 0,
            awaits_queries: AtomicBool::new(false),
            storage: None,
            pin: None,
            last_attention: Mutex::new(None),
        })
    }

    /// Appends `keys` and `values`, and returns the causal attention of their `queries`. A prompt
    /// gives the same cache whole or in chunks, and the same outputs but for rounding.
    ///
    /// # Errors
    /// If a tensor has the wrong shape, dtype or device, or the tokens do not fit.
    pub fn forward(
        &mut self,
        queries: Tensor<4>,
        keys: Tensor<4>,
        values: Tensor<4>,
    ) -> Result<Tensor<4>, Error> {
        if self.layer.settings.mode == Mode::PreDequant {
            return Ok(self.forward_partial(queries, keys, values)?.output);
        }
        let attention = self.prepare_forward(&queries, &keys, &values)?;
        let (storage, context) = self.context()?;
        let tokens = attention.workload.queries.tokens;
        let [queries, keys, values] = [queries, keys, values].map(Tensor::into_dispatch);
        let output = storage.tensors.run(|buffers| {
            Dispatch::kv_forward(buffers, queries, keys, values, context, attention)
        });
        self.len += tokens;
        Ok(Tensor::from_dispatch(output))
    }

    /// [`forward`](Self::forward), as one part of a softmax whose other tokens are in other caches.
    ///
    /// # Errors
    /// The same.
    pub fn forward_partial(
        &mut self,
        queries: Tensor<4>,
        keys: Tensor<4>,
        values: Tensor<4>,
    ) -> Result<Partial, Error> {
        self.layer.engine.check_options()?;
        let attention = self.prepare_forward(&queries, &keys, &values)?;
        let shape = attention.workload.queries;
        if self.layer.settings.mode == Mode::PreDequant {
            let mut exact = self.exact_tokens()?;
            exact.push(Dense::new(
                self.len..self.len + shape.tokens,
                [keys.clone(), values.clone()],
            ));
            self.store(Some(queries.clone()), keys, values)?;
            return self.attend_dense(queries, shape, exact);
        }
        let partial = self.partial([queries, keys, values], attention)?;
        self.len += shape.tokens;
        Ok(partial)
    }

    /// Appends `keys` and `values`. Queries tell a format which errors matter, so a model should give its
    /// prompt to [`forward`](Self::forward).
    ///
    /// # Errors
    /// If a tensor has the wrong shape, dtype or device, or the tokens do not fit.
    pub fn append(&mut self, keys: Tensor<4>, values: Tensor<4>) -> Result<(), Error> {
        self.store(None, keys, values)
    }

    /// Attention with `queries` that stand after the last token, and so each see all of them. For
    /// one token, `append` and then `attend` is `forward`.
    ///
    /// # Errors
    /// If the cache is empty, or the queries have the wrong shape, dtype or device.
    pub fn attend(&self, queries: Tensor<4>) -> Result<Tensor<4>, Error> {
        if self.layer.settings.mode == Mode::PreDequant {
            return Ok(self.attend_with_sums(queries)?.output);
        }
        let attention = self.prepare_attend(&queries)?;
        let (storage, context) = self.context()?;
        let output = storage.tensors.run(|buffers| {
            Dispatch::kv_attend(buffers, queries.into_dispatch(), context, attention)
        });
        Ok(Tensor::from_dispatch(output))
    }

    /// [`attend`](Self::attend), as one part of a softmax whose other tokens are in other caches.
    ///
    /// # Errors
    /// The same, or if it has a sliding window: it cannot know how far after its own tokens the queries are.
    pub fn attend_partial(&self, queries: Tensor<4>) -> Result<Partial, Error> {
        match self.layer.settings.layout.sliding_window() {
            Some(_) => Err(Error::PartialWindow),
            None => self.attend_with_sums(queries),
        }
    }

    fn attend_with_sums(&self, queries: Tensor<4>) -> Result<Partial, Error> {
        self.layer.engine.check_options()?;
        let attention = self.prepare_attend(&queries)?;
        match self.layer.settings.mode {
            Mode::Packed => self.partial([queries.clone(), queries.clone(), queries], attention),
            Mode::PreDequant => {
                self.attend_dense(queries, attention.workload.queries, self.exact_tokens()?)
            }
        }
    }

    /// The keys and the values as dense tensors, just as [`attend`](Self::attend) reads them. Under a
    /// sliding window, they are those in it.
    ///
    /// # Errors
    /// If the cache is empty, or a dense copy is too large for the device.
    pub fn dequantize(&self) -> Result<(Tensor<4>, Tensor<4>), Error> {
        let seen = self.layer.settings.layout.first_seen(self.len)..self.len;
        Ok((self.decoded(Side::Keys, seen.clone())?, self.decoded(Side::Values, seen)?))
    }

    /// Makes room for `tokens` per sequence in all, so that appends up to there allocate no cache
    /// memory. On an empty cache the next append does it, when the batch size is known.
    ///
    /// # Errors
    /// If that is more than the budget or the device allows.
    pub fn reserve(&mut self, tokens: usize) -> Result<(), Error> {
        match self.batch() {
            Some(batch) => self.grow_to(batch, tokens, 0, Format::SPARE_TOKENS),
            None => {
                self.limits(Batch::SMALLEST, tokens, Format::SPARE_TOKENS)?;
                self.reserved = tokens;
                Ok(())
            }
        }
    }

    /// Removes every token. The memory is reused if the next append has the same batch size and dtype.
    pub fn reset(&mut self) {
        if let Some(pin) = &mut self.pin {
            pin.was_reset = true;
            return;
        }
        self.len = 0;
        *self.dense_copy() = None;
        if let Some(storage) = &mut self.storage {
            storage.clear(&self.home);
        }
    }

    /// A copy on `device`, with the same bytes. That can be the same device: the two then go on apart.
    ///
    /// # Errors
    /// If `device` cannot hold it, or its own has failed.
    pub fn to_device(&self, device: &Device) -> Result<Self, Error> {
        let mut copy = Self::new(self.layer.settings.clone(), device)?;
        (copy.reserved, copy.len) = (self.reserved, self.len);
        copy.awaits_queries = self.awaits_queries.load(Ordering::Relaxed).into();
        if let Some(storage) = self.storage.as_ref().filter(|_| self.len > 0) {
            copy.layer.engine.precision(dtype_of(storage.batch.precision))?;
            copy.layer.engine.check_storage(storage.batch, storage.table.pages_per_sequence())?;
            let (layout, pages) = (self.layer.settings.layout, storage.table.pool_pages());
            copy.layer
                .engine
                .check_memory(&copy.home, &Guarded::large_buffers(layout, storage.batch, pages))?;
            copy.storage = Some(storage.copy_to(&copy.home)?);
        }
        Ok(copy)
    }

    /// Tokens in each sequence.
    pub fn len(&self) -> usize {
        self.len
    }

    /// The same as a `u32` tensor of one element, which follows the replays of a
    /// [`CapturedStep`](crate::CapturedStep). It is the next token's position.
    pub fn len_on_device(&self) -> Tensor<1, Int> {
        match &self.storage {
            Some(storage) if self.layer.settings.mode == Mode::Packed => {
                Tensor::from_dispatch(storage.tensors.run(Dispatch::kv_length))
            }
            _ => Tensor::full([1], self.len as u32, (&self.device, DType::U32)),
        }
    }

    /// Whether it has no tokens.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The shape of its keys, `[batch, kv_heads, len, head_dim]`. The batch is 0 while it is empty.
    pub fn dims(&self) -> [usize; 4] {
        let sequences = self.batch().map_or(0, |batch| batch.sequences);
        [
            sequences,
            self.layer.settings.layout.kv_heads(),
            self.len,
            self.layer.settings.layout.keys().dim,
        ]
    }

    /// Its size, and that of a dense cache of the same tokens.
    pub fn memory(&self) -> Memory {
        let Some(Storage { batch, table, .. }) = &self.storage else { return Memory::default() };
        let layout = self.layer.settings.layout;
        let dense_copy = self.dense_copy().as_ref().map_or(0, Dense::bytes);
        let allocated = Storage::bytes(layout, *batch, table.pages_per_sequence()) + dense_copy;
        Memory::of(layout, *batch, self.len, allocated)
    }

    /// Its format.
    pub fn format(&self) -> Format {
        self.layer.settings.layout.format()
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The way that a step of one token reads it there.
    pub fn routine(&self) -> Routine {
        if self.layer.settings.mode == Mode::PreDequant {
            Routine::PreDequant
        } else {
            self.layer.engine.routine()
        }
    }

    /// The plan of the latest `forward` or `attend`, and why it was chosen.
    pub fn last_plan(&self) -> Option<PlanReport> {
        let workload = (*self.last_attention.lock().unwrap_or_else(PoisonError::into_inner))?;
        match self.layer.settings.mode {
            Mode::Packed => self.layer.engine.report(workload).ok(),
            Mode::PreDequant => Some(PlanReport::without_kernels(Routine::PreDequant)),
        }
    }

    /// Any `queries` have been checked.
    fn store(
        &mut self,
        queries: Option<Tensor<4>>,
        keys: Tensor<4>,
        values: Tensor<4>,
    ) -> Result<(), Error> {
        let expected = self.expected(&keys)?;
        let (batch, tokens) = (expected.batch, expected.chunk(&keys, &values)?);
        let queries = queries.filter(|_| self.format().protects_keys());
        let (has_queries, keys) = (queries.is_some(), moved(keys, &self.home)?);
        let queries = queries.map_or(Ok(keys.clone()), |queries| moved(queries, &self.home))?;
        let [queries, keys, values] =
            [queries, keys, moved(values, &self.home)?].map(Tensor::into_dispatch);
        self.make_room(batch, self.len + tokens)?;

        let (storage, context) = self.context()?;
        storage.tensors.run(|buffers| {
            (Dispatch::kv_append(buffers, queries, keys, values, context, has_queries), ())
        });
        self.len += tokens;
        *self.awaits_queries.get_mut() = !has_queries && self.format().protects_keys();
        Ok(())
    }

    /// The first queries after an `append` count as its last token's, which makes the two a `forward`.
    fn keep_queries(&self, queries: &Tensor<4>) -> Result<(), Error> {
        if self.awaits_queries.load(Ordering::Relaxed) {
            let queries = moved(queries.clone(), &self.home)?.into_dispatch();
            let (storage, context) = self.context()?;
            storage
                .tensors
                .run(|buffers| (Dispatch::kv_keep_queries(buffers, queries, context), ()));
            self.awaits_queries.store(false, Ordering::Relaxed);
        }
        Ok(())
    }

    fn decoded(&self, side: Side, positions: Range<usize>) -> Result<Tensor<4>, Error> {
        let (storage, context) = self.filled_context()?;
        moved(
            self.layer.decode(&storage.tensors, context, storage.batch, side, positions)?,
            &self.device,
        )
    }

    fn dense_copy(&self) -> MutexGuard<'_, Option<Dense>> {
        self.dense_copy.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn batch(&self) -> Option<Batch> {
        self.storage.as_ref().filter(|_| self.len > 0).map(|storage| storage.batch)
    }

    /// An empty cache takes its batch from `first`.
    fn expected(&self, first: &Tensor<4>) -> Result<Expected<'_>, Error> {
        let batch = match self.batch() {
            Some(batch) => batch,
            None => Batch {
                sequences: first.dims()[0],
                precision: self.layer.engine.precision(first.dtype())?,
            },
        };
        Ok(Expected { device: &self.device, shape: self.layer.settings.layout.shape(), batch })
    }

    /// Checks the call, and makes room for it.
    fn prepare_forward(
        &mut self,
        queries: &Tensor<4>,
        keys: &Tensor<4>,
        values: &Tensor<4>,
    ) -> Result<Attention, Error> {
        let expected = self.expected(keys)?;
        let (batch, tokens) = (expected.batch, expected.chunk(keys, values)?);
        let attention =
            self.attention(batch, self.len + tokens, expected.queries(queries, Some(tokens))?)?;
        self.make_room(batch, self.len + tokens)?;
        *self.awaits_queries.get_mut() = false;
        self.remember(attention.workload);
        Ok(attention)
    }

    fn prepare_attend(&self, queries: &Tensor<4>) -> Result<Attention, Error> {
        let batch = self.batch().ok_or(Error::Empty)?;
        let attention =
            self.attention(batch, self.len, self.expected(queries)?.queries(queries, None)?)?;
        self.keep_queries(queries)?;
        self.remember(attention.workload);
        Ok(attention)
    }

    fn attention(
        &self,
        batch: Batch,
        length: usize,
        queries: QueryShape,
    ) -> Result<Attention, Error> {
        // A captured plan has to serve until the end.
        let length = self.pin.as_ref().map_or(length, |pin| pin.max_tokens);
        let workload = self.layer.workload(batch, length, queries)?;
        Ok(self.layer.attention(workload, self.layer.engine.plan(workload, &[])?))
    }

    fn partial(&self, inputs: [Tensor<4>; 3], attention: Attention) -> Result<Partial, Error> {
        let (storage, context) = self.context()?;
        let [queries, keys, values] = inputs.map(Tensor::into_dispatch);
        let tensors = storage.tensors.run(|buffers| {
            let (buffers, output, sums) =
                Dispatch::kv_partial(buffers, queries, keys, values, context, attention);
            (buffers, [output, sums])
        });
        let [output, log_sum_exp] = tensors.map(Tensor::from_dispatch);
        Ok(Partial { output, log_sum_exp })
    }

    fn remember(&self, workload: Workload) {
        *self.last_attention.lock().unwrap_or_else(PoisonError::into_inner) = Some(workload);
    }

    fn context(&self) -> Result<(&Storage, Context), Error> {
        let storage = self.storage.as_ref().ok_or(Error::Empty)?;
        Ok((storage, self.layer.context(storage.table.clone(), None)))
    }

    fn filled_context(&self) -> Result<(&Storage, Context), Error> {
        if self.is_empty() { Err(Error::Empty) } else { self.context() }
    }
}

impl AsMut<[QuantizedKv]> for QuantizedKv {
    fn as_mut(&mut self) -> &mut [Self] {
        std::slice::from_mut(self)
    }
}

impl fmt::Debug for QuantizedKv {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QuantizedKv")
            .field("format", &format_args!("{}", self.format()))
            .field("dims", &self.dims())
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}
