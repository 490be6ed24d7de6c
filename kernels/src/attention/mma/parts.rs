//! The parts of a row's softmax, which one plane adds up with a lane for each quad.
//!
//! In shared memory they are laid out as [partial results](crate::attention::work::partial_quads) are, `[planes, rows]`.

use super::exp::exp;
use super::lanes::{fragment_row, is_first_of_row, lane_at_end, own_row, row_sum, shuffle};
use super::softmax::Softmax;
use super::{is_doubled, own_rows, sums_per_block, value_run};
use crate::Geometry;
use crate::async_copy::Words;
use crate::attention::blueprint::Blueprint;
use crate::attention::work::partial_quads;
use crate::attention::{MASKED, NO_LOGIT};
use crate::common::Quad;
use cubecl::prelude::*;

/// Those of one plane's rows.
pub(super) fn quads(blueprint: Blueprint) -> usize {
    blueprint.rows * partial_quads(blueprint.spec)
}

/// Writes this plane's, as the `index`th.
#[cube]
pub(super) fn write(
    parts: &mut [Words],
    index: usize,
    softmax: &Softmax,
    #[comptime] blueprint: Blueprint,
) {
    let (spec, run) = comptime!((blueprint.spec, value_run(blueprint).pairs / 2));
    #[unroll]
    for row in 0..comptime!(own_rows(blueprint)) {
        let first = index * comptime!(quads(blueprint))
            + own_row(row, blueprint) * comptime!(partial_quads(spec));
        let mut stats = Quad::new(row_sum(softmax.totals[row], blueprint));
        stats.insert(0usize, softmax.reference[row]);
        if comptime!(spec.has_centres()) {
            stats.insert(2usize, row_sum(softmax.centres[row], blueprint));
        }
        if is_first_of_row(blueprint) {
            parts[first + comptime!(spec.values.quads())] = Words::reinterpret(stats);
        }
        #[unroll]
        for quad in 0..run {
            let mut sums = Quad::empty();
            #[unroll]
            for within in 0..4usize {
                let channel = comptime!(4 * quad + within);
                let (index, half) = comptime!(if is_doubled(blueprint) {
                    (channel / 2, channel % 2)
                } else {
                    (row / 2 * sums_per_block(blueprint) + channel, row % 2)
                });
                sums.insert(within, softmax.sums[index].extract(half));
            }
            parts[first + fragment_row(comptime!(blueprint.geometry)) * run + quad] =
                Words::reinterpret(sums);
        }
    }
}

/// The sum of some parts. Each lane has a quad of the values, and all have the rest.
#[derive(CubeType)]
pub(super) struct Sum {
    pub reference: f32,
    pub total: f32,
    pub values: Quad,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Sum {
    pub fn new(#[comptime] blueprint: Blueprint) -> Sum {
        let mut sum = Sum {
            reference: f32::new(0.0f32),
            total: f32::new(0.0f32),
            values: Quad::new(0.0f32),
            blueprint,
        };
        sum.clear();
        sum
    }

    pub fn clear(&mut self) {
        self.reference = NO_LOGIT;
        self.total = 0.0f32;
        self.values = Quad::new(0.0f32);
    }

    /// Adds up to a `batch`, which is a power of two, of the `count` parts that are `stride` apart from quad `first`.
    pub fn add<T: Scalar>(
        &mut self,
        parts: &[Vector<T, Const<4>>],
        first: usize,
        count: usize,
        #[comptime] stride: usize,
        #[comptime] batch: usize,
    ) {
        let (spec, geometry) = comptime!((self.blueprint.spec, self.blueprint.geometry));
        let lane = lane_at_end(comptime!(self.blueprint)) as usize;
        let (own, columns) = (lane % batch, comptime!(spec.values.quads()));
        let stats = Quad::reinterpret(parts[first + min(own, count - 1) * stride + columns]);
        let mut loaded = Array::<Quad>::new(batch);
        #[unroll]
        for index in 0..batch {
            loaded[index] = Quad::reinterpret(
                parts[first + min(index, count - 1) * stride + UNIT_POS_X as usize % columns],
            );
        }

        let logit = select(own < count, stats.extract(0usize), MASKED);
        let mut reference = max(self.reference, logit);
        #[unroll]
        for bit in 0..comptime!(batch.ilog2()) {
            reference = max(
                reference,
                shuffle::<f32>(reference, UNIT_POS_X ^ comptime!(1u32 << bit), geometry),
            );
        }
        let (kept, weight) =
            (exp(self.reference - reference, geometry), exp(logit - reference, geometry));
        let mut values = self.values * Quad::new(kept);
        if comptime!(spec.has_centres()) {
            values += Quad::new(batch_sum(weight * stats.extract(2usize), batch, geometry));
        }
        #[unroll]
        for index in 0..batch {
            values = fma(
                loaded[index],
                Quad::new(shuffle::<f32>(weight, comptime!(index as u32).runtime(), geometry)),
                values,
            );
        }
        self.total = self.total * kept + batch_sum(weight * stats.extract(1usize), batch, geometry);
        self.reference = reference;
        self.values = values;
    }

    /// Writes it as the partial result at quad `first`. Any centres are in its values by now.
    pub fn write(&self, partials: &mut [Quad], first: usize) {
        let columns = comptime!(self.blueprint.spec.values.quads());
        if (UNIT_POS_X as usize) < columns {
            partials[first + UNIT_POS_X as usize] = self.values;
        }
        if UNIT_POS_X == 0 {
            let mut stats = Quad::new(0.0f32);
            stats.insert(0usize, self.reference);
            stats.insert(1usize, self.total);
            partials[first + columns] = stats;
        }
    }
}

#[cube]
fn batch_sum(own: f32, #[comptime] batch: usize, #[comptime] geometry: Geometry) -> f32 {
    let mut sum = own;
    #[unroll]
    for bit in 0..comptime!(batch.ilog2()) {
        sum += shuffle::<f32>(sum, UNIT_POS_X ^ comptime!(1u32 << bit), geometry);
    }
    sum
}
