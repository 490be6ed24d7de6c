//! What the two products share: their sizes, the norm before them, and the work after them.

use cubecl::prelude::*;
use half::bf16;
use turboquant_kernels::async_copy::Words;

pub(super) const LANES: usize = 32;

pub(super) type Operand = Vector<bf16, Const<2>>;
pub(super) type Pair = Vector<f32, Const<2>>;

/// What becomes of an output and its partner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Epilogue {
    None,
    /// `first` is added to them.
    Add,
    /// The output is the gate of its partner.
    GatedSilu,
    /// They are turned into each other, by the cosines in `first` and the signed sines in `second`.
    Rope,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Fusion {
    pub has_norm: bool,
    pub has_bias: bool,
    pub epilogue: Epilogue,
}

#[derive(CubeLaunch, CubeType)]
pub(super) struct Sizes {
    pub rows: usize,
    pub inputs: usize,
    /// Half of the weights' rows.
    pub pairs: usize,
    /// From one row to the next, in [`Words`].
    pub input_stride: usize,
    pub weight_stride: usize,
    /// How far after an output its partner is.
    pub pair_offset: usize,
    /// Of `first` and `second`. Their rows repeat after `operand_rows`.
    pub operand_stride: usize,
    pub operand_rows: usize,
    /// The outputs from here on are not turned.
    pub turned: usize,
    pub output_stride: usize,
    pub epsilon: f32,
}

#[cube]
impl Sizes {
    /// The first output of a pair.
    pub fn output_of(&self, pair: usize) -> usize {
        pair / self.pair_offset * 2 * self.pair_offset + pair % self.pair_offset
    }

    /// The factor on the sums of a row whose inputs have these `squares`.
    pub fn norm_gain(&self, squares: f32) -> f32 {
        1.0f32 / (squares / f32::cast_from(self.inputs) + self.epsilon).sqrt()
    }
}

/// `sum` and the squares of eight bf16.
#[cube]
pub(super) fn add_squares(sum: f32, words: Words) -> f32 {
    let mut total = sum;
    #[unroll]
    for index in 0..8usize {
        let value = widen(words.extract(comptime!(index / 2))).extract(comptime!(index % 2));
        total = fma(value, value, total);
    }
    total
}

/// Eight bf16 times their `gains` and a `factor`.
#[cube]
pub(super) fn scaled(words: Words, gains: Words, factor: f32) -> Words {
    let mut results = Words::empty();
    #[unroll]
    for word in 0..4usize {
        let pair = widen(words.extract(word)) * widen(gains.extract(word)) * Pair::new(factor);
        results.insert(word, u32::reinterpret(Operand::cast_from(pair)));
    }
    results
}

/// Adds the product of 16 rows and 8 columns to the two registers of `sums` from `first`.
#[cube]
pub(super) fn multiply(
    rows: &Array<Operand>,
    columns: &Array<Operand>,
    sums: &mut Array<Pair>,
    #[comptime] first: usize,
) {
    let mut own = Array::<Pair>::new(2usize);
    own[0] = sums[first];
    own[1] = sums[first + 1];
    cmma::MmaDefinition::<bf16, bf16, f32>::new(16usize, 8usize, 16usize)
        .execute_inplace(rows, columns, &mut own);
    sums[first] = own[0];
    sums[first + 1] = own[1];
}

#[cube]
fn widen(word: u32) -> Pair {
    let mut pair = Pair::empty();
    pair.insert(0usize, f32::reinterpret(word << 16));
    pair.insert(1usize, f32::reinterpret(word & 0xffff_0000u32));
    pair
}

/// The tensors that the sums go through, in vectors of neighbouring outputs.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Operands<N: Size> {
    pub bias: Box<[Vector<bf16, N>]>,
    pub first: Box<[Vector<bf16, N>]>,
    pub second: Box<[Vector<bf16, N>]>,
}

/// `sums` are of the outputs from `column`, and `partner_sums` of their partners.
#[cube]
pub(super) fn finish<N: Size>(
    sums: Vector<f32, N>,
    partner_sums: Vector<f32, N>,
    operands: &Operands<N>,
    output: &mut [Vector<bf16, N>],
    row: usize,
    column: usize,
    sizes: &Sizes,
    #[comptime] fusion: Fusion,
) {
    let width = N::value();
    let (own_at, partner_at) = (column / width, (column + sizes.pair_offset) / width);
    let operand_row = row % sizes.operand_rows * sizes.operand_stride / width;
    let mut own = sums;
    let mut partner = partner_sums;
    if comptime!(fusion.has_bias) {
        own += Vector::<f32, N>::cast_from(operands.bias[own_at]);
        partner += Vector::<f32, N>::cast_from(operands.bias[partner_at]);
    }
    if comptime!(fusion.epilogue == Epilogue::Add) {
        own += Vector::<f32, N>::cast_from(operands.first[operand_row + own_at]);
        partner += Vector::<f32, N>::cast_from(operands.first[operand_row + partner_at]);
    } else if comptime!(fusion.epilogue == Epilogue::Rope) {
        if column < sizes.turned {
            let channel = operand_row + column % sizes.pair_offset / width;
            let cos = Vector::<f32, N>::cast_from(operands.first[channel]);
            let sin = Vector::<f32, N>::cast_from(operands.second[channel]);
            let turned = partner * cos - own * sin;
            own = own * cos + partner * sin;
            partner = turned;
        }
    }
    let output_row = row * sizes.output_stride / width;
    if comptime!(fusion.epilogue == Epilogue::GatedSilu) {
        let gate = own / (Vector::<f32, N>::new(1.0f32) + (-own).exp());
        output[output_row + own_at] = Vector::<bf16, N>::cast_from(gate * partner);
    } else {
        output[output_row + own_at] = Vector::<bf16, N>::cast_from(own);
        output[output_row + partner_at] = Vector::<bf16, N>::cast_from(partner);
    }
}
