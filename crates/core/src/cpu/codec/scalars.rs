//! The codecs that round each coordinate by arithmetic.

use super::bits::Writer;
use super::{gain, rounded};
use crate::ScalarWidth;
use crate::codebook::highest_uniform_level;
use float8::F8E4M3;
use half::f16;
use half::slice::HalfFloatSliceExt;
use std::sync::LazyLock;

/// As bits, magnitudes order as integers do, and NaN is the largest.
pub(super) fn largest_magnitude(vector: &[f32]) -> f32 {
    f32::from_bits(vector.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}

pub(super) fn encode_int8(vector: &[f32], norm: f32, codes: &mut [u8]) -> f32 {
    let gain = gain(127.0, largest_magnitude(vector));
    let mut energy = 0;
    for (code, value) in bytemuck::cast_slice_mut::<u8, i8>(codes).iter_mut().zip(vector) {
        *code = (value * gain).round_ties_even() as i8;
        energy += i32::from(*code).pow(2);
    }
    norm / (energy.max(1) as f32).sqrt()
}

#[inline(always)]
pub(super) fn decode_int8(codes: &[u8], vector: &mut [f32]) {
    vector.iter_mut().zip(codes).for_each(|(value, &code)| *value = f32::from(code as i8));
}

/// Scales by the power of two that puts the largest value in f16's top binade, `[2^15, 2^16)`.
pub(super) fn encode_float16(vector: &[f32], codes: &mut [u8]) -> f32 {
    let largest = largest_magnitude(vector);
    let scale = f32::from_bits(((largest.to_bits() >> 23).max(16) - 15) << 23);
    for (code, value) in bytemuck::cast_slice_mut::<u8, f16>(codes).iter_mut().zip(vector) {
        let scaled = (value / scale).clamp(f16::MIN.to_f32(), f16::MAX.to_f32());
        let is_normal = scaled.abs() >= f16::MIN_POSITIVE.to_f32();
        *code = if is_normal { f16::from_f32(scaled) } else { f16::ZERO };
    }
    if largest.is_finite() { scale } else { f32::NAN }
}

#[inline(always)]
pub(super) fn decode_float16(codes: &[u8], vector: &mut [f32]) {
    bytemuck::cast_slice::<u8, f16>(codes).convert_to_f32_slice(vector);
}

/// Values past ±448 become that.
pub(super) fn encode_fp8(vector: &[f32], codes: &mut [u8]) {
    codes
        .iter_mut()
        .zip(vector)
        .for_each(|(code, &value)| *code = F8E4M3::from_f32(value).to_bits());
}

pub(super) fn decode_fp8(codes: &[u8], vector: &mut [f32]) {
    static VALUES: LazyLock<[f32; 256]> =
        LazyLock::new(|| std::array::from_fn(|code| F8E4M3::from_bits(code as u8).to_f32()));
    let values = &*VALUES;
    vector.iter_mut().zip(codes).for_each(|(value, &code)| *value = values[usize::from(code)]);
}

/// Returns the step and the centre. The centre is rounded first, and the step then covers the range
/// from there. `vector` has no padding, which would widen the range.
pub(super) fn encode_uniform(width: ScalarWidth, vector: &[f32], codes: &mut [u8]) -> [f32; 2] {
    let [least, most] =
        [f32::min, f32::max].map(|pick| vector.iter().copied().fold(vector[0], pick));
    let centre = rounded(0.5 * least + 0.5 * most);
    let centred: Vec<f32> = vector.iter().map(|value| value - centre).collect();
    let highest = highest_uniform_level(width);
    let step = rounded(largest_magnitude(&centred) / highest);
    let (gain, mut writer) = (gain(1.0, step), Writer::new(codes));
    for value in centred {
        let level = (value * gain + highest).clamp(0.0, 2.0 * highest).round_ties_even();
        writer.put(level as u32, width.bits());
    }
    [step, centre]
}
