//! llama.cpp's `q8_0` and `q4_0`: each 32 values are an f16 scale, and then their codes.

use super::scalars::largest_magnitude;
use half::f16;

const BLOCK: usize = 32;

/// Stores the block's scale, and returns the place of its codes and the factor that makes them.
fn start(block: &mut [u8], scale: f32) -> (&mut [u8], f32) {
    let (stored, codes) = block.split_at_mut(2);
    stored.copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    (codes, if scale == 0.0 { 0.0 } else { 1.0 / scale })
}

fn open(block: &[u8]) -> (f32, &[u8]) {
    (f16::from_le_bytes([block[0], block[1]]).to_f32(), &block[2..])
}

pub(super) fn encode_q8(vector: &[f32], row: &mut [u8]) {
    for (values, block) in vector.chunks_exact(BLOCK).zip(row.chunks_exact_mut(2 + BLOCK)) {
        let (codes, gain) = start(block, largest_magnitude(values) / 127.0);
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (value * gain).round() as i8 as u8;
        }
    }
}

pub(super) fn decode_q8(row: &[u8], vector: &mut [f32]) {
    for (values, block) in vector.chunks_exact_mut(BLOCK).zip(row.chunks_exact(2 + BLOCK)) {
        let (scale, codes) = open(block);
        values.iter_mut().zip(codes).for_each(|(to, &code)| *to = scale * f32::from(code as i8));
    }
}

/// The value of the largest magnitude gets level -8, whatever its sign. Byte `i` has values `i` and
/// `i + 16`.
pub(super) fn encode_q4(vector: &[f32], row: &mut [u8]) {
    for (values, block) in vector.chunks_exact(BLOCK).zip(row.chunks_exact_mut(2 + BLOCK / 2)) {
        let largest = largest_magnitude(values);
        let extreme =
            values.iter().copied().find(|value| value.abs() == largest).unwrap_or(largest);
        let (codes, gain) = start(block, extreme / -8.0);
        let level = |index: usize| ((values[index] * gain + 8.5) as u8).min(15);
        for (index, code) in codes.iter_mut().enumerate() {
            *code = level(index) | level(index + BLOCK / 2) << 4;
        }
    }
}

pub(super) fn decode_q4(row: &[u8], vector: &mut [f32]) {
    for (values, block) in vector.chunks_exact_mut(BLOCK).zip(row.chunks_exact(2 + BLOCK / 2)) {
        let (scale, codes) = open(block);
        for (index, code) in codes.iter().enumerate() {
            values[index] = scale * (f32::from(code & 15) - 8.0);
            values[index + BLOCK / 2] = scale * (f32::from(code >> 4) - 8.0);
        }
    }
}
