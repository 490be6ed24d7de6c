//! A plane's running softmax.

use super::exp::exp;
use super::lanes::{by_sum, in_every_lane, own_row, own_share, row_max, shares};
use super::tables::{Operand, bf16_operand};
use super::tile::{field_words, token_of_score};
use super::{Results, amd, blocks, scores_per_block, sums_per_block};
use crate::attention::blueprint::Blueprint;
use crate::attention::work::{Call, Work};
use crate::attention::{MASKED, NO_LOGIT};
use crate::common::bits::{high_bf16, low_bf16};
use crate::common::fields::key_scale;
use cubecl::prelude::*;
use half::bf16;

/// How far a logit may pass its row's reference before the reference is raised. bf16 weights have
/// the range for it, and it makes rescaling the sums rare.
const HEADROOM: f32 = 8.0;

/// All but `sums` are for the lane's own row in each block.
#[derive(CubeType)]
pub(super) struct Softmax {
    pub reference: Array<f32>,
    /// Of this lane's tokens only.
    pub totals: Array<f32>,
    /// The weighted sum of their centres, if they have any.
    pub centres: Array<f32>,
    /// As `values::add_values` lays them out.
    pub sums: Array<Results>,
    begins: Array<u32>,
    ends: Array<u32>,
    /// Every row reads every position between these two.
    common_begin: u32,
    common_end: u32,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Softmax {
    pub fn new(call: &Call, work: &Work, #[comptime] blueprint: Blueprint) -> Softmax {
        let layout = comptime!(blueprint.spec.layout);
        let blocks = comptime!(blocks(blueprint));
        let channels = comptime!(sums_per_block(blueprint));
        let mut reference = Array::<f32>::new(blocks);
        let mut totals = Array::<f32>::new(blocks);
        let mut centres = Array::<f32>::new(blocks);
        let mut begins = Array::<u32>::new(blocks);
        let mut ends = Array::<u32>::new(blocks);
        let mut sums = Array::<Results>::new(comptime!(blocks * channels));
        #[unroll]
        for block in 0..blocks {
            reference[block] = NO_LOGIT;
            totals[block] = 0.0f32;
            centres[block] = 0.0f32;
            begins[block] = work.coded_start(call, own_row(block, blueprint), layout);
            ends[block] = work.coded_end(call, own_row(block, blueprint), layout);
            #[unroll]
            for channel in 0..channels {
                sums[block * channels + channel] = Results::new(0.0f32);
            }
        }
        let common_begin = work.coded_start(call, comptime!(blueprint.rows - 1), layout);
        let common_end = work.coded_end(call, 0usize, layout);
        Softmax {
            reference,
            totals,
            centres,
            sums,
            begins,
            ends,
            common_begin,
            common_end,
            blueprint,
        }
    }

    /// A place for the weights of a tile, `[blocks, tile_tokens / 8]`.
    pub fn no_weights(&self) -> Array<Operand<bf16>> {
        Array::<Operand<bf16>>::new(comptime!(
            blocks(self.blueprint) * self.blueprint.tile_tokens / 8
        ))
    }

    /// Gives the scores of the tile at `start` their scales, offsets, corrections, cap and masks. `page_logits`
    /// has those of the offset for each block, and then those of the direction.
    pub fn make_logits(
        &self,
        call: &Call,
        scores: &mut Array<f32>,
        scales: &Array<u32>,
        page_logits: &Array<f32>,
        start: u32,
    ) {
        let tokens = comptime!(self.blueprint.tile_tokens);
        let blocks = comptime!(blocks(self.blueprint));
        let count = comptime!(scores_per_block(self.blueprint));

        #[unroll]
        for index in 0..comptime!(blocks * count) {
            let scale = key_scale(scales[index % count], comptime!(self.blueprint.spec));
            let mut rest = page_logits[index / count];
            if comptime!(self.blueprint.spec.corrections().is_some()) {
                rest += f32::reinterpret(scales[count + index % count])
                    * page_logits[blocks + index / count];
            }
            scores[index] = call.capped(scores[index] * scale + rest);
        }
        if start < self.common_begin || start + comptime!(tokens as u32) > self.common_end {
            #[unroll]
            for index in 0..comptime!(blocks * count) {
                let position = start + token_of_score(comptime!(index % count), self.blueprint);
                let is_seen =
                    position >= self.begins[index / count] && position < self.ends[index / count];
                scores[index] = select(is_seen, scores[index], MASKED);
            }
        }
    }

    /// Whether all of the plane's logits are under their rows' references plus `margin`.
    pub fn is_all_under(&self, logits: &Array<f32>, margin: f32) -> bool {
        let geometry = comptime!(self.blueprint.geometry);
        if comptime!(geometry.is_mfma()) {
            // There a maximum takes two more instructions, to quieten NaNs.
            let count = comptime!(scores_per_block(self.blueprint));
            let mut is_over = false.runtime();
            #[unroll]
            for index in 0..logits.len() {
                is_over |= logits[index] - self.reference[index / count] >= margin;
            }
            in_every_lane(!is_over, geometry)
        } else {
            let mut excess = f32::new(MASKED);
            #[unroll]
            for block in 0..comptime!(blocks(self.blueprint)) {
                excess = max(excess, self.largest(logits, block) - self.reference[block]);
            }
            in_every_lane(excess < margin, geometry)
        }
    }

    /// Raises the references if a tile's logits are too far above them.
    pub fn admit(&mut self, logits: &Array<f32>) {
        if !self.is_all_under(logits, HEADROOM) {
            #[unroll]
            for block in 0..comptime!(blocks(self.blueprint)) {
                let largest = self.largest(logits, block);
                self.raise(largest, block);
            }
        }
    }

    /// Turns admitted logits into the B operands of their tile's output: each token's weight times its
    /// value's scale.
    pub fn weigh(
        &mut self,
        logits: &Array<f32>,
        scales: &Array<u32>,
        weights: &mut Array<Operand<bf16>>,
    ) {
        if comptime!(shares(self.blueprint) > 1) {
            self.weigh_share(logits, scales, weights);
        } else {
            self.weigh_pairs(logits, scales, weights);
        }
    }

    /// The lane's operand has zeros for the tokens of the other shares.
    fn weigh_share(
        &mut self,
        logits: &Array<f32>,
        scales: &Array<u32>,
        weights: &mut Array<Operand<bf16>>,
    ) {
        let (count, registers) =
            comptime!((scores_per_block(self.blueprint), shares(self.blueprint) / 2));
        let share = own_share(self.blueprint);
        let into_own_half = select(share % 2 == 0, 0x0c0c_0302u32, 0x0302_0c0cu32);
        #[unroll]
        for index in 0..count {
            let weight = exp(logits[index] - self.reference[0]);
            self.totals[0] += weight;
            if comptime!(self.blueprint.spec.has_centres()) {
                self.centres[0] += weight
                    * self.centre(
                        scales[comptime!((field_words(self.blueprint) - 1) * count + index)],
                    );
            }
            let rounded = amd::round_to_high_half(weight * high_bf16(scales[index]));
            #[unroll]
            for register in 0..registers {
                let choices = select(share / 2 == register, into_own_half, 0x0c0c_0c0cu32);
                weights[index * registers + register] =
                    Operand::<bf16>::reinterpret(amd::permute(rounded, rounded, choices));
            }
        }
    }

    fn weigh_pairs(
        &mut self,
        logits: &Array<f32>,
        scales: &Array<u32>,
        weights: &mut Array<Operand<bf16>>,
    ) {
        let blocks = comptime!(blocks(self.blueprint));
        let count = comptime!(scores_per_block(self.blueprint));
        #[unroll]
        for index in 0..comptime!(blocks * count / 2) {
            let block = comptime!(2 * index / count);
            let low = exp(logits[2 * index] - self.reference[block]);
            let high = exp(logits[2 * index + 1] - self.reference[block]);
            self.totals[block] += low + high;
            if comptime!(self.blueprint.spec.has_centres()) {
                let first =
                    comptime!((field_words(self.blueprint) - 1) * count + 2 * index % count);
                self.centres[block] += low * self.centre(scales[first]);
                self.centres[block] += high * self.centre(scales[first + 1]);
            }
            weights[index] = bf16_operand(
                low * high_bf16(scales[2 * index % count]),
                high * high_bf16(scales[2 * index % count + 1]),
                comptime!(self.blueprint.geometry),
            );
        }
    }

    /// From a token's last word of fields. It is in the scale word if the key needs no half of that.
    fn centre(&self, word: u32) -> f32 {
        if comptime!(self.blueprint.spec.values.plane().is_some()) {
            f32::reinterpret(word)
        } else {
            low_bf16(word)
        }
    }

    fn largest(&self, logits: &Array<f32>, #[comptime] block: usize) -> f32 {
        let count = comptime!(scores_per_block(self.blueprint));
        let mut largest = logits[block * count];
        #[unroll]
        for index in 1..count {
            largest = max(largest, logits[block * count + index]);
        }
        largest
    }

    fn raise(&mut self, largest: f32, #[comptime] block: usize) {
        let channels = comptime!(sums_per_block(self.blueprint));
        let raised = row_max(max(self.reference[block], largest), self.blueprint);
        let factor = exp(self.reference[block] - raised);
        self.reference[block] = raised;
        self.totals[block] *= factor;
        if comptime!(self.blueprint.spec.has_centres()) {
            self.centres[block] *= factor;
        }
        let factors = by_sum(factor, comptime!(self.blueprint.geometry));
        #[unroll]
        for channel in 0..channels {
            self.sums[block * channels + channel] *= factors;
        }
    }
}
