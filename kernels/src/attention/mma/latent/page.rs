//! The rows' logits for a page's key offset and direction. A round is at most a page, so the cube shares these out.

use super::ROWS;
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::lanes::own_row;
use crate::attention::mma::own_rows;
use crate::attention::queries::add_dot;
use crate::common::Quad;
use crate::common::bits::bf16_quad;
use cubecl::prelude::*;

/// `[vectors, rows]`.
pub(super) const LOGITS: usize = 2 * ROWS;

/// Neighbouring units that share one logit.
fn parts(blueprint: Blueprint) -> usize {
    blueprint.units / LOGITS
}

fn passes(blueprint: Blueprint) -> usize {
    (blueprint.spec.layout.direction_words() / 2).div_ceil(parts(blueprint))
}

#[derive(CubeType)]
pub(super) struct PageLogits {
    words: Array<u32>,
    logits: Shared<[f32]>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl PageLogits {
    pub fn new(#[comptime] blueprint: Blueprint) -> PageLogits {
        PageLogits {
            words: Array::new(comptime!((2 * passes(blueprint)).max(1))),
            logits: Shared::<[f32]>::new_slice(LOGITS),
            blueprint,
        }
    }

    /// Starts loading this unit's share of a block's.
    pub fn load(&mut self, pool: &[u32], block: usize) {
        let (spec, parts) = comptime!((self.blueprint.spec, parts(self.blueprint)));
        let vector = UNIT_POS as usize / parts / ROWS;
        let first = block
            + comptime!(spec.layout.offset_start())
            + vector * comptime!(spec.layout.offset_words());
        #[unroll]
        for pass in 0..comptime!(passes(self.blueprint)) {
            let quad = min(self.quad(pass), comptime!(spec.keys.quads() - 1));
            self.words[2 * pass] = pool[first + 2 * quad];
            self.words[2 * pass + 1] = pool[first + 2 * quad + 1];
        }
    }

    /// Those last loaded. Barriers must stand between this and any [`read`](Self::read).
    pub fn write(&mut self, plain: &Shared<[Quad]>) {
        let (quads, parts) = comptime!((self.blueprint.spec.keys.quads(), parts(self.blueprint)));
        let logit = UNIT_POS as usize / parts;
        let mut sum = f32::new(0.0f32);
        #[unroll]
        for pass in 0..comptime!(passes(self.blueprint)) {
            let channels = bf16_quad(self.words[2 * pass], self.words[2 * pass + 1]);
            let query = plain[logit % ROWS * quads + min(self.quad(pass), comptime!(quads - 1))];
            sum = select(self.quad(pass) < quads, add_dot(sum, query, channels), sum);
        }
        #[unroll]
        for bit in 0..comptime!(parts.ilog2()) {
            sum += plane_shuffle_xor(sum, comptime!(1u32 << bit));
        }
        if UNIT_POS as usize % parts == 0 {
            self.logits[logit] = sum;
        }
    }

    /// For each of the lane's own rows: the offset's, and then the direction's.
    pub fn read(&self) -> Array<f32> {
        let rows = comptime!(own_rows(self.blueprint));
        let mut logits = Array::<f32>::new(comptime!(2 * rows));
        #[unroll]
        for index in 0..comptime!(2 * rows) {
            let row = own_row(comptime!(index % rows), self.blueprint);
            logits[index] = self.logits[comptime!(index / rows * ROWS) + row];
        }
        logits
    }

    fn quad(&self, #[comptime] pass: usize) -> usize {
        let parts = comptime!(parts(self.blueprint));
        comptime!(pass * parts) + UNIT_POS as usize % parts
    }
}
