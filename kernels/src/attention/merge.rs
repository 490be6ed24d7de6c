//! The end of attention, with a cube for each query row.
//!
//! The splits' partial results and the row's exact tokens are all parts of one softmax. The splits'
//! sum is rotated back, and the exact values are added to it as they are.
//!
//! There is little to compute, so the time is all latency. The units are `[slices, columns]`: a
//! column is a quad of channels, and the slices share out the parts, so that a unit has only a few
//! loads to wait for.

use super::blueprint::Blueprint;
use super::work::{Call, partial_quads};
use super::{MASKED, NO_LOGIT};
use crate::MAX_SPLITS;
use crate::common::descriptor::{FIRST_TOKEN, NO_SEQUENCE, SPLITS};
use crate::common::rotation::{Rotator, SEGMENT_QUADS};
use crate::common::small_rotation::{across_segments, flip_signs, within_segment};
use crate::common::spec::Spec;
use crate::common::tokens::{Strided, coded_end, exact_start, first_seen, read_original};
use crate::common::{Quad, cube_index, excess};
use crate::pack::values_of;
use cubecl::prelude::*;
use turboquant_core::SideLayout;

/// Units that share the dot product with one exact key: 120 of a cube for the usual 20 keys.
const KEY_UNITS: usize = 6;
/// Parts of one kind that a unit loads before it uses any.
const BATCH: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct MergeBlueprint {
    spec: Spec,
    /// Whether some exact tokens are still in the chunk, and not yet in the ring.
    reads_chunk: bool,
    pub units: usize,
    /// Splits that a unit loads at a time.
    split_batch: usize,
    /// As for the portable routine.
    unrolled: bool,
    /// Which optional arguments it has, for the reason at [`Blueprint::has_soft_cap`].
    options: [bool; 5],
}

impl MergeBlueprint {
    /// `is_crowded` says that there are many times more rows than the device runs at once.
    pub fn new(
        decode: Blueprint,
        splits: usize,
        reads_chunk: bool,
        is_crowded: bool,
        options: [bool; 5],
    ) -> Self {
        let Blueprint { spec, unrolled, .. } = decode;
        // Slices shorten one row's wait, but each repeats work.
        let units = spec.values.quads().next_multiple_of(32).max(if is_crowded { 32 } else { 128 });
        let single = Self { spec, reads_chunk, units, split_batch: 1, unrolled, options };
        // Few splits mean many rows, whose cubes all fit on the device only with few registers.
        if splits > single.slices() && unrolled {
            Self { split_batch: BATCH, ..single }
        } else {
            single
        }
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
        (format.sink_tokens() + format.window_tokens()).next_multiple_of(4).max(4)
    }
}

#[derive(CubeLaunch, CubeType)]
pub(super) struct Floats {
    pub values: Box<[f32]>,
}

#[derive(CubeLaunch, CubeType)]
pub(super) struct Lengths {
    pub values: Box<[u32]>,
}

/// The exact tokens of one query row: its sinks, then its window.
#[derive(CubeType, Clone, Copy)]
struct ExactTokens {
    stream: usize,
    exact_row: usize,
    stored: usize,
    first_token: usize,
    count: usize,
    first_sink: usize,
    sinks: usize,
    window_start: usize,
}

#[cube]
impl ExactTokens {
    /// The `column`th vector of one side of the `index`th.
    fn read<E: Float, N: Size>(
        &self,
        exact: &[Vector<E, N>],
        chunk: &Strided<E, N>,
        index: usize,
        column: usize,
        #[comptime] part: SideLayout,
        #[comptime] blueprint: MergeBlueprint,
    ) -> Vector<E, N> {
        let layout = comptime!(blueprint.spec.layout);
        let position =
            index + select(index < self.sinks, self.first_sink, self.window_start - self.sinks);
        if comptime!(blueprint.reads_chunk) {
            read_original(
                exact,
                chunk,
                self.stream,
                self.exact_row,
                self.stored,
                self.first_token,
                position,
                column,
                part,
                layout,
            )
        } else {
            exact[exact_start(self.exact_row, position, part, layout) / N::value() + column]
        }
    }

    /// This unit's column of the values from the `first`th, `[BATCH, vectors of a quad]`. There must
    /// be a token; a place past the last token or channel repeats it.
    fn read_values<E: Float, N: Size>(
        &self,
        exact: &[Vector<E, N>],
        chunk: &Strided<E, N>,
        first: usize,
        values: &mut Array<Vector<E, N>>,
        #[comptime] blueprint: MergeBlueprint,
    ) {
        let part = comptime!(blueprint.spec.values.part);
        let width = N::value();
        let loads = comptime!(4 / width);
        #[unroll]
        for index in 0..comptime!(BATCH * loads) {
            let token = min(first + comptime!(index / loads * blueprint.slices()), self.count - 1);
            let column = UNIT_POS as usize % comptime!(blueprint.columns()) * loads + index % loads;
            values[index] = self.read(
                exact,
                chunk,
                token,
                min(column, comptime!(part.dim / width - 1)),
                part,
                blueprint,
            );
        }
    }
}

/// `N` is at most 4. Cubes are numbered `[entries, query heads]`, and an entry is a sequence and one of its tokens.
/// `advanced` gets a copy of the call's lengths.
#[cube(launch_unchecked)]
pub(super) fn merge<E: Float, N: Size>(
    queries: &Strided<E, N>,
    chunk_keys: &Strided<E, N>,
    chunk_values: &ComptimeOption<Strided<E, N>>,
    exact: &[Vector<E, N>],
    partials: &[Quad],
    output: &mut Strided<E, N>,
    sink_logits: &ComptimeOption<Floats>,
    log_sum_exp: &mut ComptimeOption<Strided<f32, Const<1>>>,
    advanced: &mut ComptimeOption<Lengths>,
    call: &Call,
    #[comptime] blueprint: MergeBlueprint,
    #[define(E)] _element: ElemType,
) {
    let spec = comptime!(blueprint.spec);
    let layout = comptime!(spec.layout);
    let heads = comptime!(layout.kv_heads());
    let units = comptime!(blueprint.units);
    let columns = comptime!(blueprint.columns());
    let slices = comptime!(blueprint.slices());
    let exact_parts = comptime!(blueprint.exact_parts());
    let width = N::value();
    let unit = UNIT_POS as usize;
    let slice = unit / columns;
    let column = unit % columns;

    let group = call.group as usize;
    let entry = cube_index() / (heads * group);
    if entry >= call.entries as usize {
        terminate!();
    }
    let mut sequence = entry as u32 / call.tokens;
    let mut own_token = entry as u32 % call.tokens;
    if call.list != 0 {
        sequence = call.descriptor.words[call.list as usize + 2 * entry];
        own_token = call.descriptor.words[call.list as usize + 2 * entry + 1];
        if sequence == NO_SEQUENCE {
            terminate!();
        }
    }
    let chunk_values = values_of(chunk_keys, chunk_values, layout);
    let head = cube_index() % (heads * group);
    let stream = sequence as usize * heads + head / group;
    let row = own_token * call.group + (head % group) as u32;
    let splits = call.descriptor.field(stream, SPLITS, layout) as usize;
    let first_token = call.descriptor.field(stream, FIRST_TOKEN, layout) as usize;
    let token = first_token + own_token as usize;
    let first_partial =
        call.partial_index(stream, row, 0u32, layout) * comptime!(partial_quads(spec));
    let visibility = call.visibility(stream, layout);
    let stored = visibility.stored as usize;
    let visible = visibility.visible(call, row) as usize;
    let first_sink = first_seen(visible, layout);
    let sinks = excess(min(visible, comptime!(layout.format().sink_tokens())), first_sink);
    let window_start = max(coded_end(visible, layout), first_sink);
    let count = sinks + excess(visible, window_start);
    let exact_row = call.descriptor.exact_row(stream, layout);
    let tokens = ExactTokens {
        stream,
        exact_row,
        stored,
        first_token,
        count,
        first_sink,
        sinks,
        window_start,
    };
    let rotator = Rotator::new(
        &call.descriptor.words,
        column / SEGMENT_QUADS,
        comptime!(spec.values.with_rotation_first()),
    );

    // Everything that the first batches need is loaded now, to wait for it only once.
    let mut values = Array::<Vector<E, N>>::new(comptime!(BATCH * 4 / width));
    let mut split_sums = Array::<Quad>::new(comptime!(blueprint.split_batch));
    if count > 0 {
        tokens.read_values(exact, &chunk_values, slice, &mut values, blueprint);
    }
    read_splits(partials, first_partial, slice, splits, &mut split_sums, blueprint);

    let mut dots = Shared::<[f32]>::new_slice(comptime!(KEY_UNITS * exact_parts));
    let mut logits = Shared::<[f32]>::new_slice(comptime!(exact_parts + MAX_SPLITS));
    let mut totals = Shared::<[f32]>::new_slice(comptime!(exact_parts + MAX_SPLITS));
    for index in range_stepped(unit, KEY_UNITS * count, units) {
        let part = comptime!(spec.keys.part);
        let loads = comptime!(part.dim / width);
        let mut products = Vector::<f32, N>::new(0.0f32);
        #[unroll(blueprint.unrolled && loads <= 16 * KEY_UNITS)]
        for step in 0..comptime!(loads.div_ceil(KEY_UNITS)) {
            let load = step * KEY_UNITS + index % KEY_UNITS;
            if load < loads {
                let query = queries.read(stream / heads, head, token, load);
                let key = tokens.read(exact, chunk_keys, index / KEY_UNITS, load, part, blueprint);
                products += Vector::<f32, N>::cast_from(query) * Vector::<f32, N>::cast_from(key);
            }
        }
        dots[index] = products.vector_sum() * call.scale;
    }
    // From the last unit down, since the first ones have the keys to do.
    for split in range_stepped(units - 1 - unit, (splits + 3) / 4 * 4, units) {
        let stats = partials
            [first_partial + min(split, splits - 1) * comptime!(partial_quads(spec)) + columns];
        logits[exact_parts + split] = stats.extract(0usize);
        totals[exact_parts + split] = stats.extract(1usize);
    }
    sync_cube();

    for kept in range_stepped(unit, exact_parts, units) {
        let mut logit = f32::new(MASKED);
        if kept < count {
            logit = 0.0f32;
            #[unroll]
            for part in 0..KEY_UNITS {
                logit += dots[kept * KEY_UNITS + part];
            }
        }
        logits[kept] = call.capped(logit);
    }
    sync_cube();

    let mut reference = f32::new(NO_LOGIT);
    for quad in 0..(exact_parts + splits + 3) / 4 {
        let first = 4 * quad;
        reference = max(
            reference,
            max(max(logits[first], logits[first + 1]), max(logits[first + 2], logits[first + 3])),
        );
    }
    let mut total = f32::new(0.0f32);
    #[comptime]
    if let ComptimeOption::Some(learned) = sink_logits {
        reference = max(reference, learned.values[head]);
        total = select(slice == 0, (learned.values[head] - reference).exp(), 0.0f32);
    }
    let mut exact_sum = Quad::new(0.0f32);
    let mut coded_sum = Quad::new(0.0f32);
    for first in range_stepped(slice, count, comptime!(BATCH * slices)) {
        if first != slice {
            tokens.read_values(exact, &chunk_values, first, &mut values, blueprint);
        }
        #[unroll]
        for index in 0..BATCH {
            let kept = first + index * slices;
            if kept < count {
                let weight = (logits[kept] - reference).exp();
                total += weight;
                exact_sum += Quad::new(weight) * widen_quad(&values, index);
            }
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
                let weight = (logits[exact_parts + split] - reference).exp();
                total += weight * totals[exact_parts + split];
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
            exact_sums[column] = across_segments(&rotator, &coded_sums, column, -1.0f32);
        }
        sync_cube();
        if slice == 0 {
            coded_sum = flip_signs(&rotator, within_segment(&exact_sums, column), column);
        }
    }

    // A row that sees nothing is zero.
    let result = (coded_sum + exact_sum) * Quad::new(select(visible == 0, 0.0f32, 1.0f32 / total));
    let stores = comptime!(spec.values.part.dim / width);
    #[comptime]
    if let ComptimeOption::Some(lengths) = advanced {
        if unit == 0 && row == 0 {
            lengths.values[stream] = visibility.stored;
        }
    }
    #[comptime]
    if let ComptimeOption::Some(sums) = log_sum_exp {
        if unit == 0 {
            let sum = select(total == 0.0f32, NO_LOGIT, reference + total.ln());
            sums.write(stream / heads, head, token, 0usize, Vector::<f32, Const<1>>::new(sum));
        }
    }
    #[unroll]
    for store in 0..comptime!(4 / width) {
        let mut narrow = Vector::<f32, N>::empty();
        #[unroll]
        for channel in 0..width {
            narrow.insert(channel, result.extract(comptime!(store * width + channel)));
        }
        let at = column * comptime!(4 / width) + store;
        if slice == 0 && at < stores {
            output.write(stream / heads, head, token, at, Vector::<E, N>::cast_from(narrow));
        }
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

#[cube]
fn widen_quad<E: Float, N: Size>(vectors: &Array<Vector<E, N>>, #[comptime] index: usize) -> Quad {
    let width = N::value();
    let mut quad = Quad::empty();
    #[unroll]
    for within in 0..4usize {
        let vector = vectors[comptime!((4 * index + within) / width)];
        quad.insert(within, f32::cast_from(vector.extract(comptime!(within % width))));
    }
    quad
}
