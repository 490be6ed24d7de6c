//! One matrix instruction, in any geometry.

use super::tables::Operand;
use super::{Results, amd, emulated};
use crate::Geometry;
use cubecl::prelude::*;
use half::bf16;

#[cube]
pub(super) fn zero_results() -> Array<Results> {
    let mut results = Array::<Results>::new(2usize);
    results[0] = Results::new(0.0f32);
    results[1] = Results::new(0.0f32);
    results
}

/// Adds `a × b` to two results.
#[cube]
pub(super) fn multiply<F: Float>(
    a: &Array<Operand<F>>,
    b: &Array<Operand<F>>,
    results: &mut Array<Results>,
    #[comptime] geometry: Geometry,
) {
    if comptime!(geometry.is_mfma()) {
        amd::multiply::<F>(a, b, results);
    } else if comptime!(geometry == Geometry::EmulatedMma) {
        emulated::multiply::<F>(a, b, results);
    } else {
        cmma::MmaDefinition::<F, F, f32>::new(16usize, 8usize, 16usize)
            .execute_inplace(a, b, results);
    }
}

/// Adds `a × b` to the two of `sums` from `first`.
#[cube]
pub(super) fn accumulate(
    a: &Array<Operand<bf16>>,
    b: &Array<Operand<bf16>>,
    sums: &mut Array<Results>,
    #[comptime] first: usize,
    #[comptime] geometry: Geometry,
) {
    let mut c = Array::<Results>::new(2usize);
    c[0] = sums[first];
    c[1] = sums[first + 1];
    multiply::<bf16>(a, b, &mut c, geometry);
    sums[first] = c[0];
    sums[first + 1] = c[1];
}

/// So many `registers` from `first`.
#[cube]
pub(super) fn part_of<F: Float>(
    all: &Array<Operand<F>>,
    #[comptime] first: usize,
    #[comptime] registers: usize,
) -> Array<Operand<F>> {
    let mut part = Array::<Operand<F>>::new(registers);
    #[unroll]
    for register in 0..registers {
        part[register] = all[first + register];
    }
    part
}
