//! Merging a cube's planes into one partial result for each row.

use super::exp::exp;
use super::lanes::{
    fragment_column, fragment_row, is_first_of_row, own_row, own_share, row_sum, sum_of_shares,
};
use super::softmax::Softmax;
use super::values::sum_of_channel;
use super::{Results, block_rows, own_rows, planes, sums_per_block, value_run};
use crate::attention::NO_LOGIT;
use crate::attention::blueprint::Blueprint;
use crate::attention::work::{Call, Work};
use cubecl::prelude::*;

/// Rows that are merged at once. More would not fit the LDS of an MI300.
fn round_rows(blueprint: Blueprint) -> usize {
    if blueprint.geometry.is_mfma() { 4 } else { block_rows(blueprint) }
}

/// A row of the scratch is `[channels of a run, fragment rows]`. The padding puts the rows that lanes
/// write together in different banks.
fn row_words(blueprint: Blueprint) -> usize {
    let padding = if blueprint.geometry.is_mfma() { 1 } else { 32 / block_rows(blueprint) };
    blueprint.spec.values.part.padded_dim + padding
}

/// A row for each plane and each row of a round.
pub(super) fn scratch_words(blueprint: Blueprint) -> usize {
    planes(blueprint) * round_rows(blueprint) * row_words(blueprint)
}

/// Sums that a row has beside its values': of its weights, and of any centres.
fn totals(blueprint: Blueprint) -> usize {
    1 + usize::from(blueprint.spec.has_centres())
}

/// A reference and those totals for each plane and row.
pub(super) fn stats_floats(blueprint: Blueprint) -> usize {
    (1 + totals(blueprint)) * planes(blueprint) * blueprint.rows
}

#[cube]
pub(super) fn write_partials(
    partials: &mut [f32],
    call: &Call,
    work: &Work,
    scratch: &mut Shared<[u32]>,
    softmax: &Softmax,
    #[comptime] blueprint: Blueprint,
) {
    let spec = comptime!(blueprint.spec);
    let dim = comptime!(spec.values.part.padded_dim);
    let rows = comptime!(blueprint.rows);
    let planes = comptime!(planes(blueprint));
    let channels = comptime!(2 * value_run(blueprint).pairs);
    let stride = comptime!(row_words(blueprint));
    let (round_rows, runs) = comptime!((round_rows(blueprint), blueprint.geometry.rows()));
    let plane = UNIT_POS_Y as usize;
    let is_first_of_row = is_first_of_row(blueprint);

    let each = comptime!(1 + totals(blueprint));
    let mut stats = Shared::<[f32]>::new_slice(comptime!(stats_floats(blueprint)));
    #[unroll]
    for row in 0..comptime!(own_rows(blueprint)) {
        let total = row_sum(softmax.totals[row], blueprint);
        let at = each * (plane * rows + own_row(row, blueprint));
        if is_first_of_row {
            stats[at] = softmax.reference[row];
            stats[at + 1] = total;
        }
        if comptime!(spec.has_centres()) {
            let centres = row_sum(softmax.centres[row], blueprint);
            if is_first_of_row {
                stats[at + 2] = centres;
            }
        }
    }

    #[unroll]
    for round in 0..comptime!(rows / round_rows) {
        let block = comptime!(round * round_rows / block_rows(blueprint));
        // The stats are written, and no plane still reads the scratch.
        sync_cube();
        let mut factors = Results::empty();
        #[unroll]
        for row in comptime!(2 * block)..comptime!(own_rows(blueprint).min(2 * block + 2)) {
            let own_row = own_row(row, blueprint);
            let mut reference = f32::new(NO_LOGIT);
            #[unroll]
            for other in 0..planes {
                reference = max(reference, stats[each * (other * rows + own_row)]);
            }
            let factor = exp(softmax.reference[row] - reference, comptime!(blueprint.geometry));
            if comptime!(row % 2 == 0) {
                factors = Results::new(factor);
            } else {
                factors.insert(1usize, factor);
            }
            if comptime!(round * round_rows % block_rows(blueprint) == 0)
                && plane == 0
                && is_first_of_row
                && work.has_row(call, own_row)
            {
                let start = work.partial_start(call, own_row, spec);
                partials[start + dim] = reference;
                #[unroll]
                for index in 1..each {
                    let mut total = f32::new(0.0f32);
                    #[unroll]
                    for other in 0..planes {
                        let at = each * (other * rows + own_row);
                        total += stats[at + index]
                            * exp(stats[at] - reference, comptime!(blueprint.geometry));
                    }
                    partials[start + dim + index] = total;
                }
            }
        }
        if comptime!(blueprint.geometry.is_mfma()) {
            write_own_row(scratch, softmax, factors.extract(0usize), round, blueprint);
        } else {
            write_column(scratch, softmax, factors, block, blueprint);
        }
        sync_cube();

        #[unroll]
        for pass in 0..comptime!((round_rows * dim).div_ceil(blueprint.units)) {
            let index = comptime!(pass * blueprint.units) + UNIT_POS as usize;
            let row = round * round_rows + index / dim;
            if index < round_rows * dim && work.has_row(call, row) {
                let word = index % dim;
                let mut sum = f32::new(0.0f32);
                #[unroll]
                for other in 0..planes {
                    sum += f32::reinterpret(
                        scratch[(other * round_rows + index / dim) * stride + word],
                    );
                }
                let channel = word % runs * channels + word / runs;
                partials[work.partial_start(call, row, spec) + channel] = sum;
            }
        }
    }
}

/// Under MFMA, puts the lane's sums in the scratch if its query is in this round.
#[cube]
fn write_own_row(
    scratch: &mut Shared<[u32]>,
    softmax: &Softmax,
    factor: f32,
    #[comptime] round: usize,
    #[comptime] blueprint: Blueprint,
) {
    let (rows, channels) = comptime!((round_rows(blueprint), 2 * value_run(blueprint).pairs));
    let row = own_row(0usize, blueprint);
    let first = (UNIT_POS_Y as usize * rows + row % rows) * comptime!(row_words(blueprint))
        + 4 * fragment_column(comptime!(blueprint.geometry));
    let mut sums = Array::<f32>::new(comptime!(4 * channels));
    #[unroll]
    for channel in 0..comptime!(4 * channels) {
        sums[channel] =
            sum_of_shares(sum_of_channel(&softmax.sums, 0usize, channel, blueprint), blueprint);
    }
    if row / rows == round && own_share(blueprint) == 0 {
        #[unroll]
        for channel in 0..comptime!(4 * channels) {
            scratch[first + comptime!(channel % channels * 16 + channel / channels)] =
                u32::reinterpret(sums[channel] * factor);
        }
    }
}

/// On NVIDIA's cards, puts there its sums for the queries of its column in a block.
#[cube]
fn write_column(
    scratch: &mut Shared<[u32]>,
    softmax: &Softmax,
    factors: Results,
    #[comptime] block: usize,
    #[comptime] blueprint: Blueprint,
) {
    let (geometry, stride) = comptime!((blueprint.geometry, row_words(blueprint)));
    let (rows, rows_per_column) = comptime!((block_rows(blueprint), block_rows(blueprint) / 4));
    let first = (UNIT_POS_Y as usize * rows + rows_per_column * fragment_column(geometry)) * stride
        + fragment_row(geometry);
    #[unroll]
    for index in 0..comptime!(2 * sums_per_block(blueprint)) {
        let sums = softmax.sums[comptime!(block * sums_per_block(blueprint) + index / 2)] * factors;
        let at = comptime!(index / rows_per_column * 8 + index % rows_per_column * stride);
        scratch[first + at] = u32::reinterpret(sums.extract(comptime!(index % 2)));
    }
}
