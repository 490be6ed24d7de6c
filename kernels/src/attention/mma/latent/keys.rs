//! A plane's own tile of a round, and its scores.

use super::queries::Queries;
use super::{SLICE, of_latent, of_rope, slices, words_of};
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::scores::{QueryOperands, scores};
use crate::attention::mma::scores_per_row;
use crate::attention::mma::tables::Tables;
use crate::attention::mma::tile::Tile;
use crate::common::bits::high_bf16;
use cubecl::prelude::*;

#[derive(CubeType)]
pub(super) struct Keys {
    /// It has the tokens' scales too.
    pub rope: Tile,
    pub slices: Sequence<Tile>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Keys {
    pub fn new(#[comptime] blueprint: Blueprint) -> Keys {
        let mut tiles = Sequence::<Tile>::new();
        #[unroll]
        for _ in 0..comptime!(slices(blueprint)) {
            tiles.push(Tile::new(comptime!(of_latent(blueprint))));
        }
        Keys { rope: Tile::new(comptime!(of_rope(blueprint))), slices: tiles, blueprint }
    }

    /// Starts loading the tile at `first_row` of a block.
    pub fn load<R: Size, K: Size>(
        &mut self,
        rope_codes: &[Vector<u32, R>],
        key_codes: &[Vector<u32, K>],
        pool: &[u32],
        block: usize,
        first_row: u32,
    ) {
        self.rope.load_keys(rope_codes, pool, block, first_row);
        #[unroll]
        for slice in 0..comptime!(slices(self.blueprint)) {
            let first = block + comptime!(words_of(slice * SLICE, self.blueprint));
            self.slices.index_mut(slice).load_key_codes(key_codes, first, first_row);
        }
    }

    pub fn rope_scores(&self, queries: &QueryOperands, tables: &Tables) -> Array<f32> {
        scores(&self.rope, queries, tables, comptime!(of_rope(self.blueprint)))
    }

    pub fn add_latent_scores(
        &self,
        queries: &Queries,
        tables: &Tables,
        scales: &Array<u32>,
        logits: &mut Array<f32>,
    ) {
        let count = comptime!(scores_per_row(self.blueprint));
        let sliced = comptime!(of_latent(self.blueprint));
        let mut sums = scores(self.slices.index(0usize), &queries.of_slice(0usize), tables, sliced);
        #[unroll]
        for slice in 1..comptime!(slices(self.blueprint)) {
            let own = scores(self.slices.index(slice), &queries.of_slice(slice), tables, sliced);
            #[unroll]
            for index in 0..own.len() {
                sums[index] += own[index];
            }
        }
        #[unroll]
        for index in 0..sums.len() {
            logits[index] +=
                sums[index] * queries.factors[index / count] * high_bf16(scales[index % count]);
        }
    }
}
