//! Square matrices that a plane holds in a layout of the device's own, or their emulation.

use super::emulated;
use crate::MatrixCores;
use crate::common::bits::to_f16_pair;
use cubecl::cmma::{self, Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

/// Two floats as f16, in one word.
#[cube]
pub(super) fn pack(low: f32, high: f32, #[comptime] cores: MatrixCores) -> u32 {
    if comptime!(cores.is_emulated) {
        to_f16_pair(low, high)
    } else {
        let mut pair = Vector::<f32, Const<2>>::empty();
        pair.insert(0usize, low);
        pair.insert(1usize, high);
        u32::reinterpret(Vector::<f16, Const<2>>::cast_from(pair))
    }
}

/// f16 operands in shared memory, which is addressed in words. `O` is `u32` in an emulation.
#[derive(CubeType)]
pub(super) struct Operands<O: Numeric, N: Size> {
    pub vectors: Shared<[Vector<O, N>]>,
    #[cube(comptime)]
    vector_words: usize,
}

#[cube]
impl<O: Numeric, N: Size> Operands<O, N> {
    pub fn new(#[comptime] words: usize, #[comptime] vector_words: usize) -> Operands<O, N> {
        let vectors =
            Shared::<[Vector<O, N>]>::new_aligned_slice(comptime!(words / vector_words), 32usize);
        Operands::<O, N> { vectors, vector_words }
    }

    /// `X` is the words of a vector.
    pub fn write_octet<X: Size>(&mut self, octet: usize, words: &Array<u32>) {
        let each = comptime!(self.vector_words);
        #[unroll]
        for piece in 0..comptime!(4 / each) {
            let mut vector = Vector::<u32, X>::empty();
            #[unroll]
            for word in 0..each {
                vector.insert(word, words[comptime!(piece * each + word)]);
            }
            self.vectors[octet * comptime!(4 / each) + piece] = Vector::<O, N>::reinterpret(vector);
        }
    }

    fn matrix(
        &self,
        start: usize,
        #[comptime] stride: usize,
        #[comptime] ident: MatrixIdent,
        #[comptime] layout: MatrixLayout,
        #[comptime] edge: usize,
    ) -> Matrix<f16> {
        // SAFETY: it is loaded at once.
        let mut matrix = unsafe { Matrix::<f16>::uninitialized(ident, edge, edge, edge, layout) };
        let first = start / comptime!(self.vector_words);
        cmma::load(
            &mut matrix,
            self.vectors.slice(first, self.vectors.len()),
            comptime!(2 * stride as u32),
        );
        matrix
    }
}

/// The left operand of products. Only one of its two forms is ever made.
#[derive(CubeType)]
pub(super) struct Left {
    native: Sequence<Matrix<f16>>,
    emulated: Sequence<Array<u32>>,
}

#[cube]
impl Left {
    /// Its rows are `stride` words apart, from word `start`.
    pub fn load<O: Numeric, N: Size>(
        from: &Operands<O, N>,
        start: usize,
        #[comptime] stride: usize,
        #[comptime] cores: MatrixCores,
    ) -> Left {
        let mut left = Left { native: Sequence::new(), emulated: Sequence::new() };
        if comptime!(cores.is_emulated) {
            left.emulated.push(emulated::load_left(&from.vectors, start, stride, cores));
        } else {
            left.native.push(from.matrix(
                start,
                stride,
                MatrixIdent::A,
                MatrixLayout::RowMajor,
                comptime!(cores.edge),
            ));
        }
        left
    }
}

/// A sum of products, in f32.
#[derive(CubeType)]
pub(super) struct Sums {
    native: Sequence<Matrix<f32>>,
    emulated: Sequence<Array<f32>>,
    #[cube(comptime)]
    cores: MatrixCores,
}

#[cube]
impl Sums {
    pub fn zero(#[comptime] cores: MatrixCores) -> Sums {
        let edge = comptime!(cores.edge);
        let mut sums = Sums { native: Sequence::new(), emulated: Sequence::new(), cores };
        if comptime!(cores.is_emulated) {
            sums.emulated.push(emulated::zero(cores));
        } else {
            sums.native.push(Matrix::<f32>::from_value(
                MatrixIdent::Accumulator,
                edge,
                edge,
                edge,
                MatrixLayout::Undefined,
                0.0f32,
            ));
        }
        sums
    }

    /// Adds `left` times the matrix at word `start`, whose rows or columns are `stride` words apart.
    pub fn add_product<O: Numeric, N: Size>(
        &mut self,
        left: &Left,
        right: &Operands<O, N>,
        start: usize,
        #[comptime] stride: usize,
        #[comptime] layout: MatrixLayout,
    ) {
        let cores = comptime!(self.cores);
        if comptime!(cores.is_emulated) {
            emulated::add_product(
                self.emulated.index_mut(0usize),
                left.emulated.index(0usize),
                &right.vectors,
                start,
                stride,
                layout,
                cores,
            );
        } else {
            let right = right.matrix(start, stride, MatrixIdent::B, layout, comptime!(cores.edge));
            cmma::execute(
                left.native.index(0usize),
                &right,
                self.native.index(0usize),
                self.native.index(0usize),
            );
        }
    }

    /// Row by row, `stride` floats apart.
    pub fn store(&self, to: &mut Shared<[f32]>, start: usize, #[comptime] stride: usize) {
        if comptime!(self.cores.is_emulated) {
            emulated::store(self.emulated.index(0usize), to, start, stride, comptime!(self.cores));
        } else {
            let end = to.len();
            cmma::store(
                to.slice_mut(start, end),
                self.native.index(0usize),
                comptime!(stride as u32),
                MatrixLayout::RowMajor,
            );
        }
    }

    pub fn load(&mut self, from: &Shared<[f32]>, start: usize, #[comptime] stride: usize) {
        if comptime!(self.cores.is_emulated) {
            emulated::load(
                self.emulated.index_mut(0usize),
                from,
                start,
                stride,
                comptime!(self.cores),
            );
        } else {
            cmma::load_with_layout(
                self.native.index_mut(0usize),
                from.slice(start, from.len()),
                comptime!(stride as u32),
                MatrixLayout::RowMajor,
            );
        }
    }
}
