//! The product of queries and keys, with codes decoded into its operands.

use super::lanes::{fragment_column, own_share, row_max, shares};
use super::products::{multiply, part_of, zero_results};
use super::tables::{Operand, decode, operand};
use super::tile::Tile;
use super::{blocks, key_run, scores_per_block};
use crate::attention::blueprint::Blueprint;
use crate::common::{Quad, largest_of};
use cubecl::prelude::*;
use half::f16;
use turboquant_core::Side;

/// The queries as operands.
///
/// Under MFMA they are each block's run in its own order. An NVIDIA product takes one quad of each lane's channels. The
/// upper and lower halves of its fragment hold that quad for two blocks of rows. With one block they hold two successive
/// quads instead, and the fragment serves two products, each of which keeps half of its result.
#[derive(CubeType)]
pub(super) struct QueryOperands {
    registers: Array<Operand<f16>>,
    /// What the lane's row in each block was divided by, to bring it into the range of f16.
    sizes: Array<f32>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

/// Quads in a lane's run of a key.
fn steps(blueprint: Blueprint) -> usize {
    blueprint.spec.keys.quads() / 4
}

/// The register that holds one of the two pairs of a block's `step`th quad.
fn register_of(blueprint: Blueprint, block: usize, step: usize, pair: usize) -> usize {
    if blueprint.geometry.is_mfma() {
        return 2 * (block * steps(blueprint) + step) + pair;
    }
    let half = step * blocks(blueprint) + block;
    half / 2 * 4 + half % 2 + 2 * pair
}

#[cube]
impl QueryOperands {
    /// Each block must be filled.
    pub fn new(#[comptime] blueprint: Blueprint) -> QueryOperands {
        let blocks = comptime!(blocks(blueprint));
        QueryOperands {
            registers: Array::new(comptime!(2 * blocks * steps(blueprint))),
            sizes: Array::new(blocks),
            blueprint,
        }
    }

    /// Takes the lane's query in `block` from a row of `rotated`.
    pub fn fill(&mut self, rotated: &Shared<[Quad]>, row: usize, #[comptime] block: usize) {
        let steps = comptime!(steps(self.blueprint));
        let first_quad = (4 * row + fragment_column(comptime!(self.blueprint.geometry))) * steps;
        let mut largest = Quad::new(1.0e-30f32);
        #[unroll]
        for step in 0..steps {
            largest = max(largest, rotated[first_quad + step].abs());
        }
        self.sizes[block] = row_max(largest_of(largest), self.blueprint);
        let gain = Quad::new(1.0f32 / self.sizes[block]);
        #[unroll]
        for step in 0..steps {
            let quad = rotated[first_quad + step] * gain;
            #[unroll]
            for pair in 0..2usize {
                self.registers[comptime!(register_of(self.blueprint, block, step, pair))] =
                    operand::<f16>(
                        quad.extract(comptime!(2 * pair)),
                        quad.extract(comptime!(2 * pair + 1)),
                    );
            }
        }
    }

    /// Sets the scores of a group of tokens, one for each fragment row, of which `key` is this lane's decoded run.
    /// `scores` is `[blocks, scores_per_block]`, and lacks the keys' scales.
    pub fn score(
        &self,
        key: &Array<Operand<f16>>,
        scores: &mut Array<f32>,
        #[comptime] group: usize,
    ) {
        if comptime!(self.blueprint.geometry.is_mfma()) {
            self.keys_by_queries(key, scores, group);
        } else {
            self.queries_by_keys(key, scores, group);
        }
    }

    fn keys_by_queries(
        &self,
        key: &Array<Operand<f16>>,
        scores: &mut Array<f32>,
        #[comptime] group: usize,
    ) {
        let blueprint = comptime!(self.blueprint);
        let (registers, shares) = comptime!((blueprint.geometry.depth() / 8, shares(blueprint)));
        #[unroll]
        for block in 0..comptime!(blocks(blueprint)) {
            let mut results = zero_results();
            #[unroll]
            for product in 0..comptime!(2 * steps(blueprint) / registers) {
                let first = comptime!(register_of(blueprint, block, 0, 0) + product * registers);
                multiply::<f16>(
                    &part_of::<f16>(key, comptime!(product * registers), registers),
                    &part_of::<f16>(&self.registers, first, registers),
                    &mut results,
                    comptime!(blueprint.geometry),
                );
            }
            #[unroll]
            for index in 0..comptime!(4 / shares) {
                let mut score = f32::new(0.0f32);
                #[unroll]
                for share in 0..shares {
                    let token = comptime!(index * shares + share);
                    let result = results[token / 2].extract(comptime!(token % 2));
                    score = select(
                        comptime!(share == 0) || own_share(blueprint) == share,
                        result,
                        score,
                    );
                }
                scores
                    [comptime!(block * scores_per_block(blueprint) + group * 4 / shares + index)] =
                    score * self.sizes[block];
            }
        }
    }

    fn queries_by_keys(
        &self,
        key: &Array<Operand<f16>>,
        scores: &mut Array<f32>,
        #[comptime] group: usize,
    ) {
        let geometry = comptime!(self.blueprint.geometry);
        let blocks = comptime!(blocks(self.blueprint));
        let per_block = comptime!(scores_per_block(self.blueprint));
        #[unroll]
        for fragment in 0..comptime!(blocks.div_ceil(2)) {
            let mut upper = zero_results();
            let mut lower = zero_results();
            #[unroll]
            for step in 0..comptime!(steps(self.blueprint)) {
                let first = comptime!(register_of(self.blueprint, 2 * fragment, step, 0) / 4 * 4);
                let a = part_of::<f16>(&self.registers, first, 4usize);
                let b = part_of::<f16>(key, comptime!(2 * step), 2usize);
                if comptime!(blocks == 1 && step % 2 == 1) {
                    multiply::<f16>(&a, &b, &mut lower, geometry);
                } else {
                    multiply::<f16>(&a, &b, &mut upper, geometry);
                }
            }
            if comptime!(blocks == 1) {
                upper[0] += lower[1];
            }
            #[unroll]
            for index in 0..comptime!(2 * blocks.min(2)) {
                let block = comptime!(2 * fragment + index / 2);
                scores[comptime!(block * per_block + 2 * group + index % 2)] =
                    upper[comptime!(index / 2)].extract(comptime!(index % 2)) * self.sizes[block];
            }
        }
    }
}

/// This lane's run of its key in a group of a tile's tokens, decoded.
#[cube]
pub(super) fn key_operands(
    tile: &Tile,
    tables: &Shared<[u32]>,
    #[comptime] group: usize,
    #[comptime] blueprint: Blueprint,
) -> Array<Operand<f16>> {
    let pairs = comptime!(key_run(blueprint).pairs);
    let taken = tile.key(group);
    let mut key = Array::<Operand<f16>>::new(pairs);
    #[unroll]
    for pair in 0..pairs {
        key[pair] = decode::<f16>(&taken, tables, pair, comptime!(Side::Keys), blueprint);
    }
    key
}

/// This lane's scores for a tile.
#[cube]
pub(super) fn scores(
    tile: &Tile,
    queries: &QueryOperands,
    tables: &Shared<[u32]>,
    #[comptime] blueprint: Blueprint,
) -> Array<f32> {
    let mut scores = Array::<f32>::new(comptime!(blocks(blueprint) * scores_per_block(blueprint)));
    #[unroll]
    for group in 0..comptime!(blueprint.tile_tokens / blueprint.geometry.rows()) {
        queries.score(&key_operands(tile, tables, group, blueprint), &mut scores, group);
    }
    scores
}
