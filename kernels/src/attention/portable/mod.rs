//! The decode routine for any GPU: f32 arithmetic, shared memory with its atomics, and barriers.
//! It has no plane operation, so the plane's width does not matter to it.
//!
//! A cube takes a tile at a time: its scores, their softmax, and then its output. Query rows go four
//! to a [`Quad`] throughout.

mod ahead;
mod epilogue;
mod keys;
mod latent;
pub(super) mod routine;
mod sketch;
mod softmax;
mod values;

use super::MASKED;
use super::blueprint::Blueprint;
use super::queries::{SharedQueries, load_balance};
use super::sparse::SinkLogits;
use super::work::{Call, Span, Work};
use crate::common::bits::{high_bf16, low_bf16};
use crate::common::codes::Run;
use crate::common::decoder::{Decoder, fill_tables};
use crate::common::fields::{field_bits, key_scale};
use crate::common::spec::Spec;
use crate::common::tokens::{Strided, block_start};
use crate::common::{Quad, is_within};
use cubecl::ir::FastMath;
use cubecl::prelude::*;
use epilogue::write_partials;
use keys::{Keys, PageWords};
use latent::rotated_queries;
use sketch::Sketch;
use softmax::Softmax;
use turboquant_core::{Field, SEGMENT};
use values::{add_values, load_values};

const VALUE_PAIRS: usize = 4;

fn key_run(blueprint: Blueprint) -> Run {
    Run::new(blueprint.spec.keys.part, SEGMENT / 2, blueprint.vector_words)
}

fn value_run(blueprint: Blueprint) -> Run {
    Run::new(blueprint.spec.values.part, VALUE_PAIRS, blueprint.vector_words)
}

/// Units that cover one value.
fn value_units(spec: Spec) -> usize {
    spec.values.part.padded_dim / (2 * VALUE_PAIRS)
}

/// Tokens whose values a cube takes at once.
fn value_slices(blueprint: Blueprint) -> usize {
    blueprint.units / value_units(blueprint.spec)
}

fn value_steps(blueprint: Blueprint) -> usize {
    blueprint.tile_tokens.div_ceil(value_slices(blueprint))
}

/// The keys' dot products, whose memory is reused to add up the units.
fn scratch_quads(blueprint: Blueprint) -> usize {
    keys::shared_quads(blueprint).max(blueprint.units)
}

fn shared_bytes(blueprint: Blueprint) -> usize {
    let Blueprint { spec, rows, tile_tokens, table_copies, .. } = blueprint;
    super::queries::shared_bytes(blueprint)
        + super::sparse::shared_bytes(blueprint)
        + 16 * (sketch::shared_quads(blueprint) + latent::quads(blueprint))
        + 4 * Decoder::shared_words(spec, table_copies)
        + 16 * (scratch_quads(blueprint) + rows / 4 * tile_tokens)
        + 4 * softmax::shared_words(blueprint)
}

#[cube(launch_unchecked)]
fn decode_portable<E: Float, K: Size, V: Size>(
    queries: &Strided<E, Const<1>>,
    key_codes: &[Vector<u32, K>],
    value_codes: &[Vector<u32, V>],
    pool: &[u32],
    constants: &[u32],
    exact: &[E],
    partials: &mut [f32],
    call: &Call,
    sparse: ComptimeOption<f32>,
    #[comptime] blueprint: Blueprint,
    #[define(E)] _element: ElemType,
) {
    decode::<E, K, V>(
        queries,
        key_codes,
        value_codes,
        pool,
        constants,
        exact,
        partials,
        call,
        sparse,
        blueprint,
    );
}

/// The same with one view of the pool, and so two buffers fewer. Its blueprint loads a word at a time.
#[cube(launch_unchecked)]
fn decode_by_words<E: Float>(
    queries: &Strided<E, Const<1>>,
    pool: &[Vector<u32, Const<1>>],
    constants: &[u32],
    exact: &[E],
    partials: &mut [f32],
    call: &Call,
    sparse: ComptimeOption<f32>,
    #[comptime] blueprint: Blueprint,
    #[define(E)] _element: ElemType,
) {
    let words = pool.downcast::<u32>();
    decode::<E, Const<1>, Const<1>>(
        queries, pool, pool, words, constants, exact, partials, call, sparse, blueprint,
    );
}

#[cube(fast_math = FastMath::ReducedPrecision | FastMath::AllowContraction)]
fn decode<E: Float, K: Size, V: Size>(
    queries: &Strided<E, Const<1>>,
    key_codes: &[Vector<u32, K>],
    value_codes: &[Vector<u32, V>],
    pool: &[u32],
    constants: &[u32],
    exact: &[E],
    partials: &mut [f32],
    call: &Call,
    sparse: ComptimeOption<f32>,
    #[comptime] blueprint: Blueprint,
) {
    let spec = comptime!(blueprint.spec);
    let layout = comptime!(spec.layout);
    let rows = comptime!(blueprint.rows);
    let row_quads = comptime!(rows / 4);
    let units = comptime!(blueprint.units);
    let tile = comptime!(blueprint.tile_tokens);
    let copies = comptime!(blueprint.table_copies);
    let unit = UNIT_POS as usize;

    let work = Work::of_cube(call, rows, layout);
    let mut tables = Shared::<[u32]>::new_slice(comptime!(Decoder::shared_words(spec, copies)));
    fill_tables(constants, &mut tables, spec, copies, units);
    let mut softmax = Softmax::new(blueprint);
    let mut latent_queries = Sequence::<Shared<[Quad]>>::new();
    if comptime!(layout.variant().is_latent) {
        latent_queries.push(rotated_queries::<E>(queries, constants, call, &work, blueprint));
    }
    let mut queries = SharedQueries::load(queries, constants, call, &work, blueprint);
    queries.rotate::<E>(&load_balance::<E>(exact, &work, blueprint));
    let sketch = Sketch::new(constants, &queries.rotated, blueprint);

    queries.interleave(comptime!(spec.keys.part.segments()));
    let mut dots = Shared::<[Quad]>::new_slice(comptime!(scratch_quads(blueprint)));
    let mut keys = Keys::new(dots.clone(), blueprint);
    // `[row_quads, tile]`. The barriers of a tile keep all of these from being written while they are still read.
    let mut weights = Shared::<[Quad]>::new_slice(comptime!(row_quads * tile));

    let mut begins = Array::<u32>::new(rows);
    let mut ends = Array::<u32>::new(rows);
    #[unroll]
    for row in 0..rows {
        begins[row] = work.coded_start(call, row, layout);
        ends[row] = work.coded_end(call, row, layout);
    }
    let mut negligible = f32::new(0.0f32);
    #[comptime]
    if let ComptimeOption::Some(threshold) = sparse {
        let sinks = SinkLogits::new::<E>(exact, &queries.plain, &work, blueprint);
        #[unroll]
        for row in 0..rows {
            let mut floors = softmax.reference[row / 4];
            floors.insert(comptime!(row % 4), sinks.largest(call, row));
            softmax.reference[row / 4] = floors;
        }
        negligible = threshold;
    }

    // A tile's keys load beside the last one's values, and its values beside its keys.
    let coded = Span { start: begins[0], stop: ends[rows - 1] };
    let span = work.span(call, &coded, 0u32, 1u32, comptime!(tile as u32), layout);
    let page_tokens = comptime!(layout.page_tokens());
    let mut block = block_start(
        call.descriptor.page(work.stream, span.start as usize, layout),
        work.stream,
        layout,
    );
    keys.load(key_codes, block, span.start as usize % page_tokens);
    for start in range_stepped(span.start as usize, span.stop as usize, tile) {
        let next = min(start + tile, span.stop as usize - tile);
        let next_page = call.descriptor.page(work.stream, next, layout);
        let (first_row, token) = (start % page_tokens, unit % tile);
        let scales = pool[block + comptime!(layout.scales_start()) + first_row + token];
        let correction = field_of(
            pool,
            block,
            first_row + token,
            comptime!(spec.corrections().and(spec.keys.part.second)),
        );
        let centre = field_of(pool, block, first_row + token, comptime!(spec.values.part.second));
        let values = load_values(value_codes, block, first_row, blueprint);
        let page = PageWords::load(pool, block, start / tile, blueprint);
        if is_within(unit, tile, units) {
            keys.write_dots(key_codes, &tables, &queries.rotated, block, first_row);
        }
        keys.write_page_dots(&page, &queries.plain);
        sync_cube();

        // The fields of a token that no row reads may be anything, NaN included.
        let position = (start + unit) as u32;
        let is_read = unit < tile && position >= begins[0] && position < ends[rows - 1];
        let mut logits = Array::<Quad>::new(row_quads);
        #[unroll]
        for quad in 0..row_quads {
            logits[quad] = keys.dot(quad, token) * Quad::new(key_scale(scales, spec));
        }
        sketch.add_scores(key_codes, pool, block, first_row + token, &mut logits);
        if comptime!(layout.variant().is_latent) {
            let (rotated, scale) = (latent_queries.index(0usize), high_bf16(scales));
            let row = first_row + token;
            latent::add_scores(
                value_codes,
                &tables,
                rotated,
                block,
                row,
                scale,
                &mut logits,
                blueprint,
            );
        }
        #[unroll]
        for quad in 0..row_quads {
            let mut own = logits[quad];
            if comptime!(spec.corrections().is_some()) {
                own += keys.page_dot(quad, 1usize) * Quad::new(correction);
            }
            if comptime!(spec.page_vectors() > 0) {
                own += keys.page_dot(quad, 0usize);
            }
            #[unroll]
            for within in 0..4usize {
                let row = comptime!(4 * quad + within);
                let is_seen = unit < tile && position >= begins[row] && position < ends[row];
                own.insert(within, select(is_seen, call.capped(own.extract(within)), MASKED));
            }
            logits[quad] = own;
        }
        softmax.announce(&logits, negligible, (start + tile) as u32);
        let next_block = block_start(next_page, work.stream, layout);
        keys.load(key_codes, next_block, next % page_tokens);
        sync_cube();

        let needs_values = softmax.needs_values((start + tile) as u32);
        #[unroll]
        for quad in 0..row_quads {
            let weight = softmax.weigh(logits[quad], select(is_read, centre, 0.0f32), quad);
            if is_within(unit, tile, units) {
                weights[quad * tile + unit] =
                    weight * Quad::new(select(is_read, high_bf16(scales), 0.0f32));
            }
        }
        sync_cube();

        if needs_values {
            add_values(
                value_codes,
                &values,
                &tables,
                &weights,
                &mut softmax.sums,
                block,
                first_row,
                blueprint,
            );
        }
        block = next_block;
    }

    write_partials(partials, call, &work, &mut dots, &softmax, blueprint);
}

/// That of token `row` of a block, or zero if the format has none.
#[cube]
fn field_of(pool: &[u32], block: usize, row: usize, #[comptime] field: Option<Field>) -> f32 {
    if comptime!(field.is_some()) {
        low_bf16(field_bits(pool, block, row, comptime!(field.unwrap())))
    } else {
        f32::new(0.0f32)
    }
}
