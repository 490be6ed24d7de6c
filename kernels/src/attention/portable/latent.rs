//! The part of a score that a latent gives.

use super::{VALUE_PAIRS, value_run, value_units};
use crate::attention::blueprint::Blueprint;
use crate::attention::queries::add_dot;
use crate::attention::routine::{Check, require};
use crate::attention::work::{Call, Work};
use crate::common::Quad;
use crate::common::codes::{code_of, read_run};
use crate::common::decoder::{Decoder, decode_pair};
use crate::common::rotation::{Rotator, SEGMENT_QUADS, quad_of};
use crate::common::small_rotation::{across_segments, flip_signs, within_segment};
use crate::common::tokens::Strided;
use cubecl::prelude::*;
use turboquant_core::Side;

pub(super) fn quads(blueprint: Blueprint) -> usize {
    (blueprint.rows * blueprint.spec.layout.latent_dim() / 4).next_multiple_of(blueprint.units)
}

pub(super) fn check_plan(Blueprint { spec, units, .. }: Blueprint) -> Check {
    let is_even = spec.layout.latent_dim() == 0 || units.is_multiple_of(spec.values.quads());
    require(is_even, "as many units for every 4 channels of the latent")
}

/// `[rows, quads]`, with the softmax's scale, in the basis of the latent's codes. It ends with a barrier.
#[cube]
pub(super) fn rotated_queries<E: Float>(
    queries: &Strided<E, Const<1>>,
    constants: &[u32],
    call: &Call,
    work: &Work,
    #[comptime] blueprint: Blueprint,
) -> Shared<[Quad]> {
    let (side, units) = comptime!((blueprint.spec.values, blueprint.units));
    let passes = comptime!(quads(blueprint) / units);
    let column = UNIT_POS as usize % comptime!(side.quads());
    let rotator = Rotator::new(constants, column / SEGMENT_QUADS, side);
    let mut rotated = Shared::<[Quad]>::new_slice(comptime!(quads(blueprint)));
    #[unroll]
    for pass in 0..passes {
        let index = pass * units + UNIT_POS as usize;
        let row = index / comptime!(side.quads()) % comptime!(blueprint.rows);
        let mut quad =
            work.latent_query(queries, call, row, column, comptime!(blueprint.spec.layout))
                * Quad::new(call.scale);
        if comptime!(side.part.codec.is_rotated()) {
            quad = flip_signs(&rotator, quad, column);
        }
        rotated[index] = quad;
    }
    sync_cube();
    #[unroll]
    for step in 0..comptime!(if side.part.codec.is_rotated() { 2usize } else { 0 }) {
        let mut results = Array::<Quad>::new(passes);
        #[unroll]
        for pass in 0..passes {
            let index = pass * units + UNIT_POS as usize;
            results[pass] = if comptime!(step == 0) {
                within_segment(&rotated, index)
            } else {
                across_segments(&rotator, &rotated, index, 1.0f32)
            };
        }
        sync_cube();
        #[unroll]
        for pass in 0..passes {
            rotated[pass * units + UNIT_POS as usize] = results[pass];
        }
        sync_cube();
    }
    rotated
}

/// Adds to each row's logit its dot product with the latent of token `row` of a block, which has this `scale`.
#[cube]
pub(super) fn add_scores<V: Size>(
    codes: &[Vector<u32, V>],
    tables: &Shared<[u32]>,
    rotated: &Shared<[Quad]>,
    block: usize,
    row: usize,
    scale: f32,
    logits: &mut Array<Quad>,
    #[comptime] blueprint: Blueprint,
) {
    let (spec, rows, run) = comptime!((blueprint.spec, blueprint.rows, value_run(blueprint)));
    let decoder = comptime!(Decoder::new(spec, Side::Values, blueprint.table_copies));
    let mut dots = Array::<f32>::new(rows);
    #[unroll]
    for query in 0..rows {
        dots[query] = 0.0f32;
    }
    for index in 0..comptime!(value_units(spec)) {
        let taken = read_run(codes, block, row, index, run);
        #[unroll]
        for quad in 0..comptime!(VALUE_PAIRS / 2) {
            let mut channels = Quad::empty();
            #[unroll]
            for half in 0..2usize {
                let code = code_of(&taken, comptime!(2 * quad + half), comptime!(run.code_bits));
                let (x, y) = decode_pair(tables, code, decoder);
                channels.insert(comptime!(2 * half), x);
                channels.insert(comptime!(2 * half + 1), y);
            }
            #[unroll]
            for query in 0..rows {
                let at = comptime!(query * spec.values.quads() + quad) + index * (VALUE_PAIRS / 2);
                dots[query] = add_dot(dots[query], rotated[at], channels);
            }
        }
    }
    #[unroll]
    for quad in 0..comptime!(rows / 4) {
        logits[quad] += quad_of(&dots, quad) * Quad::new(scale);
    }
}
