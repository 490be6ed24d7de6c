//! One side of the tiles in shared memory, which Hopper's copy engine fills.
//!
//! A slot's barrier says when it is full. The planes count themselves as they finish with it, and the last one starts the next
//! copy, so none waits for another.

#![allow(unused_variables, reason = "an intrinsic uses its arguments only when it is traced")]

use super::wgmma::publish;
use crate::async_copy::Words;
use crate::attention::mma::staged::slab::Tiles;
use crate::attention::mma::staged::tiling::Tiling;
use crate::common::ptx::{MEMORY, pointer_to, ptx};
use cubecl::prelude::*;
use turboquant_core::Side;

#[derive(CubeType)]
pub(super) struct Queue {
    pub slots: Shared<[Words]>,
    /// For each slot, its barrier in two words, and then its count of planes.
    states: Shared<[Words]>,
    #[cube(comptime)]
    side: Side,
    #[cube(comptime)]
    tiling: Tiling,
}

#[cube]
impl Queue {
    /// Starts copying the first few. A barrier must follow.
    pub fn new(
        staged: &[Words],
        tiles: &Tiles,
        #[comptime] side: Side,
        #[comptime] tiling: Tiling,
    ) -> Queue {
        let slots = Shared::<[Words]>::new_aligned_slice(
            comptime!(tiling.slots * tiling.tile.side_quads(side)),
            128usize,
        );
        let queue = Queue {
            slots,
            states: Shared::<[Words]>::new_slice(comptime!(tiling.slots)),
            side,
            tiling,
        };
        if UNIT_POS == 0 {
            #[unroll]
            for slot in 0..comptime!(tiling.slots) {
                initialize(&queue.states[slot..slot + 1]);
            }
            publish();
            #[unroll]
            for slot in 0..comptime!(tiling.slots) {
                queue.fetch(staged, tiles, slot);
            }
        }
        queue
    }

    /// The quad of `slots` at which a `tile` starts, once it is there.
    pub fn wait(&self, tile: usize) -> usize {
        let (slots, slot) = (comptime!(self.tiling.slots), tile % comptime!(self.tiling.slots));
        wait(&self.states[slot..slot + 1], (tile / slots % 2) as u32);
        slot * comptime!(self.tiling.tile.side_quads(self.side))
    }

    /// Counts this plane if it `has_done` with a `tile`. The result holds in one lane of the last, which must then refill the slot.
    pub fn release(&self, tile: usize, has_done: bool) -> bool {
        let (slot, last) =
            (tile % comptime!(self.tiling.slots), comptime!(self.tiling.planes() as u32 - 1));
        count(&self.states[slot..slot + 1], u32::cast_from(has_done && UNIT_POS_X == 0), last)
            == last
    }

    pub fn refill(&self, staged: &[Words], tiles: &Tiles, tile: usize) {
        self.fetch(staged, tiles, tile + comptime!(self.tiling.slots));
    }

    fn fetch(&self, staged: &[Words], tiles: &Tiles, tile: usize) {
        let (shape, slot) = (comptime!(self.tiling.tile), tile % comptime!(self.tiling.slots));
        let quads = comptime!(shape.side_quads(self.side));
        if tile < tiles.count {
            let (from, to) =
                (tiles.staged(tile) + comptime!(shape.side_start(self.side)), slot * quads);
            copy(
                &staged[from..from + 1],
                &self.slots[to..to + 1],
                &self.states[slot..slot + 1],
                comptime!(16 * quads),
            );
        }
    }
}

#[cube]
fn initialize(state: &[Words]) {
    intrinsic!(|scope| {
        let text = "mbarrier.init.shared::cta.b64 [$0], 1; st.shared.u32 [$0 + 8], 0;";
        ptx(scope, text, &["s", MEMORY], vec![pointer_to(scope, state)]);
    })
}

/// For the copy of this `parity` among those to the slot.
#[cube]
fn wait(state: &[Words], parity: u32) {
    intrinsic!(|scope| {
        let text = "{ .reg .pred full; again: mbarrier.try_wait.parity.shared::cta.b64 full, [$0], $1; @!full bra again; }";
        ptx(
            scope,
            text,
            &["s", "r", MEMORY],
            vec![pointer_to(scope, state), parity.read_value(scope)],
        );
    })
}

/// If this lane `counts`, the planes that were counted before, and otherwise zero. After the `last`, the count is zero again. With
/// no branch, the plane goes on until it needs the result.
#[cube]
fn count(state: &[Words], counts: u32, #[comptime] last: u32) -> u32 {
    intrinsic!(|scope| {
        let text = format!(
            "{{ .reg .pred counts; setp.ne.u32 counts, $2, 0; mov.u32 $0, 0; @counts atom.relaxed.cta.shared.inc.u32 $0, [$1 + 8], {last}; }}"
        );
        ptx(
            scope,
            &text,
            &["=r", "s", "r", MEMORY],
            vec![pointer_to(scope, state), counts.read_value(scope)],
        )[0]
        .into()
    })
}

#[cube]
fn copy(source: &[Words], slot: &[Words], state: &[Words], #[comptime] bytes: usize) {
    intrinsic!(|scope| {
        let text = format!(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$2], {bytes}; \
             cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$1], [$0], {bytes}, [$2];"
        );
        ptx(
            scope,
            &text,
            &["l", "s", "s", MEMORY],
            [source, slot, state].map(|slice| pointer_to(scope, slice)).into(),
        );
    })
}
