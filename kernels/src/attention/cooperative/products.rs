//! The two matrix products, and what has to pass through shared memory because a matrix is opaque.

use super::geometry::Geometry;
use super::matrix::{Left, Operands, Sums};
use super::stage::channel_at;
use crate::attention::work::{Call, Work};
use crate::common::is_within;
use cubecl::cmma::MatrixLayout;
use cubecl::prelude::*;
use turboquant_core::Side;

/// A plane's share of the products, in one block of rows.
#[derive(CubeType)]
pub(super) struct Products {
    queries: Sequence<Left>,
    sums: Sequence<Sums>,
    first_row: usize,
    /// Its place among the planes that have those rows.
    member: usize,
    #[cube(comptime)]
    geometry: Geometry,
}

#[cube]
impl Products {
    /// Takes the queries from where the keys will be.
    pub fn new<O: Numeric, W: Size>(
        tiles: &Operands<O, W>,
        #[comptime] geometry: Geometry,
    ) -> Products {
        let cores = comptime!(geometry.cores);
        let stride = comptime!(4 * geometry.stride(Side::Keys));
        let first_row =
            UNIT_POS_Y as usize % comptime!(geometry.row_blocks()) * comptime!(cores.edge);
        let member = UNIT_POS_Y as usize / comptime!(geometry.row_blocks());
        let first = first_row * stride + first_key_word(member, geometry);
        let mut queries = Sequence::<Left>::new();
        #[unroll]
        for block in 0..comptime!(geometry.own_key_blocks()) {
            queries.push(Left::load(
                tiles,
                first + comptime!(block * cores.edge / 2),
                stride,
                cores,
            ));
        }
        let mut sums = Sequence::<Sums>::new();
        #[unroll]
        for _ in 0..comptime!(geometry.own_value_blocks()) {
            sums.push(Sums::zero(cores));
        }
        Products { queries, sums, first_row, member, geometry }
    }

    /// The tile's scores, `[rows, key parts, tokens]`. They lack the keys' scales.
    pub fn score<O: Numeric, W: Size>(&self, tiles: &Operands<O, W>, scores: &mut Shared<[f32]>) {
        let geometry = comptime!(self.geometry);
        let edge = comptime!(geometry.cores.edge);
        let team = comptime!(geometry.team());
        let stride = comptime!(4 * geometry.stride(Side::Keys));
        let parts = comptime!(geometry.key_parts());
        let count = comptime!(parts * geometry.token_blocks());
        #[unroll]
        for pass in 0..comptime!(count.div_ceil(team)) {
            let matrix = comptime!(pass * team) + self.member;
            if is_within(matrix, count, team) {
                let first_token = matrix / parts * edge;
                let first = first_token * stride + first_key_word(self.member, geometry);
                let mut sums = Sums::zero(comptime!(geometry.cores));
                #[unroll]
                for block in 0..comptime!(geometry.own_key_blocks()) {
                    let start = first + comptime!(block * edge / 2);
                    sums.add_product(
                        self.queries.index(block),
                        tiles,
                        start,
                        stride,
                        MatrixLayout::ColMajor,
                    );
                }
                let row_stride = comptime!(geometry.score_stride());
                let column =
                    matrix % parts * comptime!(geometry.blueprint.tile_tokens) + first_token;
                sums.store(scores, self.first_row * row_stride + column, row_stride);
            }
        }
    }

    pub fn add_values<O: Numeric, W: Size, P: Size>(
        &mut self,
        weights: &Operands<O, P>,
        tiles: &Operands<O, W>,
    ) {
        let geometry = comptime!(self.geometry);
        let edge = comptime!(geometry.cores.edge);
        let stride = comptime!(4 * geometry.stride(Side::Values));
        let weight_stride = comptime!(geometry.weight_stride());
        #[unroll]
        for tokens in 0..comptime!(geometry.token_blocks()) {
            let first = self.first_row * weight_stride + comptime!(tokens * edge / 2);
            let left = Left::load(weights, first, weight_stride, comptime!(geometry.cores));
            #[unroll]
            for own in 0..comptime!(geometry.own_value_blocks()) {
                let block = comptime!(own * geometry.team()) + self.member;
                if is_within(
                    block,
                    comptime!(geometry.blocks(Side::Values)),
                    comptime!(geometry.team()),
                ) {
                    let start =
                        comptime!(4 * geometry.start(Side::Values) + tokens * edge * stride)
                            + block * comptime!(edge / 2);
                    self.sums.index_mut(own).add_product(
                        &left,
                        tiles,
                        start,
                        stride,
                        MatrixLayout::RowMajor,
                    );
                }
            }
        }
    }

    /// Multiplies each row's sums by its factor. It ends with a barrier.
    pub fn rescale(&mut self, factors: &Shared<[f32]>, scratch: &mut Shared<[f32]>) {
        let geometry = comptime!(self.geometry);
        let edge = comptime!(geometry.cores.edge);
        let start = UNIT_POS_Y as usize * comptime!(edge * edge);
        #[unroll]
        for own in 0..comptime!(geometry.own_value_blocks()) {
            self.sums.index(own).store(scratch, start, edge);
            sync_cube();
            for element in range_stepped(
                UNIT_POS_X as usize,
                comptime!(used_elements(geometry)),
                comptime!(geometry.cores.plane_width),
            ) {
                scratch[start + element] *= factors[self.first_row + element / edge];
            }
            sync_cube();
            self.sums.index_mut(own).load(&*scratch, start, edge);
            sync_cube();
        }
    }

    /// Stores each row's sums, times its factor.
    pub fn write(
        &self,
        factors: &Shared<[f32]>,
        scratch: &mut Shared<[f32]>,
        partials: &mut [f32],
        call: &Call,
        work: &Work,
    ) {
        let geometry = comptime!(self.geometry);
        let edge = comptime!(geometry.cores.edge);
        let start = UNIT_POS_Y as usize * comptime!(edge * edge);
        #[unroll]
        for own in 0..comptime!(geometry.own_value_blocks()) {
            let block = comptime!(own * geometry.team()) + self.member;
            self.sums.index(own).store(scratch, start, edge);
            sync_cube();
            for element in range_stepped(
                UNIT_POS_X as usize,
                comptime!(used_elements(geometry)),
                comptime!(geometry.cores.plane_width),
            ) {
                let row = self.first_row + element / edge;
                if block < comptime!(geometry.blocks(Side::Values)) && work.has_row(call, row) {
                    let channel = channel_at(block * edge + element % edge, geometry);
                    partials[work.partial_start(call, row, comptime!(geometry.blueprint.spec))
                        + channel] = scratch[start + element] * factors[row];
                }
            }
            sync_cube();
        }
    }
}

/// Where a plane's part of a key starts.
#[cube]
fn first_key_word(member: usize, #[comptime] geometry: Geometry) -> usize {
    member % comptime!(geometry.key_parts())
        * comptime!(geometry.own_key_blocks() * geometry.cores.edge / 2)
}

/// Those of a matrix that are in the plan's rows.
fn used_elements(geometry: Geometry) -> usize {
    geometry.blueprint.rows.min(geometry.cores.edge) * geometry.cores.edge
}
