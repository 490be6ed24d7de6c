//! Asking for memory early, into the second-level cache. AMD's cards have no such hint.

use super::nvidia;
use crate::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::attention::work::{Call, Work};
use crate::common::tokens::{block_start, coded_end};
use cubecl::prelude::*;

/// Bytes that one hint is sure to bring.
const HINT_BYTES: usize = 64;

/// The block that a stream's next codes go to. One plane asks for it.
#[cube]
pub(super) fn open_block(pool: &[u32], call: &Call, work: &Work, #[comptime] blueprint: Blueprint) {
    let (layout, stride) = comptime!((blueprint.spec.layout, HINT_BYTES / 4));
    let page = call.descriptor.page(
        work.stream,
        coded_end(work.visibility.stored as usize, layout),
        layout,
    );
    let passes = comptime!(if blueprint.geometry != Geometry::Mma {
        0
    } else {
        layout.block_words().div_ceil(32 * stride)
    });
    #[unroll]
    for pass in 0..passes {
        let word =
            min((32 * pass + UNIT_POS_X as usize) * stride, comptime!(layout.block_words() - 1));
        let at = block_start(page, work.stream, layout) + word;
        nvidia::prefetch::<u32>(&pool[at..at + 1]);
    }
}

/// Those that a cube asks for at a time.
pub(super) fn stretch_tokens(blueprint: Blueprint) -> usize {
    blueprint.spec.layout.page_tokens().min(128)
}

/// The codes of the stretch that has `position` in a block, and all that follows the codes there.
#[cube]
pub(super) fn stretch(pool: &[u32], block: usize, position: u32, #[comptime] blueprint: Blueprint) {
    let (spec, tokens, units) =
        comptime!((blueprint.spec, stretch_tokens(blueprint), blueprint.units));
    if comptime!(blueprint.geometry == Geometry::Mma) {
        let row = position as usize % comptime!(spec.layout.page_tokens()) / tokens * tokens;
        #[unroll]
        for side in 0..2usize {
            let part = comptime!([spec.keys, spec.values][side].part);
            let first = block + comptime!(part.codes_start) + row * comptime!(part.row_words());
            ask_for(pool, first, comptime!(tokens * part.row_words()), units);
        }
        let first = comptime!(spec.layout.scales_start());
        ask_for(pool, block + first, comptime!(spec.layout.block_words() - first), units);
    }
}

/// So many `words` from `first`, which a cube's `units` share out.
#[cube]
fn ask_for(pool: &[u32], first: usize, #[comptime] words: usize, #[comptime] units: usize) {
    #[unroll]
    for pass in 0..comptime!(words.div_ceil(units * HINT_BYTES / 4)) {
        let word = (comptime!(pass * units) + UNIT_POS as usize) * comptime!(HINT_BYTES / 4);
        if word < words {
            nvidia::prefetch::<u32>(&pool[first + word..first + word + 1]);
        }
    }
}
