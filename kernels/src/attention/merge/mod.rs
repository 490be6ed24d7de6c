//! The end of attention, with a cube for each query row.
//!
//! The splits' partial results and the row's exact tokens are all parts of one softmax. The splits'
//! sum is rotated back, and the exact values are added to it as they are.
//!
//! There is little to compute, so the time is all latency. The units are `[slices, columns]`: a
//! column is a quad of channels, and the slices share out the parts, so that a unit has only a few
//! loads to wait for.

mod latent;
pub(super) mod launch;

use super::blueprint::Blueprint;
use super::destination::{Destination, Query};
use super::exact::ExactTokens;
use super::work::{Call, partial_quads};
use super::{MASKED, NO_LOGIT};
use crate::common::descriptor::SPLITS;
use crate::common::rotation::{Rotator, SEGMENT_QUADS};
use crate::common::small_rotation::{across_segments, flip_signs, within_segment};
use crate::common::spec::Spec;
use crate::common::tokens::Strided;
use crate::common::{Quad, widen_quad};
use crate::{Geometry, MAX_SPLITS};
use cubecl::ir::FastMath;
use cubecl::prelude::*;
use turboquant_core::{MAX_DRAFTS, Side};

/// Parts of one kind that a unit loads before it uses any.
const BATCH: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct MergeBlueprint {
    spec: Spec,
    /// Whether some exact tokens are still in the chunk, and not yet in the ring.
    reads_chunk: bool,
    units: usize,
    /// Splits that a unit loads at a time.
    split_batch: usize,
    /// As for the portable routine.
    unrolled: bool,
    /// Which optional arguments it has, for the reason at [`Blueprint::options`].
    options: [bool; 5],
    /// Whether a mask may hide some exact tokens, and add drafts to them.
    has_sights: bool,
    /// Whether to hold NVIDIA's assembler to the registers with which four cubes share a compute unit.
    limits_registers: bool,
}

impl MergeBlueprint {
    /// `is_crowded` says that there are many times more rows than the device runs at once.
    fn new(
        decode: Blueprint,
        splits: usize,
        reads_chunk: bool,
        has_sights: bool,
        is_crowded: bool,
    ) -> Self {
        let Blueprint { spec, unrolled, options, geometry, .. } = decode;
        let limits_registers = geometry == Geometry::Mma && spec.layout.variant().is_latent;
        // Slices shorten one row's wait, but each repeats work.
        let least = if is_crowded { 32 } else { 128 };
        let units = spec.values.quads().next_multiple_of(32).max(least);
        // Few splits mean many rows, whose cubes all fit on the device only with few registers.
        let batch = if spec.layout.variant().is_latent { 8 } else { BATCH };
        let split_batch = if splits > units / spec.values.quads() && unrolled { batch } else { 1 };
        Self {
            spec,
            reads_chunk,
            units,
            split_batch,
            unrolled,
            options,
            has_sights,
            limits_registers,
        }
    }

    /// Units that share the dot product with one exact key: 120 of a cube's 128 for the usual 20 keys.
    fn key_units(&self) -> usize {
        6 * (self.units / 128).max(1)
    }

    /// Exact values that a unit loads at a time. A latent's are keys too, so it has all of the usual 20 at once.
    fn value_batch(&self) -> usize {
        if self.spec.layout.variant().is_latent { 20 / self.slices() } else { BATCH }
    }

    fn columns(&self) -> usize {
        self.spec.values.quads()
    }

    fn slices(&self) -> usize {
        self.units / self.columns()
    }

    /// Room for exact tokens among the parts, which the splits follow. They fill whole quads.
    fn exact_parts(&self) -> usize {
        let format = self.spec.format();
        let drafts = if self.has_sights { MAX_DRAFTS } else { 0 };
        (format.sink_tokens() + format.window_tokens() + drafts).next_multiple_of(4).max(4)
    }
}

#[cube(fast_math = FastMath::ReducedPrecision | FastMath::AllowContraction)]
fn merge_row<E: Float, N: Size>(
    queries: &Strided<E, N>,
    chunk_keys: &Strided<E, N>,
    chunk_values: &Strided<E, N>,
    exact: &[Vector<E, N>],
    partials: &[Quad],
    destination: &mut Destination<E, N>,
    call: &Call,
    stream: usize,
    row: u32,
    #[comptime] blueprint: MergeBlueprint,
) {
    let (spec, layout) = comptime!((blueprint.spec, blueprint.spec.layout));
    let (units, columns, slices) =
        comptime!((blueprint.units, blueprint.columns(), blueprint.slices()));
    let (exact_parts, key_units) = comptime!((blueprint.exact_parts(), blueprint.key_units()));
    let (width, batch) = (N::value(), comptime!(blueprint.value_batch()));
    let unit = UNIT_POS as usize;
    let (slice, column) = (unit / columns, unit % columns);
    let mut dots = Shared::<[f32]>::new_slice(comptime!(key_units * exact_parts));
    let mut logits = Shared::<[f32]>::new_slice(comptime!(exact_parts + MAX_SPLITS));
    let mut totals = Shared::<[f32]>::new_slice(MAX_SPLITS);

    let splits = call.descriptor.field(stream, SPLITS, layout) as usize;
    let query = call.query(stream, row, layout);
    let first_partial =
        call.partial_index(stream, row, 0u32, layout) * comptime!(partial_quads(spec));
    let visibility = call.visibility(stream, layout);
    let tokens = ExactTokens::new(
        call,
        stream,
        &visibility,
        row,
        row,
        comptime!(blueprint.reads_chunk),
        layout,
    );
    let count = tokens.count;

    // Everything that the first batches need is loaded now, to wait for it only once.
    let mut values = Array::<Vector<E, N>>::new(comptime!(batch * 4 / width));
    let mut split_sums = Array::<Quad>::new(comptime!(blueprint.split_batch));
    if count > 0 {
        read_values(exact, chunk_values, &tokens, slice, &mut values, blueprint);
    }
    if comptime!(!layout.variant().is_latent) {
        read_splits(partials, first_partial, slice, splits, &mut split_sums, blueprint);
    }
    let latent_query = latent::query_quad(queries, &query, column, layout) * Quad::new(call.scale);
    let earlier = destination.earlier(&query);
    let first_stats = first_partial + columns;
    let mut stats = partials[first_stats + min(unit, splits - 1) * comptime!(partial_quads(spec))];

    for index in range_stepped(unit, key_units * count, units) {
        let (token, own) = (index / key_units, index % key_units);
        dots[index] = key_dot(queries, chunk_keys, exact, &query, &tokens, token, own, blueprint)
            * call.scale;
    }
    if comptime!(layout.variant().is_latent) {
        latent::add_dots(
            latent_query,
            exact,
            chunk_values,
            &tokens,
            &mut values,
            &mut dots,
            blueprint,
        );
        // Before this they would take registers enough to keep a cube off each compute unit.
        read_splits(partials, first_partial, slice, splits, &mut split_sums, blueprint);
    }
    for split in range_stepped(unit, (splits + 3) / 4 * 4, units) {
        if split != unit {
            stats = partials[first_stats + min(split, splits - 1) * comptime!(partial_quads(spec))];
        }
        logits[exact_parts + split] = stats.extract(0usize);
        totals[split] = stats.extract(1usize);
    }
    sync_cube();

    let rotator = Rotator::new(
        &call.descriptor.words,
        column / SEGMENT_QUADS,
        comptime!(spec.values.with_rotation_first()),
    );
    for kept in range_stepped(unit, exact_parts, units) {
        let mut logit = f32::new(MASKED);
        let mut is_seen = kept < count;
        if comptime!(blueprint.has_sights) {
            is_seen = tokens.is_seen(kept, &visibility.seen(call, row, layout));
        }
        if is_seen {
            logit = 0.0f32;
            #[unroll]
            for part in 0..key_units {
                logit += dots[kept * key_units + part];
            }
        }
        logits[kept] = call.capped(logit);
    }
    sync_cube();

    let mut reference = f32::new(NO_LOGIT);
    for quad in 0..(exact_parts + splits + 3) / 4 {
        let first = 4 * quad;
        let (low, high) =
            (max(logits[first], logits[first + 1]), max(logits[first + 2], logits[first + 3]));
        reference = max(reference, max(low, high));
    }
    let mut total = f32::new(0.0f32);
    #[comptime]
    if let ComptimeOption::Some(learned) = &destination.sink_logits {
        reference = max(reference, learned.values[query.head]);
        total = select(slice == 0, (learned.values[query.head] - reference).exp(), 0.0f32);
    }
    let mut weights = Shared::<[f32]>::new_slice(comptime!(exact_parts + MAX_SPLITS));
    for part in range_stepped(unit, exact_parts + splits, units) {
        weights[part] = (logits[part] - reference).exp();
    }
    sync_cube();
    let mut exact_sum = Quad::new(0.0f32);
    let mut coded_sum = Quad::new(0.0f32);
    for first in range_stepped(slice, count, comptime!(batch * slices)) {
        if first != slice {
            read_values(exact, chunk_values, &tokens, first, &mut values, blueprint);
        }
        #[unroll]
        for index in 0..batch {
            let kept = first + index * slices;
            // Past the count it is a split's, or anything.
            let weight = select(kept < count, weights[kept], 0.0f32);
            total += weight;
            exact_sum += Quad::new(weight) * widen_quad(&values, index);
        }
    }
    for first in range_stepped(slice, splits, comptime!(blueprint.split_batch * slices)) {
        if first != slice {
            read_splits(partials, first_partial, first, splits, &mut split_sums, blueprint);
        }
        #[unroll]
        for index in 0..comptime!(blueprint.split_batch) {
            let split = first + index * slices;
            if split < splits {
                let weight = weights[exact_parts + split];
                total += weight * totals[split];
                coded_sum += Quad::new(weight) * split_sums[index];
            }
        }
    }

    // The first slice adds up the others, and finishes alone.
    let mut exact_sums = Shared::<[Quad]>::new_slice(units);
    let mut coded_sums = Shared::<[Quad]>::new_slice(units);
    let mut slice_totals = Shared::<[f32]>::new_slice(units);
    exact_sums[unit] = exact_sum;
    coded_sums[unit] = coded_sum;
    slice_totals[unit] = total;
    sync_cube();
    if slice == 0 {
        #[unroll]
        for other in 1..slices {
            exact_sum += exact_sums[other * columns + column];
            coded_sum += coded_sums[other * columns + column];
            total += slice_totals[other * columns + column];
        }
        coded_sums[column] = coded_sum;
    }
    if comptime!(spec.values.part.codec.is_rotated()) {
        sync_cube();
        if slice == 0 {
            let mixed = across_segments(&rotator, &coded_sums, column, -1.0f32);
            exact_sums[column] = mixed;
        }
        sync_cube();
        if slice == 0 {
            coded_sum = flip_signs(&rotator, within_segment(&exact_sums, column), column);
        }
    }

    if slice == 0 {
        let ending = destination.ending(reference, total, earlier);
        destination.write(&query, column, coded_sum + exact_sum, &ending, layout);
        if column == 0 {
            destination.write_log_sum_exp(&query, &ending);
        }
    }
}

/// The `own`th unit's share of a query's dot product with an exact key.
#[cube]
fn key_dot<E: Float, N: Size>(
    queries: &Strided<E, N>,
    chunk: &Strided<E, N>,
    exact: &[Vector<E, N>],
    query: &Query,
    tokens: &ExactTokens,
    token: usize,
    own: usize,
    #[comptime] blueprint: MergeBlueprint,
) -> f32 {
    let (layout, width, side) =
        (comptime!(blueprint.spec.layout), N::value(), comptime!(Side::Keys));
    let (loads, key_units) = comptime!((layout.keys().dim / width, blueprint.key_units()));
    let first = comptime!(layout.latent_dim() / width);
    let mut products = Vector::<f32, N>::new(0.0f32);
    #[unroll(blueprint.unrolled && loads <= 16 * key_units)]
    for step in 0..comptime!(loads / key_units) {
        let column = step * key_units + own;
        let channels = queries.read(query.sequence, query.head, query.token, first + column);
        products = add_products(products, channels, tokens.read(exact, chunk, token, column, side));
    }
    if comptime!(!loads.is_multiple_of(key_units)) {
        // With no branch, this load starts beside the others.
        let last = comptime!(loads / key_units * key_units) + own;
        let column = min(last, loads - 1);
        let channels = queries.read(query.sequence, query.head, query.token, first + column);
        let more = add_products(products, channels, tokens.read(exact, chunk, token, column, side));
        products = select(last < loads, more, products);
    }
    products.vector_sum()
}

#[cube]
fn add_products<E: Float, N: Size>(
    sums: Vector<f32, N>,
    left: Vector<E, N>,
    right: Vector<E, N>,
) -> Vector<f32, N> {
    fma(Vector::<f32, N>::cast_from(left), Vector::<f32, N>::cast_from(right), sums)
}

/// This unit's column of a batch of exact values from the `first`th, `[batch, vectors of a quad]`. There must
/// be a token; a place past the last token or channel repeats it.
#[cube]
fn read_values<E: Float, N: Size>(
    exact: &[Vector<E, N>],
    chunk: &Strided<E, N>,
    tokens: &ExactTokens,
    first: usize,
    values: &mut Array<Vector<E, N>>,
    #[comptime] blueprint: MergeBlueprint,
) {
    let width = N::value();
    let loads = comptime!(4 / width);
    #[unroll]
    for index in 0..comptime!(blueprint.value_batch() * loads) {
        let token = min(first + comptime!(index / loads * blueprint.slices()), tokens.count - 1);
        let column = min(
            UNIT_POS as usize % comptime!(blueprint.columns()) * loads + index % loads,
            comptime!(blueprint.spec.values.part.dim / width - 1),
        );
        values[index] = tokens.read(exact, chunk, token, column, comptime!(Side::Values));
    }
}

/// This unit's column of the sums of a batch of splits, from the `first`th.
#[cube]
fn read_splits(
    partials: &[Quad],
    first_partial: usize,
    first: usize,
    splits: usize,
    sums: &mut Array<Quad>,
    #[comptime] blueprint: MergeBlueprint,
) {
    let column = UNIT_POS as usize % comptime!(blueprint.columns());
    #[unroll]
    for index in 0..comptime!(blueprint.split_batch) {
        let split = first + comptime!(index * blueprint.slices());
        if split < splits {
            let start = first_partial + split * comptime!(partial_quads(blueprint.spec));
            sums[index] = partials[start + column];
            if comptime!(blueprint.spec.has_centres()) {
                sums[index] +=
                    Quad::new(partials[start + comptime!(blueprint.columns())].extract(2usize));
            }
        }
    }
}
