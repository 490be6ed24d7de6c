//! Vector instructions with a carry, or with 64 bits.

use super::{Effect, on_registers};
use crate::listing::Line;
use crate::operand::{Operand, Place};
use crate::wave::Lanes;
use std::array::from_fn;

pub fn decode(line: &Line) -> Option<Effect> {
    match line.name.strip_prefix("v_")? {
        "add_co_u32" | "addc_co_u32" => carrying(line, |a, b, carry| a + b + carry),
        "sub_co_u32" | "subb_co_u32" => carrying(line, |a, b, borrow| a.wrapping_sub(b + borrow)),
        "subrev_co_u32" | "subbrev_co_u32" => {
            carrying(line, |a, b, borrow| b.wrapping_sub(a + borrow))
        }
        "mov_b64" => {
            let [to, a] = line.operands()?;
            on_registers(move |wave| wave.write_wide(&to, &wave.read_wide(&a)))
        }
        "lshlrev_b64" => shift(line, u64::wrapping_shl),
        "lshrrev_b64" => shift(line, u64::wrapping_shr),
        "lshl_add_u64" => {
            let [to, a, shift, b] = line.operands()?;
            on_registers(move |wave| {
                let (a, shift, b) = (wave.read_wide(&a), wave.read(&shift), wave.read_wide(&b));
                wave.write_wide(
                    &to,
                    &from_fn(|lane| (a[lane] << (shift[lane] % 8)).wrapping_add(b[lane])),
                );
            })
        }
        "mad_u64_u32" => {
            let [to, carries, a, b, c] = line.operands()?;
            on_registers(move |wave| {
                let (a, b, c) = (wave.read(&a), wave.read(&b), wave.read_wide(&c));
                let sums: Lanes<_> = from_fn(|lane| {
                    (u64::from(a[lane]) * u64::from(b[lane])).overflowing_add(c[lane])
                });
                wave.write_wide(&to, &sums.map(|(sum, _)| sum));
                wave.write_mask(&carries, |lane| sums[lane].1);
            })
        }
        // `v_div_fixup_f32` says why nothing is scaled.
        "div_scale_f32" => {
            let [to, scaled, a, _, _] = line.operands()?;
            on_registers(move |wave| {
                wave.write(&to, 0, &wave.read(&a));
                wave.write_mask(&scaled, |_| false);
            })
        }
        _ => None,
    }
}

fn carrying(line: &Line, function: fn(u64, u64, u64) -> u64) -> Option<Effect> {
    let &[to, carries, a, b] = line.operands.first_chunk()?;
    let carried = line.operands.get(4).copied().unwrap_or(Operand::at(Place::Off));
    on_registers(move |wave| {
        let (a, b, carried) = (wave.read(&a), wave.read(&b), wave.scalar(&carried));
        let results: Lanes<u64> =
            from_fn(|lane| function(a[lane].into(), b[lane].into(), carried >> lane & 1));
        wave.write(&to, 0, &results.map(|result| result as u32));
        wave.write_mask(&carries, |lane| results[lane] >> 32 != 0);
    })
}

fn shift(line: &Line, function: fn(u64, u32) -> u64) -> Option<Effect> {
    let [to, shift, a] = line.operands()?;
    on_registers(move |wave| {
        let (a, shift) = (wave.read_wide(&a), wave.read(&shift));
        wave.write_wide(&to, &from_fn(|lane| function(a[lane], shift[lane])));
    })
}
