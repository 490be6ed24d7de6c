//! The loop over tiles on Hopper, whose products and copies both run beside the planes that start them.
//!
//! A warpgroup starts a tile's scores and the output of the tile before, and takes the softmax of the first during the second.

mod queue;
mod wgmma;

use super::logits::Logits;
use super::queries;
use super::slab::Tiles;
use super::softmax::Softmax;
use super::tiling::{Tiling, WARPGROUP};
use crate::async_copy::Words;
use crate::attention::mma::lanes::own_plane;
use crate::attention::mma::products::zeros;
use crate::attention::work::{Call, Work};
use crate::common::tokens::Strided;
use cubecl::prelude::*;
use queue::Queue;
use turboquant_core::Side;

#[cube]
pub(super) fn add_tiles<E: Float, N: Size>(
    given: &Strided<E, N>,
    pool: &[Vector<u32, Const<2>>],
    staged: &[Words],
    tiles: &Tiles,
    call: &Call,
    work: &Work,
    softmax: &mut Softmax,
    #[comptime] tiling: Tiling,
) {
    let (shape, warpgroups) = comptime!((tiling.tile, tiling.planes() / WARPGROUP));
    let keys = Queue::new(staged, tiles, comptime!(Side::Keys), tiling);
    let values = Queue::new(staged, tiles, comptime!(Side::Values), tiling);

    // The assembler of CUDA 13.0 loses queries that stay in registers through the loop.
    let (registers, factors) = queries::load(given, call, work, tiling);
    let mut shared =
        Shared::<[u32]>::new_aligned_slice(comptime!(4 * tiling.query_quads()), 128usize);
    let plane = own_plane(comptime!(shape.geometry)) as usize;
    let first = plane / WARPGROUP * comptime!(4 * tiling.query_quads() / warpgroups);
    #[unroll]
    for index in 0..registers.len() {
        let (step, core) = comptime!((index / 4, index % 2 * 2 + index / 2 % 2));
        shared[first
            + ((step * WARPGROUP + plane % WARPGROUP) * 4 + core) * 32
            + UNIT_POS_X as usize] = u32::reinterpret(registers[index]);
    }
    wgmma::publish();
    sync_cube();

    let mut logits = Logits::new(factors, staged, tiles, call, work, tiling);
    let mut scores = zeros(comptime!(4 * shape.groups(Side::Keys)));
    // The first pass has no tile before it, and adds the first values with no weight.
    let mut weights = softmax.operands(&scores);
    for tile in 0..tiles.count {
        logits.advance(given, pool, staged, tiles, call, work, tile);
        let earlier = max(tile, 1) - 1;
        let (of_keys, of_values) = (keys.wait(tile), values.wait(earlier));
        wgmma::start_scores(
            &shared[first..first + 1],
            &keys.slots[of_keys..of_keys + 1],
            &mut scores,
            comptime!(shape.steps(Side::Keys)),
        );
        wgmma::start_output(&weights, &values.slots[of_values..of_values + 1], &mut softmax.sums);
        wgmma::wait(&mut scores, 1usize);
        let is_last = keys.release(tile, true);
        let is_raised = logits.weigh(call, work, &mut scores, softmax);
        // This branch also keeps the assembler from waiting for the output before the exponentials.
        if is_last {
            keys.refill(staged, tiles, tile);
        }
        sync_plane();

        wgmma::wait(&mut softmax.sums, 0usize);
        let is_last = values.release(earlier, tile > 0);
        if is_raised {
            softmax.rescale();
        }
        let next = softmax.operands(&scores);
        #[unroll]
        for index in 0..next.len() {
            weights[index] = next[index];
        }
        if is_last {
            values.refill(staged, tiles, earlier);
        }
        sync_plane();
    }
    let last = values.wait(tiles.count - 1);
    wgmma::start_output(&weights, &values.slots[last..last + 1], &mut softmax.sums);
    wgmma::wait(&mut softmax.sums, 0usize);
    logits.end(softmax);
}
