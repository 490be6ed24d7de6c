//! A plane's queries, as they are given and as operands.

use super::fragments::{
    f16_exponent, inverse_power_of_two, plane_row, power_of_two, quad_of_half, row_of_half,
};
use super::tiling::Tiling;
use crate::attention::mma::lanes::columns_max;
use crate::attention::mma::products::{row_register, terms_of};
use crate::attention::work::{Call, Work};
use crate::common::operands::{Operand, operand};
use crate::common::tokens::Strided;
use crate::common::{Quad, largest_of};
use cubecl::prelude::*;
use half::{bf16, f16};
use turboquant_core::Side;

/// `[blocks, steps]` fragments of f16, in which queries of 16 bits lose nothing, and the factor on each of the lane's rows. That
/// has the softmax's scale, but is never negative.
#[cube]
pub(super) fn load<E: Float, N: Size>(
    queries: &Strided<E, N>,
    call: &Call,
    work: &Work,
    #[comptime] tiling: Tiling,
) -> (Array<Operand<f16>>, Array<f32>) {
    let (geometry, steps) = comptime!((tiling.tile.geometry, tiling.tile.steps(Side::Keys)));
    let mut registers = Array::<Operand<f16>>::new(comptime!(4 * tiling.blocks * steps));
    let mut factors = Array::<f32>::new(comptime!(tiling.own_rows()));
    let mut given = Array::<Quad>::new(comptime!(2 * tiling.blocks * steps));
    #[unroll]
    for row in 0..comptime!(tiling.own_rows()) {
        factors[row] = 0.0f32;
    }
    #[unroll]
    for fragment in 0..comptime!(tiling.blocks * steps) {
        let halves = halves_of(
            queries,
            call,
            work,
            comptime!(fragment / steps),
            comptime!(fragment % steps),
            tiling,
        );
        #[unroll]
        for half in 0..2usize {
            let row = comptime!(row_of_half(geometry, fragment / steps, half));
            given[2 * fragment + half] = halves[half];
            factors[row] = max(factors[row], largest_of(halves[half].abs()));
        }
    }
    let mut gains = Array::<f32>::new(comptime!(tiling.own_rows()));
    #[unroll]
    for row in 0..comptime!(tiling.own_rows()) {
        let exponent = f16_exponent(columns_max(factors[row], geometry));
        let gain = inverse_power_of_two(exponent);
        gains[row] = select(call.scale < 0.0f32, -gain, gain);
        factors[row] = power_of_two(exponent) * call.scale.abs();
    }

    #[unroll]
    for index in 0..comptime!(4 * tiling.blocks * steps) {
        let (fragment, half, pair) = comptime!((index / 4, index / 2 % 2, index % 2));
        let (quad, gain) = (
            given[2 * fragment + half],
            gains[comptime!(row_of_half(geometry, fragment / steps, half))],
        );
        registers[comptime!(4 * fragment + row_register(geometry, half, pair))] = operand::<f16>(
            quad.extract(comptime!(2 * pair)) * gain,
            quad.extract(comptime!(2 * pair + 1)) * gain,
        );
    }
    (registers, factors)
}

/// A block's `step`th fragment for an exact product, without the softmax's scale.
#[cube]
pub(super) fn exact_fragment<E: Float, N: Size>(
    queries: &Strided<E, N>,
    call: &Call,
    work: &Work,
    #[comptime] block: usize,
    step: usize,
    #[comptime] tiling: Tiling,
) -> Array<Operand<bf16>> {
    terms_of::<E>(
        &halves_of(queries, call, work, block, step, tiling),
        true,
        comptime!(tiling.tile.geometry),
    )
}

#[cube]
fn halves_of<E: Float, N: Size>(
    queries: &Strided<E, N>,
    call: &Call,
    work: &Work,
    #[comptime] block: usize,
    step: usize,
    #[comptime] tiling: Tiling,
) -> Array<Quad> {
    let geometry = comptime!(tiling.tile.geometry);
    let mut halves = Array::<Quad>::new(2usize);
    #[unroll]
    for half in 0..2usize {
        let row = plane_row(comptime!(row_of_half(geometry, block, half)), geometry);
        halves[half] = work.query(
            queries,
            call,
            row,
            quad_of_half(step, half, geometry),
            comptime!(tiling.tile.spec.layout),
        );
    }
    halves
}
