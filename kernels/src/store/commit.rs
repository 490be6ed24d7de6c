//! Copying the ends of a chunk into the exact slots.

use super::samples::read_sample;
use super::{Growth, StoreBlueprint};
use crate::common::cube_index;
use crate::common::descriptor::{Descriptor, FIRST_TOKEN, TOKENS};
use crate::common::tokens::{Strided, slot_start};
use cubecl::prelude::*;
use turboquant_core::Layout;

#[cube]
pub(super) fn keep_exact<E: Float, N: Size>(
    keys: &Strided<E, N>,
    values: &Strided<E, N>,
    queries: &Strided<E, N>,
    group: usize,
    exact: &mut [Vector<E, N>],
    exact_row: usize,
    growth: &Growth,
    #[comptime] blueprint: StoreBlueprint,
) {
    let layout = comptime!(blueprint.spec.layout);
    let sinks = comptime!(layout.format().sink_tokens());
    let ring = comptime!(layout.format().ring_tokens());
    let width = N::value();
    let columns = comptime!(layout.slot_elements() / width);
    let value_column = comptime!(layout.values().exact_start / width);
    let sample_column = comptime!(layout.sample_start() / width);
    let tokens = growth.length - growth.stored;
    // Only the chunk's first `sinks` and last `ring` tokens can be among those kept.
    let candidates = min(tokens, sinks + ring);
    // From the last unit down, since the first ones have a token to code.
    let units = comptime!(blueprint.units);
    for index in range_stepped(units - 1 - UNIT_POS as usize, candidates * columns, units) {
        let candidate = index / columns;
        let token = select(candidate < sinks, candidate, candidate + tokens - candidates);
        let position = growth.stored + token;
        if position < sinks || position + ring >= growth.length {
            let (token, column) = (growth.token(position), index % columns);
            let vector = if column < value_column {
                keys.read_stream(growth.stream, token, column, layout)
            } else if column < sample_column {
                values.read_stream(growth.stream, token, column - value_column, layout)
            } else {
                read_sample(
                    queries,
                    group,
                    growth.stream,
                    position,
                    token,
                    column - sample_column,
                    comptime!(layout.latent_dim()),
                    layout,
                )
            };
            exact[slot_start(exact_row, position, layout) / width + column] = vector;
        }
    }
}

/// Gives each stream's last token the last of its queries. A cube takes a stream.
#[cube(launch_unchecked)]
pub(super) fn keep_queries<E: Float, N: Size>(
    queries: &Strided<E, N>,
    exact: &mut [Vector<E, N>],
    descriptor: &Descriptor,
    lengths: &[u32],
    group: usize,
    streams: usize,
    #[comptime] layout: Layout,
    #[define(E)] _element: ElemType,
) {
    let stream = cube_index();
    if stream >= streams {
        terminate!();
    }
    let length = lengths[stream] as usize;
    let width = N::value();
    let tokens = descriptor.field(stream, TOKENS, layout) as usize;
    let token = descriptor.field(stream, FIRST_TOKEN, layout) as usize + tokens - 1;
    let exact_row = descriptor.exact_row(stream, layout);
    let columns = select(length > 0 && tokens > 0, comptime!(layout.keys().dim / width), 0usize);
    for column in range_stepped(UNIT_POS as usize, columns, CUBE_DIM as usize) {
        let first = slot_start(exact_row, length - 1, layout) + comptime!(layout.sample_start());
        exact[first / width + column] = read_sample(
            queries,
            group,
            stream,
            length - 1,
            token,
            column,
            comptime!(layout.latent_dim()),
            layout,
        );
    }
}
