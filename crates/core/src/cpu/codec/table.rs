//! The codecs whose pairs are points of a table.

use super::bits::{Reader, Writer};
use super::{gain, norm};
use crate::Matrix;
use crate::codebook::{CELLS_PER_UNIT, Codebook, ENERGY_STEPS};

/// Codes a rotated vector. Returns the scale that gives its points the length `norm`.
pub(crate) fn encode(
    table: &Codebook,
    bits: usize,
    vector: &[f32],
    norm: f32,
    codes: &mut [u8],
) -> f32 {
    let gain = gain(CELLS_PER_UNIT * (vector.len() as f32).sqrt(), norm);
    let mut energy = 0u64;
    for (values, group) in vector.as_chunks::<16>().0.iter().zip(codes.chunks_exact_mut(bits)) {
        let mut packed = 0;
        for (index, [x, y]) in values.as_chunks::<2>().0.iter().enumerate() {
            let entry = table.entry(x * gain, y * gain);
            packed |= u64::from(entry & 0xff) << (index * bits);
            energy += u64::from(entry >> 8);
        }
        group.copy_from_slice(&packed.to_le_bytes()[..bits]);
    }
    norm / (energy as f32 / ENERGY_STEPS).sqrt()
}

#[inline(always)]
pub(crate) fn decode(table: &Codebook, bits: usize, codes: &[u8], vector: &mut [f32]) {
    let points = table.points();
    match bits {
        2 => decode_pairs::<2>(codes, points, vector),
        4 => decode_pairs::<4>(codes, points, vector),
        5 => decode_pairs::<5>(codes, points, vector),
        6 => decode_pairs::<6>(codes, points, vector),
        7 => decode_pairs::<7>(codes, points, vector),
        _ => decode_bytes(codes, points, vector),
    }
}

/// A code is a byte, so there is nothing to unpack. Two points go in each store.
#[inline(always)]
fn decode_bytes(bytes: &[u8], points: &[[f32; 2]; 256], vector: &mut [f32]) {
    for (values, codes) in vector.as_chunks_mut::<32>().0.iter_mut().zip(bytes.as_chunks::<16>().0)
    {
        for (quad, &[first, second]) in
            values.as_chunks_mut::<4>().0.iter_mut().zip(codes.as_chunks().0)
        {
            *quad = bytemuck::cast([points[usize::from(first)], points[usize::from(second)]]);
        }
    }
}

/// Eight codes of `BITS` bits are `BITS` whole bytes.
#[inline(always)]
fn decode_pairs<const BITS: usize>(bytes: &[u8], points: &[[f32; 2]; 256], vector: &mut [f32]) {
    for (values, group) in vector.as_chunks_mut::<16>().0.iter_mut().zip(bytes.chunks_exact(BITS)) {
        let packed = group.iter().rfold(0, |packed, &byte| packed << 8 | u64::from(byte));
        for (index, pair) in values.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            *pair = points[(packed >> (index * BITS)) as usize % (1 << BITS)];
        }
    }
}

/// Puts QJL's signs in the top two bits of each code, and returns the residual's norm. `vector`
/// becomes that residual.
pub(super) fn add_signs(
    table: &Codebook,
    projection: &Matrix,
    bits: usize,
    vector: &mut [f32],
    scale: f32,
    codes: &mut [u8],
) -> f32 {
    let mut points = vec![0.0; vector.len()];
    decode(table, bits, codes, &mut points);
    vector.iter_mut().zip(points).for_each(|(value, point)| *value -= scale * point);
    let mut writer = Writer::new(codes);
    for [x, y] in projection.times(vector).as_chunks().0 {
        writer.put((u32::from(*x < 0.0) | u32::from(*y < 0.0) << 1) << (bits - 2), bits);
    }
    norm(vector)
}

pub(super) fn decode_with_signs(
    table: &Codebook,
    projection: &Matrix,
    bits: usize,
    codes: &[u8],
    [scale, residual]: [f32; 2],
    vector: &mut [f32],
) {
    let (mut reader, mut weights) = (Reader::new(codes), Vec::with_capacity(vector.len()));
    for pair in vector.as_chunks_mut().0 {
        *pair = table.points()[reader.take(bits - 2) as usize].map(|point| point * scale);
        weights.extend([(); 2].map(|()| if reader.take(1) == 0 { residual } else { -residual }));
    }
    projection.add_transposed(weights.into_iter(), vector);
}
