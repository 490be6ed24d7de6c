//! Matrix cores made of `u32`, `f32` and shared memory, so that any device can run the routine at any
//! plane width. A lane holds a run of a matrix's elements, row by row.

use crate::MatrixCores;
use crate::common::bits::low_f16;
use cubecl::cmma::MatrixLayout;
use cubecl::prelude::*;

fn elements(cores: MatrixCores) -> usize {
    cores.edge.pow(2) / cores.plane_width
}

#[cube]
fn own_element(index: usize, #[comptime] cores: MatrixCores) -> usize {
    UNIT_POS_X as usize * comptime!(elements(cores)) + index
}

#[cube]
fn half_of(word: u32, index: usize) -> f32 {
    low_f16(word >> (16 * (index % 2)) as u32)
}

#[cube]
pub(super) fn zero(#[comptime] cores: MatrixCores) -> Array<f32> {
    let mut sums = Array::<f32>::new(comptime!(elements(cores)));
    #[unroll]
    for index in 0..comptime!(elements(cores)) {
        sums[index] = 0.0f32;
    }
    sums
}

/// The rows that this lane's sums are in.
#[cube]
pub(super) fn load_left<O: Numeric, N: Size>(
    from: &Shared<[Vector<O, N>]>,
    start: usize,
    #[comptime] stride: usize,
    #[comptime] cores: MatrixCores,
) -> Array<u32> {
    let row_words = comptime!(cores.edge / 2);
    let count = comptime!(elements(cores).div_ceil(cores.edge) * row_words);
    let first_row = own_element(0usize, cores) / comptime!(cores.edge);
    let mut words = Array::<u32>::new(count);
    #[unroll]
    for word in 0..count {
        words[word] = u32::reinterpret(
            from[start + (first_row + word / row_words) * stride + word % row_words],
        );
    }
    words
}

#[cube]
pub(super) fn add_product<O: Numeric, N: Size>(
    sums: &mut Array<f32>,
    left: &Array<u32>,
    right: &Shared<[Vector<O, N>]>,
    start: usize,
    #[comptime] stride: usize,
    #[comptime] layout: MatrixLayout,
    #[comptime] cores: MatrixCores,
) {
    let edge = comptime!(cores.edge);
    let by_column = comptime!(if layout == MatrixLayout::ColMajor { 2 * stride } else { 1 });
    let by_term = comptime!(if layout == MatrixLayout::ColMajor { 1 } else { 2 * stride });
    // One loop that no compiler can unroll keeps the kernel small.
    for step in 0..crate::common::opaque(comptime!(elements(cores) * edge / 2)) {
        let index = step / comptime!(edge / 2);
        let pair = step % comptime!(edge / 2);
        let terms = left[index / edge * comptime!(edge / 2) + pair];
        #[unroll]
        for half in 0..2usize {
            let at = own_element(index, cores) % edge * by_column + (2 * pair + half) * by_term;
            sums[index] +=
                half_of(terms, half) * half_of(u32::reinterpret(right[start + at / 2]), at);
        }
    }
}

#[cube]
fn index_of(index: usize, #[comptime] stride: usize, #[comptime] cores: MatrixCores) -> usize {
    let element = own_element(index, cores);
    element / comptime!(cores.edge) * stride + element % comptime!(cores.edge)
}

#[cube]
pub(super) fn store(
    sums: &Array<f32>,
    to: &mut Shared<[f32]>,
    start: usize,
    #[comptime] stride: usize,
    #[comptime] cores: MatrixCores,
) {
    for index in 0..comptime!(elements(cores)) {
        to[start + index_of(index, stride, cores)] = sums[index];
    }
}

#[cube]
pub(super) fn load(
    sums: &mut Array<f32>,
    from: &Shared<[f32]>,
    start: usize,
    #[comptime] stride: usize,
    #[comptime] cores: MatrixCores,
) {
    for index in 0..comptime!(elements(cores)) {
        sums[index] = from[start + index_of(index, stride, cores)];
    }
}
