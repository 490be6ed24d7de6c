//! The product of a few rows with a layer's weights, on tensor cores with the `m16n8k16` fragment layout.
//!
//! Its time is that of reading the weights. A cube takes two tiles of 16 outputs, and its planes share out the inputs. Each
//! plane copies just what it will multiply, a few chunks ahead, and so waits for no other. The order of every sum is the same for any number of rows.
//!
//! With a norm, the input is multiplied by its gains first, and the sums are divided by its root mean square last.

use super::shared::{
    Fusion, LANES, Operand, Operands, Pair, Sizes, add_squares, finish, multiply, scaled,
};
use cubecl::prelude::*;
use half::bf16;
use turboquant_kernels::async_copy::{self, Words};

/// Outputs in a tile.
pub(super) const TILE: usize = 16;
/// Inputs that a plane loads at a time. They are a whole cache line of a row: by halves, the weights come a fifth slower.
const CHUNK: usize = 64;
/// The copies that those take.
const COPIES: usize = CHUNK / 8;
/// Rows in a B operand.
pub(super) const BLOCK: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Blueprint {
    pub blocks: usize,
    pub planes: usize,
    /// Chunks that a plane has on their way.
    pub stages: usize,
    pub fusion: Fusion,
}

impl Blueprint {
    /// Of a plane's stage: both tiles, each block, and any gains.
    fn stage_rows(&self) -> usize {
        2 * TILE + BLOCK * self.blocks + usize::from(self.fusion.has_norm)
    }

    pub fn shared_bytes(&self) -> usize {
        self.planes * (16 * self.stages * self.stage_rows() * COPIES + 4 * (2 * TILE + 1) * BLOCK)
    }
}

#[cube(launch_unchecked)]
pub(super) fn few_rows(
    input: &[Words],
    weight: &[Words],
    gain: &[Words],
    operands: &Operands<Const<1>>,
    output: &mut [Vector<bf16, Const<1>>],
    sizes: &Sizes,
    #[comptime] blueprint: Blueprint,
) {
    let (blocks, planes) = comptime!((blueprint.blocks, blueprint.planes));
    let plane = UNIT_POS_Y as usize;
    let fragment_row = UNIT_POS_X as usize / 4;
    let fragment_column = UNIT_POS_X as usize % 4;
    let first_output = sizes.output_of(CUBE_POS_X as usize * TILE);
    let chunks = sizes.inputs / CHUNK;

    // `[blocks, tiles, halves of a tile]`.
    let mut sums = Array::<Pair>::new(comptime!(4 * blocks));
    let mut squares = Array::<f32>::new(blocks);
    #[unroll]
    for index in 0..comptime!(4 * blocks) {
        sums[index] = Pair::new(0.0f32);
        squares[comptime!(index / 4)] = 0.0f32;
    }
    // `[planes, stages, rows, COPIES]`.
    let stages = comptime!(blueprint.stages);
    let mut ring =
        Shared::<[Words]>::new_slice(comptime!(planes * stages * blueprint.stage_rows() * COPIES));
    #[unroll]
    for stage in 0..stages {
        fetch(
            input,
            weight,
            gain,
            &mut ring,
            first_output,
            plane + comptime!(stage * planes),
            stage.runtime(),
            sizes,
            blueprint,
        );
    }
    let mut stage = 0usize.runtime();
    for chunk in range_stepped(plane, chunks, planes) {
        async_copy::wait(comptime!(stages - 1));
        sync_plane();
        #[unroll]
        for half in 0..2usize {
            // The order of the channels within a product is free.
            let column = 4 * half + fragment_column;
            let first = slot(stage, fragment_row, column, blueprint);
            let mut inputs = Array::<Words>::new(blocks);
            #[unroll]
            for block in 0..blocks {
                inputs[block] = ring[first + comptime!((2 * TILE + BLOCK * block) * COPIES)];
                if comptime!(blueprint.fusion.has_norm) {
                    let gains = ring[slot(
                        stage,
                        comptime!(blueprint.stage_rows() - 1).runtime(),
                        column,
                        blueprint,
                    )];
                    squares[block] = add_squares(squares[block], inputs[block]);
                    inputs[block] = scaled(inputs[block], gains, 1.0f32);
                }
            }
            #[unroll]
            for tile in 0..2usize {
                let upper = ring[first + comptime!(TILE * tile * COPIES)];
                let lower = ring[first + comptime!((TILE * tile + 8) * COPIES)];
                add_products(upper, lower, &inputs, &mut sums, tile, blocks);
            }
        }
        sync_plane();
        fetch(
            input,
            weight,
            gain,
            &mut ring,
            first_output,
            chunk + comptime!(stages * planes),
            stage,
            sizes,
            blueprint,
        );
        stage = select(stage == comptime!(stages - 1), 0usize, stage + 1);
    }

    // `[planes, tiles, rows of a block, TILE]`.
    let mut parts = Shared::<[f32]>::new_slice(comptime!(planes * 2 * BLOCK * TILE));
    let mut square_parts = Shared::<[f32]>::new_slice(comptime!(planes * BLOCK));
    #[unroll]
    for block in 0..blocks {
        if comptime!(block > 0) {
            sync_cube();
        }
        #[unroll]
        for index in 0..8usize {
            let row = 2 * fragment_column + comptime!(index % 2);
            let at = ((2 * plane + comptime!(index / 4)) * BLOCK + row) * TILE
                + comptime!(index / 2 % 2 * 8)
                + fragment_row;
            parts[at] = sums[comptime!(4 * block + index / 2)].extract(comptime!(index % 2));
        }
        let half = squares[block] + plane_shuffle_xor(squares[block], 1u32);
        let whole = half + plane_shuffle_xor(half, 2u32);
        if fragment_column == 0 {
            square_parts[plane * BLOCK + fragment_row] = whole;
        }
        sync_cube();

        let unit = UNIT_POS as usize;
        let row = comptime!(BLOCK * block) + unit / TILE;
        if unit < BLOCK * TILE && row < sizes.rows {
            let mut low = f32::new(0.0f32);
            let mut high = f32::new(0.0f32);
            let mut energy = f32::new(0.0f32);
            #[unroll]
            for other in 0..planes {
                low += parts[comptime!(2 * other * BLOCK * TILE) + unit];
                high += parts[comptime!((2 * other + 1) * BLOCK * TILE) + unit];
                energy += square_parts[comptime!(other * BLOCK) + unit / TILE];
            }
            if comptime!(blueprint.fusion.has_norm) {
                low *= sizes.norm_gain(energy);
                high *= sizes.norm_gain(energy);
            }
            let column = first_output + unit % TILE;
            finish(
                Vector::new(low),
                Vector::new(high),
                operands,
                output,
                row,
                column,
                sizes,
                comptime!(blueprint.fusion),
            );
        }
    }
}

/// Odd rows have their halves swapped, so that two neighbours are read from different banks.
#[cube]
fn slot(stage: usize, row: usize, column: usize, #[comptime] blueprint: Blueprint) -> usize {
    let own = UNIT_POS_Y as usize * comptime!(blueprint.stages) + stage;
    (own * comptime!(blueprint.stage_rows()) + row) * COPIES + (column ^ (row % 2 * 4))
}

/// Starts copying this lane's share of a chunk, as one group, which past the last is empty. The input comes this way too,
/// since a plain load would wait behind the copies before it.
#[cube]
fn fetch(
    input: &[Words],
    weight: &[Words],
    gain: &[Words],
    ring: &mut Shared<[Words]>,
    first_output: usize,
    chunk: usize,
    stage: usize,
    sizes: &Sizes,
    #[comptime] blueprint: Blueprint,
) {
    let (own_row, copy) = (UNIT_POS_X as usize / COPIES, UNIT_POS_X as usize % COPIES);
    let (first, column) = (slot(stage, own_row, copy, blueprint), COPIES * chunk + copy);
    if chunk < sizes.inputs / CHUNK {
        #[unroll]
        for pass in 0..comptime!((2 * TILE + BLOCK * blueprint.blocks) * COPIES / LANES) {
            let (at, rows) = (first + comptime!(pass * LANES), comptime!(pass * LANES / COPIES));
            if comptime!(rows < 2 * TILE) {
                let tile = first_output + comptime!(rows / TILE) * sizes.pair_offset;
                let source =
                    (tile + comptime!(rows % TILE) + own_row) * sizes.weight_stride + column;
                async_copy::start(&weight[source..source + 1], &mut ring[at..at + 1]);
            } else {
                let row = min(comptime!(rows - 2 * TILE) + own_row, sizes.rows - 1);
                let source = row * sizes.input_stride + column;
                async_copy::start(&input[source..source + 1], &mut ring[at..at + 1]);
            }
        }
        if comptime!(blueprint.fusion.has_norm) {
            if own_row == 0 {
                let at = first + comptime!((blueprint.stage_rows() - 1) * COPIES);
                async_copy::start(&gain[column..column + 1], &mut ring[at..at + 1]);
            }
        }
    }
    async_copy::commit();
}

/// Half a chunk of the upper and the lower half of a tile, times each block of rows.
#[cube]
fn add_products(
    upper: Words,
    lower: Words,
    inputs: &Array<Words>,
    sums: &mut Array<Pair>,
    #[comptime] tile: usize,
    #[comptime] blocks: usize,
) {
    #[unroll]
    for product in 0..comptime!(2 * blocks) {
        let (block, half) = comptime!((product % blocks, product / blocks));
        let mut weights = Array::<Operand>::new(4usize);
        let mut rows = Array::<Operand>::new(2usize);
        #[unroll]
        for register in 0..2usize {
            let word = comptime!(2 * half + register);
            weights[2 * register] = Operand::reinterpret(upper.extract(word));
            weights[2 * register + 1] = Operand::reinterpret(lower.extract(word));
            rows[register] = Operand::reinterpret(inputs[block].extract(word));
        }
        multiply(&weights, &rows, sums, comptime!(4 * block + 2 * tile));
    }
}
