//! The pair tables as operands, in shared memory: `[codes, sides, copies]`.
//!
//! Keys are f16, whose three more bits keep large logits accurate; the queries are scaled into its
//! range. Values are bf16, because their weights need the range. Table points and signed bytes are
//! exact in both.
//!
//! With a copy for each lane no look-up has a bank conflict, and a code's row is 256 bytes. Its
//! address is then the code in the second byte and the lane in the first: one byte permute.

use super::Results;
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

pub(super) fn shared_words(blueprint: Blueprint) -> usize {
    points(blueprint, Side::Keys).max(points(blueprint, Side::Values)) * 2 * blueprint.table_copies
}

/// Rounds two floats into one register.
#[cube]
pub(super) fn operand<F: Float>(low: f32, high: f32) -> Operand<F> {
    let mut pair = Results::empty();
    pair.insert(0usize, low);
    pair.insert(1usize, high);
    Operand::<F>::cast_from(pair)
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
            let word = u32::reinterpret(operand::<F>(low_bf16(own[pass]), high_bf16(own[pass])));
            // Each unit starts at another copy, and so at another bank.
            #[unroll]
            for copy in 0..copies {
                tables[(2 * code + comptime!(side as usize)) * copies + (code ^ copy) % copies] =
                    word;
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
    let coding = comptime!(blueprint.spec.side(side).coding);
    if comptime!(coding == Coding::Fp8) {
        Operand::<F>::reinterpret(fp8_to_f16_pair(code_of(taken, pair, bits)))
    } else if comptime!(coding == Coding::Float16 && side == Side::Keys) {
        Operand::<F>::reinterpret(taken[pair])
    } else if comptime!(coding == Coding::Float16) {
        operand::<F>(low_f16(taken[pair]), low_f16(taken[pair] >> 16))
    } else if comptime!(coding == Coding::Int8) {
        let code = code_of(taken, pair, bits);
        operand::<F>(low_i8(code), low_i8(code >> 8))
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
