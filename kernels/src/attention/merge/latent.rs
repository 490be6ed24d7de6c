//! The part of an exact token's logit that its latent gives. A unit has its column of each already, as a value.

use super::{MergeBlueprint, read_values};
use crate::attention::destination::Query;
use crate::attention::exact::ExactTokens;
use crate::attention::queries::add_dot;
use crate::common::tokens::Strided;
use crate::common::{Quad, opaque, widen_quad};
use cubecl::prelude::*;
use turboquant_core::Layout;

/// A `column` of the channels of a query that meet a latent, if there is one.
#[cube]
pub(super) fn query_quad<E: Float, N: Size>(
    queries: &Strided<E, N>,
    query: &Query,
    column: usize,
    #[comptime] layout: Layout,
) -> Quad {
    let width = N::value();
    let mut quad = Quad::new(0.0f32);
    if comptime!(layout.variant().is_latent) {
        let mut vectors = Array::<Vector<E, N>>::new(comptime!(4 / width));
        #[unroll]
        for load in 0..comptime!(4 / width) {
            let at = column * comptime!(4 / width) + load;
            vectors[load] = queries.read(query.sequence, query.head, query.token, at);
        }
        quad = widen_quad(&vectors, 0usize);
    }
    quad
}

/// Adds it to `dots`, `[tokens, key_units]`. `values` has the unit's first batch, before and after.
#[cube]
pub(super) fn add_dots<E: Float, N: Size>(
    query: Quad,
    exact: &[Vector<E, N>],
    chunk: &Strided<E, N>,
    tokens: &ExactTokens,
    values: &mut Array<Vector<E, N>>,
    dots: &mut Shared<[f32]>,
    #[comptime] blueprint: MergeBlueprint,
) {
    let (columns, slices, key_units) =
        comptime!((blueprint.columns(), blueprint.slices(), blueprint.key_units()));
    // With that stride, the units that add these up read different banks.
    let (batch, stride) = comptime!((blueprint.value_batch() * slices, columns + key_units));
    let (slice, column) = (UNIT_POS as usize / columns, UNIT_POS as usize % columns);
    let mut products = Shared::<[f32]>::new_slice(comptime!(batch * stride));
    for first in range_stepped(0usize, tokens.count, batch) {
        if first > 0 {
            read_values(exact, chunk, tokens, first + slice, values, blueprint);
            sync_cube();
        }
        #[unroll]
        for index in 0..comptime!(blueprint.value_batch()) {
            products[(comptime!(index * slices) + slice) * stride + column] =
                add_dot(0.0f32, query, widen_quad(&*values, index));
        }
        sync_cube();
        let all = key_units * min(tokens.count - first, batch);
        for index in range_stepped(UNIT_POS as usize, all, comptime!(blueprint.units)) {
            let (start, own) = (index / key_units * stride, index % key_units);
            let mut sum = f32::new(0.0f32);
            #[unroll]
            for step in 0..comptime!(columns.div_ceil(key_units)) {
                let at = comptime!(step * key_units) + own;
                sum += select(at < columns, products[start + at], 0.0f32);
            }
            dots[first * key_units + index] += sum;
        }
    }
    if tokens.count > batch {
        // A compiler would otherwise keep the first batch's addresses for this.
        read_values(exact, chunk, tokens, opaque(slice), values, blueprint);
    }
}
