//! The end of attention, with a cube for each query row.
//!
//! The splits' partial results and the row's exact tokens are all parts of one softmax. The splits'
//! sum is rotated back, and the exact values are added to it as they are.

use super::plan::MAX_SPLITS;
use super::work::Call;
use super::{MASKED, NO_LOGIT};
use crate::common::rotation::{Rotator, SEGMENT_QUADS};
use crate::common::spec::Spec;
use crate::common::tokens::{Strided, coded_end, exact_start, read_original};
use crate::common::{Quad, cube_index, excess};
use cubecl::prelude::*;
use turboquant_core::{Layout, SEGMENT, SideLayout};

pub(super) const UNITS: usize = 128;
/// Units that share the dot product with one exact key.
const KEY_UNITS: usize = 4;
/// Splits whose sums are loaded together, to overlap their latency.
const SPLIT_BATCH: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct MergeBlueprint {
    pub spec: Spec,
    /// Whether some exact tokens are still in the chunk, and not yet in the ring.
    pub reads_chunk: bool,
    /// As for the portable routine.
    pub unrolled: bool,
}

/// The exact tokens of one query row: its sinks, then its window.
#[derive(CubeType, Clone, Copy)]
struct ExactTokens {
    stream: usize,
    stored: usize,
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
    ) -> Vector<f32, N> {
        let layout = comptime!(blueprint.spec.layout);
        let sinks = comptime!(layout.format().sink_tokens());
        let position = select(index < sinks, index, self.window_start + index - sinks);
        Vector::<f32, N>::cast_from(if comptime!(blueprint.reads_chunk) {
            read_original(exact, chunk, self.stream, self.stored, position, column, part, layout)
        } else {
            exact[exact_start(self.stream, position, part, layout) / N::value() + column]
        })
    }
}

fn most_exact(layout: Layout) -> usize {
    layout.format().sink_tokens() + layout.format().window_tokens()
}

/// `exact_keys` and `exact_values` are one buffer: keys are read along their channels, and values
/// by a unit for each channel.
#[cube(launch_unchecked)]
pub(super) fn merge<E: Float, N: Size>(
    queries: &Strided<E, N>,
    chunk_keys: &Strided<E, N>,
    chunk_values: &Strided<E, Const<1>>,
    exact_keys: &[Vector<E, N>],
    exact_values: &[Vector<E, Const<1>>],
    constants: &[u32],
    lengths: &[u32],
    partials: &[f32],
    output: &mut [E],
    call: &Call,
    #[comptime] blueprint: MergeBlueprint,
    #[define(E)] _element: ElemType,
) {
    let spec = comptime!(blueprint.spec);
    let layout = comptime!(spec.layout);
    let heads = comptime!(layout.kv_heads());
    let keys = comptime!(spec.keys.part);
    let values = comptime!(spec.values.part);
    let most = comptime!(most_exact(layout));
    let width = N::value();
    let unit = UNIT_POS as usize;

    let stream = cube_index() / call.rows();
    if stream >= call.streams {
        terminate!();
    }
    let row = cube_index() % call.rows();
    let head = stream % heads * call.group + row % call.group;
    let stored = lengths[stream] as usize;
    let visible = call.visible(row, call.length(stored));
    let window_start = coded_end(visible, layout);
    let count =
        min(visible, comptime!(layout.format().sink_tokens())) + excess(visible, window_start);
    let exact = ExactTokens { stream, stored, window_start };
    let rotator =
        Rotator::new(constants, unit, comptime!(spec.values), comptime!(values.segments()));

    // The parts are the `most` places for exact tokens, and then the splits.
    let parts = most + call.splits;
    let mut dots = Shared::<[f32]>::new_slice(comptime!(KEY_UNITS * most.max(1)));
    let mut logits = Shared::<[f32]>::new_slice(comptime!(most + MAX_SPLITS));
    let mut weights = Shared::<[f32]>::new_slice(comptime!(most + MAX_SPLITS));
    let mut totals = Shared::<[f32]>::new_slice(comptime!(most + MAX_SPLITS));

    for split in range_stepped(unit, call.splits, UNITS) {
        let stats = call.partial_start(stream, row, split, spec) + comptime!(values.padded_dim);
        logits[most + split] = partials[stats];
        totals[most + split] = partials[stats + 1];
    }
    for index in range_stepped(unit, KEY_UNITS * count, UNITS) {
        let columns = comptime!(keys.dim / width);
        let mut products = Vector::<f32, N>::new(0.0f32);
        #[unroll(blueprint.unrolled && columns <= 16 * KEY_UNITS)]
        for step in 0..comptime!(columns.div_ceil(KEY_UNITS)) {
            let column = step * KEY_UNITS + index % KEY_UNITS;
            if column < columns {
                let query = queries.read(stream / heads, head, row / call.group, column);
                products += Vector::<f32, N>::cast_from(query)
                    * exact.read(
                        exact_keys,
                        chunk_keys,
                        index / KEY_UNITS,
                        column,
                        keys,
                        blueprint,
                    );
            }
        }
        let mut dot = f32::new(0.0f32);
        #[unroll]
        for channel in 0..width {
            dot += products.extract(channel);
        }
        dots[index] = dot;
    }
    sync_cube();

    for token in range_stepped(unit, most, UNITS) {
        let mut logit = f32::new(MASKED);
        if token < count {
            logit = 0.0f32;
            #[unroll]
            for part in 0..KEY_UNITS {
                logit += dots[token * KEY_UNITS + part];
            }
            logit *= call.scale;
        }
        logits[token] = logit;
        totals[token] = 1.0f32;
    }
    sync_cube();

    for part in range_stepped(unit, parts, UNITS) {
        let mut reference = f32::new(NO_LOGIT);
        for other in 0..parts {
            reference = max(reference, logits[other]);
        }
        weights[part] = (logits[part] - reference).exp();
        totals[part] *= weights[part];
    }
    sync_cube();

    let passes = comptime!(values.padded_dim.div_ceil(UNITS));
    let mut coded_sums = Shared::<[f32]>::new_slice(comptime!(values.padded_dim));
    let mut exact_sums = Array::<f32>::new(passes);
    #[unroll]
    for pass in 0..passes {
        let channel = pass * UNITS + unit;
        exact_sums[pass] = 0.0f32;
        if channel < comptime!(values.dim) && count > 0 {
            // A place past the last token reads that one again, with no weight.
            #[unroll(blueprint.unrolled && most <= 32)]
            for token in 0..most {
                let index = min(token, count - 1);
                let value =
                    exact.read(exact_values, chunk_values, index, channel, values, blueprint);
                exact_sums[pass] += weights[token] * value.extract(0usize);
            }
        }
        if channel < comptime!(values.padded_dim) {
            let mut sum = f32::new(0.0f32);
            for batch in range_stepped(0usize, call.splits, SPLIT_BATCH) {
                #[unroll(blueprint.unrolled)]
                for within in 0..SPLIT_BATCH {
                    let split = min(batch + within, call.splits - 1);
                    let weight = select(batch + within == split, weights[most + split], 0.0f32);
                    sum +=
                        weight * partials[call.partial_start(stream, row, split, spec) + channel];
                }
            }
            coded_sums[channel] = sum;
        }
    }
    let mut total = f32::new(0.0f32);
    for part in 0..parts {
        total += totals[part];
    }
    if comptime!(values.codec.is_rotated()) {
        unrotate(&mut coded_sums, &rotator, comptime!(values.segments()));
    }

    // A row that sees nothing is zero.
    let factor = select(visible == 0, 0.0f32, 1.0f32 / total);
    let first = (stream / heads * heads * call.group + head) * call.tokens + row / call.group;
    #[unroll]
    for pass in 0..passes {
        let channel = pass * UNITS + unit;
        if channel < comptime!(values.dim) {
            output[first * comptime!(values.dim) + channel] =
                E::cast_from((coded_sums[channel] + exact_sums[pass]) * factor);
        }
    }
}

/// Rotates one vector in shared memory back, with a barrier before and after.
#[cube]
fn unrotate(vector: &mut Shared<[f32]>, rotator: &Rotator, #[comptime] segments: usize) {
    let unit = UNIT_POS as usize;
    let mut exchange = Shared::<[Quad]>::new_slice(comptime!(SEGMENT_QUADS * segments));
    let mut channels = Array::<f32>::new(SEGMENT);
    sync_cube();
    if unit < segments {
        #[unroll]
        for channel in 0..SEGMENT {
            channels[channel] = vector[unit * SEGMENT + channel];
        }
        rotator.start_inverse(&channels, &mut exchange);
    }
    sync_cube();
    if unit < segments {
        rotator.finish_inverse(&mut channels, &exchange);
        #[unroll]
        for channel in 0..SEGMENT {
            vector[unit * SEGMENT + channel] = channels[channel];
        }
    }
    sync_cube();
}
