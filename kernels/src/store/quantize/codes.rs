//! A pair to its code, and a slice's codes to the pool.

use super::{FIRST_WORD, Quantizer, QuantizerExpand, Target};
use crate::common::bits::{
    high_bf16, low_bf16, low_i8, round_into_low_bits, to_f16_pair, to_fp8_bits,
};
use crate::common::spec::{Coding, PairTable, SideSpec};
use crate::store::blueprint::{Phase, StoreBlueprint};
use cubecl::prelude::*;
use turboquant_core::Side;
use turboquant_core::codebook::GRID_CELLS;

const GRID_WORDS: usize = GRID_CELLS * GRID_CELLS / 4;

#[cube]
impl Quantizer {
    /// The code of a pair that has its gain. Adds the squared length of its point to `energy`.
    pub(super) fn code(
        &self,
        constants: &[u32],
        x: f32,
        y: f32,
        energy: &mut u32,
        #[comptime] side: Side,
    ) -> u32 {
        let spec = comptime!(self.blueprint.spec.side(side));
        let coding = comptime!(spec.coding);
        if comptime!(coding == Coding::Float16) {
            to_f16_pair(x, y)
        } else if comptime!(coding == Coding::Fp8) {
            to_fp8_bits(x) | (to_fp8_bits(y) << 8)
        } else if comptime!(spec.highest_level().is_some()) {
            uniform_level(x, spec)
                | (uniform_level(y, spec) << comptime!(spec.part.codec.code_bits() as u32 / 2))
        } else if comptime!(coding == Coding::Int8) {
            let low = round_into_low_bits(x);
            let high = round_into_low_bits(y);
            // The bits above the integer's own add only multiples of 2^22 to its square.
            *energy += (low * low + high * high) & 0xffffu32;
            (low & 0xffu32) | ((high & 0xffu32) << 8)
        } else {
            // The remainders drop the cells' high bits, and keep NaN inside the grid too.
            let row = grid_cell(y);
            let word =
                (row * comptime!(GRID_CELLS as u32) + grid_cell(x)) % comptime!(GRID_WORDS as u32);
            let quarter = row / comptime!(GRID_CELLS as u32 / 4) % 4;
            let point = (self.encoder_word(constants, word, side) >> (8 * quarter)) & 0xffu32;
            let image = with_sign(with_sign(point, y), x);
            let entry = self.encoder_word(constants, comptime!(GRID_WORDS as u32) + image, side);
            *energy += entry >> 8;
            entry & 0xffu32
        }
    }

    /// What a table's code, or two signed bytes, decode to.
    pub(super) fn point(&self, constants: &[u32], code: u32, #[comptime] side: Side) -> (f32, f32) {
        let table = comptime!(self.blueprint.spec.side(side).table());
        if comptime!(table.is_some()) {
            let first =
                comptime!(table.map_or(0, |table| table.points_start - table.encoder_start) as u32);
            let point = self.encoder_word(constants, first + code, side);
            (low_bf16(point), high_bf16(point))
        } else {
            (low_i8(code), low_i8(code >> 8))
        }
    }

    fn encoder_word(&self, constants: &[u32], index: u32, #[comptime] side: Side) -> u32 {
        let spec = comptime!(self.blueprint.spec);
        if comptime!(self.blueprint.shared_encoder) {
            self.encoders
                [comptime!(spec.table_start(side, |table| table.encoder_words)) + index as usize]
        } else {
            let start = comptime!(spec.side(side).table().map_or(0, |table| table.encoder_start));
            constants[start + index as usize]
        }
    }

    /// A word that several slices share is written by one of them, from the first words of the others.
    pub(super) fn write_codes(
        &self,
        words: &Array<u32>,
        pool: &mut [u32],
        target: &Target,
        #[comptime] spec: SideSpec,
    ) {
        let part = comptime!(spec.part);
        let bits = comptime!(2 * self.blueprint.slice_quads * part.codec.code_bits());
        let slices = comptime!(self.blueprint.slices(spec));
        let whole = comptime!(bits / 32);
        let row =
            target.block + comptime!(part.codes_start) + target.row * comptime!(part.row_words());
        let first = row + (target.slice * bits + 31) / 32;
        if comptime!(bits % 32 == 0) {
            #[unroll]
            for word in 0..whole {
                pool[first + word] = words[word];
            }
        } else if comptime!(bits < 32) {
            if target.slice < comptime!(part.row_words()) {
                pool[row + target.slice] = self.gather(target, bits, slices);
            }
        } else {
            // A segment at an odd width ends in the middle of a word, which the even one writes.
            let is_even = target.slice % 2 == 0;
            #[unroll]
            for word in 0..whole {
                let shifted = (words[word] >> 16) | (words[word + 1] << 16);
                pool[first + word] = select(is_even, words[word], shifted);
            }
            if is_even {
                let mut shared_word = words[whole];
                if target.slice + 1 < slices {
                    shared_word |= self.partial_of(FIRST_WORD, target.slice + 1) << 16;
                }
                pool[first + whole] = shared_word;
            }
        }
    }

    /// The word of the row that has the target's number, from slices of under 32 `bits`.
    fn gather(&self, target: &Target, #[comptime] bits: usize, #[comptime] slices: usize) -> u32 {
        let first = 32 * target.slice / bits;
        let skipped = 32 * target.slice % bits;
        let mut word = self.partial_of(FIRST_WORD, first) >> skipped as u32;
        #[unroll]
        for later in 1..comptime!(if 32 % bits == 0 { 32 / bits } else { 32 / bits + 2 }) {
            let shift = later * bits - skipped;
            let codes = self.partial_of(FIRST_WORD, min(first + later, slices - 1));
            word |=
                select(shift < 32 && first + later < slices, codes << (shift as u32 % 32), 0u32);
        }
        word
    }
}

#[cube]
pub(super) fn copy_encoder(
    constants: &[u32],
    encoders: &mut Shared<[u32]>,
    #[comptime] side: Side,
    #[comptime] blueprint: StoreBlueprint,
) {
    let table = comptime!(blueprint.spec.side(side).table());
    let words = comptime!(table.map_or(0, |table| table.encoder_words));
    let source = comptime!(table.map_or(0, |table| table.encoder_start));
    let start = comptime!(blueprint.spec.table_start(side, |table| table.encoder_words));
    #[unroll(blueprint.unrolled)]
    for pass in 0..comptime!(words.div_ceil(blueprint.units)) {
        let word = pass * comptime!(blueprint.units) + UNIT_POS as usize;
        if word < words {
            encoders[start + word] = constants[source + word];
        }
    }
}

/// The mask keeps NaN's bits out of the neighbouring codes.
#[cube]
fn uniform_level(steps: f32, #[comptime] spec: SideSpec) -> u32 {
    let highest = comptime!(spec.highest_level().unwrap_or(0.0));
    let level = min(max(steps + highest, 0.0f32), comptime!(2.0 * highest));
    round_into_low_bits(level) & comptime!((2.0 * highest) as u32)
}

/// The cell is in the low bits, under others that are not zero.
#[cube]
fn grid_cell(value: f32) -> u32 {
    round_into_low_bits(min(value.abs(), comptime!((GRID_CELLS - 1) as f32)))
}

/// One funnel shift.
#[cube]
fn with_sign(bits: u32, value: f32) -> u32 {
    (bits << 1) | (u32::reinterpret(value) >> 31)
}

#[cube]
pub(super) fn put_code(
    words: &mut Array<u32>,
    code: u32,
    #[comptime] pair: usize,
    #[comptime] bits: usize,
) {
    let word = comptime!(pair * bits / 32);
    let shift = comptime!((pair * bits % 32) as u32);
    words[word] |= code << shift;
    if comptime!(shift as usize + bits > 32) {
        words[word + 1] |= code >> comptime!(32 - shift);
    }
}

/// A short chunk waits for five look-ups in a row. So this first loads a word of each 32 bytes of the encoders, which brings
/// them into the nearest cache. It returns zero, where no compiler can see that, and the caller must use it.
#[cube]
pub(in crate::store) fn touch_encoders(
    constants: &[u32],
    #[comptime] blueprint: StoreBlueprint,
) -> usize {
    let mut all = 0u32.runtime();
    #[unroll]
    for index in 0..comptime!(touched(blueprint).len()) {
        let (first, last) = comptime!(touched(blueprint)[index]);
        all ^= constants[min(first + 8 * UNIT_POS as usize, last)];
    }
    (all & CUBE_POS_Z) as usize
}

/// For each load of a cube, its first word, and the last of its encoder.
fn touched(blueprint: StoreBlueprint) -> Vec<(usize, usize)> {
    let mut tables: Vec<_> =
        Side::BOTH.into_iter().filter_map(|side| blueprint.spec.side(side).table()).collect();
    tables.dedup();
    tables.retain(|_| blueprint.phase == Phase::All && blueprint.unrolled);
    let loads = |PairTable { encoder_start, encoder_words, .. }| {
        let end = encoder_start + encoder_words;
        (encoder_start..end).step_by(8 * blueprint.units).map(move |first| (first, end - 1))
    };
    tables.into_iter().flat_map(loads).collect()
}
