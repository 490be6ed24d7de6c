//! What the units of a vector work out together: its norm, its range and its largest value.

use super::{LARGEST, LEAST, MOST, Quantizer, QuantizerExpand, SQUARES, Seat};
use crate::common::bits::{magnitude_bits, round_to_bf16};
use crate::common::is_within;
use crate::common::spec::SideSpec;
use cubecl::prelude::*;
use turboquant_core::SEGMENT;

#[cube]
impl Quantizer {
    pub(super) fn share_squares(&mut self, channels: &Array<f32>) {
        let mut squares = f32::new(0.0f32);
        #[unroll]
        for channel in 0..SEGMENT {
            squares += channels[channel] * channels[channel];
        }
        self.partials[comptime!(SQUARES * self.blueprint.units) + UNIT_POS as usize] =
            u32::reinterpret(squares);
    }

    /// Of the vector whose squares were shared before the last barrier.
    pub(super) fn norm(&self, seat: &Seat, #[comptime] spec: SideSpec) -> f32 {
        self.sum_of(SQUARES, seat, spec).sqrt()
    }

    /// One kind of partial, over the segments of the seat's vector.
    pub(super) fn sum_of(
        &self,
        #[comptime] kind: usize,
        seat: &Seat,
        #[comptime] spec: SideSpec,
    ) -> f32 {
        let mut sum = f32::new(0.0f32);
        #[unroll]
        for other in 0..comptime!(spec.part.segments()) {
            sum += f32::reinterpret(self.partial_of(kind, seat, other));
        }
        sum
    }

    /// The middle of the vector's range, as it is stored. It is subtracted from all but the padding.
    pub(super) fn centre(
        &mut self,
        channels: &mut Array<f32>,
        seat: &Seat,
        #[comptime] spec: SideSpec,
    ) -> f32 {
        let units = comptime!(self.blueprint.units);
        let mut least = channels[0];
        let mut most = channels[0];
        #[unroll]
        for channel in 1..SEGMENT {
            let value = select(is_real(seat, channel, spec), channels[channel], channels[0]);
            least = min(least, value);
            most = max(most, value);
        }
        self.partials[LEAST * units + UNIT_POS as usize] = u32::reinterpret(least);
        self.partials[MOST * units + UNIT_POS as usize] = u32::reinterpret(most);
        sync_cube();
        if seat.active {
            #[unroll]
            for other in 0..comptime!(spec.part.segments()) {
                least = min(least, f32::reinterpret(self.partial_of(LEAST, seat, other)));
                most = max(most, f32::reinterpret(self.partial_of(MOST, seat, other)));
            }
        }
        let centre = round_to_bf16(0.5f32 * least + 0.5f32 * most);
        #[unroll]
        for channel in 0..SEGMENT {
            channels[channel] -= select(is_real(seat, channel, spec), centre, 0.0f32);
        }
        centre
    }

    /// One of the partials of `segment` of the seat's vector.
    pub(super) fn partial_of(&self, #[comptime] kind: usize, seat: &Seat, segment: usize) -> u32 {
        let row = comptime!(kind * self.blueprint.units);
        self.partials[row + UNIT_POS as usize - seat.segment + segment]
    }

    pub(super) fn largest_magnitude(
        &mut self,
        channels: &Array<f32>,
        seat: &Seat,
        #[comptime] spec: SideSpec,
    ) -> u32 {
        let mut largest = 0u32.runtime();
        #[unroll]
        for channel in 0..SEGMENT {
            largest = max(largest, magnitude_bits(channels[channel]));
        }
        self.partials[comptime!(LARGEST * self.blueprint.units) + UNIT_POS as usize] = largest;
        sync_cube();
        if seat.active {
            #[unroll]
            for other in 0..comptime!(spec.part.segments()) {
                largest = max(largest, self.partial_of(LARGEST, seat, other));
            }
        }
        largest
    }
}

/// Whether a channel of the seat's segment is not padding.
#[cube]
fn is_real(seat: &Seat, #[comptime] channel: usize, #[comptime] spec: SideSpec) -> bool {
    is_within(seat.segment * SEGMENT + channel, comptime!(spec.part.dim), SEGMENT)
}
