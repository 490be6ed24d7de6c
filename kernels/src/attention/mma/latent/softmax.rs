//! The running softmax of a plane's own four rows.
//!
//! Sixteen lanes share a fragment row's rows, and divide a round's tokens. A lane's four logits are `[blocks, its tokens]`.

use super::PLANES;
use super::fields::{Fields, of_page};
use super::rows::{Rows, write_quad};
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::blocks;
use crate::attention::mma::exp::exp;
use crate::attention::mma::lanes::in_every_lane;
use crate::attention::queries::add_dot;
use crate::attention::work::Call;
use crate::attention::{HEADROOM, MASKED, NO_LOGIT};
use crate::common::Quad;
use cubecl::prelude::*;

pub(super) fn own_tokens(blueprint: Blueprint) -> usize {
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
    /// The rows' logits for the page's offset and direction, `[2, blocks]`.
    page_logits: Array<f32>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Softmax {
    pub fn new(#[comptime] blueprint: Blueprint) -> Softmax {
        let blocks = comptime!(blocks(blueprint));
        let mut own = Softmax {
            reference: Array::new(blocks),
            totals: Array::new(blocks),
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

    /// Takes the logits of a page's offset and direction, with the `plain` queries.
    pub fn open_page(&mut self, fields: &Shared<[u32]>, plain: &Shared<[Quad]>) {
        let blueprint = comptime!(self.blueprint);
        let (quads, blocks) = comptime!((blueprint.spec.keys.quads(), blocks(blueprint)));
        #[unroll]
        for index in 0..comptime!(blueprint.spec.page_vectors() * blocks) {
            let row = own_row(comptime!(index % blocks), blueprint);
            let query = plain[row * quads + UNIT_POS_X as usize % quads];
            let channels =
                of_page(fields, comptime!(index / blocks), UNIT_POS_X as usize % quads, blueprint);
            self.page_logits[index] = sum_of(add_dot(0.0f32, query, channels), quads);
        }
    }

    /// From a round's scores, before any mask.
    pub fn logits(&self, call: &Call, latent: Quad, rope: Quad, fields: &Fields) -> Quad {
        let blueprint = comptime!(self.blueprint);
        let (tokens, blocks) = comptime!((own_tokens(blueprint), blocks(blueprint)));
        let mut logits = Quad::empty();
        #[unroll]
        for index in 0..4usize {
            let (block, token) = comptime!((index / tokens, index % tokens));
            let mut logit = rope.extract(index) * fields.rope_scales[token];
            if comptime!(blueprint.spec.format().protects_keys()) {
                logit += self.page_logits[block]
                    + fields.corrections[token] * self.page_logits[blocks + block];
            }
            logit += latent.extract(index) * fields.latent_scales[token];
            logits.insert(index, call.capped(logit));
        }
        logits
    }

    /// Masks the logits of the round at `start`, and raises the references if some are too far above them. Both are rare, and
    /// so share a branch. Returns the factors on the rows' sums.
    pub fn admit(&mut self, logits: &mut Quad, rows: &Rows, start: u32) -> Array<f32> {
        let blueprint = comptime!(self.blueprint);
        let (geometry, tokens, blocks) =
            comptime!((blueprint.geometry, own_tokens(blueprint), blocks(blueprint)));
        let mut factors = Array::<f32>::new(blocks);
        let mut is_rare = !rows.all_read(start, start + comptime!(blueprint.tile_tokens as u32));
        #[unroll]
        for index in 0..4usize {
            factors[comptime!(index / tokens)] = 1.0f32;
            is_rare |=
                logits.extract(index) - self.reference[comptime!(index / tokens)] >= HEADROOM;
        }
        if !in_every_lane(!is_rare, geometry) {
            #[unroll]
            for block in 0..blocks {
                let mut raised = self.reference[block];
                #[unroll]
                for token in 0..tokens {
                    let position = start + (UNIT_POS_X as usize % 16 * tokens + token) as u32;
                    let (index, is_read) = (
                        comptime!(block * tokens + token),
                        rows.reads(own_row(block, blueprint), position),
                    );
                    logits.insert(index, select(is_read, logits.extract(index), MASKED));
                    raised = max(raised, logits.extract(index));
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
    pub fn weigh(&mut self, logits: Quad, fields: &Fields) -> Quad {
        let tokens = comptime!(own_tokens(self.blueprint));
        let mut weights = Quad::empty();
        #[unroll]
        for index in 0..4usize {
            let (block, logit) = (comptime!(index / tokens), logits.extract(index));
            let weight = exp(logit - self.reference[block], comptime!(self.blueprint.geometry));
            let scale = fields.latent_scales[comptime!(index % tokens)];
            self.totals[block] += weight;
            weights.insert(index, select(logit == MASKED, 0.0f32, weight * scale));
        }
        weights
    }

    /// Ends its rows' partial results.
    pub fn write(&self, partials: &mut [Quad], rows: &Rows) {
        let spec = comptime!(self.blueprint.spec);
        #[unroll]
        for block in 0..comptime!(blocks(self.blueprint)) {
            let row = own_row(block, comptime!(self.blueprint));
            let mut stats = Quad::new(sum_of(self.totals[block], 16usize));
            stats.insert(0usize, self.reference[block]);
            if UNIT_POS_X % 16 == 0 {
                write_quad(
                    partials,
                    rows.place(row),
                    comptime!(spec.values.quads()).runtime(),
                    stats,
                );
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
