//! What the cases are run on.

use crate::{HostTensor, Tolerance};
use std::error::Error;
use turboquant_core::{Layout, Mask, Operation, PageTable, Precision, Side, SparseValues};

/// How a call's tokens are given to the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stepping {
    /// In one step, packed one sequence after another.
    Whole,
    /// In two steps, so that each has a decode, chunks of unequal lengths and an idle sequence.
    Mixed,
    /// The same, in left-padded tensors.
    MixedPadded,
    /// The same, packed, and as a graph's bucket has them where no sequence gets more than 16.
    MixedInBucket,
}

/// Why a case did not pass.
pub type Failure = Box<dyn Error + Send + Sync>;

/// The cache that a case needs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// Its layout.
    pub layout: Layout,
    /// Its pages.
    pub table: PageTable,
    /// The type of every tensor.
    pub precision: Precision,
    /// How its calls are made.
    pub stepping: Stepping,
    /// A number of splits to force, where the implementation has the choice.
    pub splits: Option<usize>,
    /// Or the tokens of each but the last.
    pub split_tokens: Option<usize>,
    /// Less scratch than a staged routine usually has, so that it takes more slabs.
    pub staged_bytes: Option<usize>,
    /// Whether values of next to no weight are skipped.
    pub sparse_values: Option<SparseValues>,
    /// The soft cap on logits.
    pub soft_cap: Option<f32>,
    /// Each query head's learned sink.
    pub sink_logits: Option<Vec<f32>>,
}

impl Setup {
    /// One that leaves the splits to the implementation.
    pub fn new(layout: Layout, table: PageTable, precision: Precision) -> Self {
        Self {
            layout,
            table,
            precision,
            stepping: Stepping::Whole,
            splits: None,
            split_tokens: None,
            staged_bytes: None,
            sparse_values: None,
            soft_cap: None,
            sink_logits: None,
        }
    }
}

/// An implementation of the cache.
pub trait Subject {
    /// An empty cache whose pool and exact tokens are all `0xFF`, which is NaN in every float type.
    fn open(&self, setup: &Setup) -> Result<Box<dyn Cache>, Failure>;

    /// What its attention is held to when tensors are f32.
    fn tolerance(&self) -> Tolerance;
}

/// A cache under test.
pub trait Cache {
    /// Adds tokens that have no queries.
    fn append(&mut self, keys: &HostTensor, values: &HostTensor) -> Result<(), Failure> {
        self.append_with(None, keys, values)
    }

    /// Adds tokens, with their queries or without, and does not attend.
    fn append_with(
        &mut self,
        queries: Option<&HostTensor>,
        keys: &HostTensor,
        values: &HostTensor,
    ) -> Result<(), Failure>;

    /// Adds tokens, and attends causally with their queries.
    fn forward(
        &mut self,
        queries: &HostTensor,
        keys: &HostTensor,
        values: &HostTensor,
        scale: f32,
    ) -> Result<HostTensor, Failure>;

    /// Runs any operation that has queries, keys and values, with a mask for each sequence.
    fn masked(
        &mut self,
        operation: Operation,
        masks: &[Mask],
        inputs: [&HostTensor; 3],
        scale: f32,
    ) -> Result<HostTensor, Failure>;

    /// Attends with queries that see every token.
    fn attend(&mut self, queries: &HostTensor, scale: f32) -> Result<HostTensor, Failure>;

    /// A dense copy of one side.
    fn dequantize(&mut self, side: Side, length: usize) -> Result<HostTensor, Failure>;

    /// The words of its pool.
    fn pool(&mut self) -> Result<Vec<u32>, Failure>;

    /// The elements of its exact tokens.
    fn exact(&mut self) -> Result<Vec<f32>, Failure>;
}
