//! Finding a token: in a caller's tensor, among the exact tokens, or in the pool.
//!
//! A stream is one head of one sequence, numbered `sequence × kv_heads + head`.

use super::excess;
use cubecl::prelude::*;
use turboquant_core::{Layout, SideLayout};

/// A caller's `[sequences, heads, tokens, dim]` tensor. Strides count vectors.
#[derive(CubeLaunch, CubeType)]
pub(crate) struct Strided<E: Float, N: Size> {
    pub data: Box<[Vector<E, N>]>,
    pub sequence_stride: usize,
    pub head_stride: usize,
    pub token_stride: usize,
    pub channel_stride: usize,
}

#[cube]
impl<E: Float, N: Size> Strided<E, N> {
    /// The `column`th vector of a token.
    pub fn read(&self, sequence: usize, head: usize, token: usize, column: usize) -> Vector<E, N> {
        self.data[self.start(sequence, head, token) + self.offset(column)]
    }

    /// Where the first vector of a token is.
    fn start(&self, sequence: usize, head: usize, token: usize) -> usize {
        sequence * self.sequence_stride + head * self.head_stride + token * self.token_stride
    }

    /// Sets the `column`th vector of a token.
    pub fn write(
        &mut self,
        sequence: usize,
        head: usize,
        token: usize,
        column: usize,
        vector: Vector<E, N>,
    ) {
        let at = self.start(sequence, head, token) + self.offset(column);
        self.data[at] = vector;
    }

    /// Vectors are wider than an element only where channels are contiguous.
    fn offset(&self, column: usize) -> usize {
        let width = N::value();
        if comptime!(width == 1) { column * self.channel_stride } else { column }
    }

    /// The tensor of the same strides whose first vector is this one's `first`.
    pub fn starting_at(&self, #[comptime] first: usize) -> Strided<E, N> {
        // SAFETY: a kernel's buffers outlive all of its code.
        let data = unsafe {
            if comptime!(first == 0) {
                self.data.as_boxed_unchecked()
            } else {
                self.data[first..].as_boxed_unchecked()
            }
        };
        Strided::<E, N> {
            data,
            sequence_stride: self.sequence_stride,
            head_stride: self.head_stride,
            token_stride: self.token_stride,
            channel_stride: self.channel_stride,
        }
    }

    /// The `column`th vector of a token's key or value.
    pub fn read_stream(
        &self,
        stream: usize,
        token: usize,
        column: usize,
        #[comptime] layout: Layout,
    ) -> Vector<E, N> {
        let heads = comptime!(layout.kv_heads());
        self.read(stream / heads, stream % heads, token, column)
    }
}

/// The element of the exact tokens at which a stream's row starts.
#[cube]
pub(crate) fn row_start(exact_row: usize, #[comptime] layout: Layout) -> usize {
    exact_row * comptime!(layout.exact_elements_per_head())
}

/// The one at which the slot of `position` does.
#[cube]
pub(crate) fn slot_start(exact_row: usize, position: usize, #[comptime] layout: Layout) -> usize {
    let sinks = comptime!(layout.format().sink_tokens());
    let ring_slot = sinks + position % comptime!(layout.format().ring_tokens());
    row_start(exact_row, layout)
        + select(position < sinks, position, ring_slot) * comptime!(layout.slot_elements())
}

/// The one at which a side of that slot does.
#[cube]
pub(crate) fn exact_start(
    exact_row: usize,
    position: usize,
    #[comptime] part: SideLayout,
    #[comptime] layout: Layout,
) -> usize {
    slot_start(exact_row, position, layout) + comptime!(part.exact_start)
}

/// A stream's factor on a channel of its keys. In the padding it is the last channel's.
#[cube]
pub(crate) fn balance_of<E: Float>(
    exact: &[E],
    exact_row: usize,
    channel: usize,
    #[comptime] layout: Layout,
) -> E {
    let first = row_start(exact_row, layout) + comptime!(layout.balance_start());
    exact[first + min(channel, comptime!(layout.keys().dim - 1))]
}

/// The `column`th vector of an unquantized token: an exact one below `stored`, else of the chunk, in which that
/// position is `first_token`.
#[cube]
pub(crate) fn read_original<E: Float, N: Size>(
    exact: &[Vector<E, N>],
    chunk: &Strided<E, N>,
    stream: usize,
    exact_row: usize,
    stored: usize,
    first_token: usize,
    position: usize,
    column: usize,
    #[comptime] part: SideLayout,
    #[comptime] layout: Layout,
) -> Vector<E, N> {
    if position < stored {
        exact[exact_start(exact_row, position, part, layout) / N::value() + column]
    } else {
        chunk.read_stream(stream, first_token + position - stored, column, layout)
    }
}

/// The end of the positions coded when `visible` tokens are; they start after the sinks.
#[cube]
pub(crate) fn coded_end(visible: usize, #[comptime] layout: Layout) -> usize {
    let sinks = comptime!(layout.format().sink_tokens());
    max(excess(visible, comptime!(layout.format().window_tokens())), sinks)
}

/// The word of the pool at which a stream's block of page `id` starts.
#[cube]
pub(crate) fn block_start(id: usize, stream: usize, #[comptime] layout: Layout) -> usize {
    let heads = comptime!(layout.kv_heads());
    (id * heads + stream % heads) * comptime!(layout.block_words())
}
