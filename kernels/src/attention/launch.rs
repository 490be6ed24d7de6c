//! Launching a decode routine and the merge.

use super::blueprint::Blueprint;
use super::merge::{self, FloatsLaunch, LengthsLaunch, MergeBlueprint};
use super::routine::{Launch, Store};
use super::routines::{blueprint, implementation};
use super::work::{CallLaunch, partial_quads};
use crate::KernelError;
use crate::common::{element_type, whole};
use crate::inputs::{Attention, CacheBuffers, Chunk};
use crate::launcher::Launcher;
use crate::pack::values_argument;
use crate::step::{DeviceStep, List, Part};
use crate::store::StoreBlueprint;
use cubecl::prelude::*;
use cubecl::server::Handle;
use turboquant_core::Masking;

/// Rows for each compute unit from which the merge is bound by arithmetic, and not by latency.
const CROWD: usize = 24;

/// The bytes of a part's partial results, if the device can hold them.
pub(crate) fn scratch_bytes(launcher: &Launcher, part: &Part) -> Result<usize, KernelError> {
    let dims = [part.partials, launcher.spec.layout.kv_heads(), 4 * partial_quads(launcher.spec)];
    launcher.buffer_bytes("attention's scratch", &dims, 4)
}

const CHECKED: &str = "the step was checked when it was made";

/// What has become of a step's new tokens when attention starts.
#[derive(Clone, Copy)]
pub(crate) enum NewTokens<'a> {
    /// They are all in the cache, or there are none.
    Stored,
    /// They are coded, but not yet among the exact tokens.
    Coded(&'a Chunk),
    /// Nothing yet: the routine does this store.
    Given(&'a Chunk, &'a StoreBlueprint),
}

fn blueprint_of(launcher: &Launcher, part: &Part, attention: &Attention) -> Blueprint {
    let plain = blueprint(launcher, part.attention.expect(CHECKED)).expect(CHECKED);
    Blueprint {
        sparse: attention.sparse_values.is_some(),
        has_soft_cap: attention.soft_cap.is_some(),
        ..plain
    }
}

/// The store of a short part, if its routine can do that too.
pub(crate) fn store_in_routine(
    launcher: &Launcher,
    step: &DeviceStep,
    part: &Part,
    attention: &Attention,
) -> Option<StoreBlueprint> {
    let (plan, queries) = (part.attention?, step.outline.operation.queries(part.most_tokens)?);
    let store = implementation(plan.routine).store(
        blueprint_of(launcher, part, attention),
        part.tiles.count * launcher.spec.layout.kv_heads(),
        &launcher.capabilities,
    );
    store.filter(|_| queries.rows() <= plan.rows)
}

/// # Safety
/// `cache`, `attention` and any chunk have been checked against `step`, whose part this is.
pub(crate) unsafe fn launch(
    launcher: &Launcher,
    step: &DeviceStep,
    part: &Part,
    cache: &CacheBuffers,
    attention: &Attention,
    tokens: NewTokens,
) {
    let (operation, plan) = (step.outline.operation, part.attention.expect(CHECKED));
    let (shape, heads) = (operation.queries(1).expect(CHECKED), launcher.spec.layout.kv_heads());
    let (Attention { queries, output, .. }, precision) = (attention, cache.precision);
    let blueprint = blueprint_of(launcher, part, attention);
    let partials = launcher.client.empty(scratch_bytes(launcher, part).expect(CHECKED));
    let counted;
    let (pending, store) = match tokens {
        NewTokens::Stored => (None, None),
        NewTokens::Coded(chunk) => (Some(chunk), None),
        NewTokens::Given(chunk, &blueprint) => {
            counted = launcher.client.empty(4 * step.outline.records * heads);
            (None, Some(Store { blueprint, chunk, counted: &counted }))
        }
    };
    let is_counted = !operation.appends() || (step.advances && matches!(tokens, NewTokens::Stored));
    let call = |list: List, (lengths, is_counted): (&Handle, bool)| {
        CallLaunch::new(
            step.argument(),
            whole(lengths, 4),
            shape.group as u32,
            u32::from(shape.masking == Masking::Causal),
            u32::from(!is_counted),
            list.count as u32,
            list.start as u32,
            part.most_tokens as u32,
            plan.splits as u32,
            attention.scale,
            attention.soft_cap.into(),
        )
    };
    let routine = Launch {
        launcher,
        blueprint,
        grid: launcher.grid(part.tiles.count * heads),
        queries,
        cache,
        partials: &partials,
        call: call(part.tiles, (&step.lengths, is_counted)),
        store,
        negligible: attention.sparse_values.map(|sparse| sparse.threshold().ln()),
    };
    // SAFETY: the queries' strides stay inside their buffer, and rows are clamped to a sequence's. Pages are
    // clamped to its own, which the cache has, and a tile lies in one page. `partials` has a place for each row
    // and split.
    unsafe { implementation(plan.routine).launch(routine) };

    // With no chunk the queries stand in for it, and are never read as one.
    let (keys, values) = pending.map_or((queries, queries), |chunk| (&chunk.keys, &chunk.values));
    let width = launcher.vector_width(precision, &[queries, keys, values, output]).min(4);
    let (rows, device) = (part.tokens.count * heads * shape.group, &launcher.capabilities);
    let is_crowded = !device.is_software && rows > CROWD * device.compute_units;
    let advances = store.is_some() && step.advances;
    let options = [
        blueprint.has_soft_cap,
        attention.sink_logits.is_some(),
        attention.log_sum_exp.is_some(),
        advances,
        device.has_few_bindings(),
    ];
    let blueprint =
        MergeBlueprint::new(blueprint, plan.splits, pending.is_some(), is_crowded, options);
    let sink_logits =
        attention.sink_logits.as_ref().map(|logits| FloatsLaunch::new(whole(logits.handle(), 4)));
    // SAFETY: a row reads only positions that it sees. Each has an exact slot if it is stored, and is in the
    // pending chunk otherwise. The output and any log-sum-exp have every token, and any sink logits every head.
    unsafe {
        merge::merge::launch_unchecked(
            &launcher.client,
            launcher.grid(rows),
            CubeDim::new_1d(blueprint.units as u32),
            width,
            queries.argument(width),
            keys.argument(width),
            values_argument(launcher, values, width),
            whole(&cache.exact, precision.bytes()),
            whole(&partials, 4),
            output.argument(width),
            sink_logits.into(),
            attention.log_sum_exp.as_ref().map(|sums| sums.argument(1)).into(),
            advances.then(|| LengthsLaunch::new(whole(&step.lengths, 4))).into(),
            call(
                part.tokens,
                store.map_or((&step.lengths, is_counted), |store| (store.counted, true)),
            ),
            blueprint,
            element_type(precision),
        );
    }
}
