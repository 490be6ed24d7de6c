//! A plane's codes of a round: its channels of every token's latent, and the RoPE part of one group.

use super::{GROUPS, latent_run};
use crate::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::lanes::{fragment_column, fragment_row};
use crate::attention::mma::tables::Tables;
use crate::attention::mma::{key_run, nvidia};
use crate::common::codes::{Run, load_run, run_start, take_run};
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

    /// Starts loading the latents of the round at `first_row` of a block.
    pub fn load_latents<L: Size>(
        &mut self,
        codes: &[Vector<u32, L>],
        block: usize,
        first_row: u32,
    ) {
        let blueprint = comptime!(self.blueprint);
        let (geometry, run) = comptime!((blueprint.geometry, latent_run(blueprint)));
        let first =
            run_start(block, first_row as usize + fragment_row(geometry), own_run(blueprint), run);
        // The bound lets a compiler fold each load's offset into its instruction, with an index of 32 bits.
        let first = min(first, comptime!(u32::MAX as usize - geometry.lanes() * run.row_vectors()));
        #[unroll]
        for group in 0..GROUPS {
            let apart = comptime!(group * geometry.rows() * run.row_vectors());
            load_early(codes, first + apart, &mut self.latent, group, run, geometry);
        }
    }

    pub fn load_rope<R: Size>(&mut self, codes: &[Vector<u32, R>], block: usize, first_row: u32) {
        let (geometry, run) = comptime!((self.blueprint.geometry, key_run(self.blueprint)));
        let own = UNIT_POS_Y as usize * comptime!(geometry.rows()) + fragment_row(geometry);
        let first = run_start(block, first_row as usize + own, fragment_column(geometry), run);
        load_run(codes, first, &mut self.rope, 0usize, run);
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
