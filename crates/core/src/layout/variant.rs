//! What sets a layer apart beyond its heads and its sliding window.

use super::{HeadShape, Layout, MAX_TOKENS, ShapeError};
use crate::{Codec, Format};
use serde::{Deserialize, Serialize};

/// The latent widths that the kernels rotate and divide among their planes.
const LATENT_DIMS: [usize; 3] = [128, 256, 512];

/// The default is plain attention over one tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Variant {
    /// A query sees only the tokens of its own chunk of so many.
    pub chunk: Option<usize>,
    /// Whether the values are a latent that counts in the logits too, and the keys its RoPE part. A query then has the
    /// latent's channels first.
    pub is_latent: bool,
    /// Which part of an ageing format it holds.
    pub tier: Option<Tier>,
}

impl Variant {
    /// Whether it is the default.
    pub fn is_plain(&self) -> bool {
        *self == Self::default()
    }
}

/// An ageing layer is two caches of the same tokens. Each query reads some of them from each, and merges the two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tier {
    /// A page is old once so many tokens have followed it.
    pub age: usize,
    /// Whether this tier serves those pages, or the later ones.
    pub is_old: bool,
}

impl Layout {
    /// The one layout of a layer or, if its format ages, those of its recent and its old tier.
    ///
    /// # Errors
    /// Those of [`new`](Self::new) and of the settings that follow it.
    pub fn tiers(
        format: Format,
        shape: HeadShape,
        sliding_window: Option<usize>,
        variant: Variant,
    ) -> Result<Vec<Self>, ShapeError> {
        let of_tier = |format, tier| {
            let layout = Self::new(format, shape)?.with_sliding_window(sliding_window)?;
            layout.with_variant(Variant { tier, ..variant })
        };
        let whole = of_tier(format.recent(), None)?;
        // Under a short window no token is kept for long enough.
        let is_reached = |&(_, age): &(Format, usize)| {
            whole.lookback().is_none_or(|most| most > age + format.page_tokens())
        };
        let Some((old, age)) = format.ageing().filter(is_reached) else { return Ok(vec![whole]) };
        [(format.recent(), false), (old, true)]
            .into_iter()
            .map(|(format, is_old)| of_tier(format, Some(Tier { age, is_old })))
            .collect()
    }

    /// The same as such a variant. Give it any sliding window first.
    ///
    /// # Errors
    /// If a size is out of range, or it has both a window and chunks, or it is a latent that the format cannot hold.
    pub fn with_variant(self, variant: Variant) -> Result<Self, ShapeError> {
        let is_own = |codec| matches!(codec, Codec::Pairs(_) | Codec::Int8 | Codec::Float16);
        let is_in_range = |tier: Tier| self.format.ages().contains(&tier.age);
        match variant {
            Variant { chunk: Some(given), .. } if !(1..=MAX_TOKENS).contains(&given) => {
                Err(ShapeError::Chunk { given })
            }
            Variant { chunk: Some(_), .. } if self.sliding_window.is_some() => {
                Err(ShapeError::ChunkAndWindow)
            }
            Variant { tier: Some(tier), .. } if !is_in_range(tier) => Err(ShapeError::Tiers),
            Variant { is_latent: true, .. } if !LATENT_DIMS.contains(&self.values.dim) => {
                Err(ShapeError::LatentDim { given: self.values.dim })
            }
            Variant { is_latent: true, .. }
                if !(is_own(self.keys.codec) && is_own(self.values.codec)) =>
            {
                Err(ShapeError::LatentFormat { format: self.format.to_string() })
            }
            _ => Ok(Self { variant, ..self }),
        }
    }

    /// Its variant.
    pub const fn variant(&self) -> Variant {
        self.variant
    }

    /// The channels of a query before those that meet the keys.
    pub const fn latent_dim(&self) -> usize {
        if self.variant.is_latent { self.values.dim } else { 0 }
    }

    /// Channels of a query.
    pub const fn query_dim(&self) -> usize {
        self.latent_dim() + self.keys.dim
    }

    /// The age of its pages, if it is the old tier of a layer.
    pub fn old_age(&self) -> Option<usize> {
        self.variant.tier.filter(|tier| tier.is_old).map(|tier| tier.age)
    }

    /// The same if it is the recent one.
    pub fn recent_age(&self) -> Option<usize> {
        self.variant.tier.filter(|tier| !tier.is_old).map(|tier| tier.age)
    }
}
