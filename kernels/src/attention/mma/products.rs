//! Matrix products, in any geometry that has them.

use super::tables::bf16_operand;
use super::{Results, amd, emulated};
use crate::Geometry;
use crate::common::Quad;
use crate::common::bits::{high_bf16, low_bf16};
use crate::common::operands::Operand;
use crate::cooperative;
use cubecl::ir::FloatKind;
use cubecl::prelude::*;
use half::bf16;

#[cube]
pub(super) fn zeros(#[comptime] count: usize) -> Array<Results> {
    let mut results = Array::<Results>::new(count);
    #[unroll]
    for index in 0..count {
        results[index] = Results::new(0.0f32);
    }
    results
}

/// Adds `a × b` to two results.
#[cube]
fn multiply<F: Float>(
    a: &Array<Operand<F>>,
    b: &Array<Operand<F>>,
    results: &mut Array<Results>,
    #[comptime] geometry: Geometry,
) {
    if comptime!(geometry.is_mfma()) {
        amd::multiply::<F>(a, b, results);
    } else if comptime!(geometry == Geometry::EmulatedMma) {
        emulated::multiply::<F>(a, b, results);
    } else if comptime!(geometry == Geometry::Cooperative) {
        cooperative::multiply::<F>(a, b, results);
    } else {
        cmma::MmaDefinition::<F, F, f32>::new(16usize, 8usize, 16usize)
            .execute_inplace(a, b, results);
    }
}

/// Adds `a × b` to the two of `sums` from `first`.
#[cube]
pub(super) fn accumulate<F: Float>(
    a: &Array<Operand<F>>,
    b: &Array<Operand<F>>,
    sums: &mut Array<Results>,
    #[comptime] first: usize,
    #[comptime] geometry: Geometry,
) {
    let mut c = Array::<Results>::new(2usize);
    c[0] = sums[first];
    c[1] = sums[first + 1];
    multiply::<F>(a, b, &mut c, geometry);
    sums[first] = c[0];
    sums[first + 1] = c[1];
}

/// So many `words` from `first`, as registers of an operand.
#[cube]
pub(super) fn operands_of<F: Float>(
    all: &Array<u32>,
    #[comptime] first: usize,
    #[comptime] words: usize,
) -> Array<Operand<F>> {
    let mut part = Array::<Operand<F>>::new(words);
    #[unroll]
    for word in 0..words {
        part[word] = Operand::<F>::reinterpret(all[first + word]);
    }
    part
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

/// The register of a fragment of `rows` that has a `pair` of a `half`.
pub(super) fn row_register(geometry: Geometry, half: usize, pair: usize) -> usize {
    if geometry.is_mfma() { 2 * half + pair } else { 2 * pair + half }
}

/// Adds the product of two fragments to the results which start at `first`. Each is two halves, of four terms in each lane.
#[cube]
pub(super) fn add_product<F: Float>(
    rows: &Array<Operand<F>>,
    others: &Array<Operand<F>>,
    results: &mut Array<Results>,
    #[comptime] first: usize,
    #[comptime] geometry: Geometry,
) {
    if comptime!(geometry == Geometry::Mfma32) {
        accumulate::<F>(others, rows, results, first, geometry);
    } else {
        #[unroll]
        for half in 0..2usize {
            let half_of_others = part_of::<F>(others, comptime!(2 * half), 2usize);
            if comptime!(geometry.is_mfma()) {
                let half_of_rows = part_of::<F>(rows, comptime!(2 * half), 2usize);
                accumulate::<F>(&half_of_others, &half_of_rows, results, first, geometry);
            } else {
                accumulate::<F>(
                    rows,
                    &half_of_others,
                    results,
                    comptime!(first + 2 * half),
                    geometry,
                );
            }
        }
    }
}

/// The bf16 values that add up to any one of this type.
pub(super) fn terms_in(element: ElemType) -> usize {
    match element {
        ElemType::Float(FloatKind::BF16) => 1,
        ElemType::Float(FloatKind::F16) => 2,
        _ => 3,
    }
}

/// The bf16 fragments that add up to two halves of elements of type `E`.
#[cube]
pub(super) fn terms_of<E: Float>(
    halves: &Array<Quad>,
    #[comptime] of_rows: bool,
    #[comptime] geometry: Geometry,
) -> Array<Operand<bf16>> {
    let element = elem_type_of::<E>();
    let mut terms = Array::<Operand<bf16>>::new(comptime!(4 * terms_in(element)));
    #[unroll]
    for index in 0..4usize {
        let (half, pair) = comptime!((index / 2, index % 2));
        let register = comptime!(if of_rows { row_register(geometry, half, pair) } else { index });
        let mut low = halves[half].extract(comptime!(2 * pair));
        let mut high = halves[half].extract(comptime!(2 * pair + 1));
        #[unroll]
        for term in 0..comptime!(terms_in(element)) {
            let nearest = bf16_operand(low, high, geometry);
            terms[4 * term + register] = nearest;
            low -= low_bf16(u32::reinterpret(nearest));
            high -= high_bf16(u32::reinterpret(nearest));
        }
    }
    terms
}

/// [`add_product`] of two sums of terms, as exact as f32.
#[cube]
pub(super) fn add_exact_product(
    rows: &Array<Operand<bf16>>,
    others: &Array<Operand<bf16>>,
    results: &mut Array<Results>,
    #[comptime] first: usize,
    #[comptime] geometry: Geometry,
) {
    let (row_registers, other_registers) = (rows.len(), others.len());
    #[unroll]
    for row in 0..comptime!(row_registers / 4) {
        #[unroll]
        for other in 0..comptime!((other_registers / 4).min(3 - row)) {
            add_product::<bf16>(
                &part_of::<bf16>(rows, comptime!(4 * row), 4usize),
                &part_of::<bf16>(others, comptime!(4 * other), 4usize),
                results,
                first,
                geometry,
            );
        }
    }
}
