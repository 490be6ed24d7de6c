//! A plane's codes of a round: its channels of every token's latent, and the RoPE part of one group.

use super::{GROUPS, latent_run};
use crate::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::lanes::{fragment_column, fragment_row};
use crate::attention::mma::tables::Tables;
use crate::attention::mma::{key_run, nvidia};
use crate::common::codes::{Run, load_run, run_start, take_run};
use crate::common::opaque;
use cubecl::prelude::*;
use half::f16;
use turboquant_core::Side;

#[derive(CubeType)]
pub(super) struct Codes {
    latent: Array<u32>,
    rope: Array<u32>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

/// Which run of a latent this lane has.
#[cube]
pub(super) fn own_run(#[comptime] blueprint: Blueprint) -> usize {
    4 * UNIT_POS_Y as usize + fragment_column(comptime!(blueprint.geometry))
}

#[cube]
impl Codes {
    pub fn new(#[comptime] blueprint: Blueprint) -> Codes {
        Codes {
            latent: Array::new(comptime!(GROUPS * latent_run(blueprint).words())),
            rope: Array::new(comptime!(key_run(blueprint).words())),
            blueprint,
        }
    }

    /// Starts loading those of the round at `first_row` of a block.
    pub fn load<R: Size, L: Size>(
        &mut self,
        rope_codes: &[Vector<u32, R>],
        latent_codes: &[Vector<u32, L>],
        block: usize,
        first_row: u32,
    ) {
        let blueprint = comptime!(self.blueprint);
        let (geometry, latent, rope) =
            comptime!((blueprint.geometry, latent_run(blueprint), key_run(blueprint)));
        let row = first_row as usize + fragment_row(geometry);
        // With these a compiler keeps the index in 32 bits, and folds each load's offset into its instruction.
        let bound = comptime!(u32::MAX as usize - geometry.lanes() * latent.row_vectors());
        let first = min(opaque(run_start(block, row, own_run(blueprint), latent)), bound);
        #[unroll]
        for group in 0..GROUPS {
            let apart = comptime!(group * geometry.rows() * latent.row_vectors());
            load_early(latent_codes, first + apart, &mut self.latent, group, latent, geometry);
        }
        let row = row + UNIT_POS_Y as usize * comptime!(geometry.rows());
        let first = run_start(block, row, fragment_column(geometry), rope);
        load_early(rope_codes, first, &mut self.rope, 0usize, rope, geometry);
    }

    /// In f16, `[groups, pairs]`.
    pub fn latent_points(&self, tables: &Tables) -> Array<u32> {
        let blueprint = comptime!(self.blueprint);
        points(&self.latent, own_run(blueprint), tables, comptime!(latent_run(blueprint)))
    }

    pub fn rope_points(&self, tables: &Tables) -> Array<u32> {
        let column = fragment_column(comptime!(self.blueprint.geometry));
        points(&self.rope, column, tables, comptime!(key_run(self.blueprint)))
    }
}

/// [`load_run`], where a compiler short of registers cannot put it off.
#[cube]
fn load_early<N: Size>(
    codes: &[Vector<u32, N>],
    first: usize,
    words: &mut Array<u32>,
    #[comptime] at: usize,
    #[comptime] run: Run,
    #[comptime] geometry: Geometry,
) {
    if comptime!(geometry == Geometry::Mma) {
        let width = comptime!(run.vector_words());
        #[unroll]
        for load in 0..comptime!(run.words() / width) {
            let loaded = nvidia::load_now::<N>(&codes[first + load..first + load + 1], width);
            #[unroll]
            for word in 0..width {
                words[comptime!(at * run.words() + load * width + word)] = *loaded.index(word);
            }
        }
    } else {
        load_run(codes, first, words, at, run);
    }
}

#[cube]
fn points(words: &Array<u32>, index: usize, tables: &Tables, #[comptime] run: Run) -> Array<u32> {
    let count = words.len();
    let groups = comptime!(count / run.words());
    let mut points = Array::<u32>::new(comptime!(groups * run.pairs));
    #[unroll]
    for place in 0..comptime!(groups * run.pairs) {
        // In the order that the products need them.
        let (pair, group) = comptime!((place / groups, place % groups));
        let taken = take_run(words, index, group, run);
        points[comptime!(group * run.pairs + pair)] =
            u32::reinterpret(tables.decode::<f16>(&taken, pair, comptime!(Side::Keys)));
    }
    points
}
