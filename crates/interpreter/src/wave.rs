//! The registers of 64 lanes.

use crate::POISON;
use crate::operand::{EXEC, Operand, Part, Place, REGISTERS, SCALARS};
use crate::waits::Waits;
use std::array::from_fn;

pub const LANES: usize = 64;
pub type Lanes<T = u32> = [T; LANES];

pub struct Wave {
    /// Among those of its cube.
    pub index: usize,
    /// The index of the next instruction.
    pub next: usize,
    pub scc: bool,
    pub waits: Waits,
    /// `[lanes, words]`, for what is spilled.
    pub private: Vec<u32>,
    scalars: [u32; SCALARS],
    vectors: Vec<Lanes>,
}

impl Wave {
    pub fn new(index: usize, private_bytes: usize) -> Self {
        Self {
            index,
            next: 0,
            scc: false,
            waits: Waits::new(),
            private: vec![POISON; LANES * private_bytes.div_ceil(4)],
            scalars: [POISON; SCALARS],
            vectors: vec![[POISON; LANES]; REGISTERS - SCALARS],
        }
    }

    pub fn exec(&self) -> u64 {
        self.scalar(&Operand::pair(EXEC))
    }

    pub fn active(&self) -> impl Iterator<Item = usize> + use<> {
        let exec = self.exec();
        (0..LANES).filter(move |lane| exec >> lane & 1 == 1)
    }

    /// One or two scalar registers, or a constant with its sign extended.
    pub fn scalar(&self, operand: &Operand) -> u64 {
        match operand.place {
            Place::Registers { first, count: 1 } => self.scalars[first].into(),
            Place::Registers { first, .. } => {
                u64::from(self.scalars[first]) | u64::from(self.scalars[first + 1]) << 32
            }
            Place::Integer(value) => value as u64,
            Place::Float(value) if operand.sign == 1 << 15 => {
                half::f16::from_f32(value).to_bits().into()
            }
            Place::Float(value) => value.to_bits().into(),
            Place::Off => 0,
        }
    }

    pub fn set_scalar(&mut self, operand: &Operand, value: u64) {
        for (register, word) in operand.registers().zip([value as u32, (value >> 32) as u32]) {
            self.scalars[register] = word;
        }
    }

    pub fn scalars(&mut self) -> &mut [u32] {
        &mut self.scalars
    }

    /// One of an operand's vector registers, whatever lanes are active.
    pub fn register(&mut self, operand: &Operand, word: usize) -> &mut Lanes {
        &mut self.vectors[operand.registers().start + word - SCALARS]
    }

    /// A word of an operand in each lane, with no modifier.
    #[inline]
    pub fn word(&self, operand: &Operand, word: usize) -> Lanes {
        match operand.place {
            Place::Registers { first, .. } if first >= SCALARS => {
                self.vectors[first + word - SCALARS]
            }
            _ => [(self.scalar(operand) >> (32 * word.min(1))) as u32; LANES],
        }
    }

    /// Its first word, with them.
    #[inline]
    pub fn read(&self, operand: &Operand) -> Lanes {
        let mut lanes = self.word(operand, 0);
        if operand.part != Part::WHOLE {
            let spare = 32 - operand.part.bits;
            for lane in &mut lanes {
                let high = *lane >> operand.part.shift << spare;
                *lane =
                    if operand.is_signed { (high as i32 >> spare) as u32 } else { high >> spare };
            }
        }
        if operand.is_absolute || operand.is_negated {
            let [clear, flip] = [operand.is_absolute, operand.is_negated]
                .map(|is_set| operand.sign * u32::from(is_set));
            lanes.iter_mut().for_each(|lane| *lane = (*lane & !clear) ^ flip);
        }
        lanes
    }

    pub fn read_wide(&self, operand: &Operand) -> Lanes<u64> {
        let [low, high] = [0, 1].map(|word| self.word(operand, word));
        from_fn(|lane| u64::from(low[lane]) | u64::from(high[lane]) << 32)
    }

    /// In the active lanes.
    #[inline]
    pub fn write(&mut self, operand: &Operand, word: usize, values: &Lanes) {
        if self.exec() == u64::MAX {
            *self.register(operand, word) = *values;
        } else {
            let (active, register) = (self.active(), self.register(operand, word));
            active.for_each(|lane| register[lane] = values[lane]);
        }
    }

    pub fn write_wide(&mut self, operand: &Operand, values: &Lanes<u64>) {
        self.write(operand, 0, &values.map(|value| value as u32));
        self.write(operand, 1, &values.map(|value| (value >> 32) as u32));
    }

    /// A bit for each lane, which is zero where it is not active.
    pub fn write_mask(&mut self, operand: &Operand, is_set: impl Fn(usize) -> bool) {
        let mask = (0..LANES).fold(0, |mask, lane| mask | u64::from(is_set(lane)) << lane);
        self.set_scalar(operand, mask & self.exec());
    }
}
