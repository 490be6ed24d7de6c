//! From each channel's moments to its factor, step for step as `turboquant_core::protection::balance` goes.

use crate::common::bits::round_to_bf16;
use crate::common::{Quad, opaque};
use crate::store::samples::COLUMNS;
use cubecl::prelude::*;
use turboquant_core::protection::*;

// The parts of a quad of moments.
const VARIANCE: usize = 0;
const SQUARED_MEAN: usize = 1;
const QUERY: usize = 2;
const DRIFT: usize = 3;
// Those of a quad of energies.
const KEY_ENERGY: usize = 0;
const QUERY_ENERGY: usize = 1;

/// Of this unit's column of the samples.
#[cube]
pub(super) fn mean_squares(samples: &Shared<[Quad]>) -> Quad {
    let mut sum = Quad::new(0.0f32);
    for token in 0..opaque(SAMPLES) {
        let sample = samples[token * COLUMNS + UNIT_POS as usize];
        sum += sample * sample;
    }
    sum * Quad::new(comptime!(1.0 / SAMPLES as f32))
}

/// Gives a quad of moments to each channel of this unit's column of the keys, which is their `quad`th.
#[cube]
pub(super) fn write_moments(
    keys: &Shared<[Quad]>,
    mean: Quad,
    query: Quad,
    channels: &mut Shared<[Quad]>,
    quad: usize,
    #[comptime] page_tokens: usize,
) {
    let mut variance = Quad::new(0.0f32);
    let mut lean = Quad::new(0.0f32);
    for token in 0..opaque(SAMPLES) {
        let centred = keys[token * COLUMNS + UNIT_POS as usize] - mean;
        variance += centred * centred;
        lean += Quad::new(f32::cast_from(token) - comptime!((SAMPLES - 1) as f32 / 2.0)) * centred;
    }
    variance *= Quad::new(comptime!(1.0 / SAMPLES as f32));
    lean *= Quad::new(comptime!(1.0 / SAMPLES as f32));
    let explained = lean * lean / Quad::new(PLACE_VARIANCE);
    let clear = max(explained - (variance - explained) * Quad::new(0.5f32), Quad::new(0.0f32));
    let drift =
        clear * Quad::new(comptime!((page_tokens * page_tokens) as f32 / (3.0 * PLACE_VARIANCE)));
    #[unroll]
    for within in 0..4usize {
        let mut moments = Quad::empty();
        moments.insert(VARIANCE, variance.extract(within));
        moments.insert(SQUARED_MEAN, mean.extract(within) * mean.extract(within));
        moments.insert(QUERY, query.extract(within));
        moments.insert(DRIFT, drift.extract(within));
        channels[4 * quad + within] = moments;
    }
}

/// Each channel's quad ends up with its factor first. It starts and ends with a barrier.
#[cube]
pub(super) fn moments_to_factors(
    channels: &mut Shared<[Quad]>,
    #[comptime] dim: usize,
    #[comptime] units: usize,
) {
    let half = comptime!(dim / 2);
    let usual = medians(&*channels, dim, units);
    let is_flat = usual_spread(usual) < LEAST_ENERGY;
    let has_queries = usual.extract(QUERY) >= LEAST_ENERGY;
    // A unit takes a channel and its partner, and so can replace both.
    for pair in range_stepped(UNIT_POS as usize, half, units) {
        let first = channels[pair];
        let second = channels[pair + half];
        channels[pair] = energies(first, second, usual, has_queries);
        channels[pair + half] = energies(second, first, usual, has_queries);
    }
    sync_cube();
    let mut cut = f32::new(BLIND_MEAN_ENERGY);
    for _ in 0..select(has_queries, 0usize, BLIND_ROUNDS) {
        cut = raise_cut(&*channels, cut, dim);
    }
    sync_cube();
    for pair in range_stepped(UNIT_POS as usize, half, units) {
        let first = channels[pair];
        let second = channels[pair + half];
        #[unroll]
        for side in 0..2usize {
            let own = if comptime!(side == 0) { first } else { second };
            let other = if comptime!(side == 0) { second } else { first };
            let chosen =
                if has_queries { factor(own, other) } else { blind_factor(own, other, cut) };
            channels[pair + side * half] =
                Quad::new(select(is_flat, 1.0f32, round_to_bf16(chosen)));
        }
    }
    sync_cube();
}

/// Of the moments but the drift. The channel that has the middle rank in one writes it.
#[cube]
fn medians(channels: &Shared<[Quad]>, #[comptime] dim: usize, #[comptime] units: usize) -> Quad {
    let mut found = Shared::<[f32]>::new_slice(DRIFT);
    sync_cube();
    for channel in range_stepped(UNIT_POS as usize, dim, units) {
        let own = channels[channel];
        let mut ranks = Array::<u32>::new(DRIFT);
        #[unroll]
        for part in 0..DRIFT {
            ranks[part] = 0u32;
        }
        for index in 0..opaque(dim) {
            let other = channels[index];
            #[unroll]
            for part in 0..DRIFT {
                let is_tied = other.extract(part) == own.extract(part) && index < channel;
                ranks[part] +=
                    select(other.extract(part) < own.extract(part) || is_tied, 1u32, 0u32);
            }
        }
        #[unroll]
        for part in 0..DRIFT {
            if ranks[part] == comptime!(dim as u32 / 2) {
                found[part] = own.extract(part);
            }
        }
    }
    sync_cube();
    let mut usual = Quad::new(0.0f32);
    #[unroll]
    for part in 0..DRIFT {
        usual.insert(part, found[part]);
    }
    usual
}

#[cube]
fn raw(moments: Quad) -> f32 {
    moments.extract(VARIANCE) + moments.extract(SQUARED_MEAN)
}

#[cube]
fn usual_spread(usual: Quad) -> f32 {
    usual.extract(VARIANCE) + LEAST_VARIATION * usual.extract(SQUARED_MEAN)
}

#[cube]
fn in_range(energy: f32) -> f32 {
    clamp(energy, comptime!(1.0 / ENERGY_RANGE), ENERGY_RANGE)
}

#[cube]
fn energies(own: Quad, other: Quad, usual: Quad, has_queries: bool) -> Quad {
    let pair = (raw(own) + raw(other)) / 2.0f32;
    let bias = max(pair - BIAS_ENERGY * raw(usual), 0.0f32);
    let turning = min((own.extract(DRIFT) + other.extract(DRIFT)) / 2.0f32, 2.0f32 * bias);
    let least = LEAST_VARIATION * min(usual.extract(SQUARED_MEAN), raw(own));
    let key = (own.extract(VARIANCE) + turning + least) / usual_spread(usual);
    let mut floor = select(
        own.extract(VARIANCE) == 0.0f32,
        1.0f32,
        clamp(raw(own) / raw(usual), BLIND_FLOOR, 1.0f32),
    );
    let mut query = f32::new(0.0f32);
    if has_queries {
        query = in_range(own.extract(QUERY) / usual.extract(QUERY));
        floor = min(raw(own) / raw(usual), 1.0f32 / query) - 1.0f32;
    }
    let mut energies = Quad::new(query);
    energies.insert(KEY_ENERGY, in_range(max(key, floor)));
    energies
}

#[cube]
fn factor(own: Quad, other: Quad) -> f32 {
    let ratios = min(other / own, Quad::new(1.0f32));
    let key =
        max(own.extract(KEY_ENERGY), other.extract(KEY_ENERGY) * ratios.extract(QUERY_ENERGY))
            .sqrt();
    let query =
        max(own.extract(QUERY_ENERGY), other.extract(QUERY_ENERGY) * ratios.extract(KEY_ENERGY))
            .sqrt();
    let even = clamp((key / query).sqrt(), min(1.0f32 / query, 1.0f32), max(key, 1.0f32));
    let size = max(even, 1.0f32 / even);
    let past = max(size / DEAD_ZONE, 1.0f32);
    let kept = min(size, past * past);
    select(even < 1.0f32, 1.0f32 / kept, kept)
}

#[cube]
fn raise_cut(channels: &Shared<[Quad]>, cut: f32, #[comptime] dim: usize) -> f32 {
    let mut left = f32::new(comptime!(BLIND_MEAN_ENERGY * dim as f32));
    let mut over = f32::new(0.0f32);
    for channel in 0..opaque(dim) {
        let key = channels[channel].extract(KEY_ENERGY);
        over += select(key > cut, 1.0f32, 0.0f32);
        left -= select(key > cut, 0.0f32, max(key, BLIND_LEAST_ENERGY));
    }
    select(over > 0.0f32, left / over, cut)
}

#[cube]
fn blind_factor(own: Quad, other: Quad, cut: f32) -> f32 {
    let key = own.extract(KEY_ENERGY);
    let alone = (key / clamp(key, BLIND_LEAST_ENERGY, cut)).sqrt();
    let hedge = clamp(other.extract(KEY_ENERGY).sqrt() / BLIND_HEDGE, 1.0f32, BLIND_MOST_HEDGE);
    max(alone, min(alone, 1.0f32) * hedge)
}
