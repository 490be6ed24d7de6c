//! Where each byte of a cache lives. `docs/reference/specification.md` draws it.

mod reach;
mod variant;

pub use reach::Seen;
pub use variant::{Tier, Variant};

use crate::{Codec, Format, MAX_HEAD_DIM, Precision, SEGMENT, Side};
use std::ops::Range;

/// The most tokens in a sequence.
pub const MAX_TOKENS: usize = 1 << 30;
const MAX_KV_HEADS: usize = 1024;
/// Blocks start on a 128-byte line, the unit in which GPUs read memory.
const LINE_WORDS: usize = 32;
/// The anchor has four digits. The rest keep the next row aligned for the widest load.
const ANCHOR_ELEMENTS: usize = 8;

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
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum ShapeError {
    /// The `given` head dim is zero, odd or above `max`.
    #[error("expected an even head dim from 2 to {max}, got {given}")]
    HeadDim { given: usize, max: usize },
    /// The `given` number of KV heads is zero or above `max`.
    #[error("expected 1 to {max} KV heads, got {given}")]
    KvHeads { given: usize, max: usize },
    /// The `given` window is zero or longer than any sequence.
    #[error("expected a sliding window of 1 to {MAX_TOKENS} tokens, got {given}")]
    SlidingWindow { given: usize },
    /// The `given` chunk is empty or longer than any sequence.
    #[error("expected attention in chunks of 1 to {MAX_TOKENS} tokens, got {given}")]
    Chunk { given: usize },
    /// A layer was given both.
    #[error("a layer attends in chunks or in a sliding window, and not in both")]
    ChunkAndWindow,
    /// The kernels have no latent of the `given` width.
    #[error("expected a latent of 128, 256 or 512 channels, got {given}")]
    LatentDim { given: usize },
    /// A latent was given a published `format`.
    #[error("a latent takes a format of our own, such as `k8v4`, and not `{format}`")]
    LatentFormat { format: String },
    /// A format that ages was given where only one of its tiers can be.
    #[error("an ageing format has two tiers, and this takes one: give each format by itself")]
    Tiers,
}

/// A bf16 that each token has: token `row`'s is half-word `first + row × stride` of its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Field {
    /// The first token's.
    pub first: usize,
    /// 2 if it is half of the token's scale word, and 1 if it has a plane of its own.
    pub stride: usize,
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
    /// Bytes in one token's row of codes. Pair `i` is at bit `i × code_bits`, lowest bit first.
    pub row_bytes: usize,
    /// Word of a block at which the rows, `[page_tokens, row_bytes]`, start.
    pub codes_start: usize,
    /// The vector's scale, if the codec has one.
    pub scale: Option<Field>,
    /// A protected key's correction, a QJL key's residual norm, or a uniform value's centre.
    pub second: Option<Field>,
    /// Word of a block at which the codec's own header starts.
    pub header_start: usize,
    /// Element of an exact slot at which this side starts.
    pub exact_start: usize,
}

impl SideLayout {
    /// Segments in a padded vector.
    pub const fn segments(&self) -> usize {
        self.padded_dim / SEGMENT
    }

    /// Words in a row of a fused codec.
    pub const fn row_words(&self) -> usize {
        self.row_bytes / 4
    }

    /// Words of that header: a bit for each outlier channel, or the range of each of KIVI's.
    pub const fn header_words(&self) -> usize {
        match (self.codec, self.side) {
            (Codec::Outlier(_), _) => self.segments(),
            (Codec::Kivi(_), Side::Keys) => self.padded_dim,
            _ => 0,
        }
    }
}

/// A [`Format`] applied to a [`HeadShape`]. It owns every offset of a cache's two buffers.
///
/// - The pool is `[pages, kv_heads]` blocks of `u32`. A block has its page's key codes, value
///   codes, a scale word per token, any other [`Field`]s, the key offset and direction as bf16, and
///   any codec's header.
/// - The exact tokens are `[sequences, kv_heads]` rows, in the type that they were given in. A row has
///   its slots, and for protected keys then the balance and its anchor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    format: Format,
    shape: HeadShape,
    keys: SideLayout,
    values: SideLayout,
    offset_start: usize,
    sliding_window: Option<usize>,
    variant: Variant,
}

impl Layout {
    /// Where `format` puts the bytes of such heads.
    ///
    /// # Errors
    /// If a head dim is odd, zero or above [`MAX_HEAD_DIM`], the head count is out of range, or the format ages.
    pub fn new(format: Format, shape: HeadShape) -> Result<Self, ShapeError> {
        if format.ageing().is_some() {
            return Err(ShapeError::Tiers);
        } else if !(1..=MAX_KV_HEADS).contains(&shape.kv_heads) {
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
                row_bytes: codec.row_bytes(side, padded_dim),
                codes_start: 0,
                scale: None,
                second: None,
                header_start: 0,
                exact_start: 0,
            })
        };
        let keys = side(Side::Keys, format.keys(), shape.key_dim)?;
        let values = SideLayout {
            codes_start: format.page_tokens() * keys.row_bytes / 4,
            exact_start: keys.dim,
            ..side(Side::Values, format.values(), shape.value_dim)?
        };
        let variant = Variant::default();
        Ok(Self { format, shape, keys, values, offset_start: 0, sliding_window: None, variant }
            .with_metadata())
    }

    /// The same, where a query sees only so many tokens, its own among them.
    ///
    /// # Errors
    /// If that is none, or more than a sequence can have.
    pub fn with_sliding_window(self, tokens: Option<usize>) -> Result<Self, ShapeError> {
        match tokens {
            Some(given) if !(1..=MAX_TOKENS).contains(&given) => {
                Err(ShapeError::SlidingWindow { given })
            }
            sliding_window => Ok(Self { sliding_window, ..self }),
        }
    }

    /// Places all that follows the codes.
    fn with_metadata(mut self) -> Self {
        let (scales, tokens) = (2 * self.scales_start(), self.page_tokens());
        let Self { keys, values, format, .. } = &mut self;
        let [low, high] = [scales, scales + 1].map(|first| Field { first, stride: 2 });
        keys.scale = keys.codec.has_scale().then_some(low);
        values.scale = values.codec.has_scale().then_some(high);

        let mut end = scales + keys.scale.or(values.scale).map_or(0, |_| 2 * tokens);
        let mut plane = || {
            end += tokens;
            Field { first: end - tokens, stride: 1 }
        };
        keys.second =
            (format.protects_keys() || matches!(keys.codec, Codec::Qjl(_))).then(&mut plane);
        values.second = matches!(values.codec, Codec::Uniform(_))
            .then(|| if keys.scale.is_none() { low } else { plane() });

        self.offset_start = end / 2;
        self.keys.header_start = self.direction_start() + self.direction_words();
        self.values.header_start = self.keys.header_start + self.keys.header_words();
        self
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
        self.values.codes_start + self.page_tokens() * self.values.row_bytes / 4
    }

    /// Word of a block at which the key offset starts: two bf16 per word, the lower channel first.
    pub const fn offset_start(&self) -> usize {
        self.offset_start
    }

    /// Words in a key offset; zero if the format has none.
    pub const fn offset_words(&self) -> usize {
        if self.format.has_key_offsets() { self.keys.padded_dim / 2 } else { 0 }
    }

    /// Word of a block at which the direction of the keys' corrections starts, stored as the offset is.
    pub const fn direction_start(&self) -> usize {
        self.offset_start + self.offset_words()
    }

    /// Words in that direction; zero if the keys are not protected.
    pub const fn direction_words(&self) -> usize {
        if self.format.protects_keys() { self.offset_words() } else { 0 }
    }

    /// Words in the block of one page and head.
    pub const fn block_words(&self) -> usize {
        (self.offset_start + self.header_words()).next_multiple_of(LINE_WORDS)
    }

    /// Words that a block has once, and not for each token.
    const fn header_words(&self) -> usize {
        self.values.header_start + self.values.header_words() - self.offset_start
    }

    /// Words in a page, over all heads.
    pub const fn page_words(&self) -> usize {
        self.kv_heads() * self.block_words()
    }

    /// Pages that a sequence of `tokens` needs.
    pub const fn pages_for(&self, tokens: usize) -> usize {
        tokens.div_ceil(self.page_tokens())
    }

    /// Elements in an exact slot: a key, a value, and for protected keys one of the token's queries.
    pub const fn slot_elements(&self) -> usize {
        self.sample_start() + if self.format.protects_keys() { self.keys.dim } else { 0 }
    }

    /// Element of a slot at which that query starts.
    pub const fn sample_start(&self) -> usize {
        self.keys.dim + self.values.dim
    }

    /// Element of a head's row at which the balance, a factor for each channel, starts.
    pub const fn balance_start(&self) -> usize {
        self.format.exact_slots() * self.slot_elements()
    }

    /// Element at which the anchor's digits start.
    pub const fn anchor_start(&self) -> usize {
        self.balance_start() + self.keys.dim
    }

    /// Elements of a head's row after its slots.
    const fn balance_elements(&self) -> usize {
        if self.format.protects_keys() { self.keys.dim + ANCHOR_ELEMENTS } else { 0 }
    }

    /// Exact elements of one sequence and head.
    pub const fn exact_elements_per_head(&self) -> usize {
        self.balance_start() + self.balance_elements()
    }

    /// Bytes of one coded token and head: its codes and its fields.
    pub const fn token_bytes(&self) -> usize {
        4 * self.offset_start / self.page_tokens()
    }

    /// Bytes that one sequence of `tokens` holds, exact tokens included.
    pub fn used_bytes(&self, tokens: usize, exact: Precision) -> usize {
        let (coded, pages) = (self.format.coded_positions(tokens), self.kept_pages(tokens));
        let (coded, headers) =
            (coded.start.max(pages.start * self.page_tokens())..coded.end, pages.len());
        let exact_elements = tokens.min(self.format.exact_slots()) * self.slot_elements()
            + usize::from(!coded.is_empty()) * self.balance_elements();
        self.kv_heads()
            * (coded.len() * self.token_bytes()
                + headers * 4 * self.header_words()
                + exact_elements * exact.bytes())
    }

    /// Bytes that a sequence of so many pages is given: those, their ids, its exact tokens and its
    /// lengths.
    pub const fn sequence_bytes(&self, pages: usize, exact: Precision) -> usize {
        let fixed = self.kv_heads() * (self.exact_elements_per_head() * exact.bytes() + 4);
        fixed.saturating_add(pages.saturating_mul(4 * (self.page_words() + 1)))
    }

    /// Bits per value of a full page, which a long sequence tends to.
    pub fn page_bits_per_value(&self) -> f64 {
        (32 * self.block_words()) as f64 / (self.page_tokens() * self.sample_start()) as f64
    }

    /// Copies some tokens of one block to another, with what the block has once.
    pub(crate) fn copy_rows(&self, from: &[u32], to: &mut [u32], rows: Range<usize>) {
        let (from, to): (&[u8], &mut [u8]) =
            (bytemuck::cast_slice(from), bytemuck::cast_slice_mut(to));
        let mut copy = |start: usize, bytes: usize| {
            to[start..][..bytes].copy_from_slice(&from[start..][..bytes])
        };
        for part in [self.keys, self.values] {
            copy(4 * part.codes_start + rows.start * part.row_bytes, rows.len() * part.row_bytes);
            for field in part.scale.iter().chain(&part.second) {
                rows.clone().for_each(|row| copy(2 * (field.first + row * field.stride), 2));
            }
        }
        copy(4 * self.offset_start, 4 * self.header_words());
    }
}
