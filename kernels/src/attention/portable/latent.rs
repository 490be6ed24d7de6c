//! The part of a score that a latent gives.

use super::{VALUE_PAIRS, value_run, value_units};
use crate::attention::blueprint::Blueprint;
use crate::attention::queries::add_dot;
use crate::common::Quad;
use crate::common::codes::{code_of, read_run};
use crate::common::decoder::{Decoder, decode_pair};
use crate::common::rotation::quad_of;
use cubecl::prelude::*;
use turboquant_core::Side;

/// Adds to each row's logit its dot product with the latent of token `row` of a block, which has this `scale`.
#[cube]
pub(super) fn add_scores<V: Size>(
    codes: &[Vector<u32, V>],
    tables: &Shared<[u32]>,
    rotated: &Shared<[Quad]>,
    block: usize,
    row: usize,
    scale: f32,
    logits: &mut Array<Quad>,
    #[comptime] blueprint: Blueprint,
) {
    let (spec, rows, run) = comptime!((blueprint.spec, blueprint.rows, value_run(blueprint)));
    let decoder = comptime!(Decoder::new(spec, Side::Values, blueprint.table_copies));
    let mut dots = Array::<f32>::new(rows);
    #[unroll]
    for query in 0..rows {
        dots[query] = 0.0f32;
    }
    for index in 0..comptime!(value_units(spec)) {
        let taken = read_run(codes, block, row, index, run);
        #[unroll]
        for quad in 0..comptime!(VALUE_PAIRS / 2) {
            let mut channels = Quad::empty();
            #[unroll]
            for half in 0..2usize {
                let code = code_of(&taken, comptime!(2 * quad + half), comptime!(run.code_bits));
                let (x, y) = decode_pair(tables, code, decoder);
                channels.insert(comptime!(2 * half), x);
                channels.insert(comptime!(2 * half + 1), y);
            }
            #[unroll]
            for query in 0..rows {
                let at = comptime!(query * spec.values.quads() + quad) + index * (VALUE_PAIRS / 2);
                dots[query] = add_dot(dots[query], rotated[at], channels);
            }
        }
    }
    #[unroll]
    for quad in 0..comptime!(rows / 4) {
        logits[quad] += quad_of(&dots, quad) * Quad::new(scale);
    }
}
