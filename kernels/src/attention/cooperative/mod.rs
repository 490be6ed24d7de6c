//! The routine for cooperative matrices: the way to matrix cores whose layout is not known, at any
//! plane width. Its only plane operations are those of the matrices.
//!
//! A cube decodes a tile into shared memory as f16, and its planes multiply from there. A tile has two
//! phases, with a barrier after each. One has the products: this tile's scores, and the last one's
//! values. The other has this tile's softmax, and decodes its values and the next one's keys.

mod emulated;
mod geometry;
mod matrix;
mod products;
pub(super) mod routine;
mod softmax;
mod stage;

use super::blueprint::Blueprint;
use super::queries::{SharedQueries, load_balance};
use super::work::{Call, Work, share};
use crate::common::decoder::{Decoder, fill_tables};
use crate::common::tokens::{Strided, block_start};
use cubecl::ir::FastMath;
use cubecl::prelude::*;
use geometry::Geometry;
use matrix::Operands;
use products::Products;
use softmax::Softmax;
use stage::{Codes, Metadata};
use turboquant_core::Side;

/// Tiles are vectors of `W` operands in `X` words, and weights are words of `P`.
#[cube(launch_unchecked, fast_math = FastMath::ReducedPrecision | FastMath::AllowContraction)]
fn decode_cooperative<E: Float, O: Numeric, K: Size, V: Size, W: Size, X: Size, P: Size>(
    queries: &Strided<E, Const<1>>,
    key_codes: &[Vector<u32, K>],
    value_codes: &[Vector<u32, V>],
    pool: &[u32],
    constants: &[u32],
    exact: &[E],
    partials: &mut [f32],
    call: &Call,
    #[comptime] blueprint: Blueprint,
    #[define(E)] _element: ElemType,
    #[define(O)] _operand: ElemType,
) {
    let geometry = comptime!(Geometry::new(blueprint));
    let spec = comptime!(blueprint.spec);
    let layout = comptime!(spec.layout);
    let tokens = comptime!(blueprint.tile_tokens as u32);
    let copies = comptime!(blueprint.table_copies);

    let work = Work::of_cube(call, comptime!(blueprint.rows), layout);
    let mut tables = Shared::<[u32]>::new_slice(comptime!(Decoder::shared_words(spec, copies)));
    fill_tables(constants, &mut tables, spec, copies, comptime!(blueprint.units), true);
    let mut queries = SharedQueries::load(queries, constants, call, &work, blueprint);
    let end = work.coded_end(call, comptime!(blueprint.rows - 1), layout);
    let span = share(work.coded_start(call, 0usize, layout), end, work.split, work.splits, tokens);

    // Loads past the span take its last tile again, and nothing uses them.
    let last = max(span.stop, tokens) - tokens;
    let mut keys = Codes::new(comptime!(Side::Keys), geometry);
    let mut values = Codes::new(comptime!(Side::Values), geometry);
    let mut metadata = Metadata::new(geometry);
    let first_block = block_start(
        call.descriptor.page(work.stream, span.start as usize, layout),
        work.stream,
        layout,
    );
    keys.load(key_codes, first_block, span.start);
    values.load(value_codes, first_block, span.start);
    metadata.load(pool, first_block, span.start);
    let mut next = min(span.start + tokens, last);
    let mut next_block =
        block_start(call.descriptor.page(work.stream, next as usize, layout), work.stream, layout);
    let mut later_id = call.descriptor.page(work.stream, min(next + tokens, last) as usize, layout);

    let mut tiles = Operands::<O, W>::new(
        comptime!(4 * geometry.tile_octets()),
        comptime!(geometry.cores.store_words),
    );
    let mut weights =
        Operands::<O, P>::new(comptime!(geometry.padded_rows() * geometry.weight_stride()), 1usize);
    let mut scores =
        Shared::<[f32]>::new_aligned_slice(comptime!(geometry.score_floats()), 32usize);
    let mut softmax = Softmax::new(call, &work, geometry);
    queries.rotate::<E>(&load_balance::<E>(exact, &work, blueprint));
    softmax.stage_queries::<O, W, X>(&queries.rotated, &mut tiles);
    sync_cube();
    let mut products = Products::new(&tiles, geometry);
    sync_cube();

    keys.decode::<O, W, X>(&tables, &mut tiles);
    metadata.share(span.start);
    keys.load(key_codes, next_block, next);
    metadata.load(pool, next_block, next);
    sync_cube();

    for start in range_stepped(span.start, span.stop, tokens) {
        let is_new_page =
            start == span.start || start % comptime!(layout.page_tokens() as u32) == 0;
        if is_new_page {
            softmax.share_offset(&queries.plain, &metadata);
        }
        products.score(&tiles, &mut scores);
        if start != span.start {
            products.add_values(&weights, &tiles);
        }
        sync_cube();

        // All that has arrived is taken before any new load starts, so a load has a whole tile's time.
        let next_keys = keys.take();
        let own_values = values.take();
        metadata.share(start + tokens);
        values.load(value_codes, next_block, next);
        next = min(next + tokens, last);
        next_block = block_start(later_id, work.stream, layout);
        later_id = call.descriptor.page(work.stream, min(next + tokens, last) as usize, layout);
        keys.load(key_codes, next_block, next);
        metadata.load(pool, next_block, next);

        // With the softmax's branch between them, a compiler does not hold both sides in registers.
        next_keys.decode::<O, W, X>(&tables, &mut tiles);
        softmax.weigh(call, &scores, &metadata, start, is_new_page, &mut weights);
        own_values.decode::<O, W, X>(&tables, &mut tiles);
        sync_cube();

        if softmax.has_overflowed(start) {
            softmax.raise(&mut weights);
            if start != span.start {
                products.rescale(&softmax.factors, &mut scores);
            }
        }
    }
    if span.start < span.stop {
        products.add_values(&weights, &tiles);
    }

    softmax.finish(partials, call, &work);
    products.write(&softmax.factors, &mut scores, partials, call, &work);
}
