//! Decoded tokens in shared memory, a slab for each plane.
//!
//! A slab is `[fragments, lanes]` quads, each four registers of one lane, so every access is as wide
//! as can be and free of conflicts. The keys come first, then the values, and then for every 16 tokens a
//! quad of scale words for each fragment column, and another for any corrections or centres.

use crate::attention::blueprint::Blueprint;
use crate::attention::mma::lanes::{fragment_column, fragment_row};
use crate::attention::mma::scores::{QueryOperands, key_operands};
use crate::attention::mma::tables::Operand;
use crate::attention::mma::tile::{Tile, field_words};
use crate::attention::mma::values::{add_fragment, value_fragment};
use crate::attention::mma::{Results, key_run, planes, value_run};
use crate::common::Quad;
use crate::common::rotation::SEGMENT_QUADS;
use cubecl::prelude::*;
use half::{bf16, f16};

/// Those of one product of values.
pub(super) fn slab_tokens(blueprint: Blueprint) -> usize {
    blueprint.geometry.depth()
}

/// The blueprint whose tile is one slab.
pub(super) fn of_slab(blueprint: Blueprint) -> Blueprint {
    Blueprint { tile_tokens: slab_tokens(blueprint), ..blueprint }
}

/// A lane's quads of a group of keys.
fn key_quads(blueprint: Blueprint) -> usize {
    key_run(blueprint).pairs / 4
}

/// Groups of keys in a slab.
fn groups(blueprint: Blueprint) -> usize {
    slab_tokens(blueprint) / blueprint.geometry.rows()
}

/// A lane's quads of one pair of channels of a slab's values, and of one of its fields.
fn pair_quads(blueprint: Blueprint) -> usize {
    slab_tokens(blueprint) / 16
}

fn values_start(blueprint: Blueprint) -> usize {
    groups(blueprint) * key_quads(blueprint) * blueprint.geometry.lanes()
}

fn scales_start(blueprint: Blueprint) -> usize {
    values_start(blueprint)
        + value_run(blueprint).pairs * pair_quads(blueprint) * blueprint.geometry.lanes()
}

fn slab_quads(blueprint: Blueprint) -> usize {
    scales_start(blueprint) + 4 * field_words(blueprint) * pair_quads(blueprint)
}

fn tile_start(blueprint: Blueprint, tile: usize) -> usize {
    tile * blueprint.tile_tokens / slab_tokens(blueprint) * slab_quads(blueprint)
}

/// The queries are rotated in the same memory first.
pub(super) fn quads(blueprint: Blueprint) -> usize {
    planes(blueprint) * slab_quads(blueprint).max(blueprint.geometry.lanes() * SEGMENT_QUADS)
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
        let (geometry, pair_quads) = comptime!((blueprint.geometry, pair_quads(blueprint)));
        // The bound lets the compiler fold every later offset into its instruction.
        let first = min(slab, comptime!(planes(blueprint) - 1)) * comptime!(slab_quads(blueprint))
            + UNIT_POS_X as usize;
        #[unroll]
        for group in 0..comptime!(groups(blueprint)) {
            let key = key_operands(codes, tables, group, blueprint);
            #[unroll]
            for quad in 0..key_quads {
                self.quads
                    [first + comptime!((group * key_quads + quad) * blueprint.geometry.lanes())] =
                    pack::<f16>(&key, quad);
            }
        }
        #[unroll]
        for pair in 0..comptime!(value_run(blueprint).pairs) {
            let values = value_fragment(codes, tables, 0usize, pair, blueprint);
            #[unroll]
            for quad in 0..pair_quads {
                self.quads[first
                    + comptime!(
                        values_start(blueprint)
                            + (pair * pair_quads + quad) * blueprint.geometry.lanes()
                    )] = pack::<bf16>(&values, quad);
            }
        }
        let scales = codes.scales_by_score(start, begin, end);
        #[unroll]
        for quad in 0..comptime!(field_words(blueprint) * pair_quads) {
            let mut words = Quad::empty();
            #[unroll]
            for index in 0..4usize {
                words.insert(index, f32::reinterpret(scales[4 * quad + index]));
            }
            if fragment_row(geometry) == 0 {
                let by_column = if comptime!(geometry.is_mfma()) {
                    first - UNIT_POS_X as usize + fragment_column(geometry)
                } else {
                    first
                };
                self.quads[by_column + comptime!(scales_start(blueprint) + 4 * quad)] = words;
            }
        }
    }

    /// Sets this lane's scores for one of the stage's tiles.
    pub fn score(&self, queries: &QueryOperands, scores: &mut Array<f32>, #[comptime] tile: usize) {
        let blueprint = comptime!(self.blueprint);
        let key_quads = comptime!(key_quads(blueprint));
        let first = comptime!(tile_start(blueprint, tile)) + UNIT_POS_X as usize;
        #[unroll]
        for group in 0..comptime!(blueprint.tile_tokens / blueprint.geometry.rows()) {
            let mut key = Array::<Operand<f16>>::new(comptime!(4 * key_quads));
            #[unroll]
            for quad in 0..key_quads {
                let at = comptime!(
                    group / groups(blueprint) * slab_quads(blueprint)
                        + (group % groups(blueprint) * key_quads + quad)
                            * blueprint.geometry.lanes()
                );
                unpack::<f16>(self.quads[first + at], &mut key, quad);
            }
            queries.score(&key, scores, group);
        }
    }

    /// The fields of those scores, as a [`Tile`] gives them.
    pub fn scales(&self, #[comptime] tile: usize) -> Array<u32> {
        let blueprint = comptime!(self.blueprint);
        let (quads, pair_quads) = comptime!((blueprint.tile_tokens / 16, pair_quads(blueprint)));
        let mut scales = Array::<u32>::new(comptime!(4 * field_words(blueprint) * quads));
        #[unroll]
        for quad in 0..comptime!(field_words(blueprint) * quads) {
            let first = comptime!(
                tile_start(blueprint, tile) + quad % quads / pair_quads * slab_quads(blueprint)
            );
            let within = comptime!(
                scales_start(blueprint) + 4 * (quad / quads * pair_quads + quad % pair_quads)
            );
            let words = self.quads[first + within + fragment_column(comptime!(blueprint.geometry))];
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
        for slab in 0..comptime!(blueprint.tile_tokens / slab_tokens(blueprint)) {
            #[unroll]
            for pair in 0..comptime!(value_run(blueprint).pairs) {
                let quads = comptime!(pair_quads(blueprint));
                let mut values = Array::<Operand<bf16>>::new(comptime!(4 * quads));
                #[unroll]
                for quad in 0..quads {
                    let at = comptime!(
                        slab * slab_quads(blueprint)
                            + values_start(blueprint)
                            + (pair * quads + quad) * blueprint.geometry.lanes()
                    );
                    unpack::<bf16>(self.quads[first + at], &mut values, quad);
                }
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
