//! The scores of a tile: a unit takes one token, and the whole of its key.

use super::ahead::Ahead;
use super::{REDUCERS, key_run};
use crate::attention::MASKED;
use crate::attention::blueprint::Blueprint;
use crate::attention::queries::add_dot;
use crate::common::Quad;
use crate::common::bits::bf16_quad;
use crate::common::codes::{code_of, read_run};
use crate::common::decoder::{Decoder, decode_pair};
use crate::common::rotation::{SEGMENT_QUADS, quad_of};
use cubecl::prelude::*;
use turboquant_core::Side;

/// Every query row's dot product with the unscaled key of token `row` of a block.
#[cube]
pub(super) fn key_dots<K: Size>(
    codes: &[Vector<u32, K>],
    ahead: &Ahead,
    tables: &Shared<[u32]>,
    rotated: &Shared<[Quad]>,
    block: usize,
    row: usize,
    #[comptime] blueprint: Blueprint,
) -> Array<f32> {
    let run = comptime!(key_run(blueprint));
    let mut dots = Array::<f32>::new(comptime!(blueprint.rows));
    #[unroll]
    for query in 0..comptime!(blueprint.rows) {
        dots[query] = 0.0f32;
    }
    #[unroll]
    for segment in 0..ahead.runs {
        add_segment(&ahead.take(segment, segment), tables, rotated, &mut dots, segment, blueprint);
    }
    for segment in ahead.runs..comptime!(blueprint.spec.keys.part.segments()) {
        let taken = read_run(codes, block, row, segment, run);
        add_segment(&taken, tables, rotated, &mut dots, segment, blueprint);
    }
    dots
}

#[cube]
fn add_segment(
    taken: &Array<u32>,
    tables: &Shared<[u32]>,
    rotated: &Shared<[Quad]>,
    dots: &mut Array<f32>,
    segment: usize,
    #[comptime] blueprint: Blueprint,
) {
    let side = comptime!(blueprint.spec.keys);
    let decoder = comptime!(Decoder::new(blueprint.spec, Side::Keys, blueprint.table_copies));
    #[unroll]
    for quad in 0..SEGMENT_QUADS {
        let mut key = Quad::empty();
        #[unroll]
        for half in 0..2usize {
            let code =
                code_of(taken, comptime!(2 * quad + half), comptime!(side.part.codec.code_bits()));
            let (x, y) = decode_pair(tables, code, decoder);
            key.insert(comptime!(2 * half), x);
            key.insert(comptime!(2 * half + 1), y);
        }
        #[unroll]
        for query in 0..comptime!(blueprint.rows) {
            let index = comptime!(query * side.quads() + quad) + segment * SEGMENT_QUADS;
            dots[query] = add_dot(dots[query], rotated[index], key);
        }
    }
}

/// A reducer's part of each row's dot product with the page's key offset. The next reducers take its
/// direction.
#[cube]
pub(super) fn write_offset_part(
    pool: &[u32],
    plain: &Shared<[Quad]>,
    parts: &mut Shared<[Quad]>,
    block: usize,
    #[comptime] blueprint: Blueprint,
) {
    let layout = comptime!(blueprint.spec.layout);
    let rows = comptime!(blueprint.rows);
    let vector = UNIT_POS as usize / REDUCERS;
    let reducer = UNIT_POS as usize % REDUCERS;
    let first =
        block + comptime!(layout.offset_start()) + vector * comptime!(layout.offset_words());
    let mut dots = Array::<f32>::new(rows);
    #[unroll]
    for row in 0..rows {
        dots[row] = 0.0f32;
    }
    #[unroll(blueprint.unrolled)]
    for step in 0..comptime!(layout.offset_words() / 2 / REDUCERS) {
        let quad = step * REDUCERS + reducer;
        let word = first + 2 * quad;
        let offset = bf16_quad(pool[word], pool[word + 1]);
        #[unroll]
        for row in 0..rows {
            dots[row] = add_dot(
                dots[row],
                plain[comptime!(row * blueprint.spec.keys.quads()) + quad],
                offset,
            );
        }
    }
    #[unroll]
    for quad in 0..comptime!(rows / 4) {
        parts[(vector * comptime!(rows / 4) + quad) * REDUCERS + reducer] = quad_of(&dots, quad);
    }
}

/// Adds a key's correction to each row's score for it. A masked one stays so, whatever the correction.
#[cube]
pub(super) fn add_corrections(
    parts: &Shared<[Quad]>,
    correction: f32,
    scores: &mut Array<f32>,
    #[comptime] rows: usize,
) {
    #[unroll]
    for quad in 0..comptime!(rows / 4) {
        let first = comptime!((rows / 4 + quad) * REDUCERS);
        let mut along = parts[first];
        #[unroll]
        for reducer in 1..REDUCERS {
            along += parts[first + reducer];
        }
        #[unroll]
        for within in 0..4usize {
            let score = scores[4 * quad + within];
            scores[4 * quad + within] =
                select(score == MASKED, score, score + correction * along.extract(within));
        }
    }
}
