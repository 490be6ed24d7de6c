//! From a pair's code to its two values.

use super::bits::{high_bf16, low_bf16, low_f16, low_fp8, low_i8};
use super::is_within;
use super::spec::{Coding, SideSpec, Spec};
use cubecl::prelude::*;
use turboquant_core::Side;

/// Where a side's pair table is in shared memory: `[points, copies]`, a point to a word.
///
/// A unit reads the copy of its own number. With a copy per bank, no look-up ever conflicts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Decoder {
    pub side: SideSpec,
    pub start: usize,
    pub copies: usize,
}

impl Decoder {
    pub fn new(spec: Spec, side: Side, copies: usize) -> Self {
        let start = spec.table_start(side, |table| table.points * copies);
        Self { side: spec.side(side), start, copies }
    }

    /// Words that both sides' tables take. Sides of one width share theirs.
    pub fn shared_words(spec: Spec, copies: usize) -> usize {
        spec.tables_size(|table| table.points * copies).max(1)
    }
}

/// Copies the pair tables into shared memory. A barrier must follow.
#[cube]
pub(crate) fn fill_tables(
    constants: &[u32],
    tables: &mut Shared<[u32]>,
    #[comptime] spec: Spec,
    #[comptime] copies: usize,
    #[comptime] units: usize,
) {
    fill_table(constants, tables, comptime!(Decoder::new(spec, Side::Keys, copies)), units);
    if comptime!(spec.values.coding != spec.keys.coding) {
        fill_table(constants, tables, comptime!(Decoder::new(spec, Side::Values, copies)), units);
    }
}

#[cube]
fn fill_table(
    constants: &[u32],
    tables: &mut Shared<[u32]>,
    #[comptime] decoder: Decoder,
    #[comptime] units: usize,
) {
    let points = comptime!(decoder.side.table().map_or(0, |table| table.points));
    let source = comptime!(decoder.side.table().map_or(0, |table| table.points_start));
    let copies = comptime!(decoder.copies);
    #[unroll]
    for pass in 0..comptime!(points.div_ceil(units)) {
        let code = pass * units + UNIT_POS as usize;
        if is_within(code, points, units) {
            let point = constants[source + code];
            // Each unit starts at another copy, and so at another bank.
            #[unroll]
            for copy in 0..copies {
                tables[comptime!(decoder.start) + code * copies + (code ^ copy) % copies] = point;
            }
        }
    }
}

/// The byte of a table's row at which this unit's copy starts.
///
/// Addresses are formed in bytes, which saves an instruction on each look-up. The cube's z is always
/// zero, and keeps LLVM from turning them back into words.
#[cube]
pub(crate) fn own_copy_byte(#[comptime] copies: usize) -> u32 {
    (4 * UNIT_POS_X + CUBE_POS_Z) & comptime!(4 * (copies as u32 - 1))
}

/// The word of a code's point.
#[cube]
pub(crate) fn look_up(tables: &Shared<[u32]>, code: u32, #[comptime] decoder: Decoder) -> u32 {
    let copies = comptime!(decoder.copies);
    let address = code * comptime!(4 * copies as u32) + own_copy_byte(copies);
    tables[comptime!(decoder.start) + (address >> 2) as usize]
}

/// Any codec's pair. It is finite whatever the code, so a zero weight is enough to mask it.
#[cube]
pub(crate) fn decode_pair(
    tables: &Shared<[u32]>,
    code: u32,
    #[comptime] decoder: Decoder,
) -> (f32, f32) {
    if comptime!(decoder.side.coding == Coding::Int8) {
        (low_i8(code), low_i8(code >> 8))
    } else if comptime!(decoder.side.coding == Coding::Float16) {
        (low_f16(code), low_f16(code >> 16))
    } else if comptime!(decoder.side.coding == Coding::Fp8) {
        (low_fp8(code), low_fp8(code >> 8))
    } else {
        let index = if comptime!(decoder.side.is_qjl()) {
            code % comptime!(decoder.side.table().map_or(1, |table| table.points as u32))
        } else {
            code
        };
        let point = look_up(tables, index, decoder);
        (low_bf16(point), high_bf16(point))
    }
}
