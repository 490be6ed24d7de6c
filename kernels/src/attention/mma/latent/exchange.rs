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
use crate::attention::mma::{Results, blocks, key_run};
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

/// In quads, of which each fragment row has one.
fn first_size(blueprint: Blueprint) -> usize {
    (first_factor(blueprint) + ROWS) / 4
}

/// The same. They are `[quads, lanes]`.
fn first_query(blueprint: Blueprint) -> usize {
    first_size(blueprint) + blueprint.geometry.rows()
}

fn query_quads(blueprint: Blueprint) -> usize {
    blocks(blueprint) * key_run(blueprint).pairs / 4
}

pub(super) fn words(blueprint: Blueprint) -> usize {
    4 * (first_query(blueprint) + query_quads(blueprint) * blueprint.geometry.lanes())
}

#[derive(CubeType)]
pub(super) struct Exchange {
    words: Shared<[u32]>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Exchange {
    /// It keeps what there are no registers for: the RoPE part's `queries`, and the [`sizes`](super::queries::sizes). Barriers
    /// stand on both sides.
    pub fn new(
        words: Shared<[u32]>,
        queries: &Array<u32>,
        sizes: Quad,
        #[comptime] blueprint: Blueprint,
    ) -> Exchange {
        let (mut own, geometry) = (Exchange { words, blueprint }, comptime!(blueprint.geometry));
        sync_cube();
        if UNIT_POS_Y == 0 {
            let quads = own.words.as_vectorized_mut().with_vector_size_mut::<Const<4>>();
            if fragment_column(geometry) == 0 {
                quads[comptime!(first_size(blueprint)) + fragment_row(geometry)] =
                    Words::reinterpret(sizes);
            }
            #[unroll]
            for quad in 0..comptime!(query_quads(blueprint)) {
                let mut vector = Words::empty();
                #[unroll]
                for within in 0..4usize {
                    vector.insert(within, queries[4 * quad + within]);
                }
                quads[comptime!(first_query(blueprint) + quad * geometry.lanes())
                    + UNIT_POS_X as usize] = vector;
            }
        }
        sync_cube();
        own
    }

    pub fn rope_queries(&self) -> Array<u32> {
        let blueprint = comptime!(self.blueprint);
        self.of_lane(
            comptime!(first_query(blueprint)),
            comptime!(query_quads(blueprint)),
            comptime!(blueprint.geometry.lanes()),
        )
    }

    pub fn write_latent_scores(&mut self, scores: &Array<Results>) {
        let part = UNIT_POS_Y as usize * comptime!(part_stride(self.blueprint));
        #[unroll]
        for group in 0..GROUPS {
            self.write_scores(joined(scores[2 * group], scores[2 * group + 1]), part + 4 * group);
        }
    }

    /// Those of the plane's own group.
    pub fn write_rope_scores(&mut self, scores: &Array<Results>) {
        let part = comptime!(PLANES * part_stride(self.blueprint));
        self.write_scores(joined(scores[0], scores[1]), part + 4 * UNIT_POS_Y as usize);
    }

    pub fn latent_scores(&self) -> Quad {
        let sum = (self.scores(0usize) + self.scores(1usize))
            + (self.scores(2usize) + self.scores(3usize));
        sum * self.sizes(0usize)
    }

    pub fn rope_scores(&self) -> Quad {
        self.scores(PLANES) * self.sizes(2usize)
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
        self.of_lane(
            comptime!(first_weight(blueprint)),
            comptime!(GROUPS / 2),
            comptime!(weight_stride(blueprint)),
        )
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

    /// The words of this lane's quad in each of so many rows.
    fn of_lane(
        &self,
        #[comptime] first: usize,
        #[comptime] rows: usize,
        #[comptime] stride: usize,
    ) -> Array<u32> {
        let quads = self.words.as_vectorized().with_vector_size::<Const<4>>();
        let mut words = Array::<u32>::new(comptime!(4 * rows));
        #[unroll]
        for row in 0..rows {
            let own = quads[comptime!(first + row * stride) + UNIT_POS_X as usize];
            #[unroll]
            for within in 0..4usize {
                words[4 * row + within] = own.extract(within);
            }
        }
        words
    }

    fn sizes(&self, #[comptime] first: usize) -> Quad {
        let blueprint = comptime!(self.blueprint);
        let quads = self.words.as_vectorized().with_vector_size::<Const<4>>();
        let own = Quad::reinterpret(
            quads[comptime!(first_size(blueprint)) + own_fragment_row(blueprint)],
        );
        joined(Results::new(own.extract(first)), Results::new(own.extract(comptime!(first + 1))))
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
