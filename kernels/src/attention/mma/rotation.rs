//! The rotation of vectors that each lie in one plane, with a lane for each quad. It needs no barrier.

use super::lanes::{lane_at_end, shuffle};
use crate::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::attention::queries::SharedQueries;
use crate::common::Quad;
use crate::common::rotation::{Rotator, SEGMENT_QUADS};
use crate::common::small_rotation::{flip_signs, within_quad};
use cubecl::prelude::*;

/// Does what [`SharedQueries::rotate`] does, with one barrier where the queries suit the planes.
#[cube]
pub(super) fn rotate_queries<E: Float>(
    queries: &mut SharedQueries,
    balance: &Array<E>,
    #[comptime] blueprint: Blueprint,
) {
    let (keys, geometry) = comptime!((blueprint.spec.keys, blueprint.geometry));
    if comptime!(
        keys.part.codec.is_rotated() && 32usize.is_multiple_of(keys.quads()) && !geometry.is_mfma()
    ) {
        #[unroll]
        for pass in 0..queries.rotators.len() {
            let quad = within_segment(queries.balanced::<E>(balance, pass), UNIT_POS_X, geometry);
            let quad = across_segments(queries.rotators.index(pass), quad, 1.0f32, geometry);
            queries.write(quad, pass);
        }
        sync_cube();
    } else {
        queries.rotate::<E>(balance);
    }
}

/// From the basis of the codes to the model's.
#[cube]
pub(super) fn rotate_back(rotator: &Rotator, quad: Quad, #[comptime] blueprint: Blueprint) -> Quad {
    let (lane, geometry) = (lane_at_end(blueprint), comptime!(blueprint.geometry));
    let mixed = across_segments(rotator, quad, -1.0f32, geometry);
    flip_signs(rotator, within_segment(mixed, lane, geometry), lane as usize)
}

#[cube]
fn within_segment(own: Quad, lane: u32, #[comptime] geometry: Geometry) -> Quad {
    let mut quad = own;
    #[unroll]
    for round in 0..3u32 {
        let apart = comptime!(4u32 >> round);
        let sign = Quad::new(select(lane & apart == 0, 1.0f32, -1.0f32));
        quad = fma(quad, sign, quad_of_lane(quad, lane ^ apart, geometry));
    }
    within_quad(quad)
}

#[cube]
fn across_segments(
    rotator: &Rotator,
    own: Quad,
    direction: f32,
    #[comptime] geometry: Geometry,
) -> Quad {
    let first = UNIT_POS_X - (rotator.segment * SEGMENT_QUADS) as u32;
    let mut sum = Quad::new(0.0f32);
    #[unroll]
    for source in 0..rotator.segments {
        let quad = quad_of_lane(own, first + comptime!((source * SEGMENT_QUADS) as u32), geometry);
        sum = rotator.add_mixed(sum, quad, source, direction);
    }
    sum
}

#[cube]
fn quad_of_lane(own: Quad, lane: u32, #[comptime] geometry: Geometry) -> Quad {
    let mut quad = Quad::empty();
    #[unroll]
    for within in 0..4usize {
        quad.insert(within, shuffle::<f32>(own.extract(within), lane, geometry));
    }
    quad
}
