//! The decode routine for any GPU: f32 arithmetic, shared memory and barriers, and nothing else.
//! It has no plane operation, so the plane's width does not matter to it.
//!
//! A cube takes a tile at a time: its scores, their softmax, and then its output. Query rows go four
//! to a [`Quad`] throughout.

mod ahead;
mod epilogue;
mod keys;
pub(super) mod routine;
mod sketch;
mod values;

use super::blueprint::Blueprint;
use super::queries::{SharedQueries, load_balance};
use super::sparse::SinkLogits;
use super::work::{Call, Work, share};
use super::{MASKED, NO_LOGIT};
use crate::common::bits::{high_bf16, low_bf16};
use crate::common::codes::Run;
use crate::common::decoder::{Decoder, fill_tables};
use crate::common::fields::{field_bits, key_scale};
use crate::common::rotation::quad_of;
use crate::common::spec::Spec;
use crate::common::tokens::{Strided, block_start};
use crate::common::{Quad, largest_of};
use ahead::Ahead;
use cubecl::ir::FastMath;
use cubecl::prelude::*;
use epilogue::write_partials;
use keys::{add_corrections, key_dots, write_offset_part};
use sketch::Sketch;
use turboquant_core::SEGMENT;
use values::{add_values, value_token};

const VALUE_PAIRS: usize = 4;
/// Units in the first of the two steps that reduce over a tile.
const REDUCERS: usize = 8;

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

fn shared_bytes(blueprint: Blueprint) -> usize {
    let Blueprint { spec, rows, units, table_copies, .. } = blueprint;
    super::queries::shared_bytes(blueprint)
        + super::sparse::shared_bytes(blueprint)
        + 16 * sketch::shared_quads(blueprint)
        + 4 * Decoder::shared_words(spec, table_copies)
        + 4 * rows * (2 * units + 3 * REDUCERS)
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
    fill_tables(constants, &mut tables, spec, copies, units, false);
    let mut queries = SharedQueries::load(queries, constants, call, &work, blueprint);
    queries.rotate::<E>(&load_balance::<E>(exact, &work, blueprint));
    let sketch = Sketch::new(constants, &queries.rotated, blueprint);

    // Each is `[row_quads, ..]`. The barriers of a tile keep each from being written while
    // it is still read.
    let mut logits = Shared::<[Quad]>::new_slice(comptime!(row_quads * units));
    let mut weights = Shared::<[Quad]>::new_slice(comptime!(row_quads * units));
    let mut largest = Shared::<[Quad]>::new_slice(comptime!(row_quads * REDUCERS));
    // Those of the page's direction follow.
    let mut offset_parts = Shared::<[Quad]>::new_slice(comptime!(2 * row_quads * REDUCERS));

    let mut begins = Array::<u32>::new(rows);
    let mut ends = Array::<u32>::new(rows);
    #[unroll]
    for row in 0..rows {
        begins[row] = work.coded_start(call, row, layout);
        ends[row] = work.coded_end(call, row, layout);
    }
    let mut reference = filled(NO_LOGIT, row_quads);
    // Of the weights, and then of the weighted centres.
    let mut totals = filled(0.0f32, comptime!(2 * row_quads));
    let mut sums = filled(0.0f32, comptime!(row_quads * 2 * VALUE_PAIRS));

    let mut negligible = f32::new(0.0f32);
    #[comptime]
    if let ComptimeOption::Some(threshold) = sparse {
        let sinks = SinkLogits::new::<E>(exact, &queries.plain, &work, blueprint);
        #[unroll]
        for row in 0..rows {
            let mut floors = reference[row / 4];
            floors.insert(comptime!(row % 4), sinks.largest(call, row));
            reference[row / 4] = floors;
        }
        negligible = threshold;
    }

    let span = share(begins[0], ends[rows - 1], work.split, work.splits, comptime!(tile as u32));
    for start in range_stepped(span.start as usize, span.stop as usize, tile) {
        let block =
            block_start(call.descriptor.page(work.stream, start, layout), work.stream, layout);
        let first_row = start % comptime!(layout.page_tokens());
        let position = (start + unit) as u32;

        // Every load starts here, so that a tile waits for memory once.
        let row = first_row + unit % tile;
        let scales = pool[block + comptime!(layout.scales_start()) + row];
        let mut keys = Ahead::new(
            comptime!(key_run(blueprint)),
            comptime!(spec.keys.part.segments()),
            blueprint,
        );
        let mut values = Ahead::new(
            comptime!(value_run(blueprint)),
            comptime!(if blueprint.sparse { 0 } else { value_steps(blueprint) }),
            blueprint,
        );
        #[unroll]
        for segment in 0..keys.runs {
            keys.load(key_codes, block, row, segment, segment);
        }
        #[unroll]
        for step in 0..values.runs {
            let token = min(value_token(step, blueprint), tile - 1);
            values.load(
                value_codes,
                block,
                first_row + token,
                unit % comptime!(value_units(spec)),
                step,
            );
        }
        let mut correction = 0u32.runtime();
        if comptime!(spec.corrections().is_some()) {
            correction = field_bits(pool, block, row, comptime!(spec.keys.part.second.unwrap()));
        }
        if unit < comptime!(spec.page_vectors().max(1) * REDUCERS) {
            write_offset_part(pool, &queries.plain, &mut offset_parts, block, blueprint);
        }

        let mut scores = Array::<f32>::new(rows);
        let mut value_scale = f32::new(0.0f32);
        let mut centre = f32::new(0.0f32);
        #[unroll]
        for row in 0..rows {
            scores[row] = MASKED;
        }
        if unit < tile && position >= begins[0] && position < ends[rows - 1] {
            let dots = key_dots(key_codes, &keys, &tables, &queries.rotated, block, row, blueprint);
            value_scale = high_bf16(scales);
            if comptime!(spec.has_centres()) {
                centre = low_bf16(field_bits(
                    pool,
                    block,
                    row,
                    comptime!(spec.values.part.second.unwrap()),
                ));
            }
            #[unroll]
            for row in 0..rows {
                scores[row] = dots[row] * key_scale(scales, spec);
            }
            sketch.add_scores(key_codes, pool, block, row, &mut scores);
            #[unroll]
            for row in 0..rows {
                scores[row] =
                    select(position >= begins[row] && position < ends[row], scores[row], MASKED);
            }
        }
        if comptime!(spec.corrections().is_some()) {
            sync_cube();
            add_corrections(&offset_parts, low_bf16(correction), &mut scores, rows);
        }
        #[unroll]
        for quad in 0..row_quads {
            logits[quad * units + unit] = quad_of(&scores, quad);
        }
        sync_cube();

        if unit < comptime!(row_quads * REDUCERS) {
            let first = unit / REDUCERS * units + unit % REDUCERS;
            let mut most = logits[first];
            #[unroll]
            for step in 1..comptime!(tile / REDUCERS) {
                most = max(most, logits[first + step * REDUCERS]);
            }
            largest[unit] = most;
        }
        sync_cube();

        // How far the tile's logits get above their rows' references.
        let mut excess = Quad::new(MASKED);
        #[unroll]
        for quad in 0..row_quads {
            let mut most = largest[quad * REDUCERS];
            let mut offset = offset_parts[quad * REDUCERS];
            #[unroll]
            for reducer in 1..REDUCERS {
                most = max(most, largest[quad * REDUCERS + reducer]);
                offset += offset_parts[quad * REDUCERS + reducer];
            }
            most = capped(call, most + offset);
            excess = max(excess, most - reference[quad]);
            let raised = max(reference[quad], most);
            let factor = (reference[quad] - raised).exp();
            let weight = (capped(call, quad_of(&scores, quad) + offset) - raised).exp();
            reference[quad] = raised;
            totals[quad] = totals[quad] * factor + weight;
            if comptime!(spec.has_centres()) {
                totals[row_quads + quad] =
                    totals[row_quads + quad] * factor + weight * Quad::new(centre);
            }
            weights[quad * units + unit] = weight * Quad::new(value_scale);
            #[unroll]
            for channel in 0..comptime!(2 * VALUE_PAIRS) {
                sums[channel * row_quads + quad] *= factor;
            }
        }
        sync_cube();

        let is_skipped = if comptime!(blueprint.sparse) {
            largest_of(excess) < negligible
        } else {
            false.runtime()
        };
        if !is_skipped {
            add_values(
                value_codes,
                &values,
                &tables,
                &weights,
                &mut sums,
                block,
                first_row,
                blueprint,
            );
        }
    }

    write_partials(partials, call, &work, &mut logits, &reference, &totals, &sums, blueprint);
}

#[cube]
fn filled(#[comptime] value: f32, #[comptime] length: usize) -> Array<Quad> {
    let mut quads = Array::<Quad>::new(length);
    #[unroll]
    for index in 0..length {
        quads[index] = Quad::new(value);
    }
    quads
}

#[cube]
fn capped(call: &Call, logits: Quad) -> Quad {
    let mut capped = logits;
    #[unroll]
    for within in 0..4usize {
        capped.insert(within, call.capped(logits.extract(within)));
    }
    capped
}
