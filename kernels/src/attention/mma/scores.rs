//! The product of queries and keys, with codes decoded into its operands.

use super::lanes::{
    columns_max, fragment_column, operand_row, own_row, own_share, shares, shuffle,
};
use super::products::{accumulate, operands_of, part_of, zeros};
use super::tables::Tables;
use super::tile::Tile;
use super::{block_rows, blocks, key_run, own_rows, scores_per_row};
use crate::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::common::operands::{Operand, operand};
use crate::common::{Quad, largest_of};
use cubecl::prelude::*;
use half::f16;
use turboquant_core::Side;

/// It is empty in the geometry that reads the queries from shared memory.
#[derive(CubeType)]
pub(super) struct QueryOperands {
    /// `[blocks, pairs of the lane's run]`.
    registers: Array<u32>,
    /// What each of the lane's own rows was divided by, to bring it into the range of f16.
    sizes: Array<f32>,
}

#[cube]
impl QueryOperands {
    pub fn new(rotated: &Shared<[Quad]>, #[comptime] blueprint: Blueprint) -> QueryOperands {
        let (geometry, blocks, quads) =
            comptime!((blueprint.geometry, blocks(blueprint), key_run(blueprint).pairs / 2));
        let mut registers = Array::<u32>::new(comptime!(2 * blocks * quads));
        let mut sizes = Array::<f32>::new(comptime!(own_rows(blueprint)));
        #[unroll]
        for block in 0..comptime!(if geometry == Geometry::Fma { 0 } else { blocks }) {
            let (run, size) = run_in_range(rotated, block, blueprint);
            #[unroll]
            for pair in 0..comptime!(2 * quads) {
                registers[2 * block * quads + pair] = run[pair];
            }
            #[unroll]
            for row in comptime!(2 * block)..comptime!(own_rows(blueprint).min(2 * block + 2)) {
                let lane = own_row(row, blueprint) * comptime!(32 / block_rows(blueprint));
                sizes[row] = if comptime!(geometry.is_mfma()) {
                    size
                } else {
                    shuffle::<f32>(size, lane as u32, geometry)
                };
            }
        }
        QueryOperands { registers, sizes }
    }
}

/// This lane's run of a block's query in f16, and what that query was divided by.
#[cube]
pub(super) fn run_in_range(
    rotated: &Shared<[Quad]>,
    #[comptime] block: usize,
    #[comptime] blueprint: Blueprint,
) -> (Array<u32>, f32) {
    let (geometry, quads) = comptime!((blueprint.geometry, key_run(blueprint).pairs / 2));
    let first_quad = (4 * operand_row(block, blueprint) + fragment_column(geometry)) * quads;
    let mut largest = Quad::new(1.0e-30f32);
    #[unroll]
    for quad in 0..quads {
        largest = max(largest, rotated[first_quad + quad].abs());
    }
    let size = columns_max(largest_of(largest), geometry);
    let gain = Quad::new(1.0f32 / size);
    let mut run = Array::<u32>::new(comptime!(2 * quads));
    #[unroll]
    for pair in 0..comptime!(2 * quads) {
        let quad = rotated[first_quad + pair / 2] * gain;
        run[pair] = u32::reinterpret(operand::<f16>(
            quad.extract(comptime!(pair % 2 * 2)),
            quad.extract(comptime!(pair % 2 * 2 + 1)),
        ));
    }
    (run, size)
}

/// This lane's scores for a tile, `[own_rows, scores_per_row]`, without the keys' scales.
#[cube]
pub(super) fn scores(
    tile: &Tile,
    queries: &QueryOperands,
    tables: &Tables,
    #[comptime] blueprint: Blueprint,
) -> Array<f32> {
    let mut scores = Array::<f32>::new(comptime!(own_rows(blueprint) * scores_per_row(blueprint)));
    #[unroll]
    for sixteen in 0..comptime!(blueprint.tile_tokens / 16) {
        if comptime!(blueprint.geometry.is_mfma()) {
            score_by_mfma(tile, queries, tables, &mut scores, sixteen, blueprint);
        } else {
            score_by_mma(tile, queries, tables, &mut scores, sixteen, blueprint);
        }
    }
    scores
}

/// Of a tile's `group`th 16 tokens.
#[cube]
fn score_by_mfma(
    tile: &Tile,
    queries: &QueryOperands,
    tables: &Tables,
    scores: &mut Array<f32>,
    #[comptime] group: usize,
    #[comptime] blueprint: Blueprint,
) {
    let (registers, shares) = comptime!((blueprint.geometry.depth() / 8, shares(blueprint)));
    let key = key_operands(tile, tables, group, blueprint);
    let mut results = zeros(2usize);
    #[unroll]
    for product in 0..comptime!(key_run(blueprint).pairs / registers) {
        accumulate::<f16>(
            &part_of::<f16>(&key, comptime!(product * registers), registers),
            &operands_of::<f16>(&queries.registers, comptime!(product * registers), registers),
            &mut results,
            0usize,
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
            score = select(comptime!(share == 0) || own_share(blueprint) == share, result, score);
        }
        scores[comptime!(group * 4 / shares + index)] = score * queries.sizes[0];
    }
}

/// The same, where those are two groups.
#[cube]
fn score_by_mma(
    tile: &Tile,
    queries: &QueryOperands,
    tables: &Tables,
    scores: &mut Array<f32>,
    #[comptime] sixteen: usize,
    #[comptime] blueprint: Blueprint,
) {
    let (pairs, blocks) = comptime!((key_run(blueprint).pairs, blocks(blueprint)));
    let upper = key_operands(tile, tables, comptime!(2 * sixteen), blueprint);
    let lower = key_operands(tile, tables, comptime!(2 * sixteen + 1), blueprint);
    // A lone chain of products would wait for each in turn.
    let chains = comptime!(if blocks == 1 && blueprint.tile_tokens == 16 { 2usize } else { 1 });
    let mut results = zeros(comptime!(2 * blocks * chains));
    #[unroll]
    for step in 0..comptime!(pairs / 2) {
        let mut keys = Array::<Operand<f16>>::new(4usize);
        #[unroll]
        for pair in 0..2usize {
            keys[2 * pair] = upper[2 * step + pair];
            keys[2 * pair + 1] = lower[2 * step + pair];
        }
        #[unroll]
        for block in 0..blocks {
            let query =
                operands_of::<f16>(&queries.registers, comptime!(block * pairs + 2 * step), 2usize);
            accumulate::<f16>(
                &keys,
                &query,
                &mut results,
                comptime!(2 * (block + step % chains)),
                comptime!(blueprint.geometry),
            );
        }
    }
    #[unroll]
    for index in 0..comptime!(2 * own_rows(blueprint)) {
        let (row, group) = comptime!((index / 2, index % 2));
        let mut both = results[comptime!(row / 2 * 2 + group)];
        if comptime!(chains == 2) {
            both += results[2 + group];
        }
        scores[comptime!(row * scores_per_row(blueprint) + 2 * sixteen + group)] =
            both.extract(comptime!(row % 2)) * queries.sizes[row];
    }
}

/// This lane's run of its key in a group of a tile's tokens, decoded.
#[cube]
fn key_operands(
    tile: &Tile,
    tables: &Tables,
    #[comptime] group: usize,
    #[comptime] blueprint: Blueprint,
) -> Array<Operand<f16>> {
    let pairs = comptime!(key_run(blueprint).pairs);
    let taken = tile.key(group);
    let mut key = Array::<Operand<f16>>::new(pairs);
    #[unroll]
    for pair in 0..pairs {
        key[pair] = tables.decode::<f16>(&taken, pair, comptime!(Side::Keys));
    }
    key
}
