use burn::tensor::DType;
use std::fmt;
use turboquant_core::{MaskError, PoolError, SessionError, ShapeError};

/// Why a call was refused. The cache is then as it was before the call.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum Error {
    /// The heads or the sliding window are out of range.
    #[error(transparent)]
    HeadShape(#[from] ShapeError),
    /// The `given` scale is not finite.
    #[error("expected a finite scale, got {given}")]
    Scale { given: f32 },
    /// The `given` soft cap is not a positive number.
    #[error("expected a finite soft cap above 0, got {given}")]
    SoftCap { given: f32 },
    /// There are no sink logits in the list, or one is not finite.
    #[error("expected a finite sink logit for each query head")]
    SinkLogits,
    /// Some spans or a tree are out of order or out of range.
    #[error(transparent)]
    Mask(#[from] MaskError),
    /// Two settings, or a setting and a call, do not go together.
    #[error("{what} cannot go with {with}")]
    Conflict { what: &'static str, with: &'static str },
    /// A path of drafts cannot be kept.
    #[error("cannot keep the drafts: {reason}")]
    Drafts { reason: &'static str },
    /// A layer cannot read another's cache.
    #[error("cannot share the cache: {reason}")]
    Shared { reason: &'static str },
    /// Spans were `given` for another number of sequences than the `expected`.
    #[error("expected a list of spans for each of the {expected} sequences, got {given}")]
    Spans { expected: usize, given: usize },
    /// A pool is full, or does not have what was named.
    #[error(transparent)]
    Pool(#[from] PoolError),
    /// A session does not suit the pool.
    #[error(transparent)]
    Session(#[from] SessionError),
    /// A pool's settings are out of range.
    #[error("cannot make the pool: {reason}")]
    PoolConfig { reason: &'static str },
    /// The `given` bytes are fewer than the `needed`, which hold one page.
    #[error("the pool needs at least {needed} bytes for its sequences and a page, and has {given}")]
    PoolBudget { needed: usize, given: usize },
    /// The `given` layer is not among the pool's `layers`.
    #[error("there is no layer {given}: the pool has {layers}")]
    Layer { given: usize, layers: usize },
    /// A step was given `layer` twice.
    #[error("layer {layer} has already run in this step")]
    LayerDone { layer: usize },
    /// A step was finished before `layer` had run.
    #[error("layer {layer} has not run, so the step's tokens were taken back")]
    Unfinished { layer: usize },
    /// A step of so many `tokens` was given fewer `rows`.
    #[error("cannot pad a step of {tokens} tokens to {rows}")]
    Rows { tokens: usize, rows: usize },
    /// Left padding cannot be set, or is not of the tensors' batch.
    #[error("cannot pad the batch: {reason}")]
    Padding { reason: &'static str },
    /// Two parts of a softmax have the shapes `first` and `other`.
    #[error("expected partial results of one shape, got {first:?} and {other:?}")]
    Partials { first: [usize; 4], other: [usize; 4] },
    /// A cache with a sliding window or chunks was asked for a part of a softmax over several caches.
    #[error(
        "a sliding window or a chunk cannot be split by tokens among caches: keep the layer in one, or split it by heads"
    )]
    PartialWindow,
    /// The driver reported a fault. The cache may be lost.
    #[error("the device failed: {reason}")]
    DeviceFailed { reason: String },
    /// The `needed` bytes could not be allocated.
    #[error("the device does not have {needed} bytes of memory free")]
    OutOfMemory { needed: usize },
    /// The `given` shape of `operand` does not have the `expected` size on `axis`.
    #[error(
        "expected {operand} with {axis} {expected}, got {} (their shape is {given:?}, as [batch, \
         heads, tokens, dim])",
        given[*.axis as usize]
    )]
    Shape { operand: Operand, axis: Axis, expected: usize, given: [usize; 4] },
    /// The `given` shape of `operand` has a zero.
    #[error("expected {operand} with at least one element, got shape {given:?}")]
    NoElements { operand: Operand, given: [usize; 4] },
    /// `query_heads` do not divide among `kv_heads`.
    #[error("expected a multiple of the {kv_heads} KV heads as query heads, got {query_heads}")]
    HeadGroups { query_heads: usize, kv_heads: usize },
    /// `operand` has the `given` dtype, and the cache the `expected`.
    #[error("expected {operand} of dtype {}, got {}", expected.name(), given.name())]
    DType { operand: Operand, expected: DType, given: DType },
    /// The `given` dtype is not among the `expected`, which the device has.
    #[error("expected one of the dtypes {} on this device, got {}", names(expected), given.name())]
    UnsupportedDType { expected: Vec<DType>, given: DType },
    /// `operand` is on the `given` device, and the cache on the `expected`.
    #[error("expected {operand} on {expected}, got {given}")]
    Device { operand: Operand, expected: String, given: String },
    /// `device` is absent, or cannot run this cache.
    #[error("cannot keep a cache on {device}: {reason}")]
    UnsupportedDevice { device: String, reason: String },
    /// A step does something that a graph cannot repeat.
    #[error("cannot capture the step: {reason}")]
    Capture { reason: &'static str },
    /// A replay was `given` another kind of tensor than the `expected`, which was captured.
    #[error("expected an input like the captured one, {expected}, got {given}")]
    StepInput { expected: String, given: String },
    /// Tuning could not start or go on, or a plan gave a wrong result.
    #[error("tuning failed: {reason}")]
    Tune { reason: String },
    /// There are no tokens to read.
    #[error("the cache is empty: append tokens first")]
    Empty,
    /// The `needed` tokens per sequence are more than the `available` that the caller set.
    #[error("{needed} tokens per sequence do not fit in the cache's budget of {available}")]
    Budget { needed: usize, available: usize },
    /// The `needed` tokens per sequence are more than the `available` that a buffer can hold.
    #[error(
        "{needed} tokens per sequence do not fit: this device holds at most {available} in one cache"
    )]
    Capacity { needed: usize, available: usize },
    /// `what` has `needed` bytes, and a buffer at most `available`.
    #[error(
        "{what} would take {needed} bytes, and the largest buffer on this device is {available}"
    )]
    TooLarge { what: &'static str, needed: u64, available: u64 },
}

impl From<turboquant_runtime::Error> for Error {
    fn from(error: turboquant_runtime::Error) -> Self {
        match error {
            turboquant_runtime::Error::Unsupported { device, reason } => {
                Self::UnsupportedDevice { device, reason }
            }
            turboquant_runtime::Error::TooLarge { what, needed, available } => {
                Self::TooLarge { what, needed, available }
            }
            turboquant_runtime::Error::Pool(error) => error.into(),
        }
    }
}

impl Error {
    pub(crate) fn device_failed(reason: impl ToString) -> Self {
        Self::DeviceFailed { reason: reason.to_string() }
    }
}

fn names(dtypes: &[DType]) -> String {
    dtypes.iter().map(DType::name).collect::<Vec<_>>().join(", ")
}

/// One of attention's inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operand {
    /// `q`.
    Queries,
    /// `k`.
    Keys,
    /// `v`.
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
pub enum Axis {
    /// The sequences.
    Batch,
    /// The query heads, or the KV heads.
    Heads,
    /// The positions.
    Tokens,
    /// The channels of a head.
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
