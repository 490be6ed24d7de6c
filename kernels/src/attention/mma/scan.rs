//! A plane's pass over its span of codes, in the register routine.

use super::lanes::own_row;
use super::offsets::Offsets;
use super::scores::{self, QueryOperands};
use super::softmax::Softmax;
use super::spans::Division;
use super::tables::Tables;
use super::tile::Tile;
use super::walk::PageWalk;
use super::{fma, own_rows, pass_tokens, rotation, spans, values};
use crate::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::attention::queries::{SharedQueries, load_balance};
use crate::attention::sparse::SinkLogits;
use crate::attention::work::{Call, Span, Work};
use crate::common::tokens::Strided;
use cubecl::prelude::*;

/// What a cube's planes share.
#[derive(CubeType)]
pub(super) struct Operands<E: Float> {
    pub tables: Tables,
    queries: SharedQueries,
    balance: Array<E>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl<E: Float> Operands<E> {
    /// Starts loading them. The tables go to `words`.
    pub fn load(
        queries: &Strided<E, Const<1>>,
        constants: &[u32],
        exact: &[E],
        call: &Call,
        work: &Work,
        words: Shared<[u32]>,
        #[comptime] blueprint: Blueprint,
    ) -> Operands<E> {
        let tables = Tables::load(constants, words, blueprint);
        let queries = SharedQueries::load(queries, constants, call, work, blueprint);
        Operands::<E> {
            tables,
            queries,
            balance: load_balance::<E>(exact, work, blueprint),
            blueprint,
        }
    }

    /// Puts them in place. It ends with a barrier.
    pub fn prepare(&mut self, constants: &[u32]) {
        self.tables.fill(constants);
        rotation::rotate_queries::<E>(&mut self.queries, &self.balance, comptime!(self.blueprint));
        if comptime!(self.blueprint.geometry == Geometry::Fma) {
            self.queries.interleave(4usize);
        }
    }
}

#[derive(CubeType)]
pub(super) struct Scan {
    coded: Span,
    span: Span,
    walk: PageWalk,
    next: Tile,
    offsets: Offsets,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Scan {
    /// Starts loading the first tile, which an empty span never uses.
    pub fn start<K: Size, V: Size>(
        key_codes: &[Vector<u32, K>],
        value_codes: &[Vector<u32, V>],
        pool: &[u32],
        call: &Call,
        work: &Work,
        #[comptime] division: Division,
        #[comptime] blueprint: Blueprint,
    ) -> Scan {
        let coded = spans::coded(call, work, blueprint);
        let span = spans::own(call, work, &coded, division, blueprint);
        let walk = PageWalk::new(&call.descriptor, work.stream, span.start, blueprint);
        let first_row = span.start % comptime!(blueprint.spec.layout.page_tokens() as u32);
        let mut next = Tile::new(blueprint);
        let mut offsets = Offsets::new(blueprint);
        next.load_keys(key_codes, pool, walk.block, first_row);
        if comptime!(!blueprint.sparse && blueprint.geometry != Geometry::Fma) {
            next.load_values(value_codes, walk.block, first_row);
        }
        offsets.load(pool, walk.block);
        Scan { coded, span, walk, next, offsets, blueprint }
    }

    /// Adds the span to `softmax`.
    pub fn run<E: Float, K: Size, V: Size>(
        &mut self,
        key_codes: &[Vector<u32, K>],
        value_codes: &[Vector<u32, V>],
        pool: &[u32],
        exact: &[E],
        call: &Call,
        work: &Work,
        operands: &Operands<E>,
        sparse: ComptimeOption<f32>,
        softmax: &mut Softmax,
    ) {
        let blueprint = comptime!(self.blueprint);
        let (page_tokens, tokens) =
            comptime!((blueprint.spec.layout.page_tokens() as u32, blueprint.tile_tokens as u32));
        let query_operands = QueryOperands::new(&operands.queries.rotated, blueprint);

        // With sparse values, a tile's are loaded once its logits call for them, and added in the next step.
        let mut negligible = f32::new(0.0f32);
        let mut owes_values = false.runtime();
        let mut weights = softmax.no_weights();
        #[comptime]
        if let ComptimeOption::Some(threshold) = sparse {
            let sinks = SinkLogits::new::<E>(exact, &operands.queries.plain, work, blueprint);
            #[unroll]
            for row in 0..comptime!(own_rows(blueprint)) {
                softmax.reference[row] = sinks.largest(call, own_row(row, blueprint));
            }
            negligible = threshold;
        }

        // An NVIDIA plane cannot wait for one of its loads without waiting for all. So it takes a whole
        // tile, and at once starts every load of the next.
        for first in
            range_stepped(self.span.start, self.span.stop, comptime!(pass_tokens(blueprint) as u32))
        {
            #[unroll]
            for turn in 0..comptime!(pass_tokens(blueprint) as u32 / tokens) {
                let start = first + comptime!(turn * tokens);
                let mut tile = self.next.take();
                // Without `mut`, CubeCL makes this another name for the field, which `advance` changes.
                #[allow(unused_mut)]
                let mut block = self.walk.block;
                // The last tile is loaded again, since a branch here would cost a second copy of the tile.
                let ahead = min(start + tokens, self.span.stop - tokens);
                let ends_page = comptime!((turn + 1) * tokens == pass_tokens(blueprint) as u32)
                    && ahead % page_tokens == 0
                    && ahead != start;
                if ends_page {
                    self.walk.advance(&call.descriptor, ahead);
                }
                let mut next_block = self.walk.block;
                if comptime!(blueprint.geometry == Geometry::Mma && turn == 1) {
                    // Within a pass, `ptxas` would start some loads before the wait for this tile, which then waits for those too.
                    next_block = tile.once_arrived(next_block);
                }
                if comptime!(blueprint.geometry == Geometry::Fma) {
                    if comptime!(!blueprint.sparse) {
                        tile.load_values(value_codes, block, start % page_tokens);
                    }
                } else {
                    self.next.load_keys(key_codes, pool, next_block, ahead % page_tokens);
                    if comptime!(!blueprint.sparse) {
                        self.next.load_values(value_codes, next_block, ahead % page_tokens);
                    }
                }
                if comptime!(blueprint.geometry.is_mfma()) {
                    // AMD's scheduler would put the loads off, to save registers.
                    sync_plane();
                }
                // These branches keep NVIDIA's from doing the same.
                if comptime!(turn == 0) && (start == self.span.start || start % page_tokens == 0) {
                    self.offsets.update_logits(&operands.queries.plain);
                }
                if ends_page {
                    self.offsets.load(pool, next_block);
                }

                let mut scores = if comptime!(blueprint.geometry == Geometry::Fma) {
                    fma::scores(&tile, &operands.queries.rotated, &operands.tables, blueprint)
                } else {
                    scores::scores(&tile, &query_operands, &operands.tables, blueprint)
                };
                let scales = tile.scales_by_score(start, self.coded.start, self.coded.stop);
                // Its arithmetic is long enough to load each side beside the other, which saves the registers of a tile.
                if comptime!(blueprint.geometry == Geometry::Fma) {
                    self.next.load_keys(key_codes, pool, self.walk.block, ahead % page_tokens);
                }
                softmax.add_page_terms(&mut scores, &scales, &self.offsets.logits);
                softmax.cap_and_mask(call, &mut scores, start);
                if comptime!(blueprint.sparse) {
                    let is_needed = !softmax.is_all_under(&scores, negligible);
                    if is_needed {
                        self.next.load_values(value_codes, block, start % page_tokens);
                    }
                    if owes_values {
                        values::add_values(
                            &tile,
                            &weights,
                            &operands.tables,
                            &mut softmax.sums,
                            blueprint,
                        );
                    }
                    owes_values = is_needed;
                    softmax.admit(&scores);
                    softmax.weigh(&scores, &scales, &mut weights);
                } else {
                    softmax.admit(&scores);
                    softmax.weigh(&scores, &scales, &mut weights);
                    values::add_values(
                        &tile,
                        &weights,
                        &operands.tables,
                        &mut softmax.sums,
                        blueprint,
                    );
                }
            }
        }
        if comptime!(blueprint.sparse) {
            if owes_values {
                values::add_values(
                    &self.next,
                    &weights,
                    &operands.tables,
                    &mut softmax.sums,
                    blueprint,
                );
            }
        }
    }
}
