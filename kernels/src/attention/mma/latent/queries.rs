//! The queries as operands, `[pairs of the lane's run, blocks]`.
//!
//! A latent's width is a power of two, so its rotation is butterflies in any order. A unit first mixes one channel of every
//! segment, and the lanes whose runs are in a segment then do the rest. The queries pass through shared memory only once.

use super::codes::own_run;
use super::{ROWS, latent_run};
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::lanes::operand_row;
use crate::attention::mma::scores::run_in_range;
use crate::attention::mma::{blocks, key_run};
use crate::attention::work::{Call, Work};
use crate::common::Quad;
use crate::common::operands::operand;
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

/// The vector that has a `quad` of a row.
#[cube]
pub(super) fn place_of(row: usize, quad: usize, #[comptime] blueprint: Blueprint) -> usize {
    row * comptime!(row_stride(blueprint) / 4)
        + quad / SEGMENT_QUADS * comptime!(SEGMENT_STRIDE / 4)
        + quad % SEGMENT_QUADS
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
            let signs = comptime!(rotation[segment]);
            let bits = u32::reinterpret(f32::cast_from(channels[pass * segments + segment]));
            own[segment] = f32::reinterpret(bits ^ ((signs.runtime() >> channel) << 31));
            size = max(size, own[segment].abs());
        }
        #[unroll]
        for bit in 0..comptime!(SEGMENT.ilog2()) {
            size = max(size, plane_shuffle_xor(size, comptime!(1u32 << bit)));
        }
        butterflies(&mut own);
        let gain = comptime!(1.0 / (side.part.padded_dim as f32).sqrt()) / size;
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

/// The factors on the scores of the lane's first and last row: the latent's, and then the RoPE part's.
#[cube]
pub(super) fn sizes(
    mixed: &Shared<[u32]>,
    of_rope: &Array<f32>,
    scale: f32,
    #[comptime] blueprint: Blueprint,
) -> Quad {
    let mut sizes = Quad::empty();
    #[unroll]
    for half in 0..2usize {
        let block = comptime!(half % blocks(blueprint));
        let end = place_of(
            operand_row(block, blueprint),
            comptime!(blueprint.spec.values.quads()).runtime(),
            blueprint,
        );
        sizes.insert(half, scale * f32::reinterpret(mixed[4 * end]));
        sizes.insert(comptime!(2 + half), of_rope[block]);
    }
    sizes
}

/// From what [`mix`] has left.
#[cube]
pub(super) fn of_latent(mixed: &Shared<[u32]>, #[comptime] blueprint: Blueprint) -> Array<u32> {
    let (blocks, pairs) = comptime!((blocks(blueprint), latent_run(blueprint).pairs));
    let (quads, runs) = comptime!((pairs / 2, SEGMENT_QUADS / (pairs / 2)));
    let vectors = mixed.as_vectorized().with_vector_size::<Const<4>>();
    let (segment, own) = (own_run(blueprint) / runs, own_run(blueprint) % runs);
    let mut registers = Array::<u32>::new(comptime!(blocks * pairs));
    #[unroll]
    for block in 0..blocks {
        let first = place_of(operand_row(block, blueprint), segment * SEGMENT_QUADS, blueprint);
        let mut channels = Array::<f32>::new(comptime!(2 * pairs));
        #[unroll]
        for quad in 0..quads {
            let mut sum = Quad::reinterpret(vectors[first + quad]);
            #[unroll]
            for run in 1..runs {
                let is_negated = ((own & run) as u32).count_ones() % 2 == 1;
                let other = Quad::reinterpret(vectors[first + comptime!(run * quads + quad)]);
                sum += other * Quad::new(select(is_negated, -1.0f32, 1.0f32));
            }
            #[unroll]
            for within in 0..4usize {
                channels[4 * quad + within] = sum.extract(within);
            }
        }
        butterflies(&mut channels);
        #[unroll]
        for pair in 0..pairs {
            registers[comptime!(pair * blocks + block)] =
                u32::reinterpret(operand::<f16>(channels[2 * pair], channels[2 * pair + 1]));
        }
    }
    registers
}

/// From the `rotated` channels that meet the RoPE part, with what each of the lane's rows was divided by.
#[cube]
pub(super) fn of_rope(
    rotated: &Shared<[Quad]>,
    #[comptime] blueprint: Blueprint,
) -> (Array<u32>, Array<f32>) {
    let (blocks, pairs) = comptime!((blocks(blueprint), key_run(blueprint).pairs));
    let mut registers = Array::<u32>::new(comptime!(blocks * pairs));
    let mut sizes = Array::<f32>::new(blocks);
    #[unroll]
    for block in 0..blocks {
        let (run, size) = run_in_range(rotated, block, blueprint);
        #[unroll]
        for pair in 0..pairs {
            registers[comptime!(pair * blocks + block)] = run[pair];
        }
        sizes[block] = size;
    }
    (registers, sizes)
}
