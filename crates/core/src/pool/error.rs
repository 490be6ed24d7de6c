use super::SequenceId;

/// Why a pool refused a call. It is then as it was.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum PoolError {
    #[error(
        "the pool is full: {needed} more pages are needed, and its sequences leave {available}"
    )]
    Full { needed: usize, available: usize },
    #[error("the pool already has its most sequences, {most}")]
    Sequences { most: usize },
    #[error("{id:?} has been closed, or is another pool's")]
    UnknownSequence { id: SequenceId },
    #[error("{id:?} is named twice")]
    Repeated { id: SequenceId },
    #[error("a step needs at least one sequence, and at least one token for each")]
    NoTokens,
    #[error("a sequence has at most {} tokens", crate::MAX_TOKENS)]
    TooLong,
    #[error("expected a source under {sequences} for each of {sequences} sequences, got {given:?}")]
    Sources { sequences: usize, given: Vec<usize> },
    #[error(
        "cannot take back {given} tokens: the sequence, or its sliding window, has {most} to give"
    )]
    RollBack { given: usize, most: usize },
    #[error("expected the ids of the sequence's {expected} tokens, got {given}")]
    TokenIds { expected: usize, given: usize },
}
