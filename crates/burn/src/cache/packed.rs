//! A layer whose sequences each own their pages, and whose codes are read where they are.

use crate::engine::{self, check_memory, check_not_capturing};
use crate::inputs::{Batch, Expected, dtype_of};
use crate::layer::Layer;
use crate::ops::{Call, Counted, KvOps};
use crate::settings::{Budget, Settings};
use crate::tensors::{Guarded, Tensors, copied, output_for};
use crate::{Error, Memory, Partial};
use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Int, StreamId, Tensor};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use turboquant_core::{Masking, NO_LOGIT, Operation, PageTable, QueryShape, Side, Workload};
use turboquant_runtime::OwnPages;

pub(super) struct Storage {
    pub batch: Batch,
    pub pages: Arc<OwnPages>,
    pub tensors: Guarded,
}

/// While a graph holds the memory.
pub(super) struct Pin {
    pub max_tokens: usize,
    /// `reset` cannot fail, so it notes that it was refused.
    pub was_reset: bool,
}

pub(super) struct Packed {
    pub layer: Arc<Layer>,
    pub device: Device,
    pub budget: Option<Budget>,
    /// Tokens per sequence to have room for, once the batch is known.
    pub reserved: usize,
    /// With any padding. A GPU counts the same tokens; this copy spares reading them back.
    pub len: usize,
    /// Of each sequence, or none.
    pub padding: Vec<usize>,
    pub storage: Option<Storage>,
    pub pin: Option<Pin>,
    /// Whether the last token was appended with no queries, and none have attended since.
    awaits_queries: AtomicBool,
    last_attention: Mutex<Option<Workload>>,
}

impl Packed {
    pub fn new(settings: &Settings, device: &Device) -> Result<Self, Error> {
        let engine = engine::open(settings.layout, settings.profile.as_deref(), device)?;
        Ok(Self {
            layer: Layer::new(&settings.softmax, engine.into())?,
            device: device.clone(),
            budget: settings.budget,
            reserved: 0,
            len: 0,
            padding: Vec::new(),
            storage: None,
            pin: None,
            awaits_queries: AtomicBool::new(false),
            last_attention: Mutex::new(None),
        })
    }

    pub fn set_padding(&mut self, padding: &[usize]) -> Result<(), Error> {
        if self.len > 0 {
            return Err(Error::Padding {
                reason: "the cache already has tokens; set it first, or after `reset`",
            });
        }
        self.padding = padding.to_vec();
        Ok(())
    }

    pub fn forward(&mut self, inputs: [Tensor<4>; 3]) -> Result<Tensor<4>, Error> {
        let has_padding = self.has_padding_left();
        let call = self.begin_forward(&inputs)?;
        let output = output_for(&inputs[0], self.layer.layout(), has_padding);
        Ok(self.storage()?.tensors.attend(call, inputs, output))
    }

    pub fn forward_partial(&mut self, inputs: [Tensor<4>; 3]) -> Result<Partial, Error> {
        self.layer.engine.check_log_sum_exp()?;
        let call = self.begin_forward(&inputs)?;
        self.partial(call, inputs)
    }

    /// Any `queries` have been checked.
    pub fn append(
        &mut self,
        queries: Option<Tensor<4>>,
        keys: Tensor<4>,
        values: Tensor<4>,
    ) -> Result<(), Error> {
        let batch = self.check_chunk(&self.device, &keys, &values)?;
        let protects_keys = self.layer.layout().format().protects_keys();
        let call = self.begin(batch, Operation::Append, keys.dims()[2])?;
        *self.awaits_queries.get_mut() = protects_keys && queries.is_none();
        self.storage()?.tensors.append(call, queries.filter(|_| protects_keys), keys, values);
        Ok(())
    }

    pub fn attend(&self, queries: Tensor<4>) -> Result<Tensor<4>, Error> {
        let (call, output) =
            (self.begin_attend(&queries)?, output_for(&queries, self.layer.layout(), false));
        Ok(self.storage()?.tensors.attend(
            call,
            [queries.clone(), queries.clone(), queries],
            output,
        ))
    }

    pub fn attend_partial(&self, queries: Tensor<4>) -> Result<Partial, Error> {
        self.layer.engine.check_log_sum_exp()?;
        self.partial(self.begin_attend(&queries)?, [queries.clone(), queries.clone(), queries])
    }

    /// One side of some positions, which count any padding, as the last query reads them.
    pub fn decoded(&self, side: Side, positions: Range<usize>) -> Result<Tensor<4>, Error> {
        let (batch, storage) = (self.batch().ok_or(Error::Empty)?, self.storage()?);
        let sequences =
            self.lengths(batch).into_iter().zip(self.own_tokens(batch, positions.clone()));
        let step = self.layer.engine.plan(storage.pages.request(Operation::Append, sequences))?;
        storage.tensors.dequantize(
            Call { layer: self.layer.clone(), step },
            batch,
            side,
            positions.len(),
            self.len - positions.end,
        )
    }

    pub fn reset(&mut self) {
        if let Some(pin) = &mut self.pin {
            pin.was_reset = true;
            return;
        }
        (self.len, self.padding) = (0, Vec::new());
        self.set_device_lengths();
    }

    /// Makes an empty one a copy by way of the host, which shares nothing with `source` even on the same device.
    pub fn copy_from(&mut self, source: &Self) -> Result<(), Error> {
        (self.reserved, self.len, self.padding) =
            (source.reserved, source.len, source.padding.clone());
        self.awaits_queries = source.awaits_queries.load(Ordering::Relaxed).into();
        let Some(Storage { batch, pages, tensors }) =
            source.storage.as_ref().filter(|_| source.len > 0)
        else {
            return Ok(());
        };
        let (engine, count) = (&self.layer.engine, pages.table().pool_pages());
        engine::precision(engine, dtype_of(batch.precision))?;
        engine.check_cache(count, batch.sequences, batch.precision)?;
        check_memory(
            engine,
            &self.device,
            &Guarded::large_buffers(engine.layout(), *batch, count),
        )?;
        let tensors = tensors.read(|own| {
            let (pages, exact) = (
                copied(own.pages.clone(), &self.device)?,
                copied(own.exact.clone(), &self.device)?,
            );
            Ok::<_, Error>(Tensors { pages, exact, stream: StreamId::current() })
        })?;
        self.storage = Some(Storage {
            batch: *batch,
            pages: self.own_pages(*batch, pages.table().clone()),
            tensors: tensors.into(),
        });
        Ok(())
    }

    /// `len` as a GPU counts it, which a graph's replays follow.
    pub fn counted_len(&self) -> Option<Tensor<1, Int>> {
        let storage = self
            .storage
            .as_ref()
            .filter(|_| self.layer.routine().is_on_own_gpu() && !self.has_padding_left())?;
        let first = Tensor::<1, Int>::from_dispatch(
            storage.tensors.run(|buffers| Dispatch::kv_length(buffers, self.counted(storage), 0)),
        );
        Some(self.padding.first().into_iter().fold(first, |own, &padding| own + padding as u32))
    }

    pub fn memory(&self) -> Memory {
        let Some(Storage { batch, pages, .. }) = &self.storage else { return Memory::default() };
        let (layout, alone) = (self.layer.layout(), Batch { sequences: 1, ..*batch });
        let allocated = layout.sequence_bytes(pages.table().pages_per_sequence(), batch.precision);
        self.lengths(*batch)
            .into_iter()
            .map(|length| Memory::of(layout, alone, length, allocated))
            .sum()
    }

    pub fn last_attention(&self) -> Option<Workload> {
        *self.last_attention.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn batch(&self) -> Option<Batch> {
        self.storage.as_ref().filter(|_| self.len > 0).map(|storage| storage.batch)
    }

    /// Whether some sequence's next token is still padding.
    pub fn has_padding_left(&self) -> bool {
        self.padding.iter().any(|&padding| padding > self.len)
    }

    /// Each sequence's own tokens.
    pub fn lengths(&self, batch: Batch) -> Vec<usize> {
        self.own_tokens(batch, 0..self.len).map(|tokens| tokens.len()).collect()
    }

    pub fn own_pages(&self, batch: Batch, table: PageTable) -> Arc<OwnPages> {
        OwnPages::new(&self.layer.engine, table, batch.precision, &self.lengths(batch)).into()
    }

    /// In place, since a graph may hold them.
    pub fn set_device_lengths(&self) {
        if let Some(storage) = &self.storage {
            let (counted, lengths) = (self.counted(storage), self.lengths(storage.batch));
            storage
                .tensors
                .run(|buffers| (Dispatch::kv_set_lengths(buffers, counted, lengths), ()));
        }
    }

    /// Whether tensors on `device` can be appended. An empty cache takes its batch from them.
    pub fn check_chunk(
        &self,
        device: &Device,
        keys: &Tensor<4>,
        values: &Tensor<4>,
    ) -> Result<Batch, Error> {
        if self.pin.is_none() {
            check_not_capturing(device)?;
        }
        let batch = match self.batch() {
            Some(batch) => batch,
            None => Batch {
                sequences: keys.dims()[0],
                precision: engine::precision(&self.layer.engine, keys.dtype())?,
            },
        };
        Expected { device, shape: self.layer.layout().shape(), batch }.chunk(
            keys,
            values,
            keys.dims()[2],
        )?;
        if ![0, batch.sequences].contains(&self.padding.len()) {
            return Err(Error::Padding {
                reason: "expected the padding of each sequence of the keys",
            });
        }
        Ok(batch)
    }

    /// The same for the queries of so many `new_tokens`, or else for ones that see every token.
    pub fn check_queries(
        &self,
        device: &Device,
        batch: Batch,
        queries: &Tensor<4>,
        new_tokens: Option<usize>,
    ) -> Result<QueryShape, Error> {
        let tokens = new_tokens.unwrap_or(queries.dims()[2]);
        let group = Expected { device, shape: self.layer.layout().shape(), batch }
            .queries(queries, tokens)?;
        self.layer.check_heads(queries.dims())?;
        Ok(QueryShape {
            group,
            tokens,
            masking: new_tokens.map_or(Masking::Full, |_| Masking::Causal),
        })
    }

    /// Notes the size of an attention call over the tokens that there now are.
    pub fn remember(&self, batch: Batch, queries: QueryShape) {
        // A captured plan has to serve until the end.
        let length = self.pin.as_ref().map_or(self.len, |pin| pin.max_tokens);
        let context = length - self.layer.layout().first_seen(queries.visible(0, length));
        let workload =
            Workload { sequences: batch.sequences, context, queries, precision: batch.precision };
        *self.last_attention.lock().unwrap_or_else(PoisonError::into_inner) = Some(workload);
    }

    /// Checks and plans. The first queries after an `append` count as its last token's, which makes the two a `forward`.
    pub fn begin_attend(&self, queries: &Tensor<4>) -> Result<Call, Error> {
        let (batch, storage) = (self.batch().ok_or(Error::Empty)?, self.storage()?);
        let shape = self.check_queries(&self.device, batch, queries, None)?;
        let operation = Operation::Attend { group: shape.group, masking: shape.masking };
        let call = self.call(operation, std::iter::repeat(0..shape.tokens), self.len)?;
        if self.awaits_queries.swap(false, Ordering::Relaxed) {
            let queries = queries.clone().into_dispatch();
            storage
                .tensors
                .run(|buffers| (Dispatch::kv_keep_queries(buffers, queries, call.clone()), ()));
        }
        self.remember(batch, shape);
        Ok(call)
    }

    fn begin_forward(&mut self, [queries, keys, values]: &[Tensor<4>; 3]) -> Result<Call, Error> {
        let batch = self.check_chunk(&self.device, keys, values)?;
        let shape = self.check_queries(&self.device, batch, queries, Some(keys.dims()[2]))?;
        let call = self.begin(batch, Operation::Forward { group: shape.group }, shape.tokens)?;
        *self.awaits_queries.get_mut() = false;
        self.remember(batch, shape);
        Ok(call)
    }

    /// Makes room for so many `tokens`, plans their step, and counts them.
    fn begin(&mut self, batch: Batch, operation: Operation, tokens: usize) -> Result<Call, Error> {
        let end = self.len + tokens;
        self.make_room(batch, end)?;
        let call = self.call(operation, self.own_tokens(batch, self.len..end), end)?;
        self.len = end;
        Ok(call)
    }

    /// A step after which there are `end` tokens.
    fn call(
        &self,
        operation: Operation,
        tokens: impl Iterator<Item = Range<usize>>,
        end: usize,
    ) -> Result<Call, Error> {
        let Storage { batch, pages, .. } = self.storage()?;
        let request = pages.request(operation, self.lengths(*batch).into_iter().zip(tokens));
        let horizon = self.pin.as_ref().map(|pin| pin.max_tokens.saturating_sub(end));
        Ok(Call {
            layer: self.layer.clone(),
            step: pages.plan(&self.layer.engine, request, horizon)?,
        })
    }

    fn partial(&self, call: Call, inputs: [Tensor<4>; 3]) -> Result<Partial, Error> {
        let [sequences, heads, tokens, _] = inputs[0].dims();
        let sums =
            Tensor::full([sequences, heads, tokens, 1], NO_LOGIT, (&self.device, DType::F32));
        let output = output_for(&inputs[0], self.layer.layout(), !self.padding.is_empty());
        let [output, log_sum_exp] = self.storage()?.tensors.partial(call, inputs, [output, sums]);
        Ok(Partial { output, log_sum_exp })
    }

    /// Which of some `positions` are each sequence's own, from the first of them.
    fn own_tokens(
        &self,
        batch: Batch,
        positions: Range<usize>,
    ) -> impl Iterator<Item = Range<usize>> {
        let padding =
            (0..batch.sequences).map(|sequence| self.padding.get(sequence).copied().unwrap_or(0));
        padding.map(move |padding| {
            padding.clamp(positions.start, positions.end) - positions.start..positions.len()
        })
    }

    fn counted(&self, storage: &Storage) -> Counted {
        Counted { layer: self.layer.clone(), pages: storage.pages.clone() }
    }

    fn storage(&self) -> Result<&Storage, Error> {
        self.storage.as_ref().ok_or(Error::Empty)
    }
}
