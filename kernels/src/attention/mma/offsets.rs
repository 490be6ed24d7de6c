//! Each query's logits for a page's key offset and its direction. The first can be far larger than the
//! scores, so they are computed in f32 and not on the tensor cores.

use super::{LANES, block_rows, blocks};
use crate::attention::blueprint::Blueprint;
use crate::attention::queries::add_dot;
use crate::common::Quad;
use crate::common::bits::bf16_quad;
use cubecl::prelude::*;

#[derive(CubeType)]
pub(super) struct Offsets {
    /// For each of the next page's vectors, two words for every [`LANES`]th quad.
    words: Array<u32>,
    /// For the lane's own row in each block: the offset's logits, and then the direction's.
    pub logits: Array<f32>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

fn passes(blueprint: Blueprint) -> usize {
    blueprint.spec.keys.quads().div_ceil(LANES)
}

#[cube]
impl Offsets {
    pub fn new(#[comptime] blueprint: Blueprint) -> Offsets {
        let mut logits = Array::<f32>::new(comptime!(2 * blocks(blueprint)));
        #[unroll]
        for index in 0..logits.len() {
            logits[index] = 0.0f32;
        }
        Offsets { words: Array::new(comptime!(4 * passes(blueprint))), logits, blueprint }
    }

    /// Starts loading those of a block.
    pub fn load(&mut self, pool: &[u32], block: usize) {
        let spec = comptime!(self.blueprint.spec);
        let passes = comptime!(passes(self.blueprint));
        #[unroll]
        for index in 0..comptime!(spec.page_vectors() * passes) {
            let first =
                comptime!(spec.layout.offset_start() + index / passes * spec.layout.offset_words());
            let quad = min(
                comptime!(index % passes * LANES) + UNIT_POS_X as usize,
                comptime!(spec.keys.quads() - 1),
            );
            self.words[2 * index] = pool[block + first + 2 * quad];
            self.words[2 * index + 1] = pool[block + first + 2 * quad + 1];
        }
    }

    /// Computes the logits of those last loaded.
    pub fn update_logits(&mut self, plain: &Shared<[Quad]>) {
        let quads = comptime!(self.blueprint.spec.keys.quads());
        let vectors = comptime!(self.blueprint.spec.page_vectors());
        let passes = comptime!(passes(self.blueprint));
        let rows = comptime!(block_rows(self.blueprint));
        let lane = UNIT_POS_X as usize;
        #[unroll]
        for block in 0..comptime!(if vectors > 0 { blocks(self.blueprint) } else { 0 }) {
            // `[rows, vectors]`.
            let mut dots = Array::<f32>::new(comptime!(rows * vectors));
            #[unroll]
            for index in 0..comptime!(rows * vectors) {
                dots[index] = 0.0f32;
            }
            #[unroll]
            for pass in 0..passes {
                let quad = pass * LANES + lane;
                if quad < quads {
                    #[unroll]
                    for index in 0..comptime!(rows * vectors) {
                        let first = comptime!(2 * (index % vectors * passes + pass));
                        let query =
                            plain[comptime!((block * rows + index / vectors) * quads) + quad];
                        dots[index] = add_dot(
                            dots[index],
                            query,
                            bf16_quad(self.words[first], self.words[first + 1]),
                        );
                    }
                }
            }
            // In each round a lane keeps half of its sums and sends the other half to the lane that keeps
            // those. That leaves it with one vector of its own row, in a shuffle for each.
            #[unroll]
            for round in 1..6usize {
                let kept = comptime!((rows * vectors) >> round);
                let partner = comptime!(LANES >> round);
                let keeps_upper = lane & partner != 0;
                #[unroll]
                for index in 0..comptime!(kept.max(1)) {
                    let sent = select(keeps_upper, dots[index], dots[index + kept]);
                    let own = select(keeps_upper, dots[index + kept], dots[index]);
                    dots[index] = own + plane_shuffle_xor(sent, comptime!(partner as u32));
                }
            }
            if comptime!(vectors == 2) {
                let partner = comptime!((LANES / rows / 2) as u32);
                let direction = comptime!(blocks(self.blueprint) + block);
                self.logits[direction] = plane_shuffle(dots[0], UNIT_POS_X | partner);
                dots[0] = plane_shuffle(dots[0], UNIT_POS_X & comptime!(!partner));
            }
            self.logits[block] = dots[0];
        }
    }
}
