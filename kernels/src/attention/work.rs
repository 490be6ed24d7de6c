//! How an attention call is divided among cubes, and where their partial results go.

#![allow(clippy::let_and_return, reason = "only a statement can be marked as comptime")]

use super::NO_LOGIT;
use super::destination::Query;
use super::seen::Seen;
use crate::common::descriptor::{
    Descriptor, FIRST_PARTIAL, FIRST_TOKEN, NO_SEQUENCE, SIGHT_WORDS, SIGHTS, SPLIT_TOKENS, SPLITS,
    TOKENS,
};
use crate::common::spec::Spec;
use crate::common::tokens::Strided;
use crate::common::{Quad, cube_index, excess, opaque};
use cubecl::prelude::*;
use turboquant_core::Layout;

/// Quads in a partial result: the weighted sum of values, and one that has the reference logit,
/// the total of the weights relative to it, and the weighted sum of any centres. A sequence has
/// them as `[rows, kv_heads, splits]`.
pub(super) fn partial_quads(spec: Spec) -> usize {
    spec.values.quads() + 1
}

/// What the routines and the merge share. No length is among its scalars, so a graph can replay it as sequences
/// grow, and with lists as they come and go.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Call {
    pub descriptor: Descriptor,
    pub lengths: Box<[u32]>,
    /// Query heads per KV head.
    pub group: u32,
    /// 1 if each query sees one token more than the one before, and 0 if all see every token.
    pub causal: u32,
    /// 1 if the step's tokens are coded, but not counted in the lengths.
    pub pending: u32,
    /// The entries of this launch's list, and the word of the descriptor at which it starts.
    pub entries: u32,
    pub list: u32,
    /// Those of every sequence, if there is no list.
    pub tokens: u32,
    pub splits: u32,
    pub scale: f32,
    pub soft_cap: ComptimeOption<f32>,
    /// If the descriptor says what each query sees. It is 1 if the step's tokens were stored before it.
    pub sights: ComptimeOption<u32>,
}

/// What the queries of one stream see.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Visibility {
    /// Its tokens before any that are read from a chunk.
    pub stored: u32,
    /// With any that are pending.
    pub length: u32,
    /// Queries per head.
    pub tokens: u32,
    first_sight: u32,
}

#[cube]
impl Visibility {
    pub fn seen(&self, call: &Call, row: u32, #[comptime] layout: Layout) -> Seen {
        #[comptime]
        let seen = match call.sights {
            ComptimeOption::Some(_) => {
                let words = &call.descriptor.words;
                let at = self.first_sight as usize + (row / call.group) as usize * SIGHT_WORDS;
                let before = excess(self.length as usize, self.tokens as usize);
                // A step that did not fit has been dropped, and its tokens are not there.
                let length = self.length as usize;
                Seen::new(
                    min(before + words[at + 1] as usize, length),
                    min(before + words[at + 2] as usize, length),
                    min(before + words[at + 3] as usize, length),
                    words[at + 4],
                    words[at + 5],
                    layout,
                )
            }
            ComptimeOption::None => {
                let later = call.causal * (self.tokens - 1 - row / call.group);
                let visible = (max(self.length, later) - later) as usize;
                Seen::new(visible, visible, visible, 0u32, 0u32, layout)
            }
        };
        seen
    }
}

#[cube]
impl Call {
    pub fn visibility(&self, stream: usize, #[comptime] layout: Layout) -> Visibility {
        let mut stored = self.lengths[stream];
        let tokens = self.descriptor.field(stream, TOKENS, layout);
        let length = self.descriptor.length_after(stream, stored, self.pending * tokens, layout);
        let mut first_sight = 0u32.runtime();
        #[comptime]
        if let ComptimeOption::Some(is_stored) = self.sights {
            stored -= min(is_stored * tokens, stored);
            first_sight = self.descriptor.field(stream, SIGHTS, layout);
        }
        Visibility { stored, length, tokens, first_sight }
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

    /// Where a row of a stream is in the queries and the output.
    pub fn query(&self, stream: usize, row: u32, #[comptime] layout: Layout) -> Query {
        let heads = comptime!(layout.kv_heads());
        let mut token = row / self.group;
        #[comptime]
        if let ComptimeOption::Some(_) = self.sights {
            let first = self.descriptor.field(stream, SIGHTS, layout) as usize;
            token = self.descriptor.words[first + token as usize * SIGHT_WORDS];
        }
        Query {
            sequence: stream / heads,
            head: stream % heads * self.group as usize + (row % self.group) as usize,
            token: (self.descriptor.field(stream, FIRST_TOKEN, layout) + token) as usize,
        }
    }

    pub fn partial_index(
        &self,
        stream: usize,
        row: u32,
        split: u32,
        #[comptime] layout: Layout,
    ) -> usize {
        let heads = comptime!(layout.kv_heads() as u32);
        let first = self.descriptor.field(stream, FIRST_PARTIAL, layout) * heads;
        let splits = self.descriptor.field(stream, SPLITS, layout);
        (first + (row * heads + stream as u32 % heads) * splits + split) as usize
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

/// One decode cube's share. Cubes are numbered `[entries, kv_heads]`, so those that run together read the same
/// pages. An entry is a sequence, a block of its rows and a split. The last rows see the most, and start first.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Work {
    pub stream: usize,
    pub exact_row: usize,
    pub split: u32,
    pub splits: u32,
    pub visibility: Visibility,
    first_row: u32,
}

#[cube]
impl Work {
    /// Ends the cube if it has no share.
    pub fn of_cube(call: &Call, #[comptime] rows: usize, #[comptime] layout: Layout) -> Work {
        let cube = cube_index() as u32;
        let heads = comptime!(layout.kv_heads() as u32);
        let rows = comptime!(rows as u32);
        let entry = cube / heads;
        if entry >= call.entries {
            terminate!();
        }
        let blocks = (call.group * call.tokens + rows - 1) / rows;
        let mut sequence = entry / blocks / call.splits;
        let mut block = blocks - 1 - entry % blocks;
        let mut split = entry / blocks % call.splits;
        if call.list != 0 {
            let first = (call.list + 3 * entry) as usize;
            sequence = call.descriptor.words[first];
            block = call.descriptor.words[first + 1];
            split = call.descriptor.words[first + 2];
            if sequence == NO_SEQUENCE {
                terminate!();
            }
        }
        let stream = (sequence * heads + cube % heads) as usize;
        Work {
            stream,
            exact_row: call.descriptor.exact_row(stream, layout),
            split,
            splits: call.descriptor.field(stream, SPLITS, layout),
            visibility: call.visibility(stream, layout),
            first_row: block * rows,
        }
    }

    /// The same, read once more, so that a compiler does not hold its parts in registers through a loop before this.
    pub fn anew(&self, call: &Call, #[comptime] layout: Layout) -> Work {
        let stream = opaque(self.stream);
        Work {
            stream,
            exact_row: call.descriptor.exact_row(stream, layout),
            split: self.split,
            splits: call.descriptor.field(stream, SPLITS, layout),
            visibility: call.visibility(stream, layout),
            first_row: self.first_row,
        }
    }

    /// The same share of another tier, which has this `call`.
    pub fn in_tier(&self, call: &Call, #[comptime] layout: Layout) -> Work {
        Work {
            stream: self.stream,
            exact_row: call.descriptor.exact_row(self.stream, layout),
            split: self.split,
            splits: self.splits,
            visibility: call.visibility(self.stream, layout),
            first_row: self.first_row,
        }
    }

    /// The same, with a block that starts `rows` later.
    pub fn skip_rows(&self, rows: u32) -> Work {
        Work {
            stream: self.stream,
            exact_row: self.exact_row,
            split: self.split,
            splits: self.splits,
            visibility: Visibility {
                stored: self.visibility.stored,
                length: self.visibility.length,
                tokens: self.visibility.tokens,
                first_sight: self.visibility.first_sight,
            },
            first_row: self.first_row + rows,
        }
    }

    /// A quad of the channels that meet a latent, in the query of the block's `index`th row.
    pub fn latent_query<E: Float>(
        &self,
        queries: &Strided<E, Const<1>>,
        call: &Call,
        index: usize,
        quad: usize,
        #[comptime] layout: Layout,
    ) -> Quad {
        let query = call.query(self.stream, self.row(call, index), layout);
        let mut channels = Quad::empty();
        #[unroll]
        for within in 0..4usize {
            let channel = queries.read(query.sequence, query.head, query.token, 4 * quad + within);
            channels.insert(within, f32::cast_from(channel.extract(0usize)));
        }
        channels
    }

    /// The same of those that meet a key, with zeros for the padding. `N` is at most 4.
    pub fn query<E: Float, N: Size>(
        &self,
        queries: &Strided<E, N>,
        call: &Call,
        index: usize,
        quad: usize,
        #[comptime] layout: Layout,
    ) -> Quad {
        let width = N::value();
        let columns = comptime!(layout.keys().dim / width);
        let query = call.query(self.stream, self.row(call, index), layout);
        let mut channels = Quad::empty();
        #[unroll]
        for load in 0..comptime!(4 / width) {
            let column = quad * comptime!(4 / width) + load;
            let vector = queries.read(
                query.sequence,
                query.head,
                query.token,
                comptime!(layout.latent_dim() / width) + min(column, columns - 1),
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

    /// What the block's `index`th row reads.
    pub fn seen(&self, call: &Call, index: usize, #[comptime] layout: Layout) -> Seen {
        self.visibility.seen(call, self.row(call, index), layout)
    }

    /// Whether the block has an `index`th row.
    pub fn has_row(&self, call: &Call, index: usize) -> bool {
        self.first_row + (index as u32) < call.group * self.visibility.tokens
    }

    /// The call's row behind the block's `index`th. A block that is not full repeats its last.
    pub fn row(&self, call: &Call, index: usize) -> u32 {
        min(self.first_row + index as u32, call.group * self.visibility.tokens - 1)
    }

    /// The first coded position that the block's `index`th row reads.
    pub fn coded_start(&self, call: &Call, index: usize, #[comptime] layout: Layout) -> u32 {
        max(self.seen(call, index, layout).first, comptime!(layout.format().sink_tokens())) as u32
    }

    /// The end of the coded positions that the block's `index`th row reads.
    pub fn coded_end(&self, call: &Call, index: usize, #[comptime] layout: Layout) -> u32 {
        self.seen(call, index, layout).coded_end as u32
    }

    /// The `part`th of `parts` even shares of this split's tiles, of those that hold a `coded` position.
    pub fn span(
        &self,
        call: &Call,
        coded: &Span,
        part: u32,
        #[comptime] parts: u32,
        #[comptime] tile: u32,
        #[comptime] layout: Layout,
    ) -> Span {
        let each = call.descriptor.field(self.stream, SPLIT_TOKENS, layout);
        let start = min(coded.start / tile * tile + self.split * each, coded.stop);
        let is_last = each == 0 || self.split + 1 == self.splits;
        share(
            max(start, coded.start),
            select(is_last, coded.stop, min(start + each, coded.stop)),
            select(each == 0, self.split * parts, 0u32) + part,
            select(each == 0, self.splits, 1u32) * parts,
            tile,
        )
    }

    /// The float at which the partial result of the block's `index`th row starts.
    pub fn partial_start(&self, call: &Call, index: usize, #[comptime] spec: Spec) -> usize {
        call.partial_index(
            self.stream,
            self.first_row + index as u32,
            self.split,
            comptime!(spec.layout),
        ) * comptime!(4 * partial_quads(spec))
    }
}

/// The positions from `start` up to `stop`.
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
