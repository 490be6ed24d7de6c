//! A pool's settings, and how its budget is divided.

use super::{Cache, KvPool, ModelLayer};
use crate::engine::{self, check_memory};
use crate::inputs::Batch;
use crate::layer::Layer;
use crate::settings::{Budget, Settings};
use crate::tensors::Guarded;
use crate::{Error, Mode, QuantizedKvConfig};
use burn::tensor::{DType, Device};
use std::sync::Arc;
use turboquant_core::pool::{Ledger, Paging, most_that_fit};
use turboquant_core::{Format, Layout, MAX_TOKENS, Precision};
use turboquant_runtime::Engine;

const MAX_SEQUENCES: usize = 1 << 16;

/// The settings of a [`KvPool`].
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct KvPoolConfig {
    layers: Vec<QuantizedKvConfig>,
    budget: Budget,
    dtype: DType,
    max_sequences: Option<usize>,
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
            max_sequences: None,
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

    /// The most sequences and remembered prefixes together. Each has its exact tokens set aside, about a page and a
    /// half in every layer. The default follows the budget: one for every 512 tokens, from 64 to 256, and past that
    /// one more for every 2,048. An ageing format is for long sequences, so it has one for every 8,192, and at least 16.
    pub fn with_max_sequences(self, max_sequences: usize) -> Self {
        Self { max_sequences: Some(max_sequences), ..self }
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
        let of_layers: Vec<Settings> =
            self.layers.iter().map(QuantizedKvConfig::settings).collect::<Result<_, _>>()?;
        check_sources(&of_layers)?;
        let owners = of_layers.iter().filter(|layer| layer.source.is_none());
        let settings: Vec<Settings> = owners.flat_map(Settings::tiers).collect();
        let refuse = |reason| Err(Error::PoolConfig { reason });
        if settings.is_empty() {
            return refuse("it has no layers");
        } else if of_layers.iter().any(|layer| layer.mode != Mode::Packed) {
            return refuse("pre-dequant mode is for a QuantizedKv only");
        } else if self.max_sequences.is_some_and(|most| !(1..=MAX_SEQUENCES).contains(&most)) {
            return refuse("expected room for 1 to 65,536 sequences");
        }

        // Layers of one layout share an engine, and so each step's plans.
        let (mut kinds, mut pagings) = (Vec::<(&Settings, Arc<Engine>)>::new(), Vec::new());
        let mut kinds_and_groups = Vec::new();
        for own in &settings {
            let kind = kinds.iter().position(|(other, _)| {
                (other.layout, &other.profile) == (own.layout, &own.profile)
            });
            if kind.is_none() {
                kinds.push((
                    own,
                    Arc::new(engine::open(own.layout, own.profile.as_deref(), device)?),
                ));
            }
            let group = pagings.iter().position(|paging| *paging == Paging(own.layout));
            if group.is_none() {
                pagings.push(Paging(own.layout));
            }
            kinds_and_groups
                .push((kind.unwrap_or(kinds.len() - 1), group.unwrap_or(pagings.len() - 1)));
        }
        let precision = engine::precision(&kinds[0].1, self.dtype)?;
        let layouts: Vec<Layout> = settings.iter().map(|layer| layer.layout).collect();
        let tokens = self.tokens(&layouts, precision)?;
        let batch = Batch { sequences: self.slots(&layouts, tokens), precision };
        for (Settings { layout, .. }, engine) in &kinds {
            let (pages, most) = (self.pages(&layouts, layout, tokens), engine.max_pool_pages());
            if pages > most {
                let [needed, available] =
                    [pages, most].map(|pages| 4 * (pages * layout.page_words()) as u64);
                return Err(Error::TooLarge { what: "a layer's pages", needed, available });
            }
            engine.check_cache(0, batch.sequences, precision)?;
            layout.old_age().map(|_| engine.check_log_sum_exp()).transpose()?;
        }
        let buffers = |layout: &Layout| {
            Guarded::large_buffers(*layout, batch, self.pages(&layouts, layout, tokens))
        };
        check_memory(&kinds[0].1, device, &layouts.iter().flat_map(buffers).collect::<Vec<_>>())?;

        let layer = |(own, (kind, group)): (&Settings, (usize, usize))| {
            let pages = self.pages(&layouts, &own.layout, tokens);
            let layer = Layer::new(&own.softmax, kinds[kind].1.clone())?;
            Ok(Cache {
                layer,
                tensors: Guarded::new(own.layout, batch, pages, device),
                kind,
                group,
            })
        };
        let groups = pagings
            .into_iter()
            .map(|paging| (paging, self.pages(&layouts, &paging.0, tokens) as u32));
        let formats = kinds.iter().map(|(own, _)| own.layout.format()).collect();
        let caches: Vec<Cache> =
            settings.iter().zip(kinds_and_groups).map(layer).collect::<Result<_, Error>>()?;
        Ok(KvPool {
            layers: model_layers(&of_layers, &caches)?,
            caches,
            drafts: None,
            ledger: Ledger::new(groups, formats, batch.sequences as u32),
            device: device.clone(),
            precision: batch.precision,
            bytes: self.bytes(&layouts, precision, tokens),
            identity: Arc::new(()),
            attended: Default::default(),
        })
    }

    /// Those of a pool of `tokens`. A small pool is for short chats, and a large one should not give a quarter of
    /// its memory to slots.
    fn slots(&self, layouts: &[Layout], tokens: usize) -> usize {
        let usual = if layouts.iter().any(|layout| layout.old_age().is_some()) {
            (tokens / 8192).max(16)
        } else {
            (tokens / 512).clamp(64, 256) + tokens.saturating_sub(256 * 512) / 2048
        };
        self.max_sequences.unwrap_or(usual.min(MAX_SEQUENCES))
    }

    /// A layer's pages in a pool of `tokens`. Beside layers with no window, one with a window has only
    /// what its sequences can hold.
    fn pages(&self, layouts: &[Layout], layout: &Layout, tokens: usize) -> usize {
        let has_full = layouts.iter().any(|layout| layout.lookback().is_none());
        let most = match layout.lookback() {
            Some(_) if has_full => {
                let each =
                    layout.pages_for(layout.held_tokens(usize::MAX, Format::SPARE_TOKENS)) + 1;
                (self.slots(layouts, tokens) * each)
                    .saturating_add(layout.pages_for(self.step_tokens))
            }
            _ => usize::MAX,
        };
        layout.pages_for(tokens).min(most)
    }

    fn bytes(&self, layouts: &[Layout], precision: Precision, tokens: usize) -> usize {
        let of_layer = |layout: &Layout| {
            let pages = self.pages(layouts, layout, tokens).saturating_mul(4 * layout.page_words());
            pages.saturating_add(
                self.slots(layouts, tokens) * layout.sequence_bytes(0, precision) + 4,
            )
        };
        layouts.iter().map(of_layer).fold(0, usize::saturating_add)
    }

    fn tokens(&self, layouts: &[Layout], precision: Precision) -> Result<usize, Error> {
        match self.budget {
            Budget::Tokens(tokens @ 1..=MAX_TOKENS) => Ok(tokens),
            Budget::Tokens(_) => {
                Err(Error::PoolConfig { reason: "expected room for 1 to 2^30 tokens" })
            }
            Budget::Bytes(given) => {
                let fits = |tokens| self.bytes(layouts, precision, tokens) <= given;
                match most_that_fit(MAX_TOKENS.ilog2(), fits) {
                    0 => {
                        Err(Error::PoolBudget { needed: self.bytes(layouts, precision, 1), given })
                    }
                    tokens => Ok(tokens),
                }
            }
        }
    }
}

fn check_sources(layers: &[Settings]) -> Result<(), Error> {
    for (index, own) in layers.iter().enumerate() {
        let reason = match own.source.map(|source| layers[..index].get(source)) {
            Some(None) => "expected an earlier layer",
            Some(Some(source)) if source.source.is_some() => "that layer has no cache of its own",
            Some(Some(source)) if (source.layout, source.old) != (own.layout, own.old) => {
                "that layer has another format, heads or window"
            }
            _ => continue,
        };
        return Err(Error::Shared { reason });
    }
    Ok(())
}

/// `caches` has the tiers of those that have no source, in their order.
fn model_layers(settings: &[Settings], caches: &[Cache]) -> Result<Vec<ModelLayer>, Error> {
    let (mut layers, mut unclaimed) = (Vec::<ModelLayer>::new(), caches.iter().enumerate());
    for own in settings {
        let tier = |(tier, Settings { softmax, .. }): (usize, Settings)| match own.source {
            Some(source) => {
                let (cache, layer) = &layers[source].tiers[tier];
                Ok((*cache, Layer::new(&softmax, layer.engine.clone())?))
            }
            None => {
                let (index, cache) = unclaimed.next().expect("each tier has a cache");
                Ok((index, cache.layer.clone()))
            }
        };
        let tiers = own.tiers().into_iter().enumerate().map(tier).collect::<Result<_, Error>>()?;
        layers.push(ModelLayer { tiers, source: own.source });
    }
    Ok(layers)
}
