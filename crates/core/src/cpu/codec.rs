//! One vector to its row of codes and its scale, and back.

use crate::codebook::{CELLS_PER_UNIT, Codebook, ENERGY_STEPS};
use crate::{Codec, Layout, PairWidth, Rotation, Side, SideLayout};
use half::{bf16, f16};

#[derive(Debug)]
pub(super) struct VectorCodec {
    pub part: SideLayout,
    rotation: Option<Rotation>,
}

impl VectorCodec {
    pub fn new(layout: &Layout, side: Side) -> Self {
        let part = layout.side(side);
        let rotation = || Rotation::new(layout.format().seed(), side, part.segments());
        Self { part, rotation: part.codec.is_rotated().then(rotation) }
    }

    /// Into the basis of the codes.
    pub fn rotate(&self, vector: &mut [f32]) {
        if let Some(rotation) = &self.rotation {
            rotation.forward(vector);
        }
    }

    /// Back into the model's basis.
    pub fn unrotate(&self, vector: &mut [f32]) {
        if let Some(rotation) = &self.rotation {
            rotation.inverse(vector);
        }
    }

    /// Writes the codes of a padded `vector` for token `row` of `block`, and returns its scale in
    /// its place in the scale word. `vector` is used up.
    pub fn encode(&self, vector: &mut [f32], block: &mut [u32], row: usize) -> u32 {
        let words = self.part.row_words;
        let codes = &mut block[self.part.codes_start + row * words..][..words];
        let norm = vector.iter().map(|value| value * value).sum::<f32>().sqrt();
        self.rotate(vector);
        let scale = match self.part.codec {
            Codec::Pairs(width) => encode_pairs(width, vector, norm, codes),
            Codec::Int8 => encode_int8(vector, norm, bytemuck::cast_slice_mut(codes)),
            Codec::Float16 => encode_float16(vector, bytemuck::cast_slice_mut(codes)),
        };
        u32::from(bf16::from_f32(scale).to_bits()) << self.part.scale_shift
    }

    /// This side's scale in a token's scale word.
    #[inline(always)]
    pub fn scale(&self, word: u32) -> f32 {
        f32::from_bits(word >> self.part.scale_shift << 16)
    }

    /// Decodes consecutive tokens of `block` from `first_row`, unscaled and still rotated.
    #[inline(always)]
    pub fn decode(&self, block: &[u32], first_row: usize, vectors: &mut [f32]) {
        let words = self.part.row_words;
        let rows = block[self.part.codes_start + first_row * words..].chunks_exact(words);
        for (vector, codes) in vectors.chunks_exact_mut(self.part.padded_dim).zip(rows) {
            let bytes: &[u8] = bytemuck::cast_slice(codes);
            match self.part.codec {
                Codec::Pairs(width) => {
                    let points = Codebook::of(width).points();
                    match width {
                        PairWidth::Two => decode_pairs::<4>(bytes, points, vector),
                        PairWidth::TwoAndHalf => decode_pairs::<5>(bytes, points, vector),
                        PairWidth::Three => decode_pairs::<6>(bytes, points, vector),
                        PairWidth::ThreeAndHalf => decode_pairs::<7>(bytes, points, vector),
                        PairWidth::Four => decode_bytes(bytes, points, vector),
                    }
                }
                Codec::Int8 => {
                    for (value, &byte) in vector.iter_mut().zip(bytes) {
                        *value = f32::from(byte as i8);
                    }
                }
                Codec::Float16 => {
                    let halves: &[f16] = bytemuck::cast_slice(codes);
                    half::slice::HalfFloatSliceExt::convert_to_f32_slice(halves, vector);
                }
            }
        }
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
        let mut packed = [0; 8];
        packed[..BITS].copy_from_slice(group);
        let packed = u64::from_le_bytes(packed);
        for (index, pair) in values.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            *pair = points[(packed >> (index * BITS)) as usize % (1 << BITS)];
        }
    }
}

/// `numerator / denominator`, or zero for a zero vector.
fn gain(numerator: f32, denominator: f32) -> f32 {
    if denominator > 0.0 { numerator / denominator } else { 0.0 }
}

fn encode_pairs(width: PairWidth, vector: &[f32], norm: f32, codes: &mut [u32]) -> f32 {
    let (codebook, bits) = (Codebook::of(width), width.code_bits());
    let gain = gain(CELLS_PER_UNIT * (vector.len() as f32).sqrt(), norm);
    codes.fill(0);
    let groups = bytemuck::cast_slice_mut::<u32, u8>(codes).chunks_exact_mut(bits);
    let mut energy = 0;
    for (values, group) in vector.as_chunks::<16>().0.iter().zip(groups) {
        let mut packed = 0;
        for (index, [x, y]) in values.as_chunks::<2>().0.iter().enumerate() {
            let entry = codebook.entry(x * gain, y * gain);
            packed |= u64::from(entry & 0xff) << (index * bits);
            energy += entry >> 8;
        }
        group.copy_from_slice(&packed.to_le_bytes()[..bits]);
    }
    norm / (energy as f32 / ENERGY_STEPS).sqrt()
}

/// As bits, magnitudes order as integers do, and NaN is the largest.
fn largest_magnitude(vector: &[f32]) -> f32 {
    f32::from_bits(vector.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0))
}

fn encode_int8(vector: &[f32], norm: f32, codes: &mut [i8]) -> f32 {
    let gain = gain(127.0, largest_magnitude(vector));
    let mut energy = 0;
    for (code, value) in codes.iter_mut().zip(vector) {
        *code = (value * gain).round_ties_even() as i8;
        energy += i32::from(*code).pow(2);
    }
    norm / (energy.max(1) as f32).sqrt()
}

/// Scales by the power of two that puts the largest value in f16's top binade, `[2^15, 2^16)`.
fn encode_float16(vector: &[f32], codes: &mut [f16]) -> f32 {
    let largest = largest_magnitude(vector);
    let scale = f32::from_bits(((largest.to_bits() >> 23).max(16) - 15) << 23);
    for (code, value) in codes.iter_mut().zip(vector) {
        let scaled = (value / scale).clamp(f16::MIN.to_f32(), f16::MAX.to_f32());
        let is_normal = scaled.abs() >= f16::MIN_POSITIVE.to_f32();
        *code = if is_normal { f16::from_f32(scaled) } else { f16::ZERO };
    }
    if largest.is_finite() { scale } else { f32::NAN }
}
