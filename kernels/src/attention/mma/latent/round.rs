//! What the planes of a cube hand one another. A lane gets the weights that the same lane of another plane has made.

use super::queries::operand_words;
use super::{ROWS, SLICE, of_latent, of_rope, round_tokens, slices, words_of};
use crate::async_copy::Words;
use crate::attention::MASKED;
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::lanes::{
    fragment_column, fragment_row, is_first_of_row, own_row, row_max, row_sum,
};
use crate::attention::mma::softmax::Softmax;
use crate::attention::mma::tile::{Tile, token_of_row};
use crate::attention::mma::values::sum_of_channel;
use crate::attention::mma::{
    blocks, key_run, own_rows, planes, scores_per_row, sums_per_block, value_run,
};
use crate::attention::work::{Call, Work};
use crate::common::Quad;
use cubecl::prelude::*;

pub(super) fn stats(blueprint: Blueprint) -> usize {
    ROWS * planes(blueprint)
}

fn weight_words(blueprint: Blueprint) -> usize {
    blocks(blueprint) * blueprint.tile_tokens / 8
}

/// From one token's codes to the next among four, and from those four to the next. Neither the lanes that write a tile nor those
/// that read it then share a bank.
fn row_stride(blueprint: Blueprint) -> usize {
    (blueprint.spec.values.part.row_words() - 7).next_multiple_of(32) + 8
}

fn group_stride(blueprint: Blueprint) -> usize {
    4 * row_stride(blueprint) + 16
}

fn codes_start(blueprint: Blueprint) -> usize {
    operand_words(blueprint) + weight_words(blueprint).next_multiple_of(4) * blueprint.units
}

pub(super) fn words(blueprint: Blueprint) -> usize {
    codes_start(blueprint) + round_tokens(blueprint) / 4 * group_stride(blueprint)
}

#[derive(CubeType)]
pub(super) struct Exchange {
    /// After the queries: the weights, `[quads, planes, lanes]`, and the round's codes.
    words: Shared<[u32]>,
    /// `[rows, planes]`: the largest logits of a round, and at the end the totals.
    stats: Shared<[f32]>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Exchange {
    pub fn new(words: Shared<[u32]>, #[comptime] blueprint: Blueprint) -> Exchange {
        let stats = Shared::<[f32]>::new_slice(comptime!(stats(blueprint)));
        Exchange { words, stats, blueprint }
    }

    /// Those of this plane's tile, by slice.
    pub fn write_codes<K: Size>(&mut self, tiles: &Sequence<Tile>) {
        let blueprint = comptime!(self.blueprint);
        let (geometry, run) = comptime!((blueprint.geometry, key_run(of_latent(blueprint))));
        let token = UNIT_POS_Y as usize * comptime!(blueprint.tile_tokens) + token_of_row(geometry);
        let word = token / 4 * comptime!(group_stride(blueprint))
            + token % 4 * comptime!(row_stride(blueprint))
            + fragment_column(geometry) * comptime!(run.bits()) / 32;
        let codes = self.words.as_vectorized_mut().with_vector_size_mut::<K>();
        #[unroll]
        for slice in 0..comptime!(slices(blueprint)) {
            let start = comptime!(codes_start(blueprint) + words_of(slice * SLICE, blueprint));
            tiles.index(slice).write_key_runs(
                codes,
                word / comptime!(run.vector_words()) + comptime!(start / run.vector_words()),
                comptime!(geometry.rows() / 4 * group_stride(blueprint) / run.vector_words()),
            );
        }
    }

    /// This plane's channels of some plane's tile.
    pub fn values<V: Size>(&self, #[comptime] plane: usize) -> Tile {
        let (blueprint, own) = comptime!((self.blueprint, of_latent(self.blueprint)));
        let (geometry, run) = comptime!((blueprint.geometry, value_run(own)));
        let start = comptime!(
            codes_start(blueprint) + plane * blueprint.tile_tokens / 4 * group_stride(blueprint)
        );
        let word = fragment_column(geometry) * comptime!(row_stride(blueprint))
            + UNIT_POS_Y as usize * comptime!(words_of(own.spec.values.part.padded_dim, blueprint))
            + fragment_row(geometry) * comptime!(run.bits()) / 32;
        let mut tile = Tile::new(own);
        tile.load_value_runs(
            self.words.as_vectorized().with_vector_size::<V>(),
            word / comptime!(run.vector_words()) + comptime!(start / run.vector_words()),
            comptime!(group_stride(blueprint) / run.vector_words()),
        );
        tile
    }

    /// Tells the others this plane's largest logits.
    pub fn announce(&mut self, softmax: &Softmax, logits: &Array<f32>) {
        #[unroll]
        for row in 0..comptime!(own_rows(self.blueprint)) {
            self.set_stat(row_max(softmax.largest(logits, row), self.blueprint), row);
        }
    }

    /// Stand-ins for a tile's logits. Over a plane's lanes they have the largest of the round, and they are the same in every
    /// plane, so that all keep the same references.
    pub fn largest(&self) -> Array<f32> {
        let (geometry, planes) = comptime!((self.blueprint.geometry, planes(self.blueprint)));
        let (rows, count) = comptime!((own_rows(self.blueprint), scores_per_row(self.blueprint)));
        let readers = comptime!(if geometry.is_mfma() { 4usize } else { 8 });
        let reader = if comptime!(geometry.is_mfma()) {
            fragment_column(geometry)
        } else {
            fragment_row(geometry)
        };
        let mut logits = Array::<f32>::new(comptime!(rows * count));
        #[unroll]
        for row in 0..rows {
            let mut largest = f32::new(MASKED);
            #[unroll]
            for step in 0..comptime!(planes.div_ceil(readers)) {
                let plane = (comptime!(step * readers) + reader) % planes;
                largest = max(largest, self.stats[own_row(row, self.blueprint) * planes + plane]);
            }
            #[unroll]
            for index in 0..count {
                logits[row * count + index] = largest;
            }
        }
        logits
    }

    pub fn write_weights(&mut self, weights: &Array<u32>) {
        let words = comptime!(weight_words(self.blueprint));
        #[unroll]
        for quad in 0..comptime!(words.div_ceil(4)) {
            let mut own = Words::empty();
            #[unroll]
            for within in 0..4usize {
                own.insert(within, weights[comptime!((4 * quad + within) % words)]);
            }
            let at = self.first_weight(quad) + UNIT_POS as usize;
            let quads = self.words.as_vectorized_mut().with_vector_size_mut::<Const<4>>();
            quads[at] = own;
        }
    }

    pub fn weights(&self, #[comptime] plane: usize) -> Array<u32> {
        let words = comptime!(weight_words(self.blueprint));
        let lane = comptime!(plane * self.blueprint.geometry.lanes()) + UNIT_POS_X as usize;
        let mut weights = Array::<u32>::new(words);
        #[unroll]
        for quad in 0..comptime!(words.div_ceil(4)) {
            let quads = self.words.as_vectorized().with_vector_size::<Const<4>>();
            let own = quads[self.first_weight(quad) + lane];
            #[unroll]
            for within in 0..comptime!((words - 4 * quad).min(4)) {
                weights[4 * quad + within] = own.extract(within);
            }
        }
        weights
    }

    /// Each plane writes its own channels, and the first the totals of all.
    pub fn write_partials(
        &mut self,
        partials: &mut [f32],
        call: &Call,
        work: &Work,
        softmax: &Softmax,
    ) {
        let (spec, geometry, planes) =
            comptime!((self.blueprint.spec, self.blueprint.geometry, planes(self.blueprint)));
        let own = comptime!(of_rope(self.blueprint));
        #[unroll]
        for row in 0..comptime!(own_rows(own)) {
            self.set_stat(row_sum(softmax.totals[row], own), row);
        }
        sync_cube();

        let quads = partials.as_vectorized_mut().with_vector_size_mut::<Const<4>>();
        let of_lane = comptime!(own.spec.values.quads() / if geometry.is_mfma() { 4 } else { 8 });
        let lane = if comptime!(geometry.is_mfma()) {
            fragment_column(geometry)
        } else {
            fragment_row(geometry)
        };
        let first_quad = UNIT_POS_Y as usize * comptime!(own.spec.values.quads()) + lane * of_lane;
        #[unroll]
        for row in 0..comptime!(own_rows(own)) {
            let index = own_row(row, own);
            if work.has_row(call, index) {
                let start = work.partial_start(call, index, spec) / 4;
                #[unroll]
                for quad in 0..of_lane {
                    quads[start + first_quad + quad] = sums_of(softmax, row, quad, own);
                }
                if UNIT_POS_Y == 0 && is_first_of_row(own) {
                    let mut total = f32::new(0.0f32);
                    #[unroll]
                    for plane in 0..planes {
                        total += self.stats[index * planes + plane];
                    }
                    let mut stats = Quad::new(total);
                    stats.insert(0usize, softmax.reference[row]);
                    quads[start + comptime!(spec.values.quads())] = stats;
                }
            }
        }
    }

    fn set_stat(&mut self, stat: f32, #[comptime] row: usize) {
        let at =
            own_row(row, self.blueprint) * comptime!(planes(self.blueprint)) + UNIT_POS_Y as usize;
        if is_first_of_row(self.blueprint) {
            self.stats[at] = stat;
        }
    }

    fn first_weight(&self, #[comptime] quad: usize) -> usize {
        let blueprint = comptime!(self.blueprint);
        comptime!(operand_words(blueprint) / 4 + quad * blueprint.units).runtime()
    }
}

/// A `quad` of the lane's channels, for one of its rows.
#[cube]
fn sums_of(
    softmax: &Softmax,
    #[comptime] row: usize,
    #[comptime] quad: usize,
    #[comptime] blueprint: Blueprint,
) -> Quad {
    let mut sums = Quad::empty();
    #[unroll]
    for within in 0..4usize {
        let channel = comptime!(4 * quad + within);
        let sum = if comptime!(blueprint.geometry.is_mfma()) {
            sum_of_channel(&softmax.sums, 0usize, channel, blueprint)
        } else {
            softmax.sums[comptime!(row / 2 * sums_per_block(blueprint) + channel)]
                .extract(comptime!(row % 2))
        };
        sums.insert(within, sum);
    }
    sums
}
