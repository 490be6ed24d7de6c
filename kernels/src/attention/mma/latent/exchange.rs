//! What the planes of a cube hand one another in a round.
//!
//! The scores go to the plane that has their rows' softmax. There 16 lanes share a fragment row, one for each group and column.
//! The weights go back to the lanes where those scores were, in every plane.

use super::softmax::own_fragment_row;
use super::{GROUPS, PLANES, ROWS};
use crate::async_copy::Words;
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::lanes::{fragment_column, fragment_row};
use crate::attention::mma::tables::bf16_operand;
use crate::attention::mma::{Results, blocks};
use crate::common::Quad;
use cubecl::prelude::*;

/// Quads from one fragment row's scores to the next, with which neighbouring lanes write to different banks.
fn row_stride(blueprint: Blueprint) -> usize {
    4 * GROUPS + if blueprint.geometry.is_mfma() { 1 } else { 4 }
}

/// Those of one part of the scores: a plane's channels, or last the RoPE part.
fn part_stride(blueprint: Blueprint) -> usize {
    blueprint.geometry.rows() * row_stride(blueprint)
}

/// Those of the weights of two groups.
fn weight_stride(blueprint: Blueprint) -> usize {
    blueprint.geometry.lanes() + 4
}

fn first_weight(blueprint: Blueprint) -> usize {
    (PLANES + 1) * part_stride(blueprint)
}

/// In words.
fn first_factor(blueprint: Blueprint) -> usize {
    4 * (first_weight(blueprint) + GROUPS / 2 * weight_stride(blueprint))
}

pub(super) fn words(blueprint: Blueprint) -> usize {
    first_factor(blueprint) + ROWS
}

#[derive(CubeType)]
pub(super) struct Exchange {
    words: Shared<[u32]>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Exchange {
    pub fn new(words: Shared<[u32]>, #[comptime] blueprint: Blueprint) -> Exchange {
        Exchange { words, blueprint }
    }

    pub fn write_latent_scores(&mut self, scores: &Array<Results>) {
        let part = UNIT_POS_Y as usize * comptime!(part_stride(self.blueprint));
        #[unroll]
        for group in 0..GROUPS {
            self.write_scores(joined(scores[2 * group], scores[2 * group + 1]), part + 4 * group);
        }
    }

    /// Those of the plane's own group, times the `sizes` of the lane's rows.
    pub fn write_rope_scores(&mut self, scores: &Array<Results>, sizes: &Array<f32>) {
        let last = comptime!(blocks(self.blueprint) - 1);
        let own = joined(scores[0] * Results::new(sizes[0]), scores[1] * Results::new(sizes[last]));
        let part = comptime!(PLANES * part_stride(self.blueprint));
        self.write_scores(own, part + 4 * UNIT_POS_Y as usize);
    }

    pub fn latent_scores(&self) -> Quad {
        (self.scores(0usize) + self.scores(1usize)) + (self.scores(2usize) + self.scores(3usize))
    }

    pub fn rope_scores(&self) -> Quad {
        self.scores(PLANES)
    }

    /// With the `factors` on their rows' earlier sums.
    pub fn write_weights(&mut self, weights: Quad, factors: &Array<f32>) {
        let blueprint = comptime!(self.blueprint);
        let (geometry, blocks) = comptime!((blueprint.geometry, blocks(blueprint)));
        let (row, lane) = (own_fragment_row(blueprint), UNIT_POS_X as usize);
        let (group, column) = (lane / 4 % GROUPS, lane % 4);
        let reader =
            if comptime!(geometry.is_mfma()) { 16 * column + row } else { 4 * row + column };
        let mut both = Vector::<u32, Const<2>>::empty();
        #[unroll]
        for half in 0..2usize {
            let low = weights.extract(comptime!(2 * half));
            let high = weights.extract(comptime!(2 * half + 1));
            both.insert(half, u32::reinterpret(bf16_operand(low, high, geometry)));
        }
        let quad = comptime!(first_weight(blueprint))
            + group / 2 * comptime!(weight_stride(blueprint))
            + reader;
        let pairs = self.words.as_vectorized_mut().with_vector_size_mut::<Const<2>>();
        pairs[2 * quad + group % 2] = both;
        if lane % 16 == 0 {
            #[unroll]
            for block in 0..blocks {
                self.words[comptime!(first_factor(blueprint) + block) + row * blocks] =
                    u32::reinterpret(factors[block]);
            }
        }
    }

    /// `[groups, 2]`.
    pub fn weights(&self) -> Array<u32> {
        let blueprint = comptime!(self.blueprint);
        let quads = self.words.as_vectorized().with_vector_size::<Const<4>>();
        let mut weights = Array::<u32>::new(2 * GROUPS);
        #[unroll]
        for index in 0..comptime!(GROUPS / 2) {
            let first = comptime!(first_weight(blueprint) + index * weight_stride(blueprint));
            let own = quads[first + UNIT_POS_X as usize];
            #[unroll]
            for within in 0..4usize {
                weights[4 * index + within] = own.extract(within);
            }
        }
        weights
    }

    pub fn factors(&self) -> Array<f32> {
        let blueprint = comptime!(self.blueprint);
        let blocks = comptime!(blocks(blueprint));
        let first = fragment_row(comptime!(blueprint.geometry)) * blocks;
        let mut factors = Array::<f32>::new(blocks);
        #[unroll]
        for block in 0..blocks {
            factors[block] =
                f32::reinterpret(self.words[comptime!(first_factor(blueprint) + block) + first]);
        }
        factors
    }

    fn write_scores(&mut self, scores: Quad, first: usize) {
        let geometry = comptime!(self.blueprint.geometry);
        let own = fragment_row(geometry) * comptime!(row_stride(self.blueprint));
        let quads = self.words.as_vectorized_mut().with_vector_size_mut::<Const<4>>();
        quads[first + own + fragment_column(geometry)] = Words::reinterpret(scores);
    }

    fn scores(&self, #[comptime] part: usize) -> Quad {
        let blueprint = comptime!(self.blueprint);
        let own = own_fragment_row(blueprint) * comptime!(row_stride(blueprint))
            + UNIT_POS_X as usize % 16;
        let quads = self.words.as_vectorized().with_vector_size::<Const<4>>();
        Quad::reinterpret(quads[comptime!(part * part_stride(blueprint)) + own])
    }
}

#[cube]
fn joined(low: Results, high: Results) -> Quad {
    let mut quad = Quad::empty();
    #[unroll]
    for within in 0..2usize {
        quad.insert(within, low.extract(within));
        quad.insert(comptime!(2 + within), high.extract(within));
    }
    quad
}
