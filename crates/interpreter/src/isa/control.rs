//! Branches, barriers and waits.

use super::{Effect, Flow, on_registers};
use crate::listing::Line;
use crate::operand::{Operand, Place, VCC};
use crate::waits::Queue;
use crate::wave::Wave;

pub fn decode(line: &mut Line) -> Option<Effect> {
    let is_taken: fn(&Wave) -> bool = match line.name {
        "s_endpgm" => return Some(Box::new(|_, _| Ok(Flow::End))),
        "s_barrier" => return Some(Box::new(|_, _| Ok(Flow::Barrier))),
        "s_nop" => return on_registers(|_| ()),
        "s_waitcnt" => return wait(line),
        // A branch of over 128 KiB is made of these two.
        "s_getpc_b64" => {
            let ([to], next) = (line.operands()?, line.end);
            return on_registers(move |wave| wave.set_scalar(&to, next));
        }
        "s_setpc_b64" => {
            let [target] = line.operands()?;
            return Some(Box::new(move |wave, _| Ok(Flow::Jump(wave.scalar(&target)))));
        }
        "s_branch" => |_| true,
        "s_cbranch_scc0" => |wave| !wave.scc,
        "s_cbranch_scc1" => |wave| wave.scc,
        "s_cbranch_vccz" => |wave| wave.scalar(&Operand::pair(VCC)) == 0,
        "s_cbranch_vccnz" => |wave| wave.scalar(&Operand::pair(VCC)) != 0,
        "s_cbranch_execz" => |wave| wave.exec() == 0,
        "s_cbranch_execnz" => |wave| wave.exec() != 0,
        _ => return None,
    };
    let [Operand { place: Place::Integer(words), .. }] = line.operands()? else { return None };
    let target = line.end.wrapping_add_signed(4 * i64::from(words as i16));
    Some(Box::new(move |wave, _| Ok(if is_taken(wave) { Flow::Jump(target) } else { Flow::Next })))
}

fn wait(line: &mut Line) -> Option<Effect> {
    let [memory, others, _] = ["vmcnt", "lgkmcnt", "expcnt"].map(|counter| line.number(counter));
    on_registers(move |wave| {
        for (queue, pending) in
            [(Queue::Memory, memory), (Queue::Lds, others), (Queue::Scalar, others)]
        {
            pending.into_iter().for_each(|pending| wave.waits.wait(queue, pending as u32));
        }
    })
}
