//! Asking for memory early, into the second-level cache. AMD's cards have no such hint.

use super::nvidia;
use crate::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::attention::work::{Call, Work};
use crate::common::tokens::block_start;
use cubecl::prelude::*;

/// Bytes that one hint is sure to bring.
const HINT_BYTES: usize = 64;

/// The stream's block that holds `position`. One plane asks for it.
#[cube]
pub(super) fn block(
    pool: &[u32],
    call: &Call,
    work: &Work,
    position: usize,
    #[comptime] blueprint: Blueprint,
) {
    let (layout, stride) = comptime!((blueprint.spec.layout, HINT_BYTES / 4));
    let page = call.descriptor.page(work.stream, position, layout);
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
