//! Sizes as people write them.

use serde_with::{DeserializeFromStr, SerializeDisplay};
use std::fmt::{self, Display};
use std::str::FromStr;
use turboquant_core::{Format, HeadShape, Layout, Variant};

const MAX_SEQUENCES: usize = 1 << 16;
const MAX_TOKENS: usize = 1 << 24;
const MAX_HEADS: usize = 1 << 10;

/// Sizes or data that do not make a call.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidInput(String);

impl InvalidInput {
    /// With this message.
    pub fn because(reason: impl Display) -> Self {
        Self(reason.to_string())
    }
}

/// Returns an [`InvalidInput`] with this message, unless the condition holds.
#[macro_export]
macro_rules! require {
    ($holds:expr, $($message:tt)+) => {
        if !$holds {
            Err($crate::plans::InvalidInput::because(format_args!($($message)+)))?;
        }
    };
}

/// A model's attention heads, written `32/8x128`, or `16/1x512+64` for a latent and its RoPE part.
#[derive(Clone, Copy, Debug, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub struct Heads {
    /// Query heads.
    pub query: usize,
    /// KV heads.
    pub kv: usize,
    /// Channels of a key: with a latent, those of its RoPE part.
    pub dim: usize,
    /// Channels of the latent, or 0.
    pub latent: usize,
}

impl Heads {
    /// With no latent.
    pub const fn new(query: usize, kv: usize, dim: usize) -> Self {
        Self { query, kv, dim, latent: 0 }
    }

    /// Those of a layout, with so many query heads for each KV head.
    #[doc(hidden)]
    pub fn of(layout: Layout, group: usize) -> Self {
        let kv = layout.kv_heads();
        Self { query: group * kv, kv, dim: layout.keys().dim, latent: layout.latent_dim() }
    }

    /// Channels of a query.
    pub const fn query_dim(self) -> usize {
        self.latent + self.dim
    }

    /// Channels of a value, and of an output.
    pub const fn value_dim(self) -> usize {
        if self.latent > 0 { self.latent } else { self.dim }
    }

    /// The layout of their cache.
    ///
    /// # Errors
    /// If the query heads do not divide among the KV heads, or the format has no such shape.
    pub fn layout(self, format: Format) -> Result<Layout, InvalidInput> {
        require!(
            (1..=MAX_HEADS).contains(&self.query) && self.query.is_multiple_of(self.kv),
            "expected 1 to {MAX_HEADS} query heads that divide among the KV heads, got `{self}`"
        );
        require!(format.is_fused(), "the GPU kernels do not have the format `{format}`");
        let shape = HeadShape { kv_heads: self.kv, key_dim: self.dim, value_dim: self.value_dim() };
        let variant = Variant { is_latent: self.latent > 0, ..Variant::default() };
        let layout = Layout::new(format, shape).and_then(|layout| layout.with_variant(variant));
        layout.map_err(InvalidInput::because)
    }
}

impl FromStr for Heads {
    type Err = InvalidInput;

    fn from_str(text: &str) -> Result<Self, InvalidInput> {
        let numbers = |text: &str| -> Option<Vec<usize>> {
            text.split(['/', 'x', 'X', '×']).map(|number| number.trim().parse().ok()).collect()
        };
        let parts: Option<Vec<_>> = text.split('+').map(numbers).collect();
        let parts = parts.unwrap_or_default();
        let heads = match parts.iter().map(Vec::as_slice).collect::<Vec<_>>()[..] {
            [&[query, kv, dim]] => Self::new(query, kv, dim),
            [&[query, kv, latent @ 1..=usize::MAX], &[dim]] => Self { query, kv, dim, latent },
            _ => {
                return Err(InvalidInput(format!(
                    "expected heads as QUERY/KVxDIM, such as 32/8x128, or 16/1x512+64 for a latent, got `{text}`"
                )));
            }
        };
        heads.layout(Format::default()).map(|_| heads)
    }
}

impl fmt::Display for Heads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self { query, kv, dim, latent: 0 } => write!(f, "{query}/{kv}x{dim}"),
            Self { query, kv, dim, latent } => write!(f, "{query}/{kv}x{latent}+{dim}"),
        }
    }
}

/// Whether so many sequences of one length are a batch that can be timed.
pub fn check_batch(sequences: usize, length: usize) -> Result<(), InvalidInput> {
    require!(
        (1..=MAX_SEQUENCES).contains(&sequences) && (1..=MAX_TOKENS).contains(&length),
        "expected 1 to {MAX_SEQUENCES} sequences of 1 to {MAX_TOKENS} tokens, got {sequences} of {length}"
    );
    Ok(())
}

/// A number of tokens, written `500`, `8K` or `1M`. A K is 1,024.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tokens(pub usize);

const UNITS: [(char, usize); 2] = [('M', 1 << 20), ('K', 1 << 10)];

impl FromStr for Tokens {
    type Err = InvalidInput;

    fn from_str(text: &str) -> Result<Self, InvalidInput> {
        let upper = text.trim().to_uppercase();
        let in_units = |(suffix, unit)| upper.strip_suffix(suffix).map(|count| (count, unit));
        let (count, unit) = UNITS.into_iter().find_map(in_units).unwrap_or((&upper, 1));
        let tokens = count.trim().parse::<usize>().ok().and_then(|count| count.checked_mul(unit));
        tokens.map(Self).ok_or_else(|| {
            InvalidInput(format!("expected tokens such as 500, 8K or 1M, got `{text}`"))
        })
    }
}

impl fmt::Display for Tokens {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match UNITS.into_iter().find(|&(_, unit)| self.0.is_multiple_of(unit)) {
            Some((suffix, unit)) => write!(f, "{}{suffix}", self.0 / unit),
            None => self.0.fmt(f),
        }
    }
}
