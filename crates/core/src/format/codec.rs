//! How one vector becomes codes.

use serde::{Deserialize, Serialize};
use std::fmt;

/// Bits per value of a pair table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PairWidth {
    /// 16 points.
    Two,
    /// 32 points.
    TwoAndHalf,
    /// 64 points.
    Three,
    /// 128 points.
    ThreeAndHalf,
    /// 256 points.
    Four,
}

impl PairWidth {
    /// Every width, narrowest first.
    pub const ALL: [Self; 5] =
        [Self::Two, Self::TwoAndHalf, Self::Three, Self::ThreeAndHalf, Self::Four];

    /// Bits in the code of one pair.
    pub const fn code_bits(self) -> usize {
        4 + self as usize
    }
}

/// The coding of keys, or of values. Each codec keeps one bf16 scale per vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum Codec {
    /// Rotated, with each two coordinates replaced by the nearest point of a table.
    Pairs(PairWidth),
    /// Rotated, with each coordinate a signed byte and the largest at ±127.
    Int8,
    /// Not quantized: IEEE halves, under a power-of-two scale that gives them the range of f32.
    Float16,
}

impl Codec {
    /// The codecs that a `k<bits>v<bits>` name can select, narrowest first.
    pub fn by_width() -> impl Iterator<Item = Self> + Clone {
        PairWidth::ALL.into_iter().map(Self::Pairs).chain([Self::Int8, Self::Float16])
    }

    /// Bits in the code of two neighbouring coordinates.
    pub const fn code_bits(self) -> usize {
        match self {
            Self::Pairs(width) => width.code_bits(),
            Self::Int8 => 16,
            Self::Float16 => 32,
        }
    }

    /// Bits per value, without the scale.
    pub fn bits(self) -> f32 {
        self.code_bits() as f32 / 2.0
    }

    /// Whether vectors are rotated before they are coded.
    pub const fn is_rotated(self) -> bool {
        !matches!(self, Self::Float16)
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pairs(_) => write!(f, "pairs{}", self.bits()),
            Self::Int8 => f.write_str("int8"),
            Self::Float16 => f.write_str("float16"),
        }
    }
}

impl From<Codec> for String {
    fn from(codec: Codec) -> Self {
        codec.to_string()
    }
}

impl TryFrom<String> for Codec {
    type Error = super::FormatError;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        Self::by_width()
            .find(|codec| codec.to_string().eq_ignore_ascii_case(name.trim()))
            .ok_or(super::FormatError::UnknownCodec { name })
    }
}
