//! Attention with no cache and no format, to measure what a format loses.

use crate::HostTensor;
use rayon::prelude::*;
use turboquant_core::{Masking, QueryShape};

/// How one query weighs the tokens up to its own.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Scoring {
    /// The factor on each logit.
    pub scale: f32,
    /// Each logit `x` then becomes `cap × tanh(x / cap)`.
    pub soft_cap: Option<f32>,
    /// The most tokens that it sees.
    pub sliding_window: Option<usize>,
    /// The logit of one more token, whose value is zero.
    pub sink_logit: Option<f32>,
}

impl From<f32> for Scoring {
    fn from(scale: f32) -> Self {
        Self { scale, ..Self::default() }
    }
}

/// Attention over dense keys and values, computed in f64.
///
/// # Panics
/// If the shapes do not belong together.
pub fn exact_attention(
    queries: &HostTensor,
    keys: &HostTensor,
    values: &HostTensor,
    masking: Masking,
    scoring: impl Into<Scoring>,
) -> HostTensor {
    let scoring = scoring.into();
    let [sequences, heads, tokens, _] = queries.dims();
    let [_, kv_heads, length, dim] = values.dims();
    let shape = QueryShape { group: heads / kv_heads, tokens, masking };
    let attend = |row: usize| {
        let (sequence, head, token) = (row / (heads * tokens), row / tokens % heads, row % tokens);
        let query = queries.vector(sequence, head, token);
        let key = |position| keys.vector(sequence, head / shape.group, position);
        let value = |position| values.vector(sequence, head / shape.group, position);
        attend_row(query, shape.visible(token, length), scoring, dim, key, value)
            .into_iter()
            .map(|sum| sum as f32)
    };
    let output = (0..sequences * heads * tokens).into_par_iter().flat_map_iter(attend).collect();
    HostTensor::new([sequences, heads, tokens, dim], output)
}

/// One query over the first `visible` positions; zero if there are none.
pub(super) fn attend_row<X: Copy + Into<f64>, V: AsRef<[X]>>(
    query: &[f32],
    visible: usize,
    scoring: Scoring,
    dim: usize,
    key: impl Fn(usize) -> V,
    value: impl Fn(usize) -> V,
) -> Vec<f64> {
    let dot = |key: V| {
        query.iter().zip(key.as_ref()).map(|(&q, &k)| f64::from(q) * k.into()).sum::<f64>()
    };
    let cap = |logit: f64| {
        scoring.soft_cap.map(f64::from).map_or(logit, |cap| cap * (logit / cap).tanh())
    };
    let seen = visible.saturating_sub(scoring.sliding_window.unwrap_or(visible))..visible;
    let logit = |position| cap(dot(key(position)) * f64::from(scoring.scale));
    let logits: Vec<f64> =
        seen.clone().map(logit).chain(scoring.sink_logit.map(f64::from)).collect();
    let largest = logits.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = logits.iter().map(|logit| (logit - largest).exp()).sum();
    let mut output = vec![0.0; dim];
    for (position, logit) in seen.zip(&logits) {
        let weight = (logit - largest).exp() / total;
        for (sum, &channel) in output.iter_mut().zip(value(position).as_ref()) {
            *sum += weight * channel.into();
        }
    }
    output
}
