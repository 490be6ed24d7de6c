//! One vector to its row of codes and its fields, and back.

mod bits;
mod blocks;
mod kivi;
mod outlier;
mod polar;
mod scalars;
pub(crate) mod table;

pub(super) use kivi::write_channel_ranges;
pub(super) use outlier::mark_largest;

use crate::codebook::Codebook;
use crate::{Codec, Field, Layout, Matrix, Rotation, RotationKind, Side, SideLayout};
use half::bf16;
use outlier::Outliers;

#[derive(Debug)]
enum Transform {
    None,
    Hadamard(Rotation),
    Dense(Matrix),
}

/// What a codec needs besides its rotation.
#[derive(Debug)]
enum Coder {
    Table(&'static Codebook),
    Qjl(&'static Codebook, Matrix),
    Uniform(&'static Codebook, crate::ScalarWidth),
    Int8,
    Float16,
    Fp8,
    Polar,
    Outlier(Outliers),
    Q8Blocks,
    Q4Blocks,
    Kivi(crate::ScalarWidth),
}

#[derive(Debug)]
pub(super) struct VectorCodec {
    pub part: SideLayout,
    transform: Transform,
    coder: Coder,
}

/// Rows of codes that each name a point of a table.
#[derive(Clone, Copy)]
pub(super) struct PairCodes<'a> {
    pub points: &'a [[f32; 2]; 256],
    pub bits: usize,
    /// From the first row to the end of its block.
    pub rows: &'a [u8],
    pub row_bytes: usize,
}

impl VectorCodec {
    pub fn new(layout: &Layout, side: Side) -> Self {
        let (part, format) = (layout.side(side), layout.format());
        let (seed, size) = (format.seed(), part.padded_dim);
        let transform = match format.rotation() {
            _ if !part.codec.is_rotated() => Transform::None,
            RotationKind::Dense => Transform::Dense(Matrix::rotation(seed, side, size)),
            _ => {
                Transform::Hadamard(Rotation::new(Rotation::seed_of(format), side, part.segments()))
            }
        };
        let table = || Codebook::of_codec(part.codec).expect("the codec has a table");
        let coder = match part.codec {
            Codec::Pairs(_) | Codec::Lloyd(_) | Codec::Mse(_) => Coder::Table(table()),
            Codec::Qjl(_) => Coder::Qjl(table(), Matrix::projection(seed, size)),
            Codec::Uniform(width) => Coder::Uniform(table(), width),
            Codec::Int8 => Coder::Int8,
            Codec::Float16 => Coder::Float16,
            Codec::Fp8 => Coder::Fp8,
            Codec::Polar => Coder::Polar,
            Codec::Outlier(width) => Coder::Outlier(Outliers::new(seed, side, size, width)),
            Codec::Q8Blocks | Codec::RotatedQ8Blocks => Coder::Q8Blocks,
            Codec::Q4Blocks | Codec::RotatedQ4Blocks => Coder::Q4Blocks,
            Codec::Kivi(width) => Coder::Kivi(width),
        };
        Self { part, transform, coder }
    }

    /// Into the basis of the codes.
    pub fn rotate(&self, vector: &mut [f32]) {
        match &self.transform {
            Transform::None => {}
            Transform::Hadamard(rotation) => rotation.forward(vector),
            Transform::Dense(matrix) => vector.copy_from_slice(&matrix.times(vector)),
        }
    }

    /// Back into the model's basis.
    pub fn unrotate(&self, vector: &mut [f32]) {
        match &self.transform {
            Transform::None => {}
            Transform::Hadamard(rotation) => rotation.inverse(vector),
            Transform::Dense(matrix) => {
                let rotated = vector.to_vec();
                vector.fill(0.0);
                matrix.add_transposed(rotated.into_iter(), vector);
            }
        }
    }

    /// Codes a padded `vector` as token `row` of `block`. `vector` is left rotated, but by QJL used up.
    pub fn encode(&self, vector: &mut [f32], block: &mut [u32], row: usize) {
        let SideLayout { codec, dim, row_bytes, codes_start, header_start, .. } = self.part;
        let (rows, header) = block.split_at_mut(header_start);
        let header = &header[..self.part.header_words()];
        let codes = &mut bytemuck::cast_slice_mut(rows)[4 * codes_start + row * row_bytes..];
        let (codes, bits) = (&mut codes[..row_bytes], codec.code_bits());
        codes.fill(0);
        let norm = norm(vector);
        let plain_scale = rounded(norm / (vector.len() as f32).sqrt());
        self.rotate(vector);

        let (mut scale, mut second) = (plain_scale, 0.0);
        match &self.coder {
            Coder::Table(table) => {
                let corrected = table::encode(table, bits, vector, norm, codes);
                scale = if matches!(codec, Codec::Mse(_)) { plain_scale } else { corrected };
            }
            Coder::Qjl(table, projection) => {
                table::encode(table, bits, vector, norm, codes);
                second = table::add_signs(table, projection, bits, vector, scale, codes);
            }
            &Coder::Uniform(_, width) => {
                [scale, second] = scalars::encode_uniform(width, &vector[..dim], codes);
            }
            Coder::Int8 => scale = scalars::encode_int8(vector, norm, codes),
            Coder::Float16 => scale = scalars::encode_float16(vector, codes),
            Coder::Fp8 => scalars::encode_fp8(vector, codes),
            Coder::Polar => polar::encode(vector, codes),
            Coder::Outlier(outliers) => outliers.encode(header, vector, codes),
            Coder::Q8Blocks => blocks::encode_q8(vector, codes),
            Coder::Q4Blocks => blocks::encode_q4(vector, codes),
            &Coder::Kivi(width) => kivi::encode(width, header, vector, codes),
        }
        for (field, value) in [(self.part.scale, scale), (self.part.second, second)] {
            field.into_iter().for_each(|field| write(field, block, row, value));
        }
    }

    /// What the codes of token `row` miss of its `rotated` vector.
    pub fn error(&self, block: &[u32], row: usize, rotated: &[f32], error: &mut [f32]) {
        let mut scale = 0.0;
        self.scales(block, row, std::slice::from_mut(&mut scale));
        self.decode(block, row, error);
        error.iter_mut().zip(rotated).for_each(|(point, value)| *point = value - scale * *point);
    }

    /// Of a protected key.
    pub fn write_correction(&self, block: &mut [u32], row: usize, correction: f32) {
        self.part.second.into_iter().for_each(|field| write(field, block, row, correction));
    }

    /// Zero for a key that is not protected, and for a value.
    #[inline(always)]
    pub fn correction(&self, block: &[u32], row: usize) -> f32 {
        let field = self.part.second.filter(|_| !self.decodes_its_fields());
        field.map_or(0.0, |field| read(field, block, row))
    }

    fn decodes_its_fields(&self) -> bool {
        matches!(self.coder, Coder::Qjl(..) | Coder::Uniform(..))
    }

    /// What the decoded vectors of the tokens from `first_row` must be multiplied by.
    #[inline(always)]
    pub fn scales(&self, block: &[u32], first_row: usize, scales: &mut [f32]) {
        let field = self.part.scale.filter(|_| !self.decodes_its_fields());
        for (row, scale) in (first_row..).zip(scales) {
            *scale = field.map_or(1.0, |field| read(field, block, row));
        }
    }

    /// Those of `block` from `first_row`, if a look-up is all that [`decode`](Self::decode) does.
    #[inline(always)]
    pub fn pair_codes<'a>(&self, block: &'a [u32], first_row: usize) -> Option<PairCodes<'a>> {
        let Coder::Table(table) = self.coder else { return None };
        let SideLayout { codec, row_bytes, codes_start, .. } = self.part;
        let rows = &bytemuck::cast_slice(block)[4 * codes_start + first_row * row_bytes..];
        Some(PairCodes { points: table.points(), bits: codec.code_bits(), rows, row_bytes })
    }

    /// Decodes consecutive tokens of `block` from `first_row`, still rotated and without their
    /// [`scales`](Self::scales).
    #[inline(always)]
    pub fn decode(&self, block: &[u32], first_row: usize, vectors: &mut [f32]) {
        let SideLayout { codec, padded_dim, row_bytes, codes_start, header_start, .. } = self.part;
        let header = &block[header_start..][..self.part.header_words()];
        let rows =
            &bytemuck::cast_slice::<u32, u8>(block)[4 * codes_start + first_row * row_bytes..];
        let tokens = vectors.chunks_exact_mut(padded_dim).zip(rows.chunks_exact(row_bytes));
        for (row, (vector, codes)) in (first_row..).zip(tokens) {
            let fields = || {
                [self.part.scale, self.part.second]
                    .map(|field| read(field.expect("the codec has both"), block, row))
            };
            match &self.coder {
                Coder::Table(table) => table::decode(table, codec.code_bits(), codes, vector),
                Coder::Qjl(table, projection) => {
                    let bits = codec.code_bits();
                    table::decode_with_signs(table, projection, bits, codes, fields(), vector);
                }
                Coder::Uniform(table, _) => {
                    let [scale, centre] = fields();
                    table::decode(table, codec.code_bits(), codes, vector);
                    vector.iter_mut().for_each(|value| *value = *value * scale + centre);
                }
                Coder::Int8 => scalars::decode_int8(codes, vector),
                Coder::Float16 => scalars::decode_float16(codes, vector),
                Coder::Fp8 => scalars::decode_fp8(codes, vector),
                Coder::Polar => polar::decode(codes, vector),
                Coder::Outlier(outliers) => outliers.decode(header, codes, vector),
                Coder::Q8Blocks => blocks::decode_q8(codes, vector),
                Coder::Q4Blocks => blocks::decode_q4(codes, vector),
                &Coder::Kivi(width) => kivi::decode(width, header, codes, vector),
            }
        }
    }
}

#[inline(always)]
fn read(field: Field, block: &[u32], row: usize) -> f32 {
    let half = bytemuck::cast_slice::<u32, u16>(block)[field.first + row * field.stride];
    f32::from_bits(u32::from(half) << 16)
}

fn write(field: Field, block: &mut [u32], row: usize, value: f32) {
    bytemuck::cast_slice_mut(block)[field.first + row * field.stride] = bf16::from_f32(value);
}

pub(crate) fn norm(vector: &[f32]) -> f32 {
    vector.iter().map(|value| value * value).sum::<f32>().sqrt()
}

/// As a field stores it.
fn rounded(value: f32) -> f32 {
    bf16::from_f32(value).to_f32()
}

/// `numerator / denominator`, or zero for a zero vector.
fn gain(numerator: f32, denominator: f32) -> f32 {
    if denominator > 0.0 { numerator / denominator } else { 0.0 }
}

/// The index of the nearest of sorted `levels`.
fn nearest(levels: &[f32], value: f32) -> u32 {
    levels.windows(2).filter(|pair| 2.0 * value > pair[0] + pair[1]).count() as u32
}
