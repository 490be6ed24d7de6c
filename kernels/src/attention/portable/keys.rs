//! The scores of a tile.
//!
//! A unit takes a part of the channels of as many tokens as there are parts, so that each query that it reads from shared
//! memory serves them all. After a barrier it adds up the parts of one token.

use super::ahead::Ahead;
use super::key_run;
use crate::attention::blueprint::Blueprint;
use crate::attention::queries::add_dot;
use crate::common::Quad;
use crate::common::bits::bf16_quad;
use crate::common::codes::{code_of, read_run};
use crate::common::decoder::{Decoder, decode_pair};
use crate::common::rotation::{SEGMENT_QUADS, quad_of};
use cubecl::prelude::*;
use turboquant_core::Side;

/// Units that share the dot products with a page's offset, and as many those with its direction.
const PAGE_UNITS: usize = 4;

pub(super) fn parts(blueprint: Blueprint) -> usize {
    // More would take too many registers for their sums, or the shared memory that the tables need.
    let most = if !blueprint.unrolled {
        1
    } else if blueprint.rows > 4 || blueprint.shared_limit < 32 << 10 {
        2
    } else {
        4
    };
    1 << (blueprint.spec.keys.part.segments() | most).trailing_zeros()
}

fn part_segments(blueprint: Blueprint) -> usize {
    blueprint.spec.keys.part.segments() / parts(blueprint)
}

/// Quads from one part of the dot products to the next, which then starts in other banks.
fn part_stride(blueprint: Blueprint) -> usize {
    blueprint.tile_tokens + 2
}

/// Those of four rows: the tokens', and then the page's.
fn row_quads(blueprint: Blueprint) -> usize {
    parts(blueprint) * part_stride(blueprint) + 2 * PAGE_UNITS
}

pub(super) fn shared_quads(blueprint: Blueprint) -> usize {
    blueprint.rows / 4 * row_quads(blueprint)
}

fn page_quads(blueprint: Blueprint) -> usize {
    blueprint.spec.layout.offset_words() / 2 / PAGE_UNITS
}

/// A unit's share of a page's key offset or its direction, if it is one of the first few.
#[derive(CubeType)]
pub(super) struct PageWords {
    unit: usize,
    words: Array<u32>,
}

#[cube]
impl PageWords {
    /// Starts loading them. Another part of the cube takes them in each `turn`, so that no plane is always the last.
    pub fn load(
        pool: &[u32],
        block: usize,
        turn: usize,
        #[comptime] blueprint: Blueprint,
    ) -> PageWords {
        let layout = comptime!(blueprint.spec.layout);
        let unit = (UNIT_POS as usize + 32 * turn) % comptime!(blueprint.units);
        let mut words = Array::<u32>::new(comptime!((2 * page_quads(blueprint)).max(1)));
        if unit < comptime!(blueprint.spec.page_vectors() * PAGE_UNITS) {
            let vector = block
                + comptime!(layout.offset_start())
                + unit / PAGE_UNITS * comptime!(layout.offset_words());
            #[unroll(blueprint.unrolled)]
            for word in 0..comptime!(2 * page_quads(blueprint)) {
                words[word] =
                    pool[vector + unit % PAGE_UNITS * 2 + word / 2 * 2 * PAGE_UNITS + word % 2];
            }
        }
        PageWords { unit, words }
    }
}

#[derive(CubeType)]
pub(super) struct Keys {
    /// `[segments of its part, tokens]`.
    ahead: Ahead,
    dots: Shared<[Quad]>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Keys {
    pub fn new(dots: Shared<[Quad]>, #[comptime] blueprint: Blueprint) -> Keys {
        let (run, parts) = comptime!((key_run(blueprint), parts(blueprint)));
        Keys {
            ahead: Ahead::new(run, comptime!(part_segments(blueprint) * parts), parts, blueprint),
            dots,
            blueprint,
        }
    }

    /// Starts loading those of the tile at `first_row` of a block.
    pub fn load<K: Size>(&mut self, codes: &[Vector<u32, K>], block: usize, first_row: usize) {
        let parts = comptime!(parts(self.blueprint));
        #[unroll]
        for run in 0..self.ahead.runs {
            let (token, segment) =
                (self.token(comptime!(run % parts)), self.segment(comptime!(run / parts)));
            self.ahead.load(codes, block, first_row + token, segment, run);
        }
    }

    /// Writes this unit's parts of the rows' dot products with the unscaled keys that were last loaded.
    pub fn write_dots<K: Size>(
        &mut self,
        codes: &[Vector<u32, K>],
        tables: &Shared<[u32]>,
        rotated: &Shared<[Quad]>,
        block: usize,
        first_row: usize,
    ) {
        let blueprint = comptime!(self.blueprint);
        let (parts, rows) = comptime!((parts(blueprint), blueprint.rows));
        let mut dots = Array::<f32>::new(comptime!(parts * rows));
        #[unroll]
        for index in 0..comptime!(parts * rows) {
            dots[index] = 0.0f32;
        }
        #[unroll]
        for step in 0..comptime!(self.ahead.runs / parts) {
            let mut taken = Sequence::<Array<u32>>::new();
            #[unroll]
            for token in 0..parts {
                taken.push(self.ahead.take(self.segment(step), comptime!(step * parts + token)));
            }
            add_segment(&taken, tables, rotated, &mut dots, self.segment(step), blueprint);
        }
        for step in comptime!(self.ahead.runs / parts)..comptime!(part_segments(blueprint)) {
            let mut taken = Sequence::<Array<u32>>::new();
            #[unroll]
            for token in 0..parts {
                taken.push(read_run(
                    codes,
                    block,
                    first_row + self.token(token),
                    self.segment(step),
                    comptime!(key_run(blueprint)),
                ));
            }
            add_segment(&taken, tables, rotated, &mut dots, self.segment(step), blueprint);
        }
        #[unroll]
        for index in 0..comptime!(parts * rows / 4) {
            let (token, quad) = comptime!((index / (rows / 4), index % (rows / 4)));
            let at = comptime!(quad * row_quads(blueprint))
                + UNIT_POS as usize % parts * comptime!(part_stride(blueprint))
                + self.token(token);
            self.dots[at] = quad_of(&dots, index);
        }
    }

    /// The same of the page's key offset and its direction.
    pub fn write_page_dots(&mut self, page: &PageWords, plain: &Shared<[Quad]>) {
        let (blueprint, rows) = comptime!((self.blueprint, self.blueprint.rows));
        if page.unit < comptime!(blueprint.spec.page_vectors() * PAGE_UNITS) {
            let mut dots = Array::<f32>::new(rows);
            #[unroll]
            for row in 0..rows {
                dots[row] = 0.0f32;
            }
            #[unroll(blueprint.unrolled)]
            for step in 0..comptime!(page_quads(blueprint)) {
                let channels = bf16_quad(page.words[2 * step], page.words[2 * step + 1]);
                #[unroll]
                for row in 0..rows {
                    let quad = comptime!(row * blueprint.spec.keys.quads())
                        + step * PAGE_UNITS
                        + page.unit % PAGE_UNITS;
                    dots[row] = add_dot(dots[row], plain[quad], channels);
                }
            }
            #[unroll]
            for quad in 0..comptime!(rows / 4) {
                self.dots
                    [comptime!((quad + 1) * row_quads(blueprint) - 2 * PAGE_UNITS) + page.unit] =
                    quad_of(&dots, quad);
            }
        }
    }

    /// A `quad` of rows' dot products with a token's key, after a barrier.
    pub fn dot(&self, #[comptime] quad: usize, token: usize) -> Quad {
        let first = comptime!(quad * row_quads(self.blueprint)) + token;
        self.sum(first, comptime!(parts(self.blueprint)), comptime!(part_stride(self.blueprint)))
    }

    /// Those with the page's offset, or with its direction if `vector` is 1.
    pub fn page_dot(&self, #[comptime] quad: usize, #[comptime] vector: usize) -> Quad {
        let first = comptime!((quad + 1) * row_quads(self.blueprint) - (2 - vector) * PAGE_UNITS);
        self.sum(first, PAGE_UNITS, 1usize)
    }

    fn sum(&self, first: usize, #[comptime] count: usize, #[comptime] stride: usize) -> Quad {
        let mut sum = self.dots[first];
        #[unroll]
        for part in 1..count {
            sum += self.dots[first + part * stride];
        }
        sum
    }

    /// The `index`th of this unit's tokens in a tile.
    fn token(&self, #[comptime] index: usize) -> usize {
        let (tile, parts) = comptime!((self.blueprint.tile_tokens, parts(self.blueprint)));
        comptime!(index * tile / parts) + UNIT_POS as usize % tile / parts
    }

    fn segment(&self, step: usize) -> usize {
        let parts = comptime!(parts(self.blueprint));
        step * parts + UNIT_POS as usize % parts
    }
}

/// Adds a segment of each of some keys to their `dots`, `[keys, rows]`.
#[cube]
fn add_segment(
    taken: &Sequence<Array<u32>>,
    tables: &Shared<[u32]>,
    rotated: &Shared<[Quad]>,
    dots: &mut Array<f32>,
    segment: usize,
    #[comptime] blueprint: Blueprint,
) {
    let (side, rows) = comptime!((blueprint.spec.keys, blueprint.rows));
    let decoder = comptime!(Decoder::new(blueprint.spec, Side::Keys, blueprint.table_copies));
    #[unroll]
    for quad in 0..SEGMENT_QUADS {
        #[unroll]
        for token in 0..taken.len() {
            let mut key = Quad::empty();
            #[unroll]
            for half in 0..2usize {
                let code = code_of(
                    taken.index(token),
                    comptime!(2 * quad + half),
                    comptime!(side.part.codec.code_bits()),
                );
                let (x, y) = decode_pair(tables, code, decoder);
                key.insert(comptime!(2 * half), x);
                key.insert(comptime!(2 * half + 1), y);
            }
            #[unroll]
            for row in 0..rows {
                let query =
                    rotated[comptime!(row * side.quads() + quad * side.part.segments()) + segment];
                dots[token * rows + row] = add_dot(dots[token * rows + row], query, key);
            }
        }
    }
}
