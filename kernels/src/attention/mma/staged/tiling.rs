//! The sizes that the two staged kernels are compiled for.

use crate::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::common::spec::Spec;
use turboquant_core::Side;

/// Quads after a tile's matrices. The first word is the keys' divisor, with the exponent of the values' in its lowest byte. The rest keep the next tile on a line.
const TRAILER_QUADS: usize = 8;
/// Pages whose offsets' logits are computed at once.
pub(super) const OFFSET_PAGES: usize = 32;
/// Planes that issue one of Hopper's products together.
pub(super) const WARPGROUP: usize = 4;
/// Registers that a lane's sums and queries may take together.
const ROW_REGISTERS: usize = 160;

/// Some tokens of a stream as f16: their keys, and then their values, each divided into its range.
///
/// Each side is `[depth, others]` [fragments](super::fragments). The depth of the keys is their channels, and that of the
/// values their tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TileShape {
    pub spec: Spec,
    pub geometry: Geometry,
    /// Whether Hopper's warpgroups multiply it. A fragment is then `[registers, lanes]` words, and else the reverse.
    pub by_warpgroups: bool,
    pub tokens: usize,
}

impl TileShape {
    /// The fragments along a side's depth.
    pub fn steps(&self, side: Side) -> usize {
        let depth = if side == Side::Keys { self.dim(side) } else { self.tokens };
        depth / self.geometry.fragment_depth()
    }

    /// Those along its others.
    pub fn groups(&self, side: Side) -> usize {
        (if side == Side::Keys { self.tokens } else { self.dim(side) }) / 16
    }

    pub fn dim(&self, side: Side) -> usize {
        self.spec.side(side).part.padded_dim
    }

    pub fn side_quads(&self, side: Side) -> usize {
        self.tokens * self.dim(side) / 8
    }

    pub fn side_start(&self, side: Side) -> usize {
        if side == Side::Keys { 0 } else { self.side_quads(Side::Keys) }
    }

    pub fn matrix_quads(&self) -> usize {
        self.side_quads(Side::Keys) + self.side_quads(Side::Values)
    }

    /// From one tile of the scratch to the next.
    pub fn stride(&self) -> usize {
        self.matrix_quads() + TRAILER_QUADS
    }
}

/// How a cube attends to tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Tiling {
    pub tile: TileShape,
    pub units: usize,
    /// Blocks of 16 query rows that a plane has.
    pub blocks: usize,
    /// Tiles that shared memory holds.
    pub slots: usize,
    pub has_soft_cap: bool,
    /// Which optional arguments it has, for the reason at [`Blueprint::options`].
    pub options: [bool; 5],
}

impl Tiling {
    pub fn new(blueprint: Blueprint, by_warpgroups: bool) -> Self {
        let Blueprint { spec, geometry, units, rows, tile_tokens: tokens, .. } = blueprint;
        let least = Self {
            tile: TileShape { spec, geometry, by_warpgroups, tokens },
            units,
            blocks: rows * geometry.lanes() / units / 16,
            slots: 2,
            has_soft_cap: blueprint.has_soft_cap,
            options: blueprint.options,
        };
        // A copy through registers is only one tile ahead.
        let most = if least.copies_async() { 3 } else { 2 };
        let mut deeper = (3..=most).rev().map(|slots| Self { slots, ..least });
        deeper.find(|tiling| tiling.shared_bytes() <= blueprint.shared_limit).unwrap_or(least)
    }

    pub fn planes(&self) -> usize {
        self.units / self.tile.geometry.lanes()
    }

    pub fn rows(&self) -> usize {
        16 * self.blocks * self.planes()
    }

    /// The query rows that a lane has a part of.
    pub fn own_rows(&self) -> usize {
        self.blocks * self.tile.geometry.own_rows()
    }

    pub fn copies_async(&self) -> bool {
        self.tile.geometry == Geometry::Mma
    }

    fn sum_registers(&self) -> usize {
        self.own_rows() * self.tile.dim(Side::Values) / 4
    }

    fn query_registers(&self) -> usize {
        self.own_rows() * self.tile.dim(Side::Keys) / 8
    }

    /// Whether the queries are read again from shared memory for each tile.
    pub fn shares_queries(&self) -> bool {
        self.tile.by_warpgroups || self.sum_registers() + self.query_registers() > ROW_REGISTERS
    }

    pub fn query_quads(&self) -> usize {
        if self.shares_queries() { self.units * self.query_registers() / 4 } else { 0 }
    }

    pub fn offset_floats(&self) -> usize {
        if self.tile.spec.format().has_key_offsets() { OFFSET_PAGES * self.rows() } else { 4 }
    }

    pub fn shared_bytes(&self) -> usize {
        // Each side of a warpgroup's slot has a state, and each of its matrices starts on a line.
        let states = if self.tile.by_warpgroups { 2 * (self.slots + 8) } else { 0 };
        16 * (self.slots * self.tile.matrix_quads() + self.query_quads() + states)
            + 4 * self.offset_floats()
    }

    /// An estimate: the rows, a tile's scores, and what addresses and the softmax take.
    pub fn registers(&self) -> usize {
        let queries = if self.shares_queries() { 0 } else { self.query_registers() };
        let scores = self.own_rows() * self.tile.tokens / 4;
        self.sum_registers()
            + queries
            + scores
            + if self.tile.by_warpgroups { scores / 2 } else { 0 }
            + 40
    }
}
