//! The backend extension. Its operations trust their arguments, which have been checked.
//!
//! Tensors are `[batch, heads, tokens, dim]`, or packed as `[tokens, heads, dim]`. An output is written in place.

#![allow(clippy::too_many_arguments, reason = "the extension takes each tensor by itself")]

#[cfg(feature = "cube")]
mod cube;
mod flex;

use crate::layer::Layer;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, ExtensionType, backend_extension};
use std::sync::Arc;
use turboquant_core::Side;
use turboquant_runtime::{OwnPages, Step};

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

/// A layer's memory.
#[derive(ExtensionType)]
#[extension_type(fusion: cfg(feature = "cube"))]
pub(crate) struct Buffers<B: Backend> {
    pub pages: IntTensor<B>,
    pub exact: FloatTensor<B>,
}

/// A step on one layer.
#[derive(Clone)]
pub(crate) struct Call {
    pub layer: Arc<Layer>,
    pub step: Step,
}

/// The lengths that a GPU keeps of a layer's own sequences.
#[derive(Clone)]
#[cfg_attr(not(feature = "cube"), allow(dead_code, reason = "the CPU keeps none"))]
pub(crate) struct Counted {
    pub layer: Arc<Layer>,
    pub pages: Arc<OwnPages>,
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
    pub layer: Arc<Layer>,
    pub part: Part,
    pub ids: Vec<u32>,
    pub words: usize,
}

#[backend_extension(Cube: cfg(feature = "cube"), Flex, Fusion: cfg(feature = "cube"), Remote: cfg(feature = "remote"))]
pub(crate) trait KvOps: Backend {
    /// `queries` are not read unless the tokens have any.
    #[fusion(meta = |buffers, _, _, _, _, _| buffers.clone())]
    fn kv_append(
        #[extension_type] buffers: Buffers<Self>,
        queries: FloatTensor<Self>,
        keys: FloatTensor<Self>,
        values: FloatTensor<Self>,
        call: Call,
        has_queries: bool,
    ) -> Buffers<Self>;

    /// Gives each sequence's last token the last of its `queries`.
    #[fusion(meta = |buffers, _, _| buffers.clone())]
    fn kv_keep_queries(
        #[extension_type] buffers: Buffers<Self>,
        queries: FloatTensor<Self>,
        call: Call,
    ) -> Buffers<Self>;

    /// `keys` and `values` are not read unless the step has a chunk.
    #[fusion(meta = |buffers, output, _, _, _, _| (buffers.clone(), output.clone()))]
    fn kv_attend(
        #[extension_type] buffers: Buffers<Self>,
        output: FloatTensor<Self>,
        queries: FloatTensor<Self>,
        keys: FloatTensor<Self>,
        values: FloatTensor<Self>,
        call: Call,
    ) -> (Buffers<Self>, FloatTensor<Self>);

    /// The same, with the log-sum-exp in `sums`.
    #[fusion(meta = |buffers, output, sums, _, _, _, _| (buffers.clone(), output.clone(), sums.clone()))]
    fn kv_partial(
        #[extension_type] buffers: Buffers<Self>,
        output: FloatTensor<Self>,
        sums: FloatTensor<Self>,
        queries: FloatTensor<Self>,
        keys: FloatTensor<Self>,
        values: FloatTensor<Self>,
        call: Call,
    ) -> (Buffers<Self>, FloatTensor<Self>, FloatTensor<Self>);

    /// The same on the two tiers of a layer.
    #[fusion(meta = |recent, old, output, sums, _, _, _, _| (recent.clone(), old.clone(), output.clone(), sums.clone()))]
    fn kv_tiers(
        #[extension_type] recent: Buffers<Self>,
        #[extension_type] old: Buffers<Self>,
        output: FloatTensor<Self>,
        sums: FloatTensor<Self>,
        queries: FloatTensor<Self>,
        keys: FloatTensor<Self>,
        values: FloatTensor<Self>,
        calls: [Call; 2],
    ) -> (Buffers<Self>, Buffers<Self>, FloatTensor<Self>, FloatTensor<Self>);

    #[fusion(meta = |buffers, _, _| buffers.clone())]
    fn kv_refill(
        #[extension_type] buffers: Buffers<Self>,
        call: Call,
        behind: usize,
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

    /// `output` is flat, so that no backend pads its rows.
    #[fusion(meta = |buffers, output, _, _, _, _| (buffers.clone(), output.clone()))]
    fn kv_dequantize(
        #[extension_type] buffers: Buffers<Self>,
        output: FloatTensor<Self>,
        call: Call,
        side: Side,
        behind: usize,
        dims: [usize; 4],
    ) -> (Buffers<Self>, FloatTensor<Self>);

    /// A copy of the length that a GPU has of one sequence.
    #[fusion(meta = |buffers, _, _| (buffers.clone(), TensorSpec::new([1].into(), DType::U32)))]
    fn kv_length(
        #[extension_type] buffers: Buffers<Self>,
        counted: Counted,
        sequence: usize,
    ) -> (Buffers<Self>, IntTensor<Self>);

    #[fusion(meta = |buffers, _, _| buffers.clone())]
    fn kv_set_lengths(
        #[extension_type] buffers: Buffers<Self>,
        counted: Counted,
        lengths: Vec<usize>,
    ) -> Buffers<Self>;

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

/// [`KvOps::kv_tiers`] as one tier after the other. The old one adds to the recent one's results.
pub(crate) fn tiers_in_turn<B: KvOps>(
    [recent, old]: [Buffers<B>; 2],
    [output, sums, queries, keys, values]: [FloatTensor<B>; 5],
    [first, second]: [Call; 2],
) -> (Buffers<B>, Buffers<B>, FloatTensor<B>, FloatTensor<B>) {
    let (recent, output, sums) =
        B::kv_partial(recent, output, sums, queries.clone(), keys.clone(), values.clone(), first);
    let (old, output, sums) = B::kv_partial(old, output, sums, queries, keys, values, second);
    (recent, old, output, sums)
}
