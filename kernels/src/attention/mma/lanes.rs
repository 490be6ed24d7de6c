//! Which lane has what, and how the lanes of a plane reach one another.

use super::{amd, block_rows, is_doubled, nvidia};
use crate::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::common::opaque;
use cubecl::prelude::*;

/// Lanes of a fragment column that have the same query, and take its tokens in turn. Under MFMA the softmax is most of
/// the vector ALU's work, so no two lanes may do the same.
pub(super) fn shares(blueprint: Blueprint) -> usize {
    if blueprint.geometry.is_mfma() { 16 / block_rows(blueprint) } else { 1 }
}

/// The bits in which the numbers of a query's lanes differ.
fn bits_of_row(blueprint: Blueprint) -> Vec<u32> {
    let apart = if blueprint.geometry.is_mfma() { vec![16, 32] } else { vec![4, 8, 16] };
    apart.into_iter().chain((0..shares(blueprint).ilog2()).map(|bit| 1 << bit)).collect()
}

#[cube]
pub(super) fn fragment_row(#[comptime] geometry: Geometry) -> usize {
    if comptime!(geometry.is_mfma()) { UNIT_POS_X as usize % 16 } else { UNIT_POS_X as usize / 4 }
}

#[cube]
pub(super) fn fragment_column(#[comptime] geometry: Geometry) -> usize {
    if comptime!(geometry.is_mfma()) { UNIT_POS_X as usize / 16 } else { UNIT_POS_X as usize % 4 }
}

/// The `index`th query row whose scores and sums this lane gets.
#[cube]
pub(super) fn own_row(#[comptime] index: usize, #[comptime] blueprint: Blueprint) -> usize {
    let column = fragment_column(comptime!(blueprint.geometry));
    if comptime!(blueprint.geometry.is_mfma()) {
        operand_row(0usize, blueprint)
    } else if comptime!(is_doubled(blueprint)) {
        column
    } else {
        comptime!(index / 2 * 8 + index % 2) + 2 * column
    }
}

/// The query row of a block that this lane supplies a run of.
#[cube]
pub(super) fn operand_row(#[comptime] block: usize, #[comptime] blueprint: Blueprint) -> usize {
    let rows = comptime!(blueprint.geometry.rows());
    rows * block
        + fragment_row(comptime!(blueprint.geometry)) / comptime!(rows / block_rows(blueprint))
}

/// Which of its query's [`shares`] this lane has.
#[cube]
pub(super) fn own_share(#[comptime] blueprint: Blueprint) -> usize {
    UNIT_POS_X as usize % comptime!(shares(blueprint))
}

/// It holds in one lane of each query.
#[cube]
pub(super) fn is_first_of_row(#[comptime] blueprint: Blueprint) -> bool {
    if comptime!(blueprint.geometry.is_mfma()) {
        UNIT_POS_X < 16 && own_share(blueprint) == 0
    } else {
        UNIT_POS_X < 4
    }
}

/// The plane's place in its cube, where the compiler can see that its lanes all take the same branches.
#[cube]
pub(super) fn own_plane(#[comptime] geometry: Geometry) -> u32 {
    if comptime!(geometry == Geometry::Mma) {
        plane_broadcast(UNIT_POS_Y, 0u32)
    } else {
        uniform(UNIT_POS_Y, geometry)
    }
}

/// This unit's. Two tiers leave no register for what the queries' rotation made of it, so there it is read anew.
#[cube]
pub(super) fn lane_at_end(#[comptime] blueprint: Blueprint) -> u32 {
    if comptime!(blueprint.spec.layout.old_age().is_some()) {
        opaque(UNIT_POS_X as usize) as u32
    } else {
        UNIT_POS_X
    }
}

/// A value that is the same in every lane.
#[cube]
pub(super) fn uniform(value: u32, #[comptime] geometry: Geometry) -> u32 {
    if comptime!(geometry.is_mfma()) { amd::first_lane(value) } else { value }
}

/// The value of another lane. In a plane of 32, only the low five bits of its number count.
#[cube]
pub(super) fn shuffle<T: Scalar>(value: T, lane: u32, #[comptime] geometry: Geometry) -> T {
    if comptime!(geometry == Geometry::Mma) {
        T::reinterpret(nvidia::shuffle(u32::reinterpret(value), lane))
    } else if comptime!(geometry == Geometry::EmulatedMma) {
        plane_shuffle(value, UNIT_POS_Y % 2 * 32 + lane % 32)
    } else if comptime!(geometry == Geometry::Fma) {
        // WGSL has no lane number in a cube of two dimensions.
        plane_shuffle(value, (UNIT_POS % PLANE_DIM / 32 * 32) | (lane % 32))
    } else if comptime!(geometry == Geometry::Cooperative) {
        plane_shuffle(value, lane % 32)
    } else {
        plane_shuffle(value, lane)
    }
}

#[cube]
pub(super) fn in_every_lane(holds: bool, #[comptime] geometry: Geometry) -> bool {
    if comptime!(geometry == Geometry::EmulatedMma) {
        let halves = plane_ballot(holds);
        select(UNIT_POS_Y % 2 == 0, halves.extract(0usize), halves.extract(1usize))
            == 0xffff_ffffu32
    } else {
        plane_all(holds)
    }
}

/// The sum over the lanes that have parts of a query's row.
#[cube]
pub(super) fn row_sum(value: f32, #[comptime] blueprint: Blueprint) -> f32 {
    let mut sum = value;
    #[unroll]
    for round in 0..comptime!(bits_of_row(blueprint).len()) {
        sum += plane_shuffle_xor(sum, comptime!(bits_of_row(blueprint)[round]));
    }
    sum
}

/// The largest over them.
#[cube]
pub(super) fn row_max(value: f32, #[comptime] blueprint: Blueprint) -> f32 {
    let mut largest = value;
    #[unroll]
    for round in 0..comptime!(bits_of_row(blueprint).len()) {
        largest =
            max(largest, plane_shuffle_xor(largest, comptime!(bits_of_row(blueprint)[round])));
    }
    largest
}

/// The sum over the lanes that share the tokens of a query and a column.
#[cube]
pub(super) fn sum_of_shares(value: f32, #[comptime] blueprint: Blueprint) -> f32 {
    let mut sum = value;
    #[unroll]
    for bit in 0..comptime!(shares(blueprint).ilog2()) {
        sum += plane_shuffle_xor(sum, comptime!(1u32 << bit));
    }
    sum
}

/// The largest over the four lanes of a fragment row.
#[cube]
pub(super) fn columns_max(value: f32, #[comptime] geometry: Geometry) -> f32 {
    let near = comptime!(if geometry.is_mfma() { 16u32 } else { 1 });
    let pair = max(value, plane_shuffle_xor(value, near));
    max(pair, plane_shuffle_xor(pair, comptime!(2 * near)))
}

/// The sum over them.
#[cube]
pub(super) fn columns_sum(value: f32, #[comptime] geometry: Geometry) -> f32 {
    let near = comptime!(if geometry.is_mfma() { 16u32 } else { 1 });
    let pair = value + plane_shuffle_xor(value, near);
    pair + plane_shuffle_xor(pair, comptime!(2 * near))
}
