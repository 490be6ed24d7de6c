//! Pre-dequant mode. The packed bytes are on the host, where every codec is. The device has a dense
//! copy of what they decode to, and attends over that in burn's own operations.

use super::QuantizedKv;
use crate::Error;
use burn::tensor::activation::softmax;
use burn::tensor::{DType, Device, Tensor, TensorData};
use std::ops::Range;
use turboquant_core::{QueryShape, Side};

/// Logits at a time, over all heads.
const LOGITS: usize = 1 << 24;
/// It has no weight beside any real logit, and is finite so that no backend makes NaN of it.
const MASKED: f32 = -1.0e30;

/// The keys and values of some positions, in f32.
#[derive(Clone)]
pub(super) struct Dense {
    pub positions: Vec<usize>,
    sides: [Tensor<4>; 2],
}

impl Dense {
    pub fn new(positions: Range<usize>, sides: [Tensor<4>; 2]) -> Self {
        Self { positions: positions.collect(), sides: sides.map(|side| side.cast(DType::F32)) }
    }

    fn join(parts: impl IntoIterator<Item = Self>) -> Option<Self> {
        parts.into_iter().reduce(|mut all, part| {
            all.positions.extend(part.positions);
            let join = |side: usize| {
                Tensor::cat(vec![all.sides[side].clone(), part.sides[side].clone()], 2)
            };
            Self { sides: [0, 1].map(join), positions: all.positions }
        })
    }

    pub fn bytes(&self) -> usize {
        self.sides.iter().map(|side| 4 * side.dims().iter().product::<usize>()).sum()
    }
}

/// A copy by way of the host, which works between any two backends.
pub(super) fn moved(tensor: Tensor<4>, device: &Device) -> Tensor<4> {
    if tensor.device() == *device {
        return tensor;
    }
    let dtype = tensor.dtype();
    Tensor::from_data(tensor.into_data(), (device, dtype))
}

impl QuantizedKv {
    /// The tokens that the next queries may read exactly. An append then overwrites some.
    pub(super) fn exact_tokens(&self) -> Result<Vec<Dense>, Error> {
        let coded = self.format().coded_positions(self.len);
        let ends = [0..coded.start.min(self.len), coded.end..self.len];
        ends.into_iter().filter(|range| !range.is_empty()).map(|range| self.dense(range)).collect()
    }

    /// Attention over `exact`, and the dense copy of the coded tokens.
    pub(super) fn attend_dense(
        &self,
        queries: Tensor<4>,
        shape: QueryShape,
        exact: Vec<Dense>,
    ) -> Result<Tensor<4>, Error> {
        let coded = self.coded_tokens()?;
        let coded_count = coded.as_ref().map_or(0, |coded| coded.positions.len());
        let Dense { positions, sides: [keys, values] } =
            Dense::join(coded.into_iter().chain(exact)).ok_or(Error::Empty)?;
        let ([batch, heads, tokens, dim], dtype) = (queries.dims(), queries.dtype());
        let (kv_heads, count) = (heads / shape.group, positions.len());

        let mask = |tokens: Range<usize>| {
            let row = |token| {
                let visible = shape.visible(token, self.len);
                let coded = self.format().coded_positions(visible);
                positions.iter().enumerate().map(move |(index, position)| {
                    let is_read =
                        *position < visible && coded.contains(position) == (index < coded_count);
                    if is_read { 0.0 } else { MASKED }
                })
            };
            let data = TensorData::new(
                tokens.clone().flat_map(row).collect(),
                [1, 1, tokens.len(), count],
            );
            Tensor::<4>::from_data(data, (&self.device, DType::F32))
        };
        let queries = queries.cast(DType::F32) * self.settings.scale;
        let step = (LOGITS / (batch * heads * count)).max(1);
        let attend = |first: usize| {
            let rows = step.min(tokens - first);
            let grouped = queries.clone().narrow(2, first, rows).reshape([
                batch,
                kv_heads,
                shape.group * rows,
                dim,
            ]);
            let logits =
                grouped.matmul(keys.clone().swap_dims(2, 3)).reshape([batch, heads, rows, count]);
            let weights = softmax(logits + mask(first..first + rows), 3);
            let output = weights
                .reshape([batch, kv_heads, shape.group * rows, count])
                .matmul(values.clone());
            output.reshape([batch, heads, rows, values.dims()[3]])
        };
        Ok(Tensor::cat((0..tokens).step_by(step).map(attend).collect(), 2).cast(dtype))
    }

    /// Decodes only those that are new since the last call.
    fn coded_tokens(&self) -> Result<Option<Dense>, Error> {
        let mut copy = self.dense_copy();
        let coded = self.format().coded_positions(self.len);
        let new = copy
            .as_ref()
            .and_then(|copy| copy.positions.last())
            .map_or(coded.start, |last| last + 1)..coded.end;
        if !new.is_empty() {
            let new = self.dense(new)?;
            *copy = Dense::join(copy.take().into_iter().chain([new]));
        }
        Ok(copy.clone())
    }

    fn dense(&self, positions: Range<usize>) -> Result<Dense, Error> {
        let [keys, values] = Side::BOTH.map(|side| self.decoded(side, positions.clone()));
        Ok(Dense::new(positions, [keys?, values?]))
    }
}
