//! The product of values and weights, with codes decoded into its operands.

use super::lanes::fragment_row;
use super::products::{accumulate, part_of};
use super::tables::{Operand, decode};
use super::tile::Tile;
use super::{Results, blocks, is_doubled, sums_per_block, value_run};
use crate::attention::blueprint::Blueprint;
use cubecl::prelude::*;
use half::bf16;
use turboquant_core::Side;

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
    let half_shift = fragment_row(comptime!(blueprint.geometry)) as u32 % 2 * 16;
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
            accumulate(&a, &b, sums, comptime!(2 * step), comptime!(blueprint.geometry));
        }
    }
}

/// Two tokens' look-ups swap halves, at one more instruction each, and no column is wasted.
///
/// On NVIDIA's cards `sums` is `[blocks, channels of the lane's run]`, for the two queries of its fragment column. Under
/// MFMA it is `[blocks, channels of a run, 2]`, for its own query and four runs.
#[cube]
fn add_transposed(
    tile: &Tile,
    weights: &Array<Operand<bf16>>,
    tables: &Shared<[u32]>,
    sums: &mut Array<Results>,
    #[comptime] blueprint: Blueprint,
) {
    #[unroll]
    for step in 0..comptime!(blueprint.tile_tokens / blueprint.geometry.depth()) {
        #[unroll]
        for pair in 0..comptime!(value_run(blueprint).pairs) {
            let values = value_fragment(tile, tables, step, pair, blueprint);
            add_fragment(&values, weights, sums, step, pair, blueprint);
        }
    }
}

/// One pair of channels of each lane's run, for a tile's `step`th product. Under MFMA each channel is an operand of its
/// own, and otherwise the two are the halves of one.
#[cube]
pub(super) fn value_fragment(
    tile: &Tile,
    tables: &Shared<[u32]>,
    #[comptime] step: usize,
    #[comptime] pair: usize,
    #[comptime] blueprint: Blueprint,
) -> Array<Operand<bf16>> {
    let (side, registers) = comptime!((Side::Values, blueprint.geometry.depth() / 8));
    let mut fragment = Array::<Operand<bf16>>::new(comptime!(2 * registers));
    #[unroll]
    for register in 0..registers {
        let index = comptime!(2 * (step * registers + register));
        let first = decode::<bf16>(&tile.value(index), tables, pair, side, blueprint);
        let second =
            decode::<bf16>(&tile.value(comptime!(index + 1)), tables, pair, side, blueprint);
        #[unroll]
        for channel in 0..2usize {
            let mut tokens = Operand::<bf16>::empty();
            tokens.insert(0usize, first.extract(channel));
            tokens.insert(1usize, second.extract(channel));
            let at = comptime!(if blueprint.geometry.is_mfma() {
                channel * registers + register
            } else {
                2 * register + channel
            });
            fragment[at] = tokens;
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
    let geometry = comptime!(blueprint.geometry);
    let (registers, operands) = comptime!((geometry.depth() / 8, geometry.rows() / 8));
    let each = comptime!(2 * registers / operands);
    #[unroll]
    for block in 0..comptime!(blocks(blueprint)) {
        let b = part_of::<bf16>(
            weights,
            comptime!(block * blueprint.tile_tokens / 8 + step * registers),
            registers,
        );
        #[unroll]
        for operand in 0..operands {
            let first =
                comptime!(block * sums_per_block(blueprint) + 2 * (pair * operands + operand));
            accumulate(
                &part_of::<bf16>(values, comptime!(operand * each), each),
                &b,
                sums,
                first,
                geometry,
            );
        }
    }
}

/// Under MFMA a lane has sums for its column's quarter of the channels. This is the `channel`th of those.
#[cube]
pub(super) fn sum_of_channel(
    sums: &Array<Results>,
    #[comptime] block: usize,
    #[comptime] channel: usize,
    #[comptime] blueprint: Blueprint,
) -> f32 {
    let channels = comptime!(2 * value_run(blueprint).pairs);
    let (run, within) = comptime!((channel / channels, channel % channels));
    sums[comptime!(block * sums_per_block(blueprint) + 2 * within + run / 2)]
        .extract(comptime!(run % 2))
}
