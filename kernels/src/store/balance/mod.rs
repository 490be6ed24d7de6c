//! Taking a stream's balance, which one cube does once. `turboquant_core::protection` explains it.

mod rule;

use super::samples::{COLUMNS, exact_quad, is_usable, stage};
use super::{Growth, StoreBlueprint};
use crate::common::Quad;
use crate::common::bits::magnitude_bits;
use crate::common::tokens::{Strided, coded_end, read_original, row_start};
use cubecl::prelude::*;
use turboquant_core::Layout;
use turboquant_core::protection::{ANCHOR_BASE, ANCHOR_DIGITS};

/// A quad for each channel, and the medians.
pub(super) fn shared_bytes(layout: Layout) -> usize {
    16 * (layout.keys().padded_dim + 1)
}

#[cube]
pub(super) fn read_anchor<E: Float, N: Size>(
    exact: &[Vector<E, N>],
    exact_row: usize,
    #[comptime] layout: Layout,
) -> usize {
    let width = N::value();
    let first = (row_start(exact_row, layout) + comptime!(layout.anchor_start())) / width;
    let mut anchor = 0u32.runtime();
    #[unroll]
    for digit in 0..ANCHOR_DIGITS {
        let stored = exact[first + comptime!(digit / width)].extract(comptime!(digit % width));
        let value = u32::cast_from(f32::cast_from(stored)) % comptime!(ANCHOR_BASE as u32);
        anchor |= value << comptime!(digit as u32 * ANCHOR_BASE.ilog2());
    }
    anchor as usize
}

/// The factors on a quad of channels. In the padding they are the last ones'.
#[cube]
pub(super) fn read_factors<E: Float, N: Size>(
    exact: &[Vector<E, N>],
    exact_row: usize,
    quad: usize,
    #[comptime] layout: Layout,
) -> Quad {
    exact_quad(
        exact,
        row_start(exact_row, layout) + comptime!(layout.balance_start()),
        quad,
        layout,
    )
}

/// Does nothing if the stream has coded its anchor already.
#[cube]
pub(super) fn take<E: Float, N: Size>(
    keys: &Strided<E, N>,
    queries: &Strided<E, N>,
    group: usize,
    exact: &mut [Vector<E, N>],
    exact_row: usize,
    growth: &Growth,
    scratch: &mut Shared<[Quad]>,
    #[comptime] blueprint: StoreBlueprint,
) {
    let layout = comptime!(blueprint.spec.layout);
    let dim = comptime!(layout.keys().dim);
    let units = comptime!(blueprint.units);
    let width = N::value();
    let first = coded_end(growth.stored, layout);
    let end = coded_end(growth.length, layout);
    if first == comptime!(layout.format().sink_tokens())
        || read_anchor(&*exact, exact_row, layout) >= first
    {
        let anchor = find_anchor(keys, &*exact, exact_row, growth, first, end, scratch, blueprint);
        let mut channels = Shared::<[Quad]>::new_slice(comptime!(layout.keys().padded_dim));
        if anchor < end {
            for first_quad in range_stepped(0usize, comptime!(blueprint.spec.keys.quads()), COLUMNS)
            {
                let quad = first_quad + UNIT_POS as usize;
                let has_column =
                    (UNIT_POS as usize) < COLUMNS && quad < comptime!(blueprint.spec.keys.quads());
                let sample_start = comptime!(layout.sample_start());
                stage(
                    queries,
                    group,
                    &*exact,
                    exact_row,
                    growth,
                    anchor,
                    first_quad,
                    scratch,
                    sample_start,
                    blueprint,
                );
                let mut query = Quad::new(0.0f32);
                if has_column {
                    query = rule::mean_squares(&*scratch);
                }
                let mean = stage(
                    keys, 1usize, &*exact, exact_row, growth, anchor, first_quad, scratch, 0usize,
                    blueprint,
                );
                if has_column {
                    rule::write_moments(
                        &*scratch,
                        mean,
                        query,
                        &mut channels,
                        quad,
                        comptime!(layout.page_tokens()),
                    );
                }
            }
            rule::moments_to_factors(&mut channels, dim, units);
        }

        let row = (row_start(exact_row, layout) + comptime!(layout.balance_start())) / width;
        for column in range_stepped(
            UNIT_POS as usize,
            comptime!((dim + ANCHOR_DIGITS).div_ceil(width)),
            units,
        ) {
            let mut vector = Vector::<f32, N>::empty();
            #[unroll]
            for within in 0..width {
                let index = column * width + within;
                let mut value = f32::new(1.0f32);
                if index >= dim {
                    let shift =
                        ((index - dim) % ANCHOR_DIGITS) as u32 * comptime!(ANCHOR_BASE.ilog2());
                    let digit = (anchor as u32 >> shift) % comptime!(ANCHOR_BASE as u32);
                    value = select(index < dim + ANCHOR_DIGITS, f32::cast_from(digit), 0.0f32);
                } else if anchor < end {
                    value = channels[index].extract(0usize);
                }
                vector.insert(within, value);
            }
            exact[row + column] = Vector::<E, N>::cast_from(vector);
        }
        sync_storage();
    }
}

/// The first position from `first` whose key differs from the next, or else `end`. It has barriers.
#[cube]
fn find_anchor<E: Float, N: Size>(
    keys: &Strided<E, N>,
    exact: &[Vector<E, N>],
    exact_row: usize,
    growth: &Growth,
    first: usize,
    end: usize,
    scratch: &mut Shared<[Quad]>,
    #[comptime] blueprint: StoreBlueprint,
) -> usize {
    let layout = comptime!(blueprint.spec.layout);
    let part = comptime!(layout.keys());
    let width = N::value();
    let mut found = end;
    let mut position = first + UNIT_POS as usize;
    let mut column = 0usize.runtime();
    while position < found {
        let own = read_original(
            exact,
            keys,
            growth.stream,
            exact_row,
            growth.stored,
            growth.first_token,
            position,
            column,
            part,
            layout,
        );
        let next = read_original(
            exact,
            keys,
            growth.stream,
            exact_row,
            growth.stored,
            growth.first_token,
            position + 1,
            column,
            part,
            layout,
        );
        #[unroll]
        for within in 0..width {
            let left = f32::cast_from(own.extract(within));
            let right = f32::cast_from(next.extract(within));
            // By their bits, since a driver may take it that there is no NaN.
            let are_zero = (magnitude_bits(left) | magnitude_bits(right)) == 0;
            if !is_usable(left) || (u32::reinterpret(left) != u32::reinterpret(right) && !are_zero)
            {
                found = position;
            }
        }
        column = (column + 1) % comptime!(part.dim / width);
        position += select(column == 0, comptime!(blueprint.units), 0usize);
    }

    // In two halves, which floats hold exactly.
    let mut halves = Quad::new(f32::cast_from(found as u32 & 0xffffu32));
    halves.insert(1usize, f32::cast_from(found as u32 >> 16));
    scratch[UNIT_POS as usize] = halves;
    sync_cube();
    for unit in 0..min(end - first, comptime!(blueprint.units)) {
        let other = scratch[unit];
        let position =
            u32::cast_from(other.extract(0usize)) | (u32::cast_from(other.extract(1usize)) << 16);
        found = min(found, position as usize);
    }
    sync_cube();
    found
}
