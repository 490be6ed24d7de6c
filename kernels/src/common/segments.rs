//! Decoding whole vectors, with a segment in each of some neighbouring units.

use super::bits::{high_bf16, low_bf16};
use super::codes::{Run, code_of, read_run, signs_of};
use super::decoder::{Decoder, decode_pair};
use super::fields::{field_bits, key_scale};
use super::opaque;
use super::projection::{projection_quad, signed};
use super::rotation::{Exchange, Rotator, SEGMENT_QUADS};
use super::spec::Spec;
use crate::MAX_VECTOR_WORDS;
use cubecl::prelude::*;
use turboquant_core::{SEGMENT, Side};

pub(crate) fn segment_run(spec: Spec, side: Side) -> Run {
    Run::new(spec.layout.side(side), SEGMENT / 2, MAX_VECTOR_WORDS)
}

/// This unit's segment of token `row` of a block, rotated back, and any correction that its key has. Both are zero
/// unless it `is_coded`. `tables` has one copy, and is read after a barrier. Another frees `exchange` at the end.
#[cube]
pub(crate) fn decode_segment<N: Size>(
    codes: &[Vector<u32, N>],
    pool: &[u32],
    constants: &[u32],
    tables: &Shared<[u32]>,
    exchange: &mut Exchange,
    block: usize,
    row: usize,
    is_coded: bool,
    #[comptime] spec: Spec,
    #[comptime] side: Side,
) -> (Array<f32>, f32) {
    let (layout, part) = comptime!((spec.layout, spec.layout.side(side)));
    let (run, decoder) = comptime!((segment_run(spec, side), Decoder::new(spec, side, 1)));
    let segment = UNIT_POS as usize % comptime!(part.segments());
    let rotator = Rotator::new(constants, segment, comptime!(spec.side(side)));
    let taken = read_run(codes, block, row, segment, run);
    let scales = pool[block + comptime!(layout.scales_start()) + row];
    let scale =
        if comptime!(side == Side::Keys) { key_scale(scales, spec) } else { high_bf16(scales) };
    let scale = select(is_coded, scale, 0.0f32);
    let mut second = f32::new(0.0f32);
    if comptime!(part.second.is_some()) {
        second = select(
            is_coded,
            low_bf16(field_bits(pool, block, row, comptime!(part.second.unwrap()))),
            0.0f32,
        );
    }
    sync_cube();

    let mut channels = Array::<f32>::new(SEGMENT);
    #[unroll]
    for pair in 0..comptime!(run.pairs) {
        let (x, y) = decode_pair(tables, code_of(&taken, pair, comptime!(run.code_bits)), decoder);
        channels[2 * pair] = x * scale;
        channels[2 * pair + 1] = y * scale;
    }
    if comptime!(spec.side(side).is_qjl()) {
        add_residual(codes, constants, block, row, second, &mut channels, run, spec);
    } else if comptime!(side == Side::Values && part.second.is_some()) {
        #[unroll]
        for channel in 0..SEGMENT {
            channels[channel] += second;
        }
    }
    if comptime!(part.codec.is_rotated()) {
        exchange.write(&channels);
        sync_cube();
        if is_coded {
            rotator.finish_inverse(&mut channels, &*exchange);
        }
        sync_cube();
    }
    (channels, second)
}

/// Adds this unit's segment of what a QJL key's signs say of its residual.
#[cube]
fn add_residual<N: Size>(
    codes: &[Vector<u32, N>],
    constants: &[u32],
    block: usize,
    row: usize,
    norm: f32,
    channels: &mut Array<f32>,
    #[comptime] run: Run,
    #[comptime] spec: Spec,
) {
    let segments = comptime!(spec.keys.part.segments());
    let first_quad = UNIT_POS as usize % segments * SEGMENT_QUADS;
    for source in 0..opaque(segments) {
        let signs = signs_of(&read_run(codes, block, row, source, run), comptime!(run.code_bits));
        for index in 0..opaque(SEGMENT) {
            let weight = signed(norm, signs, index);
            #[unroll]
            for quad in 0..SEGMENT_QUADS {
                let entries = projection_quad(
                    constants,
                    source * SEGMENT + index,
                    first_quad + quad,
                    comptime!(spec.keys),
                );
                #[unroll]
                for within in 0..4usize {
                    channels[4 * quad + within] += weight * entries.extract(within);
                }
            }
        }
    }
}
