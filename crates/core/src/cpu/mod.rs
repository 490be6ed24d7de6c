//! The cache on the host: threaded and vectorized, over the same bytes as the GPU kernels.

mod attention;
mod balance;
pub(crate) mod codec;
mod dequantize;
pub(crate) mod simd;
mod store;

use crate::codebook::unpack_bf16;
use crate::{Element, Layout, Side, StepSequence};
use codec::VectorCodec;

/// Stores and attends for caches of one layout.
///
/// Tensors are contiguous `[sequences, heads, tokens, dim]`. The caller has checked shapes and
/// capacity: a slice of the wrong length panics.
#[derive(Debug)]
pub struct Engine {
    layout: Layout,
    keys: VectorCodec,
    values: VectorCodec,
}

/// A cache's memory, as [`Layout`] describes it.
#[derive(Debug)]
pub struct Buffers<'a, E> {
    /// The page pool.
    pub pool: &'a mut [u32],
    /// The exact tokens.
    pub exact: &'a mut [E],
    /// The sequences of the call, whose `tokens` are not read. The caller counts what it appends.
    pub sequences: &'a [StepSequence],
}

/// New tokens for every sequence.
#[derive(Clone, Copy, Debug)]
pub struct Chunk<'a, E> {
    /// Their keys.
    pub keys: &'a [E],
    /// Their values.
    pub values: &'a [E],
    /// Their queries, of any number of heads for each KV head; or none.
    pub queries: &'a [E],
    /// Tokens per sequence.
    pub tokens: usize,
}

impl<E> Chunk<'_, E> {
    const EMPTY: Self = Self { keys: &[], values: &[], queries: &[], tokens: 0 };
}

impl Engine {
    /// Prepares the rotations and tables of `layout`.
    pub fn new(layout: Layout) -> Self {
        let codec = |side| VectorCodec::new(&layout, side);
        Self { layout, keys: codec(Side::Keys), values: codec(Side::Values) }
    }

    /// Adds `chunk` to the end of every sequence.
    pub fn append<E: Element>(&self, cache: &mut Buffers<E>, chunk: Chunk<E>) {
        self.encode(cache, chunk);
        self.commit(cache, chunk);
    }

    /// Appends `chunk`, and returns the attention output of `queries` over the result. They become the
    /// chunk's own if there is one for each of its tokens.
    pub fn forward<E: Element>(
        &self,
        cache: &mut Buffers<E>,
        chunk: Chunk<E>,
        queries: Queries<E>,
    ) -> Attended<E> {
        let own = if queries.shape.tokens == chunk.tokens { queries.data } else { chunk.queries };
        let chunk = Chunk { queries: own, ..chunk };
        // A long chunk overwrites the ring, which its first queries still read.
        self.encode(cache, chunk);
        let output = self.attention(cache, chunk, queries, false);
        self.commit(cache, chunk);
        output
    }

    /// The same for drafts, which are not kept.
    pub fn draft<E: Element>(
        &self,
        cache: &mut Buffers<E>,
        chunk: Chunk<E>,
        queries: Queries<E>,
    ) -> Attended<E> {
        self.encode(cache, chunk);
        self.attention(cache, chunk, queries, false)
    }

    /// The same where `chunk` is stored already. The sequences' lengths are those before it.
    pub fn reread<E: Element>(
        &self,
        cache: &Buffers<E>,
        chunk: Chunk<E>,
        queries: Queries<E>,
    ) -> Attended<E> {
        self.attention(cache, chunk, queries, true)
    }

    /// The attention output of `queries` over the tokens stored.
    pub fn attend<E: Element>(&self, cache: &Buffers<E>, queries: Queries<E>) -> Attended<E> {
        self.attention(cache, Chunk::EMPTY, queries, false)
    }

    /// The tokens stored in each stream.
    fn lengths<'a>(&self, sequences: &'a [StepSequence]) -> impl Iterator<Item = usize> + use<'a> {
        let heads = self.layout.kv_heads();
        sequences.iter().flat_map(move |sequence| std::iter::repeat_n(sequence.length, heads))
    }

    fn streams<E>(&self, cache: &Buffers<E>) -> usize {
        cache.sequences.len() * self.layout.kv_heads()
    }

    fn codec(&self, side: Side) -> &VectorCodec {
        match side {
            Side::Keys => &self.keys,
            Side::Values => &self.values,
        }
    }

    /// The index in the pool of the block that holds `position` of a stream.
    fn block_index(&self, sequences: &[StepSequence], stream: usize, position: usize) -> usize {
        let heads = self.layout.kv_heads();
        let pages = &sequences[stream / heads].pages;
        let page = pages[position / self.layout.page_tokens() % pages.len()];
        page as usize * heads + stream % heads
    }

    fn block<'a>(
        &self,
        pool: &'a [u32],
        sequences: &[StepSequence],
        stream: usize,
        position: usize,
    ) -> &'a [u32] {
        let words = self.layout.block_words();
        &pool[self.block_index(sequences, stream, position) * words..][..words]
    }
}

pub use attention::{Attended, Queries};

/// The unquantized tokens in reach of a step: those kept exact, and the chunk after them. A stream
/// is one head of one sequence, numbered `sequence × kv_heads + head`.
struct Originals<'a, E> {
    layout: &'a Layout,
    exact: &'a [E],
    sequences: &'a [StepSequence],
    chunk: Chunk<'a, E>,
}

impl<'a, E> Chunk<'a, E> {
    /// The query that a token keeps, if there are any: that of each head of its group in turn.
    fn sample(
        &self,
        layout: &Layout,
        stream: usize,
        token: usize,
        position: usize,
    ) -> Option<&'a [E]> {
        let dim = layout.query_dim();
        let group = self.queries.len() / dim / (self.keys.len() / layout.keys().dim);
        let head = stream * group + position.checked_rem(group)?;
        Some(&self.queries[(head * self.tokens + token) * dim..][layout.latent_dim()..dim])
    }
}

impl<'a, E> Originals<'a, E> {
    fn of(layout: &'a Layout, cache: &'a Buffers<E>, chunk: Chunk<'a, E>) -> Self {
        Self { layout, exact: cache.exact, sequences: cache.sequences, chunk }
    }

    fn length(&self, stream: usize) -> usize {
        self.sequences[stream / self.layout.kv_heads()].length
    }

    fn get(&self, side: Side, stream: usize, position: usize) -> &'a [E] {
        let part = self.layout.side(side);
        match position.checked_sub(self.length(stream)) {
            Some(token) => {
                let data = match side {
                    Side::Keys => self.chunk.keys,
                    Side::Values => self.chunk.values,
                };
                &data[(stream * self.chunk.tokens + token) * part.dim..][..part.dim]
            }
            None => {
                let start = exact_start(self.layout, self.sequences, stream, position);
                &self.exact[start + part.exact_start..][..part.dim]
            }
        }
    }
}

/// The element of the exact tokens at which a stream's row starts.
fn row_start(layout: &Layout, sequences: &[StepSequence], stream: usize) -> usize {
    let heads = layout.kv_heads();
    (sequences[stream / heads].slot as usize * heads + stream % heads)
        * layout.exact_elements_per_head()
}

/// The one at which a position's slot does.
fn exact_start(
    layout: &Layout,
    sequences: &[StepSequence],
    stream: usize,
    position: usize,
) -> usize {
    row_start(layout, sequences, stream)
        + layout.format().exact_slot(position) * layout.slot_elements()
}

/// A vector of bf16 that a block has once.
fn read_vector(block: &[u32], start: usize, words: usize) -> Vec<f32> {
    block[start..][..words].iter().copied().flat_map(unpack_bf16).collect()
}

/// Fills `padded` with `vector`, then zeros.
fn widen_into<E: Element>(vector: &[E], padded: &mut [f32]) {
    let (head, padding) = padded.split_at_mut(vector.len());
    for (to, from) in head.iter_mut().zip(vector) {
        *to = from.widen();
    }
    padding.fill(0.0);
}
