//! Whether a layer's buffers suit a step. The unchecked launches rest on this.

use crate::device::{BINDINGS, LEAST_BINDINGS};
use crate::launcher::Launcher;
use crate::{Attention, CacheBuffers, Chunk, DeviceStep, DeviceTensor, KernelError};
use turboquant_core::Precision;

/// A step, and a cache that has been found to hold its pages and slots.
pub(crate) struct Arguments<'a> {
    launcher: &'a Launcher,
    step: &'a DeviceStep,
    precision: Precision,
}

/// The bytes of so many pages and slots, if the device can hold them.
pub(crate) fn cache_bytes(
    launcher: &Launcher,
    pages: usize,
    slots: usize,
    precision: Precision,
) -> Result<[usize; 2], KernelError> {
    if !launcher.capabilities.precisions.contains(&precision) {
        return Err(KernelError::UnsupportedPrecision { precision });
    }
    let layout = launcher.spec.layout;
    let exact = [slots, layout.kv_heads(), layout.exact_elements_per_head()];
    Ok([
        launcher.buffer_bytes("the page pool", &[pages, layout.page_words()], 4)?,
        launcher.buffer_bytes("the exact tokens", &exact, precision.bytes())?,
    ])
}

impl<'a> Arguments<'a> {
    pub fn new(
        launcher: &'a Launcher,
        step: &'a DeviceStep,
        cache: &CacheBuffers,
    ) -> Result<Self, KernelError> {
        let needed = cache_bytes(launcher, step.extent.pages, step.extent.slots, cache.precision)?;
        let holds = |(buffer, bytes): (&cubecl::server::Handle, usize)| {
            buffer.size_in_used() >= bytes as u64
                && buffer.offset_start.unwrap_or(0).is_multiple_of(16)
        };
        if step.outline.layout == launcher.spec.layout
            && [&cache.pages, &cache.exact].into_iter().zip(needed).all(holds)
        {
            Ok(Self { launcher, step, precision: cache.precision })
        } else {
            Err(KernelError::ForeignCache)
        }
    }

    pub fn chunk(&self, chunk: &Chunk) -> Result<(), KernelError> {
        let shape = self.launcher.spec.layout.shape();
        let [sequences, _, tokens, _] = self.outer_dims(&chunk.keys);
        let dims = |dim| [sequences, shape.kv_heads, tokens, dim];
        check("keys", &chunk.keys, dims(shape.key_dim), self.precision)?;
        check("values", &chunk.values, dims(shape.value_dim), self.precision)?;
        chunk.queries.as_ref().map_or(Ok(()), |queries| self.queries(queries, None))
    }

    /// With no `group`, any will do.
    pub fn queries(&self, queries: &DeviceTensor, group: Option<usize>) -> Result<(), KernelError> {
        let (shape, dim) =
            (self.launcher.spec.layout.shape(), self.launcher.spec.layout.query_dim());
        let [sequences, heads, tokens, _] = self.outer_dims(queries);
        let heads = group.unwrap_or(heads.div_ceil(shape.kv_heads)) * shape.kv_heads;
        check("queries", queries, [sequences, heads, tokens, dim], self.precision)
    }

    pub fn attention(&self, attention: &Attention, group: usize) -> Result<(), KernelError> {
        let Attention { queries, output, sink_logits, log_sum_exp, .. } = attention;
        let in_merge = usize::from(sink_logits.is_some()) + usize::from(log_sum_exp.is_some());
        self.launcher.check_bindings(match self.launcher.capabilities.has_few_bindings() {
            true => LEAST_BINDINGS + in_merge,
            false => BINDINGS + in_merge.saturating_sub(1),
        })?;
        if attention.sparse_values.is_some() && self.launcher.spec.layout.variant().is_latent {
            return Err(KernelError::Step {
                reason: "a latent is read for its scores, so none can be skipped",
            });
        }
        self.queries(queries, Some(group))?;
        let [sequences, heads, tokens, _] = queries.dims();
        let value_dim = self.launcher.spec.layout.values().dim;
        check("the output", output, [sequences, heads, tokens, value_dim], self.precision)?;
        if let Some(sums) = log_sum_exp {
            check("the log-sum-exp", sums, [sequences, heads, tokens, 1], Precision::F32)?;
        }
        sink_logits.as_ref().map_or(Ok(()), |logits| {
            contiguous("sink logits", logits, [1, heads, 1, 1], Precision::F32)
        })
    }

    /// A dense copy, with a row for each sequence.
    pub fn dense(&self, output: &DeviceTensor, dim: usize) -> Result<(), KernelError> {
        let (heads, tokens) = (self.launcher.spec.layout.kv_heads(), self.outer_dims(output)[2]);
        contiguous(
            "the dense copy",
            output,
            [self.step.outline.records, heads, tokens, dim],
            self.precision,
        )
    }

    /// Those of `tensor`, changed where they lack a sequence or a token of the step.
    fn outer_dims(&self, tensor: &DeviceTensor) -> [usize; 4] {
        let [sequences, heads, tokens, dim] = tensor.dims();
        let sequences = if sequences == 1 { 1 } else { self.step.outline.records };
        [sequences, heads, tokens.max(self.step.extent.tokens), dim]
    }
}

fn check(
    what: &'static str,
    tensor: &DeviceTensor,
    dims: [usize; 4],
    precision: Precision,
) -> Result<(), KernelError> {
    if tensor.dims() != dims {
        Err(KernelError::Shape { what, expected: dims, given: tensor.dims() })
    } else if tensor.precision() != precision {
        Err(KernelError::Precision { what, expected: precision, given: tensor.precision() })
    } else {
        Ok(())
    }
}

/// For a kernel that takes no strides of it.
fn contiguous(
    what: &'static str,
    tensor: &DeviceTensor,
    dims: [usize; 4],
    precision: Precision,
) -> Result<(), KernelError> {
    check(what, tensor, dims, precision)?;
    DeviceTensor::contiguous(tensor.handle().clone(), dims, precision).map(drop)
}
