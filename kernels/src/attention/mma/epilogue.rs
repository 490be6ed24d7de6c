//! Merging a cube's planes into one partial result for each row.

use super::softmax::{Softmax, by_column, row_sum};
use super::{
    LANES, block_rows, blocks, fragment_column, fragment_row, own_row, sums_per_block, value_run,
};
use crate::attention::NO_LOGIT;
use crate::attention::blueprint::Blueprint;
use crate::attention::work::{Call, Work};
use cubecl::prelude::*;

/// A row of the scratch is `[channels of a run, fragment rows]`. The padding puts the rows of the
/// four fragment columns eight banks from each other.
fn row_words(blueprint: Blueprint) -> usize {
    blueprint.spec.values.part.padded_dim + 32 / block_rows(blueprint)
}

/// A row for each plane and each row of a block.
pub(super) fn scratch_words(blueprint: Blueprint) -> usize {
    blueprint.units / LANES * block_rows(blueprint) * row_words(blueprint)
}

/// Sums that a row has beside its values': of its weights, and of any centres.
fn totals(blueprint: Blueprint) -> usize {
    1 + usize::from(blueprint.spec.has_centres())
}

/// A reference and those totals for each plane and row.
pub(super) fn stats_floats(blueprint: Blueprint) -> usize {
    (1 + totals(blueprint)) * blueprint.units / LANES * blueprint.rows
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
    let planes = comptime!(blueprint.units / LANES);
    let channels = comptime!(2 * value_run(blueprint).pairs);
    let stride = comptime!(row_words(blueprint));
    let block_rows = comptime!(block_rows(blueprint));
    let rows_per_column = comptime!(block_rows / 4);
    let plane = UNIT_POS_Y as usize;
    let is_first_of_row = UNIT_POS_X as usize % comptime!(LANES / block_rows) == 0;

    let each = comptime!(1 + totals(blueprint));
    let mut stats = Shared::<[f32]>::new_slice(comptime!(stats_floats(blueprint)));
    #[unroll]
    for block in 0..comptime!(blocks(blueprint)) {
        let total = row_sum(softmax.totals[block]);
        let at = each * (plane * rows + own_row(block, blueprint));
        if is_first_of_row {
            stats[at] = softmax.reference[block];
            stats[at + 1] = total;
        }
        if comptime!(spec.has_centres()) {
            let centres = row_sum(softmax.centres[block]);
            if is_first_of_row {
                stats[at + 2] = centres;
            }
        }
    }

    #[unroll]
    for block in 0..comptime!(blocks(blueprint)) {
        // The stats are written, and no plane still reads the scratch.
        sync_cube();
        let own_row = own_row(block, blueprint);
        let mut reference = f32::new(NO_LOGIT);
        #[unroll]
        for other in 0..planes {
            reference = max(reference, stats[each * (other * rows + own_row)]);
        }
        let factors = by_column((softmax.reference[block] - reference).exp());
        let first =
            (plane * block_rows + rows_per_column * fragment_column()) * stride + fragment_row();
        #[unroll]
        for index in 0..comptime!(2 * sums_per_block(blueprint)) {
            let sums =
                softmax.sums[comptime!(block * sums_per_block(blueprint) + index / 2)] * factors;
            let at = comptime!(index / rows_per_column * 8 + index % rows_per_column * stride);
            scratch[first + at] = u32::reinterpret(sums.extract(comptime!(index % 2)));
        }
        if plane == 0 && is_first_of_row && work.has_row(call, own_row) {
            let start = work.partial_start(call, own_row, spec);
            partials[start + dim] = reference;
            #[unroll]
            for index in 1..each {
                let mut total = f32::new(0.0f32);
                #[unroll]
                for other in 0..planes {
                    let at = each * (other * rows + own_row);
                    total += stats[at + index] * (stats[at] - reference).exp();
                }
                partials[start + dim + index] = total;
            }
        }
        sync_cube();

        #[unroll]
        for pass in 0..comptime!((block_rows * dim).div_ceil(blueprint.units)) {
            let index = comptime!(pass * blueprint.units) + UNIT_POS as usize;
            let row = block * block_rows + index / dim;
            if index < block_rows * dim && work.has_row(call, row) {
                let word = index % dim;
                let mut sum = f32::new(0.0f32);
                #[unroll]
                for other in 0..planes {
                    sum += f32::reinterpret(
                        scratch[(other * block_rows + index / dim) * stride + word],
                    );
                }
                let channel = word % 8 * channels + word / 8;
                partials[work.partial_start(call, row, spec) + channel] = sum;
            }
        }
    }
}
