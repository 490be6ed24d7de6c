//! A cube's running softmax. A unit has one token of each tile, and all have the same references.

use super::VALUE_PAIRS;
use crate::attention::blueprint::Blueprint;
use crate::attention::{HEADROOM, NO_LOGIT};
use crate::common::{Quad, largest_of};
use cubecl::prelude::*;

pub(super) fn shared_words(blueprint: Blueprint) -> usize {
    blueprint.rows + 1
}

#[derive(CubeType)]
pub(super) struct Softmax {
    pub reference: Array<Quad>,
    /// Of this unit's weights, and then of its weighted centres.
    pub totals: Array<Quad>,
    /// `[channels, row_quads]`.
    pub sums: Array<Quad>,
    /// Each row's largest logit of those that passed its headroom, as an [`ordered`] word. Then the end of the last tile
    /// whose values were needed.
    news: Shared<[Atomic<u32>]>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Softmax {
    /// A barrier must follow.
    pub fn new(#[comptime] blueprint: Blueprint) -> Softmax {
        let row_quads = comptime!(blueprint.rows / 4);
        let news = Shared::<[Atomic<u32>]>::new_slice(comptime!(shared_words(blueprint)));
        if UNIT_POS < comptime!(shared_words(blueprint) as u32) {
            news[UNIT_POS as usize].store(select(
                UNIT_POS < comptime!(blueprint.rows as u32),
                ordered(f32::new(NO_LOGIT)),
                0u32,
            ));
        }
        Softmax {
            reference: filled(NO_LOGIT, row_quads),
            totals: filled(0.0f32, comptime!(2 * row_quads)),
            sums: filled(0.0f32, comptime!(row_quads * 2 * VALUE_PAIRS)),
            news,
            blueprint,
        }
    }

    /// Tells the cube of any of a token's logits that is too far above its reference. That is rare, so a tile needs no
    /// maximum. With sparse values, it also tells of any that is not `negligible` in the tile that ends at `end`.
    pub fn announce(&self, logits: &Array<Quad>, negligible: f32, end: u32) {
        #[unroll]
        for quad in 0..logits.len() {
            let excess = largest_of(logits[quad] - self.reference[quad]);
            if excess > HEADROOM {
                #[unroll]
                for within in 0..4usize {
                    let logit = logits[quad].extract(within);
                    if logit - self.reference[quad].extract(within) > HEADROOM {
                        self.news[4 * quad + within].fetch_max(ordered(logit));
                    }
                }
            }
            if comptime!(self.blueprint.sparse) {
                if excess >= negligible {
                    self.news[comptime!(self.blueprint.rows)].fetch_max(end);
                }
            }
        }
    }

    /// After a barrier, whether any unit needs the values of that tile.
    pub fn needs_values(&self, end: u32) -> bool {
        if comptime!(self.blueprint.sparse) {
            self.news[comptime!(self.blueprint.rows)].load() == end
        } else {
            true.runtime()
        }
    }

    /// After that barrier, raises the references to what was announced, and counts a quad of this unit's weights.
    pub fn weigh(&mut self, logits: Quad, centre: f32, #[comptime] quad: usize) -> Quad {
        let row_quads = comptime!(self.blueprint.rows / 4);
        let mut announced = Quad::empty();
        #[unroll]
        for within in 0..4usize {
            announced.insert(within, unordered(self.news[4 * quad + within].load()));
        }
        if largest_of(announced - self.reference[quad]) > 0.0f32 {
            let raised = max(self.reference[quad], announced);
            let factor = (self.reference[quad] - raised).exp();
            self.reference[quad] = raised;
            self.totals[quad] *= factor;
            self.totals[row_quads + quad] *= factor;
            #[unroll]
            for channel in 0..comptime!(2 * VALUE_PAIRS) {
                self.sums[channel * row_quads + quad] *= factor;
            }
        }
        let weights = (logits - self.reference[quad]).exp();
        self.totals[quad] += weights;
        if comptime!(self.blueprint.spec.has_centres()) {
            self.totals[row_quads + quad] += weights * Quad::new(centre);
        }
        weights
    }
}

/// A word that compares as the float does.
#[cube]
fn ordered(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    bits ^ select(bits >> 31 == 0, 0x8000_0000u32, 0xffff_ffffu32)
}

#[cube]
fn unordered(word: u32) -> f32 {
    f32::reinterpret(word ^ select(word >> 31 == 0, 0xffff_ffffu32, 0x8000_0000u32))
}

#[cube]
fn filled(#[comptime] value: f32, #[comptime] length: usize) -> Array<Quad> {
    let mut quads = Array::<Quad>::new(length);
    #[unroll]
    for index in 0..length {
        quads[index] = Quad::new(value);
    }
    quads
}
