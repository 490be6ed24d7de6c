//! The float types that queries, keys and values come in.

use half::{bf16, f16};
use std::fmt;

/// A float type, as a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
}

impl Precision {
    /// Every one.
    pub const ALL: [Self; 3] = [Self::F32, Self::F16, Self::Bf16];

    /// Bytes per element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// The nearest value that this type can hold.
    #[doc(hidden)]
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::F32 => value,
            Self::F16 => f16::from_f32(value).to_f32(),
            Self::Bf16 => bf16::from_f32(value).to_f32(),
        }
    }

    /// `values` as this type's bytes.
    #[doc(hidden)]
    pub fn to_bytes(self, values: &[f32]) -> Vec<u8> {
        fn narrow<E: Element>(values: &[f32]) -> Vec<u8> {
            let elements: Vec<E> = values.iter().map(|&value| E::narrow(value)).collect();
            bytemuck::cast_slice(&elements).to_vec()
        }
        match self {
            Self::F32 => narrow::<f32>(values),
            Self::F16 => narrow::<f16>(values),
            Self::Bf16 => narrow::<bf16>(values),
        }
    }

    /// The values that `bytes` of this type hold. The bytes need no alignment.
    #[doc(hidden)]
    pub fn from_bytes(self, bytes: &[u8]) -> Vec<f32> {
        fn widen<E: Element>(bytes: &[u8]) -> Vec<f32> {
            let elements = bytes.chunks_exact(size_of::<E>());
            elements.map(|element| bytemuck::pod_read_unaligned::<E>(element).widen()).collect()
        }
        match self {
            Self::F32 => widen::<f32>(bytes),
            Self::F16 => widen::<f16>(bytes),
            Self::Bf16 => widen::<bf16>(bytes),
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        })
    }
}

/// A float type of [`Precision`], as a type.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// Converts exactly.
    fn widen(self) -> f32;
    /// Rounds to nearest.
    fn narrow(value: f32) -> Self;
}

impl Element for f32 {
    fn widen(self) -> f32 {
        self
    }
    fn narrow(value: f32) -> Self {
        value
    }
}

impl Element for f16 {
    fn widen(self) -> f32 {
        self.to_f32()
    }
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }
}

impl Element for bf16 {
    fn widen(self) -> f32 {
        self.to_f32()
    }
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }
}
