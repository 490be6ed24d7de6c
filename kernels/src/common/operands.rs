//! What a lane holds of a matrix product.

use super::Quad;
use cubecl::prelude::*;

/// One register of an operand.
pub(crate) type Operand<F> = Vector<F, Const<2>>;
/// Two neighbouring results of a product.
pub(crate) type Results = Vector<f32, Const<2>>;

/// Rounds two floats into one register.
#[cube]
pub(crate) fn operand<F: Float>(low: f32, high: f32) -> Operand<F> {
    let mut pair = Results::empty();
    pair.insert(0usize, low);
    pair.insert(1usize, high);
    Operand::<F>::cast_from(pair)
}

/// Puts a product's four sums in its two results.
#[cube]
pub(crate) fn set_results(results: &mut Array<Results>, sums: Quad) {
    #[unroll]
    for half in 0..2usize {
        let mut pair = Results::empty();
        pair.insert(0usize, sums.extract(comptime!(2 * half)));
        pair.insert(1usize, sums.extract(comptime!(2 * half + 1)));
        results[half] = pair;
    }
}
