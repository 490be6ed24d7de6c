//! QJL's part of the scores: the projected queries times each key's signs and its residual's norm.

use super::key_run;
use crate::attention::blueprint::Blueprint;
use crate::common::bits::low_bf16;
use crate::common::codes::{read_run, signs_of};
use crate::common::fields::field_bits;
use crate::common::projection::{projection_quad, signed};
use crate::common::{Quad, opaque};
use cubecl::prelude::*;
use turboquant_core::SEGMENT;

pub(super) fn shared_quads(blueprint: Blueprint) -> usize {
    let keys = blueprint.spec.keys;
    if keys.is_qjl() { blueprint.rows * keys.quads() } else { 1 }
}

/// It does nothing for any other codec.
#[derive(CubeType)]
pub(super) struct Sketch {
    /// `[row_quads, padded_dim]`.
    projected: Shared<[Quad]>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Sketch {
    pub fn new(
        constants: &[u32],
        rotated: &Shared<[Quad]>,
        #[comptime] blueprint: Blueprint,
    ) -> Sketch {
        let keys = comptime!(blueprint.spec.keys);
        let dim = comptime!(keys.part.padded_dim);
        let count = comptime!(shared_quads(blueprint));
        let mut projected = Shared::<[Quad]>::new_slice(count);
        if comptime!(keys.is_qjl()) {
            for index in range_stepped(UNIT_POS as usize, count, comptime!(blueprint.units)) {
                let mut rows = Quad::new(0.0f32);
                for quad in 0..opaque(comptime!(keys.quads())) {
                    let entries = projection_quad(constants, index % dim, quad, keys);
                    let mut dots = Quad::empty();
                    #[unroll]
                    for row in 0..4usize {
                        let query =
                            rotated[(index / dim * 4 + row) * comptime!(keys.quads()) + quad];
                        dots.insert(row, (query * entries).vector_sum());
                    }
                    rows += dots;
                }
                projected[index] = rows;
            }
            sync_cube();
        }
        Sketch { projected, blueprint }
    }

    /// Adds to each row's score for token `row` of a block.
    pub fn add_scores<K: Size>(
        &self,
        codes: &[Vector<u32, K>],
        pool: &[u32],
        block: usize,
        row: usize,
        scores: &mut Array<Quad>,
    ) {
        let keys = comptime!(self.blueprint.spec.keys);
        let run = comptime!(key_run(self.blueprint));
        if comptime!(keys.is_qjl()) {
            let norm = low_bf16(field_bits(pool, block, row, comptime!(keys.part.second.unwrap())));
            for segment in 0..opaque(comptime!(keys.part.segments())) {
                let signs =
                    signs_of(&read_run(codes, block, row, segment, run), comptime!(run.code_bits));
                #[unroll]
                for quad in 0..comptime!(self.blueprint.rows / 4) {
                    let first = comptime!(quad * keys.part.padded_dim) + segment * SEGMENT;
                    let mut sums = Quad::new(0.0f32);
                    #[unroll(self.blueprint.unrolled)]
                    for index in 0..SEGMENT {
                        sums +=
                            self.projected[first + index] * Quad::new(signed(norm, signs, index));
                    }
                    scores[quad] += sums;
                }
            }
        }
    }
}
