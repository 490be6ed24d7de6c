//! Walking the pages that a chunk fills: their headers, then their tokens.

use super::header::Header;
use super::planes::Planes;
use super::quantize::{Quantizer, Seat};
use super::{Growth, StoreBlueprint};
use crate::common::bits::to_bf16_pair;
use crate::common::rotation::Rotator;
use crate::common::tokens::{Pages, Strided, block_start, coded_end, exact_start};
use crate::common::{Quad, is_within};
use cubecl::prelude::*;
use turboquant_core::{SEGMENT, Side, SideLayout};

/// Codes every `cubes`th page of those that `growth` pushes tokens into, from the `cube`th.
#[cube]
pub(super) fn encode_pages<E: Float, N: Size>(
    keys: &Strided<E, N>,
    values: &Strided<E, N>,
    queries: &Strided<E, N>,
    group: usize,
    exact: &[Vector<E, N>],
    lengths: &[u32],
    constants: &[u32],
    pages: &Pages,
    pool: &mut [u32],
    scratch: &mut Shared<[Quad]>,
    growth: &Growth,
    cube: usize,
    cubes: usize,
    #[comptime] blueprint: StoreBlueprint,
) {
    let spec = comptime!(blueprint.spec);
    let layout = comptime!(spec.layout);
    let page_tokens = comptime!(layout.page_tokens());
    let units_per_token = comptime!(blueprint.units_per_token());
    let tokens_per_pass = comptime!(blueprint.units / units_per_token);
    let token = UNIT_POS as usize / units_per_token;
    let segment = UNIT_POS as usize % units_per_token;

    let key_rotator = Rotator::new(constants, segment, comptime!(spec.keys));
    let value_rotator = Rotator::new(constants, segment, comptime!(spec.values));
    let mut quantizer = Quantizer::new(constants, scratch.clone(), blueprint);
    let mut planes = Planes::new(spec);
    let mut header = Header::new(blueprint);

    let first = coded_end(growth.stored, layout);
    let end = coded_end(growth.length, layout);
    let mut page = first / page_tokens + cube;
    while max(page * page_tokens, first) < end {
        let start = max(page * page_tokens, first);
        let stop = min((page + 1) * page_tokens, end);
        let block = block_start(pages.id(growth.stream, start, layout), growth.stream, layout);
        if comptime!(layout.format().has_key_offsets()) {
            let home = growth.home(lengths);
            header.prepare(
                keys, queries, group, exact, home, constants, pool, scratch, growth, block, start,
            );
        }

        for pass in range_stepped(start, stop, tokens_per_pass) {
            let position = pass + token;
            let row = position % page_tokens;
            let is_token = token < tokens_per_pass && position < stop;
            let key_part = comptime!(spec.keys.part);
            let value_part = comptime!(spec.values.part);
            let has_key = is_token && segment < comptime!(key_part.segments());
            let has_value = is_token && segment < comptime!(value_part.segments());
            let key_seat = Seat { active: has_key, segment, block, row };
            let value_seat = Seat { active: has_value, segment, block, row };

            // Both loads are in flight before either is needed.
            let key = load_segment(
                keys, exact, lengths, growth, &key_seat, position, key_part, blueprint,
            );
            let value = load_segment(
                values,
                exact,
                lengths,
                growth,
                &value_seat,
                position,
                value_part,
                blueprint,
            );

            let mut channels = widen(&key);
            if comptime!(layout.format().has_key_offsets()) {
                if has_key {
                    header.reduce(&mut channels, segment, position);
                }
            }
            let key_fields = quantizer.quantize(
                &mut channels,
                &key_rotator,
                &header,
                constants,
                pool,
                &key_seat,
                comptime!(Side::Keys),
            );
            let mut channels = widen(&value);
            let value_fields = quantizer.quantize(
                &mut channels,
                &value_rotator,
                &header,
                constants,
                pool,
                &value_seat,
                comptime!(Side::Values),
            );
            if is_token && segment == 0 {
                let low = if comptime!(key_part.scale.is_some()) {
                    key_fields.scale
                } else {
                    value_fields.second
                };
                pool[block + comptime!(layout.scales_start()) + row] =
                    to_bf16_pair(low, value_fields.scale);
                planes.set(row, to_bf16_pair(key_fields.second, value_fields.second));
            }
        }
        planes.write(pool, block, start % page_tokens, stop - page * page_tokens);
        page += cubes;
    }
}

/// A seat's channels as they were given, with zeros for the padding.
#[cube]
fn load_segment<E: Float, N: Size>(
    chunk: &Strided<E, N>,
    exact: &[Vector<E, N>],
    lengths: &[u32],
    growth: &Growth,
    seat: &Seat,
    position: usize,
    #[comptime] part: SideLayout,
    #[comptime] blueprint: StoreBlueprint,
) -> Array<Vector<E, N>> {
    let layout = comptime!(blueprint.spec.layout);
    let width = N::value();
    let loads = comptime!(SEGMENT / width);
    let mut vectors = Array::<Vector<E, N>>::new(loads);
    let first = seat.segment * loads;
    let columns = comptime!(part.dim / width);
    #[unroll]
    for load in 0..loads {
        vectors[load] = Vector::<E, N>::new(E::new(0.0f32));
    }
    // One branch for all loads: `read_original` would take one for each.
    if seat.active && position < growth.stored {
        let start = exact_start(growth.home(lengths), position, part, layout) / width;
        #[unroll]
        for load in 0..loads {
            if is_within(first + load, columns, loads) {
                vectors[load] = exact[start + first + load];
            }
        }
    } else if seat.active {
        #[unroll]
        for load in 0..loads {
            if is_within(first + load, columns, loads) {
                vectors[load] = chunk.read_stream(
                    growth.stream,
                    position - growth.stored,
                    first + load,
                    layout,
                );
            }
        }
    }
    vectors
}

#[cube]
fn widen<E: Float, N: Size>(vectors: &Array<Vector<E, N>>) -> Array<f32> {
    let width = N::value();
    let mut channels = Array::<f32>::new(SEGMENT);
    #[unroll]
    for channel in 0..SEGMENT {
        channels[channel] =
            f32::cast_from(vectors[channel / width].extract(comptime!(channel % width)));
    }
    channels
}
