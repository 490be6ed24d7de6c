//! Whether a call's tensors suit its cache. The unchecked launches rest on this.

use super::limits::{BINDINGS, LEAST_BINDINGS, check_bindings};
use crate::{AttentionPlan, Chunk, DeviceCache, DeviceTensor, KernelError, Kernels, Queries};
use turboquant_core::{Format, Masking, Precision, QueryShape};

impl Kernels {
    pub(super) fn check_layout(&self, cache: &DeviceCache) -> Result<(), KernelError> {
        if cache.layout() == self.layout() { Ok(()) } else { Err(KernelError::ForeignCache) }
    }

    pub(super) fn check_chunk(
        &self,
        cache: &DeviceCache,
        chunk: &Chunk,
        sequences: usize,
    ) -> Result<(), KernelError> {
        self.check_layout(cache)?;
        self.check_store_plan(chunk.plan)?;
        let shape = self.layout().shape();
        let dims = |dim| [sequences, shape.kv_heads, chunk.tokens(), dim];
        check_argument("keys", &chunk.keys, dims(shape.key_dim), cache.precision())?;
        check_argument("values", &chunk.values, dims(shape.value_dim), cache.precision())?;
        let check =
            |queries| self.check_query_tensor(queries, sequences, chunk.tokens(), cache).map(drop);
        chunk.queries.as_ref().map_or(Ok(()), check)
    }

    /// Returns the query heads of each KV head.
    pub(super) fn check_query_tensor(
        &self,
        queries: &DeviceTensor,
        sequences: usize,
        tokens: usize,
        cache: &DeviceCache,
    ) -> Result<usize, KernelError> {
        let shape = self.layout().shape();
        let group = queries.dims()[1].div_ceil(shape.kv_heads);
        let expected = [sequences, group * shape.kv_heads, tokens, shape.key_dim];
        check_argument("queries", queries, expected, cache.precision()).map(|()| group)
    }

    pub(super) fn check_queries(
        &self,
        cache: &DeviceCache,
        queries: &Queries,
        plan: AttentionPlan,
    ) -> Result<QueryShape, KernelError> {
        self.check_layout(cache)?;
        if let Some(table) = &queries.split_table {
            table.check(cache.sequences(), plan)?;
        }
        let in_merge =
            usize::from(queries.sink_logits.is_some()) + usize::from(queries.log_sum_exp.is_some());
        let needed = match self.capabilities.has_few_bindings() {
            true => LEAST_BINDINGS + in_merge,
            false => BINDINGS + in_merge.saturating_sub(1),
        };
        check_bindings(&self.capabilities, needed + usize::from(queries.split_table.is_some()))?;
        let [_, heads, tokens, _] = queries.tensor.dims();
        let group = self.check_query_tensor(&queries.tensor, cache.sequences(), tokens, cache)?;
        let sinks = ("sink logits", &queries.sink_logits, [1, heads, 1, 1]);
        let sums = ("the log-sum-exp", &queries.log_sum_exp, [cache.sequences(), heads, tokens, 1]);
        for (what, tensor, dims) in [sinks, sums] {
            if let Some(tensor) = tensor {
                check_argument(what, tensor, dims, Precision::F32)?;
                // The merge takes no strides of these.
                DeviceTensor::contiguous(tensor.handle().clone(), dims, Precision::F32)?;
            }
        }
        Ok(QueryShape { group, tokens, masking: queries.masking })
    }
}

/// The ring has the windows of the tokens just added, or else of the last few.
pub(super) fn check_causal(queries: &Queries, added: usize) -> Result<(), KernelError> {
    let (given, most) = (queries.tensor.dims()[2], added.max(Format::SPARE_TOKENS + 1));
    if queries.masking == Masking::Causal && given > most {
        Err(KernelError::CausalQueries { given, most })
    } else {
        Ok(())
    }
}

fn check_argument(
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
