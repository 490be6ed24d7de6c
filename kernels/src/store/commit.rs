//! Copying the ends of a chunk into the exact slots.

use super::{Growth, StoreBlueprint};
use crate::common::tokens::{Strided, exact_start};
use cubecl::prelude::*;
use turboquant_core::SideLayout;

#[cube]
pub(super) fn keep_exact<E: Float, N: Size>(
    keys: &Strided<E, N>,
    values: &Strided<E, N>,
    exact: &mut [Vector<E, N>],
    home: usize,
    growth: &Growth,
    #[comptime] blueprint: StoreBlueprint,
) {
    keep_side(keys, exact, home, growth, comptime!(blueprint.spec.keys.part), blueprint);
    keep_side(values, exact, home, growth, comptime!(blueprint.spec.values.part), blueprint);
}

#[cube]
fn keep_side<E: Float, N: Size>(
    chunk: &Strided<E, N>,
    exact: &mut [Vector<E, N>],
    home: usize,
    growth: &Growth,
    #[comptime] part: SideLayout,
    #[comptime] blueprint: StoreBlueprint,
) {
    let layout = comptime!(blueprint.spec.layout);
    let sinks = comptime!(layout.format().sink_tokens());
    let ring = comptime!(layout.format().ring_tokens());
    let width = N::value();
    let columns = comptime!(part.dim / width);
    let tokens = growth.length - growth.stored;
    // Only the chunk's first `sinks` and last `ring` tokens can be among those kept.
    let candidates = min(tokens, sinks + ring);
    for index in range_stepped(UNIT_POS as usize, candidates * columns, comptime!(blueprint.units))
    {
        let candidate = index / columns;
        let token = select(candidate < sinks, candidate, candidate + tokens - candidates);
        let position = growth.stored + token;
        if position < sinks || position + ring >= growth.length {
            let column = index % columns;
            exact[exact_start(home, position, part, layout) / width + column] =
                chunk.read_stream(growth.stream, token, column, layout);
        }
    }
}
