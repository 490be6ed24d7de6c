//! Both products in f32 arithmetic, for planes that have shuffles but no matrix instruction that we know.
//!
//! Keys, scores and values are in the lanes where NVIDIA's geometry has them, for four rows. A lane multiplies its own runs by
//! all four, and the lanes of a fragment row then add theirs up. In a lane of column `c`, the `i`th is for row `i ^ c`, so
//! that all lanes send the same register.

use super::lanes::{fragment_column, shuffle};
use super::tables::Tables;
use super::tile::Tile;
use super::{Results, key_run, scores_per_row, value_run};
use crate::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::attention::queries::add_dot;
use crate::common::Quad;
use cubecl::prelude::*;
use turboquant_core::Side;

/// This lane's scores for a tile, from queries whose four runs are interleaved.
#[cube]
pub(super) fn scores(
    tile: &Tile,
    queries: &Shared<[Quad]>,
    tables: &Tables,
    #[comptime] blueprint: Blueprint,
) -> Array<f32> {
    let (groups, column) =
        (comptime!(scores_per_row(blueprint)), fragment_column(comptime!(Geometry::Fma)));
    let mut dots = Array::<f32>::new(comptime!(4 * groups));
    #[unroll]
    for index in 0..comptime!(4 * groups) {
        dots[index] = 0.0f32;
    }
    #[unroll]
    for quad in 0..comptime!(key_run(blueprint).pairs / 2) {
        let mut rows = Array::<Quad>::new(4usize);
        #[unroll]
        for row in 0..4usize {
            rows[row] = queries
                [(row ^ column) * comptime!(blueprint.spec.keys.quads()) + column + 4 * quad];
        }
        #[unroll]
        for group in 0..groups {
            let (taken, mut key) = (tile.key(group), Quad::empty());
            #[unroll]
            for half in 0..2usize {
                let pair = tables.pair(&taken, comptime!(2 * quad + half), comptime!(Side::Keys));
                key.insert(comptime!(2 * half), pair.extract(0usize));
                key.insert(comptime!(2 * half + 1), pair.extract(1usize));
            }
            #[unroll]
            for row in 0..4usize {
                dots[4 * group + row] = add_dot(dots[4 * group + row], rows[row], key);
            }
        }
    }
    let mut scores = Array::<f32>::new(groups);
    #[unroll]
    for group in 0..groups {
        scores[group] = of_own_row(
            dots[4 * group],
            dots[4 * group + 1],
            dots[4 * group + 2],
            dots[4 * group + 3],
        );
    }
    scores
}

/// Adds the tile's weighted values to `sums`, `[rows, pairs of the lane's run]`. `weights` has the f32 of each of the lane's scores.
#[cube]
pub(super) fn add_values(
    tile: &Tile,
    weights: &Array<u32>,
    tables: &Tables,
    sums: &mut Array<Results>,
    #[comptime] blueprint: Blueprint,
) {
    let (geometry, pairs) = comptime!((Geometry::Fma, value_run(blueprint).pairs));
    let column = fragment_column(geometry) as u32;
    #[unroll]
    for index in 0..comptime!(blueprint.tile_tokens / 4) {
        let mut of_rows = Array::<f32>::new(4usize);
        #[unroll]
        for row in 0..4usize {
            let lane =
                8 * column + comptime!((index % 2 * 4) as u32) + (comptime!(row as u32) ^ column);
            of_rows[row] = f32::reinterpret(shuffle::<u32>(weights[index / 2], lane, geometry));
        }
        let taken = tile.value(index);
        #[unroll]
        for pair in 0..pairs {
            let channels = tables.pair(&taken, pair, comptime!(Side::Values));
            #[unroll]
            for row in 0..4usize {
                sums[row * pairs + pair] =
                    fma(channels, Results::new(of_rows[row]), sums[row * pairs + pair]);
            }
        }
    }
}

/// Multiplies each row's sums by the `factor` of the lanes whose own row it is.
#[cube]
pub(super) fn rescale(sums: &mut Array<Results>, factor: f32, #[comptime] blueprint: Blueprint) {
    let pairs = comptime!(value_run(blueprint).pairs);
    #[unroll]
    for row in 0..4usize {
        let factors = Results::new(of_column(factor, comptime!(row as u32)));
        #[unroll]
        for pair in 0..pairs {
            sums[row * pairs + pair] *= factors;
        }
    }
}

/// Leaves the whole sums of the lane's own row first in `sums`.
#[cube]
pub(super) fn gather(sums: &mut Array<Results>, #[comptime] blueprint: Blueprint) {
    let pairs = comptime!(value_run(blueprint).pairs);
    #[unroll]
    for pair in 0..pairs {
        let mut both = Results::empty();
        #[unroll]
        for half in 0..2usize {
            let (first, second) = (sums[pair].extract(half), sums[pairs + pair].extract(half));
            both.insert(
                half,
                of_own_row(
                    first,
                    second,
                    sums[2 * pairs + pair].extract(half),
                    sums[3 * pairs + pair].extract(half),
                ),
            );
        }
        sums[pair] = both;
    }
}

#[cube]
fn of_own_row(first: f32, second: f32, third: f32, fourth: f32) -> f32 {
    first + of_column(second, 1u32) + of_column(third + of_column(fourth, 1u32), 2u32)
}

/// From the lane of this fragment row whose column differs by these `bits`.
#[cube]
fn of_column(value: f32, #[comptime] bits: u32) -> f32 {
    if comptime!(bits == 0) { value } else { plane_shuffle_xor(value, bits) }
}
