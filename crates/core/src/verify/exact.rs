//! Attention with no cache and no format, to measure what a format loses.

use super::HostTensor;
use crate::{Masking, QueryShape};
use rayon::prelude::*;

/// Attention over dense keys and values, computed in f64.
///
/// # Panics
/// If the shapes do not belong together.
pub fn exact_attention(
    queries: &HostTensor,
    keys: &HostTensor,
    values: &HostTensor,
    masking: Masking,
    scale: f32,
) -> HostTensor {
    let [sequences, heads, tokens, _] = queries.dims();
    let [_, kv_heads, length, dim] = values.dims();
    let shape = QueryShape { group: heads / kv_heads, tokens, masking };
    let attend = |row: usize| {
        let (sequence, head, token) = (row / (heads * tokens), row / tokens % heads, row % tokens);
        let query = queries.vector(sequence, head, token);
        let key = |position| keys.vector(sequence, head / shape.group, position);
        let value = |position| values.vector(sequence, head / shape.group, position);
        attend_row(query, shape.visible(token, length), scale, dim, key, value)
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
    scale: f32,
    dim: usize,
    key: impl Fn(usize) -> V,
    value: impl Fn(usize) -> V,
) -> Vec<f64> {
    let dot = |key: V| {
        query.iter().zip(key.as_ref()).map(|(&q, &k)| f64::from(q) * k.into()).sum::<f64>()
    };
    let logits: Vec<f64> =
        (0..visible).map(|position| dot(key(position)) * f64::from(scale)).collect();
    let largest = logits.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = logits.iter().map(|logit| (logit - largest).exp()).sum();
    let mut output = vec![0.0; dim];
    for (position, logit) in logits.iter().enumerate() {
        let weight = (logit - largest).exp() / total;
        for (sum, &channel) in output.iter_mut().zip(value(position).as_ref()) {
            *sum += weight * channel.into();
        }
    }
    output
}
