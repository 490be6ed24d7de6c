//! A tile's way from the pool, through registers, into shared memory as f16.

use super::geometry::{Geometry, SEGMENT_OCTETS};
use super::matrix::{Operands, pack};
use crate::common::bits::{fp8_to_f16_pair, low_bf16, low_i8};
use crate::common::codes::{code_of, load_run, run_start, take_run};
use crate::common::decoder::{Decoder, look_up};
use crate::common::fields::field_bits;
use crate::common::spec::Coding;
use crate::common::{copy, is_within};
use cubecl::prelude::*;
use turboquant_core::Side;

/// Where an octet of a segment stands in its row.
#[cube]
pub(super) fn place_of(
    segment: usize,
    octet: usize,
    #[comptime] side: Side,
    #[comptime] geometry: Geometry,
) -> usize {
    let together = comptime!(geometry.kept_together(side));
    (octet / together * comptime!(geometry.segments(side)) + segment) * together + octet % together
}

/// The channel that stands at `place` of a row of values.
#[cube]
pub(super) fn channel_at(place: usize, #[comptime] geometry: Geometry) -> usize {
    let together = comptime!(8 * geometry.kept_together(Side::Values));
    let segments = comptime!(geometry.segments(Side::Values));
    let piece = place / together;
    piece % segments * comptime!(8 * SEGMENT_OCTETS)
        + piece / segments * together
        + place % together
}

/// A unit's share of one side of a tile, in its registers.
#[derive(CubeType)]
pub(super) struct Codes {
    words: Array<u32>,
    #[cube(comptime)]
    side: Side,
    #[cube(comptime)]
    geometry: Geometry,
}

#[cube]
impl Codes {
    pub fn new(#[comptime] side: Side, #[comptime] geometry: Geometry) -> Codes {
        Codes {
            words: Array::new(comptime!(geometry.passes(side) * geometry.run(side).words())),
            side,
            geometry,
        }
    }

    /// Starts loading the tile at position `start`, which is in `block`.
    pub fn load<N: Size>(&mut self, codes: &[Vector<u32, N>], block: usize, start: u32) {
        let blueprint = comptime!(self.geometry.blueprint);
        let run = comptime!(self.geometry.run(self.side));
        let segments = comptime!(self.geometry.segments(self.side));
        let first_row = start as usize % comptime!(blueprint.spec.layout.page_tokens());
        #[unroll]
        for pass in 0..comptime!(self.geometry.passes(self.side)) {
            let index = comptime!(pass * blueprint.units) + UNIT_POS as usize;
            let token = min(index / segments, comptime!(blueprint.tile_tokens - 1));
            load_run(
                codes,
                run_start(block, first_row + token, index % segments, run),
                &mut self.words,
                pass,
                run,
            );
        }
    }

    /// A copy in other registers, which frees these for the next load.
    pub fn take(&self) -> Codes {
        Codes { words: copy::<u32>(&self.words), side: self.side, geometry: self.geometry }
    }

    /// Any bits decode to something finite, so a zero weight is enough to mask a token.
    pub fn decode<O: Numeric, W: Size, X: Size>(
        &self,
        tables: &Shared<[u32]>,
        tiles: &mut Operands<O, W>,
    ) {
        let geometry = comptime!(self.geometry);
        let side = comptime!(self.side);
        let blueprint = comptime!(geometry.blueprint);
        let run = comptime!(geometry.run(side));
        let segments = comptime!(geometry.segments(side));
        let decoder = comptime!(Decoder::new(blueprint.spec, side, blueprint.table_copies));
        #[unroll]
        for pass in 0..comptime!(geometry.passes(side)) {
            let index = comptime!(pass * blueprint.units) + UNIT_POS as usize;
            if is_within(
                index,
                comptime!(blueprint.tile_tokens * segments),
                comptime!(blueprint.units),
            ) {
                let taken = take_run(&self.words, index % segments, pass, run);
                // Every look-up comes before the first store, which a compiler would not move it past.
                let mut octets = Sequence::<Array<u32>>::new();
                #[unroll]
                for octet in 0..SEGMENT_OCTETS {
                    let mut words = Array::<u32>::new(4usize);
                    #[unroll]
                    for pair in 0..4usize {
                        let code =
                            code_of(&taken, comptime!(4 * octet + pair), comptime!(run.code_bits));
                        words[pair] = if comptime!(decoder.side.coding == Coding::Int8) {
                            pack(low_i8(code), low_i8(code >> 8), comptime!(geometry.cores))
                        } else if comptime!(decoder.side.coding == Coding::Fp8) {
                            fp8_to_f16_pair(code)
                        } else {
                            look_up(tables, code, decoder)
                        };
                    }
                    octets.push(words);
                }
                let row = comptime!(geometry.start(side))
                    + index / segments * comptime!(geometry.stride(side));
                #[unroll]
                for octet in 0..SEGMENT_OCTETS {
                    tiles.write_octet::<X>(
                        row + place_of(index % segments, octet, side, geometry),
                        octets.index(octet),
                    );
                }
            }
        }
    }
}

/// A tile's fields and its page's key offset and direction: a unit's share on its way, and all of them once shared.
#[derive(CubeType)]
pub(super) struct Metadata {
    own_scales: u32,
    own_seconds: Array<u32>,
    own_offset: Array<u32>,
    /// Of two tiles, since the next is written while this one is read. Second fields follow.
    scales: Shared<[u32]>,
    pub offset: Shared<[u32]>,
    #[cube(comptime)]
    geometry: Geometry,
}

fn offset_passes(geometry: Geometry) -> usize {
    geometry.page_words().div_ceil(geometry.blueprint.units)
}

#[cube]
impl Metadata {
    pub fn new(#[comptime] geometry: Geometry) -> Metadata {
        Metadata {
            own_scales: 0u32,
            own_seconds: Array::new(2usize),
            own_offset: Array::new(comptime!(offset_passes(geometry).max(1))),
            scales: Shared::<[u32]>::new_aligned_slice(comptime!(geometry.field_words()), 8usize),
            offset: Shared::<[u32]>::new_aligned_slice(
                comptime!(geometry.page_words().max(1)),
                8usize,
            ),
            geometry,
        }
    }

    /// Starts loading those of the tile at position `start`, which is in `block`.
    pub fn load(&mut self, pool: &[u32], block: usize, start: u32) {
        let blueprint = comptime!(self.geometry.blueprint);
        let layout = comptime!(blueprint.spec.layout);
        let unit = UNIT_POS as usize;
        if is_within(unit, comptime!(blueprint.tile_tokens), comptime!(blueprint.units)) {
            let row = start as usize % comptime!(layout.page_tokens()) + unit;
            self.own_scales = pool[block + comptime!(layout.scales_start()) + row];
            #[unroll]
            for index in 0..comptime!(self.geometry.second_fields().len()) {
                self.own_seconds[index] =
                    field_bits(pool, block, row, comptime!(self.geometry.second_fields()[index]));
            }
        }
        #[unroll]
        for pass in 0..comptime!(offset_passes(self.geometry)) {
            let word = comptime!(pass * blueprint.units) + unit;
            if is_within(word, comptime!(self.geometry.page_words()), comptime!(blueprint.units)) {
                self.own_offset[pass] = pool[block + comptime!(layout.offset_start()) + word];
            }
        }
    }

    /// Writes what was loaded to shared memory, as that of the tile at `start`.
    pub fn share(&mut self, start: u32) {
        let blueprint = comptime!(self.geometry.blueprint);
        let unit = UNIT_POS as usize;
        if is_within(unit, comptime!(blueprint.tile_tokens), comptime!(blueprint.units)) {
            let at = start as usize % comptime!(2 * blueprint.tile_tokens) + unit;
            self.scales[at] = self.own_scales;
            #[unroll]
            for index in 0..comptime!(self.geometry.second_fields().len()) {
                self.scales[comptime!(2 * (1 + index) * blueprint.tile_tokens) + at] =
                    self.own_seconds[index];
            }
        }
        #[unroll]
        for pass in 0..comptime!(offset_passes(self.geometry)) {
            let word = comptime!(pass * blueprint.units) + unit;
            if is_within(word, comptime!(self.geometry.page_words()), comptime!(blueprint.units)) {
                self.offset[word] = self.own_offset[pass];
            }
        }
    }

    /// A side's second field at a position in the tile. It may be anything if that is not coded.
    pub fn second_at(&self, position: u32, #[comptime] side: Side) -> f32 {
        let both = comptime!(2 * self.geometry.blueprint.tile_tokens);
        let kind =
            comptime!(if side == Side::Keys { 1 } else { self.geometry.second_fields().len() });
        low_bf16(self.scales[comptime!(kind * both) + position as usize % both])
    }

    /// The scale word of a position in the tile. It may be anything if that is not coded.
    pub fn scales_at(&self, position: u32) -> u32 {
        self.scales[position as usize % comptime!(2 * self.geometry.blueprint.tile_tokens)]
    }
}
