//! What a caller asks of a step.

use std::sync::Arc;
use turboquant_core::{Layout, Operation, Precision, SparseValues, StepSequence};

/// A step to plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// In the order of the rows of its tensors, unless they all share one.
    pub sequences: Vec<StepSequence>,
    /// What it does with their tokens.
    pub operation: Operation,
    /// The type of its tensors.
    pub precision: Precision,
}

impl Request {
    /// The tokens that some query of a sequence reads.
    pub fn context(&self, layout: Layout, sequence: usize) -> usize {
        let StepSequence { length, tokens, .. } = &self.sequences[sequence];
        let length = length + if self.operation.has_new_tokens() { tokens.len() } else { 0 };
        let first_sees = self
            .operation
            .queries(tokens.len())
            .map_or(length, |queries| queries.visible(0, length));
        length - layout.first_seen(first_sees)
    }
}

/// How one layer turns its logits into weights.
#[derive(Clone, Debug, PartialEq)]
pub struct Softmax {
    /// The factor on each logit.
    pub scale: f32,
    /// Each logit `x` becomes `cap × tanh(x / cap)`.
    pub soft_cap: Option<f32>,
    /// For each query head, the logit of one more token, whose value is zero.
    pub sink_logits: Option<Arc<[f32]>>,
    /// Whether values of next to no weight are skipped.
    pub sparse_values: Option<SparseValues>,
}

impl Softmax {
    /// With none of the options.
    pub fn new(scale: f32) -> Self {
        Self { scale, soft_cap: None, sink_logits: None, sparse_values: None }
    }
}

/// The steps that one graph serves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BucketSize {
    /// Tokens in their tensors.
    pub rows: usize,
    /// The most of those that one sequence has.
    pub most_tokens: usize,
    /// Whether they read so little that their time is all latency, and one cube for each compute unit is best.
    pub is_light: bool,
    /// Whether some have a mask that is not causal.
    pub has_masks: bool,
    /// Whether their tokens are drafts.
    pub is_draft: bool,
}
