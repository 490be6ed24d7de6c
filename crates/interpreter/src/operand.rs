//! An instruction's operands, as LLVM prints them.

use std::ops::Range;

/// One numbering has all registers: the scalar ones, the vector ones, and then the accumulators.
pub const SCALARS: usize = 128;
pub const VECTORS: usize = 256;
pub const REGISTERS: usize = SCALARS + 2 * VECTORS;
pub const VCC: usize = 106;
pub const EXEC: usize = 126;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    Registers {
        first: usize,
        count: usize,
    },
    Integer(i64),
    /// Its bits depend on the instruction's type.
    Float(f32),
    Off,
}

/// Some bits of a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Part {
    pub shift: u32,
    pub bits: u32,
}

impl Part {
    pub const WHOLE: Self = Self { shift: 0, bits: 32 };

    pub fn parse(name: &str) -> Option<Self> {
        let (bits, index) = match name.split_once('_') {
            Some(("BYTE", index)) => (8, index),
            Some(("WORD", index)) => (16, index),
            _ => return (name == "DWORD").then_some(Self::WHOLE),
        };
        Some(Self { shift: bits * index.parse::<u32>().ok()?, bits })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub place: Place,
    pub part: Part,
    pub is_signed: bool,
    pub is_absolute: bool,
    pub is_negated: bool,
    /// The bit that those two act on, which is lower for a 16-bit float.
    pub sign: u32,
}

impl Operand {
    pub const fn at(place: Place) -> Self {
        Self {
            place,
            part: Part::WHOLE,
            is_signed: false,
            is_absolute: false,
            is_negated: false,
            sign: 1 << 31,
        }
    }

    pub const fn pair(first: usize) -> Self {
        Self::at(Place::Registers { first, count: 2 })
    }

    pub fn parse(text: &str) -> Option<Self> {
        let inside = |start, end| text.strip_prefix(start)?.strip_suffix(end);
        if let Some(place) = Place::parse(text) {
            Some(Self::at(place))
        } else if let Some(rest) = inside("neg(", ")").or(inside("-", "")) {
            Some(Self { is_negated: true, ..Self::parse(rest)? })
        } else if let Some(rest) = inside("lit(", ")") {
            Self::parse(rest)
        } else if let Some(rest) = inside("|", "|") {
            Some(Self { is_absolute: true, ..Self::parse(rest)? })
        } else {
            Some(Self { is_signed: true, ..Self::parse(inside("sext(", ")")?)? })
        }
    }

    pub fn registers(&self) -> Range<usize> {
        match self.place {
            Place::Registers { first, count } => first..first + count,
            _ => 0..0,
        }
    }
}

impl Place {
    fn parse(text: &str) -> Option<Self> {
        let registers = |first, count| Some(Self::Registers { first, count });
        match text {
            "off" => return Some(Self::Off),
            "vcc" => return registers(VCC, 2),
            "vcc_lo" => return registers(VCC, 1),
            "vcc_hi" => return registers(VCC + 1, 1),
            "exec" => return registers(EXEC, 2),
            "exec_lo" => return registers(EXEC, 1),
            "exec_hi" => return registers(EXEC + 1, 1),
            _ => {}
        }
        let (kind, numbers) = text.split_at_checked(1)?;
        let file = match kind {
            "s" => 0,
            "v" => SCALARS,
            "a" => SCALARS + VECTORS,
            _ if text.contains('.') => return text.parse().ok().map(Self::Float),
            _ => return integer(text).map(Self::Integer),
        };
        let numbers = numbers.trim_matches(['[', ']']);
        let (first, last) = numbers.split_once(':').unwrap_or((numbers, numbers));
        let (first, last): (usize, usize) = (first.parse().ok()?, last.parse().ok()?);
        registers(file + first, last + 1 - first)
    }
}

pub fn integer(text: &str) -> Option<i64> {
    match text.split_once("0x") {
        Some(("", digits)) => u64::from_str_radix(digits, 16).ok().map(|bits| bits as i64),
        Some(("-", digits)) => i64::from_str_radix(digits, 16).ok().map(|size| -size),
        _ => text.parse().ok(),
    }
}
