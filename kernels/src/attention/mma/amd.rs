//! AMD's instructions.

#![allow(unused_variables, reason = "an intrinsic uses its arguments only when it is traced")]

use crate::common::intrinsic::call;
use crate::common::operands::{Operand, Results, set_results};
use crate::common::{Quad, element_type};
use cubecl::prelude::*;
use turboquant_core::Precision;

/// Adds `a × b` to two results, by MFMA. Each operand is two registers, or on an MI350 four.
#[cube]
pub(super) fn multiply<F: Float>(
    a: &Array<Operand<F>>,
    b: &Array<Operand<F>>,
    results: &mut Array<Results>,
) {
    let mut sums = Quad::empty();
    #[unroll]
    for index in 0..4usize {
        sums.insert(index, results[index / 2].extract(comptime!(index % 2)));
    }
    let registers = a.len();
    let element = elem_type_of::<F>();
    let is_f16 = comptime!(element == element_type(Precision::F16));
    if comptime!(registers == 4) {
        let form = comptime!(if is_f16 { "16x16x32.f16" } else { "16x16x32.bf16" });
        sums = mfma::<F, Const<8>>(
            joined::<F, F, Const<4>, Const<8>>(a),
            joined::<F, F, Const<4>, Const<8>>(b),
            sums,
            form,
        );
    } else if comptime!(is_f16) {
        sums = mfma::<F, Const<4>>(
            joined::<F, F, Const<2>, Const<4>>(a),
            joined::<F, F, Const<2>, Const<4>>(b),
            sums,
            "16x16x16f16",
        );
    } else {
        // This form is older than LLVM's bf16.
        sums = mfma::<i16, Const<4>>(
            joined::<F, i16, Const<2>, Const<4>>(a),
            joined::<F, i16, Const<2>, Const<4>>(b),
            sums,
            "16x16x16bf16.1k",
        );
    }
    set_results(results, sums);
}

/// `W` registers as one vector of `N`.
#[cube]
fn joined<F: Float, T: Scalar, W: Size, N: Size>(registers: &Array<Operand<F>>) -> Vector<T, N> {
    let mut words = Vector::<u32, W>::empty();
    #[unroll]
    for index in 0..registers.len() {
        words.insert(index, u32::reinterpret(registers[index]));
    }
    Vector::<T, N>::reinterpret(words)
}

#[cube]
fn mfma<T: Scalar, N: Size>(
    a: Vector<T, N>,
    b: Vector<T, N>,
    sums: Quad,
    #[comptime] form: &'static str,
) -> Quad {
    intrinsic!(|scope| {
        // The last three would move lanes about.
        let zero = NativeExpand::<u32>::from_lit(scope, 0).read_value(scope);
        let operands = vec![
            a.read_value(scope),
            b.read_value(scope),
            sums.read_value(scope),
            zero,
            zero,
            zero,
        ];
        call::<Quad>(scope, &format!("llvm.amdgcn.mfma.f32.{form}"), operands)
    })
}

/// Each byte of `choices` picks one of `low` (0 to 3) or of `high` (4 to 7), or is 12 for a zero.
#[cube]
pub(super) fn permute(high: u32, low: u32, choices: u32) -> u32 {
    intrinsic!(|scope| {
        let operands = [high, low, choices].map(|operand| operand.read_value(scope));
        call::<u32>(scope, "llvm.amdgcn.perm", operands.into())
    })
}

/// `start`, plus the products of the bytes of two words.
#[cube]
pub(super) fn dot_of_bytes(left: u32, right: u32, start: u32) -> u32 {
    intrinsic!(|scope| {
        let saturates = NativeExpand::<bool>::from_lit(scope, false).read_value(scope);
        let operands = vec![
            left.read_value(scope),
            right.read_value(scope),
            start.read_value(scope),
            saturates,
        ];
        call::<u32>(scope, "llvm.amdgcn.udot4", operands)
    })
}

/// The first lane's value, in a scalar register. What follows from it alone then costs the vector ALU nothing.
#[cube]
pub(super) fn first_lane(value: u32) -> u32 {
    intrinsic!(|scope| call::<u32>(
        scope,
        "llvm.amdgcn.readfirstlane.i32",
        vec![value.read_value(scope)]
    ))
}

/// A float with its nearest bf16 in the high half, where a tie goes away from zero. Before the MI350, a conversion is
/// five times the instructions.
#[cube]
pub(super) fn round_to_high_half(value: f32) -> u32 {
    u32::reinterpret(value) + 0x8000u32
}
