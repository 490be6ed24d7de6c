//! Each query's logits for the key offsets and directions of the pages ahead, as one more matrix product.
//!
//! They can be far larger than the scores, so nothing may be rounded. An offset is bf16 as it is,
//! and a query is the sum of up to three.

use crate::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::lanes::{fragment_column, fragment_row, own_row};
use crate::attention::mma::products::accumulate;
use crate::attention::mma::tables::{Operand, bf16_operand};
use crate::attention::mma::{Results, blocks, planes};
use crate::attention::work::{Call, Work};
use crate::common::bits::{high_bf16, low_bf16};
use crate::common::rotation::SEGMENT_QUADS;
use crate::common::tokens::{Strided, block_start};
use crate::common::{Quad, opaque};
use cubecl::ir::FloatKind;
use cubecl::prelude::*;
use half::bf16;

/// Vectors whose logits are computed at once, a group to a product: some pages' offsets, and then any
/// directions.
const VECTORS: usize = 32;

/// The bf16 values that add up to any one of this type.
pub(super) fn terms(element: ElemType) -> usize {
    match element {
        ElemType::Float(FloatKind::BF16) => 1,
        ElemType::Float(FloatKind::F16) => 2,
        _ => 3,
    }
}

fn pages_at_once(blueprint: Blueprint) -> usize {
    VECTORS / blueprint.spec.page_vectors().max(1)
}

pub(super) fn floats(blueprint: Blueprint) -> usize {
    planes(blueprint) * VECTORS * blueprint.rows
}

#[derive(CubeType)]
pub(super) struct OffsetLogits {
    /// `[planes, VECTORS, rows]`.
    logits: Shared<[f32]>,
    /// The page after the last that they are of, or zero at first.
    end_page: u32,
    #[cube(comptime)]
    terms: usize,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl OffsetLogits {
    pub fn new(#[comptime] terms: usize, #[comptime] blueprint: Blueprint) -> OffsetLogits {
        OffsetLogits {
            logits: Shared::<[f32]>::new_slice(comptime!(floats(blueprint))),
            end_page: 0u32,
            terms,
            blueprint,
        }
    }

    /// Makes sure of those of the positions from `start` up to `stop`, which only ever rise.
    pub fn cover<E: Float, N: Size, K: Size>(
        &mut self,
        queries: &Strided<E, N>,
        pool: &[Vector<u32, K>],
        call: &Call,
        work: &Work,
        start: u32,
        stop: u32,
    ) {
        let format = comptime!(self.blueprint.spec.format());
        let page_tokens = comptime!(format.page_tokens() as u32);
        if comptime!(format.has_key_offsets()) {
            if (stop - 1) / page_tokens >= self.end_page {
                self.compute(queries, pool, call, work, start);
                self.end_page =
                    start / page_tokens + comptime!(pages_at_once(self.blueprint) as u32);
            }
        }
    }

    /// Computes those of the pages from the one that holds `position`.
    fn compute<E: Float, N: Size, K: Size>(
        &mut self,
        queries: &Strided<E, N>,
        pool: &[Vector<u32, K>],
        call: &Call,
        work: &Work,
        position: u32,
    ) {
        let blueprint = comptime!(self.blueprint);
        let layout = comptime!(blueprint.spec.layout);
        let geometry = comptime!(blueprint.geometry);
        let (rows, groups) = comptime!((geometry.rows(), VECTORS / geometry.rows()));
        let width = K::value();
        let mut starts = Array::<usize>::new(groups);
        #[unroll]
        for group in 0..groups {
            let (vector, first) = comptime!((
                rows * group / pages_at_once(blueprint),
                rows * group % pages_at_once(blueprint)
            ));
            let ahead = (first + fragment_row(geometry)) * comptime!(layout.page_tokens());
            let id = call.descriptor.page(work.stream, position as usize + ahead, layout);
            starts[group] = block_start(id, work.stream, layout)
                + comptime!(layout.offset_start() + vector * layout.offset_words());
        }
        sync_plane();
        // Unrolled, these loops would have their addresses kept in the hot loop's registers.
        for fragment in 0..opaque(comptime!(blueprint.rows / 16)) {
            let row = 16 * fragment + fragment_row(geometry);
            let mut sums = Array::<Results>::new(comptime!(2 * groups));
            #[unroll]
            for index in 0..comptime!(2 * groups) {
                sums[index] = Results::new(0.0f32);
            }
            // The time is in the number of loads, so a lane takes two quads at once.
            for segment in 0..opaque(comptime!(layout.keys().segments())) {
                let quad = SEGMENT_QUADS * segment + 2 * fragment_column(geometry);
                let mut words = Array::<u32>::new(comptime!(4 * groups));
                #[unroll]
                for load in 0..comptime!(4 * groups / width) {
                    let (group, word) = comptime!((load * width / 4, load * width % 4));
                    let vector = pool[(starts[group] + 2 * quad + word) / width];
                    #[unroll]
                    for within in 0..width {
                        words[load * width + within] = vector.extract(within);
                    }
                }
                #[unroll]
                for step in 0..2usize {
                    let mut rest = Array::<Quad>::new(comptime!(16 / rows));
                    #[unroll]
                    for index in 0..comptime!(16 / rows) {
                        rest[index] =
                            work.query(queries, call, row + index * rows, quad + step, layout);
                    }
                    #[unroll]
                    for _ in 0..comptime!(self.terms) {
                        let term = take_term(&mut rest, geometry);
                        #[unroll]
                        for group in 0..groups {
                            let mut offset = Array::<Operand<bf16>>::new(2usize);
                            offset[0] = Operand::<bf16>::reinterpret(words[4 * group + 2 * step]);
                            offset[1] =
                                Operand::<bf16>::reinterpret(words[4 * group + 2 * step + 1]);
                            accumulate(&term, &offset, &mut sums, comptime!(2 * group), geometry);
                        }
                    }
                }
            }
            #[unroll]
            for index in 0..comptime!(4 * groups) {
                let at = if comptime!(geometry.is_mfma()) {
                    let query =
                        16 * fragment + 4 * fragment_column(geometry) + comptime!(index % 4);
                    self.index_of(comptime!(index / 4 * 16) + fragment_row(geometry), query)
                } else {
                    let vector =
                        comptime!(index / 4 * 8 + index % 2) + 2 * fragment_column(geometry);
                    self.index_of(vector, row + comptime!(index / 2 % 2 * 8))
                };
                self.logits[at] = sums[index / 2].extract(comptime!(index % 2)) * call.scale;
            }
        }
        sync_plane();
    }

    /// At a position that is covered, for the lane's own row in each block: the offset's logits, and then
    /// the direction's.
    pub fn at(&self, position: u32) -> Array<f32> {
        let blueprint = comptime!(self.blueprint);
        let page = position / comptime!(blueprint.spec.layout.page_tokens() as u32) - self.end_page;
        let (blocks, pages) = comptime!((blocks(blueprint), pages_at_once(blueprint)));
        let mut logits = Array::<f32>::new(comptime!(2 * blocks));
        #[unroll]
        for index in 0..comptime!(2 * blocks) {
            logits[index] = if comptime!(index / blocks < blueprint.spec.page_vectors()) {
                let vector = comptime!(index / blocks * pages) + page as usize % pages;
                self.logits[self.index_of(vector, own_row(comptime!(index % blocks), blueprint))]
            } else {
                f32::new(0.0f32)
            };
        }
        logits
    }

    fn index_of(&self, vector: usize, row: usize) -> usize {
        (UNIT_POS_Y as usize * VECTORS + vector) * comptime!(self.blueprint.rows) + row
    }
}

/// The A operand nearest to a quad of each of a lane's rows, which keep what is left of them.
#[cube]
fn take_term(rows: &mut Array<Quad>, #[comptime] geometry: Geometry) -> Array<Operand<bf16>> {
    let count = rows.len();
    let mut term = Array::<Operand<bf16>>::new(comptime!(2 * count));
    #[unroll]
    for register in 0..comptime!(2 * count) {
        let first = comptime!(register / count * 2);
        let mut rest = rows[register % count];
        term[register] =
            bf16_operand(rest.extract(first), rest.extract(comptime!(first + 1)), geometry);
        let taken = u32::reinterpret(term[register]);
        rest.insert(first, rest.extract(first) - low_bf16(taken));
        rest.insert(comptime!(first + 1), rest.extract(comptime!(first + 1)) - high_bf16(taken));
        rows[register % count] = rest;
    }
    term
}
