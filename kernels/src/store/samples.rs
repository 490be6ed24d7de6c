//! The 16 tokens that a statistic is taken from, in shared memory, up to 128 channels at a time. The rules
//! are those of `turboquant_core::protection`.

use super::{Growth, StoreBlueprint};
use crate::common::bits::magnitude_bits;
use crate::common::tokens::{Strided, slot_start};
use crate::common::{Quad, opaque};
use cubecl::prelude::*;
use turboquant_core::Layout;
use turboquant_core::protection::{LARGEST_SAMPLE, SAMPLES};

/// Quads of channels at a time. It is the same for any cube, so that no sum's order depends on the plan.
pub(super) const COLUMNS: usize = 32;

/// The `column`th vector of the query that a token keeps: that of each head of its group in turn. The columns start at `first_channel`.
#[cube]
pub(super) fn read_sample<E: Float, N: Size>(
    queries: &Strided<E, N>,
    group: usize,
    stream: usize,
    position: usize,
    token: usize,
    column: usize,
    #[comptime] first_channel: usize,
    #[comptime] layout: Layout,
) -> Vector<E, N> {
    let heads = comptime!(layout.kv_heads());
    let mut vector = Vector::<E, N>::new(E::new(0.0f32));
    if group > 0 {
        let width = N::value();
        let first = comptime!(first_channel / width);
        let head = stream % heads * group + position % group;
        vector = queries.read(stream / heads, head, token, first + column);
    }
    vector
}

#[cube]
pub(super) fn is_usable(sample: f32) -> bool {
    magnitude_bits(sample) < comptime!(LARGEST_SAMPLE.to_bits())
}

/// The `quad`th quad of the row of exact elements from `first`. Past the key dim it repeats the last.
#[cube]
pub(super) fn exact_quad<E: Float, N: Size>(
    exact: &[Vector<E, N>],
    first: usize,
    quad: usize,
    #[comptime] layout: Layout,
) -> Quad {
    let width = N::value();
    let mut vectors = Array::<Vector<E, N>>::new(comptime!(4usize.div_ceil(width)));
    #[unroll]
    for load in 0..vectors.len() {
        vectors[load] = exact[first / width + column_of(quad, load, width, layout)];
    }
    quad_from::<E, N>(&vectors, quad)
}

/// The `quad`th quad of a token, which is among the chunk's `group` heads or at `slot_element` of its exact
/// slot. It is zero in the padding, and wherever it is not usable.
#[cube]
pub(super) fn token_quad<E: Float, N: Size>(
    chunk: &Strided<E, N>,
    group: usize,
    exact: &[Vector<E, N>],
    exact_row: usize,
    growth: &Growth,
    position: usize,
    quad: usize,
    #[comptime] slot_element: usize,
    #[comptime] layout: Layout,
) -> Quad {
    let width = N::value();
    let mut vectors = Array::<Vector<E, N>>::new(comptime!(4usize.div_ceil(width)));
    #[unroll]
    for load in 0..vectors.len() {
        let column = column_of(quad, load, width, layout);
        vectors[load] = if position < growth.stored {
            exact[(slot_start(exact_row, position, layout) + slot_element) / width + column]
        } else {
            read_sample(
                chunk,
                group,
                growth.stream,
                position,
                growth.token(position),
                column,
                comptime!(if slot_element == 0 { 0 } else { layout.latent_dim() }),
                layout,
            )
        };
    }
    let mut channels = quad_from::<E, N>(&vectors, quad);
    #[unroll]
    for within in 0..4usize {
        let is_real = 4 * quad + within < comptime!(layout.keys().dim);
        let sample = channels.extract(within);
        channels.insert(within, select(is_real && is_usable(sample), sample, 0.0f32));
    }
    channels
}

#[cube]
fn column_of(
    quad: usize,
    #[comptime] load: usize,
    #[comptime] width: usize,
    #[comptime] layout: Layout,
) -> usize {
    min(4 * quad / width + load, comptime!(layout.keys().dim / width - 1))
}

#[cube]
fn quad_from<E: Float, N: Size>(vectors: &Array<Vector<E, N>>, quad: usize) -> Quad {
    let width = N::value();
    let mut channels = Quad::empty();
    #[unroll]
    for within in 0..4usize {
        let vector = vectors[comptime!(within / width)];
        let mut element = vector.extract(comptime!(within % width));
        if comptime!(width == 8) {
            element = select(quad % 2 == 0, element, vector.extract(comptime!(within + 4)));
        }
        channels.insert(within, f32::cast_from(element));
    }
    channels
}

/// Fills `scratch` with `[SAMPLES, COLUMNS]` of the tokens from `start`, from their `first_quad`th quad.
/// Each channel's extremes are moved to the next. The first [`COLUMNS`] units each do that for a column, and
/// get its mean. It starts with a barrier, and no other unit may read a column before the next.
#[cube]
pub(super) fn stage<E: Float, N: Size>(
    chunk: &Strided<E, N>,
    group: usize,
    exact: &[Vector<E, N>],
    exact_row: usize,
    growth: &Growth,
    start: usize,
    first_quad: usize,
    scratch: &mut Shared<[Quad]>,
    #[comptime] slot_element: usize,
    #[comptime] blueprint: StoreBlueprint,
) -> Quad {
    let layout = comptime!(blueprint.spec.layout);
    let unit = UNIT_POS as usize;
    sync_cube();
    for index in range_stepped(unit, comptime!(SAMPLES * COLUMNS), comptime!(blueprint.units)) {
        let quad = first_quad + index % COLUMNS;
        scratch[index] = token_quad(
            chunk,
            group,
            exact,
            exact_row,
            growth,
            start + index / COLUMNS,
            quad,
            slot_element,
            layout,
        );
    }
    sync_cube();

    let mut sum = Quad::new(0.0f32);
    if unit < COLUMNS {
        let mut least = Quad::new(LARGEST_SAMPLE);
        let mut most = Quad::new(comptime!(-LARGEST_SAMPLE));
        let mut low = least;
        let mut high = most;
        for token in 0..opaque(SAMPLES) {
            let sample = scratch[token * COLUMNS + unit];
            low = min(low, max(least, sample));
            high = max(high, min(most, sample));
            least = min(least, sample);
            most = max(most, sample);
        }
        for token in 0..opaque(SAMPLES) {
            let sample = min(max(scratch[token * COLUMNS + unit], low), high);
            scratch[token * COLUMNS + unit] = sample;
            sum += sample;
        }
    }
    sum * Quad::new(comptime!(1.0 / SAMPLES as f32))
}
