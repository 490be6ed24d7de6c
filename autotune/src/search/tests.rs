//! The search, on a device whose times are made up.

use super::*;
use turboquant_kernels::{AttentionPlan, KernelError, Routine};
use turboquant_verify::compare_vectors;

fn plan(units: usize, tile_tokens: usize, splits: usize) -> Plan {
    Plan::Attention(
        AttentionPlan::new(Routine::Portable, 4, units, tile_tokens).with_splits(splits),
    )
}

fn default() -> Plan {
    plan(64, 16, 2)
}

fn space() -> Space {
    let tiling = |(units, tile)| Tiling {
        plan: plan(units, tile, 1),
        likely_grids: vec![2, 4],
        all_grids: vec![1, 2, 3, 4, 8],
    };
    let sizes = [64, 128, 256, 512]
        .into_iter()
        .flat_map(|units| [16, 32, 64, 128].map(|tile| (units, tile)));
    Space { default: default(), rivals: Vec::new(), tilings: sizes.map(tiling).collect() }
}

/// Lowest at 256 units, a tile of 32 and 3 splits.
fn bowl(given: Plan) -> f64 {
    let Plan::Attention(AttentionPlan { splits, .. }) = given else { unreachable!() };
    100.0
        + 10.0 * f64::from(given.steps_to(plan(256, 32, 3)).unwrap())
        + 2.0 * splits.abs_diff(3) as f64
}

struct Pretend {
    time: fn(Plan) -> f64,
    /// Every other sample of a plan is this much slower.
    noise: f64,
    refusals: Vec<(Plan, TrialError)>,
    most_checks: usize,
    passed: Vec<Plan>,
    sampled: Vec<Plan>,
    faults: Vec<Fault>,
}

impl Pretend {
    fn new(time: fn(Plan) -> f64) -> Self {
        Self {
            time,
            noise: 0.0,
            refusals: Vec::new(),
            most_checks: usize::MAX,
            passed: Vec::new(),
            sampled: Vec::new(),
            faults: Vec::new(),
        }
    }

    fn search(&mut self, search: Search) -> Result<Finding, TrialError> {
        let mut faults = Vec::new();
        let finding = search.run(&space(), None, self, &mut faults);
        self.faults = faults;
        finding
    }

    fn samples_of(&self, plan: Plan) -> usize {
        self.sampled.iter().filter(|&&sampled| sampled == plan).count()
    }
}

impl Trials for Pretend {
    type Recording = (Plan, std::cell::Cell<bool>);

    fn has_time(&self) -> bool {
        self.passed.len() < self.most_checks
    }

    fn compile(&mut self, _: Plan) {}

    fn check(&mut self, plan: Plan) -> Result<(), TrialError> {
        if let Some((_, refusal)) = self.refusals.iter().find(|(refused, _)| *refused == plan) {
            return Err(refusal.clone());
        }
        self.passed.push(plan);
        Ok(())
    }

    fn glance(&mut self, plan: Plan) -> Result<f64, TrialError> {
        assert!(self.passed.contains(&plan), "`{plan}` was timed unchecked");
        Ok((self.time)(plan))
    }

    fn record(&mut self, plan: Plan) -> Result<Self::Recording, TrialError> {
        Ok((plan, false.into()))
    }

    fn sample(&mut self, (plan, is_noisy): &Self::Recording) -> Result<f64, TrialError> {
        self.sampled.push(*plan);
        let noise = if is_noisy.replace(!is_noisy.get()) { self.noise } else { 0.0 };
        Ok(self.glance(*plan)? + noise)
    }
}

fn wrong() -> TrialError {
    TrialError::Wrong(compare_vectors(&[f32::NAN], &[1f32], 0.1).unwrap_err())
}

#[test]
fn a_guided_search_finds_what_an_exhaustive_one_does_with_fewer_plans() {
    let [guided, exhaustive] = [Search::Guided, Search::Exhaustive]
        .map(|search| Pretend::new(bowl).search(search).unwrap());
    assert_eq!((guided.plan, exhaustive.plan), (plan(256, 32, 3), plan(256, 32, 3)));
    assert_eq!((guided.default.median_us, guided.best.median_us), (132.0, 100.0));
    assert_eq!(exhaustive.tried, 80);
    assert!(guided.complete && guided.tried < 50, "{}", guided.tried);
}

#[test]
fn a_wrong_plan_is_reported_and_an_unsupported_one_skipped() {
    let mut device = Pretend::new(bowl);
    device.refusals =
        vec![(plan(256, 32, 3), wrong()), (plan(256, 32, 2), KernelError::ForeignCache.into())];
    assert_eq!(device.search(Search::Exhaustive).unwrap().plan, plan(256, 32, 4));
    assert_eq!(
        device.faults.iter().map(|fault| fault.plan).collect::<Vec<_>>(),
        [plan(256, 32, 3)]
    );

    device.refusals = vec![(default(), wrong())];
    assert!(device.search(Search::Guided).is_err());
    assert_eq!(device.faults[0].plan, default());
}

#[test]
fn a_gain_within_the_noise_keeps_the_default() {
    let time = |given| if given == plan(64, 16, 4) { 97.0 } else { 100.0 };
    for (noise, expected) in [(0.0, plan(64, 16, 4)), (5.0, default())] {
        assert_eq!(
            Pretend { noise, ..Pretend::new(time) }.search(Search::Guided).unwrap().plan,
            expected
        );
    }
}

#[test]
fn slow_plans_are_dropped_early() {
    let mut device = Pretend::new(|given| match given {
        slow if slow == plan(64, 16, 1) => 5000.0,
        slow if slow == plan(64, 16, 8) => 200.0,
        _ => 100.0,
    });
    device.search(Search::Guided).unwrap();
    assert_eq!([1, 8, 4].map(|splits| device.samples_of(plan(64, 16, splits))), [0, 2, 7]);
}

#[test]
fn a_search_that_runs_out_of_time_gives_its_best_so_far() {
    let finding = Pretend { most_checks: 3, ..Pretend::new(bowl) }.search(Search::Guided).unwrap();
    assert_eq!((finding.plan, finding.complete, finding.tried), (plan(64, 16, 3), false, 3));
}

#[test]
fn an_earlier_winner_outlasts_a_search_with_no_time() {
    let (mut device, known) = (Pretend { most_checks: 0, ..Pretend::new(bowl) }, plan(256, 32, 4));
    assert_eq!(
        Search::Guided.run(&space(), Some(known), &mut device, &mut Vec::new()).unwrap().plan,
        known
    );
}

#[test]
fn a_winner_must_not_lose_in_the_other_call_that_it_serves() {
    let winner = plan(256, 32, 3);
    let confirm = |mut other: Pretend| {
        let (finding, mut faults) = (Pretend::new(bowl).search(Search::Guided).unwrap(), vec![]);
        let finding = finding.confirmed(default(), &mut other, &mut faults).unwrap();
        (finding.plan, finding.best.median_us, faults.len())
    };
    let as_fast = |given| if given == default() { 100.0 } else { 100.5 };
    let slower = |given| if given == default() { 100.0 } else { 103.0 };
    assert_eq!(confirm(Pretend::new(as_fast)), (winner, 100.0, 0));
    assert_eq!(confirm(Pretend::new(slower)), (default(), 132.0, 0));
    let refusals = vec![(winner, wrong())];
    assert_eq!(confirm(Pretend { refusals, ..Pretend::new(bowl) }), (default(), 132.0, 1));
}
