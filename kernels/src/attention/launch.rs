//! Launching a decode routine and the merge.

use super::blueprint::Blueprint;
use super::merge;
use super::routine::{Launch, Store};
use super::routines::{blueprint, implementation};
use super::work::partial_quads;
use crate::KernelError;
use crate::inputs::{Attention, CacheBuffers, Chunk};
use crate::launcher::Launcher;
use crate::step::{DeviceStep, Part};
use crate::store::StoreBlueprint;

/// The bytes of a part's partial results and staged tiles, if the device can hold them.
pub(crate) fn scratch_bytes(launcher: &Launcher, part: &Part) -> Result<usize, KernelError> {
    let staged =
        launcher.buffer_bytes(SCRATCH, &[part.slabs.map_or(0, |slabs| slabs.bytes / 4)], 4)?;
    Ok(staged + partial_bytes(launcher, part)?)
}

fn partial_bytes(launcher: &Launcher, part: &Part) -> Result<usize, KernelError> {
    let dims =
        [part.partials.max(1), launcher.spec.layout.kv_heads(), 4 * partial_quads(launcher.spec)];
    launcher.buffer_bytes(SCRATCH, &dims, 4)
}

/// Past so many, one plane would take longer over a row's partial results than a launch of their own.
const MOST_FINISHED_SPLITS: usize = 48;

const SCRATCH: &str = "attention's scratch";
const CHECKED: &str = "the step was checked when it was made";

/// What has become of a step's new tokens when attention starts.
#[derive(Clone, Copy)]
pub(crate) enum NewTokens<'a> {
    /// They are all in the cache, or there are none.
    Stored,
    /// They are coded, and those that are read exactly come from this chunk.
    Coded(&'a Chunk),
    /// Nothing yet: the routine does this store.
    Given(&'a Chunk, &'a StoreBlueprint),
}

fn blueprint_of(
    launcher: &Launcher,
    step: &DeviceStep,
    part: &Part,
    attention: &Attention,
) -> Blueprint {
    let (plan, queries) =
        part.attention.zip(step.outline.operation.queries(part.most_tokens)).expect(CHECKED);
    let (plain, routine, device) = (
        blueprint(launcher, plan).expect(CHECKED),
        implementation(plan.routine),
        &launcher.capabilities,
    );
    let has_sights = step.outline.has_sights;
    let is_small =
        queries.rows() <= plan.rows && plan.splits <= MOST_FINISHED_SPLITS && !has_sights;
    let fits =
        || routine.shared_bytes(Blueprint { finishes: true, ..plain }) <= device.shared_bytes;
    let has_soft_cap = attention.soft_cap.is_some();
    Blueprint {
        sparse: attention.sparse_values.is_some(),
        has_soft_cap,
        finishes: is_small && routine.can_finish(plain) && fits(),
        options: [
            has_soft_cap,
            attention.sink_logits.is_some(),
            attention.log_sum_exp.is_some(),
            device.has_few_bindings(),
            has_sights,
        ],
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
    let (blueprint, cubes) = (
        blueprint_of(launcher, step, part, attention),
        part.tiles.count * launcher.spec.layout.kv_heads(),
    );
    implementation(part.attention?.routine)
        .store(blueprint, cubes, &launcher.capabilities)
        .filter(|_| blueprint.finishes)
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
    let partials = launcher.client.empty(partial_bytes(launcher, part).expect(CHECKED));
    let (pending, store) = match tokens {
        NewTokens::Stored => (None, None),
        NewTokens::Coded(chunk) => (Some(chunk), None),
        NewTokens::Given(chunk, &blueprint) => (None, Some(Store { blueprint, chunk })),
    };
    let blueprint = blueprint_of(launcher, step, part, attention);
    let launch = Launch {
        launcher,
        step,
        part,
        blueprint,
        attention,
        cache,
        partials: &partials,
        is_counted: !operation.has_new_tokens()
            || (step.advances && matches!(tokens, NewTokens::Stored)),
        pending,
        store,
    };
    // SAFETY: the queries' strides stay inside their buffer, and rows are clamped to a sequence's. Pages are
    // clamped to its own, which the cache has, and a tile lies in one page. `partials` has a place for each row
    // and split that leaves one.
    unsafe { implementation(plan.routine).launch(launch) };
    if part.slabs.is_none() && !blueprint.finishes {
        // SAFETY: the caller's.
        unsafe { merge::launch::launch(launch, plan.splits) };
    }
}
