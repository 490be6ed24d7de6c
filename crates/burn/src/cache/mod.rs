mod packed;
mod pin;
mod pre_dequant;
mod room;

pub(crate) use pin::Mark;

use crate::settings::Settings;
use crate::tensors::moved;
use crate::{Error, Memory, Mode, Partial, PlanReport, Routine};
use burn::tensor::{DType, Device, Int, Tensor};
use packed::Packed;
use pre_dequant::PreDequant;
use std::fmt;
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
    /// In pre-dequant mode it is on the host.
    packed: Packed,
    pre_dequant: Option<PreDequant>,
}

impl QuantizedKv {
    pub(crate) fn new(settings: Settings, device: &Device) -> Result<Self, Error> {
        // A device with autodiff on is left for the engine to refuse.
        let pre_dequant = (settings.mode == Mode::PreDequant && !device.is_autodiff())
            .then(|| PreDequant::new(device));
        let packed = Packed::new(
            &settings,
            &pre_dequant.as_ref().map_or(device.clone(), |_| Device::flex()),
        )?;
        Ok(Self { settings, packed, pre_dequant })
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
            None => self.packed.set_padding(padding),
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
            None => self.packed.forward([queries, keys, values]),
        }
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
            None => self.packed.forward_partial([queries, keys, values]),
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
            None => self.packed.append(None, keys, values),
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
            None => self.packed.attend(queries),
        }
    }

    /// [`attend`](Self::attend), as one part of a softmax whose other tokens are in other caches.
    ///
    /// # Errors
    /// The same, or if it has a sliding window: it cannot know how far after its own tokens the queries are.
    pub fn attend_partial(&self, queries: Tensor<4>) -> Result<Partial, Error> {
        match &self.pre_dequant {
            _ if self.settings.layout.sliding_window().is_some() => Err(Error::PartialWindow),
            Some(dense) => dense.attend(&self.packed, queries),
            None => self.packed.attend_partial(queries),
        }
    }

    /// The keys and the values as dense tensors, just as [`attend`](Self::attend) reads them. Under a
    /// sliding window, they are those in it. Any padding is zero.
    ///
    /// # Errors
    /// If the cache is empty, or a dense copy is too large for the device.
    pub fn dequantize(&self) -> Result<(Tensor<4>, Tensor<4>), Error> {
        let seen = self.settings.layout.first_seen(self.len())..self.len();
        let side = |side| moved(self.packed.decoded(side, seen.clone())?, self.device());
        Ok((side(Side::Keys)?, side(Side::Values)?))
    }

    /// Makes room for `tokens` per sequence in all, so that appends up to there allocate no cache
    /// memory. On an empty cache the next append does it, when the batch size is known.
    ///
    /// # Errors
    /// If that is more than the budget or the device allows.
    pub fn reserve(&mut self, tokens: usize) -> Result<(), Error> {
        self.packed.reserve(tokens)
    }

    /// Removes every token. The memory is reused if the next append has the same batch size and dtype.
    pub fn reset(&mut self) {
        self.packed.reset();
        self.pre_dequant.iter().for_each(PreDequant::clear);
    }

    /// A copy on `device`, with the same bytes. That can be the same device: the two then go on apart.
    ///
    /// # Errors
    /// If `device` cannot hold it, or its own has failed.
    pub fn to_device(&self, device: &Device) -> Result<Self, Error> {
        let mut copy = Self::new(self.settings.clone(), device)?;
        copy.packed.copy_from(&self.packed)?;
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
        let mut memory = self.packed.memory();
        memory.allocated_bytes += self.pre_dequant.as_ref().map_or(0, PreDequant::bytes);
        memory
    }

    /// Its format.
    pub fn format(&self) -> Format {
        self.settings.layout.format()
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        self.pre_dequant.as_ref().map_or(&self.packed.device, |dense| &dense.device)
    }

    /// The way that a step of one token reads it there.
    pub fn routine(&self) -> Routine {
        if self.pre_dequant.is_some() { Routine::PreDequant } else { self.packed.layer.routine() }
    }

    /// The plan of the latest `forward` or `attend`, and why it was chosen.
    pub fn last_plan(&self) -> Option<PlanReport> {
        let workload = self.packed.last_attention()?;
        match self.pre_dequant {
            Some(_) => Some(PlanReport::without_kernels(Routine::PreDequant)),
            None => PlanReport::of(&self.packed.layer.engine, workload),
        }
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
