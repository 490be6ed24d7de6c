//! The decode routine for matrix instructions whose fragment layout is known: NVIDIA's `m16n8k16`, and AMD's MFMA.
//!
//! Codes go from global memory into registers, through the pair table, and straight into the
//! operands of a matrix product: no decoded value is ever stored. Each plane walks its own span of
//! tokens with no barrier, and the planes are merged once at the end.
//!
//! The lanes of a plane are 8 or 16 fragment rows of four columns, as the [`Geometry`](crate::Geometry) has it. A row
//! takes a key and a query, and a column takes every fourth value. The products are
//!
//! ```text
//! scores [token, query]   = keys   [token, channel] × queries [channel, query]
//! output [channel, query] = values [channel, token] × weights [token, query]
//! ```
//!
//! Under MFMA a lane's scores are exactly the weights that it must supply. On NVIDIA's cards one instruction transposes them.
//! The order of channels, and of tokens, within a product is free. It is chosen so that each lane
//! loads one contiguous run of a row of codes, and the queries are permuted to match.

mod amd;
mod emulated;
mod epilogue;
mod exact;
mod exp;
mod finish;
mod fma;
mod lanes;
pub(super) mod latent;
mod lds;
mod nvidia;
mod offsets;
mod parts;
mod prefetch;
mod products;
pub(super) mod registers;
mod rotation;
pub(super) mod routine;
mod scores;
mod softmax;
mod spans;
pub(super) mod staged;
mod storing;
mod tables;
mod tile;
mod values;
mod walk;

use super::blueprint::Blueprint;
use super::queries::{SharedQueries, load_balance};
use super::sparse::SinkLogits;
use super::work::{Call, Work};
use crate::Geometry;
use crate::async_copy::Words;
use crate::common::codes::Run;
use crate::common::tokens::Strided;
use cubecl::ir::FastMath;
use cubecl::prelude::*;
use finish::Finish;
use lanes::own_row;
use offsets::Offsets;
use scores::QueryOperands;
use softmax::Softmax;
use tables::Tables;
use tile::Tile;
use walk::PageWalk;

/// Two neighbouring results of a product.
type Results = Vector<f32, Const<2>>;

/// Those of a unit with which 16 planes share one of NVIDIA's compute units.
const SHARING_REGISTERS: usize = 128;

fn planes(blueprint: Blueprint) -> usize {
    blueprint.units / blueprint.geometry.lanes()
}

/// Query rows go in blocks, one to a fragment row. Fewer are each repeated to fill one.
fn block_rows(blueprint: Blueprint) -> usize {
    blueprint.rows.min(blueprint.geometry.rows())
}

fn blocks(blueprint: Blueprint) -> usize {
    blueprint.rows.div_ceil(blueprint.geometry.rows())
}

/// Whether the two copies of a query each take one channel of every pair.
fn is_doubled(blueprint: Blueprint) -> bool {
    blueprint.rows == 4 && !blueprint.geometry.is_mfma()
}

/// The query rows that a lane has scores and sums of.
fn own_rows(blueprint: Blueprint) -> usize {
    if blueprint.geometry.is_mfma() { 1 } else { blueprint.rows / 4 }
}

/// Tokens from one of a lane's scores of a row to the next.
fn score_stride(blueprint: Blueprint) -> usize {
    if blueprint.geometry.is_mfma() { 4 * lanes::shares(blueprint) } else { 8 }
}

/// Those scores, for a tile.
fn scores_per_row(blueprint: Blueprint) -> usize {
    blueprint.tile_tokens / score_stride(blueprint)
}

/// A lane's [`Results`] in the output of one block.
fn sums_per_block(blueprint: Blueprint) -> usize {
    value_run(blueprint).pairs * blueprint.geometry.rows()
        / if is_doubled(blueprint) { 8 } else { 4 }
}

/// All of them.
fn sums(blueprint: Blueprint) -> usize {
    sums_per_block(blueprint)
        * if blueprint.geometry == Geometry::Fma { 4 } else { blocks(blueprint) }
}

/// The four lanes of a fragment row share a key.
fn key_run(blueprint: Blueprint) -> Run {
    let part = blueprint.spec.keys.part;
    Run::new(part, part.padded_dim / 2 / 4, blueprint.vector_words)
}

/// The lanes of a fragment column share a value.
fn value_run(blueprint: Blueprint) -> Run {
    let part = blueprint.spec.values.part;
    Run::new(part, part.padded_dim / 2 / blueprint.geometry.rows(), blueprint.vector_words)
}

/// Tokens in one pass of a plane's loop. Two tiles take turns there, or a compiler would copy each to other registers, and
/// wait for its loads to do so.
fn pass_tokens(blueprint: Blueprint) -> usize {
    let tiles = if blueprint.geometry == Geometry::Fma { 1 } else { 2 };
    (tiles * blueprint.tile_tokens).min(blueprint.spec.layout.page_tokens())
}

/// Registers for a lane's share of the queries and of the sums.
fn row_registers(blueprint: Blueprint) -> usize {
    let queries = if blueprint.geometry == Geometry::Fma {
        0
    } else {
        blocks(blueprint) * key_run(blueprint).pairs
    };
    queries + 2 * sums(blueprint)
}

/// An estimate: the rows, the tiles, and what addresses and the softmax take.
fn registers(blueprint: Blueprint) -> usize {
    let tiles = if blueprint.geometry == Geometry::Fma { 1 } else { 2 };
    row_registers(blueprint) + tiles * tile::registers(blueprint) + 40
}

/// The pair tables' memory is reused to merge the planes.
fn scratch_words(blueprint: Blueprint) -> usize {
    let of_planes = if blueprint.finishes {
        4 * planes(blueprint) * parts::quads(blueprint)
    } else {
        epilogue::scratch_words(blueprint)
    };
    tables::shared_words(blueprint).max(of_planes)
}

fn shared_bytes(blueprint: Blueprint) -> usize {
    super::queries::shared_bytes(blueprint)
        + super::sparse::shared_bytes(blueprint)
        + 4 * scratch_words(blueprint)
        + if blueprint.finishes {
            finish::shared_bytes(blueprint)
        } else {
            4 * epilogue::stats_floats(blueprint)
        }
}

#[cube(launch_unchecked)]
fn decode_mma<E: Float, N: Size, K: Size, V: Size>(
    queries: &Strided<E, Const<1>>,
    key_codes: &[Vector<u32, K>],
    value_codes: &[Vector<u32, V>],
    pool: &[u32],
    constants: &[u32],
    exact: &[Vector<E, N>],
    partials: &mut [f32],
    call: &Call,
    sparse: ComptimeOption<f32>,
    finish: &mut ComptimeOption<Finish<E, N>>,
    #[comptime] blueprint: Blueprint,
    #[define(E)] _element: ElemType,
) {
    if comptime!(blueprint.geometry == Geometry::Mma && registers(blueprint) <= SHARING_REGISTERS) {
        registers::limit(SHARING_REGISTERS);
    }
    let work = Work::of_cube(call, comptime!(blueprint.rows), comptime!(blueprint.spec.layout));
    attend::<E, N, K, V>(
        queries,
        key_codes,
        value_codes,
        pool,
        constants,
        exact,
        partials,
        call,
        sparse,
        finish,
        &work,
        false,
        blueprint,
    );
}

/// A cube's share of attention. `with_store` says that each stream's first split has stored.
#[cube(fast_math = FastMath::ReducedPrecision | FastMath::AllowContraction)]
fn attend<E: Float, N: Size, K: Size, V: Size>(
    queries: &Strided<E, Const<1>>,
    key_codes: &[Vector<u32, K>],
    value_codes: &[Vector<u32, V>],
    pool: &[u32],
    constants: &[u32],
    exact_vectors: &[Vector<E, N>],
    partials: &mut [f32],
    call: &Call,
    sparse: ComptimeOption<f32>,
    finish: &mut ComptimeOption<Finish<E, N>>,
    work: &Work,
    #[comptime] with_store: bool,
    #[comptime] blueprint: Blueprint,
) {
    let exact = exact_vectors.with_vector_size::<Const<1>>().downcast::<E>();
    let layout = comptime!(blueprint.spec.layout);
    let page_tokens = comptime!(layout.page_tokens() as u32);
    let tokens = comptime!(blueprint.tile_tokens as u32);

    // The start is a chain of loads: the length, then page ids, then codes. The tables load beside the first and the
    // queries beside the second. Both are put in place while the first tile is on its way.
    let mut scratch =
        Shared::<[u32]>::new_aligned_slice(comptime!(scratch_words(blueprint)), 16usize);
    let mut tables = Tables::load(constants, scratch.clone(), blueprint);
    let mut queries = SharedQueries::load(queries, constants, call, work, blueprint);
    let coded = spans::coded(call, work, blueprint);
    let span = if with_store {
        spans::beside_store(work, &coded, blueprint)
    } else {
        spans::own(call, work, &coded, blueprint)
    };
    let balance = load_balance::<E>(exact, work, blueprint);
    let mut walk = PageWalk::new(&call.descriptor, work.stream, span.start, blueprint);

    // An empty span loads a tile that it never uses.
    let mut next = Tile::new(blueprint);
    let mut offsets = Offsets::new(blueprint);
    next.load_keys(key_codes, pool, walk.block, span.start % page_tokens);
    if comptime!(!blueprint.sparse && blueprint.geometry != Geometry::Fma) {
        next.load_values(value_codes, walk.block, span.start % page_tokens);
    }
    offsets.load(pool, walk.block);

    tables.fill(constants);
    rotation::rotate_queries::<E>(&mut queries, &balance, blueprint);
    if comptime!(blueprint.geometry == Geometry::Fma) {
        queries.interleave(4usize);
    }
    let mut exact_parts = Sequence::<Shared<[Words]>>::new();
    #[comptime]
    if let ComptimeOption::Some(finish) = &*finish {
        let mut parts =
            Shared::<[Words]>::new_slice(comptime!(finish::shared_bytes(blueprint) / 16));
        finish.start(exact_vectors, call, work, &tables, &mut parts, blueprint);
        exact_parts.push(parts);
    }
    let query_operands = QueryOperands::new(&queries.rotated, blueprint);
    let mut softmax = Softmax::new(call, work, blueprint);

    // With sparse values, a tile's are loaded once its logits call for them, and added in the next step.
    let mut negligible = f32::new(0.0f32);
    let mut owes_values = false.runtime();
    let mut weights = softmax.no_weights();
    #[comptime]
    if let ComptimeOption::Some(threshold) = sparse {
        let sinks = SinkLogits::new::<E>(exact, &queries.plain, work, blueprint);
        #[unroll]
        for row in 0..comptime!(own_rows(blueprint)) {
            softmax.reference[row] = sinks.largest(call, own_row(row, blueprint));
        }
        negligible = threshold;
    }

    // An NVIDIA plane cannot wait for one of its loads without waiting for all. So it takes a whole
    // tile, and at once starts every load of the next.
    for first in range_stepped(span.start, span.stop, comptime!(pass_tokens(blueprint) as u32)) {
        #[unroll]
        for turn in 0..comptime!(pass_tokens(blueprint) as u32 / tokens) {
            let start = first + comptime!(turn * tokens);
            let mut tile = next.take();
            let block = walk.block;
            // The last tile is loaded again, since a branch here would cost a second copy of the tile.
            let ahead = min(start + tokens, span.stop - tokens);
            let ends_page = comptime!((turn + 1) * tokens == pass_tokens(blueprint) as u32)
                && ahead % page_tokens == 0
                && ahead != start;
            if ends_page {
                walk.advance(&call.descriptor, ahead);
            }
            if comptime!(blueprint.geometry == Geometry::Fma) {
                if comptime!(!blueprint.sparse) {
                    tile.load_values(value_codes, block, start % page_tokens);
                }
            } else {
                next.load_keys(key_codes, pool, walk.block, ahead % page_tokens);
                if comptime!(!blueprint.sparse) {
                    next.load_values(value_codes, walk.block, ahead % page_tokens);
                }
            }
            if comptime!(blueprint.geometry.is_mfma()) {
                // AMD's scheduler would put the loads off, to save registers.
                sync_plane();
            }
            // These branches keep NVIDIA's from doing the same.
            if comptime!(turn == 0) && (start == span.start || start % page_tokens == 0) {
                offsets.update_logits(&queries.plain);
            }
            if ends_page {
                offsets.load(pool, walk.block);
            }

            let mut scores = if comptime!(blueprint.geometry == Geometry::Fma) {
                fma::scores(&tile, &queries.rotated, &tables, blueprint)
            } else {
                scores::scores(&tile, &query_operands, &tables, blueprint)
            };
            let scales = tile.scales_by_score(start, coded.start, coded.stop);
            // Its arithmetic is long enough to load each side beside the other, which saves the registers of a tile.
            if comptime!(blueprint.geometry == Geometry::Fma) {
                next.load_keys(key_codes, pool, walk.block, ahead % page_tokens);
            }
            softmax.add_page_terms(&mut scores, &scales, &offsets.logits);
            softmax.cap_and_mask(call, &mut scores, start);
            if comptime!(blueprint.sparse) {
                let is_needed = !softmax.is_all_under(&scores, negligible);
                if is_needed {
                    next.load_values(value_codes, block, start % page_tokens);
                }
                if owes_values {
                    values::add_values(&tile, &weights, &tables, &mut softmax.sums, blueprint);
                }
                owes_values = is_needed;
                softmax.admit(&scores);
                softmax.weigh(&scores, &scales, &mut weights);
            } else {
                softmax.admit(&scores);
                softmax.weigh(&scores, &scales, &mut weights);
                values::add_values(&tile, &weights, &tables, &mut softmax.sums, blueprint);
            }
        }
    }
    if comptime!(blueprint.sparse) {
        if owes_values {
            values::add_values(&next, &weights, &tables, &mut softmax.sums, blueprint);
        }
    }

    if comptime!(blueprint.geometry == Geometry::Fma) {
        fma::gather(&mut softmax.sums, blueprint);
    }
    #[comptime]
    match finish {
        ComptimeOption::Some(finish) => finish.end(
            partials,
            constants,
            call,
            work,
            &softmax,
            exact_parts.index(0usize),
            &mut scratch,
            blueprint,
        ),
        ComptimeOption::None => {
            epilogue::write_partials(partials, call, work, &mut scratch, &softmax, blueprint)
        }
    }
}
