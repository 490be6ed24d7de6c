//! Whether a head's balance, and each page's offset and direction, are the right ones.

use crate::compare::{Mismatch, compare_vectors};
use crate::oracle_codec::{BF16_ROUNDING, Coded, dot};
use std::ops::Range;
use turboquant_core::protection::{self, Channel};

/// The keys of 16 tokens, and the queries that they keep.
pub(super) struct Samples<'a> {
    pub keys: [&'a [f32]; 16],
    pub queries: [&'a [f32]; 16],
}

pub(super) struct Protection {
    pub balance: Vec<f64>,
    pub anchor: usize,
}

impl Protection {
    /// From the end of a head's row of exact tokens.
    pub fn read(exact: &[f32], dim: usize) -> Self {
        let (balance, digits) = exact[exact.len() - 8 - dim..].split_at(dim);
        let anchor = (0..4).map(|digit| f64::from(digits[digit]) * 256f64.powi(digit as i32));
        Self {
            balance: balance.iter().copied().map(f64::from).collect(),
            anchor: anchor.sum::<f64>() as usize,
        }
    }

    pub fn check<'a>(
        &self,
        coded: Range<usize>,
        page_tokens: usize,
        samples: impl Fn(usize) -> Samples<'a>,
    ) -> Result<(), Mismatch> {
        let differs =
            |Samples { keys, .. }| keys[0] != keys[1] || keys[0].iter().any(|&key| is_wild(key));
        let anchor = coded.clone().find(|&position| differs(samples(position)));
        if self.anchor != anchor.unwrap_or(coded.end) {
            return Err(Mismatch(format!("the anchor is {}, expected {anchor:?}", self.anchor)));
        }
        let expected = anchor.map(samples).map_or(vec![1.0; self.balance.len()], |own| {
            protection::balance(&Channel::all(own.keys), &Channel::all(own.queries), page_tokens)
        });
        for (channel, (&given, expected)) in self.balance.iter().zip(expected).enumerate() {
            // Both are rounded, so they may be a whole step apart.
            compare_vectors(&[given], &[expected], 2.0 * BF16_ROUNDING).map_err(|mismatch| {
                mismatch.at(format_args!("the balance of channel {channel}"))
            })?;
        }
        Ok(())
    }
}

fn is_wild(sample: f32) -> bool {
    sample.is_nan() || sample.abs() >= 1e12
}

/// `[channels, tokens]`, with each channel's extremes moved to the next.
fn tamed(vectors: [&[f32]; 16]) -> Vec<[f64; 16]> {
    let channel = |channel: usize| {
        let samples = vectors
            .map(|vector| if is_wild(vector[channel]) { 0.0 } else { vector[channel].into() });
        let mut sorted = samples;
        sorted.sort_by(f64::total_cmp);
        samples.map(|sample: f64| sample.max(sorted[1]).min(sorted[14]))
    };
    (0..vectors[0].len()).map(channel).collect()
}

/// Of the page that `coded` opens, which is before the anchor if `is_repeat`.
pub(super) fn check_header(
    coded: &Coded,
    samples: &Samples,
    is_repeat: bool,
) -> Result<(), Mismatch> {
    let (dim, mean) =
        (samples.keys[0].len(), |channel: &[f64; 16]| channel.iter().sum::<f64>() / 16.0);
    let offset: Vec<f64> = tamed(if is_repeat { [samples.keys[0]; 16] } else { samples.keys })
        .iter()
        .map(mean)
        .collect();
    compare_vectors(&coded.offset[..dim], &offset, BF16_ROUNDING)
        .map_err(|m| m.at("the offset"))?;
    if !coded.is_protected {
        return Ok(());
    }
    let factor = |channel: usize| if is_repeat { 1.0 } else { coded.balance[channel] };
    let balanced: Vec<[f64; 16]> = (tamed(samples.queries).iter().enumerate())
        .map(|(channel, samples)| samples.map(|sample| sample * factor(channel)))
        .collect();
    let weights: [f64; 16] = std::array::from_fn(|token| {
        balanced.iter().map(|channel| channel[token] * mean(channel)).sum()
    });
    let largest =
        weights.iter().fold(f64::MIN_POSITIVE, |largest, weight| weight.abs().max(largest));
    let expected: Vec<f64> =
        balanced.iter().map(|channel| dot(channel, &weights) / largest / 16.0).collect();
    let given: Vec<f64> =
        (0..dim).map(|channel| coded.direction[channel] / factor(channel)).collect();
    compare_vectors(&given, &expected, BF16_ROUNDING).map(drop).map_err(|m| m.at("the direction"))
}
