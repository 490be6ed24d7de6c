//! The buffers that one layer lends to a step.

use crate::DeviceTensor;
use cubecl::server::Handle;
use turboquant_core::{Precision, SparseValues};

/// A layer's memory, as its `Layout` describes it. Any bytes are safe there.
#[derive(Clone, Debug)]
pub struct CacheBuffers {
    /// Its pages.
    pub pages: Handle,
    /// The exact tokens of each slot.
    pub exact: Handle,
    /// Their type, and that of every tensor used with them.
    pub precision: Precision,
}

/// The tokens that a step appends.
#[derive(Clone, Debug)]
pub struct Chunk {
    /// `[sequences, kv_heads, tokens, key_dim]`.
    pub keys: DeviceTensor,
    /// `[sequences, kv_heads, tokens, value_dim]`.
    pub values: DeviceTensor,
    /// Their queries, `[sequences, kv_heads × group, tokens, query_dim]`, by which keys are protected.
    pub queries: Option<DeviceTensor>,
}

/// The queries of a step, and where their results go. Tokens of no sequence are left as they are.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attention {
    /// `[sequences, kv_heads × group, tokens, query_dim]`.
    pub queries: DeviceTensor,
    /// The same with the values' dim.
    pub output: DeviceTensor,
    /// The factor on each logit.
    pub scale: f32,
    /// Whether values of next to no weight are skipped.
    pub sparse_values: Option<SparseValues>,
    /// Each logit `x` becomes `cap × tanh(x / cap)`.
    pub soft_cap: Option<f32>,
    /// Contiguous f32, `[1, heads, 1, 1]`: the logit of one more token, whose value is zero.
    pub sink_logits: Option<DeviceTensor>,
    /// f32, `[sequences, heads, tokens, 1]`, which gets the log-sum-exp of each query's logits. With it, an old tier adds to the
    /// recent one's results, which it and the output must hold.
    pub log_sum_exp: Option<DeviceTensor>,
}

impl Attention {
    /// With a plain softmax.
    pub fn new(queries: DeviceTensor, output: DeviceTensor, scale: f32) -> Self {
        Self {
            queries,
            output,
            scale,
            sparse_values: None,
            soft_cap: None,
            sink_logits: None,
            log_sum_exp: None,
        }
    }
}
