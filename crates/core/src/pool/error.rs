use super::SequenceId;

/// Why a pool refused a call. It is then as it was.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum PoolError {
    /// The `needed` pages are more than the `available`, even with every prefix forgotten.
    #[error(
        "the pool is full: {needed} more pages are needed, and its sequences leave {available}"
    )]
    Full { needed: usize, available: usize },
    /// It has the `most` open sequences that it was made for.
    #[error("the pool already has its most sequences, {most}")]
    Sequences { most: usize },
    /// `id` is not open in this pool.
    #[error("{id:?} has been closed, or is another pool's")]
    UnknownSequence { id: SequenceId },
    /// One call has `id` twice.
    #[error("{id:?} is named twice")]
    Repeated { id: SequenceId },
    /// A step, or a part of one, is empty.
    #[error("a step needs at least one sequence, and at least one token for each")]
    NoTokens,
    /// A sequence would pass 2³⁰ tokens.
    #[error("a sequence has at most {} tokens", crate::MAX_TOKENS)]
    TooLong,
    /// The `given` sources are not one index for each of the `sequences`.
    #[error("expected a source under {sequences} for each of {sequences} sequences, got {given:?}")]
    Sources { sequences: usize, given: Vec<usize> },
    /// The `given` tokens are more than the `most` that can be taken back.
    #[error(
        "cannot take back {given} tokens: the sequence has {most} to give, with any sliding window or ageing"
    )]
    RollBack { given: usize, most: usize },
    /// Tokens that would stay were coded with the help of the `given` ones. `allowed` is the next number
    /// that can be taken back.
    #[error(
        "cannot take back {given} tokens, since those just before them were coded with their help; take \
         back {allowed}, and run the difference again"
    )]
    Dependent { given: usize, allowed: usize },
    /// There are `given` ids for a sequence of `expected` tokens.
    #[error("expected the ids of the sequence's {expected} tokens, got {given}")]
    TokenIds { expected: usize, given: usize },
}
