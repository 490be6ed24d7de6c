//! The rotation, with each segment of a vector in the registers of one unit.
//!
//! Five rounds of butterflies need no other unit. The mix across segments goes through shared
//! memory, so it takes one barrier and works at any plane width:
//!
//! ```text
//! start_forward: signs, butterflies, write | barrier | finish_forward: mix
//! Exchange::write                          | barrier | finish_inverse: mix, butterflies, signs
//! ```

use super::spec::SideSpec;
use super::{Quad, opaque};
use cubecl::prelude::*;
use turboquant_core::SEGMENT;

pub(crate) const SEGMENT_QUADS: usize = SEGMENT / 4;

/// What one segment needs of its side's rotation.
#[derive(CubeType)]
pub(crate) struct Rotator {
    pub segment: usize,
    pub signs: u32,
    /// `[segments]` of real and imaginary parts.
    mix: Array<f32>,
    #[cube(comptime)]
    pub segments: usize,
    #[cube(comptime)]
    side: SideSpec,
}

#[cube]
impl Rotator {
    /// A unit past the last segment gets the last one's, and must not use it.
    pub fn new(constants: &[u32], segment: usize, #[comptime] side: SideSpec) -> Rotator {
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
        Rotator { segment, signs: constants[start + segment], mix, segments, side }
    }

    pub fn start_forward(&self, values: &mut Array<f32>, exchange: &mut Exchange) {
        self.flip_signs(values);
        butterflies(values);
        exchange.write(&*values);
    }

    pub fn finish_forward(&self, values: &mut Array<f32>, exchange: &Exchange) {
        self.mix_segments(values, exchange, 1.0f32);
    }

    pub fn finish_inverse(&self, values: &mut Array<f32>, exchange: &Exchange) {
        self.mix_segments(values, exchange, -1.0f32);
        butterflies(values);
        self.flip_signs(values);
    }

    /// Four segments have only 16 patterns of signs between them. Taken by pattern, the masks that
    /// a loop keeps are a few registers and not one for each channel.
    fn flip_signs(&self, values: &mut Array<f32>) {
        #[unroll]
        for index in 0..SEGMENT {
            // Were a pattern seen to be zero, a product before this could be fused with a butterfly.
            let pattern = opaque(comptime!(self.side.signs_by_segment(index) as usize)) as u32;
            let sign = (pattern >> self.segment as u32) << 31;
            values[index] = f32::reinterpret(u32::reinterpret(values[index]) ^ sign);
        }
    }

    fn mix_segments(&self, values: &mut Array<f32>, exchange: &Exchange, direction: f32) {
        #[unroll]
        for quad in 0..SEGMENT_QUADS {
            let mut sum = Quad::new(0.0f32);
            #[unroll]
            for source in 0..self.segments {
                let unit = UNIT_POS as usize - self.segment + source;
                sum = self.add_mixed(
                    sum,
                    exchange.quads[exchange.index_of(quad, unit)],
                    source,
                    direction,
                );
            }
            set_quad(values, quad, sum);
        }
    }

    /// Adds this segment's share of a quad of segment `source` to `sum`. `direction` is the sign of
    /// the mix's imaginary part, which a power-of-two width lacks.
    pub fn add_mixed(
        &self,
        sum: Quad,
        pairs: Quad,
        #[comptime] source: usize,
        direction: f32,
    ) -> Quad {
        let mut total = fma(pairs, Quad::new(self.mix[2 * source]), sum);
        if comptime!(!self.segments.is_power_of_two()) {
            total = fma(times_i(pairs), Quad::new(direction * self.mix[2 * source + 1]), total);
        }
        total
    }
}

/// A segment for each unit of a cube. A vector's segments are in neighbouring units.
#[derive(CubeType)]
pub(crate) struct Exchange {
    quads: Shared<[Quad]>,
    #[cube(comptime)]
    units: usize,
}

#[cube]
impl Exchange {
    pub fn new(#[comptime] units: usize) -> Exchange {
        Exchange::over(Shared::<[Quad]>::new_slice(comptime!(SEGMENT_QUADS * units)), units)
    }

    /// In memory that has another use later: room for what each unit writes, or more.
    pub fn over(quads: Shared<[Quad]>, #[comptime] units: usize) -> Exchange {
        Exchange { quads, units }
    }

    pub fn write(&mut self, values: &Array<f32>) {
        let channels = values.len();
        #[unroll]
        for quad in 0..comptime!(channels / 4) {
            let at = self.index_of(quad, UNIT_POS as usize);
            self.quads[at] = quad_of(values, quad);
        }
    }

    /// A quad of what some unit wrote.
    pub fn quad(&self, unit: usize, quad: usize) -> Quad {
        self.quads[self.index_of(quad, unit)]
    }

    /// One value of what this unit wrote.
    pub fn read(&self, index: usize) -> f32 {
        self.quads[self.index_of(index / 4, UNIT_POS as usize)].extract_dynamic(index % 4)
    }

    /// `[SEGMENT_QUADS, units]`, with each eight units, which span the banks once, in another order.
    /// So neither neighbouring units nor the same segment of neighbouring vectors share a bank.
    fn index_of(&self, quad: usize, unit: usize) -> usize {
        // The bound lets the compiler fold each quad's offset into its instruction, and not hold an address
        // for it.
        quad * self.units + min(unit ^ (unit / 8 % 8), comptime!(self.units - 1))
    }
}

/// Of 4 to 32 values. In the order of [`within_segment`](super::small_rotation::within_segment), so that both round alike.
#[cube]
pub(crate) fn butterflies(values: &mut Array<f32>) {
    let count = values.len();
    #[unroll]
    for step in comptime!(5 - count.ilog2() as usize)..5usize {
        let round = comptime!([4, 3, 2, 0, 1][step]);
        #[unroll]
        for pair in 0..comptime!(count / 2) {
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
