//! A tile of exact tokens, for a plane of the register routine. Its sums are in the model's basis.

use super::exp::exp;
use super::lanes::{fragment_column, fragment_row, operand_row, own_row};
use super::products::{add_exact_product, terms_in, terms_of, zeros};
use super::softmax::{Softmax, transposed};
use super::tables::Tables;
use super::tile::{Tile, token_of_score};
use super::values::add_values;
use super::{blocks, own_rows, value_run};
use crate::attention::MASKED;
use crate::attention::blueprint::Blueprint;
use crate::attention::exact::ExactTokens;
use crate::attention::work::{Call, Work};
use crate::common::tokens::Strided;
use crate::common::{Quad, copy, widen_quad};
use cubecl::prelude::*;
use half::bf16;
use turboquant_core::Side;

const TILE_TOKENS: usize = 16;

/// The most that the rows of a cube have.
pub(super) fn tiles(blueprint: Blueprint) -> usize {
    let format = blueprint.spec.format();
    let has_window = blueprint.spec.layout.old_age().is_none();
    let window = if has_window { format.window_tokens() + blueprint.rows - 1 } else { 1 };
    (format.sink_tokens() + window).div_ceil(TILE_TOKENS)
}

/// The softmax of the cube's `tile`th.
#[cube]
pub(super) fn attend<E: Float, N: Size>(
    queries: &Strided<E, N>,
    exact: &[Vector<E, N>],
    call: &Call,
    work: &Work,
    tables: &Tables,
    tile: usize,
    #[comptime] decode: Blueprint,
) -> Softmax {
    let blueprint = comptime!(Blueprint { tile_tokens: TILE_TOKENS, ..decode });
    let tokens = ExactTokens::of_rows(
        call,
        work,
        comptime!(blueprint.rows),
        false,
        comptime!(blueprint.spec.layout),
    );
    let first = tile * TILE_TOKENS;
    let mut softmax = Softmax::new(call, work, blueprint);
    if first < tokens.count {
        let values = values_of(queries, exact, &tokens, first, blueprint);
        let logits = logits(queries, exact, call, work, &tokens, first, blueprint);
        softmax.raise_to(&logits);
        let mut weights = Array::<f32>::new(logits.len());
        #[unroll]
        for index in 0..logits.len() {
            weights[index] =
                exp(logits[index] - softmax.reference[index / 2], comptime!(blueprint.geometry));
            softmax.totals[index / 2] += weights[index];
        }
        // A few of these often have most of a row's weight, so both sides go in two terms of bf16.
        let (high, low) = (take_term(&mut weights, blueprint), take_term(&mut weights, blueprint));
        add_values(values.index(0usize), &high, tables, &mut softmax.sums, blueprint);
        add_values(values.index(0usize), &low, tables, &mut softmax.sums, blueprint);
        #[unroll]
        for term in 1..values.len() {
            add_values(values.index(term), &high, tables, &mut softmax.sums, blueprint);
        }
    }
    softmax
}

#[cube]
fn logits<E: Float, N: Size>(
    queries: &Strided<E, N>,
    exact: &[Vector<E, N>],
    call: &Call,
    work: &Work,
    tokens: &ExactTokens,
    first: usize,
    #[comptime] blueprint: Blueprint,
) -> Array<f32> {
    let (geometry, steps) = comptime!((blueprint.geometry, blueprint.spec.keys.quads() / 4));
    let column = fragment_column(geometry);
    let mut read = Sequence::<Array<Vector<E, N>>>::new();
    #[unroll]
    for group in 0..2usize {
        let token = first + token_of_score(group, blueprint) as usize;
        read.push(tokens.read_quads(
            exact,
            queries,
            token,
            column,
            4usize,
            steps,
            comptime!(Side::Keys),
        ));
    }
    let mut scores = zeros(4usize);
    #[unroll]
    for step in 0..steps {
        let (mut keys, mut rows) = (Array::<Quad>::new(2usize), Array::<Quad>::new(2usize));
        #[unroll]
        for half in 0..2usize {
            let row = operand_row(comptime!(half % blocks(blueprint)), blueprint);
            keys[half] = widen_quad(read.index(half), step);
            rows[half] =
                work.query(queries, call, row, 4 * step + column, comptime!(blueprint.spec.layout));
        }
        add_exact_product(
            &terms_of::<E>(&keys, true, geometry),
            &terms_of::<E>(&rows, false, geometry),
            &mut scores,
            0usize,
            geometry,
        );
    }
    let mut logits = Array::<f32>::new(comptime!(2 * own_rows(blueprint)));
    #[unroll]
    for index in 0..logits.len() {
        let (row, group) = comptime!((index / 2, index % 2));
        let logit = scores[comptime!(row / 2 * 2 + group)].extract(comptime!(row % 2)) * call.scale;
        let is_seen = tokens.is_seen(
            first + token_of_score(group, blueprint) as usize,
            &work.seen(call, own_row(row, blueprint), comptime!(blueprint.spec.layout)),
        );
        logits[index] = select(is_seen, call.capped(logit), MASKED);
    }
    logits
}

/// The operands nearest to some `weights`, which keep what is left of them.
#[cube]
fn take_term(weights: &mut Array<f32>, #[comptime] blueprint: Blueprint) -> Array<u32> {
    let operands = transposed(&*weights, blueprint);
    #[unroll]
    for index in 0..weights.len() {
        let nearest = f32::cast_from(bf16::cast_from(weights[index]));
        weights[index] -= nearest;
    }
    operands
}

/// One or two terms. The queries stand in for a chunk, which is never read.
#[cube]
fn values_of<E: Float, N: Size>(
    queries: &Strided<E, N>,
    exact: &[Vector<E, N>],
    tokens: &ExactTokens,
    first: usize,
    #[comptime] blueprint: Blueprint,
) -> Sequence<Tile> {
    let (geometry, quads) = comptime!((blueprint.geometry, value_run(blueprint).pairs / 2));
    let mut words = Sequence::<Array<u32>>::new();
    let element = elem_type_of::<E>();
    #[unroll]
    for _ in 0..comptime!(terms_in(element).min(2)) {
        words.push(Array::<u32>::new(comptime!(TILE_TOKENS / 2 * quads)));
    }
    #[unroll]
    for pair in 0..comptime!(TILE_TOKENS / 8) {
        let (token, quad) =
            (first + 8 * pair + fragment_column(geometry), fragment_row(geometry) * quads);
        let earlier =
            tokens.read_quads(exact, queries, token, quad, 1usize, quads, comptime!(Side::Values));
        let later = tokens.read_quads(
            exact,
            queries,
            token + 4,
            quad,
            1usize,
            quads,
            comptime!(Side::Values),
        );
        #[unroll]
        for quad in 0..quads {
            let mut halves = Array::<Quad>::new(2usize);
            halves[0] = widen_quad(&earlier, quad);
            halves[1] = widen_quad(&later, quad);
            let terms = terms_of::<E>(&halves, false, geometry);
            #[unroll]
            for term in 0..words.len() {
                #[unroll]
                for register in 0..4usize {
                    let at =
                        comptime!(2 * ((2 * pair + register / 2) * quads + quad) + register % 2);
                    words.index_mut(term)[at] = u32::reinterpret(terms[4 * term + register]);
                }
            }
        }
    }
    let mut tiles = Sequence::<Tile>::new();
    #[unroll]
    for term in 0..words.len() {
        tiles.push(Tile::of_operands(copy::<u32>(words.index(term)), blueprint));
    }
    tiles
}
