mod packed;
mod pin;
mod pre_dequant;
mod room;

pub(crate) use pin::Mark;

use crate::settings::{Budget, Settings};
use crate::tensors::moved;
use crate::tiers::joined;
use crate::{Error, Memory, Mode, Partial, PlanReport, Routine};
use burn::tensor::{DType, Device, Int, Tensor};
use packed::{Packed, Planned, Spans};
use pre_dequant::PreDequant;
use std::fmt;
use std::ops::Range;
use turboquant_core::{Format, Side};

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
    settings: Settings,
    /// In pre-dequant mode it is on the host. With ageing it is the recent tier.
    packed: Packed,
    old: Option<Packed>,
    pre_dequant: Option<PreDequant>,
}

impl QuantizedKv {
    pub(crate) fn new(settings: Settings, device: &Device) -> Result<Self, Error> {
        if settings.source.is_some() {
            return Err(Error::Shared {
                reason: "outside a pool, call `attend_causal` on the other layer's cache",
            });
        } else if settings.old.is_some() && matches!(settings.budget, Some(Budget::Bytes(_))) {
            return Err(Error::Conflict {
                what: "`with_max_bytes`",
                with: "an ageing format; use `with_max_tokens`",
            });
        }
        // A device with autodiff on is left for the engine to refuse.
        let pre_dequant = (settings.mode == Mode::PreDequant && !device.is_autodiff())
            .then(|| PreDequant::new(device));
        let packed = Packed::new(
            &settings,
            &pre_dequant.as_ref().map_or(device.clone(), |_| Device::flex()),
        )?;
        let old = settings.tiers().get(1).map(|old| Packed::new(old, device)).transpose()?;
        old.iter().try_for_each(|old| old.layer.engine.check_log_sum_exp())?;
        Ok(Self { settings, packed, old, pre_dequant })
    }

    /// Makes the batch left-padded: the first `padding[i]` tokens that sequence `i` is given are not its own. They
    /// are never read, and their outputs are zero. [`len`](Self::len) counts them, and [`reset`](Self::reset) ends this.
    ///
    /// # Errors
    /// If the cache has tokens, or is in pre-dequant mode.
    pub fn set_left_padding(&mut self, padding: &[usize]) -> Result<(), Error> {
        match self.pre_dequant {
            Some(_) => {
                Err(Error::Padding { reason: "pre-dequant mode has one length for all sequences" })
            }
            None => self.tiers_mut().try_for_each(|tier| tier.set_padding(padding)),
        }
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
        match &self.pre_dequant {
            Some(dense) => Ok(dense.forward(&mut self.packed, [queries, keys, values])?.output),
            None => {
                let inputs = [queries, keys, values];
                let plans = self.begin_forward(&inputs, None)?;
                self.output(plans, inputs)
            }
        }
    }

    /// [`forward`](Self::forward), where some of the new tokens attend both ways, as those of an image do. Each sequence has a
    /// list of `spans`, in order, that count from the first of these tokens. A token in a span sees the rest of it too.
    ///
    /// # Errors
    /// The same, or if spans overlap or pass the tokens, or in pre-dequant mode.
    pub fn forward_with_spans(
        &mut self,
        queries: Tensor<4>,
        keys: Tensor<4>,
        values: Tensor<4>,
        spans: &[Vec<Range<usize>>],
    ) -> Result<Tensor<4>, Error> {
        if self.pre_dequant.is_some() {
            return Err(Error::Conflict { what: "pre-dequant mode", with: "spans" });
        }
        let inputs = [queries, keys, values];
        let plans = self.begin_forward(&inputs, Some(spans))?;
        self.output(plans, inputs)
    }

    /// For a layer that shares this cache: the causal attention of other `queries` for the tokens that were last appended. It
    /// takes their `keys` and `values` again, and stores nothing.
    ///
    /// # Errors
    /// If they are not as many tokens, or a tensor has the wrong shape, dtype or device, or in pre-dequant mode.
    pub fn attend_causal(
        &self,
        queries: Tensor<4>,
        keys: Tensor<4>,
        values: Tensor<4>,
    ) -> Result<Tensor<4>, Error> {
        if self.pre_dequant.is_some() {
            return Err(Error::Conflict { what: "pre-dequant mode", with: "a shared cache" });
        }
        let inputs = [queries, keys, values];
        let plans = self.tiers().map(|tier| tier.plan_reread(&inputs)).collect::<Result<_, _>>()?;
        self.output(plans, inputs)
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
        match &self.pre_dequant {
            Some(dense) => dense.forward(&mut self.packed, [queries, keys, values]),
            None => {
                self.packed.layer.engine.check_log_sum_exp()?;
                let inputs = [queries, keys, values];
                let plans = self.begin_forward(&inputs, None)?;
                self.partial(plans, inputs)
            }
        }
    }

    /// Appends `keys` and `values`. Queries tell a format which errors matter, so a model should give its
    /// prompt to [`forward`](Self::forward).
    ///
    /// # Errors
    /// If a tensor has the wrong shape, dtype or device, or the tokens do not fit.
    pub fn append(&mut self, keys: Tensor<4>, values: Tensor<4>) -> Result<(), Error> {
        match &self.pre_dequant {
            Some(dense) => dense.append(&mut self.packed, keys, values),
            None => {
                let plans =
                    self.tiers_mut().map(|tier| tier.plan_chunk(None, [&keys, &values], None));
                let plans = plans.collect::<Result<Vec<_>, _>>()?;
                let mut tiers = self.tiers_mut().zip(plans);
                tiers.try_for_each(|(tier, plan)| {
                    tier.append(plan, None, keys.clone(), values.clone())
                })
            }
        }
    }

    /// Attention with `queries` that stand after the last token, and so each see all of them. For
    /// one token, `append` and then `attend` is `forward`.
    ///
    /// # Errors
    /// If the cache is empty, or the queries have the wrong shape, dtype or device.
    pub fn attend(&self, queries: Tensor<4>) -> Result<Tensor<4>, Error> {
        match &self.pre_dequant {
            Some(dense) => Ok(dense.attend(&self.packed, queries)?.output),
            None => self.output(self.begin_attend(&queries)?, [(); 3].map(|()| queries.clone())),
        }
    }

    /// [`attend`](Self::attend), as one part of a softmax whose other tokens are in other caches.
    ///
    /// # Errors
    /// The same, or if it has a sliding window or chunks: it cannot know how far after its own tokens the queries are.
    pub fn attend_partial(&self, queries: Tensor<4>) -> Result<Partial, Error> {
        let layout = self.settings.layout;
        match &self.pre_dequant {
            _ if layout.sliding_window().or(layout.variant().chunk).is_some() => {
                Err(Error::PartialWindow)
            }
            Some(dense) => dense.attend(&self.packed, queries),
            None => {
                self.packed.layer.engine.check_log_sum_exp()?;
                self.partial(self.begin_attend(&queries)?, [(); 3].map(|()| queries.clone()))
            }
        }
    }

    /// The keys and the values as dense tensors, just as [`attend`](Self::attend) reads them. Under a
    /// sliding window, they are those in it. Any padding is zero.
    ///
    /// # Errors
    /// If the cache is empty, or a dense copy is too large for the device.
    pub fn dequantize(&self) -> Result<(Tensor<4>, Tensor<4>), Error> {
        let (layout, batch) = (self.settings.layout, self.packed.batch().ok_or(Error::Empty)?);
        let (len, lengths) = (self.len(), self.packed.lengths(batch));
        // Chunks start at each sequence's own positions, so a padded batch has as many as any sees.
        let unmasked = |&length: &usize| length - layout.first_unmasked(length);
        let tokens = match layout.variant().chunk {
            Some(_) => lengths.iter().map(unmasked).fold(1, usize::max),
            None => unmasked(&len),
        };
        let old_tokens =
            |&length: &usize| (tokens + layout.first_recent(length)) as i32 - length as i32;
        let old_tokens: Vec<i32> = lengths.iter().map(old_tokens).collect();
        let side = |side| {
            let decoded = |tier: &Packed| tier.decoded(side, len - tokens..len);
            match &self.old {
                Some(old) => Ok(joined(decoded(&self.packed)?, decoded(old)?, &old_tokens)),
                None => moved(decoded(&self.packed)?, self.device()),
            }
        };
        Ok((side(Side::Keys)?, side(Side::Values)?))
    }

    /// Makes room for `tokens` per sequence in all, so that appends up to there allocate no cache
    /// memory. On an empty cache the next append does it, when the batch size is known.
    ///
    /// # Errors
    /// If that is more than the budget or the device allows.
    pub fn reserve(&mut self, tokens: usize) -> Result<(), Error> {
        self.tiers_mut().try_for_each(|tier| tier.reserve(tokens))
    }

    /// Removes every token. The memory is reused if the next append has the same batch size and dtype.
    pub fn reset(&mut self) {
        self.tiers_mut().for_each(Packed::reset);
        self.pre_dequant.iter().for_each(PreDequant::clear);
    }

    /// A copy on `device`, with the same bytes. That can be the same device: the two then go on apart.
    ///
    /// # Errors
    /// If `device` cannot hold it, or its own has failed.
    pub fn to_device(&self, device: &Device) -> Result<Self, Error> {
        let mut copy = Self::new(self.settings.clone(), device)?;
        copy.tiers_mut().zip(self.tiers()).try_for_each(|(own, source)| own.copy_from(source))?;
        Ok(copy)
    }

    /// Tokens in each sequence.
    pub fn len(&self) -> usize {
        self.packed.len
    }

    /// The same as a `u32` tensor of one element, which follows the replays of a
    /// [`CapturedStep`](crate::CapturedStep). It is the next token's position.
    pub fn len_on_device(&self) -> Tensor<1, Int> {
        self.packed
            .counted_len()
            .unwrap_or_else(|| Tensor::full([1], self.len() as u32, (self.device(), DType::U32)))
    }

    /// Whether it has no tokens.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The shape of its keys, `[batch, kv_heads, len, head_dim]`. The batch is 0 while it is empty.
    pub fn dims(&self) -> [usize; 4] {
        let (sequences, layout) =
            (self.packed.batch().map_or(0, |batch| batch.sequences), self.settings.layout);
        [sequences, layout.kv_heads(), self.len(), layout.keys().dim]
    }

    /// Its size, and that of a dense cache of the same tokens.
    pub fn memory(&self) -> Memory {
        let mut memory: Memory = self.tiers().map(Packed::memory).sum();
        memory.allocated_bytes += self.pre_dequant.as_ref().map_or(0, PreDequant::bytes);
        memory
    }

    /// Its format.
    pub fn format(&self) -> Format {
        self.settings.format
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        self.pre_dequant.as_ref().map_or(&self.packed.device, |dense| &dense.device)
    }

    /// The way that a step of one token reads it there.
    pub fn routine(&self) -> Routine {
        if self.pre_dequant.is_some() { Routine::PreDequant } else { self.packed.layer.routine() }
    }

    /// The plan of the latest `forward` or `attend`, and why it was chosen. With ageing it is that of the old pages.
    pub fn last_plan(&self) -> Option<PlanReport> {
        let packed = self.old.as_ref().unwrap_or(&self.packed);
        let workload = packed.last_attention()?;
        match self.pre_dequant {
            Some(_) => Some(PlanReport::without_kernels(Routine::PreDequant)),
            None => PlanReport::of(&packed.layer.engine, workload),
        }
    }
}

/// The calls on one tier, or on both.
impl QuantizedKv {
    fn tiers(&self) -> impl Iterator<Item = &Packed> {
        [&self.packed].into_iter().chain(&self.old)
    }

    fn tiers_mut(&mut self) -> impl Iterator<Item = &mut Packed> {
        [&mut self.packed].into_iter().chain(&mut self.old)
    }

    fn begin_forward(
        &mut self,
        [queries, keys, values]: &[Tensor<4>; 3],
        spans: Option<&Spans>,
    ) -> Result<Vec<Planned>, Error> {
        let plans =
            self.tiers_mut().map(|tier| tier.plan_chunk(Some(queries), [keys, values], spans));
        let plans = plans.collect::<Result<Vec<_>, _>>()?;
        self.tiers_mut().zip(&plans).for_each(|(tier, plan)| tier.count(plan, true));
        Ok(plans)
    }

    fn begin_attend(&self, queries: &Tensor<4>) -> Result<Vec<Planned>, Error> {
        self.tiers().map(|tier| tier.plan_attend(queries)).collect()
    }

    fn output(&self, mut plans: Vec<Planned>, inputs: [Tensor<4>; 3]) -> Result<Tensor<4>, Error> {
        match self.old {
            Some(_) => Ok(self.partial(plans, inputs)?.output),
            None => self.packed.attend(plans.remove(0), inputs),
        }
    }

    fn partial(&self, mut plans: Vec<Planned>, inputs: [Tensor<4>; 3]) -> Result<Partial, Error> {
        let [output, log_sum_exp] =
            self.packed.partial(plans.remove(0), self.old.as_ref().zip(plans.pop()), inputs)?;
        Ok(Partial { output, log_sum_exp })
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
            .field("device", self.device())
            .finish_non_exhaustive()
    }
}
