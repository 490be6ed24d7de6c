//! What keeps a rotation's even error away from where attention would magnify it.
//!
//! A key is coded less its page's offset, and divided by its sequence's balance. Its error along the
//! page's direction is then stored beside it. All three are taken from 16 tokens, one channel at a
//! time. `docs/reference/specification.md` has the reasons, and the store kernel has the same rules.

mod balance;

pub use balance::*;

use crate::Format;

/// Tokens that a statistic is taken from.
pub const SAMPLES: usize = Format::OFFSET_TOKENS;
/// A sample of this size or more counts as zero, as NaN does. No statistic of smaller ones overflows.
pub const LARGEST_SAMPLE: f32 = 1.0e12;
/// A sum of squares under this counts as zero.
pub const LEAST_ENERGY: f32 = 1.0e-30;
/// The anchor is stored in digits of this base, which every float type holds exactly.
pub const ANCHOR_BASE: usize = 256;
/// They count up to 2³², lowest first.
pub const ANCHOR_DIGITS: usize = 4;

/// One channel of 16 tokens. Its largest and its least sample are moved to the next, so that no one token
/// has a say of its own.
#[derive(Clone, Copy, Debug)]
pub struct Channel([f32; SAMPLES]);

impl Channel {
    /// Each channel of 16 vectors.
    pub fn all<E: crate::Element>(vectors: [&[E]; SAMPLES]) -> Vec<Self> {
        let channel = |index: usize| Self::new(vectors.map(|vector| vector[index].widen()));
        (0..vectors[0].len()).map(channel).collect()
    }

    fn new(samples: [f32; SAMPLES]) -> Self {
        let samples = samples.map(|sample| if is_usable(sample) { sample } else { 0.0 });
        let (mut low, mut high) = ([LARGEST_SAMPLE; 2], [-LARGEST_SAMPLE; 2]);
        for sample in samples {
            low = [low[0].min(sample), low[1].min(low[0].max(sample))];
            high = [high[0].max(sample), high[1].max(high[0].min(sample))];
        }
        Self(samples.map(|sample| sample.clamp(low[1], high[1])))
    }

    /// Of keys, this is the offset.
    pub fn mean(&self) -> f32 {
        self.mean_of(|_, sample| sample)
    }

    fn mean_of(&self, term: impl Fn(usize, f32) -> f32) -> f32 {
        let terms = self.0.iter().enumerate().map(|(token, &sample)| term(token, sample));
        terms.sum::<f32>() / SAMPLES as f32
    }
}

/// Whether a sample counts as it is.
pub fn is_usable(sample: f32) -> bool {
    sample.abs() < LARGEST_SAMPLE
}

/// The direction of a page's corrections, in the model's basis. It is the balanced queries' main one: a step
/// of power iteration from their mean.
pub fn direction(queries: &[Channel], balance: &[f32]) -> Vec<f32> {
    let mut weights = [0.0f32; SAMPLES];
    for (channel, factor) in queries.iter().zip(balance) {
        let mean = channel.mean() * factor * factor;
        weights.iter_mut().zip(channel.0).for_each(|(weight, sample)| *weight += sample * mean);
    }
    let largest = weights.iter().fold(0.0, |largest, weight| weight.abs().max(largest));
    let gain = if largest > LEAST_ENERGY { 1.0 / largest } else { 0.0 };
    let of_channel = |(channel, factor): (&Channel, &f32)| {
        channel.mean_of(|token, sample| weights[token] * gain * sample) * factor * factor
    };
    queries.iter().zip(balance).map(of_channel).collect()
}

/// The position in an anchor's digits.
pub fn read_anchor<E: crate::Element>(digits: &[E]) -> usize {
    let digits = digits[..ANCHOR_DIGITS].iter().rev();
    digits.fold(0, |anchor, digit| anchor * ANCHOR_BASE + digit.widen() as usize % ANCHOR_BASE)
}

/// Writes a balance, and then its anchor, to the end of a head's row of exact tokens. With none, every
/// factor is 1.
pub fn write_balance<E: crate::Element>(
    row: &mut [E],
    dim: usize,
    balance: Option<&[f32]>,
    anchor: usize,
) {
    let factors = (0..dim).map(|channel| balance.map_or(1.0, |balance| balance[channel]));
    let digits = (0..ANCHOR_DIGITS).map(|digit| (anchor >> (8 * digit)) % ANCHOR_BASE);
    let values = factors.chain(digits.map(|digit| digit as f32));
    row.iter_mut().zip(values).for_each(|(to, value)| *to = E::narrow(value));
}
