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

use super::lanes::fragment_row;
use super::tile::keeps_its_word;
use super::{Results, amd, lds, value_run};
use crate::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::common::bits::{fp8_to_f16_pair, high_bf16, low_bf16, low_f16, low_i8};
use crate::common::codes::code_of;
use crate::common::decoder::own_copy_byte;
use crate::common::is_within;
use crate::common::spec::Coding;
use cubecl::prelude::*;
use half::{bf16, f16};
use turboquant_core::Side;

/// One register of an operand.
pub(super) type Operand<F> = Vector<F, Const<2>>;
type Bytes = Vector<u8, Const<4>>;

fn points(blueprint: Blueprint, side: Side) -> usize {
    blueprint.spec.side(side).table().map_or(0, |table| table.points)
}

fn most_points(blueprint: Blueprint) -> usize {
    points(blueprint, Side::Keys).max(points(blueprint, Side::Values))
}

pub(super) fn shared_words(blueprint: Blueprint) -> usize {
    most_points(blueprint) * 2 * blueprint.table_copies
}

/// Rounds two floats into one register.
#[cube]
pub(super) fn operand<F: Float>(low: f32, high: f32) -> Operand<F> {
    let mut pair = Results::empty();
    pair.insert(0usize, low);
    pair.insert(1usize, high);
    Operand::<F>::cast_from(pair)
}

/// The same for bf16, where the rounding of a tie does not matter.
#[cube]
pub(super) fn bf16_operand(low: f32, high: f32, #[comptime] geometry: Geometry) -> Operand<bf16> {
    if comptime!(geometry == Geometry::Mfma16) {
        let (low, high) = (amd::round_to_high_half(low), amd::round_to_high_half(high));
        Operand::<bf16>::reinterpret(amd::permute(high, low, 0x0706_0302u32))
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

/// A unit's points of both tables, which may still be on their way.
#[derive(CubeType)]
pub(super) struct Points {
    keys: Array<u32>,
    values: Array<u32>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Points {
    pub fn load(constants: &[u32], #[comptime] blueprint: Blueprint) -> Points {
        Points {
            keys: load_side(constants, comptime!(Side::Keys), blueprint),
            values: load_side(constants, comptime!(Side::Values), blueprint),
            blueprint,
        }
    }

    /// A barrier must follow.
    pub fn fill(&self, tables: &mut Shared<[u32]>) {
        fill_side::<f16>(&self.keys, tables, comptime!(Side::Keys), self.blueprint);
        fill_side::<bf16>(&self.values, tables, comptime!(Side::Values), self.blueprint);
    }
}

#[cube]
fn load_side(
    constants: &[u32],
    #[comptime] side: Side,
    #[comptime] blueprint: Blueprint,
) -> Array<u32> {
    let points = comptime!(points(blueprint, side));
    let source = comptime!(blueprint.spec.side(side).table().map_or(0, |table| table.points_start));
    let passes = comptime!(points.div_ceil(blueprint.units));
    let mut own = Array::<u32>::new(comptime!(passes.max(1)));
    #[unroll]
    for pass in 0..passes {
        own[pass] =
            constants[source + (comptime!(pass * blueprint.units) + UNIT_POS as usize) % points];
    }
    own
}

#[cube]
fn fill_side<F: Float>(
    own: &Array<u32>,
    tables: &mut Shared<[u32]>,
    #[comptime] side: Side,
    #[comptime] blueprint: Blueprint,
) {
    let points = comptime!(points(blueprint, side));
    let copies = comptime!(blueprint.table_copies);
    let units = comptime!(blueprint.units);
    #[unroll]
    for pass in 0..comptime!(points.div_ceil(units)) {
        let code = pass * units + UNIT_POS as usize;
        if is_within(code, points, units) {
            let word = u32::reinterpret(operand_of::<F>(
                low_bf16(own[pass]),
                high_bf16(own[pass]),
                side,
                comptime!(blueprint.geometry),
            ));
            let row = if comptime!(blueprint.geometry.is_mfma()) {
                code + comptime!(side as usize * most_points(blueprint))
            } else {
                2 * code + comptime!(side as usize)
            };
            // Each unit starts at another copy, and so at another bank.
            #[unroll]
            for copy in 0..copies {
                tables[row * copies + (code ^ copy) % copies] = word;
            }
        }
    }
}

/// One pair of a lane's run of `side`.
#[cube]
pub(super) fn decode<F: Float>(
    taken: &Array<u32>,
    tables: &Shared<[u32]>,
    #[comptime] pair: usize,
    #[comptime] side: Side,
    #[comptime] blueprint: Blueprint,
) -> Operand<F> {
    let bits = comptime!(blueprint.spec.side(side).part.codec.code_bits());
    let copies = comptime!(blueprint.table_copies);
    let geometry = comptime!(blueprint.geometry);
    let coding = comptime!(blueprint.spec.side(side).coding);
    if comptime!(coding == Coding::Fp8) {
        Operand::<F>::reinterpret(fp8_to_f16_pair(code_of(taken, pair, bits)))
    } else if comptime!(coding == Coding::Float16 && side == Side::Keys) {
        Operand::<F>::reinterpret(taken[pair])
    } else if comptime!(coding == Coding::Float16) {
        operand_of::<F>(low_f16(taken[pair]), low_f16(taken[pair] >> 16), side, geometry)
    } else if comptime!(coding == Coding::Int8) {
        let code = code_of(taken, pair, bits);
        operand_of::<F>(low_i8(code), low_i8(code >> 8), side, geometry)
    } else if comptime!(geometry.is_mfma()) {
        Operand::<F>::reinterpret(read_lds(taken, tables, pair, side, blueprint))
    } else {
        let address = if comptime!(bits == 8 && copies == 32) {
            let mut bytes = Bytes::new(0u8);
            bytes.insert(0usize, u8::cast_from(own_copy_byte(copies)));
            bytes.insert(1usize, Bytes::reinterpret(taken[pair / 4]).extract(comptime!(pair % 4)));
            u32::reinterpret(bytes)
        } else {
            (code_of(taken, pair, bits) * comptime!(8 * copies as u32)) | own_copy_byte(copies)
        };
        Operand::<F>::reinterpret(
            tables[comptime!(side as usize * copies) + (address >> 2) as usize],
        )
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
