//! The routine for long chunks of queries, which are bound by arithmetic and not by memory.
//!
//! Here the planes of a cube share the tokens and divide the rows. Each decodes a slab of tokens into shared
//! memory, already in the order of their fragments, and then all of them multiply all of those. So
//! a code is decoded once for hundreds of rows, and the products are those of the register routine.

mod offsets;
mod queries;
pub(in crate::attention) mod routine;
mod stage;

use super::lanes::{fragment_column, fragment_row, own_plane, own_row, row_sum};
use super::softmax::Softmax;
use super::tile::Tile;
use super::values::sum_of_channel;
use super::{blocks, planes, sums_per_block, tables};
use crate::attention::blueprint::Blueprint;
use crate::attention::work::{Call, Work, share};
use crate::common::tokens::{Strided, block_start};
use crate::common::{Quad, copy};
use cubecl::ir::FastMath;
use cubecl::prelude::*;
use offsets::OffsetLogits;
use stage::{Stage, slab_tokens};

/// The blueprint with the rows of one plane.
fn of_plane(cube: Blueprint) -> Blueprint {
    Blueprint { rows: cube.rows / planes(cube), ..cube }
}

fn shared_bytes(cube: Blueprint) -> usize {
    let blueprint = of_plane(cube);
    4 * tables::shared_words(blueprint).max(1)
        + 16 * stage::quads(blueprint)
        + 4 * offsets::floats(blueprint)
}

/// An estimate: the rows, a slab, two tiles' scores, and what addresses and the softmax take.
fn registers(cube: Blueprint) -> usize {
    let blueprint = of_plane(cube);
    super::row_registers(blueprint)
        + super::tile::registers(stage::of_slab(blueprint))
        + blocks(blueprint) * blueprint.tile_tokens / 2
        + 40
}

#[cube(launch_unchecked, fast_math = FastMath::ReducedPrecision | FastMath::AllowContraction)]
fn decode_staged<E: Float, K: Size, V: Size, N: Size>(
    queries: &Strided<E, N>,
    key_codes: &[Vector<u32, K>],
    value_codes: &[Vector<u32, V>],
    pool: &[u32],
    constants: &[u32],
    exact: &[E],
    partials: &mut [Quad],
    call: &Call,
    #[comptime] cube: Blueprint,
    #[define(E)] element: ElemType,
) {
    let blueprint = comptime!(of_plane(cube));
    let layout = comptime!(blueprint.spec.layout);
    let page_tokens = comptime!(layout.page_tokens() as u32);
    let tokens = comptime!(blueprint.tile_tokens as u32);
    let stage_tokens = comptime!((planes(blueprint) * slab_tokens(blueprint)) as u32);

    let tiles = comptime!((stage_tokens / tokens) as usize);

    let whole = Work::of_cube(call, comptime!(cube.rows), layout);
    let end = whole.coded_end(call, comptime!(cube.rows - 1), layout);
    let begin = whole.coded_start(call, 0usize, layout);
    let span = share(begin, end, whole.split, whole.splits, stage_tokens);
    let plane = own_plane(comptime!(blueprint.geometry));
    let work = whole.skip_rows(plane * comptime!(blueprint.rows as u32));

    let mut pair_tables =
        Shared::<[u32]>::new_slice(comptime!(tables::shared_words(blueprint).max(1)));
    tables::Points::load(constants, blueprint).fill(&mut pair_tables);
    let mut stage = Stage::new(blueprint);
    let query_operands =
        queries::load(queries, exact, constants, call, &work, &mut stage.quads, blueprint);
    let mut softmax = Softmax::new(call, &work, blueprint);
    let mut offsets = OffsetLogits::new(comptime!(offsets::terms(element)), blueprint);

    // Codes are loaded a stage ahead, and page ids two.
    let mut position = span.start + plane * comptime!(slab_tokens(blueprint) as u32);
    let mut slab = Tile::new(comptime!(stage::of_slab(blueprint)));
    let block = block_start(
        call.descriptor.page(work.stream, position as usize, layout),
        work.stream,
        layout,
    );
    slab.load_keys(key_codes, pool, block, position % page_tokens);
    slab.load_values(value_codes, block, position % page_tokens);
    let mut next_id = call.descriptor.page(work.stream, (position + stage_tokens) as usize, layout);

    for first in range_stepped(span.start, span.stop, stage_tokens) {
        sync_cube();
        stage.write(&slab, &pair_tables, plane as usize, position, begin, end);
        position += stage_tokens;
        let block = block_start(next_id, work.stream, layout);
        slab.load_keys(key_codes, pool, block, position % page_tokens);
        slab.load_values(value_codes, block, position % page_tokens);
        next_id = call.descriptor.page(work.stream, (position + stage_tokens) as usize, layout);
        sync_cube();

        offsets.cover(queries, key_codes, call, &work, first, first + stage_tokens);

        // A tile's scores are computed beside the last one's weights, so that the tensor cores are busy
        // while those exponentials are.
        let mut scores =
            Array::<f32>::new(comptime!(blocks(blueprint) * blueprint.tile_tokens / 4));
        stage.score(&query_operands, &mut scores, 0usize);
        #[unroll]
        for tile in 0..tiles {
            let start = first + comptime!(tile as u32 * tokens);
            let scales = stage.scales(tile);
            let mut logits = copy::<f32>(&scores);
            softmax.make_logits(call, &mut logits, &scales, &offsets.at(start), start);
            softmax.admit(&logits);
            if comptime!(tile + 1 < tiles) {
                stage.score(&query_operands, &mut scores, comptime!(tile + 1));
            }
            let mut weights = softmax.no_weights();
            softmax.weigh(&logits, &scales, &mut weights);
            stage.add_values(&weights, &mut softmax.sums, tile);
        }
    }

    write_partials(partials, call, &work, &softmax, blueprint);
}

/// A plane has the whole of its rows' partial results.
#[cube]
fn write_partials(
    partials: &mut [Quad],
    call: &Call,
    work: &Work,
    softmax: &Softmax,
    #[comptime] blueprint: Blueprint,
) {
    let spec = comptime!(blueprint.spec);
    let (geometry, channels) = comptime!((blueprint.geometry, sums_per_block(blueprint)));
    #[unroll]
    for block in 0..comptime!(blocks(blueprint)) {
        let mut stats = Quad::new(row_sum(softmax.totals[block], blueprint));
        stats.insert(0usize, softmax.reference[block]);
        if comptime!(spec.has_centres()) {
            stats.insert(2usize, row_sum(softmax.centres[block], blueprint));
        }
        let row = own_row(block, blueprint);
        if fragment_column(geometry) == 0 && work.has_row(call, row) {
            partials[work.partial_start(call, row, spec) / 4 + comptime!(spec.values.quads())] =
                stats;
        }
        // A lane has a quarter of its own row under MFMA, and otherwise an eighth of two rows.
        let is_mfma = comptime!(geometry.is_mfma());
        let (queries, channels) =
            comptime!(if is_mfma { (1usize, 2 * channels) } else { (2, channels) });
        let part = if is_mfma { fragment_column(geometry) } else { fragment_row(geometry) };
        #[unroll]
        for query in 0..queries {
            let row = if is_mfma { row } else { 8 * block + 2 * fragment_column(geometry) + query };
            if work.has_row(call, row) {
                let first = (work.partial_start(call, row, spec) + part * channels) / 4;
                #[unroll]
                for quad in 0..comptime!(channels / 4) {
                    let mut sums = Quad::empty();
                    #[unroll]
                    for within in 0..4usize {
                        let channel = comptime!(4 * quad + within);
                        let sum = if is_mfma {
                            sum_of_channel(&softmax.sums, block, channel, blueprint)
                        } else {
                            softmax.sums[block * channels + channel].extract(query)
                        };
                        sums.insert(within, sum);
                    }
                    partials[first + quad] = sums;
                }
            }
        }
    }
}
