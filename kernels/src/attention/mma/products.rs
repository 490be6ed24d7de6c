//! The two matrix products, with codes decoded into their operands.

use super::softmax::row_max;
use super::tables::{Operand, decode, operand};
use super::tile::Tile;
use super::{Results, blocks, fragment_column, fragment_row, is_doubled, key_run, value_run};
use crate::attention::blueprint::Blueprint;
use crate::common::{Quad, largest_of};
use cubecl::prelude::*;
use half::{bf16, f16};
use turboquant_core::Side;

/// The A operands of the scores.
///
/// A product takes one quad of each lane's channels. The upper and lower halves of a fragment hold
/// that quad for two blocks of rows. With one block they hold two successive quads instead, and the
/// fragment serves two products, each of which keeps half of its result.
#[derive(CubeType)]
pub(super) struct QueryOperands {
    /// Four to a fragment.
    registers: Array<Operand<f16>>,
    /// What the lane's row in each block was divided by, to bring it into the range of f16.
    sizes: Array<f32>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

/// Products that cover a key.
fn steps(blueprint: Blueprint) -> usize {
    blueprint.spec.keys.quads() / 4
}

/// The first of the two registers, two apart, that hold a block's quad for a product.
fn first_register(blueprint: Blueprint, block: usize, step: usize) -> usize {
    let half = step * blocks(blueprint) + block;
    half / 2 * 4 + half % 2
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
        let first_quad = (4 * row + fragment_column()) * steps;
        let mut largest = Quad::new(1.0e-30f32);
        #[unroll]
        for step in 0..steps {
            largest = max(largest, rotated[first_quad + step].abs());
        }
        self.sizes[block] = row_max(largest_of(largest));
        let gain = Quad::new(1.0f32 / self.sizes[block]);
        #[unroll]
        for step in 0..steps {
            let quad = rotated[first_quad + step] * gain;
            let first = comptime!(first_register(self.blueprint, block, step));
            self.registers[first] = operand::<f16>(quad.extract(0usize), quad.extract(1usize));
            self.registers[first + 2] = operand::<f16>(quad.extract(2usize), quad.extract(3usize));
        }
    }

    /// Sets the scores of a group of eight tokens, of which `key` is this lane's decoded run.
    /// `scores` is `[blocks, tile_tokens / 4]`, and lacks the keys' scales.
    pub fn score(
        &self,
        key: &Array<Operand<f16>>,
        scores: &mut Array<f32>,
        #[comptime] group: usize,
    ) {
        let mma = cmma::MmaDefinition::<f16, f16, f32>::new(16usize, 8usize, 16usize);
        let blocks = comptime!(blocks(self.blueprint));
        let per_block = comptime!(self.blueprint.tile_tokens / 4);
        #[unroll]
        for fragment in 0..comptime!(blocks.div_ceil(2)) {
            let mut upper = zero_results();
            let mut lower = zero_results();
            #[unroll]
            for step in 0..comptime!(steps(self.blueprint)) {
                let first = comptime!(first_register(self.blueprint, 2 * fragment, step) / 4 * 4);
                let mut a = Array::<Operand<f16>>::new(4usize);
                let mut b = Array::<Operand<f16>>::new(2usize);
                #[unroll]
                for register in 0..4usize {
                    a[register] = self.registers[first + register];
                }
                b[0] = key[2 * step];
                b[1] = key[2 * step + 1];
                if comptime!(blocks == 1 && step % 2 == 1) {
                    mma.execute_inplace(&a, &b, &mut lower);
                } else {
                    mma.execute_inplace(&a, &b, &mut upper);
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
    let mut scores = Array::<f32>::new(comptime!(blocks(blueprint) * blueprint.tile_tokens / 4));
    #[unroll]
    for group in 0..comptime!(blueprint.tile_tokens / 8) {
        queries.score(&key_operands(tile, tables, group, blueprint), &mut scores, group);
    }
    scores
}

#[cube]
pub(super) fn zero_results() -> Array<Results> {
    let mut results = Array::<Results>::new(2usize);
    results[0] = Results::new(0.0f32);
    results[1] = Results::new(0.0f32);
    results
}

/// Adds the tile's weighted values to `sums`. `weights` is `[blocks, tile_tokens / 8]`.
///
/// A look-up gives two channels of one token, but the two halves of an operand register are summed
/// together. Each of the two functions below deals with that in its own way.
#[cube]
pub(super) fn add_values(
    tile: &Tile,
    weights: &Array<Operand<bf16>>,
    tables: &Shared<[u32]>,
    sums: &mut Array<Results>,
    #[comptime] blueprint: Blueprint,
) {
    if comptime!(is_doubled(blueprint)) {
        add_pairs(tile, weights, tables, sums, blueprint);
    } else {
        add_transposed(tile, weights, tables, sums, blueprint);
    }
}

/// Look-ups are operands as they are. A query has two columns, and each holds the weight in one half
/// of a register and zero in the other, and so picks one channel of every pair.
///
/// `sums` is `[pairs of the lane's run]`, for the query of the lane's fragment column.
#[cube]
fn add_pairs(
    tile: &Tile,
    weights: &Array<Operand<bf16>>,
    tables: &Shared<[u32]>,
    sums: &mut Array<Results>,
    #[comptime] blueprint: Blueprint,
) {
    let half_shift = fragment_row() as u32 % 2 * 16;
    #[unroll]
    for group in 0..comptime!(blueprint.tile_tokens / 8) {
        let both = u32::reinterpret(weights[group]);
        let mut b = Array::<Operand<bf16>>::new(2usize);
        b[0] = Operand::<bf16>::reinterpret((both & 0xffffu32) << half_shift);
        b[1] = Operand::<bf16>::reinterpret((both >> 16) << half_shift);
        #[unroll]
        for step in 0..comptime!(value_run(blueprint).pairs / 2) {
            let mut a = Array::<Operand<bf16>>::new(4usize);
            #[unroll]
            for register in 0..4usize {
                let taken = tile.value(comptime!(2 * group + register / 2));
                a[register] = decode::<bf16>(
                    &taken,
                    tables,
                    comptime!(2 * step + register % 2),
                    comptime!(Side::Values),
                    blueprint,
                );
            }
            accumulate(&a, &b, sums, comptime!(2 * step));
        }
    }
}

/// Two tokens' look-ups swap halves, at one more instruction each, and no column is wasted.
///
/// `sums` is `[blocks, channels of the lane's run]`, for the two queries of its fragment column.
#[cube]
fn add_transposed(
    tile: &Tile,
    weights: &Array<Operand<bf16>>,
    tables: &Shared<[u32]>,
    sums: &mut Array<Results>,
    #[comptime] blueprint: Blueprint,
) {
    #[unroll]
    for step in 0..comptime!(blueprint.tile_tokens / 16) {
        #[unroll]
        for pair in 0..comptime!(value_run(blueprint).pairs) {
            let values = value_fragment(tile, tables, step, pair, blueprint);
            add_fragment(&values, weights, sums, step, pair, blueprint);
        }
    }
}

/// One pair of channels of each lane's run, for the `step`th 16 tokens of a tile.
#[cube]
pub(super) fn value_fragment(
    tile: &Tile,
    tables: &Shared<[u32]>,
    #[comptime] step: usize,
    #[comptime] pair: usize,
    #[comptime] blueprint: Blueprint,
) -> Array<Operand<bf16>> {
    let side = comptime!(Side::Values);
    let mut fragment = Array::<Operand<bf16>>::new(4usize);
    #[unroll]
    for half in 0..2usize {
        let index = comptime!(4 * step + 2 * half);
        let first = decode::<bf16>(&tile.value(index), tables, pair, side, blueprint);
        let second =
            decode::<bf16>(&tile.value(comptime!(index + 1)), tables, pair, side, blueprint);
        #[unroll]
        for channel in 0..2usize {
            let mut tokens = Operand::<bf16>::empty();
            tokens.insert(0usize, first.extract(channel));
            tokens.insert(1usize, second.extract(channel));
            fragment[2 * half + channel] = tokens;
        }
    }
    fragment
}

/// Adds a [`value_fragment`] to the sums of every block.
#[cube]
pub(super) fn add_fragment(
    values: &Array<Operand<bf16>>,
    weights: &Array<Operand<bf16>>,
    sums: &mut Array<Results>,
    #[comptime] step: usize,
    #[comptime] pair: usize,
    #[comptime] blueprint: Blueprint,
) {
    let pairs = comptime!(value_run(blueprint).pairs);
    let groups = comptime!(blueprint.tile_tokens / 8);
    #[unroll]
    for block in 0..comptime!(blocks(blueprint)) {
        let mut b = Array::<Operand<bf16>>::new(2usize);
        b[0] = weights[comptime!(block * groups + 2 * step)];
        b[1] = weights[comptime!(block * groups + 2 * step + 1)];
        accumulate(values, &b, sums, comptime!(2 * (block * pairs + pair)));
    }
}

/// Adds `a × b` to the two of `sums` from `first`.
#[cube]
pub(super) fn accumulate(
    a: &Array<Operand<bf16>>,
    b: &Array<Operand<bf16>>,
    sums: &mut Array<Results>,
    #[comptime] first: usize,
) {
    let mut c = Array::<Results>::new(2usize);
    c[0] = sums[first];
    c[1] = sums[first + 1];
    cmma::MmaDefinition::<bf16, bf16, f32>::new(16usize, 8usize, 16usize)
        .execute_inplace(a, b, &mut c);
    sums[first] = c[0];
    sums[first + 1] = c[1];
}
