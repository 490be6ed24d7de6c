//! The output of a tile: a unit takes [`VALUE_PAIRS`] pairs of channels, and a slice of the tokens.

use super::ahead::Ahead;
use super::{VALUE_PAIRS, value_run, value_slices, value_steps, value_units};
use crate::attention::blueprint::Blueprint;
use crate::common::Quad;
use crate::common::codes::{code_of, read_run};
use crate::common::decoder::{Decoder, decode_pair};
use cubecl::prelude::*;
use turboquant_core::Side;

/// Whether every unit has a token in every step. There is then no branch to keep the steps from overlapping.
fn is_even(blueprint: Blueprint) -> bool {
    value_steps(blueprint) * blueprint.units == blueprint.tile_tokens * value_units(blueprint.spec)
        && blueprint.units.is_multiple_of(value_units(blueprint.spec))
}

/// The token of a tile whose value this unit takes in `step`. It is past the tile for a unit that
/// takes none.
#[cube]
fn value_token(step: usize, #[comptime] blueprint: Blueprint) -> usize {
    let slices = comptime!(value_slices(blueprint));
    let slice = UNIT_POS as usize / comptime!(value_units(blueprint.spec));
    if comptime!(is_even(blueprint)) {
        step * slices + slice % slices
    } else {
        select(slice < slices, step * slices + slice, comptime!(blueprint.tile_tokens))
    }
}

/// Starts loading this unit's part of the tile at `first_row` of a block, unless its values may be skipped.
#[cube]
pub(super) fn load_values<V: Size>(
    codes: &[Vector<u32, V>],
    block: usize,
    first_row: usize,
    #[comptime] blueprint: Blueprint,
) -> Ahead {
    let wanted = comptime!(if blueprint.sparse { 0 } else { value_steps(blueprint) });
    let mut ahead = Ahead::new(comptime!(value_run(blueprint)), wanted, 1usize, blueprint);
    #[unroll]
    for step in 0..ahead.runs {
        let token = min(value_token(step, blueprint), comptime!(blueprint.tile_tokens - 1));
        ahead.load(
            codes,
            block,
            first_row + token,
            UNIT_POS as usize % comptime!(value_units(blueprint.spec)),
            step,
        );
    }
    ahead
}

/// Adds this unit's channels of its slice of a tile's values to `sums`, `[channels, row_quads]`.
#[cube]
pub(super) fn add_values<V: Size>(
    codes: &[Vector<u32, V>],
    ahead: &Ahead,
    tables: &Shared<[u32]>,
    weights: &Shared<[Quad]>,
    sums: &mut Array<Quad>,
    block: usize,
    first_row: usize,
    #[comptime] blueprint: Blueprint,
) {
    let tile = comptime!(blueprint.tile_tokens);
    let run = comptime!(value_run(blueprint));
    let column = UNIT_POS as usize % comptime!(value_units(blueprint.spec));
    #[unroll]
    for step in 0..ahead.runs {
        let token = value_token(step, blueprint);
        if comptime!(is_even(blueprint)) || token < tile {
            add_value(&ahead.take(column, step), tables, weights, sums, token, blueprint);
        }
    }
    for step in ahead.runs..comptime!(value_steps(blueprint)) {
        let token = value_token(step, blueprint);
        if comptime!(is_even(blueprint)) || token < tile {
            let taken = read_run(codes, block, first_row + token, column, run);
            add_value(&taken, tables, weights, sums, token, blueprint);
        }
    }
}

#[cube]
fn add_value(
    taken: &Array<u32>,
    tables: &Shared<[u32]>,
    weights: &Shared<[Quad]>,
    sums: &mut Array<Quad>,
    token: usize,
    #[comptime] blueprint: Blueprint,
) {
    let row_quads = comptime!(blueprint.rows / 4);
    let bits = comptime!(blueprint.spec.values.part.codec.code_bits());
    let decoder = comptime!(Decoder::new(blueprint.spec, Side::Values, blueprint.table_copies));
    #[unroll]
    for pair in 0..VALUE_PAIRS {
        let (x, y) = decode_pair(tables, code_of(taken, pair, bits), decoder);
        #[unroll]
        for quad in 0..row_quads {
            let weight = weights[comptime!(quad * blueprint.tile_tokens) + token];
            sums[comptime!(2 * pair * row_quads + quad)] += weight * Quad::new(x);
            sums[comptime!((2 * pair + 1) * row_quads + quad)] += weight * Quad::new(y);
        }
    }
}
