//! The exact tokens of a plane's rows, which go from memory straight into fragments.
//!
//! Nothing has brought them into the range of f16, and the keys still have their offsets. So both products are of sums of bf16.

use super::fragments::{channel_of, other_of_half, plane_row, quad_of_half, result_of};
use super::queries::exact_fragment;
use super::softmax::{Exponents, Softmax};
use super::tiling::Tiling;
use crate::attention::MASKED;
use crate::attention::exact::ExactTokens;
use crate::attention::mma::Results;
use crate::attention::mma::lanes::fragment_column;
use crate::attention::mma::products::{add_exact_product, row_register, terms_of, zeros};
use crate::attention::work::{Call, Work};
use crate::common::operands::Operand;
use crate::common::tokens::Strided;
use crate::common::{Quad, widen_quad};
use cubecl::prelude::*;
use half::{bf16, f16};
use turboquant_core::Side;

/// Takes them a fragment's depth at a time.
#[cube]
pub(super) fn add_exact_tokens<E: Float, N: Size>(
    queries: &Strided<E, N>,
    keys: &Strided<E, N>,
    values: &Strided<E, N>,
    exact: &[Vector<E, N>],
    call: &Call,
    work: &Work,
    has_chunk: bool,
    softmax: &mut Softmax,
    #[comptime] tiling: Tiling,
) {
    let tokens = ExactTokens::of_rows(
        call,
        work,
        comptime!(16 * tiling.blocks),
        true,
        comptime!(tiling.tile.spec.layout),
    )
    .with_chunk(has_chunk);
    for first in
        range_stepped(0usize, tokens.count, comptime!(tiling.tile.geometry.fragment_depth()))
    {
        // This is zero, but keeps the queries from being held in registers through the loop.
        let work = work.skip_rows(first as u32 & CUBE_POS_Z);
        let mut logits = scores(queries, keys, exact, call, &work, &tokens, first, tiling);
        make_logits(call, &work, &tokens, &mut logits, first, tiling);
        softmax.admit(&mut logits);
        softmax.rescale();
        softmax.weigh(&mut logits, &Exponents::plain(tiling), 1.0f32);
        add_values(values, exact, &tokens, &logits, &mut softmax.sums, first, tiling);
    }
}

#[cube]
fn scores<E: Float, N: Size>(
    queries: &Strided<E, N>,
    keys: &Strided<E, N>,
    exact: &[Vector<E, N>],
    call: &Call,
    work: &Work,
    tokens: &ExactTokens,
    first: usize,
    #[comptime] tiling: Tiling,
) -> Array<Results> {
    let (geometry, depth) =
        comptime!((tiling.tile.geometry, tiling.tile.geometry.fragment_depth()));
    let (groups, own_keys) = comptime!((depth / 16, geometry.own_rows()));
    let mut scores = zeros(comptime!(2 * groups * tiling.own_rows()));
    #[unroll]
    for group in 0..groups {
        let mut read = Sequence::<Array<Vector<E, N>>>::new();
        #[unroll]
        for key in 0..own_keys {
            let token = first + comptime!(16 * group) + other_of_half(key, geometry);
            read.push(tokens.read_quads(
                exact,
                keys,
                token,
                fragment_column(geometry),
                4usize,
                comptime!(tiling.tile.dim(Side::Keys) / 16),
                comptime!(Side::Keys),
            ));
        }
        #[unroll]
        for step in 0..comptime!(tiling.tile.steps(Side::Keys)) {
            let mut halves = Array::<Quad>::new(2usize);
            #[unroll]
            for half in 0..2usize {
                halves[half] = widen_quad(
                    read.index(comptime!(half % own_keys)),
                    comptime!((2 * step + half) / own_keys),
                );
            }
            let terms = terms_of::<E>(&halves, false, geometry);
            #[unroll]
            for block in 0..comptime!(tiling.blocks) {
                let result =
                    comptime!(result_of(geometry, groups, block * geometry.own_rows(), group, 0));
                add_exact_product(
                    &exact_fragment(queries, call, work, block, step, tiling),
                    &terms,
                    &mut scores,
                    result,
                    geometry,
                );
            }
        }
    }
    scores
}

#[cube]
fn make_logits(
    call: &Call,
    work: &Work,
    tokens: &ExactTokens,
    scores: &mut Array<Results>,
    first: usize,
    #[comptime] tiling: Tiling,
) {
    let geometry = comptime!(tiling.tile.geometry);
    let groups = comptime!(geometry.fragment_depth() / 16);
    #[unroll]
    for row in 0..comptime!(tiling.own_rows()) {
        let seen = work.seen(call, plane_row(row, geometry), comptime!(tiling.tile.spec.layout));
        #[unroll]
        for index in 0..comptime!(4 * groups) {
            let token =
                first + comptime!(index / 4 * 16 + index % 4) + 4 * fragment_column(geometry);
            let (at, within) =
                comptime!((result_of(geometry, groups, row, index / 4, index / 2 % 2), index % 2));
            let mut pair = scores[at];
            pair.insert(
                within,
                select(
                    tokens.is_seen(token, &seen),
                    call.capped(pair.extract(within) * call.scale),
                    MASKED,
                ),
            );
            scores[at] = pair;
        }
    }
}

#[cube]
fn add_values<E: Float, N: Size>(
    values: &Strided<E, N>,
    exact: &[Vector<E, N>],
    tokens: &ExactTokens,
    weights: &Array<Results>,
    sums: &mut Array<Results>,
    first: usize,
    #[comptime] tiling: Tiling,
) {
    let (geometry, groups) = comptime!((tiling.tile.geometry, tiling.tile.groups(Side::Values)));
    let mut blocks = Sequence::<Array<Operand<bf16>>>::new();
    #[unroll]
    for block in 0..comptime!(tiling.blocks) {
        let mut halves = Array::<Quad>::new(2usize);
        #[unroll]
        for half in 0..2usize {
            let mut quad = Quad::empty();
            #[unroll]
            for within in 0..4usize {
                let pair = weights[comptime!(4 * block + row_register(geometry, half, within / 2))];
                quad.insert(within, pair.extract(comptime!(within % 2)));
            }
            halves[half] = quad;
        }
        // Two terms are enough for a weight.
        blocks.push(terms_of::<f16>(&halves, true, geometry));
    }
    // On NVIDIA's cards both halves have the same tokens, and their channels are in one quad.
    let (tokens_read, quad) =
        (comptime!(geometry.fragment_depth() / 4), other_of_half(0usize, geometry) / 4);
    let mut read = Sequence::<Array<Vector<E, N>>>::new();
    #[unroll]
    for index in 0..tokens_read {
        let token =
            first + 4 * quad_of_half(0usize, comptime!(index / 4), geometry) + comptime!(index % 4);
        read.push(tokens.read_quads(
            exact,
            values,
            token,
            quad,
            4usize,
            groups,
            comptime!(Side::Values),
        ));
    }
    #[unroll]
    for group in 0..groups {
        let mut halves = Array::<Quad>::new(2usize);
        #[unroll]
        for half in 0..2usize {
            let mut channels = Quad::empty();
            #[unroll]
            for token in 0..4usize {
                let quad =
                    widen_quad(read.index(comptime!((4 * half + token) % tokens_read)), group);
                channels.insert(token, channel_of(quad, other_of_half(half, geometry)));
            }
            halves[half] = channels;
        }
        let terms = terms_of::<E>(&halves, false, geometry);
        #[unroll]
        for block in 0..comptime!(tiling.blocks) {
            let result =
                comptime!(result_of(geometry, groups, block * geometry.own_rows(), group, 0));
            add_exact_product(blocks.index(block), &terms, sums, result, geometry);
        }
    }
}
