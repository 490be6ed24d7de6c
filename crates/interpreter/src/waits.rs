//! Which registers a load may not have reached yet.
//!
//! A load takes effect at once here. On a card it is only sure to have after an `s_waitcnt`, so until then its registers
//! are out of reach.

use crate::fault::Fault;
use crate::operand::REGISTERS;
use std::ops::Range;

/// The first two end their accesses in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    Memory,
    Lds,
    Scalar,
}

pub struct Waits {
    issued: [u32; 3],
    ended: [u32; 3],
    /// For each register, the last access that loads it, by its number in its queue.
    loads: Vec<(Queue, u32)>,
}

impl Waits {
    pub fn new() -> Self {
        Self { issued: [0; 3], ended: [0; 3], loads: vec![(Queue::Memory, 0); REGISTERS] }
    }

    /// A store has no `registers`.
    pub fn issue(&mut self, queue: Queue, registers: Range<usize>) -> Result<(), Fault> {
        self.issued[queue as usize] += 1;
        for register in registers {
            if self.loads[register].0 != queue || queue == Queue::Scalar {
                self.check(register..register + 1)?;
            }
            self.loads[register] = (queue, self.issued[queue as usize]);
        }
        Ok(())
    }

    /// Until no more than `pending` accesses are left.
    pub fn wait(&mut self, queue: Queue, pending: u32) {
        if queue != Queue::Scalar || pending == 0 {
            let index = queue as usize;
            self.ended[index] = self.ended[index].max(self.issued[index].saturating_sub(pending));
        }
    }

    #[inline]
    pub fn check(&self, registers: Range<usize>) -> Result<(), Fault> {
        match self.loads[registers].iter().all(|&(queue, load)| load <= self.ended[queue as usize])
        {
            true => Ok(()),
            false => Err(Fault::NotWaitedFor),
        }
    }
}
