//! The part of a stream that the scratch holds at one time.

use super::tiling::TileShape;
use crate::async_copy::Words;
use crate::attention::work::{Call, Span};
use crate::common::descriptor::{FIRST_STAGED, SLAB_TILES};
use cubecl::prelude::*;

/// A stream's slabs follow one another from the first tile that any of its rows reads.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Slabs {
    /// The positions that any of them reads.
    pub coded: Span,
    pub tiles: u32,
    first_staged: u32,
    #[cube(comptime)]
    shape: TileShape,
}

#[cube]
impl Slabs {
    pub fn new(call: &Call, stream: usize, #[comptime] shape: TileShape) -> Slabs {
        let layout = comptime!(shape.spec.layout);
        let heads = comptime!(layout.kv_heads() as u32);
        let visibility = call.visibility(stream, layout);
        let first = visibility.seen(call, 0u32, layout).first;
        let last = visibility.seen(call, call.group * visibility.tokens - 1, layout);
        let tiles = call.descriptor.field(stream, SLAB_TILES, layout);
        Slabs {
            coded: Span {
                start: max(first, comptime!(layout.format().sink_tokens())) as u32,
                stop: last.coded_end as u32,
            },
            tiles,
            first_staged: call.descriptor.field(stream, FIRST_STAGED, layout) * heads
                + stream as u32 % heads * tiles,
            shape,
        }
    }

    /// The position at which a slab starts.
    pub fn start(&self, slab: u32) -> u32 {
        let tokens = comptime!(self.shape.tokens as u32);
        (self.coded.start / tokens + slab * self.tiles) * tokens
    }

    /// The slab of a position, which is not before the first.
    pub fn of(&self, position: u32) -> u32 {
        (position - self.start(0u32)) / comptime!(self.shape.tokens as u32) / self.tiles
    }

    /// The quad of the scratch at which a slab's `tile`th starts.
    pub fn staged(&self, tile: u32) -> usize {
        (self.first_staged + min(tile, self.tiles - 1)) as usize * comptime!(self.shape.stride())
    }
}

/// Those of a slab that one cube reads.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Tiles {
    pub count: usize,
    /// The first one's position, and its quad of the scratch.
    start: u32,
    first: usize,
    #[cube(comptime)]
    shape: TileShape,
}

#[cube]
impl Tiles {
    pub fn new(slabs: &Slabs, slab: u32, span: &Span, #[comptime] shape: TileShape) -> Tiles {
        let tokens = comptime!(shape.tokens as u32);
        let first = slabs.staged((span.start - slabs.start(slab)) / tokens);
        Tiles {
            count: ((span.stop - span.start) / tokens) as usize,
            start: span.start,
            first,
            shape,
        }
    }

    pub fn position(&self, tile: usize) -> u32 {
        self.start + tile as u32 * comptime!(self.shape.tokens as u32)
    }

    /// The quad of the scratch at which one starts.
    pub fn staged(&self, tile: usize) -> usize {
        self.first + tile * comptime!(self.shape.stride())
    }

    /// What its sides were divided by, in one word. Past the last tile, they are that one's.
    pub fn divisors(&self, staged: &[Words], tile: usize) -> u32 {
        staged[self.staged(min(tile, self.count - 1)) + comptime!(self.shape.matrix_quads())]
            .extract(0usize)
    }
}
