//! What goes to a worker beside an operation's tensors. Each message is whole, so a worker keeps no state of a cache.

use crate::layer::Layer;
use crate::ops::{Call, Part, Rows};
use burn::backend::ir::ScalarIr;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use turboquant_core::{
    HeadShape, Layout, Mask, Masking, Operation, Precision, Side, SparseValues, StepSequence,
    Variant,
};
use turboquant_runtime::{Limits, Request, Softmax, Step};

/// A worker of another release has no operation of this name, and ends the session.
pub(super) const OPERATION: &str = concat!("turboquant-", env!("CARGO_PKG_VERSION"));
/// The length of the tensor that answers a question.
pub(super) const ANSWER_WORDS: usize = 256;

/// All but the questions are the backend extension's operations.
#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    AskLimits(SentLayout),
    AskMemory(SentLayout, Vec<usize>),
    Append { call: SentCall, has_queries: bool },
    KeepQueries(SentCall),
    Attend(SentCall),
    Partial(SentCall),
    Refill { call: SentCall, behind: usize },
    Gather(SentRows),
    Scatter(SentRows),
    Dequantize { call: SentCall, is_keys: bool, behind: usize, dims: [usize; 4] },
    DuplicateFloats,
    DuplicateInts,
}

impl Message {
    /// Fusion keeps a graph for each count of scalars, so there are few counts.
    pub fn to_scalars(&self) -> Vec<ScalarIr> {
        let text = serde_json::to_vec(self).expect("it has no map");
        let words: Vec<u64> = padded(text.len().next_power_of_two().div_ceil(8), text);
        words.into_iter().map(ScalarIr::UInt).collect()
    }

    pub fn from_scalars(scalars: &[ScalarIr]) -> serde_json::Result<Self> {
        let words: Vec<u64> = scalars.iter().map(|scalar| scalar.elem()).collect();
        serde_json::from_slice(bytemuck::cast_slice(&words))
    }
}

/// JSON in so many words.
pub(super) fn padded<T: bytemuck::Pod>(words: usize, mut text: Vec<u8>) -> Vec<T> {
    text.resize(words * size_of::<T>(), b' ');
    bytemuck::pod_collect_to_vec(&text)
}

pub(super) fn side(is_keys: bool) -> Side {
    if is_keys { Side::Keys } else { Side::Values }
}

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct SentLayout {
    format: String,
    shape: [usize; 3],
    window: Option<usize>,
    variant: Variant,
}

impl From<Layout> for SentLayout {
    fn from(layout: Layout) -> Self {
        let HeadShape { kv_heads, key_dim, value_dim } = layout.shape();
        let shape = [kv_heads, key_dim, value_dim];
        Self {
            format: layout.format().to_string(),
            shape,
            window: layout.sliding_window(),
            variant: layout.variant(),
        }
    }
}

impl SentLayout {
    pub fn layout(&self) -> Result<Layout, Box<dyn std::error::Error>> {
        let [kv_heads, key_dim, value_dim] = self.shape;
        let layout = Layout::new(self.format.parse()?, HeadShape { kv_heads, key_dim, value_dim })?;
        Ok(layout.with_sliding_window(self.window)?.with_variant(self.variant)?)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Precision")]
enum SentPrecision {
    F32,
    F16,
    Bf16,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SentLimits {
    /// Of each of them all.
    has_precision: [bool; 3],
    max_pool_pages: usize,
    has_log_sum_exp: bool,
}

impl From<Limits> for SentLimits {
    fn from(Limits { precisions, max_pool_pages, has_log_sum_exp }: Limits) -> Self {
        Self {
            has_precision: Precision::ALL.map(|own| precisions.contains(&own)),
            max_pool_pages,
            has_log_sum_exp,
        }
    }
}

impl From<SentLimits> for Limits {
    fn from(SentLimits { has_precision, max_pool_pages, has_log_sum_exp }: SentLimits) -> Self {
        let precisions = Precision::ALL
            .into_iter()
            .zip(has_precision)
            .filter_map(|(own, has)| has.then_some(own));
        Self { precisions: precisions.collect(), max_pool_pages, has_log_sum_exp }
    }
}

/// Its floats are bits, which JSON keeps exactly.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct SentLayer {
    pub layout: SentLayout,
    scale: u32,
    soft_cap: Option<u32>,
    sink_logits: Option<Vec<u32>>,
    sparse_values: Option<u32>,
}

impl From<&Layer> for SentLayer {
    fn from(layer: &Layer) -> Self {
        let Softmax { scale, soft_cap, sink_logits, sparse_values } = &layer.softmax;
        Self {
            layout: layer.layout().into(),
            scale: scale.to_bits(),
            soft_cap: soft_cap.map(f32::to_bits),
            sink_logits: sink_logits.as_ref().map(|logits| bytemuck::cast_slice(logits).to_vec()),
            sparse_values: sparse_values.map(|sparse| sparse.threshold().to_bits()),
        }
    }
}

impl SentLayer {
    pub fn softmax(&self) -> Softmax {
        Softmax {
            scale: f32::from_bits(self.scale),
            soft_cap: self.soft_cap.map(f32::from_bits),
            sink_logits: self.sink_logits.as_ref().map(|bits| bytemuck::cast_slice(bits).into()),
            sparse_values: self
                .sparse_values
                .and_then(|bits| SparseValues::new(f32::from_bits(bits)).ok()),
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Masking")]
enum SentMasking {
    Causal,
    Full,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Operation")]
enum SentOperation {
    Append,
    Forward {
        group: usize,
    },
    Draft {
        group: usize,
    },
    Reread {
        group: usize,
    },
    Attend {
        group: usize,
        #[serde(with = "SentMasking")]
        masking: Masking,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) struct SentCall {
    pub layer: SentLayer,
    #[serde(with = "SentOperation")]
    operation: Operation,
    #[serde(with = "SentPrecision")]
    precision: Precision,
    /// The slot, pages, length, tokens and mask of each.
    sequences: Vec<(u32, Ids, usize, Range<usize>, Mask)>,
}

impl From<Call> for SentCall {
    fn from(Call { layer, step }: Call) -> Self {
        #[allow(irrefutable_let_patterns, reason = "a build may have no GPU")]
        let Step::Cpu(request) = step else { unreachable!("a remote engine plans nothing") };
        let sent = |own: &StepSequence| {
            (own.slot, Ids::of(&own.pages), own.length, own.tokens.clone(), own.mask.clone())
        };
        let (operation, precision) = (request.operation, request.precision);
        Self {
            layer: (&*layer).into(),
            operation,
            precision,
            sequences: request.sequences.iter().map(sent).collect(),
        }
    }
}

impl SentCall {
    pub fn request(self) -> Request {
        let sequence = |(slot, pages, length, tokens, mask): (_, Ids, _, _, _)| StepSequence {
            slot,
            pages: pages.all(),
            length,
            tokens,
            mask,
        };
        let sequences = self.sequences.into_iter().map(sequence).collect();
        Request { sequences, operation: self.operation, precision: self.precision }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct SentRows {
    pub layer: SentLayer,
    is_pages: bool,
    ids: Ids,
    words: usize,
}

impl From<Rows> for SentRows {
    fn from(Rows { layer, part, ids, words }: Rows) -> Self {
        Self { layer: (&*layer).into(), is_pages: part == Part::Pages, ids: Ids::of(&ids), words }
    }
}

impl SentRows {
    pub fn rows(&self, layer: std::sync::Arc<Layer>) -> Rows {
        let part = if self.is_pages { Part::Pages } else { Part::Slots };
        Rows { layer, part, ids: self.ids.all(), words: self.words }
    }
}

/// Runs of a first, a step and a count. Pages are mostly dealt out evenly, so a message does not grow with the context.
#[derive(Serialize, Deserialize)]
struct Ids(Vec<[u32; 3]>);

impl Ids {
    fn of(ids: &[u32]) -> Self {
        let mut runs: Vec<[u32; 3]> = Vec::new();
        for &id in ids {
            match runs.last_mut() {
                Some([first, step, count @ 1]) => (*step, *count) = (id.wrapping_sub(*first), 2),
                Some([first, step, count])
                    if id == first.wrapping_add(step.wrapping_mul(*count)) =>
                {
                    *count += 1
                }
                _ => runs.push([id, 0, 1]),
            }
        }
        Self(runs)
    }

    fn all(&self) -> Vec<u32> {
        let run = |&[first, step, count]: &[u32; 3]| {
            (0..count).map(move |index| first.wrapping_add(step.wrapping_mul(index)))
        };
        self.0.iter().flat_map(run).collect()
    }
}

#[test]
fn ids_come_back_and_even_ones_are_one_run() {
    let mut random = turboquant_core::SplitMix64::new(1);
    for length in 0..200 {
        let ids: Vec<u32> = (0..length).map(|_| (random.next_u64() % 4) as u32).collect();
        assert_eq!(Ids::of(&ids).all(), ids);
    }
    assert_eq!(Ids::of(&[11, 8, 5, 2]).0.len(), 1);
}
