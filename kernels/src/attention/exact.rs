//! The tokens that some query rows read exactly: the sinks that any of them sees, and then all of their windows.

use super::seen::Seen;
use super::work::{Call, Visibility, Work};
use crate::common::descriptor::FIRST_TOKEN;
use crate::common::excess;
use crate::common::tokens::{Strided, exact_start, read_original};
use cubecl::prelude::*;
use turboquant_core::{Layout, Side};

#[derive(CubeType, Clone, Copy)]
pub(super) struct ExactTokens {
    stream: usize,
    exact_row: usize,
    /// The first position that is still in the chunk, and its token there.
    stored: usize,
    first_token: usize,
    pub count: usize,
    sinks: usize,
    first_sink: usize,
    window_start: usize,
    /// Whether some are still in the chunk, and not yet in the ring.
    #[cube(comptime)]
    reads_chunk: bool,
    #[cube(comptime)]
    layout: Layout,
}

#[cube]
impl ExactTokens {
    /// Of a stream's rows from `first_row` to `last_row`.
    pub fn new(
        call: &Call,
        stream: usize,
        visibility: &Visibility,
        first_row: u32,
        last_row: u32,
        #[comptime] reads_chunk: bool,
        #[comptime] layout: Layout,
    ) -> ExactTokens {
        let (fewest, most) =
            (visibility.seen(call, first_row, layout), visibility.seen(call, last_row, layout));
        let first_sink = fewest.first;
        let sinks = excess(min(most.end, comptime!(layout.format().sink_tokens())), first_sink);
        let window_start = max(fewest.coded_end, first_sink);
        let mut count = sinks;
        if comptime!(layout.old_age().is_none()) {
            count += excess(most.end, window_start);
        }
        ExactTokens {
            stream,
            exact_row: call.descriptor.exact_row(stream, layout),
            stored: visibility.stored as usize,
            first_token: call.descriptor.field(stream, FIRST_TOKEN, layout) as usize,
            count,
            sinks,
            first_sink,
            window_start,
            reads_chunk,
            layout,
        }
    }

    /// Of the first `rows` of a block.
    pub fn of_rows(
        call: &Call,
        work: &Work,
        #[comptime] rows: usize,
        #[comptime] reads_chunk: bool,
        #[comptime] layout: Layout,
    ) -> ExactTokens {
        let (first, last) = (work.row(call, 0usize), work.row(call, comptime!(rows - 1)));
        ExactTokens::new(call, work.stream, &work.visibility, first, last, reads_chunk, layout)
    }

    /// The same, where a chunk may turn out to be none.
    pub fn with_chunk(&self, has_chunk: bool) -> ExactTokens {
        ExactTokens {
            stream: self.stream,
            exact_row: self.exact_row,
            stored: select(has_chunk, self.stored, comptime!(u32::MAX as usize).runtime()),
            first_token: self.first_token,
            count: self.count,
            sinks: self.sinks,
            first_sink: self.first_sink,
            window_start: self.window_start,
            reads_chunk: self.reads_chunk,
            layout: self.layout,
        }
    }

    /// That of the `index`th.
    fn position(&self, index: usize) -> usize {
        index + select(index < self.sinks, self.first_sink, self.window_start - self.sinks)
    }

    /// Whether a row reads the `index`th exactly.
    pub fn is_seen(&self, index: usize, seen: &Seen) -> bool {
        let position = self.position(index);
        let is_exact = index < self.sinks || position >= seen.coded_end;
        is_exact
            && index < self.count
            && position < seen.end
            && position >= seen.first
            && !seen.hides(position, self.stored)
    }

    /// The vectors of so many `quads` of one side of the `index`th, `stride` apart from the `first`th. There must be a token; a
    /// place past the last token or channel repeats it.
    pub fn read_quads<E: Float, N: Size>(
        &self,
        exact: &[Vector<E, N>],
        chunk: &Strided<E, N>,
        index: usize,
        first: usize,
        #[comptime] stride: usize,
        #[comptime] quads: usize,
        #[comptime] side: Side,
    ) -> Array<Vector<E, N>> {
        let (layout, part) = comptime!((self.layout, self.layout.side(side)));
        let position = self.position(min(index, self.count - 1));
        let width = N::value();
        let (each, loads) = comptime!((4 / width, 4 * quads / width));
        let mut columns = Array::<usize>::new(loads);
        #[unroll]
        for load in 0..loads {
            columns[load] = first * each + comptime!(load / each * stride * each + load % each);
            if comptime!(part.dim < part.padded_dim) {
                columns[load] = min(columns[load], comptime!(part.dim / width - 1));
            }
        }
        let mut vectors = Array::<Vector<E, N>>::new(loads);
        if comptime!(self.reads_chunk) && position >= self.stored {
            #[unroll]
            for load in 0..loads {
                vectors[load] = chunk.read_stream(
                    self.stream,
                    self.first_token + position - self.stored,
                    columns[load],
                    layout,
                );
            }
        } else {
            // The bound lets the compiler fold each load's offset into its instruction.
            let start = min(
                exact_start(self.exact_row, position, part, layout) / width,
                comptime!(u32::MAX as usize - part.padded_dim / width),
            );
            #[unroll]
            for load in 0..loads {
                vectors[load] = exact[start + columns[load]];
            }
        }
        vectors
    }

    /// The `column`th vector of one side of the `index`th.
    pub fn read<E: Float, N: Size>(
        &self,
        exact: &[Vector<E, N>],
        chunk: &Strided<E, N>,
        index: usize,
        column: usize,
        #[comptime] side: Side,
    ) -> Vector<E, N> {
        let (layout, part) = comptime!((self.layout, self.layout.side(side)));
        let position = self.position(index);
        if comptime!(self.reads_chunk) {
            read_original(
                exact,
                chunk,
                self.stream,
                self.exact_row,
                self.stored,
                self.first_token,
                position,
                column,
                part,
                layout,
            )
        } else {
            exact[exact_start(self.exact_row, position, part, layout) / N::value() + column]
        }
    }
}
