//! The decode routine for a latent.
//!
//! The sums of 16 queries over 512 channels are too many for one plane. So each of a cube's four planes takes a quarter of the
//! channels, looks its codes up once, and uses them in both products. A *round* has as many tokens as a plane has lanes:
//!
//! ```text
//! every query's scores, over its own channels | barrier | the softmax of its own queries | barrier | its channels' sums
//! ```
//!
//! The queries are the rows of both products. A lane has the same rows in each, and a run of channels from the same column.

mod codes;
mod exchange;
mod fields;
mod queries;
pub(in crate::attention) mod routine;
mod rows;
mod softmax;
mod sums;

use super::products::{accumulate, operands_of, zeros};
use super::tables::{self, Tables};
use super::walk::PageWalk;
use super::{Results, blocks, rotation, spans};
use crate::attention::blueprint::Blueprint;
use crate::attention::queries::{SharedQueries, load_balance};
use crate::attention::work::{Call, Work};
use crate::common::codes::Run;
use crate::common::operands::Operand;
use crate::common::spec::Coding;
use crate::common::tokens::Strided;
use codes::Codes;
use cubecl::ir::FastMath;
use cubecl::prelude::*;
use exchange::Exchange;
use fields::Fields;
use half::f16;
use rows::Rows;
use softmax::Softmax;
use sums::Sums;

const ROWS: usize = 16;
const PLANES: usize = 4;
/// Of a round. Each has a token for every fragment row.
const GROUPS: usize = 4;

/// A lane's share of a token's latent.
fn latent_run(blueprint: Blueprint) -> Run {
    let part = blueprint.spec.values.part;
    Run::new(part, part.padded_dim / 2 / (4 * PLANES), blueprint.vector_words)
}

/// For the latent's table alone, which is then that of the keys.
fn of_latent_table(mut blueprint: Blueprint) -> Blueprint {
    blueprint.spec.keys = blueprint.spec.values;
    blueprint.spec.values.coding = Coding::Int8;
    blueprint
}

/// For the RoPE part's. It has few of the look-ups, so a few copies do.
fn of_rope_table(mut blueprint: Blueprint) -> Blueprint {
    blueprint.spec.values.coding = Coding::Int8;
    Blueprint { table_copies: blueprint.table_copies.min(4), ..blueprint }
}

fn table_words(blueprint: Blueprint) -> usize {
    tables::shared_words(blueprint).max(4)
}

fn scratch_words(blueprint: Blueprint) -> usize {
    queries::mixed_words(blueprint).max(exchange::words(blueprint))
}

fn shared_bytes(blueprint: Blueprint) -> usize {
    let tables = table_words(of_latent_table(blueprint)) + table_words(of_rope_table(blueprint));
    crate::attention::queries::shared_bytes(blueprint)
        + 4 * (scratch_words(blueprint) + tables + fields::words(blueprint) + rows::WORDS)
}

/// An estimate: a round's points, the sums, the queries, and what codes, addresses and the softmax take.
fn registers(blueprint: Blueprint) -> usize {
    (GROUPS + 3 * blocks(blueprint)) * latent_run(blueprint).pairs + 80
}

#[cube(launch_unchecked, fast_math = FastMath::ReducedPrecision | FastMath::AllowContraction)]
fn decode_latent<E: Float, R: Size, L: Size>(
    queries: &Strided<E, Const<1>>,
    rope_codes: &[Vector<u32, R>],
    latent_codes: &[Vector<u32, L>],
    pool: &[u32],
    constants: &[u32],
    exact: &[E],
    partials: &mut [f32],
    call: &Call,
    #[comptime] blueprint: Blueprint,
    #[define(E)] _element: ElemType,
) {
    let layout = comptime!(blueprint.spec.layout);
    let (page_tokens, round) =
        comptime!((layout.page_tokens() as u32, blueprint.tile_tokens as u32));
    let work = Work::of_cube(call, ROWS, layout);

    let mut tables = tables_of(constants, comptime!(of_latent_table(blueprint)));
    let mut rope_tables = tables_of(constants, comptime!(of_rope_table(blueprint)));
    let mut rope_queries = SharedQueries::load(queries, constants, call, &work, blueprint);
    let channels = queries::load::<E>(queries, call, &work, blueprint);
    let balance = load_balance::<E>(exact, &work, blueprint);
    let coded = spans::coded(call, &work, blueprint);
    let span = work.span(call, &coded, 0u32, 1u32, round, layout);
    let mut walk = PageWalk::new(&call.descriptor, work.stream, span.start, blueprint);

    let mut scratch =
        Shared::<[u32]>::new_aligned_slice(comptime!(scratch_words(blueprint)), 16usize);
    let rows = Rows::new(call, &work, comptime!(blueprint.spec));
    tables.fill(constants);
    rope_tables.fill(constants);
    queries::mix::<E>(&channels, &mut scratch, blueprint);
    rotation::rotate_queries::<E>(&mut rope_queries, &balance, blueprint);

    // An empty span loads a round that it never uses.
    let mut codes = Codes::new(blueprint);
    let mut softmax = Softmax::new(blueprint);
    codes.load(rope_codes, latent_codes, walk.block, span.start % page_tokens);
    let mut loaded = Array::<u32>::new(comptime!(fields::loads(blueprint)));
    fields::load(pool, walk.block, span.start % page_tokens, &mut loaded, blueprint);
    let (rope_operands, rope_sizes) = queries::of_rope(&rope_queries.rotated, blueprint);
    let latent_operands = queries::of_latent(&scratch, blueprint);
    let sizes = queries::sizes(&scratch, &rope_sizes, call.scale, blueprint);
    let mut exchange = Exchange::new(scratch.clone(), &rope_operands, sizes, blueprint);
    let mut field_words =
        Shared::<[u32]>::new_aligned_slice(comptime!(fields::words(blueprint)), 16usize);
    let mut sums = Sums::new(blueprint);

    for start in range_stepped(span.start, span.stop, round) {
        fields::share(&loaded, &mut field_words, blueprint);
        let points = codes.latent_points(&tables);
        exchange.write_latent_scores(&scores(&latent_operands, &points, GROUPS, blueprint));
        let rope = codes.rope_points(&rope_tables);
        exchange.write_rope_scores(&scores(&exchange.rope_queries(), &rope, 1usize, blueprint));
        if start == span.start || start % page_tokens == 0 {
            sync_plane();
            softmax.open_page(&field_words, &rope_queries.plain);
        }
        // An NVIDIA plane cannot wait for one load without waiting for all, so all start here, after the last are used.
        let ahead = min(start + round, span.stop - round);
        if ahead != start && ahead % page_tokens == 0 {
            walk.advance(&call.descriptor, ahead);
        }
        codes.load(rope_codes, latent_codes, walk.block, ahead % page_tokens);
        fields::load(pool, walk.block, ahead % page_tokens, &mut loaded, blueprint);
        sync_cube();

        let fields = Fields::read(&field_words, blueprint);
        let mut logits =
            softmax.logits(call, exchange.latent_scores(), exchange.rope_scores(), &fields);
        let factors = softmax.admit(&mut logits, &rows, start);
        let values = sums.transposed(&points);
        exchange.write_weights(softmax.weigh(logits, &fields), &factors);
        sync_cube();

        let weights = exchange.weights();
        sums.rescale(&exchange.factors());
        sums.add(&weights, &values);
    }
    let partials = partials.as_vectorized_mut().with_vector_size_mut::<Const<4>>();
    softmax.write(partials, &rows);
    sums.write(partials, &rows, &mut scratch);
}

#[cube]
fn tables_of(constants: &[u32], #[comptime] blueprint: Blueprint) -> Tables {
    let words = Shared::<[u32]>::new_aligned_slice(comptime!(table_words(blueprint)), 16usize);
    Tables::load(constants, words, blueprint)
}

/// The products of `queries`, `[pairs, blocks]`, with some groups' `points`, `[groups, pairs]`. Each group gives a lane four:
/// those of its rows with `4 / blocks` neighbouring tokens.
#[cube]
fn scores(
    queries: &Array<u32>,
    points: &Array<u32>,
    #[comptime] groups: usize,
    #[comptime] blueprint: Blueprint,
) -> Array<Results> {
    let (words, depth) = (points.len(), comptime!(blueprint.geometry.depth() / 8));
    let mut results = zeros(comptime!(2 * groups));
    #[unroll]
    for index in 0..comptime!(words / depth) {
        let (step, group) = comptime!((index / groups, index % groups));
        let keys =
            operands_of::<f16>(points, comptime!(group * words / groups + step * depth), depth);
        add_rows_times::<f16>(queries, step, &keys, &mut results, comptime!(2 * group), blueprint);
    }
    results
}

/// Adds the `step`th product of some operands of the `rows` with `other`, to the two results from `first`.
#[cube]
fn add_rows_times<F: Float>(
    rows: &Array<u32>,
    #[comptime] step: usize,
    other: &Array<Operand<F>>,
    results: &mut Array<Results>,
    #[comptime] first: usize,
    #[comptime] blueprint: Blueprint,
) {
    let geometry = comptime!(blueprint.geometry);
    let words = comptime!(blocks(blueprint) * geometry.depth() / 8);
    let own = operands_of::<F>(rows, comptime!(step * words), words);
    if comptime!(geometry.is_mfma()) {
        accumulate::<F>(other, &own, results, first, geometry);
    } else {
        accumulate::<F>(&own, other, results, first, geometry);
    }
}
