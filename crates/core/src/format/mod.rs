//! What a cache stores, apart from the shape of the model.

mod builder;
mod codec;
mod model;
mod name;
mod preset;

pub use builder::FormatBuilder;
pub use codec::{Codec, PairWidth, ScalarWidth};
pub use model::ModelFormat;
pub use preset::Preset;

use serde::{Deserialize, Serialize};
use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;

/// The rotation of the codecs that have one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum RotationKind {
    /// Seeded signs, and then a Walsh-Hadamard transform.
    #[default]
    SignedHadamard,
    /// The transform alone.
    Hadamard,
    /// A seeded, uniformly random orthogonal matrix. The GPU kernels do not have it.
    Dense,
}

/// A cache format: two codecs, and the rules for pages and exact tokens.
///
/// ```
/// use turboquant_core::Format;
///
/// let format: Format = "k3.5v2.5".parse()?;
/// assert_eq!(format.keys().bits(), 3.5);
///
/// let small_pages = format.to_builder().page_tokens(32).build()?;
/// assert_eq!(small_pages.page_tokens(), 32);
/// # Ok::<(), turboquant_core::FormatError>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "FormatBuilder")]
pub struct Format {
    keys: Codec,
    values: Codec,
    rotation: RotationKind,
    seed: u64,
    page_tokens: usize,
    sink_tokens: usize,
    window_tokens: usize,
    key_offsets: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    ageing: Option<Ageing>,
}

/// The codecs of the pages that so many tokens have followed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Ageing {
    keys: Codec,
    values: Codec,
    tokens: usize,
}

const DEFAULT_AGE: usize = 512;
const MAX_AGE: usize = 1 << 20;

impl Format {
    /// A page's key offset and direction, and a sequence's balance, are taken from this many tokens.
    #[doc(hidden)]
    pub const OFFSET_TOKENS: usize = 16;

    /// Tokens kept exact beyond the window, so that this many can be taken back without loss.
    pub const SPARE_TOKENS: usize = 16;

    /// The two codecs, with every other setting at its default.
    ///
    /// # Errors
    /// If a codec is one of the other side only.
    pub fn new(keys: Codec, values: Codec) -> Result<Self, FormatError> {
        Self::of(keys, values).to_builder().build()
    }

    /// `k8v4`, the default of a latent: its short RoPE part at 8 bits, and the rest at 4.
    #[doc(hidden)]
    pub const fn for_latent() -> Self {
        Self::of(Codec::Int8, Codec::Pairs(PairWidth::Four))
    }

    const fn of(keys: Codec, values: Codec) -> Self {
        Self {
            keys,
            values,
            rotation: RotationKind::SignedHadamard,
            seed: 0,
            page_tokens: 128,
            sink_tokens: 4,
            window_tokens: 16,
            key_offsets: true,
            ageing: None,
        }
    }

    /// A builder that starts from this format.
    pub fn to_builder(self) -> FormatBuilder {
        self.into()
    }

    /// The coding of keys.
    pub const fn keys(&self) -> Codec {
        self.keys
    }

    /// The coding of values.
    pub const fn values(&self) -> Codec {
        self.values
    }

    /// The kind of rotation.
    pub const fn rotation(&self) -> RotationKind {
        self.rotation
    }

    /// If it ages, the format of its old pages, and how many tokens follow a page before it is old.
    pub fn ageing(&self) -> Option<(Self, usize)> {
        let Ageing { keys, values, tokens } = self.ageing?;
        Some((Self { keys, values, ..self.recent() }, tokens))
    }

    /// The same with no ageing: the format of its recent pages.
    pub const fn recent(&self) -> Self {
        Self { ageing: None, ..*self }
    }

    /// The ages that it can have. No exact token and no draft may be old.
    pub(crate) fn ages(&self) -> RangeInclusive<usize> {
        self.window_tokens.max(crate::MAX_DRAFTS)..=MAX_AGE
    }

    /// Whether the GPU kernels can store and read it.
    pub const fn is_fused(&self) -> bool {
        if let Some(Ageing { keys, values, .. }) = self.ageing
            && !(Self { keys, values, ..self.recent() }).is_fused()
        {
            return false;
        }
        self.keys.is_fused()
            && self.values.is_fused()
            && !matches!(self.values, Codec::Fp8)
            && !matches!(self.rotation, RotationKind::Dense)
    }

    const fn is_rotated(&self) -> bool {
        self.keys.is_rotated() || self.values.is_rotated()
    }

    fn is_seeded(&self) -> bool {
        let has_matrix = |codec| matches!(codec, Codec::Qjl(_) | Codec::Outlier(_));
        self.is_rotated() && self.rotation != RotationKind::Hadamard
            || has_matrix(self.keys)
            || has_matrix(self.values)
    }

    /// The seed of the rotation, and of any other random matrix.
    pub const fn seed(&self) -> u64 {
        self.seed
    }

    /// Tokens in a page.
    pub const fn page_tokens(&self) -> usize {
        self.page_tokens
    }

    /// How many tokens at the start of a sequence stay exact.
    pub const fn sink_tokens(&self) -> usize {
        self.sink_tokens
    }

    /// How many of the latest tokens a query reads exactly.
    pub const fn window_tokens(&self) -> usize {
        self.window_tokens
    }

    /// Whether keys are coded relative to an offset per page. Unquantized keys never are.
    pub const fn has_key_offsets(&self) -> bool {
        self.key_offsets && !matches!(self.keys, Codec::Float16)
    }

    /// Whether the keys' channels are balanced, and their error along the queries' main direction is
    /// corrected. That goes with offsets, in our own codecs.
    pub const fn protects_keys(&self) -> bool {
        self.key_offsets && matches!(self.keys, Codec::Pairs(_) | Codec::Int8)
    }

    /// The positions that a query reads through their codes when it sees `visible` tokens. A
    /// sequence of that length has coded exactly these.
    #[doc(hidden)]
    pub fn coded_positions(&self, visible: usize) -> Range<usize> {
        self.sink_tokens..visible.saturating_sub(self.window_tokens).max(self.sink_tokens)
    }

    /// The exact window at `length`, less the positions that are still exact at `intact`.
    pub(crate) fn lost_positions(&self, intact: usize, length: usize) -> Range<usize> {
        self.coded_positions(length).end..self.coded_positions(intact).end.min(length)
    }

    /// The 16 positions nearest the `start` of a page that exist when it is coded.
    pub(crate) fn header_samples(&self, start: usize) -> Range<usize> {
        let end = start + Self::OFFSET_TOKENS.min(self.window_tokens + 1);
        end.saturating_sub(Self::OFFSET_TOKENS).max(self.sink_tokens)..end
    }

    /// How many of the latest tokens are kept exact.
    #[doc(hidden)]
    pub const fn ring_tokens(&self) -> usize {
        self.window_tokens + Self::SPARE_TOKENS
    }

    /// Exact tokens kept per sequence and head: the sinks, then the ring.
    pub(crate) const fn exact_slots(&self) -> usize {
        self.sink_tokens + self.ring_tokens()
    }

    /// The slot in which the token at `position` is kept exact.
    pub(crate) const fn exact_slot(&self, position: usize) -> usize {
        if position < self.sink_tokens {
            position
        } else {
            self.sink_tokens + position % self.ring_tokens()
        }
    }
}

impl Default for Format {
    /// `k4v4`.
    fn default() -> Self {
        Self::of(Codec::Pairs(PairWidth::Four), Codec::Pairs(PairWidth::Four))
    }
}

/// Why a format was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum FormatError {
    /// No format has this `name`; `nearest` is the most alike.
    #[error(
        "unknown format `{name}`; did you mean `{nearest}`? A format is a preset, or \
         k<bits>v<bits> with 2, 2.5, 3, 3.5, 4, 8 or 16 bits"
    )]
    UnknownName { name: String, nearest: String },
    /// No codec has this `name`; `nearest` is the most alike.
    #[error("unknown codec `{name}`; did you mean `{nearest}`?")]
    UnknownCodec { name: String, nearest: String },
    /// No setting has this `name`; `nearest` is the most alike.
    #[error("unknown setting `{name}`; did you mean `{nearest}`?")]
    UnknownSetting { name: String, nearest: String },
    /// The `given` value of `setting` is not as `expected`.
    #[error("expected {expected} after `{setting}=`, got `{given}`")]
    Setting { setting: String, expected: &'static str, given: String },
    /// `codec` is only for the other side than `side`.
    #[error("`{codec}` is not a codec of {side}")]
    WrongSide { codec: Codec, side: crate::Side },
    /// `name` is of a [`ModelFormat`] with boundary layers.
    #[error("`{name}` differs by layer, and one layer's format is needed here")]
    PerLayer { name: String },
    /// It lists the `given` number of layers, and the model has the `expected`.
    #[error("the format is for {given} layers, and the model has {expected}")]
    Layers { expected: usize, given: usize },
    /// The file at `path` is missing, malformed or of a later version.
    #[error("{}: {reason}", path.display())]
    File { path: PathBuf, reason: String },
    /// The `given` page size is out of range.
    #[error("a page holds a power of two from 32 to 1024 tokens, not {given}")]
    PageTokens { given: usize },
    /// The `given` number of first exact tokens is above `max`.
    #[error("at most {max} first tokens can stay exact, not {given}")]
    SinkTokens { given: usize, max: usize },
    /// The `given` exact window is above `max`.
    #[error("the exact window holds at most {max} tokens, not {given}")]
    WindowTokens { given: usize, max: usize },
    /// The `given` exact window is under `min`, which key offsets need.
    #[error(
        "key offsets need an exact window of at least {min} tokens, not {given}; widen the window \
         or turn the offsets off"
    )]
    WindowTooShortForOffsets { given: usize, min: usize },
    /// The `given` exact window is under `min`, a page, over which KIVI takes each channel's range.
    #[error("KIVI's keys need an exact window of at least a page, {min} tokens, not {given}")]
    WindowTooShortForKivi { given: usize, min: usize },
    /// The `given` age is not from `min` to `max`.
    #[error("expected an age of {min} to {max} tokens, got {given}")]
    Age { given: usize, min: usize, max: usize },
    /// The `old` pages would have as many bits as the `recent` ones, or more.
    #[error("expected a narrower format for old pages than `{recent}`, got `{old}`")]
    AgedWider { recent: String, old: String },
    /// `setting` would change nothing in `format`.
    #[error("`{setting}` has no effect on `{format}`; leave it out")]
    IdleSetting { setting: &'static str, format: String },
}
