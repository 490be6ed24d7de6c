//! The decode routine for matrix instructions whose fragment layout is known: NVIDIA's `m16n8k16`, under CUDA or Vulkan, and AMD's MFMA.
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
mod rotation;
pub(super) mod routine;
mod scan;
mod scores;
mod softmax;
mod spans;
pub(super) mod staged;
mod storing;
mod tables;
pub(super) mod tiers;
mod tile;
mod values;
mod walk;

use super::blueprint::Blueprint;
use super::work::{Call, Work};
use crate::Geometry;
use crate::SHARING_REGISTERS;
use crate::common::codes::Run;
use crate::common::operands::Results;
use crate::common::registers;
use crate::common::tokens::Strided;
use cubecl::ir::FastMath;
use cubecl::prelude::*;
use finish::{ExactParts, Finish};
use scan::{Operands, Scan};
use softmax::Softmax;
use spans::Division;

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

fn shares_compute_unit(blueprint: Blueprint) -> bool {
    blueprint.geometry == Geometry::Mma && registers(blueprint) <= SHARING_REGISTERS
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
    if comptime!(shares_compute_unit(blueprint)) {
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
        Division::Even,
        blueprint,
    );
}

/// A cube's share of attention.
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
    #[comptime] division: Division,
    #[comptime] blueprint: Blueprint,
) {
    // The start is a chain of loads: the length, then page ids, then codes. The tables load beside the first and the
    // queries beside the second. Both are put in place while the first tile is on its way.
    let exact = exact_vectors.with_vector_size::<Const<1>>().downcast::<E>();
    let mut scratch =
        Shared::<[u32]>::new_aligned_slice(comptime!(scratch_words(blueprint)), 16usize);
    let mut operands =
        Operands::<E>::load(queries, constants, exact, call, work, scratch.clone(), blueprint);
    let mut scan = Scan::start(key_codes, value_codes, pool, call, work, division, blueprint);
    operands.prepare(constants);
    let mut exact_parts = Sequence::<ExactParts>::new();
    #[comptime]
    if let ComptimeOption::Some(finish) = &*finish {
        exact_parts.push(finish.start(exact_vectors, call, work, &operands.tables, blueprint));
    }
    let mut softmax = Softmax::new(call, work, blueprint);
    scan.run::<E, K, V>(
        key_codes,
        value_codes,
        pool,
        exact,
        call,
        work,
        &operands,
        sparse,
        &mut softmax,
    );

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
            &exact_parts,
            &mut scratch,
            blueprint,
        ),
        ComptimeOption::None => {
            epilogue::write_partials(partials, call, work, &mut scratch, &softmax, blueprint)
        }
    }
}
