//! The product of a prompt's rows with a layer's weights, which is bound by arithmetic.
//!
//! A cube takes 128 rows and 128 pairs of outputs, and each of its planes 64 and 32 of those. While they multiply one step
//! of the inputs from shared memory, the next ones are being copied there. A norm would take time from the products, and so
//! has a launch of its own.

use super::shared::{
    Fusion, LANES, Operand, Operands, Pair, Sizes, add_squares, finish, multiply, scaled,
};
use cubecl::prelude::*;
use half::bf16;
use turboquant_kernels::async_copy::{self, Words};

pub(super) const PLANES: usize = 8;
pub(super) const ROWS: usize = 128;
pub(super) const PAIRS: usize = 128;
pub(super) const PLANE_PAIRS: usize = 32;
/// Inputs in a step.
pub(super) const STEP: usize = 64;

const PLANE_ROWS: usize = 64;
const STEP_WORDS: usize = STEP / 8;
/// Rows that a cube copies at a time.
const LOAD_ROWS: usize = PLANES * LANES / STEP_WORDS;
/// A step in shared memory: the input's rows, and then for each plane its outputs' and their partners'.
const STAGE_WORDS: usize = (ROWS + 2 * PAIRS) * STEP_WORDS;
pub(super) const STAGE_BYTES: usize = 16 * STAGE_WORDS;

type Outputs = Const<8>;

/// A plane takes a row.
#[cube(launch_unchecked)]
pub(super) fn normalize(input: &[Words], gain: &[Words], normed: &mut [Words], sizes: &Sizes) {
    let (row, words) = (CUBE_POS_X as usize, sizes.inputs / 8);
    let mut squares = f32::new(0.0f32);
    for word in range_stepped(UNIT_POS_X as usize, words, LANES) {
        squares = add_squares(squares, input[row * sizes.input_stride + word]);
    }
    let factor = sizes.norm_gain(plane_sum(squares));
    for word in range_stepped(UNIT_POS_X as usize, words, LANES) {
        normed[row * words + word] =
            scaled(input[row * sizes.input_stride + word], gain[word], factor);
    }
}

/// Cubes are `[pairs, rows]`, so those that run together read the same weights.
#[cube(launch_unchecked)]
pub(super) fn many_rows(
    input: &[Words],
    weight: &[Words],
    operands: &Operands<Outputs>,
    output: &mut [Vector<bf16, Outputs>],
    sizes: &Sizes,
    #[comptime] stages: usize,
    #[comptime] fusion: Fusion,
) {
    let (plane_row, plane_pair) =
        (UNIT_POS_Y as usize % 2 * PLANE_ROWS, UNIT_POS_Y as usize / 2 * PLANE_PAIRS);
    let mut ring = Shared::<[Words]>::new_aligned_slice(comptime!(stages * STAGE_WORDS), 128usize);
    // `[tiles of 16 rows, tiles of 8 outputs, halves of the rows]`.
    let mut sums = Array::<Pair>::new(64usize);
    #[unroll]
    for index in 0..64usize {
        sums[index] = Pair::new(0.0f32);
    }

    #[unroll]
    for step in 0..comptime!(stages - 1) {
        fetch(input, weight, &mut ring, step.runtime(), sizes, stages);
    }
    for step in 0..sizes.inputs / STEP {
        async_copy::wait(comptime!(stages - 2));
        // All of this step is there, and every plane has finished with the last one's stage.
        sync_cube();
        let stage = step % stages * STAGE_WORDS;
        let (rows, outputs) =
            (stage + plane_row * STEP_WORDS, stage + (ROWS + 2 * plane_pair) * STEP_WORDS);
        #[unroll]
        for quarter in 0..4usize {
            add_products(&ring, rows, outputs, &mut sums, quarter);
            // The tensor cores have work queued by now.
            if comptime!(quarter == 0) {
                fetch(input, weight, &mut ring, step + comptime!(stages - 1), sizes, stages);
            }
        }
    }
    async_copy::wait(0usize);

    let pair = CUBE_POS_Y as usize * PAIRS + plane_pair;
    let column = sizes.output_of(pair) + UNIT_POS_X as usize % 4 * 8;
    #[unroll]
    for eighth in 0..8usize {
        let row = CUBE_POS_X as usize * ROWS
            + plane_row
            + comptime!(8 * eighth)
            + UNIT_POS_X as usize / 4;
        if row < sizes.rows && pair < sizes.pairs {
            let first = comptime!(eighth / 2 * 16 + eighth % 2);
            finish(
                gathered(&sums, first),
                gathered(&sums, comptime!(first + 8)),
                operands,
                output,
                row,
                column,
                sizes,
                fusion,
            );
        }
    }
}

/// Each of eight rows has its words in another order, so that a matrix of them shares no bank.
#[cube]
fn swizzled(row: usize, word: usize) -> usize {
    row * STEP_WORDS + (word ^ (row % 8))
}

/// Starts copying a step, as one group. Past the last step, row or pair, that one is copied again.
#[cube]
fn fetch(
    input: &[Words],
    weight: &[Words],
    ring: &mut Shared<[Words]>,
    step: usize,
    sizes: &Sizes,
    #[comptime] stages: usize,
) {
    let (row, word) = (UNIT_POS as usize / STEP_WORDS, UNIT_POS as usize % STEP_WORDS);
    let first = step % stages * STAGE_WORDS + swizzled(row, word);
    let column = min(step, sizes.inputs / STEP - 1) * STEP_WORDS + word;
    // In this order, a lane's results of four tiles are eight neighbouring outputs.
    let output = row % 8 / 2 * 8 + row / 8 * 2 + row % 2;
    #[unroll]
    for load in 0..comptime!(STAGE_WORDS / STEP_WORDS / LOAD_ROWS) {
        let at = first + comptime!(load * LOAD_ROWS * STEP_WORDS);
        if comptime!(load * LOAD_ROWS < ROWS) {
            let own =
                min(CUBE_POS_X as usize * ROWS + comptime!(load * LOAD_ROWS) + row, sizes.rows - 1);
            let source = own * sizes.input_stride + column;
            async_copy::start(&input[source..source + 1], &mut ring[at..at + 1]);
        } else {
            let index = comptime!(load - ROWS / LOAD_ROWS);
            let pair = min(
                CUBE_POS_Y as usize * PAIRS + comptime!(index / 2 * PLANE_PAIRS),
                sizes.pairs - PLANE_PAIRS,
            );
            let source =
                (sizes.output_of(pair) + comptime!(index % 2) * sizes.pair_offset + output)
                    * sizes.weight_stride
                    + column;
            async_copy::start(&weight[source..source + 1], &mut ring[at..at + 1]);
        }
    }
    async_copy::commit();
}

/// A quarter of a step of the plane's rows, which start at word `rows` of the ring, and of its `outputs`.
#[cube]
fn add_products(
    ring: &Shared<[Words]>,
    rows: usize,
    outputs: usize,
    sums: &mut Array<Pair>,
    #[comptime] quarter: usize,
) {
    let product = cmma::MmaDefinition::<bf16, bf16, f32>::new(16usize, 8usize, 16usize);
    let lane = UNIT_POS_X as usize;
    let mut inputs = Sequence::<Array<Operand>>::new();
    #[unroll]
    for block in 0..4usize {
        let at = rows
            + swizzled(lane % 16, comptime!(2 * quarter) + lane / 16)
            + comptime!(16 * block * STEP_WORDS);
        let mut fragment = Array::<Operand>::new(4usize);
        load_matrices(&product, ring, at, &mut fragment);
        inputs.push(fragment);
    }
    #[unroll]
    for tiles in 0..4usize {
        let at = outputs
            + swizzled(lane / 16 * 8 + lane % 8, comptime!(2 * quarter) + lane / 8 % 2)
            + comptime!(16 * tiles * STEP_WORDS);
        let mut both = Array::<Operand>::new(4usize);
        load_matrices(&product, ring, at, &mut both);
        #[unroll]
        for index in 0..8usize {
            let (tile, block) = comptime!((index / 4, index % 4));
            let mut weights = Array::<Operand>::new(2usize);
            weights[0] = both[2 * tile];
            weights[1] = both[2 * tile + 1];
            multiply(
                inputs.index(block),
                &weights,
                sums,
                comptime!(16 * block + 4 * tiles + 2 * tile),
            );
        }
    }
}

/// Four matrices of 8 × 8, of which each lane names one row.
#[cube]
fn load_matrices(
    product: &cmma::MmaDefinition<bf16, bf16, f32>,
    ring: &Shared<[Words]>,
    at: usize,
    registers: &mut Array<Operand>,
) {
    let words = product.load_matrix::<Words, Const<1>>(
        &ring[at..at + 1],
        cmma::MatrixIdent::A,
        4usize,
        false,
    );
    #[unroll]
    for index in 0..4usize {
        registers[index] = Operand::reinterpret(words[index]);
    }
}

/// A row's results of the four tiles from the register `first`.
#[cube]
fn gathered(sums: &Array<Pair>, #[comptime] first: usize) -> Vector<f32, Outputs> {
    let mut results = Vector::<f32, Outputs>::empty();
    #[unroll]
    for index in 0..8usize {
        results.insert(index, sums[comptime!(first + index / 2 * 2)].extract(comptime!(index % 2)));
    }
    results
}
