//! A tile's codes and scales, in the registers of a plane.
//!
//! Tokens go in groups, with one for each fragment row. The lanes of column `c` supply the weights of `n`
//! neighbouring rows, two on NVIDIA and four on AMD. So row `nc + e` has token `4e + c` of its group: then a column gets
//! every fourth token, and each load of values covers four neighbouring ones.

use super::lanes::{fragment_column, fragment_row, own_share, shuffle};
use super::tables::{Tables, keeps_its_word};
use super::{amd, key_run, score_stride, scores_per_row, value_run};
use crate::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::common::codes::{Run, load_run, run_start, take_run};
use crate::common::copy;
use crate::common::operands::Operand;
use cubecl::prelude::*;
use half::bf16;
use turboquant_core::Side;

/// Tokens whose scales one load brings: those of the smallest page.
const SCALE_LANES: usize = 32;

/// The token of a group whose key this lane has.
#[cube]
pub(super) fn token_of_row(#[comptime] geometry: Geometry) -> usize {
    let each = comptime!(geometry.rows() / 4);
    fragment_row(geometry) % each * 4 + fragment_row(geometry) / each
}

/// The token of a tile behind a lane's `index`th score of a row.
#[cube]
pub(super) fn token_of_score(#[comptime] index: usize, #[comptime] blueprint: Blueprint) -> u32 {
    let geometry = comptime!(blueprint.geometry);
    let own = if comptime!(geometry.is_mfma()) {
        4 * own_share(blueprint) + fragment_column(geometry)
    } else {
        token_of_row(geometry)
    };
    (comptime!(index * score_stride(blueprint)) + own) as u32
}

#[cube]
fn scale_lane(#[comptime] blueprint: Blueprint) -> u32 {
    if comptime!(blueprint.geometry.lanes() > SCALE_LANES) {
        UNIT_POS_X % comptime!(SCALE_LANES as u32)
    } else {
        UNIT_POS_X
    }
}

/// The vector at which a lane's first run of a tile starts, unchanged. AMD's compiler must see that no later one's
/// wraps, or it works out each address anew.
#[cube]
fn bounded(first: usize, #[comptime] run: Run, #[comptime] blueprint: Blueprint) -> usize {
    if comptime!(blueprint.geometry.is_mfma()) {
        min(first, comptime!(u32::MAX as usize - blueprint.tile_tokens * run.row_vectors()))
    } else {
        first
    }
}

pub(super) fn registers(blueprint: Blueprint) -> usize {
    let tokens = blueprint.tile_tokens;
    tokens / blueprint.geometry.rows() * key_run(blueprint).words()
        + tokens / 4 * value_run(blueprint).words()
        + field_words(blueprint) * tokens.div_ceil(SCALE_LANES)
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
    /// Whether its values are operands already.
    #[cube(comptime)]
    is_decoded: bool,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Tile {
    pub fn new(#[comptime] blueprint: Blueprint) -> Tile {
        let tokens = comptime!(blueprint.tile_tokens);
        Tile {
            keys: Array::new(comptime!(
                tokens / blueprint.geometry.rows() * key_run(blueprint).words()
            )),
            values: Array::new(comptime!(tokens / 4 * value_run(blueprint).words())),
            scales: Array::new(comptime!(field_words(blueprint) * tokens.div_ceil(SCALE_LANES))),
            is_decoded: false,
            blueprint,
        }
    }

    /// One that has only values, `[the lane's tokens, pairs of its run]`.
    pub fn of_operands(values: Array<u32>, #[comptime] blueprint: Blueprint) -> Tile {
        Tile {
            keys: Array::new(1usize),
            values,
            scales: Array::new(1usize),
            is_decoded: true,
            blueprint,
        }
    }

    /// `block`, but not before this tile has arrived. A cube's z is always zero.
    pub fn once_arrived(&self, block: usize) -> usize {
        block | (self.scales[0] & CUBE_POS_Z) as usize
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
        let geometry = comptime!(self.blueprint.geometry);
        let first_row = first_row as usize;
        let run = comptime!(key_run(self.blueprint));
        let token = first_row + token_of_row(geometry);
        let first =
            bounded(run_start(block, token, fragment_column(geometry), run), run, self.blueprint);
        #[unroll]
        for group in 0..comptime!(tokens / geometry.rows()) {
            load_run(
                key_codes,
                first + comptime!(geometry.rows() * group * run.row_vectors()),
                &mut self.keys,
                group,
                run,
            );
        }
        let first_scale =
            block + comptime!(spec.layout.scales_start()) + first_row / SCALE_LANES * SCALE_LANES;
        #[unroll]
        for word in 0..comptime!(tokens.div_ceil(SCALE_LANES)) {
            self.scales[word] =
                pool[first_scale + word * SCALE_LANES + scale_lane(self.blueprint) as usize];
            #[unroll]
            for kind in 1..comptime!(field_words(self.blueprint)) {
                let row = first_row / SCALE_LANES * SCALE_LANES
                    + word * SCALE_LANES
                    + scale_lane(self.blueprint) as usize;
                self.scales[comptime!(kind * tokens.div_ceil(SCALE_LANES) + word)] =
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
        let geometry = comptime!(self.blueprint.geometry);
        let run = comptime!(value_run(self.blueprint));
        let token = (first_row + fragment_column(geometry) as u32) as usize;
        let first =
            bounded(run_start(block, token, fragment_row(geometry), run), run, self.blueprint);
        #[unroll]
        for index in 0..comptime!(self.blueprint.tile_tokens / 4) {
            let start = first + comptime!(4 * index * run.row_vectors());
            load_run(value_codes, start, &mut self.values, index, run);
        }
    }

    /// A copy in other registers, which frees these for the next load.
    pub fn take(&self) -> Tile {
        Tile {
            keys: copy::<u32>(&self.keys),
            values: copy::<u32>(&self.values),
            scales: copy::<u32>(&self.scales),
            is_decoded: self.is_decoded,
            blueprint: self.blueprint,
        }
    }

    /// This lane's run of its key in a group of tokens.
    pub fn key(&self, #[comptime] group: usize) -> Array<u32> {
        let geometry = comptime!(self.blueprint.geometry);
        take_run(&self.keys, fragment_column(geometry), group, comptime!(key_run(self.blueprint)))
    }

    /// This lane's run of its `index`th value.
    pub fn value(&self, #[comptime] index: usize) -> Array<u32> {
        let geometry = comptime!(self.blueprint.geometry);
        let run = if comptime!(keeps_its_word(self.blueprint)) {
            0usize.runtime()
        } else {
            fragment_row(geometry)
        };
        take_run(&self.values, run, index, comptime!(value_run(self.blueprint)))
    }

    /// One pair of that.
    pub fn value_operand(
        &self,
        tables: &Tables,
        #[comptime] index: usize,
        #[comptime] pair: usize,
    ) -> Operand<bf16> {
        if comptime!(self.is_decoded) {
            Operand::<bf16>::reinterpret(
                self.values[comptime!(index * value_run(self.blueprint).pairs + pair)],
            )
        } else {
            tables.decode::<bf16>(&self.value(index), pair, comptime!(Side::Values))
        }
    }

    /// The scale word of each of this lane's scores, and then any corrections and centres, as f32. They
    /// are zero for a token outside `begin..end`, whose words may be anything, NaN included.
    pub fn scales_by_score(&self, start: u32, begin: u32, end: u32) -> Array<u32> {
        let tokens = comptime!(self.blueprint.tile_tokens);
        let first_lane = if comptime!(tokens < SCALE_LANES) {
            start % comptime!(SCALE_LANES as u32)
        } else {
            0u32.runtime()
        };
        let kinds = comptime!(field_words(self.blueprint));
        let count = comptime!(scores_per_row(self.blueprint));
        let mut by_score = Array::<u32>::new(comptime!(kinds * count));
        #[unroll]
        for place in 0..comptime!(kinds * count) {
            let kind = comptime!(place / count);
            let index = comptime!(place % count);
            let word = comptime!(index * score_stride(self.blueprint) / SCALE_LANES);
            let position = start - first_lane
                + comptime!((word * SCALE_LANES) as u32)
                + scale_lane(self.blueprint);
            let mut own = self.scales[comptime!(kind * tokens.div_ceil(SCALE_LANES) + word)];
            if comptime!(kind > 0 && self.blueprint.geometry.is_mfma()) {
                own = amd::permute(
                    own,
                    own,
                    select(UNIT_POS_X % 2 == 0, 0x0100_0c0cu32, 0x0302_0c0cu32),
                );
            } else if comptime!(kind > 0) {
                own = select(UNIT_POS_X % 2 == 0, own << 16, own & 0xffff_0000u32);
            }
            // One comparison in place of two. `end` is past `begin` wherever there is a tile.
            let is_read = if comptime!(self.blueprint.geometry.is_mfma()) {
                position - begin < end - begin
            } else {
                position >= begin && position < end
            };
            by_score[place] = shuffle::<u32>(
                select(is_read, own, 0u32),
                first_lane + token_of_score(index, self.blueprint) % comptime!(SCALE_LANES as u32),
                comptime!(self.blueprint.geometry),
            );
        }
        by_score
    }
}
