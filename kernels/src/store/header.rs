//! What a page's keys are coded by: its offset and direction, and the sequence's balance.

use super::balance::{read_anchor, read_factors};
use super::direction::{self, Weights};
use super::samples::{COLUMNS, stage, token_quad};
use super::{Growth, StoreBlueprint};
use crate::common::bits::{bf16_quad, to_bf16_pair};
use crate::common::rotation::{Rotator, SEGMENT_QUADS, quad_of};
use crate::common::small_rotation::{across_segments, flip_signs, within_segment};
use crate::common::spec::Spec;
use crate::common::tokens::Strided;
use crate::common::{Quad, dot};
use cubecl::prelude::*;
use turboquant_core::protection::LEAST_ENERGY;

// The vectors in shared memory.
const OFFSET: usize = 0;
const GAINS: usize = 1;
const DIRECTION: usize = 2;

fn vectors(spec: Spec) -> usize {
    if spec.format().protects_keys() { 1 + DIRECTION } else { 1 }
}

pub(super) fn shared_bytes(spec: Spec) -> usize {
    // The rest is for a few numbers, and for aligning each buffer.
    (16 * vectors(spec) + 4) * spec.keys.quads() + direction::SHARED_BYTES + 64
}

#[derive(CubeType)]
pub(super) struct Header {
    /// Each vector is `[quads of a slice, slices]`. The direction is in the basis of the codes.
    quads: Shared<[Quad]>,
    /// The squared length of each of its quads.
    energies: Shared<[f32]>,
    /// One over its squared length, or zero.
    direction_gain: Shared<[f32]>,
    anchor: Shared<[u32]>,
    #[cube(comptime)]
    blueprint: StoreBlueprint,
}

#[cube]
impl Header {
    pub fn new(#[comptime] blueprint: StoreBlueprint) -> Header {
        Header {
            quads: Shared::<[Quad]>::new_slice(comptime!(
                vectors(blueprint.spec) * blueprint.spec.keys.quads()
            )),
            energies: Shared::<[f32]>::new_aligned_slice(
                comptime!(blueprint.spec.keys.quads()),
                16usize,
            ),
            direction_gain: Shared::<[f32]>::new_slice(1usize),
            anchor: Shared::<[u32]>::new_slice(1usize),
            blueprint,
        }
    }

    /// Takes that of a block. If the token at `start` is the first that the page codes, it is computed and
    /// stored first. It ends with a barrier.
    pub fn prepare<E: Float, N: Size>(
        &mut self,
        keys: &Strided<E, N>,
        queries: &Strided<E, N>,
        group: usize,
        exact: &[Vector<E, N>],
        exact_row: usize,
        constants: &[u32],
        pool: &mut [u32],
        scratch: &mut Shared<[Quad]>,
        growth: &Growth,
        block: usize,
        start: usize,
    ) {
        let blueprint = comptime!(self.blueprint);
        let layout = comptime!(blueprint.spec.layout);
        let side = comptime!(blueprint.spec.keys);
        let is_protected = comptime!(layout.format().protects_keys());
        let opens_page = start % comptime!(layout.page_tokens()) == 0
            || start == comptime!(layout.format().sink_tokens());
        let mut anchor = 0usize.runtime();
        if is_protected {
            anchor = read_anchor(exact, exact_row, layout);
        }
        if opens_page {
            self.compute(
                keys,
                queries,
                group,
                exact,
                exact_row,
                scratch,
                growth,
                start,
                start < anchor,
            );
        }

        for quad in
            range_stepped(UNIT_POS as usize, comptime!(side.quads()), comptime!(blueprint.units))
        {
            let first = block + comptime!(layout.offset_start()) + 2 * quad;
            let mut factors = Quad::new(1.0f32);
            let mut words = Array::<u32>::new(comptime!(2 * blueprint.spec.page_vectors()));
            if is_protected {
                factors = read_factors(exact, exact_row, quad, layout);
            }
            if opens_page {
                #[unroll]
                for word in 0..words.len() {
                    let own = if comptime!(word < 2) {
                        self.quads[self.index_of(OFFSET, quad)]
                    } else {
                        self.quads[comptime!(DIRECTION * side.quads()) + quad]
                    };
                    words[word] = to_bf16_pair(
                        own.extract(comptime!(word % 2 * 2)),
                        own.extract(comptime!(word % 2 * 2 + 1)),
                    );
                    pool[first + comptime!(word / 2 * layout.offset_words() + word % 2)] =
                        words[word];
                }
            } else {
                #[unroll]
                for word in 0..words.len() {
                    words[word] =
                        pool[first + comptime!(word / 2 * layout.offset_words() + word % 2)];
                }
            }
            self.set(OFFSET, quad, bf16_quad(words[0], words[1]));
            if is_protected {
                // All that they multiply is zero in the padding.
                let gains = Quad::new(1.0f32) / factors;
                self.set(GAINS, quad, gains);
                let rotator = Rotator::new(constants, quad / SEGMENT_QUADS, side);
                let direction = bf16_quad(words[2], words[3]) * gains;
                self.energies[quad] = dot(direction, direction);
                self.quads[comptime!(DIRECTION * side.quads()) + quad] =
                    flip_signs(&rotator, direction, quad);
            }
        }
        sync_cube();
        if is_protected {
            self.rotate_direction(constants, scratch, anchor);
        }
    }

    /// Makes a slice of the key at `position` into what is coded.
    pub fn reduce(&self, channels: &mut Array<f32>, slice: usize, position: usize) {
        let is_protected = comptime!(self.blueprint.spec.format().protects_keys());
        #[unroll]
        for quad in 0..comptime!(self.blueprint.slice_quads) {
            let mut rest = quad_of(&*channels, quad) - self.get(OFFSET, slice, quad);
            if is_protected {
                rest *= self.get(GAINS, slice, quad);
            }
            #[unroll]
            for within in 0..4usize {
                channels[4 * quad + within] = rest.extract(within);
            }
        }
        if is_protected {
            if (position as u32) < self.anchor[0] {
                #[unroll]
                for channel in 0..channels.len() {
                    channels[channel] = 0.0f32;
                }
            }
        }
    }

    /// A quad of a slice of the direction.
    pub fn direction(&self, slice: usize, #[comptime] quad: usize) -> Quad {
        self.get(DIRECTION, slice, quad)
    }

    /// The correction for an error that has this dot product with the direction.
    pub fn correction(&self, along: f32) -> f32 {
        along * self.direction_gain[0]
    }

    /// It has its signs, and is still in the order of its channels.
    fn rotate_direction(&mut self, constants: &[u32], scratch: &mut Shared<[Quad]>, anchor: usize) {
        let side = comptime!(self.blueprint.spec.keys);
        let units = comptime!(self.blueprint.units);
        let first = comptime!(DIRECTION * side.quads());
        for quad in range_stepped(UNIT_POS as usize, comptime!(side.quads()), units) {
            scratch[quad] = within_segment(&self.quads, first + quad);
        }
        if UNIT_POS == comptime!(units as u32 - 1) {
            let mut energy = f32::new(0.0f32);
            #[unroll]
            for quad in 0..comptime!(side.quads()) {
                energy += self.energies[quad];
            }
            self.direction_gain[0] = select(energy > LEAST_ENERGY, 1.0f32 / energy, 0.0f32);
            self.anchor[0] = anchor as u32;
        }
        sync_cube();
        for quad in range_stepped(UNIT_POS as usize, comptime!(side.quads()), units) {
            let rotator = Rotator::new(constants, quad / SEGMENT_QUADS, side);
            self.set(DIRECTION, quad, across_segments(&rotator, &*scratch, quad, 1.0f32));
        }
        sync_cube();
    }

    /// Puts the offset in its place and the direction in the order of its channels, neither yet rounded. A
    /// page that starts before the anchor has its first key as its offset. It ends with a barrier.
    fn compute<E: Float, N: Size>(
        &mut self,
        keys: &Strided<E, N>,
        queries: &Strided<E, N>,
        group: usize,
        exact: &[Vector<E, N>],
        exact_row: usize,
        scratch: &mut Shared<[Quad]>,
        growth: &Growth,
        start: usize,
        is_repeat: bool,
    ) {
        let blueprint = comptime!(self.blueprint);
        let layout = comptime!(blueprint.spec.layout);
        let quads = comptime!(blueprint.spec.keys.quads());
        let unit = UNIT_POS as usize;
        for first_quad in range_stepped(0usize, quads, COLUMNS) {
            let mut offset = stage(
                keys, 1usize, exact, exact_row, growth, start, first_quad, scratch, 0usize,
                blueprint,
            );
            if unit < COLUMNS && first_quad + unit < quads {
                if is_repeat {
                    offset = token_quad(
                        keys,
                        1usize,
                        exact,
                        exact_row,
                        growth,
                        start,
                        first_quad + unit,
                        0usize,
                        layout,
                    );
                }
                self.set(OFFSET, first_quad + unit, offset);
            }
        }
        if comptime!(layout.format().protects_keys()) {
            // The weights need every channel. Where those take several stagings, each is done again.
            let stagings = comptime!(quads.div_ceil(COLUMNS));
            let rounds = comptime!(2 * stagings - 1);
            let mut weights = Weights::new();
            for round in 0..rounds {
                let first_quad = round % stagings * COLUMNS;
                let sample_start = comptime!(layout.sample_start());
                let factors = read_factors(exact, exact_row, first_quad + unit % COLUMNS, layout);
                let mean = stage(
                    queries,
                    group,
                    exact,
                    exact_row,
                    growth,
                    start,
                    first_quad,
                    scratch,
                    sample_start,
                    blueprint,
                );
                let squares = select(is_repeat, Quad::new(1.0f32), factors * factors);
                if round < stagings {
                    weights.add(&*scratch, mean * squares);
                }
                if round + 1 >= stagings && unit < COLUMNS && first_quad + unit < quads {
                    self.quads[comptime!(DIRECTION * quads) + first_quad + unit] =
                        weights.mean_of(&*scratch) * squares;
                }
            }
        }
        sync_cube();
    }

    fn index_of(&self, #[comptime] vector: usize, quad: usize) -> usize {
        let side = comptime!(self.blueprint.spec.keys);
        let slice_quads = comptime!(self.blueprint.slice_quads);
        comptime!(vector * side.quads())
            + quad % slice_quads * comptime!(self.blueprint.slices(side))
            + quad / slice_quads
    }

    fn set(&mut self, #[comptime] vector: usize, quad: usize, value: Quad) {
        let at = self.index_of(vector, quad);
        self.quads[at] = value;
    }

    fn get(&self, #[comptime] vector: usize, slice: usize, #[comptime] quad: usize) -> Quad {
        let side = comptime!(self.blueprint.spec.keys);
        self.quads[comptime!(vector * side.quads() + quad * self.blueprint.slices(side)) + slice]
    }
}
