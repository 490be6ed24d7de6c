//! A stand-in for the HIP library, which interprets the code objects of AMD's MI200, MI300 and MI355.
//!
//! CubeCL loads it in place of ROCm's, so the kernels are compiled, given their arguments and launched just as on a
//! card. LLVM's disassembler decodes them. It is a tool for tests, and says nothing of speed.
//!
//! A launch fails on an instruction that is not known here, a register that is used before its `s_waitcnt`, an access
//! out of bounds, or two waves that race for a word of LDS. The wait states that `s_nop` provides are not checked.

mod fault;
mod hip;
mod isa;
mod kernel;
mod lds;
mod listing;
mod memory;
mod operand;
mod waits;
mod wave;

/// A card that the library claims to have.
#[derive(Clone, Copy, Debug)]
pub struct Card {
    /// Such as `gfx942`.
    pub architecture: &'static str,
    name: &'static str,
    /// What a code object for it has in the low byte of its ELF flags.
    machine: u8,
    compute_units: i32,
    lds_bytes: usize,
}

/// The devices, by index.
pub const CARDS: [Card; 3] = [
    Card {
        architecture: "gfx942",
        name: "AMD Instinct MI300X",
        machine: 0x4c,
        compute_units: 304,
        lds_bytes: 64 << 10,
    },
    Card {
        architecture: "gfx950",
        name: "AMD Instinct MI355X",
        machine: 0x4f,
        compute_units: 256,
        lds_bytes: 160 << 10,
    },
    Card {
        architecture: "gfx90a",
        name: "AMD Instinct MI210",
        machine: 0x3f,
        compute_units: 104,
        lds_bytes: 64 << 10,
    },
];

/// The program that decodes a code object. It is looked for on the `PATH`.
pub const DISASSEMBLER: &str = "llvm-objdump-22";

/// What registers and memory hold before they are written: a NaN in every float type, and an address out of bounds.
const POISON: u32 = 0x7fc0_7fc0;
