//! The rotation, with each segment of a vector in the registers of one unit.
//!
//! Five rounds of butterflies need no other unit. The mix across segments goes through shared
//! memory, so it takes one barrier and works at any plane width:
//!
//! ```text
//! start_forward: signs, butterflies, write | barrier | finish_forward: mix
//! start_inverse: write                     | barrier | finish_inverse: mix, butterflies, signs
//! ```
//!
//! The exchange is `[SEGMENT_QUADS, slots]`, with a slot for each unit that takes part. A vector's
//! segments are in neighbouring units, which so write neighbouring banks.

use super::Quad;
use super::spec::SideSpec;
use cubecl::prelude::*;
use turboquant_core::SEGMENT;

pub(crate) const SEGMENT_QUADS: usize = SEGMENT / 4;

/// What one segment needs of its side's rotation.
#[derive(CubeType)]
pub(crate) struct Rotator {
    segment: usize,
    signs: u32,
    /// `[segments]` of real and imaginary parts.
    mix: Array<f32>,
    #[cube(comptime)]
    segments: usize,
    #[cube(comptime)]
    slots: usize,
}

#[cube]
impl Rotator {
    /// A unit past the last segment gets the last one's, and must not use it.
    pub fn new(
        constants: &[u32],
        segment: usize,
        #[comptime] side: SideSpec,
        #[comptime] slots: usize,
    ) -> Rotator {
        let segments = comptime!(side.part.segments());
        let start = comptime!(side.rotation_start);
        let segment = min(segment, segments - 1);
        let mut mix = Array::<f32>::new(comptime!(2 * segments));
        #[unroll]
        for index in 0..comptime!(2 * segments) {
            if comptime!(index % 2 == 0 || !segments.is_power_of_two()) {
                mix[index] =
                    f32::reinterpret(constants[start + (2 * segment + 1) * segments + index]);
            }
        }
        Rotator { segment, signs: constants[start + segment], mix, segments, slots }
    }

    pub fn start_forward(&self, values: &mut Array<f32>, exchange: &mut Shared<[Quad]>) {
        self.flip_signs(values);
        butterflies(values);
        self.start_inverse(&*values, exchange);
    }

    pub fn finish_forward(&self, values: &mut Array<f32>, exchange: &Shared<[Quad]>) {
        self.mix_segments(values, exchange, 1.0f32);
    }

    pub fn start_inverse(&self, values: &Array<f32>, exchange: &mut Shared<[Quad]>) {
        #[unroll]
        for quad in 0..SEGMENT_QUADS {
            exchange[comptime!(quad * self.slots) + UNIT_POS as usize] = quad_of(values, quad);
        }
    }

    pub fn finish_inverse(&self, values: &mut Array<f32>, exchange: &Shared<[Quad]>) {
        self.mix_segments(values, exchange, -1.0f32);
        butterflies(values);
        self.flip_signs(values);
    }

    fn flip_signs(&self, values: &mut Array<f32>) {
        #[unroll]
        for index in 0..SEGMENT {
            let sign = (self.signs << comptime!(31 - index as u32)) & 0x8000_0000u32;
            values[index] = f32::reinterpret(u32::reinterpret(values[index]) ^ sign);
        }
    }

    /// `direction` is the sign of the mix's imaginary part, which a power-of-two width lacks.
    fn mix_segments(&self, values: &mut Array<f32>, exchange: &Shared<[Quad]>, direction: f32) {
        let first = UNIT_POS as usize - self.segment;
        #[unroll]
        for quad in 0..SEGMENT_QUADS {
            let mut sum = Quad::new(0.0f32);
            #[unroll]
            for source in 0..self.segments {
                let pairs = exchange[comptime!(quad * self.slots + source) + first];
                sum += pairs * Quad::new(self.mix[2 * source]);
                if comptime!(!self.segments.is_power_of_two()) {
                    sum += times_i(pairs) * Quad::new(direction * self.mix[2 * source + 1]);
                }
            }
            set_quad(values, quad, sum);
        }
    }
}

#[cube]
fn butterflies(values: &mut Array<f32>) {
    #[unroll]
    for round in 0..comptime!(SEGMENT.ilog2() as usize) {
        #[unroll]
        for pair in 0..comptime!(SEGMENT / 2) {
            let low = comptime!(pair + (pair >> round << round));
            let high = comptime!(low + (1 << round));
            let sum = values[low] + values[high];
            values[high] = values[low] - values[high];
            values[low] = sum;
        }
    }
}

/// Turns both pairs of a quad by a right angle.
#[cube]
fn times_i(pairs: Quad) -> Quad {
    let mut turned = Quad::empty();
    #[unroll]
    for pair in 0..2usize {
        turned.insert(comptime!(2 * pair), -pairs.extract(comptime!(2 * pair + 1)));
        turned.insert(comptime!(2 * pair + 1), pairs.extract(comptime!(2 * pair)));
    }
    turned
}

#[cube]
pub(crate) fn quad_of(values: &Array<f32>, #[comptime] quad: usize) -> Quad {
    let mut packed = Quad::empty();
    #[unroll]
    for index in 0..4usize {
        packed.insert(index, values[4 * quad + index]);
    }
    packed
}

#[cube]
pub(crate) fn set_quad(values: &mut Array<f32>, #[comptime] quad: usize, packed: Quad) {
    #[unroll]
    for index in 0..4usize {
        values[4 * quad + index] = packed.extract(index);
    }
}
