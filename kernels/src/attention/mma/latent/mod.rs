//! The decode routine for a latent, on the register routine's fragments.
//!
//! The sums of 16 queries over 512 channels are too many for one plane. So a cube takes a *round* of tokens, a tile for each
//! plane, and divides it twice:
//!
//! ```text
//! scores: its own tile, over all channels | barrier | weights | barrier | output: every tile, over its own channels
//! ```
//!
//! The planes share one reference for each row, and hand one another their codes, and their weights as operands.

mod keys;
mod page;
mod queries;
mod round;
pub(in crate::attention) mod routine;

use super::lanes::own_plane;
use super::scores::QueryOperands;
use super::softmax::Softmax;
use super::tables::{self, Tables};
use super::values::add_values;
use super::walk::PageWalk;
use super::{key_run, planes, rotation, spans, sums, value_run};
use crate::attention::blueprint::Blueprint;
use crate::attention::queries::{SharedQueries, load_balance};
use crate::attention::work::{Call, Work, share};
use crate::common::spec::Coding;
use crate::common::tokens::Strided;
use cubecl::ir::FastMath;
use cubecl::prelude::*;
use keys::Keys;
use page::PageLogits;
use queries::Queries;
use round::Exchange;

const ROWS: usize = 16;
/// Channels of the latent that the scores take at a time: four lanes then read one stretch of a row.
const SLICE: usize = 128;

/// The register routine's parts see the RoPE part as their keys, and a plane's channels of the latent as their values.
fn of_rope(mut blueprint: Blueprint) -> Blueprint {
    blueprint.spec.values.part.padded_dim /= planes(blueprint);
    blueprint
}

/// The same, with a slice of the latent as their keys.
fn of_latent(blueprint: Blueprint) -> Blueprint {
    let mut own = of_rope(blueprint);
    own.spec.keys = blueprint.spec.values;
    own.spec.keys.part.padded_dim = SLICE;
    own
}

/// For the RoPE part's table alone. It has few of the look-ups, so a few copies do.
fn of_rope_table(blueprint: Blueprint) -> Blueprint {
    let mut own = Blueprint { table_copies: blueprint.table_copies.min(4), ..of_rope(blueprint) };
    own.spec.values.coding = Coding::Int8;
    own
}

fn slices(blueprint: Blueprint) -> usize {
    blueprint.spec.layout.latent_dim() / SLICE
}

fn round_tokens(blueprint: Blueprint) -> usize {
    planes(blueprint) * blueprint.tile_tokens
}

/// Those of so many channels of a latent's row.
fn words_of(channels: usize, blueprint: Blueprint) -> usize {
    channels / 2 * blueprint.spec.values.part.codec.code_bits() / 32
}

fn table_words(blueprint: Blueprint) -> usize {
    tables::shared_words(blueprint).max(4)
}

fn scratch_words(blueprint: Blueprint) -> usize {
    queries::mixed_words(blueprint).max(round::words(blueprint))
}

fn shared_bytes(blueprint: Blueprint) -> usize {
    let tables = table_words(of_latent(blueprint)) + table_words(of_rope_table(blueprint));
    crate::attention::queries::shared_bytes(blueprint)
        + 4 * (scratch_words(blueprint) + tables + page::LOGITS + round::stats(blueprint))
}

/// An estimate: a tile's codes both ways, the sums, the queries, and what addresses and the softmax take.
fn registers(blueprint: Blueprint) -> usize {
    let (own, tile) = (of_latent(blueprint), blueprint.tile_tokens);
    let key_words = slices(blueprint) * key_run(own).words() + key_run(blueprint).words();
    tile / blueprint.geometry.rows() * key_words
        + tile / 4 * value_run(own).words()
        + 2 * sums(own)
        + 96
}

#[cube(launch_unchecked, fast_math = FastMath::ReducedPrecision | FastMath::AllowContraction)]
fn decode_latent<E: Float, R: Size, K: Size, V: Size>(
    queries: &Strided<E, Const<1>>,
    rope_codes: &[Vector<u32, R>],
    key_codes: &[Vector<u32, K>],
    pool: &[u32],
    constants: &[u32],
    exact: &[E],
    partials: &mut [f32],
    call: &Call,
    #[comptime] blueprint: Blueprint,
    #[define(V)] _value_words: usize,
    #[define(E)] _element: ElemType,
) {
    let (layout, rope, sliced) =
        comptime!((blueprint.spec.layout, of_rope(blueprint), of_latent(blueprint)));
    let (page_tokens, tile, round) = comptime!((
        layout.page_tokens() as u32,
        blueprint.tile_tokens as u32,
        round_tokens(blueprint) as u32
    ));
    let work = Work::of_cube(call, ROWS, layout);
    let plane = own_plane(comptime!(blueprint.geometry));

    let mut tables = tables_of(constants, sliced);
    let mut rope_tables = tables_of(constants, comptime!(of_rope_table(blueprint)));
    let mut rope_queries = SharedQueries::load(queries, constants, call, &work, rope);
    let balance = load_balance::<E>(exact, &work, rope);
    let coded = spans::coded(call, &work, blueprint);
    let span = share(coded.start, coded.stop, work.split, work.splits, round);
    let last = max(span.stop, span.start + round) - round;

    // An empty span loads a round that it never uses.
    let channels = queries::load::<E>(queries, call, &work, blueprint);
    let mut walk = PageWalk::new(&call.descriptor, work.stream, span.start, blueprint);
    let mut keys = Keys::new(blueprint);
    let mut page = PageLogits::new(blueprint);
    keys.load(rope_codes, key_codes, pool, walk.block, span.start % page_tokens + plane * tile);
    page.load(pool, walk.block);

    let mut scratch =
        Shared::<[u32]>::new_aligned_slice(comptime!(scratch_words(blueprint)), 16usize);
    tables.fill(constants);
    rope_tables.fill(constants);
    queries::mix::<E>(&channels, &mut scratch, blueprint);
    rotation::rotate_queries::<E>(&mut rope_queries, &balance, rope);
    let rope_operands = QueryOperands::new(&rope_queries.rotated, rope);
    page.write(&rope_queries.plain);
    look_ahead(&mut walk, &mut page, pool, call, span.start + round, last, page_tokens);
    let latent_queries = Queries::new(scratch.clone(), call.scale, blueprint);
    let mut exchange = Exchange::new(scratch, blueprint);
    let mut softmax = Softmax::new(call, &work, rope);

    for start in range_stepped(span.start, span.stop, round) {
        let first = start + plane * tile;
        let scales = keys.rope.scales_by_score(first, coded.start, coded.stop);
        let mut logits = keys.rope_scores(&rope_operands, &rope_tables);
        softmax.add_page_terms(&mut logits, &scales, &page.read());
        keys.add_latent_scores(&latent_queries, &tables, &scales, &mut logits);
        softmax.cap_and_mask(call, &mut logits, first);
        exchange.announce(&softmax, &logits);
        sync_cube();

        // An NVIDIA plane cannot wait for one load without waiting for all, so all start here, after the last are used.
        exchange.write_codes::<K>(&keys.slices);
        let ahead = min(start + round, last);
        if ahead % page_tokens == 0 {
            page.write(&rope_queries.plain);
        }
        keys.load(rope_codes, key_codes, pool, walk.block, ahead % page_tokens + plane * tile);
        look_ahead(&mut walk, &mut page, pool, call, ahead + round, last, page_tokens);
        softmax.admit(&exchange.largest());
        let mut weights = softmax.no_weights();
        softmax.weigh(&logits, &scales, &mut weights);
        exchange.write_weights(&weights);
        sync_cube();

        #[unroll]
        for other in 0..comptime!(planes(blueprint)) {
            let (values, weights) = (exchange.values::<V>(other), exchange.weights(other));
            add_values(&values, &weights, &tables, &mut softmax.sums, sliced);
        }
    }
    exchange.write_partials(partials, call, &work, &softmax);
}

#[cube]
fn tables_of(constants: &[u32], #[comptime] blueprint: Blueprint) -> Tables {
    let words = Shared::<[u32]>::new_aligned_slice(comptime!(table_words(blueprint)), 16usize);
    Tables::load(constants, words, blueprint)
}

/// Moves on to any page that the round at `start` opens.
#[cube]
fn look_ahead(
    walk: &mut PageWalk,
    page: &mut PageLogits,
    pool: &[u32],
    call: &Call,
    start: u32,
    last: u32,
    #[comptime] page_tokens: u32,
) {
    if start <= last && start % page_tokens == 0 {
        walk.advance(&call.descriptor, start);
        page.load(pool, walk.block);
    }
}
