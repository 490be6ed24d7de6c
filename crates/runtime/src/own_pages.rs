//! The steps of one layer whose sequences each own their pages.
//!
//! No step spans such layers, so a descriptor from the host would cost one upload for each. Instead the device counts
//! the lengths, and a step's descriptor serves again for as long as its shape and plan stay.

use crate::{Engine, Error, Request, Step};
use std::ops::Range;
use turboquant_core::{Operation, PageTable, Precision};
#[cfg(feature = "gpu")]
use {
    crate::gpu::schedule,
    cubecl::{bytes::Bytes, server::Handle},
    std::sync::{Arc, Mutex, PoisonError},
    turboquant_kernels::{DeviceStep, StepPlan},
};

/// Descriptors that are kept when no graph needs them.
#[cfg(feature = "gpu")]
const KEPT_STEPS: usize = 4;

#[cfg(feature = "gpu")]
struct Kept {
    tokens: Vec<(Range<usize>, turboquant_core::Mask)>,
    plan: StepPlan,
    step: Arc<DeviceStep>,
}

/// A page table, and on a GPU the lengths of its sequences.
pub struct OwnPages {
    table: PageTable,
    precision: Precision,
    #[cfg(feature = "gpu")]
    lengths: Option<Handle>,
    /// The latest last.
    #[cfg(feature = "gpu")]
    kept: Mutex<Vec<Kept>>,
}

#[cfg_attr(not(feature = "gpu"), allow(unused_variables, reason = "only a GPU counts"))]
impl OwnPages {
    /// For sequences that have these `lengths`.
    pub fn new(engine: &Engine, table: PageTable, precision: Precision, lengths: &[usize]) -> Self {
        Self {
            table,
            precision,
            #[cfg(feature = "gpu")]
            lengths: match engine {
                Engine::Cpu(_) | Engine::Remote(..) => None,
                Engine::Gpu(gpu) => Some(gpu.kernels.client().create(by_stream(engine, lengths))),
            },
            #[cfg(feature = "gpu")]
            kept: Mutex::default(),
        }
    }

    /// Its pages.
    pub fn table(&self) -> &PageTable {
        &self.table
    }

    /// `[sequences, kv_heads]` of `u32`, on a GPU.
    #[cfg(feature = "gpu")]
    pub fn lengths(&self) -> Option<&Handle> {
        self.lengths.as_ref()
    }

    /// Sets the device's count, in place.
    pub fn set_lengths(&self, engine: &Engine, lengths: &[usize]) {
        #[cfg(feature = "gpu")]
        if let (Engine::Gpu(gpu), Some(own)) = (engine, &self.lengths) {
            gpu.kernels.client().write(own, by_stream(engine, lengths));
        }
    }

    /// The step of sequences that have each such a length, and such tokens in its tensors.
    pub fn request(
        &self,
        operation: Operation,
        sequences: impl IntoIterator<Item = (usize, Range<usize>)>,
    ) -> Request {
        let in_step = |(sequence, (length, tokens))| self.table.in_step(sequence, length, tokens);
        Request {
            sequences: sequences.into_iter().enumerate().map(in_step).collect(),
            operation,
            precision: self.precision,
        }
    }

    /// Plans one of its requests. With a `horizon`, a graph will replay it until the sequences are that much longer, and
    /// it stays alive for as long as the calls have one.
    pub fn plan(
        &self,
        engine: &Engine,
        request: Request,
        horizon: Option<usize>,
    ) -> Result<Step, Error> {
        #[cfg(feature = "gpu")]
        if let Engine::Gpu(gpu) = engine {
            let mut request = request;
            request
                .sequences
                .iter_mut()
                .for_each(|sequence| sequence.length += horizon.unwrap_or(0));
            let plan = gpu.checked(schedule(&gpu.kernels, &request, &gpu.planner))?;
            let tokens: Vec<_> = request
                .sequences
                .iter()
                .map(|own| (own.tokens.clone(), own.mask.clone()))
                .collect();
            let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
            let step = match kept.iter().position(|kept| kept.plan == plan && kept.tokens == tokens)
            {
                Some(index) => kept.remove(index).step,
                None => gpu
                    .checked(gpu.kernels.step(&request.sequences, &plan, self.lengths.as_ref()))?
                    .into(),
            };
            let stale =
                if horizon.is_some() { 0 } else { kept.len().saturating_sub(KEPT_STEPS - 1) };
            kept.drain(..stale);
            kept.push(Kept { tokens, plan, step: step.clone() });
            return Ok(Step::Gpu(step));
        }
        engine.plan(request)
    }
}

#[cfg(feature = "gpu")]
fn by_stream(engine: &Engine, lengths: &[usize]) -> Bytes {
    let heads = engine.layout().kv_heads();
    Bytes::from_elems(
        lengths.iter().flat_map(|&length| std::iter::repeat_n(length as u32, heads)).collect(),
    )
}
