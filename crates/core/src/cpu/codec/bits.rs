//! Fields of any width, packed lowest bit first.

/// Writes into bytes that start as zeros.
pub(super) struct Writer<'a> {
    bytes: &'a mut [u8],
    at: usize,
}

impl<'a> Writer<'a> {
    pub fn new(bytes: &'a mut [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    /// Up to 24 bits.
    pub fn put(&mut self, value: u32, bits: usize) {
        let shifted = (value << (self.at % 8)).to_le_bytes();
        self.bytes[self.at / 8..].iter_mut().zip(shifted).for_each(|(byte, part)| *byte |= part);
        self.at += bits;
    }
}

pub(super) struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    /// Up to 24 bits.
    pub fn take(&mut self, bits: usize) -> u32 {
        let mut word = [0; 4];
        word.iter_mut().zip(&self.bytes[self.at / 8..]).for_each(|(to, from)| *to = *from);
        let value = (u32::from_le_bytes(word) >> (self.at % 8)) % (1 << bits);
        self.at += bits;
        value
    }
}
