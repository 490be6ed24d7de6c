//! Merging a cube's units into one partial result for each row.

use super::softmax::Softmax;
use super::{VALUE_PAIRS, value_units};
use crate::attention::blueprint::Blueprint;
use crate::attention::work::{Call, Work};
use crate::common::Quad;
use crate::common::spec::Spec;
use cubecl::prelude::*;

/// Adds up the units' sums and totals through `scratch`, and stores each row's partial result.
#[cube]
pub(super) fn write_partials(
    partials: &mut [f32],
    call: &Call,
    work: &Work,
    scratch: &mut Shared<[Quad]>,
    softmax: &Softmax,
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
            let sum =
                sum_over_units(scratch, softmax.sums[channel * row_quads + quad], columns, units);
            if unit < columns {
                write_rows(partials, call, work, unit * 2 * VALUE_PAIRS + channel, sum, quad, spec);
            }
        }
        let total = sum_over_units(scratch, softmax.totals[quad], 1usize, units);
        if unit == 0 {
            write_rows(partials, call, work, stats, softmax.reference[quad], quad, spec);
            write_rows(partials, call, work, stats + 1, total, quad, spec);
        }
        if comptime!(spec.has_centres()) {
            let centres = sum_over_units(scratch, softmax.totals[row_quads + quad], 1usize, units);
            if unit == 0 {
                write_rows(partials, call, work, stats + 2, centres, quad, spec);
            }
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
