//! The scalar ALU.

use super::compare::integer_relation;
use super::{Effect, on_registers};
use crate::listing::Line;
use crate::operand::{EXEC, Operand, Place};

/// From two sources and SCC, the result and the new SCC.
type Function = fn(u64, u64, bool) -> (u64, bool);

pub fn decode(line: &Line) -> Option<Effect> {
    let (name, kind) = line.name.strip_prefix("s_")?.rsplit_once('_')?;
    let mut operands = line.operands.clone();
    if matches!(name, "movk" | "addk" | "mulk") || name.starts_with("cmpk") {
        let Place::Integer(value) = &mut operands[1].place else { return None };
        *value = if kind == "i32" { (*value as i16).into() } else { (*value as u16).into() };
    }
    let all = if kind.ends_with("64") { u64::MAX } else { u32::MAX.into() };

    if let Some(relation) = name.strip_prefix("cmp_").or(name.strip_prefix("cmpk_")) {
        let (holds, [a, b]) = (integer_relation(relation, kind)?, operands.try_into().ok()?);
        return on_registers(move |wave| wave.scc = holds(wave.scalar(&a), wave.scalar(&b)));
    }
    if let Some(bit) = name.strip_prefix("bitcmp").filter(|_| kind == "b32") {
        let (bit, [a, b]) = (bit.parse::<u64>().ok()?, operands.try_into().ok()?);
        return on_registers(move |wave| {
            wave.scc = wave.scalar(&a) >> (wave.scalar(&b) % 32) & 1 == bit
        });
    }
    if let Some(name) = name.strip_suffix("_saveexec") {
        let (function, [saved, source]) = (logic(name, kind)?, operands.try_into().ok()?);
        return on_registers(move |wave| {
            let (old, new) = (wave.exec(), function(wave.scalar(&source), wave.exec()));
            wave.set_scalar(&saved, old);
            wave.set_scalar(&Operand::pair(EXEC), new);
            wave.scc = new != 0;
        });
    }

    // With one source, the other is the destination, which is what the instructions that update it need.
    let (to, a, b) =
        (*operands.first()?, *operands.get(1)?, *operands.get(2).unwrap_or(&operands[0]));
    if let Some(function) = logic(name, kind) {
        return on_registers(move |wave| {
            let result = function(wave.scalar(&a) & all, wave.scalar(&b) & all) & all;
            wave.set_scalar(&to, result);
            wave.scc = result != 0;
        });
    }
    let function = arithmetic(name, kind)?;
    on_registers(move |wave| {
        let (result, scc) = function(wave.scalar(&a) & all, wave.scalar(&b) & all, wave.scc);
        wave.set_scalar(&to, result);
        wave.scc = scc;
    })
}

/// These set SCC if their result is not zero.
fn logic(name: &str, kind: &str) -> Option<fn(u64, u64) -> u64> {
    Some(match (name, kind) {
        ("and", _) => |a, b| a & b,
        ("or", _) => |a, b| a | b,
        ("xor", _) => |a, b| a ^ b,
        ("andn2", _) => |a, b| a & !b,
        ("orn2", _) => |a, b| a | !b,
        ("nand", _) => |a, b| !(a & b),
        ("nor", _) => |a, b| !(a | b),
        ("xnor", _) => |a, b| !(a ^ b),
        ("not", _) => |a, _| !a,
        ("bcnt1_i32", _) => |a, _| a.count_ones().into(),
        ("lshl", "b32") => |a, b| a << (b % 32),
        ("lshr", "b32") => |a, b| a >> (b % 32),
        ("ashr", "i32") => |a, b| (a as i32 >> (b % 32)) as u64,
        ("lshl", "b64") => |a, b| a << (b % 64),
        ("lshr", "b64") => |a, b| a >> (b % 64),
        ("bfe", "u32") => |a, b| a >> (b % 32) & ((1 << (b >> 16 & 0x7f).min(32)) - 1),
        _ => return None,
    })
}

fn arithmetic(name: &str, kind: &str) -> Option<Function> {
    fn carried(sum: u64) -> (u64, bool) {
        (sum, sum >> 32 != 0)
    }
    fn signed((result, overflows): (i32, bool)) -> (u64, bool) {
        (result as u64, overflows)
    }
    Some(match (name, kind) {
        ("mov" | "movk", _) => |a, _, scc| (a, scc),
        ("cselect", _) => |a, b, scc| (if scc { a } else { b }, scc),
        ("ff1_i32", _) => {
            |a, _, scc| (if a == 0 { u32::MAX } else { a.trailing_zeros() }.into(), scc)
        }
        ("brev", "b32") => |a, _, scc| ((a as u32).reverse_bits().into(), scc),
        ("bitset0", "b32") => |a, b, scc| (b & !(1 << (a % 32)), scc),
        ("bitset1", "b32") => |a, b, scc| (b | 1 << (a % 32), scc),
        ("add", "u32") => |a, b, _| carried(a + b),
        ("addc", "u32") => |a, b, scc| carried(a + b + u64::from(scc)),
        ("sub", "u32") => |a, b, _| carried(a.wrapping_sub(b)),
        ("subb", "u32") => |a, b, scc| carried(a.wrapping_sub(b + u64::from(scc))),
        ("add" | "addk", "i32") => |a, b, _| signed((a as i32).overflowing_add(b as i32)),
        ("sub", "i32") => |a, b, _| signed((a as i32).overflowing_sub(b as i32)),
        ("lshl1_add", "u32") => |a, b, _| carried((a << 1) + b),
        ("lshl2_add", "u32") => |a, b, _| carried((a << 2) + b),
        ("lshl3_add", "u32") => |a, b, _| carried((a << 3) + b),
        ("lshl4_add", "u32") => |a, b, _| carried((a << 4) + b),
        ("mul" | "mulk", "i32") => |a, b, scc| (a * b, scc),
        ("mul_hi", "u32") => |a, b, scc| ((a * b) >> 32, scc),
        ("min", "u32") => |a, b, _| (a.min(b), a < b),
        ("max", "u32") => |a, b, _| (a.max(b), a > b),
        ("min", "i32") => |a, b, _| ((a as i32).min(b as i32) as u64, (a as i32) < b as i32),
        ("max", "i32") => |a, b, _| ((a as i32).max(b as i32) as u64, a as i32 > b as i32),
        _ => return None,
    })
}
