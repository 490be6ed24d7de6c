//! The format once more, in f64 and as plainly as `docs/format.md` states it.
//!
//! It shares only the frozen tables and the generator with the implementations. It has its own
//! offsets, reads codes a bit at a time, and rotates by a dense matrix.

use super::compare::{Mismatch, compare_vectors};
use super::exact::attend_row;
use crate::codebook::{CELLS_PER_UNIT, Codebook, GRID_CELLS};
use crate::{Codec, Format, HeadShape, Side, SplitMix64};
use half::{bf16, f16};
use rayon::prelude::*;
use std::f64::consts::TAU;

/// Half a step of bf16, relative to the value, with a little more for f32 arithmetic.
const BF16_ROUNDING: f64 = 1.01 / 256.0;

struct OracleSide {
    codec: Codec,
    dim: usize,
    padded_dim: usize,
    row_words: usize,
    /// `[padded_dim, padded_dim]`; a coded vector is this times the padded original.
    rotation: Vec<Vec<f64>>,
}

impl OracleSide {
    fn new(codec: Codec, dim: usize, seed: u64, first_sign_bit: usize) -> Self {
        let padded_dim = dim.div_ceil(32) * 32;
        let mut random = SplitMix64::new(seed);
        let draws: Vec<u64> = (0..padded_dim / 32).map(|_| random.next_u64()).collect();
        let hadamard = 1 << padded_dim.trailing_zeros();
        let entry = |row: usize, column: usize| {
            if codec == Codec::Float16 {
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
        Self { codec, dim, padded_dim, row_words, rotation: (0..padded_dim).map(row).collect() }
    }

    /// The unscaled, rotated vector that a row of codes stands for.
    fn points(&self, row: &[u32]) -> Vec<f64> {
        let bits = self.codec.code_bits();
        let bit = |index: usize| row[index / 32] >> (index % 32) & 1;
        let code = |pair: usize| (0..bits).map(|i| bit(pair * bits + i) << i).sum::<u32>();
        let point = |code: u32| match self.codec {
            Codec::Pairs(width) => bf16_halves(Codebook::of(width).words()[code as usize]),
            Codec::Int8 => [code as i8, (code >> 8) as i8].map(f64::from),
            Codec::Float16 => {
                [code as u16, (code >> 16) as u16].map(|h| f16::from_bits(h).to_f64())
            }
        };
        (0..self.padded_dim / 2).map(code).flat_map(point).collect()
    }

    fn decode(&self, coded: &Coded) -> Vec<f64> {
        let mut vector = coded.offset[..self.dim].to_vec();
        for (row, point) in self.rotation.iter().zip(&coded.points) {
            for (channel, entry) in vector.iter_mut().zip(row) {
                *channel += entry * point * coded.scale;
            }
        }
        vector
    }

    /// Whether `coded` is what the format asks an encoder to make of `original`.
    fn check(&self, coded: &Coded, original: &[f32]) -> Result<(), Mismatch> {
        let residual: Vec<f64> =
            original.iter().zip(&coded.offset).map(|(&x, o)| f64::from(x) - o).collect();
        let rotated: Vec<f64> = self.rotation.iter().map(|row| dot(row, &residual)).collect();
        let norm = dot(&rotated, &rotated).sqrt();
        let decoded: Vec<f64> = coded.points.iter().map(|point| point * coded.scale).collect();
        compare_vectors(&[dot(&decoded, &decoded).sqrt()], &[norm], BF16_ROUNDING)
            .map_err(|m| m.at("the norm"))?;
        if norm == 0.0 {
            return Ok(());
        }
        match self.codec {
            Codec::Float16 => compare_vectors(&decoded, &rotated, 1.01 / 2048.0).map(drop),
            Codec::Int8 => {
                let gain = 127.0 / rotated.iter().fold(0.0, |largest, x| x.abs().max(largest));
                match (0..self.padded_dim)
                    .find(|&i| (rotated[i] * gain - coded.points[i]).abs() > 0.501)
                {
                    Some(i) => Err(Mismatch(format!(
                        "byte {i} is {}, expected {}",
                        coded.points[i],
                        rotated[i] * gain
                    ))),
                    None => Ok(()),
                }
            }
            Codec::Pairs(width) => {
                let cell = 1.0 / f64::from(CELLS_PER_UNIT);
                let edge = (GRID_CELLS - 1) as f64 * cell;
                let gain = (self.padded_dim as f64).sqrt() / norm;
                for (pair, (target, chosen)) in
                    rotated.chunks(2).zip(coded.points.chunks(2)).enumerate()
                {
                    let [x, y] =
                        [target[0], target[1]].map(|value| (value * gain).clamp(-edge, edge));
                    let distance =
                        |point: [f64; 2]| (point[0] - x).powi(2) + (point[1] - y).powi(2);
                    let table =
                        Codebook::of(width).words().iter().map(|&word| distance(bf16_halves(word)));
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
        }
    }
}

/// One vector as it is stored.
struct Coded {
    points: Vec<f64>,
    scale: f64,
    offset: Vec<f64>,
}

/// Reads pools of one format and head shape.
pub struct Oracle {
    format: Format,
    kv_heads: usize,
    sides: [OracleSide; 2],
}

impl Oracle {
    /// Builds the dense rotations.
    pub fn new(format: Format, shape: HeadShape) -> Self {
        let keys = OracleSide::new(format.keys(), shape.key_dim, format.seed(), 0);
        let values = OracleSide::new(format.values(), shape.value_dim, format.seed(), 32);
        Self { format, kv_heads: shape.kv_heads, sides: [keys, values] }
    }

    /// Decodes one head of a sequence of `length` tokens that owns `pages` of `pool`. `original`
    /// gives the vector that was appended at a position.
    pub fn read_head<'a>(
        &'a self,
        pool: &[u32],
        pages: &[u32],
        head: usize,
        length: usize,
        original: impl Fn(Side, usize) -> &'a [f32] + Sync + 'a,
    ) -> StoredHead<'a> {
        let tokens = self.format.page_tokens();
        let [keys, values] = &self.sides;
        let scales_start = tokens * (keys.row_words + values.row_words);
        let offset_words = if self.format.has_key_offsets() { keys.padded_dim / 2 } else { 0 };
        let block_words = (scales_start + tokens + offset_words).div_ceil(32) * 32;

        let read = |index: usize, position: usize| {
            let side = &self.sides[index];
            let block =
                &pool[(pages[position / tokens] as usize * self.kv_heads + head) * block_words..];
            let row = position % tokens;
            let stored_offset =
                &block[scales_start + tokens..][..if index == 0 { offset_words } else { 0 }];
            let mut offset: Vec<f64> =
                stored_offset.iter().copied().flat_map(bf16_halves).collect();
            offset.resize(side.padded_dim, 0.0);
            let points =
                side.points(&block[index * tokens * keys.row_words + row * side.row_words..]);
            Coded { points, scale: bf16_halves(block[scales_start + row])[index], offset }
        };
        let positions =
            self.format.sink_tokens()..length.saturating_sub(self.format.window_tokens());
        let coded = [0, 1].map(|index| {
            positions
                .clone()
                .into_par_iter()
                .map(|position| read(index, position))
                .collect::<Vec<_>>()
        });
        let decoded = [0, 1].map(|index| {
            coded[index].par_iter().map(|coded| self.sides[index].decode(coded)).collect()
        });
        StoredHead { oracle: self, coded, decoded, original: Box::new(original) }
    }
}

/// The tokens of one head of one sequence.
pub struct StoredHead<'a> {
    oracle: &'a Oracle,
    /// By side, then by position after the sinks.
    coded: [Vec<Coded>; 2],
    decoded: [Vec<Vec<f64>>; 2],
    original: Box<dyn Fn(Side, usize) -> &'a [f32] + Sync + 'a>,
}

impl StoredHead<'_> {
    /// A token as the query that sees `visible` tokens reads it.
    pub fn vector(&self, side: Side, position: usize, visible: usize) -> Vec<f64> {
        let format = self.oracle.format;
        if position < format.sink_tokens() || position + format.window_tokens() >= visible {
            (self.original)(side, position).iter().copied().map(f64::from).collect()
        } else {
            self.decoded[side as usize][position - format.sink_tokens()].clone()
        }
    }

    /// Attention over the first `visible` tokens; zero if there are none.
    pub fn attend(&self, query: &[f32], visible: usize, scale: f32) -> Vec<f64> {
        let side = |side| move |position| self.vector(side, position, visible);
        attend_row(
            query,
            visible,
            scale,
            self.oracle.sides[1].dim,
            side(Side::Keys),
            side(Side::Values),
        )
    }

    /// Whether every offset, scale and code is what the originals call for.
    pub fn check_stored(&self) -> Result<(), Mismatch> {
        let format = self.oracle.format;
        for (index, side) in Side::BOTH.into_iter().enumerate() {
            let check = |(after_sinks, coded): (usize, &Coded)| {
                let position = format.sink_tokens() + after_sinks;
                let place = |mismatch: Mismatch| {
                    mismatch.at(format_args!("{side:?} at position {position}"))
                };
                let opens_page = after_sinks == 0 || position.is_multiple_of(format.page_tokens());
                if side == Side::Keys && format.has_key_offsets() && opens_page {
                    let channel = |token, channel: usize| {
                        f64::from((self.original)(side, position + token)[channel])
                    };
                    let dim = self.oracle.sides[0].dim;
                    let mean: Vec<f64> = (0..dim)
                        .map(|c| (0..16).map(|token| channel(token, c)).sum::<f64>() / 16.0)
                        .collect();
                    compare_vectors(&coded.offset[..dim], &mean, BF16_ROUNDING)
                        .map_err(|m| place(m.at("the offset")))?;
                }
                self.oracle.sides[index]
                    .check(coded, (self.original)(side, position))
                    .map_err(place)
            };
            self.coded[index]
                .par_iter()
                .enumerate()
                .map(check)
                .find_first(Result::is_err)
                .unwrap_or(Ok(()))?;
        }
        Ok(())
    }
}

fn bf16_halves(word: u32) -> [f64; 2] {
    [word as u16, (word >> 16) as u16].map(|half| bf16::from_bits(half).to_f64())
}

fn dot(left: &[f64], right: &[f64]) -> f64 {
    left.iter().zip(right).map(|(a, b)| a * b).sum()
}
