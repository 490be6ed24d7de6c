//! One way to say a product on either vendor's cards.
//!
//! A block of 16 query rows is multiplied by a group of 16 *others*: tokens for the scores, and channels for the output.
//! A fragment of either operand is four registers of each lane, two *halves* of four terms each. On NVIDIA's cards a lane
//! has two rows or others, one in each half. Under MFMA it has one, and the fragment is twice as deep.
//!
//! For each of its rows, a lane of column `c` gets the results of others `4c` to `4c + 3`, and supplies the same terms of
//! each 16. So a result's index is also that of the register which takes it to the next product.

use crate::Geometry;
use crate::attention::mma::lanes::{fragment_column, fragment_row};
use crate::common::Quad;
use cubecl::prelude::*;

/// Of the lane's results for blocks of so many `groups`, the one that has a `pair` of its quad for one of its rows.
pub(super) fn result_of(
    geometry: Geometry,
    groups: usize,
    row: usize,
    group: usize,
    pair: usize,
) -> usize {
    let rows = geometry.own_rows();
    (2 * (row / rows * groups + group) + pair) * rows + row % rows
}

/// Which of the lane's rows a `half` of a block's fragment has.
pub(super) fn row_of_half(geometry: Geometry, block: usize, half: usize) -> usize {
    block * geometry.own_rows() + half % geometry.own_rows()
}

/// The plane's row that is the lane's `index`th.
#[cube]
pub(super) fn plane_row(#[comptime] index: usize, #[comptime] geometry: Geometry) -> usize {
    comptime!(index * geometry.rows()) + fragment_row(geometry)
}

/// The other of its group that a `half` of a fragment has.
#[cube]
pub(super) fn other_of_half(#[comptime] half: usize, #[comptime] geometry: Geometry) -> usize {
    let row = fragment_row(geometry);
    if comptime!(geometry.is_mfma()) { row } else { row / 2 * 4 + row % 2 + comptime!(2 * half) }
}

/// The quad of terms that a `half` of the `step`th fragment has.
#[cube]
pub(super) fn quad_of_half(
    step: usize,
    #[comptime] half: usize,
    #[comptime] geometry: Geometry,
) -> usize {
    let within = comptime!(if geometry.is_mfma() { 4 * half } else { 0 });
    step * comptime!(geometry.fragment_depth() / 4) + within + fragment_column(geometry)
}

/// The biased exponent of the power of two that numbers up to `largest` are divided by, to be at the top of f16's range. A
/// bf16 then stays exact.
#[cube]
pub(super) fn f16_exponent(largest: f32) -> u32 {
    min(max(u32::reinterpret(largest) >> 23, 15u32), 254u32) - 14
}

/// Of a biased exponent.
#[cube]
pub(super) fn power_of_two(exponent: u32) -> f32 {
    f32::reinterpret(exponent << 23)
}

#[cube]
pub(super) fn inverse_power_of_two(exponent: u32) -> f32 {
    power_of_two(254u32 - exponent)
}

/// From the quad that has it. Indexing would take the quad through memory.
#[cube]
pub(super) fn channel_of(quad: Quad, channel: usize) -> f32 {
    let is_odd = channel % 2 == 1;
    let low = select(is_odd, quad.extract(1usize), quad.extract(0usize));
    select(channel % 4 < 2, low, select(is_odd, quad.extract(3usize), quad.extract(2usize)))
}
