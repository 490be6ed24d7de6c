use crate::settings::{Budget, Mode, Settings};
use crate::{Error, QuantizedKv};
use burn::tensor::Device;
use std::path::Path;
use std::sync::Arc;
use turboquant_core::{Format, HeadShape, Layout, SparseValues, Variant};
use turboquant_runtime::Softmax;

/// The settings of a [`QuantizedKv`].
///
/// ```
/// use burn::tensor::Device;
/// use burn_turboquant::QuantizedKvConfig;
///
/// let kv = QuantizedKvConfig::new(8, 128)
///     .with_format("k3.5v2.5".parse()?)
///     .with_max_tokens(32_768)
///     .init(&Device::flex())?;
/// assert!(kv.is_empty());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct QuantizedKvConfig {
    shape: HeadShape,
    format: Format,
    mode: Mode,
    scale: Option<f32>,
    sliding_window: Option<usize>,
    variant: Variant,
    source: Option<usize>,
    soft_cap: Option<f32>,
    sink_logits: Option<Arc<[f32]>>,
    budget: Option<Budget>,
    sparse_values: Option<SparseValues>,
    profile: Option<Arc<Path>>,
}

impl QuantizedKvConfig {
    /// A `k4v4` cache for one layer, which grows as it is needed.
    pub fn new(kv_heads: usize, head_dim: usize) -> Self {
        Self {
            shape: HeadShape::new(kv_heads, head_dim),
            format: Format::default(),
            mode: Mode::default(),
            scale: None,
            sliding_window: None,
            variant: Variant::default(),
            source: None,
            soft_cap: None,
            sink_logits: None,
            budget: None,
            sparse_values: None,
            profile: None,
        }
    }

    /// A `k8v4` cache for a layer of latent attention (MLA), in its absorbed form. It has one head, and stores the latent once.
    ///
    /// The *values* are the latent, of 128, 256 or 512 channels, and the *keys* its RoPE part. A query has `latent_dim`
    /// channels that meet the first, and then `rope_dim` that meet the second. The format's two widths are theirs. Give
    /// [`with_scale`](Self::with_scale) the model's own, which is that of its expanded heads.
    pub fn latent(latent_dim: usize, rope_dim: usize) -> Self {
        let format = Format::for_latent();
        let variant = Variant { is_latent: true, ..Variant::default() };
        Self { format, variant, ..Self::new(1, rope_dim).with_value_dim(latent_dim) }
    }

    /// Another format.
    pub fn with_format(self, format: Format) -> Self {
        Self { format, ..self }
    }

    /// Another way to attend.
    pub fn with_mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Values, and so outputs, of another width than the keys.
    pub fn with_value_dim(self, value_dim: usize) -> Self {
        Self { shape: HeadShape { value_dim, ..self.shape }, ..self }
    }

    /// Another factor on the logits than `1 / √head_dim`.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Each query sees only the last `tokens`, its own among them. Pages behind that are used again.
    pub fn with_sliding_window(self, tokens: usize) -> Self {
        Self { sliding_window: Some(tokens), ..self }
    }

    /// Each query sees only the tokens of its own chunk, as in Llama 4: chunks start at the multiples of `tokens`. Pages behind
    /// that are used again.
    pub fn with_chunked_attention(self, tokens: usize) -> Self {
        Self { variant: Variant { chunk: Some(tokens), ..self.variant }, ..self }
    }

    /// In a pool, makes it a layer that stores nothing, and reads the cache of an earlier `layer`. It must have that one's
    /// format, heads and window. Outside a pool, call [`attend_causal`](QuantizedKv::attend_causal) on that layer's cache.
    pub fn with_cache_of(self, layer: usize) -> Self {
        Self { source: Some(layer), ..self }
    }

    /// Each scaled logit `x` becomes `cap × tanh(x / cap)`.
    pub fn with_soft_cap(self, cap: f32) -> Self {
        Self { soft_cap: Some(cap), ..self }
    }

    /// Learned attention sinks: for each query head, the logit of one more token, whose value is zero.
    /// It is neither scaled nor capped.
    pub fn with_sink_logits(self, logits: &[f32]) -> Self {
        Self { sink_logits: Some(logits.into()), ..self }
    }

    /// A fixed budget of tokens per sequence. The first append allocates all of it.
    pub fn with_max_tokens(self, tokens: usize) -> Self {
        Self { budget: Some(Budget::Tokens(tokens)), ..self }
    }

    /// A fixed budget of bytes for the whole batch. The first append allocates as many pages as fit.
    pub fn with_max_bytes(self, bytes: usize) -> Self {
        Self { budget: Some(Budget::Bytes(bytes)), ..self }
    }

    /// Lets attention skip values of next to no weight. That is faster only where attention is
    /// sharply peaked, and otherwise slower.
    pub fn with_sparse_values(self, sparse_values: SparseValues) -> Self {
        Self { sparse_values: Some(sparse_values), ..self }
    }

    /// A tuning profile to use before the user's own and the shipped one. If it cannot be used, there
    /// is one warning, and they are.
    pub fn with_profile(self, path: impl AsRef<Path>) -> Self {
        Self { profile: Some(path.as_ref().into()), ..self }
    }

    /// An empty cache on `device`.
    ///
    /// # Errors
    /// If a head dim is odd or above 576, if there are no heads, if another setting is out of range, or if
    /// the device is absent, has autodiff on, is neither Flex nor a CubeCL GPU, or lacks the format.
    pub fn init(&self, device: &Device) -> Result<QuantizedKv, Error> {
        QuantizedKv::new(self.settings()?, device)
    }

    pub(crate) fn settings(&self) -> Result<Settings, Error> {
        let tiers = Layout::tiers(self.format, self.shape, self.sliding_window, self.variant)?;
        let (layout, old) = (tiers[0], tiers.get(1).copied());
        let is_pre_dequant = self.mode == Mode::PreDequant;
        let conflicts = [
            (is_pre_dequant && old.is_some(), "pre-dequant mode", "an ageing format"),
            (is_pre_dequant && self.variant.is_latent, "pre-dequant mode", "a latent"),
            (
                is_pre_dequant && self.variant.chunk.is_some(),
                "pre-dequant mode",
                "chunked attention",
            ),
            (self.sparse_values.is_some() && self.variant.is_latent, "sparse values", "a latent"),
        ];
        if let Some((_, what, with)) = conflicts.into_iter().find(|&(holds, ..)| holds) {
            return Err(Error::Conflict { what, with });
        }
        let scale = self.scale.unwrap_or(1.0 / (layout.query_dim() as f32).sqrt());
        if !scale.is_finite() {
            return Err(Error::Scale { given: scale });
        }
        let Self { mode, soft_cap, budget, sparse_values, .. } = *self;
        if let Some(given) = soft_cap.filter(|cap| !(cap.is_normal() && *cap > 0.0)) {
            return Err(Error::SoftCap { given });
        }
        let (sink_logits, profile) = (self.sink_logits.clone(), self.profile.clone());
        if sink_logits.as_ref().is_some_and(|logits| {
            logits.is_empty() || !logits.iter().all(|logit| logit.is_finite())
        }) {
            return Err(Error::SinkLogits);
        }
        Ok(Settings {
            format: self.format,
            layout,
            old,
            source: self.source,
            mode,
            softmax: Softmax { scale, soft_cap, sink_logits, sparse_values },
            budget,
            profile,
        })
    }
}
