//! Vector instructions with one word of result in each lane.

use super::{Effect, on_registers};
use crate::listing::Line;
use crate::operand::{Operand, Part, Place};
use half::{bf16, f16};
use std::array::from_fn;

pub fn decode(line: &mut Line) -> Option<Effect> {
    let name = line.name.strip_prefix("v_")?;
    bits(name, line)
        .or_else(|| integers(name, line))
        .or_else(|| floats(name, line))
        .or_else(|| conversions(name, line))
}

fn bits(name: &str, line: &mut Line) -> Option<Effect> {
    match name {
        "mov_b32" | "accvgpr_read_b32" | "accvgpr_write_b32" | "accvgpr_mov_b32" => {
            each(line, |[a]| a)
        }
        "not_b32" => each(line, |[a]| !a),
        "bfrev_b32" => each(line, |[a]| a.reverse_bits()),
        "bcnt_u32_b32" => each(line, |[a, b]| b.wrapping_add(a.count_ones())),
        "and_b32" => each(line, |[a, b]| a & b),
        "or_b32" => each(line, |[a, b]| a | b),
        "xor_b32" => each(line, |[a, b]| a ^ b),
        "xnor_b32" => each(line, |[a, b]| !(a ^ b)),
        "or3_b32" => each(line, |[a, b, c]| a | b | c),
        "and_or_b32" => each(line, |[a, b, c]| a & b | c),
        "bfi_b32" => each(line, |[mask, a, b]| mask & a | !mask & b),
        "lshlrev_b32" => each(line, |[shift, a]| a.wrapping_shl(shift)),
        "lshrrev_b32" => each(line, |[shift, a]| a.wrapping_shr(shift)),
        "ashrrev_i32" => each(line, |[shift, a]| (a as i32).wrapping_shr(shift) as u32),
        "lshlrev_b16" => each(line, |[shift, a]| (a as u16).wrapping_shl(shift).into()),
        "lshrrev_b16" => each(line, |[shift, a]| (a as u16).wrapping_shr(shift).into()),
        "lshl_or_b32" => each(line, |[a, shift, b]| a.wrapping_shl(shift) | b),
        "bfe_u32" => {
            each(line, |[a, shift, bits]| a.wrapping_shr(shift) & (1u32.wrapping_shl(bits) - 1))
        }
        "bfe_i32" => each(line, |[a, shift, bits]| match bits % 32 {
            0 => 0,
            bits => ((a as i32).wrapping_shr(shift) << (32 - bits) >> (32 - bits)) as u32,
        }),
        "alignbit_b32" => {
            each(line, |[high, low, shift]| (joined(high, low) >> (shift % 32)) as u32)
        }
        "perm_b32" => each(line, |[high, low, choices]| {
            u32::from_le_bytes(
                choices.to_le_bytes().map(|choice| byte_of(joined(high, low), choice)),
            )
        }),
        "bitop3_b32" | "bitop3_b16" => {
            let (table, all) = (
                line.number("bitop3").unwrap_or(0),
                if name == "bitop3_b16" { 0xffff } else { u32::MAX },
            );
            each(line, move |[a, b, c]| {
                let term = |index: u32| {
                    [(a, 4), (b, 2), (c, 1)]
                        .iter()
                        .fold(all, |term, &(x, bit)| term & if index & bit == 0 { !x } else { x })
                };
                (0..8)
                    .filter(|index| table >> index & 1 == 1)
                    .fold(0, |result, index| result | term(index))
            })
        }
        "pack_b32_f16" => each(line, |[low, high]| low & 0xffff | high << 16),
        "cndmask_b32" => {
            let ([to, a, b, mask], part) = (line.operands()?, result_part(line)?);
            on_registers(move |wave| {
                let (both, mask) = ([wave.read(&a), wave.read(&b)], wave.scalar(&mask));
                wave.write(
                    &to,
                    0,
                    &from_fn(|lane| placed(both[(mask >> lane & 1) as usize][lane], part)),
                );
            })
        }
        _ => None,
    }
}

fn integers(name: &str, line: &mut Line) -> Option<Effect> {
    let (low24, signed24) = (|a: u32| a & 0xff_ffff, |a: u32| ((a << 8) as i32 >> 8) as u32);
    match name {
        "add_u32" if line.flag("clamp") => each(line, |[a, b]| a.saturating_add(b)),
        "sub_u32" if line.flag("clamp") => each(line, |[a, b]| a.saturating_sub(b)),
        "add_u32" => each(line, |[a, b]| a.wrapping_add(b)),
        "sub_u32" => each(line, |[a, b]| a.wrapping_sub(b)),
        "subrev_u32" => each(line, |[a, b]| b.wrapping_sub(a)),
        "add_u16" => each(line, |[a, b]| a.wrapping_add(b) & 0xffff),
        "sub_u16" => each(line, |[a, b]| a.wrapping_sub(b) & 0xffff),
        "subrev_u16" => each(line, |[a, b]| b.wrapping_sub(a) & 0xffff),
        "mul_lo_u16" => each(line, |[a, b]| a.wrapping_mul(b) & 0xffff),
        "mad_legacy_u16" => each(line, |[a, b, c]| a.wrapping_mul(b).wrapping_add(c) & 0xffff),
        "add3_u32" => each(line, |[a, b, c]| a.wrapping_add(b).wrapping_add(c)),
        "xad_u32" => each(line, |[a, b, c]| (a ^ b).wrapping_add(c)),
        "lshl_add_u32" => each(line, |[a, shift, b]| a.wrapping_shl(shift).wrapping_add(b)),
        "add_lshl_u32" => each(line, |[a, b, shift]| a.wrapping_add(b).wrapping_shl(shift)),
        "mul_lo_u32" => each(line, |[a, b]| a.wrapping_mul(b)),
        "mul_hi_u32" => each(line, |[a, b]| ((u64::from(a) * u64::from(b)) >> 32) as u32),
        "mul_u32_u24" => each(line, move |[a, b]| low24(a).wrapping_mul(low24(b))),
        "mul_hi_u32_u24" => {
            each(line, move |[a, b]| ((u64::from(low24(a)) * u64::from(low24(b))) >> 32) as u32)
        }
        "mul_i32_i24" => each(line, move |[a, b]| signed24(a).wrapping_mul(signed24(b))),
        "mad_u32_u24" => {
            each(line, move |[a, b, c]| low24(a).wrapping_mul(low24(b)).wrapping_add(c))
        }
        "mad_i32_i24" => {
            each(line, move |[a, b, c]| signed24(a).wrapping_mul(signed24(b)).wrapping_add(c))
        }
        "dot4_u32_u8" => each(line, |[a, b, c]| {
            let pairs = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
            pairs.fold(c, |sum, (a, b)| sum.wrapping_add(u32::from(a) * u32::from(b)))
        }),
        "min_u32" => each(line, |[a, b]| a.min(b)),
        "max_u32" => each(line, |[a, b]| a.max(b)),
        "min_i32" => each(line, |[a, b]| (a as i32).min(b as i32) as u32),
        "max_i32" => each(line, |[a, b]| (a as i32).max(b as i32) as u32),
        "min3_u32" => each(line, |[a, b, c]| a.min(b).min(c)),
        "max3_u32" => each(line, |[a, b, c]| a.max(b).max(c)),
        "med3_u32" => each(line, |[a, b, c]| c.clamp(a.min(b), a.max(b))),
        _ => None,
    }
}

fn floats(name: &str, line: &mut Line) -> Option<Effect> {
    // The transcendental unit takes and gives no subnormal, nor does the unfused multiply-add.
    let normal = |a: f32| if a.is_subnormal() { 0f32.copysign(a) } else { a };
    match name {
        "add_f32" => float(line, |[a, b]| a + b),
        "sub_f32" => float(line, |[a, b]| a - b),
        "subrev_f32" => float(line, |[a, b]| b - a),
        "mul_f32" => float(line, |[a, b]| a * b),
        "fma_f32" | "fmamk_f32" | "fmaak_f32" | "div_fmas_f32" => {
            float(line, |[a, b, c]| a.mul_add(b, c))
        }
        "mad_f32" => {
            float(line, move |[a, b, c]| normal(normal(normal(a) * normal(b)) + normal(c)))
        }
        "fmac_f32" => {
            line.operands.push(*line.operands.first()?);
            float(line, |[a, b, c]| a.mul_add(b, c))
        }
        "min_f32" => float(line, |[a, b]| a.min(b)),
        "max_f32" => float(line, |[a, b]| a.max(b)),
        "min3_f32" => float(line, |[a, b, c]| a.min(b).min(c)),
        "max3_f32" => float(line, |[a, b, c]| a.max(b).max(c)),
        "med3_f32" => float(line, |[a, b, c]| {
            if (a + b + c).is_nan() { a.min(b).min(c) } else { c.clamp(a.min(b), a.max(b)) }
        }),
        "rndne_f32" => float(line, |[a]| a.round_ties_even()),
        "trunc_f32" => float(line, |[a]| a.trunc()),
        "floor_f32" => float(line, |[a]| a.floor()),
        "rcp_f32" | "rcp_iflag_f32" => float(line, move |[a]| normal(1.0 / normal(a))),
        "sqrt_f32" => float(line, move |[a]| normal(a).sqrt()),
        "rsq_f32" => float(line, move |[a]| normal((1.0 / f64::from(normal(a)).sqrt()) as f32)),
        "exp_f32" => float(line, move |[a]| normal(a.exp2())),
        "log_f32" => float(line, move |[a]| normal(a).log2()),
        "ldexp_f32" => float(line, |[a, power]| {
            (f64::from(a) * 2f64.powi((power.to_bits() as i32).clamp(-400, 400))) as f32
        }),
        // A division is a fixed sequence, whose result is correctly rounded. Its scaling is left out, and this ends it.
        "div_fixup_f32" => float(line, |[_, denominator, numerator]| numerator / denominator),
        _ => None,
    }
}

fn conversions(name: &str, line: &mut Line) -> Option<Effect> {
    let to_half = |a: u32| u32::from(f16::from_f32(f32::from_bits(a)).to_bits());
    let to_brain = |a: u32| u32::from(bf16::from_f32(f32::from_bits(a)).to_bits());
    match name.strip_prefix("cvt_")? {
        "f32_u32" => each(line, |[a]| (a as f32).to_bits()),
        "f32_i32" => each(line, |[a]| (a as i32 as f32).to_bits()),
        "u32_f32" => each(line, |[a]| f32::from_bits(a) as u32),
        "i32_f32" => each(line, |[a]| f32::from_bits(a) as i32 as u32),
        "f32_f16" => each(line, |[a]| f16::from_bits(a as u16).to_f32().to_bits()),
        "f32_bf16" => each(line, |[a]| a << 16),
        "f16_f32" => each(line, move |[a]| to_half(a)),
        "pk_f16_f32" => each(line, move |[low, high]| to_half(low) | to_half(high) << 16),
        "pk_bf16_f32" => each(line, move |[low, high]| to_brain(low) | to_brain(high) << 16),
        other => {
            let byte: usize = other.strip_prefix("f32_ubyte")?.parse().ok()?;
            each(line, move |[a]| f32::from(a.to_le_bytes()[byte]).to_bits())
        }
    }
}

fn joined(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn byte_of(bytes: u64, choice: u8) -> u8 {
    match choice {
        0..8 => (bytes >> (8 * choice)) as u8,
        8..12 => ((bytes >> (16 * (choice - 8) + 8)) as i8 >> 7) as u8,
        12 => 0,
        _ => 0xff,
    }
}

fn float<const N: usize>(
    line: &mut Line,
    function: impl Fn([f32; N]) -> f32 + Send + Sync + 'static,
) -> Option<Effect> {
    let is_clamped = line.flag("clamp");
    each(line, move |sources| match function(sources.map(f32::from_bits)) {
        result if is_clamped && result.is_nan() => 0,
        result if is_clamped => result.clamp(0.0, 1.0).to_bits(),
        result => result.to_bits(),
    })
}

fn each<const N: usize>(
    line: &mut Line,
    function: impl Fn([u32; N]) -> u32 + Send + Sync + 'static,
) -> Option<Effect> {
    let part = result_part(line)?;
    let (&to, sources) = line.operands.split_first()?;
    let sources: [Operand; N] = sources.try_into().ok()?;
    sources.iter().all(|source| source.place != Place::Off).then_some(())?;
    on_registers(move |wave| {
        let sources = sources.each_ref().map(|source| wave.read(source));
        wave.write(
            &to,
            0,
            &from_fn(|lane| placed(function(from_fn(|index| sources[index][lane])), part)),
        );
    })
}

/// Where an SDWA instruction puts its result, among zeros.
fn result_part(line: &mut Line) -> Option<Part> {
    let is_padded = line.modifiers.remove("dst_unused").is_none_or(|rest| rest == "UNUSED_PAD");
    line.modifiers.remove("dst_sel").map_or(Some(Part::WHOLE), Part::parse).filter(|_| is_padded)
}

fn placed(value: u32, part: Part) -> u32 {
    (value & u32::MAX >> (32 - part.bits)) << part.shift
}
