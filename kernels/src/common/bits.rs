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
fn to_bf16_bits(value: f32) -> u32 {
    let bits = u32::reinterpret(value);
    let rounded = (bits + 0x7fffu32 + ((bits >> 16) & 1)) >> 16;
    // Rounding would carry CUDA's all-ones NaN over into a zero.
    select(magnitude_bits(value) > 0x7f80_0000u32, 0x7fc0u32, rounded)
}

/// Two floats as bf16, in one word.
#[cube]
pub(crate) fn to_bf16_pair(low: f32, high: f32) -> u32 {
    to_bf16_bits(low) | (to_bf16_bits(high) << 16)
}

/// Rounds to the nearest normal f16, or to zero below them.
#[cube]
fn to_f16_bits(value: f32) -> u32 {
    let magnitude = magnitude_bits(value);
    let rounded = (magnitude + 0xfffu32 + ((magnitude >> 13) & 1)) >> 13;
    let half = min(rounded - comptime!(HALF_REBIAS << 10), 0x7bffu32);
    let sign = (u32::reinterpret(value) >> 16) & 0x8000u32;
    select(magnitude < comptime!((HALF_REBIAS + 1) << 23), 0u32, sign | half)
}

/// Two floats as normal f16, in one word.
#[cube]
pub(crate) fn to_f16_pair(low: f32, high: f32) -> u32 {
    to_f16_bits(low) | (to_f16_bits(high) << 16)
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

/// A value as its bf16 holds it.
#[cube]
pub(crate) fn round_to_bf16(value: f32) -> f32 {
    low_bf16(to_bf16_bits(value))
}

/// An FP8's bits, moved into an f16, are its value divided by this. It is decoded so everywhere.
pub(crate) const FP8_SCALE: f32 = 256.0;

/// Rounds to the nearest FP8 E4M3, ties to even, and at most ±448.
#[cube]
pub(crate) fn to_fp8_bits(value: f32) -> u32 {
    let magnitude = min(magnitude_bits(value), comptime!(448f32.to_bits()));
    let normal =
        ((magnitude + 0x7_ffffu32 + ((magnitude >> 20) & 1)) >> 20) - comptime!(120u32 << 3);
    let small = round_into_low_bits(f32::reinterpret(magnitude) * 512.0f32) & 0xffu32;
    let sign = (u32::reinterpret(value) >> 24) & 0x80u32;
    sign | select(magnitude < comptime!((1.0f32 / 64.0).to_bits()), small, normal)
}

/// The two FP8 in the low half of `word`, as f16. Any bits give finite ones.
#[cube]
pub(crate) fn fp8_to_f16_pair(word: u32) -> u32 {
    let spread = ((word << 8) & 0xff00u32) | ((word << 16) & 0xff00_0000u32);
    (spread & 0x8000_8000u32) | ((spread & 0x7f00_7f00u32) >> 1)
}

/// The FP8 in the low bits of `word`. Small ones are converted apart, since a GPU may flush a
/// subnormal f32.
#[cube]
pub(crate) fn low_fp8(word: u32) -> f32 {
    let magnitude = word & 0x7fu32;
    let small = u32::reinterpret(f32::cast_from(magnitude) * comptime!(1.0 / 512.0 / FP8_SCALE));
    let normal = (magnitude << 20) + comptime!(HALF_REBIAS << 23);
    f32::reinterpret(((word & 0x80u32) << 24) | select(magnitude < 8, small, normal))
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
