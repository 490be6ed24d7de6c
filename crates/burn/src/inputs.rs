//! Checking a call's tensors. It all happens before an operation is registered, because one that
//! fails later, under fusion, would take the cache with it.

use crate::{Axis, Error, Operand};
use burn::tensor::{DType, Device, Tensor};
use turboquant_core::{HeadShape, Layout, Precision};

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
    pub layout: Layout,
    pub batch: Batch,
}

/// The shape of a tensor as `[batch, heads, tokens, dim]`. One of three dimensions is `[tokens, heads, dim]`.
pub(crate) fn batched(dims: &[usize]) -> [usize; 4] {
    match *dims {
        [tokens, heads, dim] => [1, heads, tokens, dim],
        _ => dims.try_into().expect("a tensor has three or four dimensions"),
    }
}

impl Expected<'_> {
    pub fn chunk<const D: usize>(
        &self,
        keys: &Tensor<D>,
        values: &Tensor<D>,
        tokens: usize,
    ) -> Result<(), Error> {
        let HeadShape { kv_heads, key_dim, value_dim } = self.layout.shape();
        self.tensor(Operand::Keys, keys, [kv_heads, tokens, key_dim])?;
        self.tensor(Operand::Values, values, [kv_heads, tokens, value_dim])
    }

    /// Returns the query heads of each KV head.
    pub fn queries<const D: usize>(
        &self,
        queries: &Tensor<D>,
        tokens: usize,
    ) -> Result<usize, Error> {
        let (query_heads, kv_heads) = (batched(&queries.dims())[1], self.layout.kv_heads());
        self.tensor(Operand::Queries, queries, [query_heads, tokens, self.layout.query_dim()])?;
        if !query_heads.is_multiple_of(kv_heads) {
            return Err(Error::HeadGroups { query_heads, kv_heads });
        }
        Ok(query_heads / kv_heads)
    }

    fn tensor<const D: usize>(
        &self,
        operand: Operand,
        tensor: &Tensor<D>,
        [heads, tokens, dim]: [usize; 3],
    ) -> Result<(), Error> {
        let (device, given) = (tensor.device(), batched(&tensor.dims()));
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
