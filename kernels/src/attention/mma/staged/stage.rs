//! Decoded tokens in shared memory, a slab of 16 for each plane.
//!
//! A slab is `[fragments, lanes]` quads, each four registers of one lane, so every access is as wide
//! as can be and free of conflicts. The keys come first, then the values, and then a quad of scale
//! words for each fragment column, and another for any corrections or centres.

use super::planes;
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::products::{QueryOperands, add_fragment, key_operands, value_fragment};
use crate::attention::mma::tables::Operand;
use crate::attention::mma::tile::{Tile, field_words};
use crate::attention::mma::{LANES, Results, fragment_column, fragment_row, key_run, value_run};
use crate::common::Quad;
use crate::common::rotation::SEGMENT_QUADS;
use cubecl::prelude::*;
use half::{bf16, f16};

pub(super) const SLAB_TOKENS: usize = 16;

/// The blueprint whose tile is one slab.
pub(super) fn of_slab(blueprint: Blueprint) -> Blueprint {
    Blueprint { tile_tokens: SLAB_TOKENS, ..blueprint }
}

/// A lane's quads of a group of eight keys.
fn key_quads(blueprint: Blueprint) -> usize {
    key_run(blueprint).pairs / 4
}

fn values_start(blueprint: Blueprint) -> usize {
    2 * key_quads(blueprint) * LANES
}

fn scales_start(blueprint: Blueprint) -> usize {
    values_start(blueprint) + value_run(blueprint).pairs * LANES
}

fn slab_quads(blueprint: Blueprint) -> usize {
    scales_start(blueprint) + 4 * field_words(blueprint)
}

fn tile_start(blueprint: Blueprint, tile: usize) -> usize {
    tile * blueprint.tile_tokens / SLAB_TOKENS * slab_quads(blueprint)
}

/// The queries are rotated in the same memory first.
pub(super) fn quads(blueprint: Blueprint) -> usize {
    planes(blueprint) * slab_quads(blueprint).max(LANES * SEGMENT_QUADS)
}

#[derive(CubeType)]
pub(super) struct Stage {
    pub quads: Shared<[Quad]>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Stage {
    pub fn new(#[comptime] blueprint: Blueprint) -> Stage {
        Stage { quads: Shared::<[Quad]>::new_slice(comptime!(quads(blueprint))), blueprint }
    }

    /// Decodes the tokens from `start` into a slab. The positions read are `begin..end`.
    pub fn write(
        &mut self,
        codes: &Tile,
        tables: &Shared<[u32]>,
        slab: usize,
        start: u32,
        begin: u32,
        end: u32,
    ) {
        let blueprint = comptime!(of_slab(self.blueprint));
        let key_quads = comptime!(key_quads(blueprint));
        // The bound lets the compiler fold every later offset into its instruction.
        let first = min(slab, comptime!(planes(blueprint) - 1)) * comptime!(slab_quads(blueprint))
            + UNIT_POS_X as usize;
        #[unroll]
        for group in 0..2usize {
            let key = key_operands(codes, tables, group, blueprint);
            #[unroll]
            for quad in 0..key_quads {
                self.quads[first + comptime!((group * key_quads + quad) * LANES)] =
                    pack::<f16>(&key, quad);
            }
        }
        #[unroll]
        for pair in 0..comptime!(value_run(blueprint).pairs) {
            let values = value_fragment(codes, tables, 0usize, pair, blueprint);
            self.quads[first + comptime!(values_start(blueprint) + pair * LANES)] =
                pack::<bf16>(&values, 0usize);
        }
        let scales = codes.scales_by_score(start, begin, end);
        #[unroll]
        for kind in 0..comptime!(field_words(blueprint)) {
            let mut words = Quad::empty();
            #[unroll]
            for index in 0..4usize {
                words.insert(index, f32::reinterpret(scales[4 * kind + index]));
            }
            if fragment_row() == 0 {
                self.quads[first + comptime!(scales_start(blueprint) + 4 * kind)] = words;
            }
        }
    }

    /// Sets this lane's scores for one of the stage's tiles.
    pub fn score(&self, queries: &QueryOperands, scores: &mut Array<f32>, #[comptime] tile: usize) {
        let blueprint = comptime!(self.blueprint);
        let key_quads = comptime!(key_quads(blueprint));
        let first = comptime!(tile_start(blueprint, tile)) + UNIT_POS_X as usize;
        #[unroll]
        for group in 0..comptime!(blueprint.tile_tokens / 8) {
            let mut key = Array::<Operand<f16>>::new(comptime!(4 * key_quads));
            #[unroll]
            for quad in 0..key_quads {
                let at = comptime!(
                    group / 2 * slab_quads(blueprint) + (group % 2 * key_quads + quad) * LANES
                );
                unpack::<f16>(self.quads[first + at], &mut key, quad);
            }
            queries.score(&key, scores, group);
        }
    }

    /// The fields of those scores, as a [`Tile`] gives them.
    pub fn scales(&self, #[comptime] tile: usize) -> Array<u32> {
        let blueprint = comptime!(self.blueprint);
        let slabs = comptime!(blueprint.tile_tokens / SLAB_TOKENS);
        let mut scales = Array::<u32>::new(comptime!(4 * field_words(blueprint) * slabs));
        #[unroll]
        for quad in 0..comptime!(field_words(blueprint) * slabs) {
            let first =
                comptime!(tile_start(blueprint, tile) + quad % slabs * slab_quads(blueprint));
            let words = self.quads
                [first + comptime!(scales_start(blueprint) + quad / slabs * 4) + fragment_column()];
            #[unroll]
            for index in 0..4usize {
                scales[4 * quad + index] = u32::reinterpret(words.extract(index));
            }
        }
        scales
    }

    pub fn add_values(
        &self,
        weights: &Array<Operand<bf16>>,
        sums: &mut Array<Results>,
        #[comptime] tile: usize,
    ) {
        let blueprint = comptime!(self.blueprint);
        let first = comptime!(tile_start(blueprint, tile)) + UNIT_POS_X as usize;
        #[unroll]
        for slab in 0..comptime!(blueprint.tile_tokens / SLAB_TOKENS) {
            #[unroll]
            for pair in 0..comptime!(value_run(blueprint).pairs) {
                let at = comptime!(
                    slab * slab_quads(blueprint) + values_start(blueprint) + pair * LANES
                );
                let mut values = Array::<Operand<bf16>>::new(4usize);
                unpack::<bf16>(self.quads[first + at], &mut values, 0usize);
                add_fragment(&values, weights, sums, slab, pair, blueprint);
            }
        }
    }
}

#[cube]
fn pack<F: Float>(registers: &Array<Operand<F>>, #[comptime] quad: usize) -> Quad {
    let mut packed = Quad::empty();
    #[unroll]
    for index in 0..4usize {
        packed.insert(index, f32::reinterpret(registers[4 * quad + index]));
    }
    packed
}

#[cube]
fn unpack<F: Float>(packed: Quad, registers: &mut Array<Operand<F>>, #[comptime] quad: usize) {
    #[unroll]
    for index in 0..4usize {
        registers[4 * quad + index] = Operand::<F>::reinterpret(packed.extract(index));
    }
}
