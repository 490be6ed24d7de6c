//! Checking a call's tensors. It all happens before an operation is registered, because one that
//! fails later, under fusion, would take the cache with it.

use crate::{Axis, Error, Operand};
use burn::tensor::{DType, Device, Tensor};
use turboquant_core::{HeadShape, Masking, Precision, QueryShape};

pub(crate) fn precision_of(dtype: DType) -> Option<Precision> {
    match dtype {
        DType::F32 => Some(Precision::F32),
        DType::F16 => Some(Precision::F16),
        DType::BF16 => Some(Precision::Bf16),
        _ => None,
    }
}

pub(crate) fn dtype_of(precision: Precision) -> DType {
    match precision {
        Precision::F32 => DType::F32,
        Precision::F16 => DType::F16,
        Precision::Bf16 => DType::BF16,
    }
}

/// What the first append fixes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Batch {
    pub sequences: usize,
    pub precision: Precision,
}

impl Batch {
    /// The one for which the most tokens fit.
    pub const SMALLEST: Self = Self { sequences: 1, precision: Precision::Bf16 };
}

/// What a call's tensors must be like.
pub(crate) struct Expected<'a> {
    pub device: &'a Device,
    pub shape: HeadShape,
    pub batch: Batch,
}

impl Expected<'_> {
    /// Returns the number of tokens.
    pub fn chunk(&self, keys: &Tensor<4>, values: &Tensor<4>) -> Result<usize, Error> {
        let tokens = keys.dims()[2];
        self.chunk_of(keys, values, tokens).map(|()| tokens)
    }

    pub fn chunk_of(
        &self,
        keys: &Tensor<4>,
        values: &Tensor<4>,
        tokens: usize,
    ) -> Result<(), Error> {
        let HeadShape { kv_heads, key_dim, value_dim } = self.shape;
        self.tensor(Operand::Keys, keys, [kv_heads, tokens, key_dim])?;
        self.tensor(Operand::Values, values, [kv_heads, tokens, value_dim])
    }

    /// `new_tokens` are those that the queries belong to, if any.
    pub fn queries(
        &self,
        queries: &Tensor<4>,
        new_tokens: Option<usize>,
    ) -> Result<QueryShape, Error> {
        let [_, query_heads, given_tokens, _] = queries.dims();
        let (kv_heads, tokens) = (self.shape.kv_heads, new_tokens.unwrap_or(given_tokens));
        self.tensor(Operand::Queries, queries, [query_heads, tokens, self.shape.key_dim])?;
        if !query_heads.is_multiple_of(kv_heads) {
            return Err(Error::HeadGroups { query_heads, kv_heads });
        }
        let masking = if new_tokens.is_some() { Masking::Causal } else { Masking::Full };
        Ok(QueryShape { group: query_heads / kv_heads, tokens, masking })
    }

    fn tensor(
        &self,
        operand: Operand,
        tensor: &Tensor<4>,
        [heads, tokens, dim]: [usize; 3],
    ) -> Result<(), Error> {
        let (device, given) = (tensor.device(), tensor.dims());
        if device != *self.device || device.is_autodiff() {
            let autodiff = if device.is_autodiff() { " with autodiff" } else { "" };
            return Err(Error::Device {
                operand,
                expected: describe(self.device),
                given: describe(&device) + autodiff,
            });
        }
        let expected = dtype_of(self.batch.precision);
        if tensor.dtype() != expected {
            return Err(Error::DType { operand, expected, given: tensor.dtype() });
        }
        if given.contains(&0) {
            return Err(Error::NoElements { operand, given });
        }
        let axes = [
            (Axis::Batch, self.batch.sequences),
            (Axis::Heads, heads),
            (Axis::Tokens, tokens),
            (Axis::Dim, dim),
        ];
        match axes.into_iter().find(|&(axis, expected)| given[axis as usize] != expected) {
            Some((axis, expected)) => Err(Error::Shape { operand, axis, expected, given }),
            None => Ok(()),
        }
    }
}

pub(crate) fn describe(device: &Device) -> String {
    format!("{:?}", device.as_dispatch())
}
