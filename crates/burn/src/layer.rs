//! One layer's way to attend on one device, whoever owns its memory.

use crate::{Axis, Error, Operand, Routine};
use std::sync::Arc;
use turboquant_core::Layout;
use turboquant_runtime::{Engine, Softmax};

pub(crate) struct Layer {
    pub engine: Arc<Engine>,
    pub softmax: Softmax,
    #[cfg(feature = "cube")]
    pub sinks_on_gpu: Option<turboquant_kernels::DeviceTensor>,
}

impl Layer {
    pub fn new(softmax: &Softmax, engine: Arc<Engine>) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            #[cfg(feature = "cube")]
            sinks_on_gpu: match (&*engine, &softmax.sink_logits) {
                (Engine::Gpu(gpu), Some(logits)) => Some(gpu.upload_sink_logits(logits)?),
                _ => None,
            },
            engine,
            softmax: softmax.clone(),
        }))
    }

    pub fn layout(&self) -> Layout {
        self.engine.layout()
    }

    /// That of a step of one token.
    pub fn routine(&self) -> Routine {
        match &*self.engine {
            #[cfg(feature = "cube")]
            Engine::Gpu(gpu) => gpu.routine.into(),
            Engine::Remote(..) => Routine::Remote,
            _ => Routine::Cpu,
        }
    }

    /// Whether queries of this shape have a head for each learned sink.
    pub fn check_heads(&self, given: [usize; 4]) -> Result<(), Error> {
        match self.softmax.sink_logits.as_ref().map(|logits| logits.len()) {
            Some(expected) if expected != given[1] => {
                Err(Error::Shape { operand: Operand::Queries, axis: Axis::Heads, expected, given })
            }
            _ => Ok(()),
        }
    }
}
