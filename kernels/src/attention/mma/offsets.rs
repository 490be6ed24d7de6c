//! Each query's logit for a page's key offset. It can be far larger than the scores, so it is
//! computed in f32 and not on the tensor cores.

use super::{LANES, block_rows, blocks};
use crate::attention::plan::Blueprint;
use crate::attention::queries::add_dot;
use crate::common::Quad;
use crate::common::bits::bf16_quad;
use cubecl::prelude::*;

#[derive(CubeType)]
pub(super) struct Offsets {
    /// Two words for every [`LANES`]th quad of the next offset.
    words: Array<u32>,
    /// For the lane's own row in each block.
    pub logits: Array<f32>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

fn quads(blueprint: Blueprint) -> usize {
    blueprint.spec.layout.offset_words() / 2
}

#[cube]
impl Offsets {
    pub fn new(#[comptime] blueprint: Blueprint) -> Offsets {
        let blocks = comptime!(blocks(blueprint));
        let mut logits = Array::<f32>::new(blocks);
        #[unroll]
        for block in 0..blocks {
            logits[block] = 0.0f32;
        }
        let words = Array::new(comptime!(2 * quads(blueprint).div_ceil(LANES).max(1)));
        Offsets { words, logits, blueprint }
    }

    /// Starts loading the offset of a block.
    pub fn load(&mut self, pool: &[u32], block: usize) {
        let quads = comptime!(quads(self.blueprint));
        let first = block + comptime!(self.blueprint.spec.layout.offset_start());
        #[unroll]
        for pass in 0..comptime!(quads.div_ceil(LANES)) {
            let quad = min(pass * LANES + UNIT_POS_X as usize, comptime!(quads - 1));
            self.words[2 * pass] = pool[first + 2 * quad];
            self.words[2 * pass + 1] = pool[first + 2 * quad + 1];
        }
    }

    /// Computes the logits of the offset last loaded.
    pub fn update_logits(&mut self, plain: &Shared<[Quad]>) {
        let quads = comptime!(quads(self.blueprint));
        let rows = comptime!(block_rows(self.blueprint));
        let lane = UNIT_POS_X as usize;
        #[unroll]
        for block in 0..comptime!(if quads > 0 { blocks(self.blueprint) } else { 0 }) {
            let mut dots = Array::<f32>::new(rows);
            #[unroll]
            for row in 0..rows {
                dots[row] = 0.0f32;
            }
            #[unroll]
            for pass in 0..comptime!(quads.div_ceil(LANES)) {
                let quad = pass * LANES + lane;
                if quad < quads {
                    let offset = bf16_quad(self.words[2 * pass], self.words[2 * pass + 1]);
                    #[unroll]
                    for row in 0..rows {
                        let query = plain[comptime!((block * rows + row) * quads) + quad];
                        dots[row] = add_dot(dots[row], query, offset);
                    }
                }
            }
            // In each round a lane keeps half of its rows and sends the other half to the lane that
            // keeps those. That leaves it with its own row, in a shuffle for each.
            #[unroll]
            for round in 1..4usize {
                let kept = comptime!(rows >> round);
                let partner = comptime!(LANES >> round);
                let keeps_upper = lane & partner != 0;
                #[unroll]
                for row in 0..comptime!(kept.max(1)) {
                    let sent = select(keeps_upper, dots[row], dots[row + kept]);
                    let own = select(keeps_upper, dots[row + kept], dots[row]);
                    dots[row] = own + plane_shuffle_xor(sent, comptime!(partner as u32));
                }
            }
            self.logits[block] = super::softmax::row_sum(dots[0]);
        }
    }
}
