//! Vector instructions in which lanes differ or meet, the matrix product among them.

use super::{Effect, Flow, on_registers};
use crate::Card;
use crate::fault::require;
use crate::listing::Line;
use crate::operand::{Operand, Place};
use crate::wave::{LANES, Wave};
use half::f16;
use std::array::from_fn;

pub fn decode(line: &Line, card: &Card) -> Option<Effect> {
    match line.name.strip_prefix("v_")? {
        "readfirstlane_b32" => {
            let [to, a] = line.operands()?;
            on_registers(move |wave| {
                wave.set_scalar(&to, wave.read(&a)[wave.active().next().unwrap_or(0)].into())
            })
        }
        "readlane_b32" => {
            let [to, a, lane] = line.operands()?;
            on_registers(move |wave| {
                wave.set_scalar(&to, wave.read(&a)[wave.scalar(&lane) as usize % LANES].into())
            })
        }
        "writelane_b32" => {
            let [to, a, lane] = line.operands()?;
            on_registers(move |wave| {
                let (value, lane) = (wave.scalar(&a) as u32, wave.scalar(&lane) as usize % LANES);
                wave.register(&to, 0)[lane] = value;
            })
        }
        "mbcnt_lo_u32_b32" => count_lower_lanes(line, 0),
        "mbcnt_hi_u32_b32" => count_lower_lanes(line, 32),
        other => product(line, other.strip_prefix("mfma_f32_16x16x")?, card),
    }
}

fn count_lower_lanes(line: &Line, first: u32) -> Option<Effect> {
    let [to, mask, start] = line.operands()?;
    on_registers(move |wave| {
        let (mask, start) = (wave.read(&mask), wave.read(&start));
        let count = |lane: usize| (u64::from(mask[lane]) << first & ((1 << lane) - 1)).count_ones();
        wave.write(&to, 0, &from_fn(|lane| start[lane].wrapping_add(count(lane))));
    })
}

/// Lane `l` has row `l % 16` of A and that column of B, for the `l / 16`th quarter of the depth. Of the result it has
/// the same column, and that quarter of the rows.
fn product(line: &Line, form: &str, card: &Card) -> Option<Effect> {
    let from_brain: fn(u16) -> f32 = |bits| f32::from_bits(u32::from(bits) << 16);
    let from_half: fn(u16) -> f32 = |bits| f16::from_bits(bits).to_f32();
    let (words, widen, exponent) = match form {
        "16_f16" | "16f16" => (2, from_half, 0x7c00),
        "16_bf16" | "16bf16_1k" => (2, from_brain, 0x7f80),
        "32_f16" => (4, from_half, 0x7c00),
        "32_bf16" => (4, from_brain, 0x7f80),
        _ => return None,
    };
    let flushes_subnormals = card.architecture == "gfx90a";
    // `[depth, rows or columns]`.
    let matrix = move |wave: &Wave, operand: &Operand| {
        let mut matrix = [[0.0; 16]; 32];
        for word in 0..words {
            for (lane, pair) in wave.word(operand, word).into_iter().enumerate() {
                for (half, bits) in [pair as u16, (pair >> 16) as u16].into_iter().enumerate() {
                    let is_flushed = flushes_subnormals && bits & exponent == 0;
                    matrix[2 * (lane / 16 * words + word) + half][lane % 16] =
                        if is_flushed { 0.0 } else { widen(bits) };
                }
            }
        }
        matrix
    };
    let [to, a, b, c] = line.operands()?;
    let is_constant = |operand: &Operand| !matches!(operand.place, Place::Registers { .. });
    (!is_constant(&a) && !is_constant(&b)).then_some(())?;
    Some(Box::new(move |wave, _| {
        require(
            wave.exec() == u64::MAX,
            "a matrix product ignores the mask, and here some lanes are off",
        )?;
        let (a, b) = (matrix(wave, &a), matrix(wave, &b));
        let mut sums: [_; 4] = from_fn(|word| {
            wave.word(&c, if is_constant(&c) { 0 } else { word }).map(f32::from_bits)
        });
        for (a, b) in a.iter().zip(&b).take(8 * words) {
            for (row, a) in a.iter().enumerate() {
                sums[row % 4][row / 4 * 16..].iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
            }
        }
        sums.iter()
            .enumerate()
            .for_each(|(word, sums)| wave.write(&to, word, &sums.map(f32::to_bits)));
        Ok(Flow::Next)
    }))
}
