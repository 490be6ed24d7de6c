//! The two matrix products, with codes decoded into their operands.

use super::tile::Tile;
use super::{BLOCK_ROWS, Operand, Results, fragment_column, fragment_row, key_run, value_run};
use crate::attention::plan::Blueprint;
use crate::common::Quad;
use crate::common::codes::code_of;
use crate::common::decoder::{Decoder, decode_pair, look_up};
use cubecl::prelude::*;
use half::bf16;
use turboquant_core::Side;

/// Rounds two floats into one register.
#[cube]
pub(super) fn operand(low: f32, high: f32) -> Operand {
    let mut pair = Results::empty();
    pair.insert(0usize, low);
    pair.insert(1usize, high);
    Operand::cast_from(pair)
}

/// One pair of a run. Table points and signed bytes are both exact in bf16.
#[cube]
fn decode(
    taken: &Array<u32>,
    tables: &Shared<[u32]>,
    #[comptime] pair: usize,
    #[comptime] decoder: Decoder,
) -> Operand {
    let bits = comptime!(decoder.side.part.codec.code_bits());
    let code = if comptime!(bits == 8) {
        // One byte permute, where a shift and a mask are two instructions.
        u32::cast_from(
            Vector::<u8, Const<4>>::reinterpret(taken[pair / 4]).extract(comptime!(pair % 4)),
        )
    } else {
        code_of(taken, pair, bits)
    };
    if comptime!(decoder.side.table().is_some()) {
        Operand::reinterpret(look_up(tables, code, decoder))
    } else {
        let (x, y) = decode_pair(tables, code, decoder);
        operand(x, y)
    }
}

/// The A operands of the scores, four registers each.
///
/// A product takes one quad of each lane's channels. With two blocks of rows, the upper and lower
/// halves of a fragment hold that quad for each block. With one block they hold two successive
/// quads instead, and the fragment serves two products, each of which keeps half of its result.
#[cube]
pub(super) fn query_operands(
    rotated: &Shared<[Quad]>,
    #[comptime] blueprint: Blueprint,
) -> Array<Operand> {
    let quads = comptime!(blueprint.spec.keys.quads());
    let blocks = comptime!(blueprint.rows / BLOCK_ROWS);
    let steps = comptime!(quads / 4);
    let mut operands = Array::<Operand>::new(comptime!(2 * blocks * steps));
    #[unroll]
    for step in 0..steps {
        #[unroll]
        for block in 0..blocks {
            let row = block * BLOCK_ROWS + fragment_row();
            let quad = rotated[row * quads + fragment_column() * steps + step];
            let half = comptime!(step * blocks + block);
            let first = comptime!(half / 2 * 4 + half % 2);
            operands[first] = operand(quad.extract(0usize), quad.extract(1usize));
            operands[first + 2] = operand(quad.extract(2usize), quad.extract(3usize));
        }
    }
    operands
}

/// This lane's unscaled scores, `[blocks, tile_tokens / 4]`.
#[cube]
pub(super) fn scores(
    tile: &Tile,
    queries: &Array<Operand>,
    tables: &Shared<[u32]>,
    #[comptime] blueprint: Blueprint,
) -> Array<f32> {
    let mma = cmma::MmaDefinition::<bf16, bf16, f32>::new(16usize, 8usize, 16usize);
    let decoder = comptime!(Decoder::new(blueprint.spec, Side::Keys, blueprint.table_copies));
    let blocks = comptime!(blueprint.rows / BLOCK_ROWS);
    let per_block = comptime!(blueprint.tile_tokens / 4);
    let mut scores = Array::<f32>::new(comptime!(blocks * per_block));
    #[unroll]
    for group in 0..comptime!(blueprint.tile_tokens / 8) {
        let taken = tile.key(group);
        let mut upper = zero_results();
        let mut lower = zero_results();
        #[unroll]
        for step in 0..comptime!(key_run(blueprint.spec).pairs / 2) {
            let mut a = Array::<Operand>::new(4usize);
            let mut b = Array::<Operand>::new(2usize);
            #[unroll]
            for register in 0..4usize {
                a[register] = queries[comptime!(step * blocks / 2 * 4 + register)];
            }
            b[0] = decode(&taken, tables, comptime!(2 * step), decoder);
            b[1] = decode(&taken, tables, comptime!(2 * step + 1), decoder);
            if comptime!(blocks == 1 && step % 2 == 1) {
                mma.execute_inplace(&a, &b, &mut lower);
            } else {
                mma.execute_inplace(&a, &b, &mut upper);
            }
        }
        #[unroll]
        for within in 0..2usize {
            let index = comptime!(2 * group + within);
            if comptime!(blocks == 1) {
                scores[index] = upper[0].extract(within) + lower[1].extract(within);
            } else {
                scores[index] = upper[0].extract(within);
                scores[per_block + index] = upper[1].extract(within);
            }
        }
    }
    scores
}

#[cube]
fn zero_results() -> Array<Results> {
    let mut results = Array::<Results>::new(2usize);
    results[0] = Results::new(0.0f32);
    results[1] = Results::new(0.0f32);
    results
}

/// Adds the tile's weighted values to `sums`: `[blocks, channels of the lane's run]`, each for the
/// two queries of the lane's fragment column. `weights` is `[blocks, tile_tokens / 8]`.
#[cube]
pub(super) fn add_values(
    tile: &Tile,
    weights: &Array<Operand>,
    tables: &Shared<[u32]>,
    sums: &mut Array<Results>,
    #[comptime] blueprint: Blueprint,
) {
    let mma = cmma::MmaDefinition::<bf16, bf16, f32>::new(16usize, 8usize, 16usize);
    let decoder = comptime!(Decoder::new(blueprint.spec, Side::Values, blueprint.table_copies));
    let pairs = comptime!(value_run(blueprint.spec).pairs);
    let groups = comptime!(blueprint.tile_tokens / 8);
    #[unroll]
    for step in 0..comptime!(groups / 2) {
        #[unroll]
        for pair in 0..pairs {
            // A look-up gives two channels of a token, and an operand wants two tokens of a channel.
            let mut a = Array::<Operand>::new(4usize);
            #[unroll]
            for half in 0..2usize {
                let index = comptime!(4 * step + 2 * half);
                let first = decode(&tile.value(index), tables, pair, decoder);
                let second = decode(&tile.value(comptime!(index + 1)), tables, pair, decoder);
                #[unroll]
                for channel in 0..2usize {
                    let mut tokens = Operand::empty();
                    tokens.insert(0usize, first.extract(channel));
                    tokens.insert(1usize, second.extract(channel));
                    a[2 * half + channel] = tokens;
                }
            }
            #[unroll]
            for block in 0..comptime!(blueprint.rows / BLOCK_ROWS) {
                let mut b = Array::<Operand>::new(2usize);
                let mut c = Array::<Results>::new(2usize);
                let first_sum = comptime!(2 * (block * pairs + pair));
                #[unroll]
                for half in 0..2usize {
                    b[half] = weights[comptime!(block * groups + 2 * step + half)];
                    c[half] = sums[first_sum + half];
                }
                mma.execute_inplace(&a, &b, &mut c);
                sums[first_sum] = c[0];
                sums[first_sum + 1] = c[1];
            }
        }
    }
}
