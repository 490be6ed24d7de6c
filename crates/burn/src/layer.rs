//! One layer's way to attend on one device, whoever owns its memory.

use crate::config::Settings;
use crate::engine::{Engine, Listed};
use crate::inputs::Batch;
use crate::ops::{Attention, Context, KvOps};
use crate::tensors::Guarded;
use crate::{Axis, Error, Operand};
use burn::backend::Dispatch;
use burn::tensor::Tensor;
use std::ops::Range;
use std::sync::Arc;
use turboquant_core::{PageTable, QueryShape, Side, Workload};

/// Learned sinks, where the engine reads them.
pub(crate) struct SinkLogits {
    pub on_host: Arc<[f32]>,
    #[cfg(feature = "cube")]
    pub on_gpu: Option<turboquant_kernels::DeviceTensor>,
}

pub(crate) struct Layer {
    pub settings: Settings,
    pub engine: Arc<Engine>,
    sink_logits: Option<Arc<SinkLogits>>,
}

impl Layer {
    pub fn new(settings: Settings, engine: Arc<Engine>) -> Result<Self, Error> {
        let sink_logits =
            settings.sink_logits.clone().map(|logits| engine.sink_logits(logits)).transpose()?;
        Ok(Self { settings, engine, sink_logits: sink_logits.map(Arc::new) })
    }

    pub fn context(&self, table: Arc<PageTable>, listed: Option<Arc<Listed>>) -> Context {
        Context {
            engine: self.engine.clone(),
            table,
            listed,
            sink_logits: self.sink_logits.clone(),
        }
    }

    /// The size of a call whose longest sequence has `length` tokens afterwards.
    pub fn workload(
        &self,
        batch: Batch,
        length: usize,
        queries: QueryShape,
    ) -> Result<Workload, Error> {
        let layout = self.settings.layout;
        let heads = queries.group * layout.kv_heads();
        if let Some(logits) =
            self.settings.sink_logits.as_ref().filter(|logits| logits.len() != heads)
        {
            let given = [batch.sequences, heads, queries.tokens, layout.keys().dim];
            return Err(Error::Shape {
                operand: Operand::Queries,
                axis: Axis::Heads,
                expected: logits.len(),
                given,
            });
        }
        let context = length - layout.first_seen(queries.visible(0, length));
        Ok(Workload { sequences: batch.sequences, context, queries, precision: batch.precision })
    }

    pub fn attention(&self, workload: Workload, plan: crate::engine::Plan) -> Attention {
        let Settings { layout, scale, soft_cap, sparse_values, .. } = self.settings;
        Attention { plan, workload, scale, soft_cap, sparse_values, value_dim: layout.values().dim }
    }

    /// One side of some positions, as the last query reads them.
    pub fn decode(
        &self,
        tensors: &Guarded,
        context: Context,
        batch: Batch,
        side: Side,
        positions: Range<usize>,
    ) -> Result<Tensor<4>, Error> {
        let layout = self.settings.layout;
        let dims = [batch.sequences, layout.kv_heads(), positions.len(), layout.side(side).dim];
        self.engine.check_tensor("the dequantized cache", dims, batch.precision)?;
        Ok(Tensor::from_dispatch(
            tensors.run(|buffers| {
                Dispatch::kv_dequantize(buffers, context, side, positions.start, dims)
            }),
        ))
    }
}
