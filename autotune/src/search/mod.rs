//! Finding the fastest plan of one call.

mod race;
mod space;

pub(crate) use race::time_each;
pub(crate) use space::Space;

use crate::Plan;
use crate::trial::{Timing, TrialError};
use race::Races;
use space::Tiling;
use turboquant_verify::Mismatch;

/// Kernels that are compiled for one race.
const TILINGS_PER_RACE: usize = 4;
/// How far from the leader a guided search looks.
const NEIGHBOURHOOD_STEPS: u32 = 2;
/// The least gain that counts, however quiet the device.
const LEAST_GAIN: f64 = 0.01;

/// How much of the space to try.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Search {
    /// From the heuristic's plan through its neighbours, until none is faster.
    #[default]
    Guided,
    /// Every tiling on every grid.
    Exhaustive,
}

/// A plan that gave a wrong result: a fault of the kernels, their compiler or the driver.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the plan `{plan}` differs from the oracle at {mismatch}")]
#[non_exhaustive]
pub struct Fault {
    /// The plan.
    pub plan: Plan,
    /// What differed.
    #[doc(hidden)]
    pub mismatch: Mismatch,
}

/// What a search asks of a device. Times are in microseconds.
pub(crate) trait Trials {
    type Recording;

    /// Whether another plan can be compiled and raced.
    fn has_time(&self) -> bool;
    /// Does the slow part of a check ahead of it.
    fn compile(&mut self, plan: Plan);
    fn check(&mut self, plan: Plan) -> Result<(), TrialError>;
    /// A rough time, which costs one call.
    fn glance(&mut self, plan: Plan) -> Result<f64, TrialError>;
    fn record(&mut self, plan: Plan) -> Result<Self::Recording, TrialError>;
    fn sample(&mut self, recording: &Self::Recording) -> Result<f64, TrialError>;
}

pub(crate) struct Finding {
    pub plan: Plan,
    pub default: Timing,
    pub best: Timing,
    pub complete: bool,
    pub tried: usize,
}

impl Finding {
    /// The same, unless its plan is wrong or slower than `default` in the trials of another call that it would serve.
    pub fn confirmed(
        self,
        default: Plan,
        trials: &mut impl Trials,
        faults: &mut Vec<Fault>,
    ) -> Result<Self, TrialError> {
        let mut races = Races { trials, faults, tried: Vec::new(), is_cut_short: false };
        races.check(default)?;
        if races.passes(self.plan) {
            let timings = time_each(races.trials, &[default, self.plan])?;
            if !is_faster(timings[0], timings[1]) {
                return Ok(self);
            }
        }
        Ok(Self { plan: default, best: self.default, ..self })
    }
}

/// By more than noise could make it.
fn is_faster(own: Timing, other: Timing) -> bool {
    let noise = own.spread_us().max(other.spread_us()).max(LEAST_GAIN * other.median_us);
    other.median_us - own.median_us > noise
}

impl Search {
    /// `known` is an earlier winner, to start from. Wrong plans are added to `faults`, even if the
    /// search then fails.
    pub(crate) fn run(
        self,
        space: &Space,
        known: Option<Plan>,
        trials: &mut impl Trials,
        faults: &mut Vec<Fault>,
    ) -> Result<Finding, TrialError> {
        for tiling in space.tilings.iter().filter(|_| self == Self::Exhaustive) {
            if trials.has_time() {
                trials.compile(tiling.plan);
            }
        }
        let mut races = Races { trials, faults, tried: Vec::new(), is_cut_short: false };
        races.check(space.default)?;
        // An earlier winner is checked whatever the time, so that a short run cannot lose it.
        let mut leader = known.filter(|&plan| races.passes(plan)).unwrap_or(space.default);
        // Other grids come first, since they need no compiling.
        leader = races.run(leader, &all_grids(space, space.default).collect::<Vec<_>>())?;
        leader = races.run(leader, &space.rivals)?;
        while !races.is_cut_short {
            let challengers = self.challengers(space, leader, &races.tried);
            if challengers.is_empty() {
                break;
            }
            leader = races.run(leader, &challengers)?;
        }

        // The leader's own samples flatter it, since they were chosen for being low.
        let timings = time_each(races.trials, &[space.default, leader])?;
        let (default, leading) = (timings[0], timings[1]);
        let wins = is_faster(leading, default);
        let (plan, best) = if wins { (leader, leading) } else { (space.default, default) };
        Ok(Finding { plan, default, best, complete: !races.is_cut_short, tried: races.tried.len() })
    }

    fn challengers(self, space: &Space, leader: Plan, tried: &[Plan]) -> Vec<Plan> {
        let is_new = |plan: &Plan| !tried.contains(plan);
        let own: Vec<Plan> = all_grids(space, leader).filter(is_new).collect();
        if !own.is_empty() {
            return own;
        }
        let steps = |tiling: &Tiling| leader.steps_to(tiling.plan).unwrap_or(u32::MAX);
        let mut tilings: Vec<&Tiling> = space.tilings.iter().collect();
        tilings.retain(|tiling| self == Self::Exhaustive || steps(tiling) <= NEIGHBOURHOOD_STEPS);
        tilings.sort_by_key(|tiling| steps(tiling));
        let untried = |tiling: &Tiling| {
            let grids = if self == Self::Guided { &tiling.likely_grids } else { &tiling.all_grids };
            grids.iter().map(|&size| tiling.plan.with_grid(size)).filter(is_new).collect::<Vec<_>>()
        };
        tilings
            .into_iter()
            .map(untried)
            .filter(|plans| !plans.is_empty())
            .take(TILINGS_PER_RACE)
            .flatten()
            .collect()
    }
}

fn all_grids(space: &Space, plan: Plan) -> impl Iterator<Item = Plan> {
    let own =
        space.tilings.iter().filter(move |tiling| tiling.plan.with_grid(1) == plan.with_grid(1));
    own.flat_map(|tiling| &tiling.all_grids).map(move |&size| plan.with_grid(size))
}

#[cfg(test)]
mod tests;
