//! From a tile's scores to the exponents of its weights.
//!
//! Weights are f16 too: in bf16, values that cancel put an output over 1% off. To keep them in its range, the sums count in the
//! unit of the largest values so far, and a tile of smaller ones has that much smaller weights.

use super::fragments::{plane_row, power_of_two, result_of};
use super::offsets::OffsetLogits;
use super::slab::Tiles;
use super::softmax::Softmax;
use super::tiling::Tiling;
use crate::async_copy::Words;
use crate::attention::MASKED;
use crate::attention::mma::Results;
use crate::attention::mma::lanes::fragment_column;
use crate::attention::work::{Call, Work};
use crate::common::tokens::Strided;
use cubecl::prelude::*;
use turboquant_core::Side;

/// The base-2 logarithm of the weight of a logit at its row's reference, and the most that any may have.
const LIFT: u32 = 9;
const CEILING: f32 = 15.9;
/// Values this many halvings under the sums' unit have no weight in f16.
const DEEPEST: u32 = 64;

/// For each of the lane's rows, a logit is `score × factor + offset`.
#[derive(CubeType)]
pub(super) struct Logits {
    of_queries: Array<f32>,
    of_pages: OffsetLogits,
    next_divisors: u32,
    /// The biased exponent of this tile's values, and of the sums' unit.
    of_values: u32,
    of_sums: u32,
    factors: Array<f32>,
    offsets: Array<f32>,
    start: u32,
    /// Every row of the plane reads every position between these two.
    common_begin: u32,
    common_end: u32,
    #[cube(comptime)]
    tiling: Tiling,
}

#[cube]
impl Logits {
    /// `of_queries` has the factor on each of the lane's rows.
    pub fn new(
        of_queries: Array<f32>,
        staged: &[Words],
        tiles: &Tiles,
        call: &Call,
        work: &Work,
        #[comptime] tiling: Tiling,
    ) -> Logits {
        let layout = comptime!(tiling.tile.spec.layout);
        Logits {
            of_queries,
            of_pages: OffsetLogits::new(tiling),
            next_divisors: tiles.divisors(staged, 0usize),
            of_values: 0u32,
            of_sums: 1u32,
            factors: Array::new(comptime!(tiling.own_rows())),
            offsets: Array::new(comptime!(tiling.own_rows())),
            start: 0u32,
            common_begin: work.coded_start(call, comptime!(16 * tiling.blocks - 1), layout),
            common_end: work.coded_end(call, 0usize, layout),
            tiling,
        }
    }

    /// Moves on to the next `tile`.
    pub fn advance<E: Float, N: Size>(
        &mut self,
        queries: &Strided<E, N>,
        pool: &[Vector<u32, Const<2>>],
        staged: &[Words],
        tiles: &Tiles,
        call: &Call,
        work: &Work,
        tile: usize,
    ) {
        self.start = tiles.position(tile);
        self.of_pages.cover(queries, pool, call, work, self.start);
        let offsets = self.of_pages.at(self.start);
        #[unroll]
        for row in 0..comptime!(self.tiling.own_rows()) {
            self.factors[row] =
                self.of_queries[row] * f32::reinterpret(self.next_divisors & 0xffff_ff00u32);
            self.offsets[row] = offsets[row];
        }
        self.of_values = self.next_divisors & 0xffu32;
        self.next_divisors = tiles.divisors(staged, tile + 1);
    }

    /// Turns the scores into their weights, and counts those. A warpgroup's sums are still busy, so it returns whether
    /// their [`Softmax::rescale`] must follow.
    ///
    /// Most tiles need no mask, no new reference and no new unit, and then a score is one multiply-add from its exponent.
    pub fn weigh(
        &mut self,
        call: &Call,
        work: &Work,
        scores: &mut Array<Results>,
        softmax: &mut Softmax,
    ) -> bool {
        let of_sums = max(self.of_sums, self.of_values);
        let depth = min(of_sums - self.of_values, DEEPEST);
        let lift = comptime!(LIFT as f32) - depth as f32;
        let mut exponents = softmax.exponents(&self.factors, &self.offsets, lift);
        let mut is_plain = false.runtime();
        if comptime!(!self.tiling.has_soft_cap) {
            let is_read = self.start >= self.common_begin
                && self.start + comptime!(self.tiling.tile.tokens as u32) <= self.common_end;
            is_plain = softmax.is_under(&*scores, &exponents, CEILING - depth as f32)
                && is_read
                && of_sums == self.of_sums;
        }
        if !is_plain {
            self.apply(call, work, scores);
            softmax.admit(scores);
            softmax.shrink(power_of_two(127u32 - min(of_sums - self.of_sums, 127u32)));
            self.of_sums = of_sums;
            exponents.reset(lift);
            if comptime!(!self.tiling.tile.by_warpgroups) {
                softmax.rescale();
            }
        }
        softmax.weigh(scores, &exponents, power_of_two(depth + comptime!(127 - LIFT)));
        !is_plain
    }

    /// Takes the sums out of their unit, after the last tile.
    pub fn end(&self, softmax: &mut Softmax) {
        let unit = Results::new(power_of_two(self.of_sums));
        #[unroll]
        for index in 0..softmax.sums.len() {
            softmax.sums[index] =
                softmax.sums[index] * Results::new(comptime!(1.0 / (1 << LIFT) as f32)) * unit;
        }
    }

    /// Gives the scores their factors, offsets, cap and masks.
    fn apply(&self, call: &Call, work: &Work, scores: &mut Array<Results>) {
        let shape = comptime!(self.tiling.tile);
        let (layout, geometry, groups) =
            comptime!((shape.spec.layout, shape.geometry, shape.groups(Side::Keys)));
        let own = self.start + 4 * fragment_column(geometry) as u32;
        #[unroll]
        for row in 0..comptime!(self.tiling.own_rows()) {
            let begin = work.coded_start(call, plane_row(row, geometry), layout);
            let read = max(work.coded_end(call, plane_row(row, geometry), layout), begin) - begin;
            let (first, factor, offset) = (own - begin, self.factors[row], self.offsets[row]);
            #[unroll]
            for index in 0..comptime!(2 * groups) {
                let at = comptime!(result_of(geometry, groups, row, index / 2, index % 2));
                let mut pair = scores[at];
                #[unroll]
                for within in 0..2usize {
                    let is_read =
                        first + comptime!((index / 2 * 16 + index % 2 * 2 + within) as u32) < read;
                    pair.insert(
                        within,
                        select(
                            is_read,
                            call.capped(fma(pair.extract(within), factor, offset)),
                            MASKED,
                        ),
                    );
                }
                scores[at] = pair;
            }
        }
    }
}
