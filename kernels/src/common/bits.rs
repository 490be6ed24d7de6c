//! 16-bit floats by way of `u32` and `f32` alone, which is all that WGSL is sure to have.

use super::Quad;
use cubecl::prelude::*;

/// The difference of f32's and f16's exponent biases.
const HALF_REBIAS: u32 = 112;

/// The bf16 in the low half of `word`.
#[cube]
pub(crate) fn low_bf16(word: u32) -> f32 {
    f32::reinterpret(word << 16)
}

/// The bf16 in the high half of `word`.
#[cube]
pub(crate) fn high_bf16(word: u32) -> f32 {
    f32::reinterpret(word & 0xffff_0000u32)
}

/// As bits, magnitudes order as integers do, and NaN is the largest.
#[cube]
pub(crate) fn magnitude_bits(value: f32) -> u32 {
    u32::reinterpret(value) & 0x7fff_ffffu32
}

/// Rounds to the nearest bf16, ties to even.
#[cube]
pub(crate) fn to_bf16_bits(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    let rounded = (bits + 0x7fffu32 + ((bits >> 16) & 1)) >> 16;
    // Rounding would carry CUDA's all-ones NaN over into a zero.
    select(magnitude_bits(value) > 0x7f80_0000u32, 0x7fc0u32, rounded)
}

/// Rounds to the nearest normal f16, or to zero below them.
#[cube]
pub(crate) fn to_f16_bits(value: f32) -> u32 {
    let magnitude = magnitude_bits(value);
    let rounded = (magnitude + 0xfffu32 + ((magnitude >> 13) & 1)) >> 13;
    let half = min(rounded - comptime!(HALF_REBIAS << 10), 0x7bffu32);
    let sign = (u32::reinterpret(value) >> 16) & 0x8000u32;
    select(magnitude < comptime!((HALF_REBIAS + 1) << 23), 0u32, sign | half)
}

/// The normal or zero f16 in the low half of `word`. Any other bits give some finite number.
#[cube]
pub(crate) fn low_f16(word: u32) -> f32 {
    let moved = ((word & 0x8000u32) << 16) | ((word & 0x7fffu32) << 13);
    f32::reinterpret(moved) * comptime!(2f32.powi(HALF_REBIAS as i32))
}

/// Rounds a value under 2^22 to the nearest integer, left in the low bits in two's complement.
/// It is one addition, where a conversion instruction runs at a quarter of the rate.
#[cube]
pub(crate) fn round_into_low_bits(value: f32) -> u32 {
    u32::reinterpret(value + 12_582_912.0f32)
}

/// The signed byte in the low bits of `word`, by the same means.
#[cube]
pub(crate) fn low_i8(word: u32) -> f32 {
    f32::reinterpret((word & 0xffu32) ^ 0x4b00_0080u32) - 8_388_736.0f32
}

/// The four bf16 of two words, in order.
#[cube]
pub(crate) fn bf16_quad(first: u32, second: u32) -> Quad {
    let mut quad = Quad::empty();
    quad.insert(0usize, low_bf16(first));
    quad.insert(1usize, high_bf16(first));
    quad.insert(2usize, low_bf16(second));
    quad.insert(3usize, high_bf16(second));
    quad
}
