//! Each query's logits for a page's key offset and its direction. The first can be far larger than the
//! scores, so they are computed in f32 and not on the tensor cores.

use super::lanes::{fragment_column, own_row, own_share, row_sum, shares, shuffle};
use super::{block_rows, blocks, own_rows};
use crate::attention::blueprint::Blueprint;
use crate::attention::queries::add_dot;
use crate::common::bits::bf16_quad;
use crate::common::{Quad, is_within};
use cubecl::prelude::*;

#[derive(CubeType)]
pub(super) struct Offsets {
    /// For each of the next page's vectors, two words for each of the lane's quads.
    words: Array<u32>,
    /// For each of the lane's own rows: the offset's logits, and then the direction's.
    pub logits: Array<f32>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

/// Lanes that share out a vector's quads: under MFMA those of one query, and otherwise all.
fn readers(blueprint: Blueprint) -> usize {
    if blueprint.geometry.is_mfma() { 4 * shares(blueprint) } else { blueprint.geometry.lanes() }
}

fn passes(blueprint: Blueprint) -> usize {
    blueprint.spec.keys.quads().div_ceil(readers(blueprint))
}

#[cube]
fn own_quad(#[comptime] pass: usize, #[comptime] blueprint: Blueprint) -> usize {
    let reader = if comptime!(blueprint.geometry.is_mfma()) {
        4 * own_share(blueprint) + fragment_column(comptime!(blueprint.geometry))
    } else {
        UNIT_POS_X as usize
    };
    comptime!(pass * readers(blueprint)) + reader
}

#[cube]
impl Offsets {
    pub fn new(#[comptime] blueprint: Blueprint) -> Offsets {
        let mut logits = Array::<f32>::new(comptime!(2 * own_rows(blueprint)));
        #[unroll]
        for index in 0..logits.len() {
            logits[index] = 0.0f32;
        }
        Offsets { words: Array::new(comptime!(4 * passes(blueprint))), logits, blueprint }
    }

    /// Starts loading those of a block.
    pub fn load(&mut self, pool: &[u32], block: usize) {
        let spec = comptime!(self.blueprint.spec);
        let passes = comptime!(passes(self.blueprint));
        #[unroll]
        for index in 0..comptime!(spec.page_vectors() * passes) {
            let first =
                comptime!(spec.layout.offset_start() + index / passes * spec.layout.offset_words());
            let quad = min(
                own_quad(comptime!(index % passes), self.blueprint),
                comptime!(spec.keys.quads() - 1),
            );
            self.words[2 * index] = pool[block + first + 2 * quad];
            self.words[2 * index + 1] = pool[block + first + 2 * quad + 1];
        }
    }

    /// Computes the logits of those last loaded.
    pub fn update_logits(&mut self, plain: &Shared<[Quad]>) {
        if comptime!(self.blueprint.geometry.is_mfma()) {
            self.of_own_row(plain);
        } else {
            self.of_every_row(plain);
        }
    }

    fn of_own_row(&mut self, plain: &Shared<[Quad]>) {
        let (quads, passes) = comptime!((self.blueprint.spec.keys.quads(), passes(self.blueprint)));
        #[unroll]
        for vector in 0..comptime!(self.blueprint.spec.page_vectors()) {
            let mut sums = Quad::new(0.0f32);
            #[unroll]
            for pass in 0..passes {
                let quad = own_quad(pass, self.blueprint);
                let first = comptime!(2 * (vector * passes + pass));
                if is_within(quad, quads, comptime!(readers(self.blueprint))) {
                    sums += plain[own_row(0usize, self.blueprint) * quads + quad]
                        * bf16_quad(self.words[first], self.words[first + 1]);
                }
            }
            let sum = (sums.extract(0usize) + sums.extract(2usize))
                + (sums.extract(1usize) + sums.extract(3usize));
            self.logits[vector] = row_sum(sum, self.blueprint);
        }
    }

    fn of_every_row(&mut self, plain: &Shared<[Quad]>) {
        let quads = comptime!(self.blueprint.spec.keys.quads());
        let vectors = comptime!(self.blueprint.spec.page_vectors());
        let passes = comptime!(passes(self.blueprint));
        let rows = comptime!(block_rows(self.blueprint));
        let (geometry, lanes) =
            comptime!((self.blueprint.geometry, self.blueprint.geometry.lanes()));
        let lane = UNIT_POS_X as usize;
        #[unroll]
        for block in 0..comptime!(if vectors > 0 { blocks(self.blueprint) } else { 0 }) {
            // `[rows, vectors]`.
            let mut dots = Array::<f32>::new(comptime!(rows * vectors));
            #[unroll]
            for index in 0..comptime!(rows * vectors) {
                dots[index] = 0.0f32;
            }
            #[unroll]
            for pass in 0..passes {
                let quad = pass * lanes + lane;
                if quad < quads {
                    #[unroll]
                    for index in 0..comptime!(rows * vectors) {
                        let first = comptime!(2 * (index % vectors * passes + pass));
                        let query =
                            plain[comptime!((block * rows + index / vectors) * quads) + quad];
                        dots[index] = add_dot(
                            dots[index],
                            query,
                            bf16_quad(self.words[first], self.words[first + 1]),
                        );
                    }
                }
            }
            // In each round a lane keeps half of its sums and sends the other half to the lane that keeps
            // those. That leaves it with one vector of one row, in a shuffle for each.
            #[unroll]
            for round in 1..comptime!(lanes.ilog2() as usize + 1) {
                let kept = comptime!((rows * vectors) >> round);
                let partner = comptime!(lanes >> round);
                let keeps_upper = lane & partner != 0;
                #[unroll]
                for index in 0..comptime!(kept.max(1)) {
                    let sent = select(keeps_upper, dots[index], dots[index + kept]);
                    let own = select(keeps_upper, dots[index + kept], dots[index]);
                    dots[index] = own + shuffle::<f32>(sent, (lane ^ partner) as u32, geometry);
                }
            }
            #[unroll]
            for row in comptime!(2 * block)..comptime!(own_rows(self.blueprint).min(2 * block + 2))
            {
                #[unroll]
                for vector in 0..vectors {
                    let holder =
                        (2 * own_row(row, self.blueprint) + vector) * comptime!(lanes / rows / 2);
                    self.logits[comptime!(vector * own_rows(self.blueprint) + row)] =
                        shuffle::<f32>(dots[0], holder as u32, geometry);
                }
            }
        }
    }
}
