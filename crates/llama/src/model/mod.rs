//! The transformer.

mod block;
mod finish;
#[cfg(feature = "cuda")]
mod fused;
mod loader;
mod norm;
mod pooled;
mod projection;
mod rotary;
mod seeded;

use crate::checkpoint::weights::{SafetensorsFiles, Weights};
use crate::{AttentionInputs, Checkpoint, Error, LlamaConfig, ModelCache};
pub use pooled::Stepper;

use block::Block;
use burn::nn::Embedding;
use burn::tensor::kind::Basic;
use burn::tensor::{DType, Device, FloatDType, Int, Tensor, TensorData};
use burn_turboquant::{Format, Mode, ModelFormat, QuantizedKvConfig};
use loader::Loader;
use norm::Norm;
use projection::Projection;
use rotary::{Angles, Rotary};
use seeded::Seeded;

/// Prompt tokens run at a time. It bounds the memory of the activations.
pub(crate) const PROMPT_CHUNK: usize = 512;

/// A Llama-family or GPT-NeoX model on one device.
pub struct Llama {
    config: LlamaConfig,
    device: Device,
    embedding: Embedding,
    rotary: Rotary,
    pub(crate) blocks: Vec<Block>,
    pub(crate) norm: Norm,
    head: Projection,
}

impl Llama {
    /// Loads a checkpoint's weights as `dtype`.
    ///
    /// # Errors
    /// If a file or tensor is missing or malformed, the device lacks `dtype`, or the CPU the memory.
    pub fn load(
        checkpoint: &Checkpoint,
        dtype: FloatDType,
        device: &Device,
    ) -> Result<Self, Error> {
        Self::new(
            checkpoint.config(),
            &mut SafetensorsFiles::open(checkpoint.folder())?,
            dtype,
            device,
        )
    }

    /// A model of this shape with random weights, for tests and benchmarks.
    ///
    /// # Errors
    /// If the device lacks `dtype`, or the CPU the memory.
    pub fn seeded(
        config: &LlamaConfig,
        seed: u64,
        dtype: FloatDType,
        device: &Device,
    ) -> Result<Self, Error> {
        Self::new(config, &mut Seeded::new(seed, device), dtype, device)
    }

    fn new(
        config: &LlamaConfig,
        weights: &mut dyn Weights,
        dtype: FloatDType,
        device: &Device,
    ) -> Result<Self, Error> {
        let dtype = DType::from(dtype);
        if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16) || !device.supports_dtype(dtype)
        {
            return Err(Error::Unsupported { what: format!("{} on this device", dtype.name()) });
        }
        let needed = config.weights().saturating_mul(dtype.size());
        if *device == Device::flex() && !turboquant_core::can_allocate(needed) {
            return Err(Error::OutOfMemory { needed });
        }
        let mut loader = Loader { weights, config, dtype, device };
        let (table, head) = loader.ends()?;
        Ok(Self {
            config: config.clone(),
            device: device.clone(),
            embedding: Embedding { weight: burn::module::Param::from_tensor(table) },
            rotary: Rotary::new(&config.rope, device),
            blocks: (0..config.layers)
                .map(|layer| loader.block(layer))
                .collect::<Result<_, _>>()?,
            norm: loader.final_norm()?,
            head,
        })
    }

    /// Its shape.
    pub fn config(&self) -> &LlamaConfig {
        &self.config
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// An empty cache with `format` in every layer.
    ///
    /// # Errors
    /// If the device cannot keep one.
    pub fn new_cache(&self, format: Format) -> Result<ModelCache, Error> {
        self.new_cache_with(&format.into(), Mode::Packed)
    }

    /// An empty cache with a format for each layer.
    ///
    /// # Errors
    /// If `format` is for another number of layers, or the device cannot keep it in that mode.
    pub fn new_cache_with(&self, format: &ModelFormat, mode: Mode) -> Result<ModelCache, Error> {
        let init = |config: QuantizedKvConfig| config.with_mode(mode).init(&self.device);
        Ok(ModelCache::new(
            self.cache_configs(format)?.into_iter().map(init).collect::<Result<_, _>>()?,
        ))
    }

    /// The settings of each layer's cache, from which a `KvPoolConfig` can be made.
    ///
    /// # Errors
    /// If `format` is for another number of layers.
    pub fn cache_configs(&self, format: &ModelFormat) -> Result<Vec<QuantizedKvConfig>, Error> {
        let of_layer = |(format, window): (Format, &Option<usize>)| {
            let config = QuantizedKvConfig::new(self.config.kv_heads, self.config.head_dim)
                .with_format(format);
            window.iter().fold(config, |config, &tokens| config.with_sliding_window(tokens))
        };
        Ok(format
            .layers(self.blocks.len())?
            .into_iter()
            .zip(&self.config.windows)
            .map(of_layer)
            .collect())
    }

    /// The dtype of its weights and activations.
    pub fn dtype(&self) -> DType {
        self.embedding.weight.val().dtype()
    }

    /// Token ids as a `[batch, tokens]` tensor.
    ///
    /// # Errors
    /// If there are none, if the rows differ in length, or if one is outside the vocabulary.
    pub fn tokens(&self, rows: &[impl AsRef<[u32]>]) -> Result<Tensor<2, Int>, Error> {
        let mut lengths = rows.iter().map(|row| row.as_ref().len());
        let first = lengths.next().filter(|&length| length > 0).ok_or(Error::NoTokens)?;
        if let Some(other) = lengths.find(|&length| length != first) {
            return Err(Error::RaggedBatch { first, other });
        }
        let size = self.config.vocab_size;
        let check = |&token: &u32| {
            if (token as usize) < size {
                Ok(token as i32)
            } else {
                Err(Error::Token { token, size })
            }
        };
        let ids = rows.iter().flat_map(AsRef::as_ref).map(check).collect::<Result<Vec<_>, _>>()?;
        Ok(Tensor::from_data(TensorData::new(ids, [rows.len(), first]), &self.device))
    }

    /// Runs the tokens that follow those in `cache`, and returns their final hidden states,
    /// `[batch, tokens, hidden_size]`.
    ///
    /// # Errors
    /// If they do not fit in the model's context or in the cache, or are not of the cache's batch.
    pub fn forward(
        &self,
        tokens: Tensor<2, Int>,
        cache: &mut ModelCache,
    ) -> Result<Tensor<3>, Error> {
        let [batch, count] = tokens.dims();
        self.config.check_context(cache.len() + count)?;
        if batch * count == 0 {
            return Err(Error::NoTokens);
        } else if cache.layers().len() != self.blocks.len() {
            return Err(Error::ForeignCache {
                expected: self.blocks.len(),
                given: cache.layers().len(),
            });
        }
        let position = cache.positions();
        self.forward_with(tokens, position, |layer, inputs| cache.attend(layer, inputs))
    }

    /// The same with any cache: `attend` is given each layer's number and inputs, and returns its
    /// attention output. `position` is that of the first token: of each row, or one for all.
    ///
    /// # Errors
    /// Those of `attend`, or if a tensor is empty, or of the wrong shape, dtype or device.
    pub fn forward_with(
        &self,
        tokens: Tensor<2, Int>,
        position: Tensor<1, Int>,
        mut attend: impl FnMut(usize, AttentionInputs) -> Result<Tensor<4>, Error>,
    ) -> Result<Tensor<3>, Error> {
        let [batch, count] = tokens.dims();
        if batch * count == 0 {
            return Err(Error::NoTokens);
        }
        let rows = if position.dims() == [1] { 1 } else { batch };
        self.check_tensor("the tokens", &tokens, [batch, count], None)?;
        self.check_tensor("the positions", &position, [rows], None)?;
        let mut hidden = self.embed(tokens);
        let angles = self.angles(position, [batch, count]);
        for (layer, block) in self.blocks.iter().enumerate() {
            hidden =
                self.run_block(block, hidden, &angles, batch, |inputs| attend(layer, inputs))?;
        }
        Ok(self.norm.forward(hidden).reshape([batch, count, self.config.hidden_size]))
    }

    /// Runs a prompt of any length, and returns the hidden states of its `last` tokens. All of it is
    /// checked before any of it enters the cache.
    pub(crate) fn read(
        &self,
        tokens: &[u32],
        last: usize,
        cache: &mut ModelCache,
    ) -> Result<Tensor<3>, Error> {
        self.read_rows(&[tokens], last, cache)
    }

    /// The same for a batch of prompts of one length.
    pub(crate) fn read_rows(
        &self,
        rows: &[impl AsRef<[u32]>],
        last: usize,
        cache: &mut ModelCache,
    ) -> Result<Tensor<3>, Error> {
        let length = rows.first().map_or(0, |row| row.as_ref().len());
        self.config.check_context(cache.len() + length)?;
        let chunks = (0..length).step_by(PROMPT_CHUNK).map(|start| {
            let chunk = start..length.min(start + PROMPT_CHUNK);
            self.tokens(&rows.iter().map(|row| &row.as_ref()[chunk.clone()]).collect::<Vec<_>>())
        });
        let (mut kept, mut left) = (Vec::new(), length);
        for chunk in chunks.collect::<Result<Vec<_>, _>>()? {
            let (count, hidden) = (chunk.dims()[1], self.forward(chunk, cache)?);
            left -= count;
            let wanted = last.saturating_sub(left).min(count);
            kept.extend((wanted > 0).then(|| hidden.narrow(1, count - wanted, wanted)));
        }
        if kept.is_empty() { Err(Error::NoTokens) } else { Ok(Tensor::cat(kept, 1)) }
    }

    pub(crate) fn embed(&self, tokens: Tensor<2, Int>) -> Tensor<2> {
        self.embedding.forward(tokens).flatten(0, 1)
    }

    pub(crate) fn angles(&self, position: Tensor<1, Int>, dims: [usize; 2]) -> Angles {
        self.rotary.angles(position.cast(FloatDType::F32), dims, self.dtype())
    }

    /// One block over a `batch` of sequences, whose attention takes `[batch, heads, tokens, head_dim]`.
    pub(crate) fn run_block(
        &self,
        block: &Block,
        hidden: Tensor<2>,
        angles: &Angles,
        batch: usize,
        attend: impl FnOnce(AttentionInputs) -> Result<Tensor<4>, Error>,
    ) -> Result<Tensor<2>, Error> {
        block.forward(hidden, angles, |packed| {
            let [queries, keys, values] = packed.map(|tensor| {
                let [rows, heads, dim] = tensor.dims();
                tensor.reshape([batch, rows / batch, heads, dim]).swap_dims(1, 2)
            });
            let (dims, output) =
                (queries.dims(), attend(AttentionInputs { queries, keys, values })?);
            self.check_tensor("attention's output", &output, dims, Some(self.dtype()))?;
            Ok(output.swap_dims(1, 2).flatten(0, 1))
        })
    }

    fn check_tensor<const D: usize, K: Basic>(
        &self,
        what: &'static str,
        tensor: &Tensor<D, K>,
        dims: [usize; D],
        dtype: Option<DType>,
    ) -> Result<(), Error> {
        let expected = (dims, dtype.unwrap_or(tensor.dtype()), self.device.clone());
        let given = (tensor.dims(), tensor.dtype(), tensor.device());
        if given == expected {
            return Ok(());
        }
        let [expected, given] = [expected, given]
            .map(|(dims, dtype, device)| format!("{dims:?} in {} on {device:?}", dtype.name()));
        Err(Error::Tensor { what, expected, given })
    }

    /// The logits after each of these hidden states, `[batch, tokens, vocab_size]`.
    pub fn logits(&self, hidden: Tensor<3>) -> Tensor<3> {
        let [batch, tokens, _] = hidden.dims();
        self.head.forward(hidden.flatten::<2>(0, 1)).reshape([
            batch,
            tokens,
            self.config.vocab_size,
        ])
    }
}
