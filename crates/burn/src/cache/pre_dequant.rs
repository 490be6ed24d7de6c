//! Pre-dequant mode. The packed bytes are on the host, where every codec is. The device has a dense
//! copy of what they decode to, and attends over that in burn's own operations.

use super::packed::Packed;
use crate::precise::f32_dots;
use crate::tensors::moved;
use crate::{Error, Partial};
use burn::tensor::{DType, Device, Tensor, TensorData};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use turboquant_core::{NO_LOGIT, QueryShape, Side, Sight};

/// Logits at a time, over all heads.
const LOGITS: usize = 1 << 24;

/// The keys and values of some positions, in f32.
#[derive(Clone)]
struct Dense {
    positions: Vec<usize>,
    sides: [Tensor<4>; 2],
}

impl Dense {
    fn new(positions: Range<usize>, sides: [Tensor<4>; 2]) -> Self {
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

    fn since(mut self, first: usize) -> Option<Self> {
        let behind = self
            .positions
            .drain(..self.positions.partition_point(|&position| position < first))
            .count();
        let left = self.positions.len();
        (left > 0)
            .then(|| Self { sides: self.sides.map(|side| side.narrow(2, behind, left)), ..self })
    }

    fn bytes(&self) -> usize {
        self.sides.iter().map(|side| 4 * side.dims().iter().product::<usize>()).sum()
    }
}

pub(super) struct PreDequant {
    pub device: Device,
    /// Of the coded tokens.
    copy: Mutex<Option<Dense>>,
}

impl PreDequant {
    pub fn new(device: &Device) -> Self {
        Self { device: device.clone(), copy: Mutex::new(None) }
    }

    pub fn forward(
        &self,
        packed: &mut Packed,
        [queries, keys, values]: [Tensor<4>; 3],
    ) -> Result<Partial, Error> {
        let batch = packed.check_chunk(&self.device, &keys, &values)?;
        let shape = packed.check_queries(&self.device, batch, &queries, Some(keys.dims()[2]))?;
        let mut exact = self.exact_tokens(packed)?;
        exact.push(Dense::new(
            packed.len..packed.len + shape.tokens,
            [keys.clone(), values.clone()],
        ));
        let [own_queries, keys, values] =
            [queries.clone(), keys, values].map(|tensor| moved(tensor, &packed.device));
        let (keys, values) = (keys?, values?);
        let (own_queries, planned) =
            (own_queries?, packed.plan_chunk(None, [&keys, &values], None)?);
        packed.append(planned, Some(own_queries), keys, values)?;
        packed.remember(batch, shape);
        self.attend_dense(packed, queries, shape, exact)
    }

    pub fn append(
        &self,
        packed: &mut Packed,
        keys: Tensor<4>,
        values: Tensor<4>,
    ) -> Result<(), Error> {
        packed.check_chunk(&self.device, &keys, &values)?;
        let (keys, values) = (moved(keys, &packed.device)?, moved(values, &packed.device)?);
        let planned = packed.plan_chunk(None, [&keys, &values], None)?;
        packed.append(planned, None, keys, values)
    }

    pub fn attend(&self, packed: &Packed, queries: Tensor<4>) -> Result<Partial, Error> {
        let shape = packed.check_queries(
            &self.device,
            packed.batch().ok_or(Error::Empty)?,
            &queries,
            None,
        )?;
        // For the last token to keep its query.
        packed.plan_attend(&moved(queries.clone(), &packed.device)?)?;
        packed.remember(packed.batch().ok_or(Error::Empty)?, shape);
        self.attend_dense(packed, queries, shape, self.exact_tokens(packed)?)
    }

    pub fn clear(&self) {
        *self.dense_copy() = None;
    }

    pub fn bytes(&self) -> usize {
        self.dense_copy().as_ref().map_or(0, Dense::bytes)
    }

    fn dense_copy(&self) -> MutexGuard<'_, Option<Dense>> {
        self.copy.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The tokens that the next queries may read exactly. An append then overwrites some.
    fn exact_tokens(&self, packed: &Packed) -> Result<Vec<Dense>, Error> {
        let coded = packed.layer.layout().format().coded_positions(packed.len);
        let ends = [0..coded.start.min(packed.len), coded.end..packed.len];
        ends.into_iter()
            .filter(|range| !range.is_empty())
            .map(|range| self.dense(packed, range))
            .collect()
    }

    /// Attention over `exact`, and the dense copy of the coded tokens.
    fn attend_dense(
        &self,
        packed: &Packed,
        queries: Tensor<4>,
        shape: QueryShape,
        exact: Vec<Dense>,
    ) -> Result<Partial, Error> {
        let (layout, settings) = (packed.layer.layout(), &packed.layer.softmax);
        let coded = self.coded_tokens(
            packed,
            layout
                .seen_by(shape.visible(0, packed.len).saturating_sub(1), Sight::causal(0))
                .coded
                .start,
        )?;
        let coded_count = coded.as_ref().map_or(0, |coded| coded.positions.len());
        let Dense { positions, sides: [keys, values] } =
            Dense::join(coded.into_iter().chain(exact)).ok_or(Error::Empty)?;
        let ([batch, heads, tokens, dim], dtype) = (queries.dims(), queries.dtype());
        let (kv_heads, count) = (heads / shape.group, positions.len());

        let mask = |tokens: Range<usize>| {
            let row = |token| {
                let visible = shape.visible(token, packed.len);
                let coded = packed.layer.layout().format().coded_positions(visible);
                positions.iter().enumerate().map(move |(index, position)| {
                    let is_read = (layout.first_seen(visible)..visible).contains(position)
                        && coded.contains(position) == (index < coded_count);
                    if is_read { 0.0 } else { NO_LOGIT }
                })
            };
            let data = TensorData::new(
                tokens.clone().flat_map(row).collect(),
                [1, 1, tokens.len(), count],
            );
            Tensor::<4>::from_data(data, (&self.device, DType::F32))
        };
        let queries = queries.cast(DType::F32) * settings.scale;
        let step = (LOGITS / (batch * heads * count)).max(1);
        let attend = |first: usize| {
            let rows = step.min(tokens - first);
            let grouped = queries.clone().narrow(2, first, rows).reshape([
                batch,
                kv_heads,
                shape.group * rows,
                dim,
            ]);
            let logits = f32_dots(grouped, keys.clone()).reshape([batch, heads, rows, count]);
            let capped = settings
                .soft_cap
                .iter()
                .fold(logits, |logits, &cap| (logits / cap).clamp(-20.0, 20.0).tanh() * cap);
            let sinks = settings.sink_logits.as_ref().map(|logits| {
                let data = TensorData::new(logits.to_vec(), [1, heads, 1, 1]);
                Tensor::<4>::from_data(data, (&self.device, DType::F32))
                    .expand([batch, heads, rows, 1])
            });
            let logits = Tensor::cat(
                [capped + mask(first..first + rows)].into_iter().chain(sinks).collect(),
                3,
            );
            let largest = logits.clone().max_dim(3);
            let weights = (logits - largest.clone()).exp();
            let total = weights.clone().sum_dim(3);
            let weights =
                weights.narrow(3, 0, count).reshape([batch, kv_heads, shape.group * rows, count]);
            let sums =
                weights.matmul(values.clone()).reshape([batch, heads, rows, values.dims()[3]]);
            ((sums / total.clone()).cast(dtype), largest + total.log())
        };
        let (outputs, sums) = (0..tokens).step_by(step).map(attend).unzip();
        Ok(Partial { output: Tensor::cat(outputs, 2), log_sum_exp: Tensor::cat(sums, 2) })
    }

    /// Those from position `first` on. It decodes only the ones that are new since the last call.
    fn coded_tokens(&self, packed: &Packed, first: usize) -> Result<Option<Dense>, Error> {
        let mut copy = self.dense_copy();
        *copy = copy.take().and_then(|copy| copy.since(first));
        let start =
            copy.as_ref().and_then(|copy| copy.positions.last()).map_or(first, |last| last + 1);
        let new = start..packed.layer.layout().format().coded_positions(packed.len).end;
        if !new.is_empty() {
            let new = self.dense(packed, new)?;
            *copy = Dense::join(copy.take().into_iter().chain([new]));
        }
        Ok(copy.clone())
    }

    fn dense(&self, packed: &Packed, positions: Range<usize>) -> Result<Dense, Error> {
        let [keys, values] =
            Side::BOTH.map(|side| moved(packed.decoded(side, positions.clone())?, &self.device));
        Ok(Dense::new(positions, [keys?, values?]))
    }
}
