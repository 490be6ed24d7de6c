//! The decode routine for any GPU: f32 arithmetic, shared memory and barriers, and nothing else.
//! It has no plane operation, so the plane's width does not matter to it.
//!
//! A tile has two phases. For the scores, a unit takes one token and the whole of its key. For the
//! output, a unit takes [`VALUE_PAIRS`] pairs of channels and a slice of the tokens. Query rows go
//! four to a [`Quad`] throughout.

use super::plan::Blueprint;
use super::queries::{SharedQueries, add_dot};
use super::work::{Call, Work, share};
use super::{MASKED, NO_LOGIT};
use crate::common::Quad;
use crate::common::bits::{bf16_quad, high_bf16, low_bf16};
use crate::common::codes::{Run, code_of, read_run, row_start};
use crate::common::decoder::{Decoder, decode_pair, fill_tables};
use crate::common::rotation::{SEGMENT_QUADS, quad_of};
use crate::common::spec::Spec;
use crate::common::tokens::{Pages, Strided, block_start};
use cubecl::ir::FastMath;
use cubecl::prelude::*;
use turboquant_core::{SEGMENT, Side};

const VALUE_PAIRS: usize = 4;
/// Units in the first of the two steps that reduce over a tile.
const REDUCERS: usize = 8;

pub(super) fn key_run(spec: Spec) -> Run {
    Run::new(spec.keys.part, SEGMENT / 2)
}

pub(super) fn value_run(spec: Spec) -> Run {
    Run::new(spec.values.part, VALUE_PAIRS)
}

/// Units that cover one value.
pub(super) fn value_units(spec: Spec) -> usize {
    spec.values.part.padded_dim / (2 * VALUE_PAIRS)
}

pub(super) fn shared_bytes(blueprint: Blueprint) -> usize {
    let Blueprint { spec, rows, units, table_copies, .. } = blueprint;
    super::queries::shared_bytes(blueprint)
        + 4 * Decoder::shared_words(spec, table_copies)
        + 4 * rows * 2 * (units + REDUCERS)
}

#[cube(launch_unchecked, fast_math = FastMath::ReducedPrecision | FastMath::AllowContraction)]
pub(super) fn decode_portable<E: Float, K: Size, V: Size>(
    queries: &Strided<E, Const<1>>,
    key_codes: &[Vector<u32, K>],
    value_codes: &[Vector<u32, V>],
    pool: &[u32],
    constants: &[u32],
    pages: &Pages,
    lengths: &[u32],
    partials: &mut [f32],
    call: &Call,
    #[comptime] blueprint: Blueprint,
    #[define(E)] _element: ElemType,
) {
    let spec = comptime!(blueprint.spec);
    let layout = comptime!(spec.layout);
    let rows = comptime!(blueprint.rows);
    let row_quads = comptime!(rows / 4);
    let units = comptime!(blueprint.units);
    let tile = comptime!(blueprint.tile_tokens);
    let copies = comptime!(blueprint.table_copies);
    let unit = UNIT_POS as usize;

    let work = Work::of_cube(call, lengths, rows, layout);
    let mut tables = Shared::<[u32]>::new_slice(comptime!(Decoder::shared_words(spec, copies)));
    fill_tables(constants, &mut tables, spec, copies, units);
    let mut queries = SharedQueries::load(queries, constants, call, &work, blueprint);
    queries.rotate();

    // Each is `[row_quads, ..]`. The three barriers of a tile keep each from being written while
    // it is still read.
    let mut logits = Shared::<[Quad]>::new_slice(comptime!(row_quads * units));
    let mut weights = Shared::<[Quad]>::new_slice(comptime!(row_quads * units));
    let mut largest = Shared::<[Quad]>::new_slice(comptime!(row_quads * REDUCERS));
    let mut offset_parts = Shared::<[Quad]>::new_slice(comptime!(row_quads * REDUCERS));

    let mut ends = Array::<u32>::new(rows);
    #[unroll]
    for row in 0..rows {
        ends[row] = work.coded_end(call, row, layout);
    }
    let mut reference = filled(NO_LOGIT, row_quads);
    let mut totals = filled(0.0f32, row_quads);
    let mut sums = filled(0.0f32, comptime!(row_quads * 2 * VALUE_PAIRS));

    let span = share(ends[rows - 1], work.split, call.splits, comptime!(tile as u32), layout);
    for start in range_stepped(span.start as usize, span.stop as usize, tile) {
        let block = block_start(pages.id(work.stream, start, layout), work.stream, layout);
        let first_row = start % comptime!(layout.page_tokens());
        let position = (start + unit) as u32;

        let mut scores = Array::<f32>::new(rows);
        let mut value_scale = f32::new(0.0f32);
        #[unroll]
        for row in 0..rows {
            scores[row] = MASKED;
        }
        if unit < tile
            && position >= comptime!(layout.format().sink_tokens() as u32)
            && position < ends[rows - 1]
        {
            let scales = pool[block + comptime!(layout.scales_start()) + first_row + unit];
            let dots =
                key_dots(key_codes, &tables, &queries.rotated, block, first_row + unit, blueprint);
            value_scale = high_bf16(scales);
            #[unroll]
            for row in 0..rows {
                scores[row] = select(position < ends[row], dots[row] * low_bf16(scales), MASKED);
            }
        }
        #[unroll]
        for quad in 0..row_quads {
            logits[quad * units + unit] = quad_of(&scores, quad);
        }
        if unit < REDUCERS {
            write_offset_part(pool, &queries.plain, &mut offset_parts, block, blueprint);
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

        #[unroll]
        for quad in 0..row_quads {
            let mut most = largest[quad * REDUCERS];
            let mut offset = offset_parts[quad * REDUCERS];
            #[unroll]
            for reducer in 1..REDUCERS {
                most = max(most, largest[quad * REDUCERS + reducer]);
                offset += offset_parts[quad * REDUCERS + reducer];
            }
            let raised = max(reference[quad], most + offset);
            let factor = (reference[quad] - raised).exp();
            let weight = (quad_of(&scores, quad) + offset - raised).exp();
            reference[quad] = raised;
            totals[quad] = totals[quad] * factor + weight;
            weights[quad * units + unit] = weight * Quad::new(value_scale);
            #[unroll]
            for channel in 0..comptime!(2 * VALUE_PAIRS) {
                sums[channel * row_quads + quad] *= factor;
            }
        }
        sync_cube();

        add_values(value_codes, &tables, &weights, &mut sums, block, first_row, blueprint);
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

/// Every query row's dot product with the unscaled key of token `row` of a block.
#[cube]
fn key_dots<K: Size>(
    codes: &[Vector<u32, K>],
    tables: &Shared<[u32]>,
    rotated: &Shared<[Quad]>,
    block: usize,
    row: usize,
    #[comptime] blueprint: Blueprint,
) -> Array<f32> {
    let spec = comptime!(blueprint.spec);
    let rows = comptime!(blueprint.rows);
    let run = comptime!(key_run(spec));
    let decoder = comptime!(Decoder::new(spec, Side::Keys, blueprint.table_copies));
    let segments = comptime!(spec.keys.part.segments());
    let mut dots = Array::<f32>::new(rows);
    #[unroll]
    for query in 0..rows {
        dots[query] = 0.0f32;
    }
    #[unroll(blueprint.unrolled)]
    for segment in 0..segments {
        let taken = read_run(codes, row_start(block, row, run), segment, run);
        #[unroll]
        for quad in 0..SEGMENT_QUADS {
            let mut key = Quad::empty();
            #[unroll]
            for half in 0..2usize {
                let code = code_of(&taken, comptime!(2 * quad + half), comptime!(run.code_bits));
                let (x, y) = decode_pair(tables, code, decoder);
                key.insert(comptime!(2 * half), x);
                key.insert(comptime!(2 * half + 1), y);
            }
            #[unroll]
            for query in 0..rows {
                let index = (query * segments + segment) * SEGMENT_QUADS + quad;
                dots[query] = add_dot(dots[query], rotated[index], key);
            }
        }
    }
    dots
}

/// A reducer's part of each row's dot product with the page's key offset.
#[cube]
fn write_offset_part(
    pool: &[u32],
    plain: &Shared<[Quad]>,
    parts: &mut Shared<[Quad]>,
    block: usize,
    #[comptime] blueprint: Blueprint,
) {
    let layout = comptime!(blueprint.spec.layout);
    let rows = comptime!(blueprint.rows);
    let mut dots = Array::<f32>::new(rows);
    #[unroll]
    for row in 0..rows {
        dots[row] = 0.0f32;
    }
    #[unroll(blueprint.unrolled)]
    for step in 0..comptime!(layout.offset_words() / 2 / REDUCERS) {
        let quad = step * REDUCERS + UNIT_POS as usize;
        let word = block + comptime!(layout.offset_start()) + 2 * quad;
        let offset = bf16_quad(pool[word], pool[word + 1]);
        #[unroll]
        for row in 0..rows {
            dots[row] = add_dot(
                dots[row],
                plain[comptime!(row * blueprint.spec.keys.quads()) + quad],
                offset,
            );
        }
    }
    #[unroll]
    for quad in 0..comptime!(rows / 4) {
        parts[quad * REDUCERS + UNIT_POS as usize] = quad_of(&dots, quad);
    }
}

/// Adds this unit's channels of its slice of a tile's values to `sums`, `[channels, row_quads]`.
#[cube]
fn add_values<V: Size>(
    codes: &[Vector<u32, V>],
    tables: &Shared<[u32]>,
    weights: &Shared<[Quad]>,
    sums: &mut Array<Quad>,
    block: usize,
    first_row: usize,
    #[comptime] blueprint: Blueprint,
) {
    let spec = comptime!(blueprint.spec);
    let row_quads = comptime!(blueprint.rows / 4);
    let tile = comptime!(blueprint.tile_tokens);
    let run = comptime!(value_run(spec));
    let decoder = comptime!(Decoder::new(spec, Side::Values, blueprint.table_copies));
    let columns = comptime!(value_units(spec));
    let slices = comptime!(blueprint.units / columns);
    let slice = UNIT_POS as usize / columns;
    #[unroll(blueprint.unrolled)]
    for step in 0..comptime!(tile.div_ceil(slices)) {
        let token = step * slices + slice;
        if slice < slices && token < tile {
            let row = row_start(block, first_row + token, run);
            let taken = read_run(codes, row, UNIT_POS as usize % columns, run);
            #[unroll]
            for pair in 0..VALUE_PAIRS {
                let (x, y) =
                    decode_pair(tables, code_of(&taken, pair, comptime!(run.code_bits)), decoder);
                #[unroll]
                for quad in 0..row_quads {
                    let weight = weights[comptime!(quad * blueprint.units) + token];
                    sums[comptime!(2 * pair * row_quads + quad)] += weight * Quad::new(x);
                    sums[comptime!((2 * pair + 1) * row_quads + quad)] += weight * Quad::new(y);
                }
            }
        }
    }
}

/// Adds up the units' sums and totals through `scratch`, and stores each row's partial result.
#[cube]
fn write_partials(
    partials: &mut [f32],
    call: &Call,
    work: &Work,
    scratch: &mut Shared<[Quad]>,
    reference: &Array<Quad>,
    totals: &Array<Quad>,
    sums: &Array<Quad>,
    #[comptime] blueprint: Blueprint,
) {
    let spec = comptime!(blueprint.spec);
    let row_quads = comptime!(blueprint.rows / 4);
    let units = comptime!(blueprint.units);
    let columns = comptime!(value_units(spec));
    let stats = comptime!(spec.values.part.padded_dim);
    let unit = UNIT_POS as usize;
    #[unroll]
    for quad in 0..row_quads {
        #[unroll]
        for channel in 0..comptime!(2 * VALUE_PAIRS) {
            let sum = sum_over_units(scratch, sums[channel * row_quads + quad], columns, units);
            if unit < columns {
                write_rows(partials, call, work, unit * 2 * VALUE_PAIRS + channel, sum, quad, spec);
            }
        }
        let total = sum_over_units(scratch, totals[quad], 1usize, units);
        if unit == 0 {
            write_rows(partials, call, work, stats, reference[quad], quad, spec);
            write_rows(partials, call, work, stats + 1, total, quad, spec);
        }
    }
}

/// For each of the first `columns` units, the sum of `value` over the units of its column.
#[cube]
fn sum_over_units(
    scratch: &mut Shared<[Quad]>,
    value: Quad,
    #[comptime] columns: usize,
    #[comptime] units: usize,
) -> Quad {
    let unit = UNIT_POS as usize;
    let mut sum = value;
    scratch[unit] = value;
    sync_cube();
    if unit < columns {
        for slice in 1..comptime!(units / columns) {
            sum += scratch[slice * columns + unit];
        }
    }
    sync_cube();
    sum
}

#[cube]
fn write_rows(
    partials: &mut [f32],
    call: &Call,
    work: &Work,
    index: usize,
    values: Quad,
    #[comptime] row_quad: usize,
    #[comptime] spec: Spec,
) {
    #[unroll]
    for within in 0..4usize {
        let row = comptime!(4 * row_quad + within);
        if work.has_row(call, row) {
            partials[work.partial_start(call, row, spec) + index] = values.extract(within);
        }
    }
}
