//! Launching a decode routine and the merge.

use super::merge::{self, Floats, FloatsLaunch, MergeBlueprint};
use super::plan::{AttentionPlan, Blueprint, Routine};
use super::work::{CallLaunch, partial_quads};
use super::{cooperative, mma, portable};
use crate::host::tensor::{element_type, whole};
use crate::{Chunk, DeviceCache, DeviceTensor, KernelError, Kernels, Queries, SplitTable};
use cubecl::prelude::*;
use turboquant_core::{Masking, QueryShape};

/// Rows for each compute unit from which the merge is bound by arithmetic, and not by latency.
const CROWD: usize = 24;

/// An attention call that has passed every check.
pub(crate) struct Attention {
    plan: AttentionPlan,
    blueprint: Blueprint,
    shape: QueryShape,
    scratch_bytes: usize,
}

impl Kernels {
    pub(crate) fn prepare_attention(
        &self,
        sequences: usize,
        shape: QueryShape,
        plan: AttentionPlan,
    ) -> Result<Attention, KernelError> {
        let blueprint = plan.blueprint(self.spec, &self.capabilities)?;
        let heads = self.spec.layout.kv_heads();
        let scratch = [
            sequences,
            heads,
            shape.group,
            shape.tokens,
            plan.splits,
            4 * partial_quads(self.spec),
        ];
        let scratch_bytes = self.buffer_bytes("attention's scratch", &scratch, 4)?;
        Ok(Attention { plan, blueprint, shape, scratch_bytes })
    }

    /// `queries`, `pending` and the contiguous `output` have been checked against `cache`. A pending
    /// chunk is coded, but not yet committed, and the lengths lack `uncounted` tokens.
    pub(crate) fn launch_attention(
        &self,
        cache: &DeviceCache,
        queries: &Queries,
        pending: Option<&Chunk>,
        uncounted: usize,
        attention: &Attention,
        output: &DeviceTensor,
    ) {
        let Attention { plan, blueprint, shape, scratch_bytes } = *attention;
        let (handles, precision) = (cache.handles(), cache.precision());
        let partials = self.client.empty(scratch_bytes);
        let table = queries.split_table.as_ref();
        let parts = table.map_or(cache.sequences() * plan.splits, |table| table.parts);
        let cubes = parts * self.spec.layout.kv_heads() * shape.rows().div_ceil(plan.rows);
        let can_skip = matches!(plan.routine, Routine::Portable | Routine::RegisterMma);
        let blueprint =
            Blueprint { sparse: can_skip && queries.sparse_values.is_some(), ..blueprint };
        let call = || {
            CallLaunch::new(
                cache.streams() as u32,
                shape.group as u32,
                shape.tokens as u32,
                u32::from(shape.masking == Masking::Causal),
                uncounted as u32,
                cache.capacity() as u32,
                plan.splits as u32,
                parts as u32,
                cache.homes() as u32,
                queries.scale,
                queries.soft_cap.into(),
                table.map(SplitTable::argument).into(),
            )
        };

        let [key_run, value_run] = plan.routine.runs(blueprint);
        // The routines take the same arguments, but as types of their own.
        macro_rules! launch {
            ($($kernel:ident)::+, $cube_dim:expr, $width:expr $(, $sparse:expr)? $(; $($size:expr),+ $(; $operand:expr)?)?) => {
                $($kernel)::+::launch_unchecked(
                    &self.client,
                    self.grid(cubes),
                    $cube_dim,
                    key_run.vector_words(),
                    value_run.vector_words(),
                    $($($size,)+)?
                    queries.tensor.argument($width),
                    whole(&handles.pool, 4),
                    whole(&handles.pool, 4),
                    whole(&handles.pool, 4),
                    whole(&self.constants, 4),
                    cache.pages_argument(),
                    whole(&handles.lengths, 4),
                    whole(&handles.exact, precision.bytes()),
                    whole(&partials, 4),
                    call(),
                    $($sparse,)?
                    blueprint,
                    element_type(precision),
                    $($($operand,)?)?
                )
            };
        }
        let negligible = queries.sparse_values.map(|sparse| sparse.threshold().ln());
        let (units, lanes) = (plan.units as u32, mma::LANES as u32);
        let planes = CubeDim::new_2d(lanes, units / lanes);
        // SAFETY: the queries' strides stay inside their buffer, and rows are clamped to the call's.
        // Pages are clamped to the sequence's, whose ids are inside the pool, and a tile lies in one
        // page. `partials` has a place for each stream, row and split. A split table has the
        // cache's sequences, and no more splits than the plan.
        unsafe {
            match plan.routine {
                Routine::Portable if self.capabilities.has_few_bindings() => {
                    portable::decode_by_words::launch_unchecked(
                        &self.client,
                        self.grid(cubes),
                        CubeDim::new_1d(units),
                        queries.tensor.argument(1),
                        whole(&handles.pool, 4),
                        whole(&self.constants, 4),
                        cache.pages_argument(),
                        whole(&handles.lengths, 4),
                        whole(&handles.exact, precision.bytes()),
                        whole(&partials, 4),
                        call(),
                        negligible.into(),
                        Blueprint { vector_words: 1, ..blueprint },
                        element_type(precision),
                    )
                }
                Routine::Portable => {
                    launch!(portable::decode_portable, CubeDim::new_1d(units), 1, negligible.into())
                }
                Routine::RegisterMma => {
                    launch!(mma::decode_mma, planes, 1, negligible.into())
                }
                Routine::StagedMma => {
                    let width = self.vector_width(precision, &[&queries.tensor]).min(4);
                    launch!(mma::staged::decode_staged, planes, width; width)
                }
                Routine::Cooperative => {
                    let cores = blueprint.cores.expect("the plan was checked");
                    let (width, (operand, per_word)) = (cores.plane_width as u32, cores.operand());
                    launch!(
                        cooperative::decode_cooperative,
                        CubeDim::new_2d(width, units / width), 1;
                        per_word * cores.store_words, cores.store_words, per_word;
                        operand
                    )
                }
            }
        }

        // With no chunk the queries stand in for it, and are never read as one.
        let (keys, values) = pending
            .map_or((&queries.tensor, &queries.tensor), |chunk| (&chunk.keys, &chunk.values));
        let width = self.vector_width(precision, &[&queries.tensor, keys, values]).min(4);
        let rows = cache.streams() * shape.rows();
        let is_crowded =
            !self.capabilities.is_software && rows > CROWD * self.capabilities.compute_units;
        let blueprint = MergeBlueprint::new(blueprint, plan.splits, pending.is_some(), is_crowded);
        // SAFETY: a row reads only positions that it sees. Each has an exact slot if it is stored,
        // and is in the pending chunk otherwise. `output` has a vector for each row, any log-sum-exp
        // a float, and any sink logits one for each head.
        unsafe {
            merge::merge::launch_unchecked(
                &self.client,
                self.grid(rows),
                CubeDim::new_1d(blueprint.units as u32),
                width,
                queries.tensor.argument(width),
                keys.argument(width),
                self.values_argument(values, width),
                whole(&handles.exact, precision.bytes()),
                whole(&self.constants, 4),
                whole(&handles.lengths, 4),
                whole(&partials, 4),
                whole(output.handle(), precision.bytes()),
                floats(&queries.sink_logits),
                floats(&queries.log_sum_exp),
                call(),
                blueprint,
                element_type(precision),
            );
        }
    }
}

fn floats(tensor: &Option<DeviceTensor>) -> ComptimeOptionArgs<Floats> {
    tensor.as_ref().map(|tensor| FloatsLaunch::new(whole(tensor.handle(), 4))).into()
}
