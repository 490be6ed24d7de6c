//! The channels of the queries that meet the latent, as operands.
//!
//! A latent's width is a power of two, so its rotation is butterflies in any order. A unit first mixes one channel of every
//! segment, and the lane whose run is a segment then does the rest. The queries pass through shared memory only once.

use super::{ROWS, SLICE, slices};
use crate::async_copy::Words;
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::lanes::{fragment_column, operand_row, own_row};
use crate::attention::mma::scores::QueryOperands;
use crate::attention::mma::tables::operand;
use crate::attention::mma::{blocks, own_rows};
use crate::attention::work::{Call, Work};
use crate::common::rotation::{SEGMENT_QUADS, butterflies};
use crate::common::tokens::Strided;
use cubecl::prelude::*;
use half::f16;
use turboquant_core::SEGMENT;

/// Words from one mixed segment to the next, which then starts in other banks.
const SEGMENT_STRIDE: usize = SEGMENT + 4;

fn segments(blueprint: Blueprint) -> usize {
    blueprint.spec.values.part.segments()
}

/// A row's size follows its segments.
fn row_stride(blueprint: Blueprint) -> usize {
    SEGMENT_STRIDE * segments(blueprint) + 16
}

/// The shared memory that the mixed queries take for a moment.
pub(super) fn mixed_words(blueprint: Blueprint) -> usize {
    ROWS * row_stride(blueprint)
}

/// A lane's, for one slice.
fn quads(blueprint: Blueprint) -> usize {
    blocks(blueprint) * SEGMENT / 8
}

/// What their operands take after that, from the start: `[slices, quads, lanes]`.
pub(super) fn operand_words(blueprint: Blueprint) -> usize {
    4 * slices(blueprint) * quads(blueprint) * blueprint.geometry.lanes()
}

/// Starts loading this unit's channels, `[passes, segments]`.
#[cube]
pub(super) fn load<E: Float>(
    queries: &Strided<E, Const<1>>,
    call: &Call,
    work: &Work,
    #[comptime] blueprint: Blueprint,
) -> Array<E> {
    let (segments, passes) = comptime!((segments(blueprint), ROWS * SEGMENT / blueprint.units));
    let mut channels = Array::<E>::new(comptime!(passes * segments));
    #[unroll]
    for pass in 0..passes {
        let row = work.row(call, row_of(pass, blueprint));
        let query = call.query(work.stream, row, comptime!(blueprint.spec.layout));
        #[unroll]
        for segment in 0..segments {
            let channel = comptime!(segment * SEGMENT) + UNIT_POS as usize % SEGMENT;
            channels[pass * segments + segment] =
                queries.read(query.sequence, query.head, query.token, channel).extract(0usize);
        }
    }
    channels
}

#[cube]
fn row_of(#[comptime] pass: usize, #[comptime] blueprint: Blueprint) -> usize {
    (comptime!(pass * blueprint.units) + UNIT_POS as usize) / SEGMENT
}

/// Puts them in `words`, mixed and in the range of f16. A barrier must follow.
#[cube]
pub(super) fn mix<E: Float>(
    channels: &Array<E>,
    words: &mut Shared<[u32]>,
    #[comptime] blueprint: Blueprint,
) {
    let (segments, side) = comptime!((segments(blueprint), blueprint.spec.values));
    let rotation = comptime!(side.rotation_words());
    let channel = UNIT_POS % comptime!(SEGMENT as u32);
    #[unroll]
    for pass in 0..comptime!(ROWS * SEGMENT / blueprint.units) {
        let mut own = Array::<f32>::new(segments);
        let mut size = f32::new(1.0e-30f32);
        #[unroll]
        for segment in 0..segments {
            let signs = comptime!(if side.part.codec.is_rotated() { rotation[segment] } else { 0 });
            let bits = u32::reinterpret(f32::cast_from(channels[pass * segments + segment]));
            own[segment] = f32::reinterpret(bits ^ ((signs.runtime() >> channel) << 31));
            size = max(size, own[segment].abs());
        }
        #[unroll]
        for bit in 0..comptime!(SEGMENT.ilog2()) {
            size = max(size, plane_shuffle_xor(size, comptime!(1u32 << bit)));
        }
        let mut gain = 1.0f32 / size;
        if comptime!(side.part.codec.is_rotated()) {
            butterflies(&mut own);
            gain *= comptime!(1.0 / (side.part.padded_dim as f32).sqrt());
        }
        let first = row_of(pass, blueprint) * comptime!(row_stride(blueprint));
        #[unroll]
        for segment in 0..segments {
            words[first + comptime!(segment * SEGMENT_STRIDE) + channel as usize] =
                u32::reinterpret(own[segment] * gain);
        }
        if channel == 0 {
            words[first + comptime!(segments * SEGMENT_STRIDE)] = u32::reinterpret(size);
        }
    }
}

#[derive(CubeType)]
pub(super) struct Queries {
    words: Shared<[u32]>,
    /// The factor on the scores of each of the lane's rows.
    pub factors: Array<f32>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Queries {
    /// From what [`mix`] has left in `words`. It ends with a barrier.
    pub fn new(words: Shared<[u32]>, scale: f32, #[comptime] blueprint: Blueprint) -> Queries {
        let (plane, slices) = (UNIT_POS_Y as usize, comptime!(slices(blueprint)));
        let mut factors = Array::<f32>::new(comptime!(own_rows(blueprint)));
        #[unroll]
        for row in 0..comptime!(own_rows(blueprint)) {
            let end = (own_row(row, blueprint) + 1) * comptime!(row_stride(blueprint));
            factors[row] = scale * f32::reinterpret(words[end - 16]);
        }
        let own = operands_of_slice(&words, plane % slices, blueprint);
        sync_cube();

        let mut target = words.clone();
        if plane < slices {
            let vectors = target.as_vectorized_mut().with_vector_size_mut::<Const<4>>();
            #[unroll]
            for quad in 0..comptime!(quads(blueprint)) {
                let mut vector = Words::empty();
                #[unroll]
                for within in 0..4usize {
                    vector.insert(within, own[4 * quad + within]);
                }
                vectors[place_of(plane, quad, blueprint)] = vector;
            }
        }
        sync_cube();
        Queries { words, factors, blueprint }
    }

    /// They are read again for each tile, since holding even one slice spills.
    pub fn of_slice(&self, #[comptime] slice: usize) -> QueryOperands {
        let blueprint = comptime!(self.blueprint);
        let vectors = self.words.as_vectorized().with_vector_size::<Const<4>>();
        let mut registers = Array::<u32>::new(comptime!(4 * quads(blueprint)));
        #[unroll]
        for quad in 0..comptime!(quads(blueprint)) {
            let vector = vectors[place_of(slice.runtime(), quad, blueprint)];
            #[unroll]
            for within in 0..4usize {
                registers[4 * quad + within] = vector.extract(within);
            }
        }
        QueryOperands::of_registers(registers, blueprint)
    }
}

#[cube]
fn operands_of_slice(
    words: &Shared<[u32]>,
    slice: usize,
    #[comptime] blueprint: Blueprint,
) -> Array<u32> {
    let vectors = words.as_vectorized().with_vector_size::<Const<4>>();
    let segment =
        slice * comptime!(SLICE / SEGMENT) + fragment_column(comptime!(blueprint.geometry));
    let mut registers = Array::<u32>::new(comptime!(4 * quads(blueprint)));
    #[unroll]
    for block in 0..comptime!(blocks(blueprint)) {
        let first = operand_row(block, blueprint) * comptime!(row_stride(blueprint) / 4)
            + segment * comptime!(SEGMENT_STRIDE / 4);
        let mut channels = Array::<f32>::new(SEGMENT);
        #[unroll]
        for quad in 0..SEGMENT_QUADS {
            let vector = vectors[first + quad];
            #[unroll]
            for within in 0..4usize {
                channels[4 * quad + within] = f32::reinterpret(vector.extract(within));
            }
        }
        if comptime!(blueprint.spec.values.part.codec.is_rotated()) {
            butterflies(&mut channels);
        }
        #[unroll]
        for pair in 0..comptime!(SEGMENT / 2) {
            registers[comptime!(block * SEGMENT / 2 + pair)] =
                u32::reinterpret(operand::<f16>(channels[2 * pair], channels[2 * pair + 1]));
        }
    }
    registers
}

#[cube]
fn place_of(slice: usize, #[comptime] quad: usize, #[comptime] blueprint: Blueprint) -> usize {
    let lanes = comptime!(blueprint.geometry.lanes());
    slice * comptime!(quads(blueprint) * lanes) + comptime!(quad * lanes) + UNIT_POS_X as usize
}
