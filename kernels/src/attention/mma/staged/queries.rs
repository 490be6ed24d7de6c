//! A plane's queries, balanced and rotated with a segment in each of four neighbouring lanes.

use crate::attention::blueprint::Blueprint;
use crate::attention::mma::blocks;
use crate::attention::mma::lanes::fragment_row;
use crate::attention::mma::scores::QueryOperands;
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
    let geometry = comptime!(blueprint.geometry);
    let segment = UNIT_POS_X as usize % 4;
    let rotator = Rotator::new(constants, segment, side);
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
                comptime!(geometry.rows() * block) + UNIT_POS_X as usize / 4,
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
        if segment < comptime!(side.part.segments()) {
            let first = scratch_row * comptime!(side.quads()) + segment * SEGMENT_QUADS;
            #[unroll]
            for quad in 0..SEGMENT_QUADS {
                scratch[first + quad] = quad_of(&channels, quad);
            }
        }
        sync_cube();
        let own_row = if comptime!(geometry.is_mfma()) {
            16 * UNIT_POS_Y as usize + fragment_row(geometry)
        } else {
            scratch_row
        };
        operands.fill(&*scratch, own_row, block);
    }
    operands
}
