use crate::Role;
use turboquant_core::Precision;

/// Why a call failed. Unless it is the driver's, nothing has run.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum Error {
    #[error("expected {role} of shape {expected:?} as [batch, heads, tokens, dim], got {given:?}")]
    Shape { role: Role, expected: [usize; 4], given: [usize; 4] },
    #[error("expected {role} of dtype {expected}, got {given}")]
    Precision { role: Role, expected: Precision, given: Precision },
    #[error("expected {role} with at least one element")]
    Missing { role: Role },
    #[error("expected {role} with no gaps, in the order of their dimensions")]
    Strides { role: Role },
    #[error("expected a multiple of the {kv_heads} KV heads as query heads, got {query_heads}")]
    HeadGroups { query_heads: usize, kv_heads: usize },
    #[error("the cache's buffers are not those of this layer and batch")]
    Memory,
    #[error("a sequence would have more tokens than the cache has room for")]
    Full,
    #[error("this build has no {runtime} kernels: build it with `--features {runtime}`")]
    NotBuilt { runtime: &'static str },
    #[error(transparent)]
    Engine(#[from] turboquant_runtime::Error),
    #[error("{kernel} does not compile: {reason}")]
    Compiler { kernel: &'static str, reason: String },
    #[error("{function} failed: {reason}")]
    Driver { function: &'static str, reason: String },
    #[error(transparent)]
    Mask(#[from] turboquant_core::MaskError),
}
