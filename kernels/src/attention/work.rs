//! How an attention call is divided among cubes, and where their partial results go.

use crate::common::spec::Spec;
use crate::common::tokens::{coded_end, length_after};
use crate::common::{cube_index, excess};
use cubecl::prelude::*;
use turboquant_core::Layout;

/// What follows the weighted sum of values in a partial result: its reference logit, then the total
/// of its weights relative to that.
pub(super) const PARTIAL_STATS: usize = 2;

/// Floats in one partial result. They are stored `[streams, rows, splits]`.
pub(super) fn partial_floats(spec: Spec) -> usize {
    spec.values.part.padded_dim + PARTIAL_STATS
}

/// The sizes of a call. No length is among them, so a graph can replay it as sequences grow.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Call {
    pub streams: usize,
    /// Query heads per KV head.
    pub group: usize,
    /// Queries per head.
    pub tokens: usize,
    /// 1 if each query sees one token more than the one before, and 0 if all see every token.
    pub causal: usize,
    /// Tokens that are coded, but not yet counted in the lengths.
    pub pending: usize,
    /// Tokens that a sequence has room for.
    pub capacity: usize,
    pub splits: usize,
    pub scale: f32,
}

#[cube]
impl Call {
    pub fn rows(&self) -> usize {
        self.group * self.tokens
    }

    /// The length of a sequence that has `stored` tokens counted.
    pub fn length(&self, stored: usize) -> usize {
        length_after(stored, self.pending, self.capacity)
    }

    /// How many of `length` tokens a query row sees.
    pub fn visible(&self, row: usize, length: usize) -> usize {
        excess(length, self.causal * (self.tokens - 1 - row / self.group))
    }

    pub fn partial_start(
        &self,
        stream: usize,
        row: usize,
        split: usize,
        #[comptime] spec: Spec,
    ) -> usize {
        ((stream * self.rows() + row) * self.splits + split) * comptime!(partial_floats(spec))
    }
}

/// One decode cube's share. Cubes are numbered `[sequences, splits, row blocks, kv_heads]`, so those
/// that run together read the same pages.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Work {
    pub stream: usize,
    pub split: usize,
    pub first_row: usize,
    pub length: usize,
}

#[cube]
impl Work {
    /// Ends the cube if it is one of the grid's few too many.
    pub fn of_cube(
        call: &Call,
        lengths: &[u32],
        #[comptime] rows: usize,
        #[comptime] layout: Layout,
    ) -> Work {
        let heads = comptime!(layout.kv_heads());
        let row_blocks = (call.rows() + rows - 1) / rows;
        let block = cube_index() / heads;
        let part = block / row_blocks;
        let stream = part / call.splits * heads + cube_index() % heads;
        if stream >= call.streams {
            terminate!();
        }
        Work {
            stream,
            split: part % call.splits,
            first_row: block % row_blocks * rows,
            length: call.length(lengths[stream] as usize),
        }
    }

    /// The call's row behind the block's `index`th. A block that is not full repeats its last.
    pub fn row(&self, call: &Call, index: usize) -> usize {
        min(self.first_row + index, call.rows() - 1)
    }

    /// The end of the coded positions that the block's `index`th row reads.
    pub fn coded_end(&self, call: &Call, index: usize, #[comptime] layout: Layout) -> usize {
        coded_end(call.visible(self.row(call, index), self.length), layout)
    }
}

/// Whole tiles of positions, from `start` up to `stop`.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Span {
    pub start: usize,
    pub stop: usize,
}

/// The `part`th of `parts` even shares of the tiles that hold a coded position before `end`.
#[cube]
pub(super) fn share(
    end: usize,
    part: usize,
    parts: usize,
    #[comptime] tile: usize,
    #[comptime] layout: Layout,
) -> Span {
    let is_any_coded = end > comptime!(layout.format().sink_tokens());
    let tiles = select(is_any_coded, (end + tile - 1) / tile, 0usize);
    let each = tiles / parts;
    let spare = tiles % parts;
    Span {
        start: (part * each + min(part, spare)) * tile,
        stop: ((part + 1) * each + min(part + 1, spare)) * tile,
    }
}
