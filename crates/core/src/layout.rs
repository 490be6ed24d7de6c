//! Where each byte of a cache lives. `docs/format.md` draws it.

use crate::{Codec, Format, Precision, SEGMENT};

/// The widest key or value.
pub const MAX_HEAD_DIM: usize = 576;
const MAX_KV_HEADS: usize = 1024;
/// Blocks start on a 128-byte line, the unit in which GPUs read memory.
const LINE_WORDS: usize = 32;

/// Keys or values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    /// Keys.
    Keys,
    /// Values.
    Values,
}

impl Side {
    /// Keys, then values.
    pub const BOTH: [Self; 2] = [Self::Keys, Self::Values];
}

/// The shape of one token in one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HeadShape {
    /// Key and value heads.
    pub kv_heads: usize,
    /// Channels of a key, and of a query.
    pub key_dim: usize,
    /// Channels of a value, and of an output.
    pub value_dim: usize,
}

impl HeadShape {
    /// Keys and values of one width.
    pub const fn new(kv_heads: usize, head_dim: usize) -> Self {
        Self { kv_heads, key_dim: head_dim, value_dim: head_dim }
    }

    /// Values in a token, over all heads and both sides.
    pub const fn values_per_token(&self) -> usize {
        self.kv_heads * (self.key_dim + self.value_dim)
    }
}

/// Why a head shape was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum ShapeError {
    #[error("expected an even head dim from 2 to {max}, got {given}")]
    HeadDim { given: usize, max: usize },
    #[error("expected 1 to {max} KV heads, got {given}")]
    KvHeads { given: usize, max: usize },
}

/// One side's part of a [`Layout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct SideLayout {
    /// Which side this is.
    pub side: Side,
    /// Its coding.
    pub codec: Codec,
    /// Channels as the model sees them.
    pub dim: usize,
    /// Channels as they are coded: `dim`, filled with zeros to whole segments.
    pub padded_dim: usize,
    /// Words in one token's row of codes. Pair `i` is at bit `i × code_bits`, lowest bit first.
    pub row_words: usize,
    /// Word of a block at which the rows, `[page_tokens, row_words]`, start.
    pub codes_start: usize,
    /// Bit of a token's scale word at which this side's bf16 scale starts.
    pub scale_shift: u32,
    /// Element of an exact slot at which this side starts.
    pub exact_start: usize,
}

impl SideLayout {
    /// Segments in a padded vector.
    pub const fn segments(&self) -> usize {
        self.padded_dim / SEGMENT
    }
}

/// A [`Format`] applied to a [`HeadShape`]. It owns every offset of a cache's two buffers.
///
/// - The pool is `[pages, kv_heads]` blocks of `u32`. A block has its page's key codes, value
///   codes, a scale word per token, and the key offset as bf16.
/// - The exact tokens are `[sequences, kv_heads, exact_slots, key_dim + value_dim]`, in the type
///   that they were given in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    format: Format,
    shape: HeadShape,
    keys: SideLayout,
    values: SideLayout,
}

impl Layout {
    /// # Errors
    /// If a head dim is odd, zero or above [`MAX_HEAD_DIM`], or the head count is out of range.
    pub fn new(format: Format, shape: HeadShape) -> Result<Self, ShapeError> {
        if !(1..=MAX_KV_HEADS).contains(&shape.kv_heads) {
            return Err(ShapeError::KvHeads { given: shape.kv_heads, max: MAX_KV_HEADS });
        }
        let side = |side, codec: Codec, dim: usize| {
            if !dim.is_multiple_of(2) || !(2..=MAX_HEAD_DIM).contains(&dim) {
                return Err(ShapeError::HeadDim { given: dim, max: MAX_HEAD_DIM });
            }
            let padded_dim = dim.next_multiple_of(SEGMENT);
            Ok(SideLayout {
                side,
                codec,
                dim,
                padded_dim,
                row_words: (padded_dim / 2 * codec.code_bits()).div_ceil(32),
                codes_start: 0,
                scale_shift: 0,
                exact_start: 0,
            })
        };
        let keys = side(Side::Keys, format.keys(), shape.key_dim)?;
        let values = SideLayout {
            codes_start: format.page_tokens() * keys.row_words,
            scale_shift: 16,
            exact_start: keys.dim,
            ..side(Side::Values, format.values(), shape.value_dim)?
        };
        Ok(Self { format, shape, keys, values })
    }

    /// The format.
    pub const fn format(&self) -> Format {
        self.format
    }

    /// The head shape.
    pub const fn shape(&self) -> HeadShape {
        self.shape
    }

    /// Key and value heads.
    pub const fn kv_heads(&self) -> usize {
        self.shape.kv_heads
    }

    /// Tokens in a page.
    pub const fn page_tokens(&self) -> usize {
        self.format.page_tokens()
    }

    /// The keys' part.
    pub const fn keys(&self) -> SideLayout {
        self.keys
    }

    /// The values' part.
    pub const fn values(&self) -> SideLayout {
        self.values
    }

    /// Either part.
    pub const fn side(&self, side: Side) -> SideLayout {
        match side {
            Side::Keys => self.keys,
            Side::Values => self.values,
        }
    }

    /// Word of a block at which the scale words, `[page_tokens]`, start.
    pub const fn scales_start(&self) -> usize {
        self.values.codes_start + self.page_tokens() * self.values.row_words
    }

    /// Word of a block at which the key offset starts: two bf16 per word, the lower channel first.
    pub const fn offset_start(&self) -> usize {
        self.scales_start() + self.page_tokens()
    }

    /// Words in a key offset; zero if the format has none.
    pub const fn offset_words(&self) -> usize {
        if self.format.has_key_offsets() { self.keys.padded_dim / 2 } else { 0 }
    }

    /// Words in the block of one page and head.
    pub const fn block_words(&self) -> usize {
        (self.offset_start() + self.offset_words()).next_multiple_of(LINE_WORDS)
    }

    /// Words in a page, over all heads.
    pub const fn page_words(&self) -> usize {
        self.kv_heads() * self.block_words()
    }

    /// Pages that a sequence of `tokens` needs.
    pub const fn pages_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.page_tokens())
    }

    /// Elements in an exact slot: a key, then a value.
    pub const fn slot_elements(&self) -> usize {
        self.keys.dim + self.values.dim
    }

    /// Exact elements of one sequence and head.
    pub const fn exact_elements_per_head(&self) -> usize {
        self.format.exact_slots() * self.slot_elements()
    }

    /// Bytes of one coded token and head: codes and scales.
    pub const fn token_bytes(&self) -> usize {
        4 * (self.keys.row_words + self.values.row_words + 1)
    }

    /// Bytes that one sequence of `tokens` has written, exact tokens included.
    pub fn used_bytes(&self, tokens: usize, exact: Precision) -> usize {
        let coded = self.format.coded_positions(tokens);
        let offsets = if coded.is_empty() { 0 } else { self.pages_for(coded.end) };
        let exact_tokens = tokens.min(self.format.exact_slots());
        self.kv_heads()
            * (coded.len() * self.token_bytes()
                + offsets * 4 * self.offset_words()
                + exact_tokens * self.slot_elements() * exact.bytes())
    }

    /// Bits per value of a full page, which a long sequence tends to.
    pub fn page_bits_per_value(&self) -> f64 {
        (32 * self.block_words()) as f64 / (self.page_tokens() * self.slot_elements()) as f64
    }
}
