//! Walking the pages that a chunk fills: their headers, then their tokens.

use super::header::Header;
use super::planes::Planes;
use super::quantize::{Quantizer, Target};
use super::{Growth, StoreBlueprint};
use crate::common::bits::to_bf16_pair;
use crate::common::descriptor::Descriptor;
use crate::common::rotation::{Rotator, SEGMENT_QUADS};
use crate::common::spec::SideSpec;
use crate::common::tokens::{Strided, block_start, coded_end, exact_start};
use crate::common::{Quad, is_within};
use cubecl::prelude::*;
use turboquant_core::{SEGMENT, Side};

/// A position in the `cube`th of the pages that `growth` pushes tokens into.
#[cube]
pub(super) fn first_position(
    growth: &Growth,
    cube: usize,
    #[comptime] blueprint: StoreBlueprint,
) -> usize {
    let layout = comptime!(blueprint.spec.layout);
    coded_end(growth.stored, layout) + cube * comptime!(layout.page_tokens())
}

/// Codes every `cubes`th of those pages, from the `cube`th, which has `first_id`.
#[cube]
pub(super) fn encode_pages<E: Float, N: Size>(
    keys: &Strided<E, N>,
    values: &Strided<E, N>,
    queries: &Strided<E, N>,
    group: usize,
    exact: &[Vector<E, N>],
    constants: &[u32],
    descriptor: &Descriptor,
    pool: &mut [u32],
    scratch: &mut Shared<[Quad]>,
    growth: &Growth,
    first_id: usize,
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
    let slice = UNIT_POS as usize % units_per_token;
    let segment = slice / comptime!(SEGMENT_QUADS / blueprint.slice_quads);
    // Quads are so few registers that they can be held while the header loads.
    let loads_early = comptime!(blueprint.slice_quads == 1);

    let key_rotator = Rotator::new(constants, segment, comptime!(spec.keys));
    let value_rotator = Rotator::new(constants, segment, comptime!(spec.values));
    let mut quantizer = Quantizer::new(constants, scratch.clone(), blueprint);
    let mut planes = Planes::new(spec);
    let mut header = Header::new(blueprint);

    let first = coded_end(growth.stored, layout);
    let end = coded_end(growth.length, layout);
    let mut page = first / page_tokens + cube;
    let mut id = first_id;
    while max(page * page_tokens, first) < end {
        let start = max(page * page_tokens, first);
        let stop = min((page + 1) * page_tokens, end);
        let block = block_start(id, growth.stream, layout);
        let mut given = Given::<E, N>::new(blueprint);
        if loads_early {
            given.load(keys, values, exact, descriptor, growth, start + token, slice, stop);
        }
        planes.open(&*pool, block, start % page_tokens);
        if comptime!(layout.format().has_key_offsets()) {
            let exact_row = own_row(descriptor, growth, blueprint);
            header.prepare(
                keys, queries, group, exact, exact_row, constants, pool, scratch, growth, block,
                start,
            );
        }

        for pass in range_stepped(start, stop, tokens_per_pass) {
            let position = pass + token;
            let row = position % page_tokens;
            let is_token = token < tokens_per_pass && position < stop;
            let has_key = is_token && slice < comptime!(blueprint.slices(spec.keys));
            let has_value = is_token && slice < comptime!(blueprint.slices(spec.values));
            let key_target = Target { active: has_key, slice, block, row };
            let value_target = Target { active: has_value, slice, block, row };
            if pass != start || comptime!(!loads_early).runtime() {
                given.load(keys, values, exact, descriptor, growth, position, slice, stop);
            }

            let mut channels = widen(&given.key);
            if comptime!(layout.format().has_key_offsets()) {
                if has_key {
                    header.reduce(&mut channels, slice, position);
                }
            }
            let key_fields = quantizer.quantize(
                &mut channels,
                &key_rotator,
                &header,
                constants,
                pool,
                &key_target,
                comptime!(Side::Keys),
            );
            let mut channels = widen(&given.value);
            let value_fields = quantizer.quantize(
                &mut channels,
                &value_rotator,
                &header,
                constants,
                pool,
                &value_target,
                comptime!(Side::Values),
            );
            if is_token && slice == 0 {
                let low = if comptime!(spec.keys.part.scale.is_some()) {
                    key_fields.scale
                } else {
                    value_fields.second
                };
                pool[block + comptime!(layout.scales_start()) + row] =
                    to_bf16_pair(low, value_fields.scale);
                planes.set(row, to_bf16_pair(key_fields.second, value_fields.second));
            }
        }
        page += cubes;
        id = descriptor.page(growth.stream, page * page_tokens, layout);
        planes.write(pool, block, start % page_tokens, (stop - 1) % page_tokens + 1);
    }
}

/// Read again where it is used: held in a register through the encoder's loop, it causes a spill.
#[cube]
fn own_row(
    descriptor: &Descriptor,
    growth: &Growth,
    #[comptime] blueprint: StoreBlueprint,
) -> usize {
    descriptor.exact_row(growth.stream, comptime!(blueprint.spec.layout))
}

/// A unit's slices of a token as they were given, with zeros for the padding.
#[derive(CubeType)]
struct Given<E: Float, N: Size> {
    key: Array<Vector<E, N>>,
    value: Array<Vector<E, N>>,
    #[cube(comptime)]
    blueprint: StoreBlueprint,
}

#[cube]
impl<E: Float, N: Size> Given<E, N> {
    fn new(#[comptime] blueprint: StoreBlueprint) -> Given<E, N> {
        let width = N::value();
        let loads = comptime!(blueprint.slice_channels() / width);
        Given::<E, N> { key: Array::new(loads), value: Array::new(loads), blueprint }
    }

    /// Both loads are in flight before either is needed. From `stop` on there are no tokens.
    fn load(
        &mut self,
        keys: &Strided<E, N>,
        values: &Strided<E, N>,
        exact: &[Vector<E, N>],
        descriptor: &Descriptor,
        growth: &Growth,
        position: usize,
        slice: usize,
        stop: usize,
    ) {
        let blueprint = comptime!(self.blueprint);
        let spec = comptime!(blueprint.spec);
        load_slice(
            &mut self.key,
            keys,
            exact,
            descriptor,
            growth,
            position,
            slice,
            stop,
            comptime!(spec.keys),
            blueprint,
        );
        load_slice(
            &mut self.value,
            values,
            exact,
            descriptor,
            growth,
            position,
            slice,
            stop,
            comptime!(spec.values),
            blueprint,
        );
    }
}

#[cube]
fn load_slice<E: Float, N: Size>(
    vectors: &mut Array<Vector<E, N>>,
    chunk: &Strided<E, N>,
    exact: &[Vector<E, N>],
    descriptor: &Descriptor,
    growth: &Growth,
    position: usize,
    slice: usize,
    stop: usize,
    #[comptime] side: SideSpec,
    #[comptime] blueprint: StoreBlueprint,
) {
    let layout = comptime!(blueprint.spec.layout);
    let width = N::value();
    let part = comptime!(side.part);
    let loads = comptime!(blueprint.slice_channels() / width);
    let active = position < stop && slice < comptime!(blueprint.slices(side));
    let first = slice * loads;
    let columns = comptime!(part.dim / width);
    #[unroll]
    for load in 0..loads {
        vectors[load] = Vector::<E, N>::new(E::new(0.0f32));
    }
    // One branch for all loads: `read_original` would take one for each.
    if active && position < growth.stored {
        let start =
            exact_start(own_row(descriptor, growth, blueprint), position, part, layout) / width;
        #[unroll]
        for load in 0..loads {
            if is_within(first + load, columns, comptime!(SEGMENT / width)) {
                vectors[load] = exact[start + first + load];
            }
        }
    } else if active {
        #[unroll]
        for load in 0..loads {
            if is_within(first + load, columns, comptime!(SEGMENT / width)) {
                vectors[load] =
                    chunk.read_stream(growth.stream, growth.token(position), first + load, layout);
            }
        }
    }
}

#[cube]
fn widen<E: Float, N: Size>(vectors: &Array<Vector<E, N>>) -> Array<f32> {
    let width = N::value();
    let loads = vectors.len();
    let mut channels = Array::<f32>::new(comptime!(loads * width));
    #[unroll]
    for channel in 0..channels.len() {
        channels[channel] =
            f32::cast_from(vectors[channel / width].extract(comptime!(channel % width)));
    }
    channels
}
