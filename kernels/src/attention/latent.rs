//! The channels of a cube's queries that meet a latent.

use super::blueprint::Blueprint;
use super::routine::{Check, require};
use super::work::{Call, Work};
use crate::common::Quad;
use crate::common::rotation::{Rotator, SEGMENT_QUADS};
use crate::common::small_rotation::{across_segments, flip_signs, within_segment};
use crate::common::tokens::Strided;
use cubecl::prelude::*;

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
