//! The pair tables as operands, in shared memory: `[codes, sides, copies]`.
//!
//! Keys are f16, whose three more bits keep large logits accurate; the queries are scaled into its
//! range. Values are bf16, because their weights need the range. Table points and signed bytes are
//! exact in both.
//!
//! With a copy for each lane no look-up has a bank conflict, and a code's row is 256 bytes. Its
//! address is then the code in the second byte and the lane in the first: one byte permute.
//!
//! On AMD's cards they are `[sides, codes, copies]`. A row is then at most 128 bytes, and one dot product of bytes picks
//! a code from its word, multiplies it by that, and adds the rest of the address.

use super::lanes::{fragment_row, shuffle};
use super::{Results, amd, lds, nvidia, value_run};
use crate::Geometry;
use crate::async_copy::Words;
use crate::attention::blueprint::Blueprint;
use crate::common::bits::{fp8_to_f16_pair, high_bf16, low_bf16, low_f16, low_i8};
use crate::common::codes::{bits_from, code_of};
use crate::common::decoder::{Decoder, decode_pair, fill_tables, own_copy_byte};
use crate::common::is_within;
use crate::common::operands::{Operand, operand};
use crate::common::spec::Coding;
use crate::cooperative;
use cubecl::prelude::*;
use half::{bf16, f16};
use turboquant_core::Side;

type Bytes = Vector<u8, Const<4>>;

/// How a code finds its point, on NVIDIA's cards.
#[derive(Clone, Copy, PartialEq, Eq)]
enum LookUp {
    /// Up to 32 points are in the lanes, and a shuffle ignores the bits above a code.
    Shuffle,
    /// The table repeats up to 256 rows, so those bits do no harm in a byte either. Codes can then share their shifts.
    ByByte,
    ByCode,
}

fn look_up(blueprint: Blueprint, side: Side) -> LookUp {
    match blueprint.spec.side(side).part.codec.code_bits() {
        _ if blueprint.geometry.is_mfma() => LookUp::ByCode,
        ..=5 => LookUp::Shuffle,
        6 | 8 if blueprint.table_copies == 32 => LookUp::ByByte,
        _ => LookUp::ByCode,
    }
}

/// The rows of a side's table in shared memory.
fn points(blueprint: Blueprint, side: Side) -> usize {
    blueprint.spec.side(side).table().map_or(0, |table| match look_up(blueprint, side) {
        LookUp::Shuffle => 0,
        LookUp::ByByte => 256,
        LookUp::ByCode => table.points,
    })
}

/// The bit of a run from which a word has a pair's code at the start of a byte, and that byte. Codes of 6 bits do so in twos.
fn byte_window(pair: usize, bits: usize) -> (usize, usize) {
    let bit = pair * bits;
    let before = if bit.is_multiple_of(8) { bit % 32 } else { bit / 24 % 2 * 24 };
    (bit - before, before / 8)
}

fn most_points(blueprint: Blueprint) -> usize {
    points(blueprint, Side::Keys).max(points(blueprint, Side::Values))
}

pub(super) fn shared_words(blueprint: Blueprint) -> usize {
    if blueprint.geometry == Geometry::Fma {
        Decoder::shared_words(blueprint.spec, blueprint.table_copies)
    } else {
        most_points(blueprint) * 2 * blueprint.table_copies
    }
}

/// Whether a run of values that is some bytes of a word stays where it is, since AMD's look-ups can take any byte.
pub(super) fn keeps_its_word(blueprint: Blueprint) -> bool {
    let run = value_run(blueprint);
    blueprint.geometry.is_mfma() && run.code_bits == 8 && run.words() == 1
}

/// Rounds two floats into one register of bf16, where the rounding of a tie does not matter.
#[cube]
pub(super) fn bf16_operand(low: f32, high: f32, #[comptime] geometry: Geometry) -> Operand<bf16> {
    if comptime!(geometry == Geometry::Mfma16) {
        let (low, high) = (amd::round_to_high_half(low), amd::round_to_high_half(high));
        Operand::<bf16>::reinterpret(amd::permute(high, low, 0x0706_0302u32))
    } else if comptime!(geometry == Geometry::Cooperative) {
        Operand::<bf16>::reinterpret(cooperative::rounded_pair(low, high))
    } else {
        operand::<bf16>(low, high)
    }
}

/// Two decoded floats of `side`, whose type is `F`.
#[cube]
fn operand_of<F: Float>(
    low: f32,
    high: f32,
    #[comptime] side: Side,
    #[comptime] geometry: Geometry,
) -> Operand<F> {
    if comptime!(side == Side::Values) {
        Operand::<F>::reinterpret(bf16_operand(low, high, geometry))
    } else {
        operand::<F>(low, high)
    }
}

#[derive(CubeType)]
pub(super) struct Tables {
    words: Shared<[u32]>,
    /// This unit's points of each side: those that it writes there, or the one that it keeps for shuffles.
    keys: Array<u32>,
    values: Array<u32>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Tables {
    /// Starts loading them. [`fill`](Self::fill) and a barrier must follow.
    pub fn load(
        constants: &[u32],
        words: Shared<[u32]>,
        #[comptime] blueprint: Blueprint,
    ) -> Tables {
        Tables {
            words,
            keys: load_side(constants, comptime!(Side::Keys), blueprint),
            values: load_side(constants, comptime!(Side::Values), blueprint),
            blueprint,
        }
    }

    pub fn fill(&mut self, constants: &[u32]) {
        let blueprint = comptime!(self.blueprint);
        if comptime!(blueprint.geometry == Geometry::Fma) {
            fill_tables(
                constants,
                &mut self.words,
                comptime!(blueprint.spec),
                comptime!(blueprint.table_copies),
                comptime!(blueprint.units),
            );
        } else {
            fill_side::<f16>(&mut self.keys, &mut self.words, comptime!(Side::Keys), blueprint);
            fill_side::<bf16>(
                &mut self.values,
                &mut self.words,
                comptime!(Side::Values),
                blueprint,
            );
        }
    }

    /// One pair of a lane's run of `side` in f32, for the geometry that has no operands.
    pub fn pair(
        &self,
        taken: &Array<u32>,
        #[comptime] pair: usize,
        #[comptime] side: Side,
    ) -> Results {
        let decoder =
            comptime!(Decoder::new(self.blueprint.spec, side, self.blueprint.table_copies));
        let code = code_of(taken, pair, comptime!(decoder.side.part.codec.code_bits()));
        let (low, high) = decode_pair(&self.words, code, decoder);
        let mut both = Results::empty();
        both.insert(0usize, low);
        both.insert(1usize, high);
        both
    }

    /// One pair of a lane's run of `side`.
    pub fn decode<F: Float>(
        &self,
        taken: &Array<u32>,
        #[comptime] pair: usize,
        #[comptime] side: Side,
    ) -> Operand<F> {
        let blueprint = comptime!(self.blueprint);
        let bits = comptime!(blueprint.spec.side(side).part.codec.code_bits());
        let (geometry, coding) = comptime!((blueprint.geometry, blueprint.spec.side(side).coding));
        if comptime!(coding == Coding::Fp8) {
            Operand::<F>::reinterpret(fp8_to_f16_pair(code_of(taken, pair, bits)))
        } else if comptime!(coding == Coding::Float16 && side == Side::Keys) {
            Operand::<F>::reinterpret(taken[pair])
        } else if comptime!(coding == Coding::Float16) {
            operand_of::<F>(low_f16(taken[pair]), low_f16(taken[pair] >> 16), side, geometry)
        } else if comptime!(
            coding == Coding::Int8 && side == Side::Keys && geometry == Geometry::Mma
        ) {
            // From 1,024 the halves are the integers, so a byte in their low bits needs only a subtraction.
            let bytes = nvidia::permute(
                taken[pair / 2],
                comptime!(0x4140 + 0x0202 * (pair as u32 % 2)).runtime(),
            );
            Operand::<F>::reinterpret(bytes ^ 0x6480_6480u32)
                - Operand::<F>::reinterpret(0x6480_6480u32.runtime())
        } else if comptime!(coding == Coding::Int8) {
            let code = code_of(taken, pair, bits);
            operand_of::<F>(low_i8(code), low_i8(code >> 8), side, geometry)
        } else if comptime!(geometry.is_mfma()) {
            Operand::<F>::reinterpret(read_lds(taken, &self.words, pair, side, blueprint))
        } else if comptime!(look_up(blueprint, side) == LookUp::Shuffle) {
            let own = if comptime!(side == Side::Keys) { self.keys[0] } else { self.values[0] };
            Operand::<F>::reinterpret(shuffle::<u32>(
                own,
                bits_from(taken, comptime!(pair * bits), bits),
                geometry,
            ))
        } else {
            let copies = comptime!(blueprint.table_copies);
            let address = if comptime!(look_up(blueprint, side) == LookUp::ByByte) {
                let (first, byte) = comptime!(byte_window(pair, bits));
                let mut bytes = Bytes::new(0u8);
                bytes.insert(0usize, u8::cast_from(own_copy_byte(copies)));
                bytes.insert(
                    1usize,
                    Bytes::reinterpret(bits_from(taken, first, 32usize)).extract(byte),
                );
                u32::reinterpret(bytes)
            } else {
                (code_of(taken, pair, bits) * comptime!(8 * copies as u32)) | own_copy_byte(copies)
            };
            Operand::<F>::reinterpret(
                self.words[comptime!(side as usize * copies) + (address >> 2) as usize],
            )
        }
    }
}

#[cube]
fn load_side(
    constants: &[u32],
    #[comptime] side: Side,
    #[comptime] blueprint: Blueprint,
) -> Array<u32> {
    let (source, distinct) = comptime!(
        blueprint
            .spec
            .side(side)
            .table()
            .map_or((0, 1), |table| (table.points_start, table.points))
    );
    let passes = comptime!(points(blueprint, side).div_ceil(blueprint.units).max(1));
    let mut own = Array::<u32>::new(passes);
    #[unroll]
    for pass in 0..passes {
        own[pass] =
            constants[source + (comptime!(pass * blueprint.units) + UNIT_POS as usize) % distinct];
    }
    own
}

#[cube]
fn fill_side<F: Float>(
    own: &mut Array<u32>,
    words: &mut Shared<[u32]>,
    #[comptime] side: Side,
    #[comptime] blueprint: Blueprint,
) {
    let points = comptime!(points(blueprint, side));
    let (copies, units) = comptime!((blueprint.table_copies, blueprint.units));
    #[unroll]
    for pass in 0..own.len() {
        let point = operand_of::<F>(
            low_bf16(own[pass]),
            high_bf16(own[pass]),
            side,
            comptime!(blueprint.geometry),
        );
        own[pass] = u32::reinterpret(point);
    }
    #[unroll]
    for pass in 0..comptime!(points.div_ceil(units)) {
        let code = pass * units + UNIT_POS as usize;
        if is_within(code, points, units) {
            let row = if comptime!(blueprint.geometry.is_mfma()) {
                code + comptime!(side as usize * most_points(blueprint))
            } else {
                2 * code + comptime!(side as usize)
            };
            // Each unit starts at another copy, and so at another bank.
            let point = own[pass];
            // SPIR-V cannot see a buffer's words as quads.
            if comptime!(copies >= 4 && blueprint.geometry != Geometry::Cooperative) {
                let quads = words.as_vectorized_mut().with_vector_size_mut::<Const<4>>();
                #[unroll]
                for quad in 0..comptime!(copies / 4) {
                    quads[row * (copies / 4) + (code ^ quad) % (copies / 4)] = Words::new(point);
                }
            } else {
                #[unroll]
                for copy in 0..copies {
                    words[row * copies + (code ^ copy) % copies] = point;
                }
            }
        }
    }
}

/// The word of a pair's point, on AMD's cards.
#[cube]
fn read_lds(
    taken: &Array<u32>,
    tables: &Shared<[u32]>,
    #[comptime] pair: usize,
    #[comptime] side: Side,
    #[comptime] blueprint: Blueprint,
) -> u32 {
    let bits = comptime!(blueprint.spec.side(side).part.codec.code_bits());
    let row_bytes = comptime!(4 * blueprint.table_copies as u32);
    let table = comptime!((side as usize * most_points(blueprint)) as u32 * row_bytes);
    let own = lds::address_of(tables) + table + 4 * UNIT_POS_X % row_bytes;
    let address = if comptime!(8 % bits == 0) {
        // The codes at the same place in each byte share this.
        let (word, bit) = comptime!((pair * bits / 32, (pair * bits % 32) as u32));
        let codes =
            (taken[word] >> comptime!(bit % 8)) & comptime!(((1u32 << bits) - 1) * 0x0101_0101);
        let mut weights = comptime!(row_bytes << (bit / 8 * 8)).runtime();
        if comptime!(side == Side::Values && keeps_its_word(blueprint)) {
            weights <<= fragment_row(comptime!(blueprint.geometry)) as u32
                * comptime!(value_run(blueprint).bits() as u32)
                % 32;
        }
        amd::dot_of_bytes(codes, weights, own)
    } else {
        code_of(taken, pair, bits) * row_bytes + own
    };
    lds::read(tables, address)
}
