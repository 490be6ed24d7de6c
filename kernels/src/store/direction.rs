//! A step of power iteration from the mean of a page's queries, over their staged samples.

use super::samples::COLUMNS;
use crate::common::{Quad, opaque};
use cubecl::prelude::*;
use turboquant_core::protection::{LEAST_ENERGY, SAMPLES};

pub(super) const SHARED_BYTES: usize = 16 * COLUMNS + 4 * SAMPLES;

/// Each balanced query's dot product with their mean. A unit sums each.
#[derive(CubeType)]
pub(super) struct Weights {
    own: f32,
    all: Shared<[f32]>,
    means: Shared<[Quad]>,
}

#[cube]
impl Weights {
    pub fn new() -> Weights {
        Weights {
            own: 0.0f32,
            all: Shared::<[f32]>::new_slice(SAMPLES),
            means: Shared::<[Quad]>::new_slice(COLUMNS),
        }
    }

    /// Adds the channels that are staged. `mean` is that of this unit's column, times the square of its
    /// balance. It ends with a barrier.
    pub fn add(&mut self, samples: &Shared<[Quad]>, mean: Quad) {
        let unit = UNIT_POS as usize;
        if unit < COLUMNS {
            self.means[unit] = mean;
        }
        sync_cube();
        if unit < SAMPLES {
            let mut sums = Quad::new(0.0f32);
            for step in 0..opaque(COLUMNS) {
                // Each token starts at another column, and so at another bank.
                let column = (unit + step) % COLUMNS;
                sums += samples[unit * COLUMNS + column] * self.means[column];
            }
            self.own += sums.vector_sum();
            self.all[unit] = self.own;
        }
        sync_cube();
    }

    /// The mean of this unit's column, each sample times its weight over the largest.
    pub fn mean_of(&self, samples: &Shared<[Quad]>) -> Quad {
        let mut largest = f32::new(0.0f32);
        for token in 0..opaque(SAMPLES) {
            largest = max(largest, self.all[token].abs());
        }
        let gain = select(largest > LEAST_ENERGY, 1.0f32 / largest, 0.0f32);
        let mut sum = Quad::new(0.0f32);
        for token in 0..opaque(SAMPLES) {
            sum += Quad::new(self.all[token] * gain) * samples[token * COLUMNS + UNIT_POS as usize];
        }
        sum * Quad::new(comptime!(1.0 / SAMPLES as f32))
    }
}
