//! Merging a cube's planes into one partial result for each row.

use super::softmax::{Softmax, by_column, row_sum};
use super::{BLOCK_ROWS, LANES, fragment_column, fragment_row, value_run};
use crate::attention::NO_LOGIT;
use crate::attention::plan::Blueprint;
use crate::attention::work::{Call, Work};
use cubecl::prelude::*;

/// A row of the scratch is `[channels of a run, fragment rows]`. Four more words put the rows of
/// the four fragment columns, two apart, eight banks from each other.
fn row_words(blueprint: Blueprint) -> usize {
    blueprint.spec.values.part.padded_dim + 4
}

/// `[planes, BLOCK_ROWS]` rows.
pub(super) fn scratch_words(blueprint: Blueprint) -> usize {
    blueprint.units / LANES * BLOCK_ROWS * row_words(blueprint)
}

/// A reference and a total for each plane and row.
pub(super) fn stats_floats(blueprint: Blueprint) -> usize {
    2 * blueprint.units / LANES * blueprint.rows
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
    let channels = comptime!(2 * value_run(spec).pairs);
    let stride = comptime!(row_words(blueprint));
    let plane = UNIT_POS_Y as usize;

    let mut stats = Shared::<[f32]>::new_slice(comptime!(stats_floats(blueprint)));
    #[unroll]
    for block in 0..comptime!(rows / BLOCK_ROWS) {
        let total = row_sum(softmax.totals[block]);
        if fragment_column() == 0 {
            let at = 2 * (plane * rows + block * BLOCK_ROWS + fragment_row());
            stats[at] = softmax.reference[block];
            stats[at + 1] = total;
        }
    }

    #[unroll]
    for block in 0..comptime!(rows / BLOCK_ROWS) {
        // The stats are written, and no plane still reads the scratch.
        sync_cube();
        let own_row = block * BLOCK_ROWS + fragment_row();
        let mut reference = f32::new(NO_LOGIT);
        #[unroll]
        for other in 0..planes {
            reference = max(reference, stats[2 * (other * rows + own_row)]);
        }
        let factors = by_column((softmax.reference[block] - reference).exp());
        let first = (plane * BLOCK_ROWS + 2 * fragment_column()) * stride + fragment_row();
        #[unroll]
        for channel in 0..channels {
            let sums = softmax.sums[block * channels + channel] * factors;
            scratch[first + channel * 8] = u32::reinterpret(sums.extract(0usize));
            scratch[first + channel * 8 + stride] = u32::reinterpret(sums.extract(1usize));
        }
        if plane == 0 && fragment_column() == 0 && work.has_row(call, own_row) {
            let mut total = f32::new(0.0f32);
            #[unroll]
            for other in 0..planes {
                let at = 2 * (other * rows + own_row);
                total += stats[at + 1] * (stats[at] - reference).exp();
            }
            let start = work.partial_start(call, own_row, spec);
            partials[start + dim] = reference;
            partials[start + dim + 1] = total;
        }
        sync_cube();

        #[unroll]
        for pass in 0..comptime!((BLOCK_ROWS * dim).div_ceil(blueprint.units)) {
            let index = comptime!(pass * blueprint.units) + UNIT_POS as usize;
            let row = block * BLOCK_ROWS + index / dim;
            if index < BLOCK_ROWS * dim && work.has_row(call, row) {
                let word = index % dim;
                let mut sum = f32::new(0.0f32);
                #[unroll]
                for other in 0..planes {
                    sum += f32::reinterpret(
                        scratch[(other * BLOCK_ROWS + index / dim) * stride + word],
                    );
                }
                let channel = word % 8 * channels + word / 8;
                partials[work.partial_start(call, row, spec) + channel] = sum;
            }
        }
    }
}
