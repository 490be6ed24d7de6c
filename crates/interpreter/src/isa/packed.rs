//! Instructions that choose a half of each source.

use super::{Effect, on_registers};
use crate::listing::Line;
use crate::operand::{Operand, Part};
use crate::wave::Lanes;
use half::f16;
use std::array::from_fn;

pub fn decode(line: &mut Line) -> Option<Effect> {
    match line.name.strip_prefix("v_")? {
        "pk_add_f32" => two_floats(line, |[a, b]| a + b),
        "pk_mul_f32" => two_floats(line, |[a, b]| a * b),
        "pk_fma_f32" => two_floats(line, |[a, b, c]| a.mul_add(b, c)),
        "pk_mov_b32" => {
            let ([to, a, b], words) = (line.operands()?, line.bits("op_sel", false));
            line.flag("op_sel_hi");
            on_registers(move |wave| {
                let (low, high) = (wave.word(&a, words[0].into()), wave.word(&b, words[1].into()));
                wave.write(&to, 0, &low);
                wave.write(&to, 1, &high);
            })
        }
        "fma_mix_f32" => mixed(line, |result, _| result.to_bits()),
        "fma_mixlo_f16" => mixed(line, |result, old| {
            old & 0xffff_0000 | u32::from(f16::from_f32(result).to_bits())
        }),
        "fma_mixhi_f16" => mixed(line, |result, old| {
            old & 0xffff | u32::from(f16::from_f32(result).to_bits()) << 16
        }),
        _ => None,
    }
}

fn two_floats<const N: usize>(
    line: &mut Line,
    function: impl Fn([f32; N]) -> f32 + Send + Sync + 'static,
) -> Option<Effect> {
    let halves = [
        (line.bits("op_sel", false), line.bits("neg_lo", false)),
        (line.bits("op_sel_hi", true), line.bits("neg_hi", false)),
    ];
    let (&to, sources) = line.operands.split_first()?;
    let sources: [Operand; N] = sources.try_into().ok()?;
    on_registers(move |wave| {
        let results = halves.map(|(words, negated)| -> Lanes {
            let sources: [Lanes; N] =
                from_fn(|index| wave.word(&sources[index], words[index].into()));
            let source = |index: usize, lane: usize| {
                f32::from_bits(sources[index][lane] ^ u32::from(negated[index]) << 31)
            };
            from_fn(|lane| function(from_fn(|index| source(index, lane))).to_bits())
        });
        wave.write(&to, 0, &results[0]);
        wave.write(&to, 1, &results[1]);
    })
}

/// A multiply-add in f32, of which each source may be either f16 of its register.
fn mixed(line: &mut Line, store: fn(f32, u32) -> u32) -> Option<Effect> {
    let (is_high, is_half) = (line.bits("op_sel", false), line.bits("op_sel_hi", false));
    let [to, mut sources @ ..] = line.operands::<4>()?;
    for (index, source) in sources.iter_mut().enumerate() {
        (source.part, source.sign) = match is_half[index] {
            true => (Part { shift: 16 * u32::from(is_high[index]), bits: 16 }, 1 << 15),
            false => (Part::WHOLE, 1 << 31),
        };
    }
    on_registers(move |wave| {
        let widen = |index: usize, bits| {
            if is_half[index] { f16::from_bits(bits as u16).to_f32() } else { f32::from_bits(bits) }
        };
        let [a, b, c] = from_fn(|index| wave.read(&sources[index]).map(|bits| widen(index, bits)));
        let old = wave.word(&to, 0);
        wave.write(&to, 0, &from_fn(|lane| store(a[lane].mul_add(b[lane], c[lane]), old[lane])));
    })
}
