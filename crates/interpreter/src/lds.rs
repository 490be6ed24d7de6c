//! A cube's shared memory, which notices races.

use crate::POISON;
use crate::fault::{Fault, require};

/// Sets of waves, a bit for each, that have used a word since the barrier.
#[derive(Clone, Copy, Default)]
struct Users {
    readers: u16,
    writers: u16,
    /// Of atomic maxima, which race only with the other two.
    raisers: u16,
}

pub struct Lds {
    words: Vec<u32>,
    users: Vec<Users>,
}

impl Lds {
    pub fn new(bytes: usize) -> Self {
        let words = bytes.div_ceil(4);
        Self { words: vec![POISON; words], users: vec![Users::default(); words] }
    }

    pub fn pass_barrier(&mut self) {
        self.users.fill(Users::default());
    }

    #[inline]
    pub fn read(&mut self, address: u32, wave: usize) -> Result<u32, Fault> {
        let word = self.word(address)?;
        let users = &mut self.users[word];
        users.readers |= 1 << wave;
        match (users.writers | users.raisers) & !(1 << wave) {
            0 => Ok(self.words[word]),
            _ => Err(Fault::Race { address: 4 * word }),
        }
    }

    #[inline]
    pub fn write(&mut self, address: u32, wave: usize, value: u32) -> Result<(), Fault> {
        let word = self.word(address)?;
        let users = &mut self.users[word];
        users.writers |= 1 << wave;
        self.words[word] = value;
        match (users.readers | users.writers | users.raisers) & !(1 << wave) {
            0 => Ok(()),
            _ => Err(Fault::Race { address: 4 * word }),
        }
    }

    pub fn raise(&mut self, address: u32, wave: usize, value: u32) -> Result<(), Fault> {
        let word = self.word(address)?;
        let users = &mut self.users[word];
        users.raisers |= 1 << wave;
        self.words[word] = self.words[word].max(value);
        match (users.readers | users.writers) & !(1 << wave) {
            0 => Ok(()),
            _ => Err(Fault::Race { address: 4 * word }),
        }
    }

    #[inline]
    fn word(&self, address: u32) -> Result<usize, Fault> {
        require(address.is_multiple_of(4), "an address in LDS is not of a whole word")?;
        match address as usize / 4 {
            word if word < self.words.len() => Ok(word),
            _ => Err(Fault::OutOfBounds { space: "LDS", address: address.into(), bytes: 4 }),
        }
    }
}
