//! The running softmax of a plane's rows. Scores and sums are laid out by [`result_of`].

use super::fragments::result_of;
use super::tiling::Tiling;
use crate::attention::NO_LOGIT;
use crate::attention::mma::Results;
use crate::attention::mma::exp::{exp, exp2};
use crate::attention::mma::lanes::{columns_max, in_every_lane};
use crate::attention::mma::products::zeros;
use crate::common::operands::{Operand, operand};
use cubecl::prelude::*;
use half::f16;
use std::f32::consts::LOG2_E;
use turboquant_core::Side;

#[derive(CubeType)]
pub(super) struct Softmax {
    pub reference: Array<f32>,
    /// Of this lane's tokens only.
    pub totals: Array<f32>,
    pub sums: Array<Results>,
    /// The factor that each row's last raise puts on its sums.
    kept: Array<f32>,
    #[cube(comptime)]
    tiling: Tiling,
}

/// For each of the lane's rows, a score's weight is 2 to the power of `score × gain + shift`.
#[derive(CubeType)]
pub(super) struct Exponents {
    gains: Array<f32>,
    shifts: Array<f32>,
}

#[cube]
impl Exponents {
    /// Those of logits that are less their reference.
    pub fn plain(#[comptime] tiling: Tiling) -> Exponents {
        let rows = comptime!(tiling.own_rows());
        let mut exponents = Exponents { gains: Array::new(rows), shifts: Array::new(rows) };
        exponents.reset(0.0f32);
        exponents
    }

    /// The same, with so much more in each.
    pub fn reset(&mut self, lift: f32) {
        #[unroll]
        for row in 0..self.gains.len() {
            self.gains[row] = LOG2_E;
            self.shifts[row] = lift;
        }
    }
}

#[cube]
impl Softmax {
    pub fn new(#[comptime] tiling: Tiling) -> Softmax {
        let rows = comptime!(tiling.own_rows());
        let mut reference = Array::<f32>::new(rows);
        let mut totals = Array::<f32>::new(rows);
        #[unroll]
        for row in 0..rows {
            reference[row] = NO_LOGIT;
            totals[row] = 0.0f32;
        }
        Softmax {
            reference,
            totals,
            kept: Array::new(rows),
            sums: zeros(comptime!(2 * rows * tiling.tile.groups(Side::Values))),
            tiling,
        }
    }

    /// Where a row's logit is `score × factor + offset`, with a `lift` on each.
    pub fn exponents(&self, factors: &Array<f32>, offsets: &Array<f32>, lift: f32) -> Exponents {
        let mut exponents = Exponents::plain(comptime!(self.tiling));
        #[unroll]
        for row in 0..comptime!(self.tiling.own_rows()) {
            exponents.gains[row] = factors[row] * LOG2_E;
            exponents.shifts[row] = (offsets[row] - self.reference[row]) * LOG2_E + lift;
        }
        exponents
    }

    /// Whether all of the plane's exponents are under a `ceiling`.
    pub fn is_under(&self, scores: &Array<Results>, exponents: &Exponents, ceiling: f32) -> bool {
        let mut most = f32::new(NO_LOGIT);
        #[unroll]
        for row in 0..comptime!(self.tiling.own_rows()) {
            most = max(
                most,
                fma(self.largest(scores, row), exponents.gains[row], exponents.shifts[row]),
            );
        }
        in_every_lane(most < ceiling, comptime!(self.tiling.tile.geometry))
    }

    /// [Raises](Self::raise) the references to these logits, and takes them from those.
    pub fn admit(&mut self, logits: &mut Array<Results>) {
        let (geometry, rows) = comptime!((self.tiling.tile.geometry, self.tiling.own_rows()));
        let count = logits.len();
        #[unroll]
        for row in 0..rows {
            let largest = columns_max(self.largest(&*logits, row), geometry);
            self.raise(largest, row);
            #[unroll]
            for index in 0..comptime!(count / rows) {
                logits[comptime!(result_of(
                    geometry,
                    count / rows / 2,
                    row,
                    index / 2,
                    index % 2
                ))] -= Results::new(self.reference[row]);
            }
        }
    }

    /// Raises a row's reference to at least `logit`, which its lanes agree on. [`rescale`](Self::rescale) must follow, before
    /// the row's next raise and before anything is added to its sums.
    pub fn raise(&mut self, logit: f32, #[comptime] row: usize) {
        let raised = max(self.reference[row], logit);
        self.kept[row] = exp(self.reference[row] - raised, comptime!(self.tiling.tile.geometry));
        self.reference[row] = raised;
        self.totals[row] *= self.kept[row];
    }

    /// After a raise of every row, puts one more `factor` on the sums alone.
    pub fn shrink(&mut self, factor: f32) {
        #[unroll]
        for row in 0..comptime!(self.tiling.own_rows()) {
            self.kept[row] *= factor;
        }
    }

    /// Brings a row's sums to its new reference.
    pub fn rescale_row(&mut self, #[comptime] row: usize) {
        let (geometry, groups) =
            comptime!((self.tiling.tile.geometry, self.tiling.tile.groups(Side::Values)));
        let kept = Results::new(self.kept[row]);
        #[unroll]
        for index in 0..comptime!(2 * groups) {
            self.sums[comptime!(result_of(geometry, groups, row, index / 2, index % 2))] *= kept;
        }
    }

    pub fn rescale(&mut self) {
        #[unroll]
        for row in 0..comptime!(self.tiling.own_rows()) {
            self.rescale_row(row);
        }
    }

    /// Turns some scores into their weights, and counts those at a `factor` that undoes any lift.
    pub fn weigh(&mut self, scores: &mut Array<Results>, exponents: &Exponents, factor: f32) {
        let (geometry, rows) = comptime!((self.tiling.tile.geometry, self.tiling.own_rows()));
        let count = scores.len();
        #[unroll]
        for row in 0..rows {
            let (gain, shift, mut totals) =
                (exponents.gains[row], exponents.shifts[row], Results::new(0.0f32));
            #[unroll]
            for index in 0..comptime!(count / rows) {
                let at =
                    comptime!(result_of(geometry, count / rows / 2, row, index / 2, index % 2));
                let mut pair = scores[at];
                pair.insert(0usize, exp2(fma(pair.extract(0usize), gain, shift)));
                pair.insert(1usize, exp2(fma(pair.extract(1usize), gain, shift)));
                totals = if comptime!(index == 0) { pair } else { totals + pair };
                scores[at] = pair;
            }
            self.totals[row] += (totals.extract(0usize) + totals.extract(1usize)) * factor;
        }
    }

    /// Those as `[blocks, steps]` fragments.
    pub fn operands(&self, weights: &Array<Results>) -> Array<Operand<f16>> {
        let mut operands = Array::<Operand<f16>>::new(weights.len());
        #[unroll]
        for index in 0..weights.len() {
            let pair = weights[index];
            operands[index] = operand::<f16>(pair.extract(0usize), pair.extract(1usize));
        }
        operands
    }

    /// Of this lane's scores of a row. They are taken as a tree, whose steps need not wait for one another.
    fn largest(&self, scores: &Array<Results>, #[comptime] row: usize) -> f32 {
        let count = scores.len();
        let pairs = comptime!(count / self.tiling.own_rows());
        let mut most = Array::<f32>::new(pairs);
        #[unroll]
        for index in 0..pairs {
            let pair = scores[comptime!(result_of(
                self.tiling.tile.geometry,
                pairs / 2,
                row,
                index / 2,
                index % 2
            ))];
            most[index] = max(pair.extract(0usize), pair.extract(1usize));
        }
        #[unroll]
        for index in 2..pairs {
            most[index % 2] = max(most[index % 2], most[index]);
        }
        max(most[0], most[1])
    }
}
