//! The two matrix products, with codes decoded into their operands.

use super::softmax::row_max;
use super::tables::{Operand, decode, operand};
use super::tile::Tile;
use super::{
    Results, blocks, fragment_column, fragment_row, is_doubled, key_run, own_row, value_run,
};
use crate::attention::plan::Blueprint;
use crate::common::Quad;
use cubecl::prelude::*;
use half::{bf16, f16};
use turboquant_core::Side;

/// The A operands of the scores.
///
/// A product takes one quad of each lane's channels. With two blocks of rows, the upper and lower
/// halves of a fragment hold that quad for each block. With one block they hold two successive
/// quads instead, and the fragment serves two products, each of which keeps half of its result.
#[derive(CubeType)]
pub(super) struct QueryOperands {
    /// Four to a fragment.
    registers: Array<Operand<f16>>,
    /// What the lane's row in each block was divided by, to bring it into the range of f16.
    sizes: Array<f32>,
}

#[cube]
impl QueryOperands {
    pub fn new(rotated: &Shared<[Quad]>, #[comptime] blueprint: Blueprint) -> QueryOperands {
        let quads = comptime!(blueprint.spec.keys.quads());
        let blocks = comptime!(blocks(blueprint));
        let steps = comptime!(quads / 4);
        let mut registers = Array::<Operand<f16>>::new(comptime!(2 * blocks * steps));
        let mut sizes = Array::<f32>::new(blocks);
        #[unroll]
        for block in 0..blocks {
            let first_quad = own_row(block, blueprint) * quads + fragment_column() * steps;
            let mut largest = Quad::new(1.0e-30f32);
            #[unroll]
            for step in 0..steps {
                largest = max(largest, rotated[first_quad + step].abs());
            }
            let low = max(largest.extract(0usize), largest.extract(1usize));
            sizes[block] = row_max(max(low, max(largest.extract(2usize), largest.extract(3usize))));
            let gain = Quad::new(1.0f32 / sizes[block]);
            #[unroll]
            for step in 0..steps {
                let quad = rotated[first_quad + step] * gain;
                let half = comptime!(step * blocks + block);
                let first = comptime!(half / 2 * 4 + half % 2);
                registers[first] = operand::<f16>(quad.extract(0usize), quad.extract(1usize));
                registers[first + 2] = operand::<f16>(quad.extract(2usize), quad.extract(3usize));
            }
        }
        QueryOperands { registers, sizes }
    }
}

/// This lane's scores, without the keys' scales: `[blocks, tile_tokens / 4]`.
#[cube]
pub(super) fn scores(
    tile: &Tile,
    queries: &QueryOperands,
    tables: &Shared<[u32]>,
    #[comptime] blueprint: Blueprint,
) -> Array<f32> {
    let mma = cmma::MmaDefinition::<f16, f16, f32>::new(16usize, 8usize, 16usize);
    let blocks = comptime!(blocks(blueprint));
    let per_block = comptime!(blueprint.tile_tokens / 4);
    let mut scores = Array::<f32>::new(comptime!(blocks * per_block));
    #[unroll]
    for group in 0..comptime!(blueprint.tile_tokens / 8) {
        let taken = tile.key(group);
        let mut upper = zero_results();
        let mut lower = zero_results();
        #[unroll]
        for step in 0..comptime!(key_run(blueprint.spec).pairs / 2) {
            let mut a = Array::<Operand<f16>>::new(4usize);
            let mut b = Array::<Operand<f16>>::new(2usize);
            #[unroll]
            for register in 0..4usize {
                a[register] = queries.registers[comptime!(step * blocks / 2 * 4 + register)];
            }
            #[unroll]
            for half in 0..2usize {
                b[half] = decode::<f16>(
                    &taken,
                    tables,
                    comptime!(2 * step + half),
                    comptime!(Side::Keys),
                    blueprint,
                );
            }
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
        for index in 0..comptime!(2 * blocks) {
            let block = comptime!(index / 2);
            scores[comptime!(block * per_block + 2 * group + index % 2)] =
                upper[block].extract(comptime!(index % 2)) * queries.sizes[block];
        }
    }
    scores
}

#[cube]
fn zero_results() -> Array<Results> {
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
        for step in 0..comptime!(value_run(blueprint.spec).pairs / 2) {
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
    let side = comptime!(Side::Values);
    let pairs = comptime!(value_run(blueprint.spec).pairs);
    let groups = comptime!(blueprint.tile_tokens / 8);
    #[unroll]
    for step in 0..comptime!(groups / 2) {
        #[unroll]
        for pair in 0..pairs {
            let mut a = Array::<Operand<bf16>>::new(4usize);
            #[unroll]
            for half in 0..2usize {
                let index = comptime!(4 * step + 2 * half);
                let first = decode::<bf16>(&tile.value(index), tables, pair, side, blueprint);
                let second = decode::<bf16>(
                    &tile.value(comptime!(index + 1)),
                    tables,
                    pair,
                    side,
                    blueprint,
                );
                #[unroll]
                for channel in 0..2usize {
                    let mut tokens = Operand::<bf16>::empty();
                    tokens.insert(0usize, first.extract(channel));
                    tokens.insert(1usize, second.extract(channel));
                    a[2 * half + channel] = tokens;
                }
            }
            #[unroll]
            for block in 0..comptime!(blocks(blueprint)) {
                let mut b = Array::<Operand<bf16>>::new(2usize);
                b[0] = weights[comptime!(block * groups + 2 * step)];
                b[1] = weights[comptime!(block * groups + 2 * step + 1)];
                accumulate(&a, &b, sums, comptime!(2 * (block * pairs + pair)));
            }
        }
    }
}

/// Adds `a × b` to the two of `sums` from `first`.
#[cube]
fn accumulate(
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
