//! A card's memory.

use crate::POISON;
use crate::fault::Fault;
use std::ops::Range;

/// An address is `[card, allocation, offset]`.
const OFFSET_BITS: u32 = 36;
const CARD_SHIFT: u32 = 60;
/// Every allocation crosses a multiple of 4 GiB early on, so that a lost carry shows.
const FIRST_OFFSET: u64 = (1 << 32) - 1024;

pub struct Memory {
    card: usize,
    /// No address is used twice, so a freed one is out of bounds for good.
    allocations: Vec<Vec<u8>>,
}

pub fn card_of(address: u64) -> usize {
    (address >> CARD_SHIFT) as usize
}

impl Memory {
    pub const fn new(card: usize) -> Self {
        Self { card, allocations: Vec::new() }
    }

    pub fn allocate(&mut self, bytes: usize) -> u64 {
        let mut poisoned = POISON.to_le_bytes().repeat(bytes.div_ceil(4));
        poisoned.truncate(bytes);
        self.hold(poisoned)
    }

    pub fn hold(&mut self, bytes: Vec<u8>) -> u64 {
        self.allocations.push(bytes);
        (self.card as u64) << CARD_SHIFT
            | (self.allocations.len() as u64) << OFFSET_BITS
            | FIRST_OFFSET
    }

    pub fn free(&mut self, address: u64) -> Result<(), Fault> {
        let (allocation, _) = self.find(address, 0)?;
        self.allocations[allocation] = Vec::new();
        Ok(())
    }

    #[inline]
    pub fn bytes(&mut self, address: u64, bytes: usize) -> Result<&mut [u8], Fault> {
        let (allocation, range) = self.find(address, bytes)?;
        Ok(&mut self.allocations[allocation][range])
    }

    #[inline]
    fn find(&self, address: u64, bytes: usize) -> Result<(usize, Range<usize>), Fault> {
        let within = address ^ (self.card as u64) << CARD_SHIFT;
        let allocation = ((within >> OFFSET_BITS) as usize).wrapping_sub(1);
        let start =
            (within % (1 << OFFSET_BITS)).checked_sub(FIRST_OFFSET).map(|start| start as usize);
        match (self.allocations.get(allocation), start) {
            (Some(held), Some(start)) if start + bytes <= held.len() => {
                Ok((allocation, start..start + bytes))
            }
            _ => Err(Fault::OutOfBounds { space: "every allocation", address, bytes }),
        }
    }
}
