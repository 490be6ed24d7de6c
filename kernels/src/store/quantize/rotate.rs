//! Rotating a vector, by the means that suits its slices.

use super::{Quantizer, QuantizerExpand, Target};
use crate::common::rotation::{Rotator, quad_of, set_quad};
use crate::common::small_rotation::{across_segments, flip_signs, within_segment};
use cubecl::prelude::*;

#[cube]
impl Quantizer {
    /// It has a barrier.
    pub(super) fn rotate(&mut self, channels: &mut Array<f32>, rotator: &Rotator, target: &Target) {
        if comptime!(self.blueprint.slice_quads == 1) {
            let unit = UNIT_POS as usize;
            let second = unit + comptime!(self.blueprint.units);
            if target.active {
                self.scratch[unit] = flip_signs(rotator, quad_of(&*channels, 0usize), target.slice);
            }
            sync_cube();
            if target.active {
                self.scratch[second] = within_segment(&self.scratch, unit);
            }
            sync_cube();
            if target.active {
                set_quad(channels, 0usize, across_segments(rotator, &self.scratch, second, 1.0f32));
            }
        } else {
            if target.active {
                rotator.start_forward(channels, &mut self.exchange);
            }
            sync_cube();
            if target.active {
                rotator.finish_forward(channels, &self.exchange);
            }
        }
    }
}
