//! Launching a decode routine and the merge.

use super::blueprint::Blueprint;
use super::merge;
use super::mma::tiers;
use super::routine::{Launch, Store};
use super::routines::{blueprint, can_finish, implementation};
use super::work::partial_quads;
use crate::KernelError;
use crate::inputs::{Attention, Chunk};
use crate::launcher::{Launcher, Site};
use crate::step::Part;
use crate::store::StoreBlueprint;
use cubecl::server::Handle;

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

fn blueprint_of(Site { launcher, step, part, .. }: Site, attention: &Attention) -> Blueprint {
    let (plan, queries) =
        part.attention.zip(step.outline.operation.queries(part.most_tokens)).expect(CHECKED);
    let plain = blueprint(launcher, plan).expect(CHECKED);
    let has_sights = step.outline.has_sights;
    let is_small =
        queries.rows() <= plan.rows && plan.splits <= MOST_FINISHED_SPLITS && !has_sights;
    let has_soft_cap = attention.soft_cap.is_some();
    Blueprint {
        sparse: attention.sparse_values.is_some(),
        has_soft_cap,
        finishes: is_small && can_finish(launcher, plan.routine, plain),
        options: [
            has_soft_cap,
            attention.sink_logits.is_some(),
            attention.log_sum_exp.is_some(),
            launcher.capabilities.has_few_bindings(),
            has_sights,
        ],
        ..plain
    }
}

/// The store of a short part, if its routine can do that too.
pub(crate) fn store_in_routine(site: Site, attention: &Attention) -> Option<StoreBlueprint> {
    let (Site { launcher, part, .. }, blueprint) = (site, blueprint_of(site, attention));
    let cubes = part.tiles.count * launcher.spec.layout.kv_heads();
    implementation(part.attention?.routine)
        .store(blueprint, cubes, &launcher.capabilities)
        .filter(|_| blueprint.finishes)
}

fn partials_for(Site { launcher, part, .. }: Site) -> Handle {
    launcher.client.empty(partial_bytes(launcher, part).expect(CHECKED))
}

fn launch_of<'a>(
    site: Site<'a>,
    attention: &'a Attention,
    partials: &'a Handle,
    tokens: NewTokens<'a>,
) -> Launch<'a> {
    let Site { launcher, step, part, cache } = site;
    let (pending, store) = match tokens {
        NewTokens::Stored => (None, None),
        NewTokens::Coded(chunk) => (Some(chunk), None),
        NewTokens::Given(chunk, &blueprint) => (None, Some(Store { blueprint, chunk })),
    };
    Launch {
        launcher,
        step,
        part,
        blueprint: blueprint_of(site, attention),
        attention,
        cache,
        partials,
        is_counted: !step.outline.operation.has_new_tokens()
            || (step.advances && matches!(tokens, NewTokens::Stored)),
        pending,
        store,
    }
}

/// # Safety
/// `attention` and any chunk have been checked against the site's step.
pub(crate) unsafe fn launch(site: Site, attention: &Attention, tokens: NewTokens) {
    let (plan, partials) = (site.part.attention.expect(CHECKED), partials_for(site));
    let launch = launch_of(site, attention, &partials, tokens);
    // SAFETY: the queries' strides stay inside their buffer, and rows are clamped to a sequence's. Pages are
    // clamped to its own, which the cache has, and a tile lies in one page. `partials` has a place for each row
    // and split that leaves one.
    unsafe { implementation(plan.routine).launch(launch) };
    if site.part.slabs.is_none() && !launch.blueprint.finishes {
        // SAFETY: the caller's.
        unsafe { merge::launch::launch(launch, plan.splits) };
    }
}

fn joined([recent, old]: [Site; 2], attention: &Attention) -> Option<Blueprint> {
    let [of_recent, of_old] = [recent, old].map(|site| blueprint_of(site, attention));
    tiers::joined(of_recent, of_old, &old.launcher.capabilities)
}

/// Whether one launch can read a recent and an old tier, once their tokens are stored.
pub(crate) fn can_join(sites: [Site; 2], attention: &Attention) -> bool {
    joined(sites, attention).is_some()
}

/// # Safety
/// That of [`launch`] for both, which [`can_join`] and are of the same sequences.
pub(crate) unsafe fn launch_joined(sites: [Site; 2], attention: &Attention) {
    let (blueprint, partials) =
        (joined(sites, attention).expect("they can"), partials_for(sites[1]));
    let [recent, old] = sites.map(|site| launch_of(site, attention, &partials, NewTokens::Stored));
    // SAFETY: as for one.
    unsafe { tiers::launch(Launch { blueprint, ..recent }, old) };
}
