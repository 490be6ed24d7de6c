//! The tiles that a cube has in shared memory, which its units copy there together.

use super::slab::Tiles;
use super::tiling::Tiling;
use crate::async_copy::{self, Words};
use crate::common::is_within;
use cubecl::prelude::*;

#[derive(CubeType)]
pub(super) struct Ring {
    pub slots: Shared<[Words]>,
    /// This unit's share of the last tile that it asked for, where copies go through registers.
    held: Array<Words>,
    #[cube(comptime)]
    tiling: Tiling,
}

fn passes(tiling: Tiling) -> usize {
    tiling.tile.matrix_quads().div_ceil(tiling.units)
}

#[cube]
impl Ring {
    /// Starts copying the first few.
    pub fn new(staged: &[Words], tiles: &Tiles, #[comptime] tiling: Tiling) -> Ring {
        let slots =
            Shared::<[Words]>::new_slice(comptime!(tiling.slots * tiling.tile.matrix_quads()));
        let mut ring = Ring { slots, held: Array::new(comptime!(passes(tiling))), tiling };
        #[unroll]
        for tile in 0..comptime!(tiling.slots - 1) {
            ring.fetch(staged, tiles, tile);
        }
        ring
    }

    /// Waits for a `tile`, and gives the slot of the one before it to a later one. It returns the quad at which it starts.
    pub fn advance(&mut self, staged: &[Words], tiles: &Tiles, tile: usize) -> usize {
        let (quads, units) = comptime!((self.tiling.tile.matrix_quads(), self.tiling.units));
        if comptime!(self.tiling.copies_async()) {
            async_copy::wait(comptime!(self.tiling.slots - 2));
        } else {
            let own = self.own_start(tile);
            #[unroll]
            for pass in 0..comptime!(passes(self.tiling)) {
                if is_within(pass * units + UNIT_POS as usize, quads, units) {
                    self.slots[own + pass * units] = self.held[pass];
                }
            }
        }
        sync_cube();
        self.fetch(staged, tiles, tile + comptime!(self.tiling.slots - 1));
        tile % comptime!(self.tiling.slots) * quads
    }

    fn fetch(&mut self, staged: &[Words], tiles: &Tiles, tile: usize) {
        let (shape, units) = comptime!((self.tiling.tile, self.tiling.units));
        if tile < tiles.count {
            // The bound lets the compiler fold each pass's offset into its instruction.
            let first = min(
                tiles.staged(tile) + UNIT_POS as usize,
                comptime!(u32::MAX as usize - shape.stride() - units),
            );
            let own = self.own_start(tile);
            #[unroll]
            for pass in 0..comptime!(passes(self.tiling)) {
                let (from, to) = (first + pass * units, own + pass * units);
                if is_within(
                    pass * units + UNIT_POS as usize,
                    comptime!(shape.matrix_quads()),
                    units,
                ) {
                    if comptime!(self.tiling.copies_async()) {
                        async_copy::start(&staged[from..from + 1], &mut self.slots[to..to + 1]);
                    } else {
                        self.held[pass] = staged[from];
                    }
                }
            }
        }
        if comptime!(self.tiling.copies_async()) {
            async_copy::commit();
        }
    }

    /// This unit's first quad of a tile's slot.
    fn own_start(&self, tile: usize) -> usize {
        let own = min(UNIT_POS as usize, comptime!(self.tiling.units - 1));
        tile % comptime!(self.tiling.slots) * comptime!(self.tiling.tile.matrix_quads()) + own
    }
}
