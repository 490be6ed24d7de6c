//! Flash attention over a slab's tiles. The planes of a cube share those, and divide the rows.

use super::exact::add_exact_tokens;
use super::results::{finish, resume, suspend};
use super::slab::{Slabs, Tiles};
use super::softmax::Softmax;
use super::tiling::Tiling;
use super::{by_planes, by_warpgroups};
use crate::async_copy::Words;
use crate::attention::destination::Destination;
use crate::attention::mma::lanes::own_plane;
use crate::attention::work::{Call, Work, share};
use crate::common::Quad;
use crate::common::tokens::Strided;
use cubecl::ir::FastMath;
use cubecl::prelude::*;

/// The `slab` of the launch that adds up the splits.
pub(super) const GATHER: u32 = u32::MAX;

/// A cube takes part in the launches whose slab its rows read, and leaves a partial result after each but the last. Where
/// the rows have several splits, it leaves one there too. `N` is at most 4.
#[cube(launch_unchecked, fast_math = FastMath::ReducedPrecision | FastMath::AllowContraction)]
pub(super) fn attend_staged<E: Float, N: Size>(
    queries: &Strided<E, N>,
    chunk_keys: &Strided<E, N>,
    chunk_values: &Strided<E, N>,
    exact: &[Vector<E, N>],
    pool: &[Vector<u32, Const<2>>],
    staged: &[Words],
    partials: &mut [Quad],
    destination: &mut Destination<E, N>,
    call: &Call,
    slab: u32,
    has_chunk: u32,
    #[comptime] tiling: Tiling,
    #[define(E)] _element: ElemType,
) {
    let (layout, tokens) = comptime!((tiling.tile.spec.layout, tiling.tile.tokens as u32));
    let whole = Work::of_cube(call, comptime!(tiling.rows()), layout);
    let slabs = Slabs::new(call, whole.stream, comptime!(tiling.tile));
    let begin = whole.coded_start(call, 0usize, layout);
    let end = whole.coded_end(call, comptime!(tiling.rows() - 1), layout);
    let first_slab = select(end > begin, slabs.of(begin), 0u32);
    let last_slab = select(end > begin, slabs.of(end - 1), 0u32);
    let gathers = slab == GATHER;
    if select(gathers, whole.split > 0 || whole.splits == 1, slab < first_slab || slab > last_slab)
    {
        terminate!();
    }

    let plane = own_plane(comptime!(tiling.tile.geometry));
    let work = whole.skip_rows(plane * comptime!(16 * tiling.blocks as u32));
    let slab_start = slabs.start(slab);
    let slab_end = select(gathers, 0u32, min(end, slabs.start(slab + 1)));
    let span = share(max(begin, slab_start), slab_end, whole.split, whole.splits, tokens);
    let tiles = Tiles::new(&slabs, slab, &span, comptime!(tiling.tile));

    let mut softmax = Softmax::new(tiling);
    if tiles.count > 0 {
        if comptime!(tiling.tile.by_warpgroups) {
            by_warpgroups::add_tiles(
                queries,
                pool,
                staged,
                &tiles,
                call,
                &work,
                &mut softmax,
                tiling,
            );
        } else {
            by_planes::add_tiles(queries, pool, staged, &tiles, call, &work, &mut softmax, tiling);
        }
    }
    let work = work.anew(call, layout);
    let resumed = select(gathers, work.splits, u32::cast_from(slab > first_slab));
    for split in whole.split..whole.split + resumed {
        resume(&*partials, call, &work, split, &mut softmax, tiling);
    }
    if gathers || (slab == last_slab && work.splits == 1) {
        add_exact_tokens(
            queries,
            chunk_keys,
            chunk_values,
            exact,
            call,
            &work,
            has_chunk != 0,
            &mut softmax,
            tiling,
        );
        finish(destination, call, &work, &mut softmax, tiling);
    } else {
        suspend(partials, call, &work, &softmax, tiling);
    }
}
