//! A plane's running softmax.

use super::exp::exp;
use super::lanes::{in_every_lane, own_row, own_share, row_max, shares};
use super::products::zeros;
use super::tables::bf16_operand;
use super::tile::{field_words, token_of_score};
use super::{
    Results, amd, blocks, emulated, fma, is_doubled, nvidia, own_rows, scores_per_row, sums,
    sums_per_block,
};
use crate::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::attention::work::{Call, Work};
use crate::attention::{HEADROOM, MASKED, NO_LOGIT};
use crate::common::bits::{high_bf16, low_bf16};
use crate::common::fields::key_scale;
use cubecl::prelude::*;

/// All but `sums` are for each of the lane's own rows.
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
        let rows = comptime!(own_rows(blueprint));
        let mut reference = Array::<f32>::new(rows);
        let mut totals = Array::<f32>::new(rows);
        let mut centres = Array::<f32>::new(rows);
        let mut begins = Array::<u32>::new(rows);
        let mut ends = Array::<u32>::new(rows);
        #[unroll]
        for row in 0..rows {
            reference[row] = NO_LOGIT;
            totals[row] = 0.0f32;
            centres[row] = 0.0f32;
            begins[row] = work.coded_start(call, own_row(row, blueprint), layout);
            ends[row] = work.coded_end(call, own_row(row, blueprint), layout);
        }
        let sums = zeros(comptime!(sums(blueprint)));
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

    /// Takes over from that of another tier, whose values are in the same basis.
    pub fn go_on_from(&mut self, earlier: &Softmax) {
        #[unroll]
        for row in 0..comptime!(own_rows(self.blueprint)) {
            self.reference[row] = earlier.reference[row];
            self.totals[row] = earlier.totals[row];
            self.centres[row] = earlier.centres[row];
        }
        #[unroll]
        for index in 0..self.sums.len() {
            self.sums[index] = earlier.sums[index];
        }
    }

    /// A place for the weights of a tile, `[blocks, tile_tokens / 8]`.
    pub fn no_weights(&self) -> Array<u32> {
        Array::<u32>::new(comptime!(blocks(self.blueprint) * self.blueprint.tile_tokens / 8))
    }

    /// Gives a tile's scores their scales, offsets and corrections. `page_logits` has those of the offset for each row, and
    /// then those of the direction.
    pub fn add_page_terms(
        &self,
        scores: &mut Array<f32>,
        scales: &Array<u32>,
        page_logits: &Array<f32>,
    ) {
        let rows = comptime!(own_rows(self.blueprint));
        let count = comptime!(scores_per_row(self.blueprint));

        #[unroll]
        for index in 0..comptime!(rows * count) {
            let scale = key_scale(scales[index % count], comptime!(self.blueprint.spec));
            let mut rest = page_logits[index / count];
            if comptime!(self.blueprint.spec.corrections().is_some()) {
                rest += f32::reinterpret(scales[count + index % count])
                    * page_logits[rows + index / count];
            }
            scores[index] = scores[index] * scale + rest;
        }
    }

    /// Makes those of the tile at `start` into its logits.
    pub fn cap_and_mask(&self, call: &Call, scores: &mut Array<f32>, start: u32) {
        let tokens = comptime!(self.blueprint.tile_tokens);
        let rows = comptime!(own_rows(self.blueprint));
        let count = comptime!(scores_per_row(self.blueprint));
        #[unroll]
        for index in 0..comptime!(rows * count) {
            scores[index] = call.capped(scores[index]);
        }
        if start < self.common_begin || start + comptime!(tokens as u32) > self.common_end {
            #[unroll]
            for index in 0..comptime!(rows * count) {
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
            let count = comptime!(scores_per_row(self.blueprint));
            let mut is_over = false.runtime();
            #[unroll]
            for index in 0..logits.len() {
                is_over |= logits[index] - self.reference[index / count] >= margin;
            }
            in_every_lane(!is_over, geometry)
        } else {
            let mut excess = f32::new(MASKED);
            #[unroll]
            for row in 0..comptime!(own_rows(self.blueprint)) {
                excess = max(excess, self.largest(logits, row) - self.reference[row]);
            }
            in_every_lane(excess < margin, geometry)
        }
    }

    /// Raises the references if a tile's logits are too far above them.
    pub fn admit(&mut self, logits: &Array<f32>) {
        if !self.is_all_under(logits, HEADROOM) {
            self.raise_to(logits);
        }
    }

    pub fn raise_to(&mut self, logits: &Array<f32>) {
        #[unroll]
        for row in 0..comptime!(own_rows(self.blueprint)) {
            let largest = self.largest(logits, row);
            self.raise(largest, row);
        }
    }

    /// Turns admitted logits into the B operands of their tile's output: each token's weight times its
    /// value's scale.
    pub fn weigh(&mut self, logits: &Array<f32>, scales: &Array<u32>, weights: &mut Array<u32>) {
        if comptime!(shares(self.blueprint) > 1) {
            self.weigh_share(logits, scales, weights);
        } else if comptime!(self.blueprint.geometry.is_mfma()) {
            self.weigh_pairs(logits, scales, weights);
        } else {
            let count = comptime!(scores_per_row(self.blueprint));
            let mut own = Array::<f32>::new(logits.len());
            #[unroll]
            for index in 0..logits.len() {
                own[index] =
                    self.weight(logits, scales, comptime!(index / count), comptime!(index % count));
            }
            let operands = transposed(&own, comptime!(self.blueprint));
            #[unroll]
            for index in 0..weights.len() {
                weights[index] = operands[index];
            }
        }
    }

    /// Counts the weight of one of a row's scores, and returns it times its value's scale.
    fn weight(
        &mut self,
        logits: &Array<f32>,
        scales: &Array<u32>,
        #[comptime] row: usize,
        #[comptime] index: usize,
    ) -> f32 {
        let count = comptime!(scores_per_row(self.blueprint));
        let weight = exp(
            logits[row * count + index] - self.reference[row],
            comptime!(self.blueprint.geometry),
        );
        self.totals[row] += weight;
        if comptime!(self.blueprint.spec.has_centres()) {
            let centre =
                self.centre(scales[comptime!((field_words(self.blueprint) - 1) * count + index)]);
            self.centres[row] += weight * centre;
        }
        weight * high_bf16(scales[index])
    }

    /// The lane's operand has zeros for the tokens of the other shares.
    fn weigh_share(&mut self, logits: &Array<f32>, scales: &Array<u32>, weights: &mut Array<u32>) {
        let (count, registers) =
            comptime!((scores_per_row(self.blueprint), shares(self.blueprint) / 2));
        let share = own_share(self.blueprint);
        let into_own_half = select(share % 2 == 0, 0x0c0c_0302u32, 0x0302_0c0cu32);
        #[unroll]
        for index in 0..count {
            let rounded = amd::round_to_high_half(self.weight(logits, scales, 0usize, index));
            #[unroll]
            for register in 0..registers {
                let choices = select(share / 2 == register, into_own_half, 0x0c0c_0c0cu32);
                weights[index * registers + register] = amd::permute(rounded, rounded, choices);
            }
        }
    }

    fn weigh_pairs(&mut self, logits: &Array<f32>, scales: &Array<u32>, weights: &mut Array<u32>) {
        #[unroll]
        for index in 0..comptime!(scores_per_row(self.blueprint) / 2) {
            let low = self.weight(logits, scales, 0usize, comptime!(2 * index));
            let high = self.weight(logits, scales, 0usize, comptime!(2 * index + 1));
            weights[index] =
                u32::reinterpret(bf16_operand(low, high, comptime!(self.blueprint.geometry)));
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

    /// Of this lane's logits of a row.
    fn largest(&self, logits: &Array<f32>, #[comptime] row: usize) -> f32 {
        let count = comptime!(scores_per_row(self.blueprint));
        let mut largest = logits[row * count];
        #[unroll]
        for index in 1..count {
            largest = max(largest, logits[row * count + index]);
        }
        largest
    }

    fn raise(&mut self, largest: f32, #[comptime] row: usize) {
        let channels = comptime!(sums_per_block(self.blueprint));
        let raised = row_max(max(self.reference[row], largest), self.blueprint);
        let factor = exp(self.reference[row] - raised, comptime!(self.blueprint.geometry));
        self.reference[row] = raised;
        self.totals[row] *= factor;
        if comptime!(self.blueprint.spec.has_centres()) {
            self.centres[row] *= factor;
        }
        if comptime!(self.blueprint.geometry == Geometry::Fma) {
            fma::rescale(&mut self.sums, factor, comptime!(self.blueprint));
        } else {
            let mut factors = Results::new(factor);
            if comptime!(own_rows(self.blueprint) > 1) {
                factors.insert(comptime!(1 - row % 2), 1.0f32);
            }
            #[unroll]
            for channel in 0..channels {
                self.sums[comptime!(row / 2 * channels + channel)] *= factors;
            }
        }
    }
}

/// The operands of a tile's weights, outside MFMA. A lane has two queries of one token, and must supply two tokens of one query.
/// With no matrix instruction they stay as they are.
#[cube]
pub(super) fn transposed(weights: &Array<f32>, #[comptime] blueprint: Blueprint) -> Array<u32> {
    let (geometry, count) = comptime!((blueprint.geometry, scores_per_row(blueprint)));
    let mut operands = Array::<u32>::new(comptime!(blocks(blueprint) * count));
    #[unroll]
    for index in 0..comptime!(blocks(blueprint) * count) {
        let low = comptime!(index / count * 2 * count + index % count);
        let high = comptime!(if is_doubled(blueprint) { low } else { low + count });
        operands[index] = if comptime!(geometry == Geometry::Fma) {
            u32::reinterpret(weights[low])
        } else {
            let word = u32::reinterpret(bf16_operand(weights[low], weights[high], geometry));
            if comptime!(geometry == Geometry::Mma) {
                nvidia::transpose(word)
            } else {
                emulated::transpose(word, geometry)
            }
        };
    }
    operands
}
