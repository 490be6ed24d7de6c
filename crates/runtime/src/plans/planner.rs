//! The plan of each call, from the first source that has one.

use super::heuristic::{default_plan, needs_f32, with_default_splits};
use super::key::Key;
use super::plan::Plan;
use super::profile::{Entry, Identity, Loaded, shipped, sources, warn_once};
use super::sizes::Heads;
use std::path::Path;
use turboquant_core::{Layout, PlanSource, Workload};
use turboquant_kernels::{AttentionPlan, KernelError, Kernels, StorePlan};

/// A plan, and why it was chosen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Choice<P> {
    /// The plan.
    pub plan: P,
    /// Where it is from.
    pub source: PlanSource,
    /// The profile's entry: the call's own bucket, or its nearest neighbour.
    pub entry: Option<Key>,
}

impl<P> Choice<P> {
    fn heuristic(plan: P) -> Self {
        Self { plan, source: PlanSource::Heuristic, entry: None }
    }

    /// The same choice of another type.
    pub fn map<Q>(self, change: impl FnOnce(P) -> Q) -> Choice<Q> {
        Choice { plan: change(self.plan), source: self.source, entry: self.entry }
    }
}

/// The entries of one profile that suit a layout.
struct Suited {
    source: PlanSource,
    /// Whether its splits were timed on this device and these kernels.
    is_timed: bool,
    entries: Vec<Entry>,
}

/// Chooses the plans of one layout on one device. It never times anything.
pub struct Planner {
    layout: Layout,
    profiles: Vec<Suited>,
}

impl Planner {
    /// Reads the profiles: `named` or else `TURBOQUANT_PROFILE`, the user's own, and the shipped one.
    /// One that cannot be used gives a warning, once, and is passed over.
    pub fn new(kernels: &Kernels, named: Option<&Path>) -> Self {
        Self::of(kernels, sources(&Identity::of(kernels.client()), named))
    }

    /// One that has only the shipped profile, as on a machine where nothing was tuned.
    pub fn shipped(kernels: &Kernels) -> Self {
        Self::of(kernels, shipped(&Identity::of(kernels.client())))
    }

    /// One that has just these profiles, in this order.
    pub fn of(kernels: &Kernels, profiles: impl IntoIterator<Item = Loaded>) -> Self {
        let layout = kernels.layout();
        let suit = |Loaded { source, profile }| {
            let runs = |entry: &&Entry| match entry.plan.check(kernels) {
                // Smaller pages than it was tuned on may not hold its tile, which is no fault.
                Err(refusal) if layout.format() == entry.key.format => {
                    warn_once(&source, format_args!("passing over entries of {source}: {refusal}"));
                    false
                }
                checked => checked.is_ok(),
            };
            let suited = profile.entries.iter().filter(|entry| entry.key.is_for(layout));
            Suited {
                entries: suited.filter(runs).copied().collect(),
                is_timed: profile.measured && profile.is_current(),
                source,
            }
        };
        Self { layout, profiles: profiles.into_iter().map(suit).collect() }
    }

    /// The plan of a decode or a prefill. A neighbour lends its tiling, but not its splits: those
    /// fill the device only at the sizes that they were timed on.
    ///
    /// # Errors
    /// If no routine fits the device.
    pub fn attention(
        &self,
        kernels: &Kernels,
        workload: Workload,
    ) -> Result<Choice<AttentionPlan>, KernelError> {
        let key = Key::of_workload(self.layout, workload);
        let nearest = if needs_f32(self.layout, workload) { None } else { self.nearest(key) };
        let Some((profile, entry @ Entry { plan: Plan::Attention(tuned), .. })) = nearest else {
            return default_plan(kernels, workload).map(Choice::heuristic);
        };
        let is_exact = (key.batch, key.queries) == (workload.sequences, workload.queries.tokens);
        let is_timed = profile.is_timed && is_exact && entry.key.distance_to(&key) == 0.0;
        let plan = if is_timed { tuned } else { with_default_splits(kernels, tuned, workload)? };
        Ok(Choice { plan, source: profile.source.clone(), entry: Some(entry.key) })
    }

    /// The plan of an append of `tokens` to each of `sequences`.
    pub fn store(&self, sequences: usize, tokens: usize) -> Choice<StorePlan> {
        let key = Key::store(self.layout.format(), Heads::of(self.layout, 1), sequences, tokens);
        match self.nearest(key) {
            Some((profile, Entry { key, plan: Plan::Store(plan), .. })) => {
                Choice { plan, source: profile.source.clone(), entry: Some(key) }
            }
            _ => Choice::heuristic(StorePlan::default()),
        }
    }

    fn nearest(&self, key: Key) -> Option<(&Suited, Entry)> {
        self.profiles.iter().find_map(|profile| {
            let alike = profile.entries.iter().filter(|entry| entry.key.has_kernels_of(&key));
            let ranked = alike.map(|entry| (entry.key.distance_to(&key), entry));
            ranked.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, entry)| (profile, *entry))
        })
    }
}
