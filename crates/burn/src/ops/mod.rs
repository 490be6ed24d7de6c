//! The backend extension. Its operations trust their arguments, which `QuantizedKv` has checked.

#[cfg(feature = "cube")]
mod cube;
mod flex;

use crate::engine::{Engine, Listed, Plan};
use crate::layer::SinkLogits;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, ExtensionType, backend_extension};
use std::ops::Range;
use std::sync::Arc;
use turboquant_core::{PageTable, Side, SparseValues, Workload};

/// The macros below name `burn::backend::fusion`, which burn has only when its fusion is on. With
/// this in its place the extension is there for fusion whichever crate turns that on.
mod burn {
    pub mod backend {
        pub use ::burn::backend::*;
        #[cfg(feature = "cube")]
        pub use burn_fusion as fusion;
    }
}

#[cfg(feature = "cube")]
use {::burn::tensor::DType, burn_fusion::custom::TensorSpec};

/// A cache's tensors, as `turboquant_kernels::CacheHandles` describes them.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "cube"))]
pub(crate) struct Buffers<B: Backend> {
    pub pool: IntTensor<B>,
    pub exact: FloatTensor<B>,
    pub lengths: IntTensor<B>,
    pub table: IntTensor<B>,
}

/// The host's side of a cache.
#[derive(Clone)]
pub(crate) struct Context {
    pub engine: Arc<Engine>,
    pub table: Arc<PageTable>,
    /// In a shared pool, it stands for the buffers' own lengths and table.
    pub listed: Option<Arc<Listed>>,
    pub sink_logits: Option<Arc<SinkLogits>>,
}

/// A buffer that is cut into equal rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Part {
    Pages,
    /// Each has one sequence's exact tokens.
    Slots,
}

/// Some rows of a buffer.
#[derive(Clone)]
pub(crate) struct Rows {
    #[cfg_attr(not(feature = "cube"), allow(dead_code, reason = "the CPU copies with no engine"))]
    pub engine: Arc<Engine>,
    pub part: Part,
    pub ids: Vec<u32>,
    pub words: usize,
}

#[derive(Clone)]
pub(crate) struct Attention {
    #[cfg_attr(not(feature = "cube"), allow(dead_code, reason = "the CPU has one plan"))]
    pub plan: Plan,
    pub workload: Workload,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    pub sparse_values: Option<SparseValues>,
    pub value_dim: usize,
}

impl Attention {
    fn output_dims(&self, queries: &burn::backend::Shape) -> [usize; 4] {
        let [sequences, heads, tokens, _] = queries.dims();
        [sequences, heads, tokens, self.value_dim]
    }

    fn sum_dims(&self, queries: &burn::backend::Shape) -> [usize; 4] {
        let [sequences, heads, tokens, _] = queries.dims();
        [sequences, heads, tokens, 1]
    }

    #[cfg(feature = "cube")]
    fn output(&self, queries: &TensorSpec) -> TensorSpec {
        TensorSpec::new(self.output_dims(&queries.shape).into(), queries.dtype)
    }
}

#[backend_extension(Cube: cfg(feature = "cube"), Flex, Fusion: cfg(feature = "cube"))]
pub(crate) trait KvOps: Backend {
    /// `queries` are not read unless the tokens have any.
    #[fusion(meta = |buffers, _, _, _, _, _| buffers.clone())]
    fn kv_append(
        #[extension_type] buffers: Buffers<Self>,
        queries: FloatTensor<Self>,
        keys: FloatTensor<Self>,
        values: FloatTensor<Self>,
        context: Context,
        has_queries: bool,
    ) -> Buffers<Self>;

    /// Gives each sequence's last token the last of `queries`.
    #[fusion(meta = |buffers, _, _| buffers.clone())]
    fn kv_keep_queries(
        #[extension_type] buffers: Buffers<Self>,
        queries: FloatTensor<Self>,
        context: Context,
    ) -> Buffers<Self>;

    #[fusion(meta = |buffers, queries, _, _, _, attention| (buffers.clone(), attention.output(queries)))]
    fn kv_forward(
        #[extension_type] buffers: Buffers<Self>,
        queries: FloatTensor<Self>,
        keys: FloatTensor<Self>,
        values: FloatTensor<Self>,
        context: Context,
        attention: Attention,
    ) -> (Buffers<Self>, FloatTensor<Self>);

    #[fusion(meta = |buffers, queries, _, attention| (buffers.clone(), attention.output(queries)))]
    fn kv_attend(
        #[extension_type] buffers: Buffers<Self>,
        queries: FloatTensor<Self>,
        context: Context,
        attention: Attention,
    ) -> (Buffers<Self>, FloatTensor<Self>);

    /// The output and its log-sum-exp. `keys` and `values` are appended if the queries are causal, and
    /// are otherwise not read.
    #[fusion(meta = |buffers, queries, _, _, _, attention| (
        buffers.clone(),
        attention.output(queries),
        TensorSpec::new(attention.sum_dims(&queries.shape).into(), DType::F32),
    ))]
    fn kv_partial(
        #[extension_type] buffers: Buffers<Self>,
        queries: FloatTensor<Self>,
        keys: FloatTensor<Self>,
        values: FloatTensor<Self>,
        context: Context,
        attention: Attention,
    ) -> (Buffers<Self>, FloatTensor<Self>, FloatTensor<Self>);

    #[fusion(meta = |buffers, _, _| buffers.clone())]
    fn kv_refill(
        #[extension_type] buffers: Buffers<Self>,
        context: Context,
        positions: Range<usize>,
    ) -> Buffers<Self>;

    /// The words of some rows, one after another.
    #[fusion(meta = |buffers, rows| (buffers.clone(), TensorSpec::new([rows.ids.len() * rows.words].into(), DType::U32)))]
    fn kv_gather(
        #[extension_type] buffers: Buffers<Self>,
        rows: Rows,
    ) -> (Buffers<Self>, IntTensor<Self>);

    #[fusion(meta = |buffers, _, _| buffers.clone())]
    fn kv_scatter(
        #[extension_type] buffers: Buffers<Self>,
        words: IntTensor<Self>,
        rows: Rows,
    ) -> Buffers<Self>;

    #[fusion(meta = |buffers, _, _, _, dims| (buffers.clone(), TensorSpec::new((*dims).into(), buffers.exact.dtype)))]
    fn kv_dequantize(
        #[extension_type] buffers: Buffers<Self>,
        context: Context,
        side: Side,
        first: usize,
        dims: [usize; 4],
    ) -> (Buffers<Self>, FloatTensor<Self>);

    /// A copy of the first length.
    #[fusion(meta = |buffers| (buffers.clone(), TensorSpec::new([1].into(), buffers.lengths.dtype)))]
    fn kv_length(#[extension_type] buffers: Buffers<Self>) -> (Buffers<Self>, IntTensor<Self>);

    /// Writes `source` into the very buffer of `target`, which no operation of burn's promises.
    #[fusion(meta = |target, _| target.clone())]
    fn overwrite_floats(target: FloatTensor<Self>, source: FloatTensor<Self>) -> FloatTensor<Self>;

    #[fusion(meta = |target, _| target.clone())]
    fn overwrite_ints(target: IntTensor<Self>, source: IntTensor<Self>) -> IntTensor<Self>;

    /// A copy in a buffer of its own.
    #[fusion(meta = |source| source.clone())]
    fn duplicate_floats(source: FloatTensor<Self>) -> FloatTensor<Self>;

    #[fusion(meta = |source| source.clone())]
    fn duplicate_ints(source: IntTensor<Self>) -> IntTensor<Self>;
}
