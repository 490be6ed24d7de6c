//! What the units of a vector work out together: its norm, its range and its largest value.
//!
//! A float sum is of segments, each of which is a sum of quads. So the size of a slice changes no bit of it.

use super::{LARGEST, LEAST, MOST, Quantizer, QuantizerExpand, SQUARES, Target};
use crate::common::bits::{magnitude_bits, round_to_bf16};
use crate::common::rotation::{SEGMENT_QUADS, quad_of};
use crate::common::spec::SideSpec;
use crate::common::{dot, is_within};
use cubecl::prelude::*;
use turboquant_core::SEGMENT;

#[cube]
impl Quantizer {
    pub(super) fn share_squares(&mut self, channels: &Array<f32>) {
        let mut squares = f32::new(0.0f32);
        #[unroll]
        for quad in 0..comptime!(self.blueprint.slice_quads) {
            squares += dot(quad_of(channels, quad), quad_of(channels, quad));
        }
        self.partials[comptime!(SQUARES * self.blueprint.units) + UNIT_POS as usize] =
            u32::reinterpret(squares);
    }

    /// Of the vector whose squares were shared before the last barrier.
    pub(super) fn norm(&self, #[comptime] spec: SideSpec) -> f32 {
        self.sum_of(SQUARES, spec).sqrt()
    }

    /// One kind of partial, over the slices of this unit's vector.
    pub(super) fn sum_of(&self, #[comptime] kind: usize, #[comptime] spec: SideSpec) -> f32 {
        let slices = comptime!(SEGMENT_QUADS / self.blueprint.slice_quads);
        let mut sum = f32::new(0.0f32);
        #[unroll]
        for segment in 0..comptime!(spec.part.segments()) {
            let mut of_segment = f32::reinterpret(self.partial_of(kind, segment * slices));
            #[unroll]
            for slice in 1..slices {
                of_segment += f32::reinterpret(self.partial_of(kind, segment * slices + slice));
            }
            sum += of_segment;
        }
        sum
    }

    /// The middle of the vector's range, as it is stored. It is subtracted from all but the padding.
    pub(super) fn centre(
        &mut self,
        channels: &mut Array<f32>,
        target: &Target,
        #[comptime] spec: SideSpec,
    ) -> f32 {
        let units = comptime!(self.blueprint.units);
        let mut least = channels[0];
        let mut most = channels[0];
        #[unroll]
        for channel in 1..channels.len() {
            let value = select(self.is_real(target, channel, spec), channels[channel], channels[0]);
            least = min(least, value);
            most = max(most, value);
        }
        self.partials[LEAST * units + UNIT_POS as usize] = u32::reinterpret(least);
        self.partials[MOST * units + UNIT_POS as usize] = u32::reinterpret(most);
        sync_cube();
        if target.active {
            #[unroll]
            for other in 0..comptime!(spec.part.dim.div_ceil(self.blueprint.slice_channels())) {
                least = min(least, f32::reinterpret(self.partial_of(LEAST, other)));
                most = max(most, f32::reinterpret(self.partial_of(MOST, other)));
            }
        }
        let centre = round_to_bf16(0.5f32 * least + 0.5f32 * most);
        #[unroll]
        for channel in 0..channels.len() {
            channels[channel] -= select(self.is_real(target, channel, spec), centre, 0.0f32);
        }
        centre
    }

    /// One of the partials of a slice of this unit's vector.
    pub(super) fn partial_of(&self, #[comptime] kind: usize, slice: usize) -> u32 {
        let row = comptime!(kind * self.blueprint.units);
        // Spelled so, the first unit of the vector has an alignment that the compiler can see.
        let units = comptime!(self.blueprint.units_per_token());
        self.partials[row + UNIT_POS as usize / units * units + slice]
    }

    pub(super) fn largest_magnitude(
        &mut self,
        channels: &Array<f32>,
        target: &Target,
        #[comptime] spec: SideSpec,
    ) -> u32 {
        let mut largest = 0u32.runtime();
        #[unroll]
        for channel in 0..channels.len() {
            largest = max(largest, magnitude_bits(channels[channel]));
        }
        self.partials[comptime!(LARGEST * self.blueprint.units) + UNIT_POS as usize] = largest;
        sync_cube();
        if target.active {
            #[unroll]
            for other in 0..comptime!(self.blueprint.slices(spec)) {
                largest = max(largest, self.partial_of(LARGEST, other));
            }
        }
        largest
    }

    /// Whether a channel of the target's slice is not padding.
    fn is_real(
        &self,
        target: &Target,
        #[comptime] channel: usize,
        #[comptime] spec: SideSpec,
    ) -> bool {
        let first = target.slice * comptime!(self.blueprint.slice_channels());
        is_within(first + channel, comptime!(spec.part.dim), SEGMENT)
    }
}
