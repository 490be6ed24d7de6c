//! The loop over tiles, where each plane multiplies its own rows by fragments that it loads from shared memory.

use super::fragments::result_of;
use super::logits::Logits;
use super::queries;
use super::ring::Ring;
use super::slab::Tiles;
use super::softmax::Softmax;
use super::tiling::Tiling;
use crate::async_copy::Words;
use crate::attention::mma::Results;
use crate::attention::mma::products::{add_product, part_of, zeros};
use crate::attention::work::{Call, Work};
use crate::common::operands::Operand;
use crate::common::tokens::Strided;
use cubecl::prelude::*;
use half::f16;
use turboquant_core::Side;

#[cube]
pub(super) fn add_tiles<E: Float, N: Size>(
    given: &Strided<E, N>,
    pool: &[Vector<u32, Const<2>>],
    staged: &[Words],
    tiles: &Tiles,
    call: &Call,
    work: &Work,
    softmax: &mut Softmax,
    #[comptime] tiling: Tiling,
) {
    let (shape, units) = comptime!((tiling.tile, tiling.units));
    let mut ring = Ring::new(staged, tiles, tiling);
    let (registers, factors) = queries::load(given, call, work, tiling);
    // Where the registers have no room for the queries, each unit reads its own again for each tile.
    let mut shared = Sequence::<Shared<[Words]>>::new();
    #[unroll]
    for fragment in 0..comptime!(tiling.query_quads() / units) {
        let mut of_units = Shared::<[Words]>::new_slice(units);
        let mut words = Words::empty();
        #[unroll]
        for register in 0..4usize {
            words.insert(register, u32::reinterpret(registers[4 * fragment + register]));
        }
        of_units[UNIT_POS as usize] = words;
        shared.push(of_units);
    }
    let mut logits = Logits::new(factors, staged, tiles, call, work, tiling);

    for tile in 0..tiles.count {
        logits.advance(given, pool, staged, tiles, call, work, tile);
        let first = ring.advance(staged, tiles, tile)
            + UNIT_POS_X as usize % comptime!(shape.geometry.lanes());

        let (side, steps) = comptime!((Side::Keys, shape.steps(Side::Keys)));
        let mut scores = zeros(comptime!(2 * shape.groups(side) * tiling.own_rows()));
        #[unroll]
        for step in 0..steps {
            let mut rows = Sequence::<Array<Operand<f16>>>::new();
            #[unroll]
            for block in 0..comptime!(tiling.blocks) {
                let fragment = comptime!(block * steps + step);
                if comptime!(tiling.shares_queries()) {
                    rows.push(unpack(shared.index(fragment)[UNIT_POS as usize]));
                } else {
                    rows.push(part_of::<f16>(&registers, comptime!(4 * fragment), 4usize));
                }
            }
            add_step(&rows, &ring.slots, first, &mut scores, step, side, tiling);
        }

        logits.weigh(call, work, &mut scores, softmax);
        let weights = softmax.operands(&scores);

        let (side, steps) = comptime!((Side::Values, shape.steps(Side::Values)));
        #[unroll]
        for step in 0..steps {
            let mut rows = Sequence::<Array<Operand<f16>>>::new();
            #[unroll]
            for block in 0..comptime!(tiling.blocks) {
                rows.push(part_of::<f16>(&weights, comptime!(4 * (block * steps + step)), 4usize));
            }
            add_step(&rows, &ring.slots, first, &mut softmax.sums, step, side, tiling);
        }
    }
    logits.end(softmax);
}

/// Multiplies each block's fragment by those of one `step` of a side. The lane's first quad of the tile is `first`.
#[cube]
fn add_step(
    rows: &Sequence<Array<Operand<f16>>>,
    slots: &Shared<[Words]>,
    first: usize,
    results: &mut Array<Results>,
    #[comptime] step: usize,
    #[comptime] side: Side,
    #[comptime] tiling: Tiling,
) {
    let (geometry, groups) = comptime!((tiling.tile.geometry, tiling.tile.groups(side)));
    #[unroll]
    for group in 0..groups {
        let others = unpack(
            slots[first
                + comptime!(
                    tiling.tile.side_start(side) + (step * groups + group) * geometry.lanes()
                )],
        );
        #[unroll]
        for block in 0..comptime!(tiling.blocks) {
            let result =
                comptime!(result_of(geometry, groups, block * geometry.own_rows(), group, 0));
            add_product::<f16>(rows.index(block), &others, results, result, geometry);
        }
    }
}

#[cube]
fn unpack(words: Words) -> Array<Operand<f16>> {
    let mut fragment = Array::<Operand<f16>>::new(4usize);
    #[unroll]
    for register in 0..4usize {
        fragment[register] = Operand::<f16>::reinterpret(words.extract(register));
    }
    fragment
}
