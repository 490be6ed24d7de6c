//! One side's codec for the oracle: what its codes mean, and whether they are the right ones.

use crate::compare::{Mismatch, compare_vectors};
use half::{bf16, f16};
use std::f64::consts::TAU;
use turboquant_core::codebook::{CELLS_PER_UNIT, Codebook, GRID_CELLS};
use turboquant_core::{Codec, Format, Matrix, RotationKind, Side, SplitMix64};

/// Half a step of bf16, relative to the value, with a little more for f32 arithmetic.
pub(super) const BF16_ROUNDING: f64 = 1.01 / 256.0;

/// One vector as it is stored.
pub(super) struct Coded {
    /// Of each pair.
    pub codes: Vec<u32>,
    pub scale: f64,
    /// A protected key's correction, a QJL key's residual norm, or a uniform value's centre.
    pub second: f64,
    pub offset: Vec<f64>,
    pub direction: Vec<f64>,
    pub balance: Vec<f64>,
    pub is_protected: bool,
}

pub(super) struct OracleSide {
    pub codec: Codec,
    pub dim: usize,
    pub padded_dim: usize,
    pub row_words: usize,
    /// `[padded_dim, padded_dim]`; a coded vector is this times the padded original.
    rotation: Vec<Vec<f64>>,
    /// QJL's, or no rows.
    projection: Vec<Vec<f64>>,
}

impl OracleSide {
    pub fn new(format: Format, side: Side, dim: usize) -> Self {
        let codec = [format.keys(), format.values()][side as usize];
        let padded_dim = dim.div_ceil(32) * 32;
        let mut random = SplitMix64::new(format.seed());
        let has_signs = format.rotation() == RotationKind::SignedHadamard;
        let draws: Vec<u64> =
            (0..padded_dim / 32).map(|_| if has_signs { random.next_u64() } else { 0 }).collect();
        let (hadamard, first_sign_bit) = (1 << padded_dim.trailing_zeros(), 32 * side as usize);
        let entry = |row: usize, column: usize| {
            if matches!(codec, Codec::Float16 | Codec::Fp8 | Codec::Uniform(_)) {
                return f64::from(row == column);
            }
            let angle = TAU * ((row / hadamard) * (column / hadamard)) as f64
                / (padded_dim / hadamard) as f64;
            let signed = |row: usize| {
                let flips = (draws[column / 32] >> (first_sign_bit + column % 32)) as u32 % 2
                    + ((row % hadamard) & (column % hadamard)).count_ones();
                (-1f64).powi(flips as i32) / (padded_dim as f64).sqrt()
            };
            // The pair that `row` is in is turned by `angle`.
            let (x, y) = (signed(row / 2 * 2), signed(row / 2 * 2 + 1));
            [x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()][row % 2]
        };
        let row = |row| (0..padded_dim).map(|column| entry(row, column)).collect();
        let row_words = (padded_dim / 2 * codec.code_bits()).div_ceil(32);
        let rotation = (0..padded_dim).map(row).collect();
        let projection = match codec {
            Codec::Qjl(_) => (Matrix::projection(format.seed(), padded_dim).entries())
                .chunks(padded_dim)
                .map(|row| row.iter().copied().map(f64::from).collect())
                .collect(),
            _ => Vec::new(),
        };
        Self { codec, dim, padded_dim, row_words, rotation, projection }
    }

    pub fn codes(&self, row: &[u32]) -> Vec<u32> {
        let bits = self.codec.code_bits();
        let bit = |index: usize| row[index / 32] >> (index % 32) & 1;
        let code = |pair: usize| (0..bits).map(|i| bit(pair * bits + i) << i).sum();
        (0..self.padded_dim / 2).map(code).collect()
    }

    fn table(&self) -> &[u32] {
        Codebook::of_codec(self.codec).expect("the oracle reads fused codecs").words()
    }

    /// The unscaled, rotated vector that the codes stand for.
    fn points(&self, coded: &Coded) -> Vec<f64> {
        let point = |&code: &u32| match self.codec {
            Codec::Int8 => [code as i8, (code >> 8) as i8].map(f64::from),
            Codec::Fp8 => [code as u8, (code >> 8) as u8].map(fp8),
            Codec::Float16 => {
                [code as u16, (code >> 16) as u16].map(|h| f16::from_bits(h).to_f64())
            }
            Codec::Uniform(width) => {
                let levels = 1 << width.bits();
                [code % levels, code / levels]
                    .map(|level| f64::from(level) - f64::from(levels - 1) / 2.0)
            }
            _ => bf16_halves(self.table()[code as usize % self.table().len()]),
        };
        coded.codes.iter().flat_map(point).collect()
    }

    /// QJL's, as ±1.
    fn signs(&self, coded: &Coded) -> impl Iterator<Item = f64> {
        let bits = self.codec.code_bits();
        let of_pair = move |code: &u32| {
            [bits - 2, bits - 1].map(|bit| 1.0 - 2.0 * f64::from(code >> bit & 1))
        };
        coded.codes.iter().flat_map(of_pair)
    }

    pub fn decode(&self, coded: &Coded) -> Vec<f64> {
        let centre = if matches!(self.codec, Codec::Uniform(_)) { coded.second } else { 0.0 };
        let mut rotated: Vec<f64> =
            self.points(coded).iter().map(|point| point * coded.scale + centre).collect();
        add_transposed(
            &self.projection,
            self.signs(coded).map(|sign| sign * coded.second),
            &mut rotated,
        );
        let mut vector = vec![0.0; self.dim];
        add_transposed(&self.rotation, rotated.into_iter(), &mut vector);
        let correction = if coded.is_protected { coded.second } else { 0.0 };
        let whole = |channel: usize| {
            let coded_part = vector[channel] * coded.balance[channel];
            coded.offset[channel] + correction * coded.direction[channel] + coded_part
        };
        (0..self.dim).map(whole).collect()
    }

    /// Whether `coded` is what the format asks an encoder to make of `original`.
    pub fn check(&self, coded: &Coded, original: &[f32]) -> Result<(), Mismatch> {
        let residual = |channel: usize| f64::from(original[channel]) - coded.offset[channel];
        let residual: Vec<f64> = (0..self.dim).map(|at| residual(at) / coded.balance[at]).collect();
        let rotated: Vec<f64> = self.rotation.iter().map(|row| dot(row, &residual)).collect();
        let (norm, points) = (dot(&rotated, &rotated).sqrt(), self.points(coded));
        let decoded: Vec<f64> = points.iter().map(|point| point * coded.scale).collect();
        let stored_norm = match self.codec {
            Codec::Fp8 => return check_fp8(&points, &residual),
            Codec::Uniform(width) => return check_uniform(coded, &points, &residual, width.bits()),
            Codec::Mse(_) | Codec::Qjl(_) => coded.scale * (self.padded_dim as f64).sqrt(),
            _ => dot(&decoded, &decoded).sqrt(),
        };
        compare_vectors(&[stored_norm], &[norm], BF16_ROUNDING).map_err(|m| m.at("the norm"))?;
        match self.codec {
            _ if coded.is_protected => self.check_correction(coded, &decoded, &rotated)?,
            Codec::Qjl(_) => self.check_signs(coded, &decoded, &rotated)?,
            Codec::Float16 => return compare_vectors(&decoded, &rotated, 1.01 / 2048.0).map(drop),
            _ => {}
        }
        match self.codec {
            _ if norm == 0.0 => Ok(()),
            Codec::Int8 => {
                let gain = 127.0 / rotated.iter().fold(0.0, |largest, x| x.abs().max(largest));
                check_levels(&points, rotated.iter().map(|value| value * gain))
            }
            _ => self.check_pairs(&points, &rotated, (self.padded_dim as f64).sqrt() / norm),
        }
    }

    fn check_pairs(&self, points: &[f64], rotated: &[f64], gain: f64) -> Result<(), Mismatch> {
        let cell = 1.0 / f64::from(CELLS_PER_UNIT);
        let edge = (GRID_CELLS - 1) as f64 * cell;
        for (pair, (target, chosen)) in rotated.chunks(2).zip(points.chunks(2)).enumerate() {
            let [x, y] = [target[0], target[1]].map(|value| (value * gain).clamp(-edge, edge));
            let distance = |point: [f64; 2]| (point[0] - x).powi(2) + (point[1] - y).powi(2);
            let table = self.table().iter().map(|&word| distance(bf16_halves(word)));
            let nearest = table.fold(f64::MAX, f64::min).sqrt();
            let taken = distance([chosen[0], chosen[1]]).sqrt();
            // The grid moves a pair by half a cell's diagonal at most.
            if taken > nearest + 1.42 * cell {
                return Err(Mismatch(format!(
                    "pair {pair} is {taken:.3} from its point, and {nearest:.3} from the nearest"
                )));
            }
        }
        Ok(())
    }

    /// With it, the key has no error left along the direction.
    fn check_correction(
        &self,
        coded: &Coded,
        decoded: &[f64],
        rotated: &[f64],
    ) -> Result<(), Mismatch> {
        let balanced: Vec<f64> =
            coded.direction.iter().zip(&coded.balance).map(|(x, by)| x / by).collect();
        let direction: Vec<f64> = self.rotation.iter().map(|row| dot(row, &balanced)).collect();
        let energy = dot(&direction, &direction).max(f64::MIN_POSITIVE);
        let expected = (dot(rotated, &direction) - dot(decoded, &direction)) / energy;
        // It is the difference of two sums in f32, each up to the size of the key.
        let slack =
            if expected == 0.0 { 0.0 } else { 1e-6 * (dot(rotated, rotated) / energy).sqrt() };
        if (coded.second - expected).abs() <= BF16_ROUNDING * expected.abs() + slack {
            Ok(())
        } else {
            Err(Mismatch(format!("the correction is {}, expected {expected}", coded.second)))
        }
    }

    fn check_signs(&self, coded: &Coded, decoded: &[f64], rotated: &[f64]) -> Result<(), Mismatch> {
        let residual: Vec<f64> = rotated.iter().zip(decoded).map(|(x, point)| x - point).collect();
        let norm = dot(&residual, &residual).sqrt();
        compare_vectors(&[coded.second], &[norm], BF16_ROUNDING)
            .map_err(|m| m.at("the residual's norm"))?;
        // A projection that is zero but for f32's rounding may have either sign.
        let slack = 1e-4 * norm / self.padded_dim as f64;
        let is_wrong = |(row, sign): (&Vec<f64>, f64)| sign * dot(row, &residual) < -slack;
        match self.projection.iter().zip(self.signs(coded)).position(is_wrong) {
            Some(index) => Err(Mismatch(format!("sign {index} is not its projection's"))),
            None => Ok(()),
        }
    }
}

/// Whether each level is the nearest whole step to its target.
fn check_levels(levels: &[f64], targets: impl Iterator<Item = f64>) -> Result<(), Mismatch> {
    let is_near = |(_, (level, target)): &(usize, (&f64, f64))| (*level - target).abs() <= 0.501;
    match levels.iter().zip(targets).enumerate().find(|entry| !is_near(entry)) {
        Some((index, (level, target))) => {
            Err(Mismatch(format!("level {index} is {level}, expected {target}")))
        }
        None => Ok(()),
    }
}

fn check_uniform(
    coded: &Coded,
    levels: &[f64],
    vector: &[f64],
    bits: usize,
) -> Result<(), Mismatch> {
    let [least, most] =
        [f64::min, f64::max].map(|pick| vector.iter().copied().fold(vector[0], pick));
    let (centre, step) = (coded.second, coded.scale);
    compare_vectors(&[centre], &[(least + most) / 2.0], BF16_ROUNDING)
        .map_err(|m| m.at("the centre"))?;
    let reach = (most - centre).max(centre - least);
    compare_vectors(&[step], &[2.0 * reach / f64::from((1 << bits) - 1)], BF16_ROUNDING)
        .map_err(|m| m.at("the step"))?;
    if step == 0.0 {
        Ok(())
    } else {
        check_levels(levels, vector.iter().map(|x| (x - centre) / step))
    }
}

fn check_fp8(given: &[f64], vector: &[f64]) -> Result<(), Mismatch> {
    let is_nearest = |(given, target): (&f64, &f64)| {
        let gap = |code| (fp8(code) - target.abs()).abs();
        (given - target).abs() <= (0..0x7f).map(gap).fold(f64::MAX, f64::min) + 1e-6 * target.abs()
    };
    match given.iter().zip(vector).position(|pair| !is_nearest(pair)) {
        Some(at) => Err(Mismatch(format!("value {at} is {}, expected {}", given[at], vector[at]))),
        None => Ok(()),
    }
}

/// A sign, four bits of exponent with a bias of 7, and three of mantissa.
fn fp8(code: u8) -> f64 {
    let (exponent, mantissa) = (i32::from(code >> 3 & 15), f64::from(code & 7) / 8.0);
    let size =
        if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2f64.powi(exponent - 7) };
    if code < 0x80 { size } else { -size }
}

fn add_transposed(rows: &[Vec<f64>], weights: impl Iterator<Item = f64>, sums: &mut [f64]) {
    for (row, weight) in rows.iter().zip(weights) {
        sums.iter_mut().zip(row).for_each(|(sum, entry)| *sum += entry * weight);
    }
}

pub(super) fn bf16_halves(word: u32) -> [f64; 2] {
    [word as u16, (word >> 16) as u16].map(|half| bf16::from_bits(half).to_f64())
}

pub(super) fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(a, b)| a * b).sum()
}
