//! What each instruction does. Only those that the kernels have are known.

mod access;
mod across_lanes;
mod compare;
mod control;
mod lanewise;
mod packed;
mod scalar;
mod wide;

use crate::Card;
use crate::fault::Fault;
use crate::lds::Lds;
use crate::listing::Line;
use crate::memory::Memory;
use crate::operand::{Operand, Part};
use crate::wave::Wave;
use std::ops::Range;

pub enum Flow {
    Next,
    Jump(u64),
    Barrier,
    End,
}

/// What a wave shares with others.
pub struct Shared<'a> {
    pub memory: &'a mut Memory,
    pub lds: Lds,
}

type Effect = Box<dyn Fn(&mut Wave, &mut Shared) -> Result<Flow, Fault> + Send + Sync>;

pub struct Instruction {
    pub text: String,
    /// Registers that no load may be pending for.
    uses: Vec<Range<usize>>,
    effect: Effect,
}

impl Instruction {
    /// None if the instruction, or one of its modifiers, is not known.
    pub fn decode(mut line: Line, card: &Card) -> Option<Self> {
        select_parts(&mut line)?;
        let effect = match line.name.split('_').next()? {
            "s" => control::decode(&mut line)
                .or_else(|| access::decode(&mut line))
                .or_else(|| scalar::decode(&line)),
            "v" => lanewise::decode(&mut line)
                .or_else(|| compare::decode(&line))
                .or_else(|| wide::decode(&line))
                .or_else(|| packed::decode(&mut line))
                .or_else(|| across_lanes::decode(&line, card)),
            _ => access::decode(&mut line),
        }?;
        // A load looks after its own destination, which an earlier load of the same queue may share.
        let is_load =
            ["_load_", "ds_read", "ds_bpermute"].iter().any(|kind| line.name.contains(kind));
        let uses = line.operands.iter().skip(is_load.into()).map(Operand::registers).collect();
        line.modifiers.is_empty().then(|| Self { text: line.text.to_owned(), uses, effect })
    }

    #[inline]
    pub fn run(&self, wave: &mut Wave, shared: &mut Shared) -> Result<Flow, Fault> {
        self.uses.iter().try_for_each(|registers| wave.waits.check(registers.clone()))?;
        (self.effect)(wave, shared)
    }
}

/// Gives the sources of an SDWA instruction their parts, and those of a 16-bit one their sign.
fn select_parts(line: &mut Line) -> Option<()> {
    let first = if line.name.contains("_co_") { 2 } else { 1 };
    for (index, key) in ["src0_sel", "src1_sel"].into_iter().enumerate() {
        if let Some(name) = line.modifiers.remove(key) {
            line.operands.get_mut(first + index)?.part = Part::parse(name)?;
        }
    }
    if line.name.ends_with("f16") && !line.name.contains("mfma") {
        line.operands.iter_mut().for_each(|operand| operand.sign = 1 << 15);
    }
    Some(())
}

/// The effect of an instruction that only changes registers.
fn on_registers(effect: impl Fn(&mut Wave) + Send + Sync + 'static) -> Option<Effect> {
    Some(Box::new(move |wave, _| {
        effect(wave);
        Ok(Flow::Next)
    }))
}
