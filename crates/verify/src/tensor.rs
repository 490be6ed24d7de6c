//! Plain tensors for inputs and results.

use std::ops::Range;
use turboquant_core::{Precision, SplitMix64};

/// A contiguous `[sequences, heads, tokens, dim]` tensor of `f32`.
#[derive(Clone, Debug, PartialEq)]
pub struct HostTensor {
    dims: [usize; 4],
    data: Vec<f32>,
}

impl HostTensor {
    /// # Panics
    /// If `data` is not as long as `dims` says.
    pub fn new(dims: [usize; 4], data: Vec<f32>) -> Self {
        assert_eq!(data.len(), dims.iter().product::<usize>(), "elements in a tensor of {dims:?}");
        Self { dims, data }
    }

    /// Calls `element` with each index, in order.
    pub fn from_fn(dims: [usize; 4], mut element: impl FnMut([usize; 4]) -> f32) -> Self {
        let [_, heads, tokens, dim] = dims;
        let index =
            |i| [i / (heads * tokens * dim), i / (tokens * dim) % heads, i / dim % tokens, i % dim];
        Self::new(dims, (0..dims.iter().product()).map(|i| element(index(i))).collect())
    }

    /// Standard normal values.
    pub fn normal(dims: [usize; 4], seed: u64) -> Self {
        let mut random = SplitMix64::new(seed);
        Self::new(dims, (0..dims.iter().product()).map(|_| random.normal() as f32).collect())
    }

    /// `[sequences, heads, tokens, dim]`.
    pub fn dims(&self) -> [usize; 4] {
        self.dims
    }

    /// Every element.
    pub fn data(&self) -> &[f32] {
        &self.data
    }

    /// One token of one head.
    pub fn vector(&self, sequence: usize, head: usize, token: usize) -> &[f32] {
        let [_, heads, tokens, dim] = self.dims;
        &self.data[((sequence * heads + head) * tokens + token) * dim..][..dim]
    }

    /// Some of the tokens of every head.
    #[must_use]
    pub fn tokens(&self, range: Range<usize>) -> Self {
        let [sequences, heads, _, dim] = self.dims;
        Self::from_fn([sequences, heads, range.len(), dim], |[sequence, head, token, channel]| {
            self.vector(sequence, head, range.start + token)[channel]
        })
    }

    /// With `change` applied to each index and element.
    #[must_use]
    pub fn map(&self, mut change: impl FnMut([usize; 4], f32) -> f32) -> Self {
        Self::from_fn(self.dims, |index| {
            change(index, self.vector(index[0], index[1], index[2])[index[3]])
        })
    }

    /// With every element rounded to `precision`.
    #[must_use]
    pub fn rounded(mut self, precision: Precision) -> Self {
        self.data.iter_mut().for_each(|value| *value = precision.round(*value));
        self
    }
}
