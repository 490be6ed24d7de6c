//! Each query's logits for the key offsets of the pages ahead, as one more matrix product.
//!
//! They can be far larger than the scores, so nothing may be rounded.

use super::fragments::{other_of_half, plane_row, quad_of_half, result_of};
use super::queries::exact_fragment;
use super::tiling::{OFFSET_PAGES, Tiling};
use crate::attention::mma::lanes::fragment_column;
use crate::attention::mma::products::{add_exact_product, terms_in, zeros};
use crate::attention::work::{Call, Work};
use crate::common::operands::Operand;
use crate::common::tokens::{Strided, block_start};
use cubecl::prelude::*;
use half::bf16;
use turboquant_core::Side;

const GROUPS: usize = OFFSET_PAGES / 16;

#[derive(CubeType)]
pub(super) struct OffsetLogits {
    /// `[planes, OFFSET_PAGES, rows]`.
    logits: Shared<[f32]>,
    /// The page after the last that they are of, or zero at first.
    end_page: u32,
    #[cube(comptime)]
    tiling: Tiling,
}

#[cube]
impl OffsetLogits {
    pub fn new(#[comptime] tiling: Tiling) -> OffsetLogits {
        OffsetLogits {
            logits: Shared::<[f32]>::new_slice(comptime!(tiling.offset_floats())),
            end_page: 0u32,
            tiling,
        }
    }

    /// Makes sure of those of a position, which only ever rises.
    pub fn cover<E: Float, N: Size>(
        &mut self,
        queries: &Strided<E, N>,
        pool: &[Vector<u32, Const<2>>],
        call: &Call,
        work: &Work,
        position: u32,
    ) {
        let format = comptime!(self.tiling.tile.spec.format());
        let page = position / comptime!(format.page_tokens() as u32);
        if comptime!(format.has_key_offsets()) {
            if page >= self.end_page {
                // This is zero, but keeps the addresses of the queries out of the hot loop's registers.
                let work = work.skip_rows(position & CUBE_POS_Z);
                self.compute(queries, pool, call, &work, position);
                self.end_page = page + comptime!(OFFSET_PAGES as u32);
            }
        }
    }

    /// Computes those of the pages from the one that holds `position`.
    fn compute<E: Float, N: Size>(
        &mut self,
        queries: &Strided<E, N>,
        pool: &[Vector<u32, Const<2>>],
        call: &Call,
        work: &Work,
        position: u32,
    ) {
        let tiling = comptime!(self.tiling);
        let (layout, geometry) = comptime!((tiling.tile.spec.layout, tiling.tile.geometry));
        let mut starts = Array::<usize>::new(2 * GROUPS);
        #[unroll]
        for index in 0..comptime!(2 * GROUPS) {
            let ahead = comptime!(index / 2 * 16) + other_of_half(comptime!(index % 2), geometry);
            let id = call.descriptor.page(
                work.stream,
                position as usize + ahead * comptime!(layout.page_tokens()),
                layout,
            );
            starts[index] =
                (block_start(id, work.stream, layout) + comptime!(layout.offset_start())) / 2;
        }
        let mut logits = zeros(comptime!(2 * GROUPS * tiling.own_rows()));
        // Unrolled, all loads start at once. With several terms to a query, that would take too long to compile.
        let element = elem_type_of::<E>();
        #[unroll(terms_in(element) == 1)]
        for step in 0..comptime!(tiling.tile.steps(Side::Keys)) {
            let mut offsets = Sequence::<Array<Operand<bf16>>>::new();
            #[unroll]
            for group in 0..GROUPS {
                let mut fragment = Array::<Operand<bf16>>::new(4usize);
                #[unroll]
                for half in 0..2usize {
                    let words = pool[starts[2 * group + half] + quad_of_half(step, half, geometry)];
                    fragment[2 * half] = Operand::<bf16>::reinterpret(words.extract(0usize));
                    fragment[2 * half + 1] = Operand::<bf16>::reinterpret(words.extract(1usize));
                }
                offsets.push(fragment);
            }
            #[unroll]
            for block in 0..comptime!(tiling.blocks) {
                let rows = exact_fragment(queries, call, work, block, step, tiling);
                #[unroll]
                for group in 0..GROUPS {
                    let first = comptime!(result_of(
                        geometry,
                        GROUPS,
                        block * geometry.own_rows(),
                        group,
                        0
                    ));
                    add_exact_product(&rows, offsets.index(group), &mut logits, first, geometry);
                }
            }
        }
        sync_plane();
        #[unroll]
        for row in 0..comptime!(tiling.own_rows()) {
            #[unroll]
            for index in 0..comptime!(4 * GROUPS) {
                let page = comptime!(index / 4 * 16 + index % 4) + 4 * fragment_column(geometry);
                let pair =
                    logits[comptime!(result_of(geometry, GROUPS, row, index / 4, index / 2 % 2))];
                let at = self.index_of(page, row);
                self.logits[at] = pair.extract(comptime!(index % 2)) * call.scale;
            }
        }
        sync_plane();
    }

    /// At a position that is covered, for each of the lane's rows.
    pub fn at(&self, position: u32) -> Array<f32> {
        let format = comptime!(self.tiling.tile.spec.format());
        let page = (position / comptime!(format.page_tokens() as u32) - self.end_page) as usize
            % OFFSET_PAGES;
        let mut logits = Array::<f32>::new(comptime!(self.tiling.own_rows()));
        #[unroll]
        for row in 0..comptime!(self.tiling.own_rows()) {
            logits[row] = if comptime!(format.has_key_offsets()) {
                self.logits[self.index_of(page, row)]
            } else {
                f32::new(0.0f32)
            };
        }
        logits
    }

    fn index_of(&self, page: usize, #[comptime] row: usize) -> usize {
        (UNIT_POS_Y as usize * OFFSET_PAGES + page) * comptime!(16 * self.tiling.blocks)
            + plane_row(row, comptime!(self.tiling.tile.geometry))
    }
}
