//! A tile's codes and scales, in the registers of a plane.
//!
//! Tokens go in groups of eight, one for each column of a scores fragment. Column `2c + e` is token
//! `4e + c` of its group, so the lanes of fragment column `c` get the scores of tokens `c` and
//! `4 + c`, and each load of values covers four neighbouring rows.

use super::{LANES, fragment_column, fragment_row, key_run, value_run};
use crate::attention::blueprint::Blueprint;
use crate::common::codes::{load_run, run_start, take_run};
use crate::common::copy;
use cubecl::prelude::*;

/// The token of a tile behind a lane's `index`th score, which is also its `index`th value.
#[cube]
pub(super) fn token_of_score(#[comptime] index: usize) -> u32 {
    comptime!(4 * index as u32) + fragment_column() as u32
}

pub(super) fn registers(blueprint: Blueprint) -> usize {
    let tokens = blueprint.tile_tokens;
    tokens / 8 * key_run(blueprint).words()
        + tokens / 4 * value_run(blueprint).words()
        + field_words(blueprint) * tokens.div_ceil(LANES)
}

/// The words of a block at which the planes of corrections and of centres start, of those that it has.
fn planes(blueprint: Blueprint) -> Vec<usize> {
    blueprint.spec.corrections().into_iter().chain(blueprint.spec.values.plane()).collect()
}

/// Words of fields that a token has: its scale word, and one for each plane.
pub(super) fn field_words(blueprint: Blueprint) -> usize {
    1 + planes(blueprint).len()
}

#[derive(CubeType)]
pub(super) struct Tile {
    keys: Array<u32>,
    values: Array<u32>,
    /// A token to a lane: one register, where holding each score's own would take eight. A short
    /// tile loads its neighbour's too, so that memory is asked for the line only once. Any planes
    /// follow the scales.
    scales: Array<u32>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Tile {
    pub fn new(#[comptime] blueprint: Blueprint) -> Tile {
        let tokens = comptime!(blueprint.tile_tokens);
        Tile {
            keys: Array::new(comptime!(tokens / 8 * key_run(blueprint).words())),
            values: Array::new(comptime!(tokens / 4 * value_run(blueprint).words())),
            scales: Array::new(comptime!(field_words(blueprint) * tokens.div_ceil(LANES))),
            blueprint,
        }
    }

    /// Starts loading the keys and scales of the tile at `first_row` of a block.
    pub fn load_keys<K: Size>(
        &mut self,
        key_codes: &[Vector<u32, K>],
        pool: &[u32],
        block: usize,
        first_row: u32,
    ) {
        let spec = comptime!(self.blueprint.spec);
        let tokens = comptime!(self.blueprint.tile_tokens);
        let first_row = first_row as usize;

        let run = comptime!(key_run(self.blueprint));
        let token = first_row + fragment_row() % 2 * 4 + fragment_row() / 2;
        let first = run_start(block, token, fragment_column(), run);
        #[unroll]
        for group in 0..comptime!(tokens / 8) {
            load_run(
                key_codes,
                first + comptime!(8 * group * run.row_vectors()),
                &mut self.keys,
                group,
                run,
            );
        }
        let first_scale = block + comptime!(spec.layout.scales_start()) + first_row / LANES * LANES;
        #[unroll]
        for word in 0..comptime!(tokens.div_ceil(LANES)) {
            self.scales[word] = pool[first_scale + word * LANES + UNIT_POS_X as usize];
            #[unroll]
            for kind in 1..comptime!(field_words(self.blueprint)) {
                let row = first_row / LANES * LANES + word * LANES + UNIT_POS_X as usize;
                self.scales[comptime!(kind * tokens.div_ceil(LANES) + word)] =
                    pool[block + comptime!(planes(self.blueprint)[kind - 1]) + row / 2];
            }
        }
    }

    /// Starts loading its values.
    pub fn load_values<V: Size>(
        &mut self,
        value_codes: &[Vector<u32, V>],
        block: usize,
        first_row: u32,
    ) {
        let tokens = comptime!(self.blueprint.tile_tokens);
        let run = comptime!(value_run(self.blueprint));
        let first =
            run_start(block, (first_row + token_of_score(0usize)) as usize, fragment_row(), run);
        #[unroll]
        for index in 0..comptime!(tokens / 4) {
            load_run(
                value_codes,
                first + comptime!(4 * index * run.row_vectors()),
                &mut self.values,
                index,
                run,
            );
        }
    }

    /// A copy in other registers, which frees these for the next load.
    pub fn take(&self) -> Tile {
        Tile {
            keys: copy::<u32>(&self.keys),
            values: copy::<u32>(&self.values),
            scales: copy::<u32>(&self.scales),
            blueprint: self.blueprint,
        }
    }

    /// This lane's run of its key in a group of tokens.
    pub fn key(&self, #[comptime] group: usize) -> Array<u32> {
        take_run(&self.keys, fragment_column(), group, comptime!(key_run(self.blueprint)))
    }

    /// This lane's run of its `index`th value.
    pub fn value(&self, #[comptime] index: usize) -> Array<u32> {
        take_run(&self.values, fragment_row(), index, comptime!(value_run(self.blueprint)))
    }

    /// The scale word of each of this lane's scores, and then any corrections and centres, as f32. They
    /// are zero for a token outside `begin..end`, whose words may be anything, NaN included.
    pub fn scales_by_score(&self, start: u32, begin: u32, end: u32) -> Array<u32> {
        let tokens = comptime!(self.blueprint.tile_tokens);
        let first_lane = if comptime!(tokens < LANES) {
            start % comptime!(LANES as u32)
        } else {
            0u32.runtime()
        };
        let kinds = comptime!(field_words(self.blueprint));
        let mut by_score = Array::<u32>::new(comptime!(kinds * tokens / 4));
        #[unroll]
        for place in 0..comptime!(kinds * tokens / 4) {
            let kind = comptime!(place / (tokens / 4));
            let index = comptime!(place % (tokens / 4));
            let word = comptime!(4 * index / LANES);
            let position = start - first_lane + comptime!((word * LANES) as u32) + UNIT_POS_X;
            let mut own = self.scales[comptime!(kind * tokens.div_ceil(LANES) + word)];
            if comptime!(kind > 0) {
                own = select(UNIT_POS_X % 2 == 0, own << 16, own & 0xffff_0000u32);
            }
            by_score[place] = plane_shuffle(
                select(position >= begin && position < end, own, 0u32),
                first_lane + token_of_score(index) % comptime!(LANES as u32),
            );
        }
        by_score
    }
}
