use burn::tensor::DType;
use std::fmt;
use turboquant_core::pool::PoolError;
use turboquant_core::{SessionError, ShapeError};

/// Why a call was refused. The cache is then as it was before the call.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum Error {
    #[error(transparent)]
    HeadShape(#[from] ShapeError),
    #[error("expected a finite scale, got {given}")]
    Scale { given: f32 },
    #[error("expected a finite soft cap above 0, got {given}")]
    SoftCap { given: f32 },
    #[error("expected a finite sink logit for each query head")]
    SinkLogits,
    #[error(transparent)]
    Pool(#[from] PoolError),
    #[error(transparent)]
    Session(#[from] SessionError),
    #[error("cannot make the pool: {reason}")]
    PoolConfig { reason: &'static str },
    #[error("the pool needs at least {needed} bytes for its sequences and a page, and has {given}")]
    PoolBudget { needed: usize, given: usize },
    #[error("there is no layer {given}: the pool has {layers}")]
    Layer { given: usize, layers: usize },
    #[error("layer {layer} has already run in this step")]
    LayerDone { layer: usize },
    #[error("expected partial results of one shape, got {first:?} and {other:?}")]
    Partials { first: [usize; 4], other: [usize; 4] },
    #[error("the device failed: {reason}")]
    Read { reason: String },
    #[error(
        "expected {operand} with {axis} {expected}, got {} (their shape is {given:?}, as [batch, \
         heads, tokens, dim])",
        given[*.axis as usize]
    )]
    Shape { operand: Operand, axis: Axis, expected: usize, given: [usize; 4] },
    #[error("expected {operand} with at least one element, got shape {given:?}")]
    NoElements { operand: Operand, given: [usize; 4] },
    #[error("expected a multiple of the {kv_heads} KV heads as query heads, got {query_heads}")]
    HeadGroups { query_heads: usize, kv_heads: usize },
    #[error("expected {operand} of dtype {}, got {}", expected.name(), given.name())]
    DType { operand: Operand, expected: DType, given: DType },
    #[error("expected one of the dtypes {} on this device, got {}", names(expected), given.name())]
    UnsupportedDType { expected: Vec<DType>, given: DType },
    #[error("expected {operand} on {expected}, got {given}")]
    Device { operand: Operand, expected: String, given: String },
    #[error("cannot keep a cache on {device}: {reason}")]
    UnsupportedDevice { device: String, reason: String },
    #[error("cannot capture the step: {reason}")]
    Capture { reason: &'static str },
    #[error("expected an input like the captured one, {expected}, got {given}")]
    StepInput { expected: String, given: String },
    #[error("the device could not replay the step: {reason}")]
    Replay { reason: String },
    #[error("tuning failed: {reason}")]
    Tune { reason: String },
    #[error("the cache is empty: append tokens first")]
    Empty,
    #[error("{needed} tokens per sequence do not fit in the cache's budget of {available}")]
    Budget { needed: usize, available: usize },
    #[error(
        "{needed} tokens per sequence do not fit: this device holds at most {available} in one cache"
    )]
    Capacity { needed: usize, available: usize },
    #[error(
        "{what} would take {needed} bytes, and the largest buffer on this device is {available}"
    )]
    TooLarge { what: &'static str, needed: u64, available: u64 },
}

fn names(dtypes: &[DType]) -> String {
    dtypes.iter().map(DType::name).collect::<Vec<_>>().join(", ")
}

/// One of attention's inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Operand {
    Queries,
    Keys,
    Values,
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Queries => "queries",
            Self::Keys => "keys",
            Self::Values => "values",
        })
    }
}

/// An axis of an input, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it all")]
pub enum Axis {
    Batch,
    Heads,
    Tokens,
    Dim,
}

impl fmt::Display for Axis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Batch => "batch size",
            Self::Heads => "head count",
            Self::Tokens => "token count",
            Self::Dim => "head dim",
        })
    }
}
