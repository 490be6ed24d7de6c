//! A plane's queries, balanced and rotated with a segment in each lane of their fragment row.

use crate::attention::blueprint::Blueprint;
use crate::attention::mma::products::QueryOperands;
use crate::attention::mma::{blocks, fragment_column, own_row};
use crate::attention::work::{Call, Work};
use crate::common::Quad;
use crate::common::rotation::{Exchange, Rotator, SEGMENT_QUADS, quad_of, set_quad};
use crate::common::tokens::{Strided, balance_of};
use cubecl::prelude::*;
use turboquant_core::SEGMENT;

/// A barrier must follow before `scratch` has another use.
#[cube]
pub(super) fn load<E: Float, N: Size>(
    queries: &Strided<E, N>,
    exact: &[E],
    constants: &[u32],
    call: &Call,
    work: &Work,
    scratch: &mut Shared<[Quad]>,
    #[comptime] blueprint: Blueprint,
) -> QueryOperands {
    let side = comptime!(blueprint.spec.keys);
    let rotator = Rotator::new(constants, fragment_column(), side);
    let mut exchange = Exchange::over(scratch.clone(), comptime!(blueprint.units));
    let mut operands = QueryOperands::new(blueprint);
    let scratch_row = UNIT_POS as usize / 4;
    #[unroll]
    for block in 0..comptime!(blocks(blueprint)) {
        let mut channels = Array::<f32>::new(SEGMENT);
        #[unroll]
        for quad in 0..SEGMENT_QUADS {
            let column = rotator.segment * SEGMENT_QUADS + quad;
            let query = work.query(
                queries,
                call,
                own_row(block, blueprint),
                column,
                comptime!(blueprint.spec.layout),
            );
            set_quad(&mut channels, quad, query * Quad::new(call.scale));
        }
        #[unroll]
        for index in 0..SEGMENT {
            let channel = rotator.segment * SEGMENT + index;
            if comptime!(blueprint.spec.format().protects_keys()) {
                channels[index] *= f32::cast_from(balance_of::<E>(
                    exact,
                    work.exact_row,
                    channel,
                    comptime!(blueprint.spec.layout),
                ));
            }
        }
        if comptime!(side.part.codec.is_rotated()) {
            sync_cube();
            rotator.start_forward(&mut channels, &mut exchange);
            sync_cube();
            rotator.finish_forward(&mut channels, &exchange);
        }
        sync_cube();
        if fragment_column() < comptime!(side.part.segments()) {
            let first = scratch_row * comptime!(side.quads()) + fragment_column() * SEGMENT_QUADS;
            #[unroll]
            for quad in 0..SEGMENT_QUADS {
                scratch[first + quad] = quad_of(&channels, quad);
            }
        }
        sync_cube();
        operands.fill(&*scratch, scratch_row, block);
    }
    operands
}
