//! A plane's running softmax.

use super::exp::exp;
use super::tables::{Operand, operand};
use super::tile::{field_words, token_of_score};
use super::{Results, blocks, fragment_column, own_row, sums_per_block};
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
    /// As `products::add_values` lays them out.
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
        let count = comptime!(tokens / 4);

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
                let position = start + token_of_score(comptime!(index % count));
                let is_seen =
                    position >= self.begins[index / count] && position < self.ends[index / count];
                scores[index] = select(is_seen, scores[index], MASKED);
            }
        }
    }

    /// Whether all of the plane's logits are under their rows' references plus `margin`.
    pub fn is_all_under(&self, logits: &Array<f32>, margin: f32) -> bool {
        let mut excess = f32::new(MASKED);
        #[unroll]
        for block in 0..comptime!(blocks(self.blueprint)) {
            excess = max(excess, self.largest(logits, block) - self.reference[block]);
        }
        plane_all(excess < margin)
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
        let blocks = comptime!(blocks(self.blueprint));
        let count = comptime!(self.blueprint.tile_tokens / 4);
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
            weights[index] = operand::<bf16>(
                low * high_bf16(scales[2 * index % count]),
                high * high_bf16(scales[2 * index % count + 1]),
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
        let count = comptime!(self.blueprint.tile_tokens / 4);
        let mut largest = logits[block * count];
        #[unroll]
        for index in 1..count {
            largest = max(largest, logits[block * count + index]);
        }
        largest
    }

    fn raise(&mut self, largest: f32, #[comptime] block: usize) {
        let channels = comptime!(sums_per_block(self.blueprint));
        let raised = row_max(max(self.reference[block], largest));
        let factor = exp(self.reference[block] - raised);
        self.reference[block] = raised;
        self.totals[block] *= factor;
        if comptime!(self.blueprint.spec.has_centres()) {
            self.centres[block] *= factor;
        }
        let factors = by_column(factor);
        #[unroll]
        for channel in 0..channels {
            self.sums[block * channels + channel] *= factors;
        }
    }
}

/// The sum over the four lanes of a fragment row.
#[cube]
pub(super) fn row_sum(value: f32) -> f32 {
    let half = value + plane_shuffle_xor(value, 1u32);
    half + plane_shuffle_xor(half, 2u32)
}

/// The largest over them.
#[cube]
pub(super) fn row_max(value: f32) -> f32 {
    let half = max(value, plane_shuffle_xor(value, 1u32));
    max(half, plane_shuffle_xor(half, 2u32))
}

/// Queries are the rows of the scores but the columns of the sums. From a value for each fragment
/// row, this gives those of the two queries in the lane's sums.
#[cube]
pub(super) fn by_column(value: f32) -> Results {
    let mut pair = Results::empty();
    pair.insert(0usize, plane_shuffle(value, 8 * fragment_column() as u32));
    pair.insert(1usize, plane_shuffle(value, 8 * fragment_column() as u32 + 4));
    pair
}
