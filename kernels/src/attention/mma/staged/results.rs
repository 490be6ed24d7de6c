//! Where a plane's softmax goes: to the output, or to a partial result that a later launch takes up.

use super::fragments::{plane_row, result_of};
use super::softmax::Softmax;
use super::tiling::Tiling;
use crate::attention::destination::Destination;
use crate::attention::mma::Results;
use crate::attention::mma::exp::exp;
use crate::attention::mma::lanes::{columns_sum, fragment_column};
use crate::attention::work::{Call, Work, partial_quads};
use crate::common::Quad;
use cubecl::prelude::*;
use turboquant_core::Side;

/// Adds each row's partial result of a split.
#[cube]
pub(super) fn resume(
    partials: &[Quad],
    call: &Call,
    work: &Work,
    split: u32,
    softmax: &mut Softmax,
    #[comptime] tiling: Tiling,
) {
    let (spec, geometry, groups) =
        comptime!((tiling.tile.spec, tiling.tile.geometry, tiling.tile.groups(Side::Values)));
    let column = fragment_column(geometry);
    #[unroll]
    for row in 0..comptime!(tiling.own_rows()) {
        let own = work.row(call, plane_row(row, geometry));
        let first = call.partial_index(work.stream, own, split, comptime!(spec.layout))
            * comptime!(partial_quads(spec));
        let stats = partials[first + comptime!(spec.values.quads())];
        softmax.raise(stats.extract(0usize), row);
        softmax.rescale_row(row);
        let weight = exp(stats.extract(0usize) - softmax.reference[row], geometry);
        softmax.totals[row] += select(column == 0, weight * stats.extract(1usize), 0.0f32);
        #[unroll]
        for index in 0..comptime!(2 * groups) {
            let quad = partials[first + comptime!(index / 2 * 4) + column];
            let mut pair = Results::empty();
            pair.insert(0usize, quad.extract(comptime!(index % 2 * 2)));
            pair.insert(1usize, quad.extract(comptime!(index % 2 * 2 + 1)));
            softmax.sums[comptime!(result_of(geometry, groups, row, index / 2, index % 2))] +=
                pair * Results::new(weight);
        }
    }
}

#[cube]
pub(super) fn suspend(
    partials: &mut [Quad],
    call: &Call,
    work: &Work,
    softmax: &Softmax,
    #[comptime] tiling: Tiling,
) {
    let (spec, geometry) = comptime!((tiling.tile.spec, tiling.tile.geometry));
    #[unroll]
    for row in 0..comptime!(tiling.own_rows()) {
        let mut stats = Quad::new(columns_sum(softmax.totals[row], geometry));
        stats.insert(0usize, softmax.reference[row]);
        if work.has_row(call, plane_row(row, geometry)) {
            let first = work.partial_start(call, plane_row(row, geometry), spec) / 4;
            if fragment_column(geometry) == 0 {
                partials[first + comptime!(spec.values.quads())] = stats;
            }
            #[unroll]
            for group in 0..comptime!(tiling.tile.groups(Side::Values)) {
                partials[first + 4 * group + fragment_column(geometry)] =
                    sums_of(softmax, row, group, tiling);
            }
        }
    }
}

#[cube]
pub(super) fn finish<E: Float, N: Size>(
    destination: &mut Destination<E, N>,
    call: &Call,
    work: &Work,
    softmax: &mut Softmax,
    #[comptime] tiling: Tiling,
) {
    let (layout, geometry) = comptime!((tiling.tile.spec.layout, tiling.tile.geometry));
    #[unroll]
    for row in 0..comptime!(tiling.own_rows()) {
        let index = plane_row(row, geometry);
        let query = call.query(work.stream, work.row(call, index), layout);
        let mut total = f32::new(0.0f32);
        #[comptime]
        if let ComptimeOption::Some(learned) = &destination.sink_logits {
            softmax.raise(learned.values[query.head], row);
            softmax.rescale_row(row);
            total = exp(learned.values[query.head] - softmax.reference[row], geometry);
        }
        total += columns_sum(softmax.totals[row], geometry);
        let ending = destination.ending(softmax.reference[row], total, destination.earlier(&query));
        if comptime!(destination.goes_on) {
            sync_plane();
        }
        if work.has_row(call, index) {
            if fragment_column(geometry) == 0 {
                destination.write_log_sum_exp(&query, &ending);
            }
            #[unroll]
            for group in 0..comptime!(tiling.tile.groups(Side::Values)) {
                let quad = comptime!(4 * group) + fragment_column(geometry) % 4;
                let sums = sums_of(&*softmax, row, group, tiling);
                destination.write(&query, quad, sums, &ending, layout);
            }
        }
    }
}

/// The lane's four channels of a group.
#[cube]
fn sums_of(
    softmax: &Softmax,
    #[comptime] row: usize,
    #[comptime] group: usize,
    #[comptime] tiling: Tiling,
) -> Quad {
    let (geometry, groups) = comptime!((tiling.tile.geometry, tiling.tile.groups(Side::Values)));
    let mut quad = Quad::empty();
    #[unroll]
    for within in 0..4usize {
        let pair = softmax.sums[comptime!(result_of(geometry, groups, row, group, within / 2))];
        quad.insert(within, pair.extract(comptime!(within % 2)));
    }
    quad
}
