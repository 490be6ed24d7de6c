//! How an attention call is divided among cubes, and where their partial results go.

#![allow(clippy::let_and_return, reason = "only a statement can be marked as comptime")]

use super::NO_LOGIT;
use super::split_table::{PART_WORDS, SplitWords};
use crate::common::spec::Spec;
use crate::common::tokens::{Strided, coded_end, first_seen, home_of, length_after};
use crate::common::{Quad, cube_index};
use cubecl::prelude::*;
use turboquant_core::Layout;

/// Quads in a partial result: the weighted sum of values, and one that has the reference logit,
/// the total of the weights relative to it, and the weighted sum of any centres. They are stored `[streams, rows, splits]`.
pub(super) fn partial_quads(spec: Spec) -> usize {
    spec.values.quads() + 1
}

/// The sizes of a call. No length is among them, so a graph can replay it as sequences grow.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Call {
    pub streams: u32,
    /// Query heads per KV head.
    pub group: u32,
    /// Queries per head.
    pub tokens: u32,
    /// 1 if each query sees one token more than the one before, and 0 if all see every token.
    pub causal: u32,
    /// Tokens that are coded, but not yet counted in the lengths.
    pub pending: u32,
    /// Tokens that a sequence has room for.
    pub capacity: u32,
    /// The most splits of a sequence.
    pub splits: u32,
    /// Splits of all sequences together.
    pub parts: u32,
    /// As `home_of` takes it.
    pub homes: u32,
    pub scale: f32,
    pub soft_cap: ComptimeOption<f32>,
    pub split_table: ComptimeOption<SplitWords>,
}

#[cube]
impl Call {
    pub fn rows(&self) -> u32 {
        self.group * self.tokens
    }

    /// The length of a sequence that has `stored` tokens counted.
    pub fn length(&self, stored: u32) -> u32 {
        length_after(stored, self.pending, self.capacity)
    }

    /// How many of `length` tokens a query row sees.
    pub fn visible(&self, row: u32, length: u32) -> u32 {
        let later = self.causal * (self.tokens - 1 - row / self.group);
        max(length, later) - later
    }

    /// A logit under any soft cap. One that is masked stays so.
    pub fn capped(&self, logit: f32) -> f32 {
        #[comptime]
        let capped = match self.soft_cap {
            ComptimeOption::Some(cap) => select(logit < NO_LOGIT, logit, cap * tanh(logit / cap)),
            ComptimeOption::None => logit,
        };
        capped
    }

    pub fn splits_of(&self, sequence: usize) -> u32 {
        #[comptime]
        let splits = match &self.split_table {
            ComptimeOption::Some(table) => table.words[sequence],
            ComptimeOption::None => self.splits,
        };
        splits
    }

    fn part(&self, part: u32, #[comptime] heads: u32) -> Part {
        #[comptime]
        let found = match &self.split_table {
            ComptimeOption::Some(table) => {
                let at = (self.streams / heads) as usize + PART_WORDS * part as usize;
                Part {
                    sequence: table.words[at],
                    split: table.words[at + 1],
                    splits: table.words[at + 2],
                }
            }
            ComptimeOption::None => Part {
                sequence: part / self.splits,
                split: part % self.splits,
                splits: self.splits,
            },
        };
        found
    }

    pub fn partial_index(&self, stream: usize, row: u32, split: u32) -> usize {
        ((stream as u32 * self.rows() + row) * self.splits + split) as usize
    }
}

/// Some drivers' own overflows to NaN. The series is for where the quotient would cancel.
#[cube]
fn tanh(x: f32) -> f32 {
    let square = x * x;
    let series = x
        * (1.0f32
            + square
                * (comptime!(-1.0f32 / 3.0)
                    + square * (comptime!(2.0f32 / 15.0) - square * comptime!(17.0f32 / 315.0))));
    let decay = (-2.0f32 * x.abs()).exp();
    let size = (1.0f32 - decay) / (1.0f32 + decay);
    select(square < 0.0625f32, series, select(x < 0.0f32, -size, size))
}

/// One of a sequence's splits.
#[derive(CubeType, Clone, Copy)]
struct Part {
    sequence: u32,
    split: u32,
    splits: u32,
}

/// One decode cube's share. Cubes are numbered `[parts, row blocks, kv_heads]`, so those that run
/// together read the same pages. The last rows see the most, and start first.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Work {
    pub stream: usize,
    pub home: usize,
    pub split: u32,
    pub splits: u32,
    pub stored: u32,
    first_row: u32,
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
        let heads = comptime!(layout.kv_heads() as u32);
        let rows = comptime!(rows as u32);
        let cube = cube_index() as u32;
        let row_blocks = (call.rows() + rows - 1) / rows;
        let part = cube / heads / row_blocks;
        if part >= call.parts {
            terminate!();
        }
        let part = call.part(part, heads);
        let stream = (part.sequence * heads + cube % heads) as usize;
        Work {
            stream,
            home: home_of(lengths, call.homes as usize, stream),
            split: part.split,
            splits: part.splits,
            stored: lengths[stream],
            first_row: (row_blocks - 1 - cube / heads % row_blocks) * rows,
        }
    }

    /// The same, with a block that starts `rows` later.
    pub fn skip_rows(&self, rows: u32) -> Work {
        Work {
            stream: self.stream,
            home: self.home,
            split: self.split,
            splits: self.splits,
            stored: self.stored,
            first_row: self.first_row + rows,
        }
    }

    /// A quad of the query of the block's `index`th row, with zeros for the padding. `N` is at most 4.
    pub fn query<E: Float, N: Size>(
        &self,
        queries: &Strided<E, N>,
        call: &Call,
        index: usize,
        quad: usize,
        #[comptime] layout: Layout,
    ) -> Quad {
        let heads = comptime!(layout.kv_heads());
        let width = N::value();
        let columns = comptime!(layout.keys().dim / width);
        let row = self.row(call, index);
        let head = self.stream % heads * call.group as usize + (row % call.group) as usize;
        let mut channels = Quad::empty();
        #[unroll]
        for load in 0..comptime!(4 / width) {
            let column = quad * comptime!(4 / width) + load;
            let vector = queries.read(
                self.stream / heads,
                head,
                (row / call.group) as usize,
                min(column, columns - 1),
            );
            #[unroll]
            for within in 0..width {
                let channel = f32::cast_from(vector.extract(within));
                channels.insert(
                    comptime!(load * width + within),
                    select(column < columns, channel, 0.0f32),
                );
            }
        }
        channels
    }

    /// Whether the block has an `index`th row.
    pub fn has_row(&self, call: &Call, index: usize) -> bool {
        self.first_row + (index as u32) < call.rows()
    }

    /// The call's row behind the block's `index`th. A block that is not full repeats its last.
    pub fn row(&self, call: &Call, index: usize) -> u32 {
        min(self.first_row + index as u32, call.rows() - 1)
    }

    /// The first coded position that the block's `index`th row reads.
    pub fn coded_start(&self, call: &Call, index: usize, #[comptime] layout: Layout) -> u32 {
        let visible = call.visible(self.row(call, index), call.length(self.stored));
        max(first_seen(visible as usize, layout), comptime!(layout.format().sink_tokens())) as u32
    }

    /// The end of the coded positions that the block's `index`th row reads.
    pub fn coded_end(&self, call: &Call, index: usize, #[comptime] layout: Layout) -> u32 {
        let visible = call.visible(self.row(call, index), call.length(self.stored));
        coded_end(visible as usize, layout) as u32
    }

    /// The float at which the partial result of the block's `index`th row starts.
    pub fn partial_start(&self, call: &Call, index: usize, #[comptime] spec: Spec) -> usize {
        call.partial_index(self.stream, self.first_row + index as u32, self.split)
            * comptime!(4 * partial_quads(spec))
    }
}

/// Whole tiles of positions, from `start` up to `stop`.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Span {
    pub start: u32,
    pub stop: u32,
}

/// The `part`th of `parts` even shares of the tiles that hold a position from `begin` up to `end`.
#[cube]
pub(super) fn share(begin: u32, end: u32, part: u32, parts: u32, #[comptime] tile: u32) -> Span {
    let first = begin / tile;
    let tiles = select(end > begin, (end + tile - 1) / tile - first, 0u32);
    let each = tiles / parts;
    let spare = tiles % parts;
    Span {
        start: (first + part * each + min(part, spare)) * tile,
        stop: (first + (part + 1) * each + min(part + 1, spare)) * tile,
    }
}
