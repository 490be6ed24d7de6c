//! A sequence's balance: what each channel of its keys is divided by, and of its queries multiplied by.
//!
//! A logit's error goes with the size of the coded key times that of the query. That is least where each
//! channel is as large in both. But 16 tokens tell sizes only roughly, so a channel is left alone unless it
//! is far out. Energies here are mean squares, over the median channel's.

use super::{Channel, LEAST_ENERGY, SAMPLES};
use half::bf16;

/// Of the tokens' distances from their middle, the mean square.
pub const PLACE_VARIANCE: f32 = (SAMPLES * SAMPLES - 1) as f32 / 12.0;
/// The share of its mean's square that a channel is taken to vary by at least. Tokens that are alike would
/// otherwise make the few channels that RoPE turns fast look huge.
pub const LEAST_VARIATION: f32 = 0.03;
/// A pair has a bias if it has this many times the usual energy.
pub const BIAS_ENERGY: f32 = 16.0;
/// A factor from 1 over this up to this becomes 1, and one up to its square is weakened.
pub const DEAD_ZONE: f32 = 2.0;
/// Energies are kept between 1 over this and this, and so factors within 2^±12, where f16 has them.
pub const ENERGY_RANGE: f32 = 16_777_216.0;
/// With no queries, the mean energy that the largest channels are cut down to give. Whatever the queries
/// turn out to be, the error then stays near that of a scale for each channel.
pub const BLIND_MEAN_ENERGY: f32 = 2.75;
/// Rounds of the search for that cut.
pub const BLIND_ROUNDS: usize = 4;
/// The energy that smaller channels are then raised to.
pub const BLIND_LEAST_ENERGY: f32 = 0.25;
/// The least energy that is believed of one.
pub const BLIND_FLOOR: f32 = 1.0 / 16_384.0;
/// RoPE may yet turn a large channel into its partner, which so gets its size over this, up to
/// the next constant.
pub const BLIND_HEDGE: f32 = 10.0;
/// The most that a partner gets so.
pub const BLIND_MOST_HEDGE: f32 = 2.5;

/// What 16 tokens show of a channel.
struct Moments {
    variance: f32,
    squared_mean: f32,
    /// The mean square that its slope, if it has a clear one, reaches over a page.
    drift: f32,
    query: f32,
}

impl Moments {
    fn new(key: &Channel, query: &Channel, page_tokens: usize) -> Self {
        let (mean, middle) = (key.mean(), (SAMPLES - 1) as f32 / 2.0);
        let variance = key.mean_of(|_, sample| (sample - mean).powi(2));
        let lean = key.mean_of(|token, sample| (token as f32 - middle) * (sample - mean));
        let explained = lean * lean / PLACE_VARIANCE;
        let clear = (explained - (variance - explained) / 2.0).max(0.0);
        let drift = clear * ((page_tokens * page_tokens) as f32 / (3.0 * PLACE_VARIANCE));
        Self {
            variance,
            squared_mean: mean * mean,
            drift,
            query: query.mean_of(|_, sample| sample * sample),
        }
    }

    fn raw(&self) -> f32 {
        self.variance + self.squared_mean
    }
}

/// The channel that RoPE turns one into, in most models.
fn partner(channel: usize, dim: usize) -> usize {
    (channel + dim / 2) % dim
}

fn median(values: impl Iterator<Item = f32>) -> f32 {
    let mut values: Vec<f32> = values.collect();
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f32::total_cmp).1
}

fn in_range(energy: f32) -> f32 {
    energy.clamp(1.0 / ENERGY_RANGE, ENERGY_RANGE)
}

/// A factor for each channel, rounded to bf16. `queries` are zero if there were none.
pub fn balance(keys: &[Channel], queries: &[Channel], page_tokens: usize) -> Vec<f32> {
    let moments =
        keys.iter().zip(queries).map(|(key, query)| Moments::new(key, query, page_tokens));
    let (moments, dim): (Vec<_>, _) = (moments.collect(), keys.len());
    let usual = |of: fn(&Moments) -> f32| median(moments.iter().map(of));
    let (variance, squared_mean) = (usual(|own| own.variance), usual(|own| own.squared_mean));
    let (usual_raw, usual_query) = (variance + squared_mean, usual(|own| own.query));
    let usual_spread = variance + LEAST_VARIATION * squared_mean;
    if usual_spread < LEAST_ENERGY {
        return vec![1.0; dim];
    }
    let has_queries = usual_query >= LEAST_ENERGY;

    let energies = |channel: usize| {
        let (own, other) = (&moments[channel], &moments[partner(channel, dim)]);
        let pair = (own.raw() + other.raw()) / 2.0;
        // A bias that turns leaves its page's offset behind, by at most twice its own energy.
        let bias = (pair - BIAS_ENERGY * usual_raw).max(0.0);
        let turning = ((own.drift + other.drift) / 2.0).min(2.0 * bias);
        let key =
            (own.variance + turning + LEAST_VARIATION * squared_mean.min(own.raw())) / usual_spread;
        if has_queries {
            // Where the queries are small, it costs nothing to take a large mean for a large spread.
            let query = in_range(own.query / usual_query);
            [in_range(key.max((own.raw() / usual_raw).min(1.0 / query) - 1.0)), query]
        } else if own.variance == 0.0 {
            [in_range(key.max(1.0)), 0.0]
        } else {
            [in_range(key.max((own.raw() / usual_raw).clamp(BLIND_FLOOR, 1.0))), 0.0]
        }
    };
    let energies: Vec<[f32; 2]> = (0..dim).map(energies).collect();
    let cut = if has_queries { 0.0 } else { blind_cut(&energies) };
    let factor = |channel: usize| {
        let (own, other) = (energies[channel], energies[partner(channel, dim)]);
        if has_queries { factor(own, other) } else { blind_factor(own[0], other[0], cut) }
    };
    (0..dim).map(|channel| bf16::from_f32(factor(channel)).to_f32()).collect()
}

fn factor([key, query]: [f32; 2], [other_key, other_query]: [f32; 2]) -> f32 {
    // A channel takes on its partner's energy, unless the other side says that the two never mix: a model
    // that made one key channel large and only that query channel small does not turn them.
    let turned_key = key.max(other_key * (other_query / query).min(1.0));
    let turned_query = query.max(other_query * (other_key / key).min(1.0));
    let (key, query) = (turned_key.sqrt(), turned_query.sqrt());
    // It never goes on past making the large side usual, since a small side may be small by chance.
    let even = (key / query).sqrt().clamp((1.0 / query).min(1.0), key.max(1.0));
    let size = even.max(1.0 / even);
    let kept = size.min((size / DEAD_ZONE).max(1.0).powi(2));
    if even < 1.0 { 1.0 / kept } else { kept }
}

/// The energy to cut channels down to. Each round gives what the budget leaves to those over the last.
fn blind_cut(energies: &[[f32; 2]]) -> f32 {
    let round = |cut: f32, _| {
        let (mut left, mut over) = (BLIND_MEAN_ENERGY * energies.len() as f32, 0.0);
        for &[key, _] in energies {
            if key > cut { over += 1.0 } else { left -= key.max(BLIND_LEAST_ENERGY) }
        }
        if over > 0.0 { left / over } else { cut }
    };
    (0..BLIND_ROUNDS).fold(BLIND_MEAN_ENERGY, round)
}

fn blind_factor(key: f32, other_key: f32, cut: f32) -> f32 {
    let own = (key / key.clamp(BLIND_LEAST_ENERGY, cut)).sqrt();
    own.max(own.min(1.0) * (other_key.sqrt() / BLIND_HEDGE).clamp(1.0, BLIND_MOST_HEDGE))
}
