//! A pool's settings, and how its budget is divided.

use super::{KvPool, PoolLayer};
use crate::config::{Budget, Settings};
use crate::engine::Engine;
use crate::inputs::Batch;
use crate::layer::Layer;
use crate::tensors::Guarded;
use crate::{Error, Mode, QuantizedKvConfig};
use burn::tensor::{DType, Device};
use std::sync::Arc;
use turboquant_core::pool::{Ledger, Paging, most_that_fit};
use turboquant_core::{Format, Layout, MAX_TOKENS};

const MAX_SEQUENCES: usize = 1 << 16;

/// The settings of a [`KvPool`].
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct KvPoolConfig {
    layers: Vec<QuantizedKvConfig>,
    budget: Budget,
    dtype: DType,
    max_sequences: usize,
    step_tokens: usize,
}

impl KvPoolConfig {
    /// A pool of these layers that takes at most `bytes` in all. Each layer has its own format, head
    /// shape and kind of attention; its own budget is ignored.
    pub fn of_bytes(layers: impl IntoIterator<Item = QuantizedKvConfig>, bytes: usize) -> Self {
        let layers = layers.into_iter().collect();
        Self {
            layers,
            budget: Budget::Bytes(bytes),
            dtype: DType::F32,
            max_sequences: 64,
            step_tokens: 8192,
        }
    }

    /// One with pages for `tokens`, over all of its sequences.
    pub fn of_tokens(layers: impl IntoIterator<Item = QuantizedKvConfig>, tokens: usize) -> Self {
        Self { budget: Budget::Tokens(tokens), ..Self::of_bytes(layers, 0) }
    }

    /// The dtype of its tensors. The default is f32.
    pub fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// The most sequences and remembered prefixes together. Each has its exact tokens set aside, about
    /// a page in every layer. The default is 64.
    pub fn with_max_sequences(self, max_sequences: usize) -> Self {
        Self { max_sequences, ..self }
    }

    /// The most tokens in a step, which layers with a sliding window keep room for. The default is 8,192.
    pub fn with_step_tokens(self, step_tokens: usize) -> Self {
        Self { step_tokens, ..self }
    }

    /// Allocates all of it on `device`.
    ///
    /// # Errors
    /// Those of each layer's [`init`](QuantizedKvConfig::init), or if the budget holds no page or is
    /// more than the free memory, or a layer's share is more than the device's largest buffer.
    pub fn init(&self, device: &Device) -> Result<KvPool, Error> {
        let settings: Vec<Settings> =
            self.layers.iter().map(QuantizedKvConfig::settings).collect::<Result<_, _>>()?;
        let refuse = |reason| Err(Error::PoolConfig { reason });
        if settings.is_empty() {
            return refuse("it has no layers");
        } else if settings.iter().any(|layer| layer.mode != Mode::Packed) {
            return refuse("pre-dequant mode is for a QuantizedKv only");
        } else if !(1..=MAX_SEQUENCES).contains(&self.max_sequences) {
            return refuse("expected room for 1 to 65,536 sequences");
        }

        // Layers of one layout share an engine, and so each step's plans.
        let (mut kinds, mut pagings) = (Vec::<(&Settings, Arc<Engine>)>::new(), Vec::new());
        let mut places = Vec::new();
        for own in &settings {
            let kind = kinds.iter().position(|(other, _)| {
                (other.layout, &other.profile) == (own.layout, &own.profile)
            });
            if kind.is_none() {
                kinds.push((
                    own,
                    Arc::new(Engine::new(own.layout, own.profile.as_deref(), device)?),
                ));
            }
            let group = pagings.iter().position(|paging| *paging == Paging(own.layout));
            if group.is_none() {
                pagings.push(Paging(own.layout));
            }
            places.push((kind.unwrap_or(kinds.len() - 1), group.unwrap_or(pagings.len() - 1)));
        }
        let batch =
            Batch { sequences: self.max_sequences, precision: kinds[0].1.precision(self.dtype)? };
        let layouts: Vec<Layout> = settings.iter().map(|layer| layer.layout).collect();
        let tokens = self.tokens(&layouts, batch)?;
        for (Settings { layout, .. }, engine) in &kinds {
            let (pages, most) =
                (self.pages(&layouts, layout, tokens), engine.max_pool_pages(*layout));
            if pages > most {
                let [needed, available] =
                    [pages, most].map(|pages| 4 * (pages * layout.page_words()) as u64);
                return Err(Error::TooLarge { what: "a layer's pages", needed, available });
            }
            engine.check_storage(batch, 0)?;
        }
        let buffers = |layout: &Layout| {
            Guarded::large_buffers(*layout, batch, self.pages(&layouts, layout, tokens))
        };
        kinds[0].1.check_memory(device, &layouts.iter().flat_map(buffers).collect::<Vec<_>>())?;

        let layer = |(own, (kind, group)): (&Settings, (usize, usize))| {
            let pages = self.pages(&layouts, &own.layout, tokens);
            let layer = Layer::new(own.clone(), kinds[kind].1.clone())?;
            Ok(PoolLayer {
                layer,
                tensors: Guarded::new(own.layout, batch, pages, &[0], device),
                kind,
                group,
            })
        };
        let groups = pagings
            .into_iter()
            .map(|paging| (paging, self.pages(&layouts, &paging.0, tokens) as u32));
        let formats = kinds.iter().map(|(own, _)| own.layout.format()).collect();
        Ok(KvPool {
            layers: settings.iter().zip(places).map(layer).collect::<Result<_, Error>>()?,
            ledger: Ledger::new(groups, formats, self.max_sequences as u32),
            device: device.clone(),
            precision: batch.precision,
            bytes: self.bytes(&layouts, batch, tokens),
        })
    }

    /// A layer's pages in a pool of `tokens`. Beside layers with no window, one with a window has only
    /// what its sequences can hold.
    fn pages(&self, layouts: &[Layout], layout: &Layout, tokens: usize) -> usize {
        let has_full = layouts.iter().any(|layout| layout.sliding_window().is_none());
        let most = match layout.sliding_window() {
            Some(_) if has_full => {
                let each =
                    layout.pages_for(layout.held_tokens(usize::MAX, Format::SPARE_TOKENS)) + 1;
                (self.max_sequences * each).saturating_add(layout.pages_for(self.step_tokens))
            }
            _ => usize::MAX,
        };
        layout.pages_for(tokens).min(most)
    }

    fn bytes(&self, layouts: &[Layout], batch: Batch, tokens: usize) -> usize {
        let of_layer = |layout: &Layout| {
            let pages = self.pages(layouts, layout, tokens).saturating_mul(4 * layout.page_words());
            pages.saturating_add(batch.sequences * layout.sequence_bytes(0, batch.precision) + 4)
        };
        layouts.iter().map(of_layer).fold(0, usize::saturating_add)
    }

    fn tokens(&self, layouts: &[Layout], batch: Batch) -> Result<usize, Error> {
        match self.budget {
            Budget::Tokens(tokens @ 1..=MAX_TOKENS) => Ok(tokens),
            Budget::Tokens(_) => {
                Err(Error::PoolConfig { reason: "expected room for 1 to 2^30 tokens" })
            }
            Budget::Bytes(given) => {
                let fits = |tokens| self.bytes(layouts, batch, tokens) <= given;
                match most_that_fit(MAX_TOKENS.ilog2(), fits) {
                    0 => Err(Error::PoolBudget { needed: self.bytes(layouts, batch, 1), given }),
                    tokens => Ok(tokens),
                }
            }
        }
    }
}
