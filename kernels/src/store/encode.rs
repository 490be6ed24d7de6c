//! Walking the pages that a chunk fills: their key offsets, then their tokens.

use super::planes::Planes;
use super::quantize::{Quantizer, Seat};
use super::{Growth, StoreBlueprint};
use crate::common::bits::{bf16_quad, to_bf16_pair};
use crate::common::rotation::{Rotator, SEGMENT_QUADS};
use crate::common::tokens::{Pages, Strided, block_start, coded_end, exact_start, read_original};
use crate::common::{Quad, is_within};
use cubecl::prelude::*;
use turboquant_core::{Format, SEGMENT, Side, SideLayout};

/// Codes every `cubes`th page of those that `growth` pushes tokens into, from the `cube`th.
#[cube]
pub(super) fn encode_pages<E: Float, N: Size>(
    keys: &Strided<E, N>,
    values: &Strided<E, N>,
    exact: &[Vector<E, N>],
    lengths: &[u32],
    constants: &[u32],
    pages: &Pages,
    pool: &mut [u32],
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
    let mut quantizer = Quantizer::new(constants, blueprint);
    let mut planes = Planes::new(spec);
    let mut offset = Shared::<[Quad]>::new_slice(comptime!(spec.keys.quads()));

    let first = coded_end(growth.stored, layout);
    let end = coded_end(growth.length, layout);
    let mut page = first / page_tokens + cube;
    while max(page * page_tokens, first) < end {
        let start = max(page * page_tokens, first);
        let stop = min((page + 1) * page_tokens, end);
        let block = block_start(pages.id(growth.stream, start, layout), growth.stream, layout);
        if comptime!(layout.format().has_key_offsets()) {
            prepare_offset(
                keys,
                exact,
                lengths,
                pool,
                &mut offset,
                growth,
                block,
                start,
                blueprint,
            );
            sync_cube();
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
                    subtract_offset(
                        &mut channels,
                        &offset,
                        segment,
                        comptime!(key_part.segments()),
                    );
                }
            }
            let key_fields = quantizer.quantize(
                &mut channels,
                &key_rotator,
                constants,
                pool,
                &key_seat,
                comptime!(Side::Keys),
            );
            let mut channels = widen(&value);
            let value_fields = quantizer.quantize(
                &mut channels,
                &value_rotator,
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

/// Puts the page's key offset in shared memory as `[SEGMENT_QUADS, segments]`. If the token at
/// `start` is the first that the page codes, the offset is computed and stored first.
#[cube]
fn prepare_offset<E: Float, N: Size>(
    keys: &Strided<E, N>,
    exact: &[Vector<E, N>],
    lengths: &[u32],
    pool: &mut [u32],
    offset: &mut Shared<[Quad]>,
    growth: &Growth,
    block: usize,
    start: usize,
    #[comptime] blueprint: StoreBlueprint,
) {
    let layout = comptime!(blueprint.spec.layout);
    let part = comptime!(layout.keys());
    let width = N::value();
    // A unit takes a vector of channels or a quad, whichever is wider.
    let span = comptime!(width.max(4));
    let opens_page = start % comptime!(layout.page_tokens()) == 0
        || start == comptime!(layout.format().sink_tokens());

    for index in range_stepped(
        UNIT_POS as usize,
        comptime!(part.padded_dim / span),
        comptime!(blueprint.units),
    ) {
        let first_word = block + comptime!(layout.offset_start()) + index * comptime!(span / 2);
        let mut words = Array::<u32>::new(comptime!(span / 2));
        if opens_page {
            let mut means = Array::<f32>::new(span);
            #[unroll]
            for load in 0..comptime!(span / width) {
                let column = index * comptime!(span / width) + load;
                let mut sum = Vector::<f32, N>::new(0.0f32);
                if column < comptime!(part.dim / width) {
                    #[unroll(blueprint.unrolled)]
                    for token in 0..comptime!(Format::OFFSET_TOKENS) {
                        sum += Vector::<f32, N>::cast_from(read_original(
                            exact,
                            keys,
                            growth.stream,
                            growth.home(lengths),
                            growth.stored,
                            start + token,
                            column,
                            part,
                            layout,
                        ));
                    }
                }
                #[unroll]
                for channel in 0..width {
                    means[load * width + channel] =
                        sum.extract(channel) * comptime!(1.0 / Format::OFFSET_TOKENS as f32);
                }
            }
            #[unroll]
            for word in 0..comptime!(span / 2) {
                words[word] = to_bf16_pair(means[2 * word], means[2 * word + 1]);
                pool[first_word + word] = words[word];
            }
        } else {
            #[unroll]
            for word in 0..comptime!(span / 2) {
                words[word] = pool[first_word + word];
            }
        }
        #[unroll]
        for part_quad in 0..comptime!(span / 4) {
            let quad = index * comptime!(span / 4) + part_quad;
            offset[quad % SEGMENT_QUADS * comptime!(part.segments()) + quad / SEGMENT_QUADS] =
                bf16_quad(words[2 * part_quad], words[2 * part_quad + 1]);
        }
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

#[cube]
fn subtract_offset(
    channels: &mut Array<f32>,
    offset: &Shared<[Quad]>,
    segment: usize,
    #[comptime] segments: usize,
) {
    #[unroll]
    for quad in 0..SEGMENT_QUADS {
        let means = offset[quad * segments + segment];
        #[unroll]
        for index in 0..4usize {
            channels[4 * quad + index] -= means.extract(index);
        }
    }
}
