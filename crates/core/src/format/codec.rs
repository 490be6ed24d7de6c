//! How one vector becomes codes.

use super::FormatError;
use super::name::look_up;
use crate::{SEGMENT, Side};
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

    /// The number.
    pub const fn bits(self) -> f32 {
        self.code_bits() as f32 / 2.0
    }

    /// Bits in the code of one pair.
    #[doc(hidden)]
    pub const fn code_bits(self) -> usize {
        4 + self as usize
    }
}

/// Bits per value of a scalar quantizer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScalarWidth {
    /// 2 levels.
    One,
    /// 4 levels.
    Two,
    /// 8 levels.
    Three,
    /// 16 levels.
    Four,
}

impl ScalarWidth {
    /// Every width, narrowest first.
    pub const ALL: [Self; 4] = [Self::One, Self::Two, Self::Three, Self::Four];

    /// The number.
    pub const fn bits(self) -> usize {
        1 + self as usize
    }
}

/// The coding of keys, or of values. `docs/reference/specification.md` has the bytes of each.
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
    /// Rotated, with Lloyd-Max levels, and a scale that gives the decoded vector the original's norm.
    Lloyd(ScalarWidth),
    /// The same with the plain norm, which has the least squared error.
    Mse(ScalarWidth),
    /// For keys: [`Mse`](Self::Mse) at one bit less, and the signs of a Gaussian projection of what
    /// it left, with that residual's norm. Inner products are unbiased.
    Qjl(ScalarWidth),
    /// For values: not rotated, with even levels from the vector's minimum to its maximum.
    Uniform(ScalarWidth),
    /// Not rotated or scaled, in FP8 E4M3. The GPU kernels have it for keys only.
    Fp8,
    /// PolarQuant: rotated, with each 16 coordinates a radius and four levels of angles.
    Polar,
    /// The largest quarter of the channels at this width and the rest at one bit less, each group
    /// with a dense rotation and a norm of its own.
    Outlier(ScalarWidth),
    /// llama.cpp's `q8_0`: blocks of 32 signed bytes, each with an f16 scale.
    Q8Blocks,
    /// llama.cpp's `q4_0`: the same at 4 bits.
    Q4Blocks,
    /// [`Q8Blocks`](Self::Q8Blocks) of a rotated vector, as llama.cpp has them by default.
    RotatedQ8Blocks,
    /// The same of [`Q4Blocks`](Self::Q4Blocks).
    RotatedQ4Blocks,
    /// KIVI: not rotated, with even levels from a minimum to a maximum. Those are each channel's over a
    /// page of keys, and each 32 channels' of a value.
    Kivi(ScalarWidth),
}

impl Codec {
    /// The codecs that a `k<bits>v<bits>` name can select, narrowest first.
    pub fn by_width() -> impl Iterator<Item = Self> + Clone {
        PairWidth::ALL.into_iter().map(Self::Pairs).chain([Self::Int8, Self::Float16])
    }

    /// Every codec.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        let kinds: [fn(ScalarWidth) -> Self; 6] =
            [Self::Lloyd, Self::Mse, Self::Qjl, Self::Uniform, Self::Outlier, Self::Kivi];
        Self::by_width()
            .chain(kinds.into_iter().flat_map(|kind| ScalarWidth::ALL.map(kind)))
            .chain([Self::Fp8, Self::Polar, Self::Q8Blocks, Self::Q4Blocks])
            .chain([Self::RotatedQ8Blocks, Self::RotatedQ4Blocks])
    }

    /// Bits in the code of two neighbouring coordinates; zero if it does not code pairs.
    #[doc(hidden)]
    pub const fn code_bits(self) -> usize {
        match self {
            Self::Pairs(width) => width.code_bits(),
            Self::Lloyd(width) | Self::Mse(width) | Self::Qjl(width) | Self::Uniform(width) => {
                2 * width.bits()
            }
            Self::Int8 | Self::Fp8 => 16,
            Self::Float16 => 32,
            Self::Polar | Self::Outlier(_) | Self::Kivi(_) => 0,
            Self::Q8Blocks | Self::Q4Blocks | Self::RotatedQ8Blocks | Self::RotatedQ4Blocks => 0,
        }
    }

    /// Bits per value, without the numbers that it keeps once for a whole vector.
    pub fn bits(self) -> f32 {
        match self {
            Self::Polar => 3.875,
            Self::Outlier(width) => width.bits() as f32 - 0.75,
            Self::Kivi(width) => width.bits() as f32,
            Self::Q8Blocks | Self::RotatedQ8Blocks => 8.5,
            Self::Q4Blocks | Self::RotatedQ4Blocks => 4.5,
            _ => self.code_bits() as f32 / 2.0,
        }
    }

    /// Whether whole vectors are rotated before they are coded.
    #[doc(hidden)]
    pub const fn is_rotated(self) -> bool {
        use Codec::*;
        matches!(self, Pairs(_) | Int8 | Lloyd(_) | Mse(_) | Qjl(_) | Polar)
            || matches!(self, RotatedQ8Blocks | RotatedQ4Blocks)
    }

    /// Its rotated form, if it has one apart.
    pub(super) const fn rotated(self) -> Self {
        match self {
            Self::Q8Blocks => Self::RotatedQ8Blocks,
            Self::Q4Blocks => Self::RotatedQ4Blocks,
            other => other,
        }
    }

    /// Whether the GPU kernels read it. They read all that code pairs, but FP8 for keys only.
    pub const fn is_fused(self) -> bool {
        self.code_bits() > 0
    }

    /// Whether it can code this side.
    pub const fn suits(self, side: Side) -> bool {
        !matches!((self, side), (Self::Qjl(_), Side::Values) | (Self::Uniform(_), Side::Keys))
    }

    pub(crate) const fn has_scale(self) -> bool {
        self.is_fused() && !matches!(self, Self::Fp8)
    }

    /// Bytes of the codes of a padded vector.
    pub(crate) fn row_bytes(self, side: Side, padded_dim: usize) -> usize {
        let bits = (self.bits() * padded_dim as f32) as usize;
        match self {
            Self::Outlier(_) => bits / 8 + 4,
            Self::Kivi(_) if side == Side::Values => bits / 8 + 4 * padded_dim / SEGMENT,
            _ if self.is_fused() => 4 * bits.div_ceil(32),
            _ => bits.div_ceil(8),
        }
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pairs(_) => write!(f, "pairs{}", self.bits()),
            Self::Int8 => f.write_str("int8"),
            Self::Float16 => f.write_str("float16"),
            Self::Lloyd(width) => write!(f, "lloyd{}", width.bits()),
            Self::Mse(width) => write!(f, "mse{}", width.bits()),
            Self::Qjl(width) => write!(f, "qjl{}", width.bits()),
            Self::Uniform(width) => write!(f, "uniform{}", width.bits()),
            Self::Fp8 => f.write_str("fp8"),
            Self::Polar => f.write_str("polar"),
            Self::Outlier(width) => write!(f, "outlier{}", width.bits()),
            Self::Q8Blocks => f.write_str("q8_0"),
            Self::Q4Blocks => f.write_str("q4_0"),
            Self::RotatedQ8Blocks => f.write_str("q8_0-rotated"),
            Self::RotatedQ4Blocks => f.write_str("q4_0-rotated"),
            Self::Kivi(width) => write!(f, "kivi{}", width.bits()),
        }
    }
}

impl From<Codec> for String {
    fn from(codec: Codec) -> Self {
        codec.to_string()
    }
}

impl TryFrom<String> for Codec {
    type Error = FormatError;

    fn try_from(name: String) -> Result<Self, FormatError> {
        let known = Self::all().map(|codec| (codec.to_string(), codec));
        look_up(&name, known).map_err(|nearest| FormatError::UnknownCodec { name, nearest })
    }
}
