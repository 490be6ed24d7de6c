//! The product of values and weights, with codes decoded into its operands.

use super::lanes::fragment_row;
use super::products::{accumulate, operands_of, part_of};
use super::tables::Tables;
use super::tile::Tile;
use super::{Results, blocks, fma, is_doubled, nvidia, sums_per_block, value_run};
use crate::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::common::operands::Operand;
use cubecl::prelude::*;
use half::bf16;

/// Adds the tile's weighted values to `sums`. `weights` is `[blocks, tile_tokens / 8]`.
///
/// A look-up gives two channels of one token, but the two halves of an operand register are summed
/// together. Each of the two functions below deals with that in its own way.
#[cube]
pub(super) fn add_values(
    tile: &Tile,
    weights: &Array<u32>,
    tables: &Tables,
    sums: &mut Array<Results>,
    #[comptime] blueprint: Blueprint,
) {
    if comptime!(blueprint.geometry == Geometry::Fma) {
        fma::add_values(tile, weights, tables, sums, blueprint);
    } else if comptime!(is_doubled(blueprint)) {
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
    weights: &Array<u32>,
    tables: &Tables,
    sums: &mut Array<Results>,
    #[comptime] blueprint: Blueprint,
) {
    let half_shift = fragment_row(comptime!(blueprint.geometry)) as u32 % 2 * 16;
    #[unroll]
    for group in 0..comptime!(blueprint.tile_tokens / 8) {
        let both = weights[group];
        let mut b = Array::<Operand<bf16>>::new(2usize);
        #[unroll]
        for token in 0..2usize {
            b[token] =
                Operand::<bf16>::reinterpret(if comptime!(blueprint.geometry != Geometry::Mma) {
                    ((both >> comptime!(16 * token as u32)) & 0xffffu32) << half_shift
                } else {
                    let bytes = comptime!(0x10 + 0x22 * token as u32);
                    nvidia::permute(
                        both,
                        select(
                            half_shift == 0,
                            comptime!(0x4400 | bytes),
                            comptime!(bytes << 8 | 0x44),
                        ),
                    )
                });
        }
        #[unroll]
        for step in 0..comptime!(value_run(blueprint).pairs / 2) {
            let mut a = Array::<Operand<bf16>>::new(4usize);
            #[unroll]
            for register in 0..4usize {
                a[register] = tile.value_operand(
                    tables,
                    comptime!(2 * group + register / 2),
                    comptime!(2 * step + register % 2),
                );
            }
            accumulate::<bf16>(&a, &b, sums, comptime!(2 * step), comptime!(blueprint.geometry));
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
    weights: &Array<u32>,
    tables: &Tables,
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
fn value_fragment(
    tile: &Tile,
    tables: &Tables,
    #[comptime] step: usize,
    #[comptime] pair: usize,
    #[comptime] blueprint: Blueprint,
) -> Array<Operand<bf16>> {
    let registers = comptime!(blueprint.geometry.depth() / 8);
    let mut fragment = Array::<Operand<bf16>>::new(comptime!(2 * registers));
    #[unroll]
    for register in 0..registers {
        let index = comptime!(2 * (step * registers + register));
        let first = tile.value_operand(tables, index, pair);
        let second = tile.value_operand(tables, comptime!(index + 1), pair);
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
fn add_fragment(
    values: &Array<Operand<bf16>>,
    weights: &Array<u32>,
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
        let b = operands_of::<bf16>(
            weights,
            comptime!(block * blueprint.tile_tokens / 8 + step * registers),
            registers,
        );
        #[unroll]
        for operand in 0..operands {
            let first =
                comptime!(block * sums_per_block(blueprint) + 2 * (pair * operands + operand));
            accumulate::<bf16>(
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
