//! The running softmax of a plane's own four rows.
//!
//! Sixteen lanes share a fragment row's rows, and divide a round's tokens. A lane's four logits are `[blocks, its tokens]`.

use super::partials::Places;
use super::{PLANES, ROWS};
use crate::async_copy::Words;
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::blocks;
use crate::attention::mma::exp::exp;
use crate::attention::mma::lanes::in_every_lane;
use crate::attention::queries::add_dot;
use crate::attention::work::{Call, Work};
use crate::attention::{HEADROOM, MASKED, NO_LOGIT};
use crate::common::Quad;
use crate::common::bits::{bf16_quad, high_bf16, low_bf16};
use cubecl::prelude::*;

fn own_tokens(blueprint: Blueprint) -> usize {
    4 / blocks(blueprint)
}

#[cube]
pub(super) fn own_fragment_row(#[comptime] blueprint: Blueprint) -> usize {
    UNIT_POS_Y as usize * comptime!(blueprint.geometry.rows() / PLANES) + UNIT_POS_X as usize / 16
}

#[cube]
fn own_row(#[comptime] block: usize, #[comptime] blueprint: Blueprint) -> usize {
    comptime!(block * blueprint.geometry.rows()) + own_fragment_row(blueprint)
}

#[derive(CubeType)]
pub(super) struct Softmax {
    reference: Array<f32>,
    /// Of this lane's tokens only.
    totals: Array<f32>,
    /// Every row reads every position between these two.
    common_begin: u32,
    common_end: u32,
    /// The scale word of each of the lane's tokens, and then their corrections.
    fields: Array<u32>,
    /// The rows' logits for the page's offset and direction, `[2, blocks]`.
    page_logits: Array<f32>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Softmax {
    pub fn new(call: &Call, work: &Work, #[comptime] blueprint: Blueprint) -> Softmax {
        let (layout, blocks) = comptime!((blueprint.spec.layout, blocks(blueprint)));
        let mut own = Softmax {
            reference: Array::new(blocks),
            totals: Array::new(blocks),
            common_begin: work.coded_start(call, comptime!(ROWS - 1), layout),
            common_end: work.coded_end(call, 0usize, layout),
            fields: Array::new(comptime!(own_tokens(blueprint) * 3 / 2)),
            page_logits: Array::new(comptime!(2 * blocks)),
            blueprint,
        };
        #[unroll]
        for block in 0..blocks {
            own.reference[block] = NO_LOGIT;
            own.totals[block] = 0.0f32;
        }
        own
    }

    /// Starts loading those of the round at `first_row` of a block.
    pub fn load_fields(&mut self, pool: &[u32], block: usize, first_row: u32) {
        let (spec, tokens) = comptime!((self.blueprint.spec, own_tokens(self.blueprint)));
        let row = first_row as usize + UNIT_POS_X as usize % 16 * tokens;
        #[unroll]
        for token in 0..tokens {
            self.fields[token] = pool[block + comptime!(spec.layout.scales_start() + token) + row];
        }
        #[unroll]
        for word in 0..comptime!(spec.corrections().map_or(0, |_| tokens / 2)) {
            let first = comptime!(spec.corrections().unwrap_or(0) + word);
            self.fields[tokens + word] = pool[block + first + row / 2];
        }
    }

    /// Starts loading the lane's quad of a block's offset and of its direction.
    pub fn load_page(&self, pool: &[u32], block: usize, words: &mut Words) {
        let spec = comptime!(self.blueprint.spec);
        let quad = UNIT_POS_X as usize % comptime!(spec.keys.quads());
        #[unroll]
        for word in 0..comptime!(2 * spec.page_vectors()) {
            let first =
                comptime!(spec.layout.offset_start() + word / 2 * spec.layout.offset_words());
            words.insert(word, pool[block + comptime!(first + word % 2) + 2 * quad]);
        }
    }

    /// Takes their logits, with the `plain` queries.
    pub fn open_page(&mut self, words: Words, plain: &Shared<[Quad]>) {
        let blueprint = comptime!(self.blueprint);
        let (quads, blocks) = comptime!((blueprint.spec.keys.quads(), blocks(blueprint)));
        #[unroll]
        for index in 0..comptime!(blueprint.spec.page_vectors() * blocks) {
            let first = comptime!(index / blocks * 2);
            let row = own_row(comptime!(index % blocks), blueprint);
            let query = plain[row * quads + UNIT_POS_X as usize % quads];
            let channels = bf16_quad(words.extract(first), words.extract(comptime!(first + 1)));
            self.page_logits[index] = sum_of(add_dot(0.0f32, query, channels), quads);
        }
    }

    /// From the scores of the round at `start`.
    pub fn logits(&self, call: &Call, work: &Work, latent: Quad, rope: Quad, start: u32) -> Quad {
        let blueprint = comptime!(self.blueprint);
        let (tokens, blocks) = comptime!((own_tokens(blueprint), blocks(blueprint)));
        let mut logits = Quad::empty();
        #[unroll]
        for index in 0..4usize {
            let (block, token) = comptime!((index / tokens, index % tokens));
            let mut logit = rope.extract(index) * low_bf16(self.fields[token]);
            if comptime!(blueprint.spec.format().protects_keys()) {
                let word = self.fields[comptime!(tokens + token / 2)];
                let correction =
                    if comptime!(token % 2 == 0) { low_bf16(word) } else { high_bf16(word) };
                logit += self.page_logits[block] + correction * self.page_logits[blocks + block];
            }
            logit += latent.extract(index) * high_bf16(self.fields[token]);
            logits.insert(index, call.capped(logit));
        }
        if start < self.common_begin
            || start + comptime!(blueprint.tile_tokens as u32) > self.common_end
        {
            #[unroll]
            for index in 0..4usize {
                let row = own_row(comptime!(index / tokens), blueprint);
                let layout = comptime!(blueprint.spec.layout);
                let position =
                    start + (UNIT_POS_X as usize % 16 * tokens + comptime!(index % tokens)) as u32;
                let is_seen = position >= work.coded_start(call, row, layout)
                    && position < work.coded_end(call, row, layout);
                logits.insert(index, select(is_seen, logits.extract(index), MASKED));
            }
        }
        logits
    }

    /// Raises the references if some logits are too far above them, and returns the factors on their rows' sums.
    pub fn admit(&mut self, logits: Quad) -> Array<f32> {
        let blueprint = comptime!(self.blueprint);
        let (geometry, tokens, blocks) =
            comptime!((blueprint.geometry, own_tokens(blueprint), blocks(blueprint)));
        let mut factors = Array::<f32>::new(blocks);
        let mut is_over = false.runtime();
        #[unroll]
        for index in 0..4usize {
            factors[comptime!(index / tokens)] = 1.0f32;
            is_over |=
                logits.extract(index) - self.reference[comptime!(index / tokens)] >= HEADROOM;
        }
        if !in_every_lane(!is_over, geometry) {
            #[unroll]
            for block in 0..blocks {
                let mut raised = self.reference[block];
                #[unroll]
                for token in 0..tokens {
                    raised = max(raised, logits.extract(comptime!(block * tokens + token)));
                }
                #[unroll]
                for bit in 0..4u32 {
                    raised = max(raised, plane_shuffle_xor(raised, comptime!(1u32 << bit)));
                }
                factors[block] = exp(self.reference[block] - raised, geometry);
                self.reference[block] = raised;
                self.totals[block] *= factors[block];
            }
        }
        factors
    }

    /// Counts the weights of admitted logits, and returns each times its latent's scale. That of a token which is not read may
    /// be anything, NaN included.
    pub fn weigh(&mut self, logits: Quad) -> Quad {
        let tokens = comptime!(own_tokens(self.blueprint));
        let mut weights = Quad::empty();
        #[unroll]
        for index in 0..4usize {
            let (block, logit) = (comptime!(index / tokens), logits.extract(index));
            let weight = exp(logit - self.reference[block], comptime!(self.blueprint.geometry));
            let scale = high_bf16(self.fields[comptime!(index % tokens)]);
            self.totals[block] += weight;
            weights.insert(index, select(logit == MASKED, 0.0f32, weight * scale));
        }
        weights
    }

    /// Ends its rows' partial results.
    pub fn write(&self, partials: &mut [Quad], places: &Places) {
        let spec = comptime!(self.blueprint.spec);
        #[unroll]
        for block in 0..comptime!(blocks(self.blueprint)) {
            let row = own_row(block, comptime!(self.blueprint));
            let mut stats = Quad::new(sum_of(self.totals[block], 16usize));
            stats.insert(0usize, self.reference[block]);
            if UNIT_POS_X % 16 == 0 {
                places.write(partials, row, comptime!(spec.values.quads()).runtime(), stats);
            }
        }
    }
}

/// The sum over so many neighbouring `lanes`.
#[cube]
fn sum_of(value: f32, #[comptime] lanes: usize) -> f32 {
    let mut sum = value;
    #[unroll]
    for bit in 0..comptime!(lanes.ilog2()) {
        sum += plane_shuffle_xor(sum, comptime!(1u32 << bit));
    }
    sum
}
