//! Why a call fails.

#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("unknown instruction: {0}")]
    Unknown(String),
    #[error("a register is used before the s_waitcnt of its load")]
    NotWaitedFor,
    #[error("{bytes} bytes at {address:#x} are out of bounds of {space}")]
    OutOfBounds { space: &'static str, address: u64, bytes: usize },
    #[error(
        "two waves use the word at {address:#x} of LDS with no barrier between, and one writes it"
    )]
    Race { address: usize },
    #[error("{0}")]
    Invalid(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("{kernel}, at `{instruction}`: {fault}")]
    At { kernel: String, instruction: String, fault: Box<Fault> },
}

pub fn require(holds: bool, otherwise: &str) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(Fault::Invalid(otherwise.to_owned())) }
}
