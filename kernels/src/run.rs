//! The launches of a step on one layer, in their order.

use crate::arguments::Arguments;
use crate::attention::launch::{self as attend, NewTokens};
use crate::launcher::Site;
use crate::store::{self, Phase};
use crate::{Attention, CacheBuffers, Chunk, DeviceStep, KernelError, Kernels, pack};
use turboquant_core::{Format, Operation};

/// A step on a layer, or on one tier of an ageing layer.
#[derive(Clone, Copy)]
pub struct Tier<'a> {
    /// Those of its layout.
    pub kernels: &'a Kernels,
    /// The step, as they have planned it.
    pub step: &'a DeviceStep,
    /// Its memory.
    pub cache: &'a CacheBuffers,
}

impl<'a> Tier<'a> {
    /// Returns the chunk as the kernels take it.
    fn check(
        self,
        chunk: Option<&Chunk>,
        attention: Option<&Attention>,
    ) -> Result<Option<Chunk>, KernelError> {
        let (launcher, operation) = (&self.kernels.0, self.step.outline.operation);
        let (arguments, queries) =
            (Arguments::new(launcher, self.step, self.cache)?, operation.queries(1));
        if (chunk.is_some(), attention.is_some()) != (operation.has_chunk(), queries.is_some()) {
            return Err(KernelError::Step { reason: "it was planned for another operation" });
        }
        attention
            .zip(queries)
            .map(|(attention, queries)| arguments.attention(attention, queries.group))
            .transpose()?;
        chunk
            .map(|chunk| arguments.chunk(chunk).and_then(|()| pack::packed(launcher, chunk)))
            .transpose()
    }

    fn sites(self) -> impl Iterator<Item = Site<'a>> {
        let Self { kernels, step, cache } = self;
        step.outline.parts.iter().map(move |part| Site { launcher: &kernels.0, step, part, cache })
    }
}

pub(crate) fn one(
    tier: Tier,
    chunk: Option<&Chunk>,
    attention: Option<&Attention>,
) -> Result<(), KernelError> {
    let chunk = tier.check(chunk, attention)?;
    // SAFETY: all have just been checked.
    tier.sites().for_each(|site| unsafe { run_part(site, chunk.as_ref(), attention) });
    Ok(())
}

/// [Runs](Kernels::run) a step that has queries on the recent and the old tier of a layer. `attention` must have a place
/// for the log-sum-exp. Where it can, a short part is then one store and one decode for both.
pub fn run_tiers(
    [recent, old]: [Tier; 2],
    chunk: Option<&Chunk>,
    attention: &Attention,
) -> Result<(), KernelError> {
    let [first, second] =
        [recent, old].map(|tier| (tier.kernels.layout(), &tier.step.outline, tier.cache.precision));
    let are_tiers = first.0.recent_age().is_some() && first.0.recent_age() == second.0.old_age();
    if !(are_tiers
        && first.1.is_like(second.1)
        && first.2 == second.2
        && attention.log_sum_exp.is_some())
    {
        return Err(KernelError::Step {
            reason: "it is not one step on two tiers, with a log-sum-exp",
        });
    }
    // A learned sink counts once.
    let without_sinks = Attention { sink_logits: None, ..attention.clone() };
    let own = recent.check(chunk, Some(attention))?;
    old.check(chunk, Some(&without_sinks))?;
    for sites in recent.sites().zip(old.sites()).map(<[Site; 2]>::from) {
        // SAFETY: all have just been checked, and both tiers take a chunk alike.
        unsafe {
            if is_short(sites[0]) && attend::can_join(sites, attention) {
                own.iter().for_each(|chunk| store::tiers::launch(sites, chunk));
                attend::launch_joined(sites, attention);
            } else {
                run_part(sites[0], own.as_ref(), Some(attention));
                run_part(sites[1], own.as_ref(), Some(&without_sinks));
            }
        }
    }
    Ok(())
}

/// Whether any new tokens are stored whole before attention.
fn is_short(Site { step, part, .. }: Site) -> bool {
    let stores =
        !matches!(step.outline.operation, Operation::Draft { .. } | Operation::Reread { .. });
    stores && part.most_tokens <= Format::SPARE_TOKENS
}

/// # Safety
/// The tensors have been checked against the site's step.
unsafe fn run_part(site: Site, chunk: Option<&Chunk>, attention: Option<&Attention>) {
    let store = |phase| {
        // SAFETY: the caller's.
        chunk.iter().for_each(|chunk| unsafe { store::launch::launch(site, chunk, phase) })
    };
    let attend = |tokens: NewTokens| {
        // SAFETY: the same.
        attention.iter().for_each(|attention| unsafe { attend::launch(site, attention, tokens) })
    };
    let (operation, coded) =
        (site.step.outline.operation, chunk.map_or(NewTokens::Stored, NewTokens::Coded));
    if let Operation::Reread { .. } = operation {
        attend(coded);
    } else if is_short(site) {
        match chunk.zip(attention.and_then(|attention| attend::store_in_routine(site, attention))) {
            Some((chunk, blueprint)) => attend(NewTokens::Given(chunk, &blueprint)),
            None => {
                store(Phase::All);
                attend(NewTokens::Stored);
            }
        }
    } else {
        if site.launcher.spec.format().protects_keys() {
            store(Phase::Balance);
        }
        store(Phase::Encode);
        attend(coded);
        if !matches!(operation, Operation::Draft { .. }) {
            store(Phase::Commit);
        }
    }
}
