//! What a call takes.

use crate::{DeviceTensor, SplitTable, StorePlan};
use turboquant_core::{Masking, SparseValues};

/// New tokens for every sequence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Chunk {
    /// `[sequences, kv_heads, tokens, key_dim]`.
    pub keys: DeviceTensor,
    /// `[sequences, kv_heads, tokens, value_dim]`.
    pub values: DeviceTensor,
    /// Their queries, `[sequences, kv_heads × group, tokens, key_dim]`, by which keys are protected.
    pub queries: Option<DeviceTensor>,
    /// How to code them, if there are more than 16.
    pub plan: StorePlan,
}

impl Chunk {
    /// As many tokens for each sequence.
    pub fn new(keys: DeviceTensor, values: DeviceTensor) -> Self {
        Self { keys, values, queries: None, plan: StorePlan::default() }
    }

    pub(crate) fn tokens(&self) -> usize {
        self.keys.dims()[2]
    }
}

/// The queries of every sequence.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Queries {
    /// `[sequences, kv_heads × group, tokens, key_dim]`.
    pub tensor: DeviceTensor,
    /// What they see.
    pub masking: Masking,
    /// The factor on each logit.
    pub scale: f32,
    /// Whether values of next to no weight are skipped.
    pub sparse_values: Option<SparseValues>,
    /// Each sequence's splits, where their lengths differ. Without one, all get the plan's.
    pub split_table: Option<SplitTable>,
    /// Each logit `x` becomes `cap × tanh(x / cap)`.
    pub soft_cap: Option<f32>,
    /// Contiguous f32, `[1, heads, 1, 1]`: the logit of one more token, whose value is zero.
    pub sink_logits: Option<DeviceTensor>,
    /// Contiguous f32, `[sequences, heads, tokens, 1]`, which gets the log-sum-exp of each query's
    /// logits.
    pub log_sum_exp: Option<DeviceTensor>,
}

impl Queries {
    /// Queries that skip nothing, over sequences of about one length.
    pub fn new(tensor: DeviceTensor, masking: Masking, scale: f32) -> Self {
        Self {
            tensor,
            masking,
            scale,
            sparse_values: None,
            split_table: None,
            soft_cap: None,
            sink_logits: None,
            log_sum_exp: None,
        }
    }
}
