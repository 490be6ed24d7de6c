//! What LLVM's tools print of a code object.

use crate::DISASSEMBLER;
use crate::fault::{Fault, require};
use crate::operand::{Operand, integer};
use std::collections::HashMap;
use std::io::Write;
use std::process::Command;

const READER: &str = "llvm-readelf-22";

pub struct Listing {
    code: String,
    descriptor: String,
    metadata: String,
}

/// One instruction.
pub struct Line<'a> {
    pub text: &'a str,
    pub address: u64,
    /// That of the next.
    pub end: u64,
    /// Without its encoding's suffix.
    pub name: &'a str,
    pub operands: Vec<Operand>,
    /// Each is removed as it is understood, and none may be left.
    pub modifiers: HashMap<&'a str, &'a str>,
}

impl Listing {
    pub fn of(object: &[u8]) -> Result<Self, Fault> {
        let mut file = tempfile::NamedTempFile::new()?;
        file.write_all(object)?;
        let print = |tool: &str, options: &[&str]| {
            let output = Command::new(tool).args(options).arg(file.path()).output();
            let output =
                output.map_err(|error| Fault::Invalid(format!("cannot run {tool}: {error}")))?;
            require(output.status.success(), &String::from_utf8_lossy(&output.stderr))?;
            Ok::<_, Fault>(String::from_utf8_lossy(&output.stdout).into_owned())
        };
        Ok(Self {
            code: print(DISASSEMBLER, &["--disassemble"])?,
            descriptor: print(DISASSEMBLER, &["--disassemble-all", "--section=.rodata"])?,
            metadata: print(READER, &["--notes"])?,
        })
    }

    /// An object has one kernel, which starts with the first of these. Each is a line's text if it cannot be parsed.
    pub fn lines(&self) -> impl Iterator<Item = Result<Line<'_>, &str>> {
        let lines = self.code.lines().filter_map(|line| line.strip_prefix('\t')?.split_once("// "));
        lines.map(|(text, encoding)| Line::parse(text.trim(), encoding).ok_or(text.trim()))
    }

    /// A field of the kernel's descriptor, or zero if this card has none such.
    pub fn setting(&self, name: &str) -> usize {
        let value = |line: &str| {
            line.trim().strip_prefix(".amdhsa_")?.strip_prefix(name)?.trim().parse().ok()
        };
        self.descriptor.lines().find_map(value).unwrap_or(0)
    }

    /// Every value of a key of the metadata, in order.
    pub fn values<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a str> {
        let pairs = self
            .metadata
            .lines()
            .filter_map(|line| line.trim_start_matches([' ', '-']).split_once(':'));
        pairs.filter(move |(name, _)| *name == key).map(|(_, value)| value.trim())
    }
}

impl<'a> Line<'a> {
    fn parse(text: &'a str, encoding: &str) -> Option<Self> {
        let (address, words) = encoding.split_once(':')?;
        let address = u64::from_str_radix(address, 16).ok()?;
        let words = words.split_whitespace().take_while(|word| !word.starts_with('<')).count();

        let mut parts = text.split_whitespace().map(|part| part.trim_end_matches(','));
        let name = parts.next()?;
        let name = ["_e32", "_e64", "_sdwa"]
            .iter()
            .find_map(|suffix| name.strip_suffix(suffix))
            .unwrap_or(name);
        let (mut operands, mut modifiers) = (Vec::new(), HashMap::new());
        for part in parts {
            match Operand::parse(part) {
                Some(operand) => operands.push(operand),
                None => {
                    let (key, value) = part.split_once([':', '(']).unwrap_or((part, ""));
                    modifiers.insert(key, value.trim_end_matches(')'));
                }
            }
        }
        Some(Self { text, address, end: address + 4 * words as u64, name, operands, modifiers })
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.modifiers.remove(name).is_some()
    }

    pub fn number(&mut self, name: &str) -> Option<i64> {
        let number = integer(self.modifiers.get(name)?)?;
        self.flag(name).then_some(number)
    }

    /// A bit for each source, such as `op_sel:[0,1]`.
    pub fn bits(&mut self, name: &str, default: bool) -> [bool; 4] {
        let mut bits = [default; 4];
        let digits =
            self.modifiers.remove(name).unwrap_or_default().chars().filter(char::is_ascii_digit);
        bits.iter_mut().zip(digits).for_each(|(bit, digit)| *bit = digit == '1');
        bits
    }

    /// If it has just so many.
    pub fn operands<const N: usize>(&self) -> Option<[Operand; N]> {
        self.operands.as_slice().try_into().ok()
    }
}
