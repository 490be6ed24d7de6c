//! One sequence on the host: to save, to restore, or to move to another pool.

mod file;
mod version_1;

use crate::pool::Progress;
use crate::protection::{read_anchor, write_balance};
use crate::{Format, HeadShape, Layout, ModelFormat, Precision};
use std::ops::Range;
use std::path::PathBuf;

/// Why a session could not be saved, loaded or restored.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum SessionError {
    /// The file at `path` is missing, damaged or of a later version.
    #[error("cannot read {}: {reason}", path.display())]
    Read { path: PathBuf, reason: String },
    /// The file at `path` could not be written, and is as it was.
    #[error("cannot write {}: {reason}", path.display())]
    Write { path: PathBuf, reason: String },
    /// The session has the `given` number of layers, and the pool the `expected`.
    #[error("the session has {given} layers, and the pool {expected}")]
    Layers { expected: usize, given: usize },
    /// `layer` has the `given` format and heads in the session, and the `expected` in the pool.
    #[error("layer {layer} of the session is {given}, and the pool's is {expected}")]
    Layer { layer: usize, expected: String, given: String },
}

/// One layer of a [`Session`].
#[derive(Clone, Debug, PartialEq, Eq)]
struct Layer {
    layout: Layout,
    /// The numbers of its pages.
    pages: Range<usize>,
    /// `[pages, kv_heads, block_words]`.
    words: Vec<u32>,
    /// `[kv_heads, exact_elements_per_head]`.
    exact: Vec<u8>,
}

/// All layers of one sequence, with their formats.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Session {
    /// Any token ids that the caller wants kept with it.
    pub tokens: Vec<u32>,
    /// Any text that the caller wants kept with it.
    pub note: String,
    progress: Progress,
    precision: Precision,
    layers: Vec<Layer>,
}

impl Session {
    /// Tokens in the sequence.
    pub fn len(&self) -> usize {
        self.progress.length
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The formats that a pool must have to take it.
    pub fn format(&self) -> ModelFormat {
        let mut formats = Vec::<Format>::new();
        for Layer { layout, .. } in &self.layers {
            match layout.old_age().zip(formats.last_mut()) {
                Some((age, recent)) => {
                    let aged = recent.to_builder().aged(Some(layout.format())).age_tokens(age);
                    *recent = aged.build().unwrap_or(*recent);
                }
                None => formats.push(layout.format()),
            }
        }
        match formats[..] {
            [first, ..] if formats.iter().all(|format| *format == first) => first.into(),
            _ => ModelFormat::per_layer(formats),
        }
    }
}

/// What a pool needs of it.
#[doc(hidden)]
impl Session {
    pub fn new(progress: Progress, precision: Precision) -> Self {
        Self { tokens: Vec::new(), note: String::new(), progress, precision, layers: Vec::new() }
    }

    /// Keeps only what is the sequence's own. The rest of its memory may hold another's tokens.
    pub fn push_layer(&mut self, layout: Layout, first_page: usize, words: &[u32], exact: &[u8]) {
        let (Progress { length, spare, .. }, format) = (self.progress, layout.format());
        let (coded, page_tokens) = (format.coded_positions(length), layout.page_tokens());
        let pages = first_page..first_page + words.len() / layout.page_words();
        let mut layer =
            Layer { layout, pages, words: vec![0; words.len()], exact: vec![0; exact.len()] };

        let blocks = words
            .chunks_exact(layout.block_words())
            .zip(layer.words.chunks_exact_mut(layout.block_words()));
        for (index, (from, to)) in blocks.enumerate() {
            let start = (first_page + index / layout.kv_heads()) * page_tokens;
            layout.copy_rows(
                from,
                to,
                coded.start.saturating_sub(start)..(coded.end - start).min(page_tokens),
            );
        }
        let [slot_bytes, row_bytes] = [layout.slot_elements(), layout.exact_elements_per_head()]
            .map(|elements| elements * self.precision.bytes());
        let ring = format.coded_positions(length.saturating_sub(spare)).end..length;
        for (from, to) in exact.chunks_exact(row_bytes).zip(layer.exact.chunks_exact_mut(row_bytes))
        {
            for position in (0..format.sink_tokens().min(length)).chain(ring.clone()) {
                let start = format.exact_slot(position) * slot_bytes;
                to[start..][..slot_bytes].copy_from_slice(&from[start..][..slot_bytes]);
            }
            if format.protects_keys() {
                let (start, dim) =
                    (layout.balance_start() * self.precision.bytes(), layout.keys().dim);
                let stored = self.precision.from_bytes(&from[start..]);
                let anchor = if coded.is_empty() {
                    coded.end
                } else {
                    read_anchor(&stored[dim..]).min(coded.end)
                };
                let mut own = vec![0.0; stored.len()];
                write_balance(&mut own, dim, (anchor < coded.end).then_some(&stored), anchor);
                to[start..].copy_from_slice(&self.precision.to_bytes(&own));
            }
        }
        self.layers.push(layer);
    }

    /// Its progress in a pool of these layouts and precision, if such a pool can take it.
    pub fn progress_in(
        &self,
        layouts: &[Layout],
        precision: Precision,
    ) -> Result<Progress, SessionError> {
        let own: Vec<Layout> = self.layers.iter().map(|layer| layer.layout).collect();
        let count = |tiers: &[Layout]| tiers.iter().filter(|own| own.old_age().is_none()).count();
        if count(layouts) != count(&own) {
            return Err(SessionError::Layers { expected: count(layouts), given: count(&own) });
        }
        match layouts.iter().zip(&own).position(|(layout, own)| layout != own) {
            Some(tier) => Err(SessionError::Layer {
                layer: count(&own[..=tier]).saturating_sub(1),
                expected: describe(&layouts[tier]),
                given: describe(&own[tier]),
            }),
            None if layouts.len() != own.len() => {
                Err(SessionError::Layers { expected: layouts.len(), given: own.len() })
            }
            None => Ok(Progress {
                is_exact: self.progress.is_exact && precision == self.precision,
                ..self.progress
            }),
        }
    }

    /// The numbers of a layer's pages, and their words.
    pub fn pages(&self, layer: usize) -> (Range<usize>, &[u32]) {
        (self.layers[layer].pages.clone(), &self.layers[layer].words)
    }

    /// A layer's exact tokens, rounded to `precision`, as words.
    pub fn exact(&self, layer: usize, precision: Precision) -> Vec<u32> {
        bytemuck::pod_collect_to_vec(
            &precision.to_bytes(&self.precision.from_bytes(&self.layers[layer].exact)),
        )
    }
}

fn describe(layout: &Layout) -> String {
    let HeadShape { kv_heads, key_dim, value_dim } = layout.shape();
    let variant = layout.variant();
    let others = [
        layout.sliding_window().map(|tokens| format!(" and a window of {tokens}")),
        variant.chunk.map(|tokens| format!(" and chunks of {tokens}")),
        variant.is_latent.then(|| " and a latent".into()),
        variant.tier.map(|tier| format!(" and an age of {}", tier.age)),
    ];
    let others: String = others.into_iter().flatten().collect();
    format!("`{}` with {kv_heads} heads of {key_dim}/{value_dim}{others}", layout.format())
}
