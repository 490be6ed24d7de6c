//! The rotation of a few vectors in shared memory, with a unit for each quad.
//!
//! It does more arithmetic in all than [`rotation`](super::rotation), but an eighth as much in each
//! unit. That suits the queries and the output, which a whole cube waits for.
//!
//! ```text
//! forward: flip_signs | barrier | within_segment | barrier | across_segments(1)
//! inverse:              across_segments(-1) | barrier | within_segment, flip_signs
//! ```

use super::Quad;
use super::rotation::{Rotator, SEGMENT_QUADS};
use cubecl::prelude::*;

/// Gives quad `index` of the vectors its signs. `rotator` is its segment's, here and below.
#[cube]
pub(crate) fn flip_signs(rotator: &Rotator, quad: Quad, index: usize) -> Quad {
    let signs = rotator.signs >> (index % SEGMENT_QUADS * 4) as u32;
    let mut flipped = quad;
    #[unroll]
    for within in 0..4usize {
        let sign = (signs >> comptime!(within as u32)) << 31;
        flipped.insert(within, f32::reinterpret(u32::reinterpret(quad.extract(within)) ^ sign));
    }
    flipped
}

/// Quad `index` of the Walsh-Hadamard transform of each segment of `vectors`.
#[cube]
pub(crate) fn within_segment(vectors: &Shared<[Quad]>, index: usize) -> Quad {
    let mut quads = Array::<Quad>::new(SEGMENT_QUADS);
    #[unroll]
    for source in 0..SEGMENT_QUADS {
        quads[source] = vectors[index / SEGMENT_QUADS * SEGMENT_QUADS + source];
    }
    // Of each butterfly across quads, only the half that leads to this one is computed.
    #[unroll]
    for round in 0..3usize {
        let half = comptime!(4usize >> round);
        let sign = Quad::new(select(index & half == 0, 1.0f32, -1.0f32));
        #[unroll]
        for source in 0..half {
            let other = quads[source + half];
            quads[source] += other * sign;
        }
    }
    within_quad(quads[0])
}

/// The last two rounds of that.
#[cube]
pub(crate) fn within_quad(quad: Quad) -> Quad {
    let mut transformed = Quad::empty();
    #[unroll]
    for within in 0..4usize {
        let near = comptime!(if within % 2 == 0 { 1.0f32 } else { -1.0f32 });
        let far = comptime!(if within < 2 { 1.0f32 } else { -1.0f32 });
        let low = quad.extract(0usize) + quad.extract(1usize) * near;
        let high = quad.extract(2usize) + quad.extract(3usize) * near;
        transformed.insert(within, low + high * far);
    }
    transformed
}

/// Quad `index` of the mix across the segments of `vectors`.
#[cube]
pub(crate) fn across_segments(
    rotator: &Rotator,
    vectors: &Shared<[Quad]>,
    index: usize,
    direction: f32,
) -> Quad {
    let first = index - rotator.segment * SEGMENT_QUADS;
    let mut sum = Quad::new(0.0f32);
    #[unroll]
    for source in 0..rotator.segments {
        sum = rotator.add_mixed(sum, vectors[first + source * SEGMENT_QUADS], source, direction);
    }
    sum
}
