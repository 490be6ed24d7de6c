//! Decoding a slab into tiles, in the model's own basis.
//!
//! A key has its balance and its correction then. Only its page's offset is left out, since f16 would lose the rest beside it.

use super::fragments::{
    channel_of, f16_exponent, inverse_power_of_two, other_of_half, quad_of_half,
};
use super::slab::Slabs;
use super::tiling::TileShape;
use crate::Geometry;
use crate::attention::mma::registers;
use crate::attention::work::Call;
use crate::common::bits::bf16_quad;
use crate::common::decoder::{Decoder, fill_tables};
use crate::common::operands::operand;
use crate::common::rotation::{Exchange, SEGMENT_QUADS, quad_of};
use crate::common::segments::decode_segment;
use crate::common::tokens::{balance_of, block_start};
use crate::common::{Quad, cube_index, is_within, largest_of};
use cubecl::prelude::*;
use half::f16;
use turboquant_core::{Codec, Side};

/// Quads from one segment in shared memory to the next, which then starts in other banks.
const SEGMENT_STRIDE: usize = SEGMENT_QUADS + 1;

fn segments(shape: TileShape, side: Side) -> usize {
    shape.spec.side(side).part.segments()
}

/// One for each segment of a tile's wider side.
pub(super) fn units(shape: TileShape) -> usize {
    (shape.tokens * segments(shape, Side::Keys).max(segments(shape, Side::Values)))
        .next_multiple_of(64)
}

fn vector_quads(shape: TileShape) -> usize {
    SEGMENT_STRIDE * units(shape) + shape.tokens
}

/// A balance and a direction, each with its segments as far apart.
fn protection_quads(shape: TileShape) -> usize {
    2 * SEGMENT_STRIDE * segments(shape, Side::Keys)
}

pub(super) fn shared_bytes(shape: TileShape) -> usize {
    16 * (vector_quads(shape) + protection_quads(shape))
        + 4 * (Decoder::shared_words(shape.spec, 1) + 2 * units(shape) / 32)
}

/// Cubes are numbered `[entries, most_tiles, kv_heads]`, and an entry is a sequence. `W` is the words of a
/// fragment that a lane has side by side.
#[cube(launch_unchecked)]
pub(super) fn expand<E: Float, K: Size, V: Size, W: Size>(
    key_codes: &[Vector<u32, K>],
    value_codes: &[Vector<u32, V>],
    pool: &[u32],
    constants: &[u32],
    exact: &[E],
    staged: &mut [Vector<u32, W>],
    call: &Call,
    slab: u32,
    most_tiles: u32,
    #[comptime] shape: TileShape,
    #[comptime] _options: [bool; 5],
    #[define(E)] _element: ElemType,
) {
    let (spec, layout) = comptime!((shape.spec, shape.spec.layout));
    let (heads, units) = comptime!((layout.kv_heads(), units(shape)));
    // All that such a cube can have. Left alone, the assembler may spill to fit two.
    if comptime!(shape.geometry == Geometry::Mma && units == 512) {
        registers::limit(128usize);
    }
    let entry = (cube_index() / heads) as u32 / most_tiles;
    let tile = (cube_index() / heads) as u32 % most_tiles;
    if entry >= call.entries {
        terminate!();
    }
    let mut sequence = entry;
    if call.list != 0 {
        sequence = call.descriptor.words[(call.list + entry) as usize];
    }
    let stream = sequence as usize * heads + cube_index() % heads;
    let slabs = Slabs::new(call, stream, shape);
    let start = slabs.start(slab) + tile * comptime!(shape.tokens as u32);
    if tile >= slabs.tiles || start >= slabs.coded.stop {
        terminate!();
    }
    let block = block_start(call.descriptor.page(stream, start as usize, layout), stream, layout);

    let mut tables = Shared::<[u32]>::new_slice(comptime!(Decoder::shared_words(spec, 1)));
    let mut protection = Shared::<[Quad]>::new_slice(comptime!(protection_quads(shape)));
    let mut vectors = Shared::<[Quad]>::new_slice(comptime!(vector_quads(shape)));
    fill_tables(constants, &mut tables, spec, 1usize, units);
    if comptime!(spec.format().protects_keys()) {
        load_protection::<E>(
            pool,
            exact,
            &mut protection,
            block,
            call.descriptor.exact_row(stream, layout),
            shape,
        );
    }

    let first = slabs.staged(tile);
    let largest = decode_side(
        key_codes,
        pool,
        constants,
        &tables,
        &protection,
        &mut vectors,
        &slabs,
        block,
        start,
        comptime!(Side::Keys),
        shape,
    );
    let of_keys = write_side(staged, &vectors, first, largest, comptime!(Side::Keys), shape);
    let largest = decode_side(
        value_codes,
        pool,
        constants,
        &tables,
        &protection,
        &mut vectors,
        &slabs,
        block,
        start,
        comptime!(Side::Values),
        shape,
    );
    let of_values = write_side(staged, &vectors, first, largest, comptime!(Side::Values), shape);
    if UNIT_POS == 0 {
        staged[(first + comptime!(shape.matrix_quads())) * (4 / W::value())] =
            Vector::<u32, W>::new(of_keys | (of_values >> 23));
    }
}

#[cube]
fn load_protection<E: Float>(
    pool: &[u32],
    exact: &[E],
    protection: &mut Shared<[Quad]>,
    block: usize,
    exact_row: usize,
    #[comptime] shape: TileShape,
) {
    let layout = comptime!(shape.spec.layout);
    let quad = UNIT_POS as usize;
    if quad < comptime!(shape.spec.keys.quads()) {
        let mut balance = Quad::empty();
        #[unroll]
        for within in 0..4usize {
            balance.insert(
                within,
                f32::cast_from(balance_of::<E>(exact, exact_row, 4 * quad + within, layout)),
            );
        }
        let (at, direction) =
            (quad + quad / SEGMENT_QUADS, block + comptime!(layout.direction_start()) + 2 * quad);
        protection[at] = balance;
        protection[at + comptime!(protection_quads(shape) / 2)] =
            bf16_quad(pool[direction], pool[direction + 1]);
    }
}

/// Where a quad of a token is in shared memory. Every four tokens move on by half of the banks, since the lanes of a
/// fragment of values are that far apart.
#[cube]
fn place_of(
    token: usize,
    quad: usize,
    #[comptime] side: Side,
    #[comptime] shape: TileShape,
) -> usize {
    token * comptime!(SEGMENT_STRIDE * segments(shape, side))
        + token / 4 * 4
        + quad
        + quad / SEGMENT_QUADS
}

/// Puts one side of the tile at `start` in `vectors`, with zeros for the tokens that no row reads. A barrier must follow.
/// It returns the largest of this unit's channels.
#[cube]
fn decode_side<N: Size>(
    codes: &[Vector<u32, N>],
    pool: &[u32],
    constants: &[u32],
    tables: &Shared<[u32]>,
    protection: &Shared<[Quad]>,
    vectors: &mut Shared<[Quad]>,
    slabs: &Slabs,
    block: usize,
    start: u32,
    #[comptime] side: Side,
    #[comptime] shape: TileShape,
) -> f32 {
    let (spec, segments) = comptime!((shape.spec, segments(shape, side)));
    let (token, segment) = (UNIT_POS as usize / segments, UNIT_POS as usize % segments);
    let (is_active, position) = (token < comptime!(shape.tokens), start + token as u32);
    let is_coded = is_active && position >= slabs.coded.start && position < slabs.coded.stop;
    let row = position as usize % comptime!(spec.layout.page_tokens());
    let mut exchange = Exchange::over(vectors.clone(), comptime!(units(shape)));
    let (channels, correction) = decode_segment(
        codes,
        pool,
        constants,
        tables,
        &mut exchange,
        block,
        row,
        is_coded,
        spec,
        side,
    );

    let mut largest = Quad::new(0.0f32);
    if is_active {
        #[unroll]
        for index in 0..SEGMENT_QUADS {
            let mut quad = quad_of(&channels, index);
            if comptime!(side == Side::Keys && spec.format().protects_keys()) {
                let at = segment * SEGMENT_STRIDE + index;
                quad = fma(
                    quad,
                    protection[at],
                    Quad::new(correction) * protection[at + comptime!(protection_quads(shape) / 2)],
                );
            }
            largest = max(largest, quad.abs());
            vectors[place_of(token, segment * SEGMENT_QUADS, side, shape) + index] = quad;
        }
    }
    largest_of(largest)
}

/// Of those that are finite. It has a barrier.
#[cube]
fn largest_of_cube(own: f32, #[comptime] units: usize) -> f32 {
    let mut each = Shared::<[f32]>::new_slice(comptime!(units / 32));
    let mut largest = select(own <= f32::new(f32::MAX), own, 0.0f32);
    #[unroll]
    for bit in 0..5u32 {
        largest = max(largest, plane_shuffle_xor(largest, comptime!(1u32 << bit)));
    }
    if UNIT_POS % 32 == 0 {
        each[UNIT_POS as usize / 32] = largest;
    }
    sync_cube();
    #[unroll]
    for index in 0..comptime!(units / 32) {
        largest = max(largest, each[index]);
    }
    largest
}

/// The planes take the fragments of a side in turn, after a barrier. It returns the bits of what the side is divided by, from the
/// `largest` channel of each unit. The lowest eight are zero.
#[cube]
fn write_side<W: Size>(
    staged: &mut [Vector<u32, W>],
    vectors: &Shared<[Quad]>,
    tile: usize,
    largest: f32,
    #[comptime] side: Side,
    #[comptime] shape: TileShape,
) -> u32 {
    let largest = largest_of_cube(largest, comptime!(units(shape)));
    let exponent = f16_exponent(largest);
    let (mut divisor, mut gain) = (exponent << 23, inverse_power_of_two(exponent));
    // An outlier would be rounded the most, and weighs the most in a logit. This makes it a power of two. Keys that f16 holds
    // exactly are left so.
    if comptime!(
        side == Side::Keys && !matches!(shape.spec.keys.part.codec, Codec::Float16 | Codec::Fp8)
    ) {
        divisor |= u32::reinterpret(largest) & 0x007f_ff00u32;
        gain = 1.0f32 / f32::reinterpret(divisor);
    }
    let (geometry, lanes) = comptime!((shape.geometry, shape.geometry.lanes()));
    let (planes, groups) = comptime!((units(shape) / lanes, shape.groups(side)));
    let count = comptime!(shape.steps(side) * groups);
    let width = W::value();
    #[unroll]
    for pass in 0..comptime!(count.div_ceil(planes)) {
        let fragment = comptime!(pass * planes) + UNIT_POS_Y as usize;
        if is_within(fragment, count, planes) {
            let mut words = Array::<u32>::new(4usize);
            #[unroll]
            for half in 0..2usize {
                let other = fragment % groups * 16 + other_of_half(half, geometry);
                let depth = quad_of_half(fragment / groups, half, geometry);
                let mut terms = Quad::empty();
                if comptime!(side == Side::Keys) {
                    terms = vectors[place_of(other, depth, side, shape)];
                } else {
                    #[unroll]
                    for token in 0..4usize {
                        let quad = vectors[place_of(4 * depth, other / 4, side, shape)
                            + comptime!(token * SEGMENT_STRIDE * segments(shape, side))];
                        terms.insert(token, channel_of(quad, other));
                    }
                }
                #[unroll]
                for pair in 0..2usize {
                    let (low, high) = (
                        terms.extract(comptime!(2 * pair)),
                        terms.extract(comptime!(2 * pair + 1)),
                    );
                    words[2 * half + pair] =
                        u32::reinterpret(operand::<f16>(low * gain, high * gain));
                }
            }
            let first = (tile + comptime!(shape.side_start(side)) + fragment * lanes)
                * comptime!(4 / width)
                + UNIT_POS_X as usize;
            #[unroll]
            for store in 0..comptime!(4 / width) {
                let mut vector = Vector::<u32, W>::empty();
                #[unroll]
                for within in 0..width {
                    vector.insert(within, words[store * width + within]);
                }
                staged[first + store * lanes] = vector;
            }
        }
    }
    divisor
}
