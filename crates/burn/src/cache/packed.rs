//! A layer whose sequences each own their pages, and whose codes are read where they are.

use crate::engine::{self, check_memory, check_not_capturing};
use crate::inputs::{Batch, Expected, dtype_of};
use crate::layer::Layer;
use crate::ops::{Call, Counted, KvOps};
use crate::settings::{Budget, Settings};
use crate::tensors::{Guarded, Tensors, copied, output_for, sums_for};
use crate::{Error, Memory};
use burn::backend::Dispatch;
use burn::tensor::{Device, Int, StreamId, Tensor};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use turboquant_core::{Mask, Masking, Operation, PageTable, QueryShape, Side, Workload};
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

/// For each sequence, the spans of a chunk that attend both ways.
pub(super) type Spans = [Vec<Range<usize>>];

/// A call that has passed its checks. Both tiers of a layer get this far before either runs.
pub(super) struct Planned {
    call: Call,
    batch: Batch,
    shape: Option<QueryShape>,
    has_padding: bool,
    tokens: usize,
    /// Of each sequence, or none.
    masks: Vec<Mask>,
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
    /// The tokens of the latest append and their masks, while its pages are all there.
    pub last_chunk: Option<(usize, Vec<Mask>)>,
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
            last_chunk: None,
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

    /// Checks a chunk, and makes room for it.
    pub fn plan_chunk(
        &mut self,
        queries: Option<&Tensor<4>>,
        [keys, values]: [&Tensor<4>; 2],
        spans: Option<&Spans>,
    ) -> Result<Planned, Error> {
        let (batch, tokens) = (self.check_chunk(&self.device, keys, values)?, keys.dims()[2]);
        let shape = queries
            .map(|own| self.check_queries(&self.device, batch, own, Some(tokens)))
            .transpose()?;
        let (new, masks) = (self.len..self.len + tokens, self.masks(batch, tokens, spans)?);
        self.make_room(batch, new.end)?;
        let operation =
            shape.map_or(Operation::Append, |shape| Operation::Forward { group: shape.group });
        let call = self.call(operation, self.own_tokens(batch, new.clone()), &masks, new.end)?;
        Ok(Planned { call, batch, shape, has_padding: self.has_padding_left(), tokens, masks })
    }

    /// Of queries for the tokens of the latest append.
    pub fn plan_reread(&self, [queries, keys, values]: &[Tensor<4>; 3]) -> Result<Planned, Error> {
        let (batch, tokens) = (self.batch().ok_or(Error::Empty)?, keys.dims()[2]);
        self.check_chunk(&self.device, keys, values)?;
        let shape = self.check_queries(&self.device, batch, queries, Some(tokens))?;
        let Some((_, masks)) = self.last_chunk.clone().filter(|(last, _)| *last == tokens) else {
            return Err(Error::Shared { reason: "expected the tokens of its latest append" });
        };
        let (operation, own) =
            (Operation::Reread { group: shape.group }, self.len - tokens..self.len);
        let has_padding = self.padding.iter().any(|&padding| padding > own.start);
        let call = self.call(operation, self.own_tokens(batch, own), &masks, self.len)?;
        Ok(Planned { call, batch, shape: Some(shape), has_padding, tokens, masks })
    }

    /// Of queries that see every token. The first after an `append` count as its last token's, which makes the two a `forward`.
    pub fn plan_attend(&self, queries: &Tensor<4>) -> Result<Planned, Error> {
        let (batch, storage) = (self.batch().ok_or(Error::Empty)?, self.storage()?);
        let shape @ QueryShape { group, tokens, masking } =
            self.check_queries(&self.device, batch, queries, None)?;
        let operation = Operation::Attend { group, masking };
        let call = self.call(operation, std::iter::repeat(0..tokens), &[], self.len)?;
        if self.awaits_queries.swap(false, Ordering::Relaxed) {
            let queries = queries.clone().into_dispatch();
            storage
                .tensors
                .run(|buffers| (Dispatch::kv_keep_queries(buffers, queries, call.clone()), ()));
        }
        Ok(Planned {
            call,
            batch,
            shape: Some(shape),
            has_padding: false,
            tokens,
            masks: Vec::new(),
        })
    }

    /// Counts a chunk that is about to be stored.
    pub fn count(&mut self, planned: &Planned, has_queries: bool) {
        self.len += planned.tokens;
        self.last_chunk = Some((planned.tokens, planned.masks.clone()));
        *self.awaits_queries.get_mut() =
            self.layer.layout().format().protects_keys() && !has_queries;
    }

    /// Any `queries` have been checked.
    pub fn append(
        &mut self,
        planned: Planned,
        queries: Option<Tensor<4>>,
        keys: Tensor<4>,
        values: Tensor<4>,
    ) -> Result<(), Error> {
        self.count(&planned, queries.is_some());
        let queries = queries.filter(|_| self.layer.layout().format().protects_keys());
        self.storage()?.tensors.append(planned.call, queries, keys, values);
        Ok(())
    }

    pub fn attend(&self, planned: Planned, inputs: [Tensor<4>; 3]) -> Result<Tensor<4>, Error> {
        planned.shape.into_iter().for_each(|shape| self.remember(planned.batch, shape));
        let output = output_for(&inputs[0], self.layer.layout(), planned.has_padding);
        Ok(self.storage()?.tensors.attend(planned.call, inputs, output))
    }

    /// The same with the log-sum-exp, over any `old` tier too.
    pub fn partial(
        &self,
        planned: Planned,
        old: Option<(&Self, Planned)>,
        inputs: [Tensor<4>; 3],
    ) -> Result<[Tensor<4>; 2], Error> {
        planned.shape.into_iter().for_each(|shape| self.remember(planned.batch, shape));
        let (tensors, queries) = (&self.storage()?.tensors, &inputs[0]);
        let outputs = [
            output_for(queries, self.layer.layout(), planned.has_padding),
            sums_for(queries, planned.has_padding),
        ];
        Ok(match old {
            Some((old, of_old)) => tensors.with_old(
                &old.storage()?.tensors,
                [planned.call, of_old.call],
                inputs,
                outputs,
            ),
            None => tensors.partial(planned.call, inputs, outputs),
        })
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
        (self.len, self.padding, self.last_chunk) = (0, Vec::new(), None);
        self.set_device_lengths();
    }

    /// Makes an empty one a copy by way of the host, which shares nothing with `source` even on the same device.
    pub fn copy_from(&mut self, source: &Self) -> Result<(), Error> {
        (self.reserved, self.len, self.padding) =
            (source.reserved, source.len, source.padding.clone());
        self.last_chunk = source.last_chunk.clone();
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
        Expected { device, layout: self.layer.layout(), batch }.chunk(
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
        let group =
            Expected { device, layout: self.layer.layout(), batch }.queries(queries, tokens)?;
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

    /// Those of a chunk of so many `tokens`, whose spans count any padding.
    fn masks(
        &self,
        batch: Batch,
        tokens: usize,
        spans: Option<&Spans>,
    ) -> Result<Vec<Mask>, Error> {
        let Some(spans) = spans else { return Ok(Vec::new()) };
        if spans.len() != batch.sequences {
            return Err(Error::Spans { expected: batch.sequences, given: spans.len() });
        }
        let mask = |(own, spans): (Range<usize>, &Vec<Range<usize>>)| {
            Mask::spans(spans, tokens)?;
            Ok(Mask::spans_among(spans.iter().cloned(), &own)?)
        };
        self.own_tokens(batch, self.len..self.len + tokens).zip(spans).map(mask).collect()
    }

    /// A step after which there are `end` tokens.
    fn call(
        &self,
        operation: Operation,
        tokens: impl Iterator<Item = Range<usize>>,
        masks: &[Mask],
        end: usize,
    ) -> Result<Call, Error> {
        let Storage { batch, pages, .. } = self.storage()?;
        let mut request = pages.request(operation, self.lengths(*batch).into_iter().zip(tokens));
        request.sequences.iter_mut().zip(masks).for_each(|(own, mask)| own.mask = mask.clone());
        let horizon = self.pin.as_ref().map(|pin| pin.max_tokens.saturating_sub(end));
        Ok(Call {
            layer: self.layer.clone(),
            step: pages.plan(&self.layer.engine, request, horizon)?,
        })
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
