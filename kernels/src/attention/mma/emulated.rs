//! NVIDIA's product in plain arithmetic, so that its geometry can be tested without its cards.

use super::Results;
use super::lanes::{fragment_column, fragment_row, shuffle};
use crate::Geometry;
use crate::common::opaque;
use crate::common::operands::Operand;
use cubecl::prelude::*;

/// Adds `a × b` to two results, as PTX's `mma.m16n8k16` is specified. Register `2h + r` of `a` is of row
/// `8r + fragment_row`, register `h` of `b` is of column `fragment_row`, and both have two of the `h`th eight terms.
#[cube]
pub(super) fn multiply<F: Float>(
    a: &Array<Operand<F>>,
    b: &Array<Operand<F>>,
    results: &mut Array<Results>,
) {
    let geometry = comptime!(Geometry::EmulatedMma);
    for source in 0..opaque(4usize) {
        #[unroll]
        for half in 0..2usize {
            let upper = fetch::<F>(a[2 * half], 4 * fragment_row(geometry) + source);
            let lower = fetch::<F>(a[2 * half + 1], 4 * fragment_row(geometry) + source);
            let left = fetch::<F>(b[half], 8 * fragment_column(geometry) + source);
            let right = fetch::<F>(b[half], 8 * fragment_column(geometry) + 4 + source);
            results[0] += dots(upper, left, right);
            results[1] += dots(lower, left, right);
        }
    }
}

#[cube]
fn fetch<F: Float>(register: Operand<F>, lane: usize) -> Results {
    let bits =
        shuffle::<u32>(u32::reinterpret(register), lane as u32, comptime!(Geometry::EmulatedMma));
    Results::cast_from(Operand::<F>::reinterpret(bits))
}

#[cube]
fn dots(row: Results, left: Results, right: Results) -> Results {
    let (first, second) = (row * left, row * right);
    let mut both = Results::empty();
    both.insert(0usize, first.extract(0usize) + first.extract(1usize));
    both.insert(1usize, second.extract(0usize) + second.extract(1usize));
    both
}

/// As PTX's `movmatrix` is specified.
#[cube]
pub(super) fn transpose(word: u32, #[comptime] geometry: Geometry) -> u32 {
    let (row, column) = (fragment_row(geometry) as u32, fragment_column(geometry) as u32);
    let low = shuffle::<u32>(word, 8 * column + row / 2, geometry) >> (row % 2 * 16);
    let high = shuffle::<u32>(word, 8 * column + 4 + row / 2, geometry) >> (row % 2 * 16);
    (low & 0xffffu32) | (high << 16)
}
