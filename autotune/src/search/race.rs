//! Timing plans against each other.

use super::{Fault, Trials};
use crate::Plan;
use crate::trial::{Timing, TrialError};

/// After each round, those that are slower than the fastest by more than its factor drop out. One
/// sample alone may be an accident.
const CUTS: [f64; 7] = [f64::INFINITY, 1.15, 1.08, 1.05, 1.05, 1.03, 1.03];
/// A challenger leads only if it is this much faster, so that noise cannot lead the search astray.
const LEAD: f64 = 0.995;
/// What the host's launches may add to a glance, in microseconds.
const LAUNCHES_US: f64 = 300.0;

pub(super) struct Races<'a, T> {
    pub trials: &'a mut T,
    /// Those that gave a wrong result.
    pub faults: &'a mut Vec<Fault>,
    pub tried: Vec<Plan>,
    pub is_cut_short: bool,
}

struct Runner<R> {
    plan: Plan,
    recording: R,
    samples: Vec<f64>,
}

impl<R> Runner<R> {
    fn fastest(&self) -> f64 {
        self.samples.iter().copied().fold(f64::INFINITY, f64::min)
    }

    fn median(&self) -> f64 {
        Timing::of(self.samples.clone()).median_us
    }
}

impl<T: Trials> Races<'_, T> {
    /// The fastest of `leader`, which has been checked, and those of `challengers` that pass.
    pub fn run(&mut self, leader: Plan, challengers: &[Plan]) -> Result<Plan, TrialError> {
        let admitted = self.admit(challengers);
        if admitted.is_empty() {
            return Ok(leader);
        }
        let hopeless = 2.0 * self.glance(leader)? + LAUNCHES_US;
        let mut runners = vec![self.runner(leader)?];
        for plan in admitted {
            if self.glance(plan).is_ok_and(|time| time <= hopeless) {
                runners.extend(self.runner(plan).ok());
            }
        }
        for cut in CUTS {
            if let [winner] = &runners[..] {
                return Ok(winner.plan);
            }
            for runner in &mut runners {
                runner.samples.push(self.trials.sample(&runner.recording)?);
            }
            // Noise only adds time, so a runner is judged by its best sample until the end.
            let fastest = runners.iter().map(Runner::fastest).fold(f64::INFINITY, f64::min);
            runners.retain(|runner| runner.fastest() <= cut * fastest);
        }
        let time =
            |runner: &Runner<_>| runner.median() * if runner.plan == leader { LEAD } else { 1.0 };
        Ok(runners
            .iter()
            .min_by(|a, b| time(a).total_cmp(&time(b)))
            .map_or(leader, |runner| runner.plan))
    }

    /// Compiles and checks as many as there is time for.
    fn admit(&mut self, challengers: &[Plan]) -> Vec<Plan> {
        let mut admitted = Vec::new();
        for &plan in challengers {
            if self.tried.contains(&plan) {
                continue;
            }
            if !self.trials.has_time() {
                self.is_cut_short = true;
                break;
            }
            if self.passes(plan) {
                admitted.push(plan);
            }
        }
        admitted
    }

    /// Whether a plan that is new to the search agrees with the oracle.
    pub fn passes(&mut self, plan: Plan) -> bool {
        !self.tried.contains(&plan) && self.check(plan).is_ok()
    }

    /// Notes that it was tried, and whether it was wrong.
    pub fn check(&mut self, plan: Plan) -> Result<(), TrialError> {
        self.tried.push(plan);
        self.trials.check(plan).inspect_err(|error| {
            if let TrialError::Wrong(mismatch) = error {
                self.faults.push(Fault { plan, mismatch: mismatch.clone() });
            }
        })
    }

    fn glance(&mut self, plan: Plan) -> Result<f64, TrialError> {
        Ok(self.trials.glance(plan)?.min(self.trials.glance(plan)?))
    }

    fn runner(&mut self, plan: Plan) -> Result<Runner<T::Recording>, TrialError> {
        Ok(Runner { plan, recording: self.trials.record(plan)?, samples: Vec::new() })
    }
}

/// Times plans that have been checked, afresh and in turns. Equal ones share their timing.
pub(crate) fn time_each(
    trials: &mut impl Trials,
    plans: &[Plan],
) -> Result<Vec<Timing>, TrialError> {
    let mut distinct = Vec::new();
    for &plan in plans {
        if !distinct.contains(&plan) {
            distinct.push(plan);
        }
    }
    let recordings =
        distinct.iter().map(|&plan| trials.record(plan)).collect::<Result<Vec<_>, _>>()?;
    let timings = Timing::interleaved(distinct.len(), |index| trials.sample(&recordings[index]))?;
    let timing_of =
        |plan| timings[distinct.iter().position(|known| known == plan).expect("it is there")];
    Ok(plans.iter().map(timing_of).collect())
}
