//! Loads and stores: global, private, scalar and of LDS.

use super::{Effect, Flow, on_registers};
use crate::fault::Fault;
use crate::listing::Line;
use crate::operand::{Operand, Place};
use crate::waits::Queue;
use crate::wave::{LANES, Lanes, Wave};
use std::array::from_fn;

pub fn decode(line: &mut Line) -> Option<Effect> {
    // There are no caches here.
    for hint in ["sc0", "sc1", "nt", "glc", "slc"] {
        line.flag(hint);
    }
    match *line.name.splitn(3, '_').collect::<Vec<_>>() {
        ["buffer", "wbl2" | "inv" | "invl2" | "wbinvl1", ..] => on_registers(|_| ()),
        ["s", "load", _] => scalar_load(line),
        ["global", "load", size] => global_load(line, size),
        ["global", "store", size] => global_store(line, size),
        ["scratch", "load", size] if size.starts_with("dword") => private(line, true),
        ["scratch", "store", size] if size.starts_with("dword") => private(line, false),
        ["global", "atomic", "add"] => global_add(line),
        ["ds", "bpermute", "b32"] => permute(line),
        ["ds", "max", "u32"] => lds_max(line),
        ["ds", kind, "b32" | "b64" | "b96" | "b128"] => lds(line, kind),
        _ => None,
    }
}

fn scalar_load(line: &mut Line) -> Option<Effect> {
    let ([to, base, offset], more) = (line.operands()?, line.number("offset").unwrap_or(0));
    Some(Box::new(move |wave, shared| {
        let address =
            wave.scalar(&base).wrapping_add(wave.scalar(&offset)).wrapping_add_signed(more) & !3;
        let words = shared.memory.bytes(address, 4 * to.registers().len())?.as_chunks().0;
        for (register, &word) in to.registers().zip(words) {
            wave.scalars()[register] = u32::from_le_bytes(word);
        }
        wave.waits.issue(Queue::Scalar, to.registers()).map(|()| Flow::Next)
    }))
}

/// From a 64-bit address in each lane, or a scalar one and 32 bits in each.
fn addresses(wave: &Wave, own: &Operand, base: &Operand, offset: i64) -> Lanes<u64> {
    let own =
        if base.place == Place::Off { wave.read_wide(own) } else { wave.read(own).map(u64::from) };
    own.map(|own| own.wrapping_add(wave.scalar(base)).wrapping_add_signed(offset))
}

fn global_load(line: &mut Line, size: &str) -> Option<Effect> {
    let ([to, own, base], offset) = (line.operands()?, line.number("offset").unwrap_or(0));
    let bytes = match size {
        "ubyte" => 1,
        "ushort" => 2,
        _ => size.starts_with("dword").then_some(4 * to.registers().len())?,
    };
    Some(Box::new(move |wave, shared| {
        let addresses = addresses(wave, &own, &base, offset);
        for lane in wave.active() {
            let mut loaded = [0; 16];
            loaded[..bytes].copy_from_slice(shared.memory.bytes(addresses[lane], bytes)?);
            for (word, &value) in loaded.as_chunks().0.iter().enumerate().take(bytes.div_ceil(4)) {
                wave.register(&to, word)[lane] = u32::from_le_bytes(value);
            }
        }
        wave.waits.issue(Queue::Memory, to.registers()).map(|()| Flow::Next)
    }))
}

fn global_store(line: &mut Line, size: &str) -> Option<Effect> {
    let ([own, from, base], offset) = (line.operands()?, line.number("offset").unwrap_or(0));
    let (first, bytes) = match size {
        "byte" => (0, 1),
        "short" => (0, 2),
        "short_d16_hi" => (2, 2),
        _ => (0, size.starts_with("dword").then_some(4 * from.registers().len())?),
    };
    Some(Box::new(move |wave, shared| {
        let addresses = addresses(wave, &own, &base, offset);
        for lane in wave.active() {
            for (word, to) in shared.memory.bytes(addresses[lane], bytes)?.chunks_mut(4).enumerate()
            {
                to.copy_from_slice(
                    &wave.register(&from, word)[lane].to_le_bytes()[first..][..to.len()],
                );
            }
        }
        wave.waits.issue(Queue::Memory, 0..0).map(|()| Flow::Next)
    }))
}

/// The form that returns what was there.
fn global_add(line: &mut Line) -> Option<Effect> {
    let ([to, own, from, base], offset) = (line.operands()?, line.number("offset").unwrap_or(0));
    Some(Box::new(move |wave, shared| {
        let (addresses, added) = (addresses(wave, &own, &base, offset), wave.read(&from));
        for lane in wave.active() {
            let word = &mut shared.memory.bytes(addresses[lane], 4)?.as_chunks_mut().0[0];
            let before = u32::from_le_bytes(*word);
            *word = before.wrapping_add(added[lane]).to_le_bytes();
            wave.register(&to, 0)[lane] = before;
        }
        wave.waits.issue(Queue::Memory, to.registers()).map(|()| Flow::Next)
    }))
}

fn private(line: &mut Line, is_load: bool) -> Option<Effect> {
    let ([first, second, base], offset) = (line.operands()?, line.number("offset").unwrap_or(0));
    let (data, own) = if is_load { (first, second) } else { (second, first) };
    Some(Box::new(move |wave, _| {
        let (own, words, count) =
            (wave.read(&own), wave.private.len() / LANES, data.registers().len());
        for lane in wave.active() {
            let address = own[lane]
                .wrapping_add(wave.scalar(&base) as u32)
                .wrapping_add(offset as u32) as usize;
            if !address.is_multiple_of(4) || address / 4 + count > words {
                return Err(Fault::OutOfBounds {
                    space: "private memory",
                    address: address as u64,
                    bytes: 4 * count,
                });
            }
            for word in 0..count {
                let at = lane * words + address / 4 + word;
                match is_load {
                    true => wave.register(&data, word)[lane] = wave.private[at],
                    false => wave.private[at] = wave.register(&data, word)[lane],
                }
            }
        }
        wave.waits
            .issue(Queue::Memory, if is_load { data.registers() } else { 0..0 })
            .map(|()| Flow::Next)
    }))
}

/// A lane that is off gives zero.
fn permute(line: &mut Line) -> Option<Effect> {
    let ([to, address, from], offset) =
        (line.operands()?, line.number("offset").unwrap_or(0) as u32);
    Some(Box::new(move |wave, _| {
        let (address, values, exec) = (wave.read(&address), wave.read(&from), wave.exec());
        let source = |lane: usize| address[lane].wrapping_add(offset) as usize / 4 % LANES;
        wave.write(
            &to,
            0,
            &from_fn(|lane| values[source(lane)] * (exec >> source(lane) & 1) as u32),
        );
        wave.waits.issue(Queue::Lds, to.registers()).map(|()| Flow::Next)
    }))
}

fn lds_max(line: &mut Line) -> Option<Effect> {
    let ([address, from], offset) = (line.operands()?, line.number("offset").unwrap_or(0) as u32);
    Some(Box::new(move |wave, shared| {
        let (address, values) = (wave.read(&address), wave.read(&from));
        for lane in wave.active() {
            shared.lds.raise(address[lane].wrapping_add(offset), wave.index, values[lane])?;
        }
        wave.waits.issue(Queue::Lds, 0..0).map(|()| Flow::Next)
    }))
}

fn lds(line: &mut Line, kind: &str) -> Option<Effect> {
    let words = line.name.rsplit_once("_b")?.1.parse::<usize>().ok()? / 32;
    let (is_read, form) = kind
        .strip_prefix("read")
        .map(|form| (true, form))
        .or(kind.strip_prefix("write").map(|form| (false, form)))?;
    let mut offset = |name, unit: usize| line.number(name).unwrap_or(0) as usize * unit;
    let offsets = match form {
        "" => vec![offset("offset", 1)],
        "2" => vec![offset("offset0", 4 * words), offset("offset1", 4 * words)],
        "2st64" => vec![offset("offset0", 256 * words), offset("offset1", 256 * words)],
        _ => return None,
    };
    let operands = &line.operands;
    let (address, loaded) = if is_read {
        (*operands.get(1)?, operands[0].registers())
    } else {
        (*operands.first()?, 0..0)
    };
    // Each word's operand, its place in that, and its offset.
    let mut moves = Vec::new();
    for (index, offset) in offsets.into_iter().enumerate() {
        let (data, first) =
            if is_read { (operands[0], index * words) } else { (*operands.get(1 + index)?, 0) };
        moves.extend((0..words).map(|word| (data, first + word, (offset + 4 * word) as u32)));
    }
    Some(Box::new(move |wave, shared| {
        let (address, index) = (wave.read(&address), wave.index);
        for (data, word, offset) in &moves {
            let (active, register) = (wave.active(), wave.register(data, *word));
            for lane in active {
                let address = address[lane].wrapping_add(*offset);
                match is_read {
                    true => register[lane] = shared.lds.read(address, index)?,
                    false => shared.lds.write(address, index, register[lane])?,
                }
            }
        }
        wave.waits.issue(Queue::Lds, loaded.clone()).map(|()| Flow::Next)
    }))
}
