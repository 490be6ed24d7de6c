//! Timing again the plans that a device would use.

use super::TuneError;
use super::on_device::{Deadlines, OnDevice};
use crate::search::{Fault, Search, Trials, time_each};
use crate::trial::{Cell, Timing, TrialError};
use cubecl::prelude::Client;
use std::path::Path;
use turboquant_core::PlanSource;
use turboquant_runtime::plans::profile::{Identity, Loaded, Profile, sources};
use turboquant_runtime::plans::{Choice, Key, Plan, Planner};

/// Checks and times the plans of one profile. It writes nothing.
pub struct Checker {
    client: Client,
    loaded: Loaded,
}

/// What one key's plan does now. All its timings were taken afresh, in turns.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Checked {
    /// The plan that the profile gives.
    pub choice: Choice<Plan>,
    /// Its time.
    pub tuned: Timing,
    /// That of the heuristic's plan.
    pub default: Timing,
    /// The winner of a new search, if one was asked for, and its time.
    pub searched: Option<(Plan, Timing)>,
    /// The wrong plans that the search came upon.
    pub faults: Vec<Fault>,
}

impl Checker {
    /// For the profile in a file, or else the first that the device would use.
    pub fn new(client: &Client, file: Option<&Path>) -> Result<Self, TuneError> {
        let device = Identity::of(client);
        let loaded = match file {
            Some(path) => Loaded {
                source: PlanSource::Named(path.into()),
                profile: Profile::load(path, &device)?.into(),
            },
            None => {
                sources(&device, None).into_iter().next().ok_or(TuneError::NoProfile { device })?
            }
        };
        Ok(Self { client: client.clone(), loaded })
    }

    /// Which profile that is.
    pub fn source(&self) -> &PlanSource {
        &self.loaded.source
    }

    /// Its keys.
    pub fn keys(&self) -> Vec<Key> {
        self.loaded.profile.entries().iter().map(|entry| entry.key).collect()
    }

    /// Checks the plan of `key`, which may be a neighbour's, and times it against the default and the
    /// winner of `search`.
    pub fn check(&self, key: Key, search: Option<Search>) -> Result<Checked, TrialError> {
        OnDevice::with(&self.client, &Cell::of(key)?, Deadlines::default(), |device, space| {
            let kernels = device.fixture.kernels();
            let own = self.loaded.profile.entries().iter().find(|entry| entry.key == key);
            own.map_or(Ok(()), |entry| entry.plan.check(kernels))?;
            let choice = device.fixture.planned(&Planner::of(kernels, [self.loaded.clone()]))?;

            let mut faults = Vec::new();
            let found =
                search.map(|search| search.run(space, None, device, &mut faults)).transpose()?;
            let found = found.map(|finding| finding.plan);
            [choice.plan, space.default].into_iter().try_for_each(|plan| device.check(plan))?;
            let timings =
                time_each(device, &[choice.plan, space.default, found.unwrap_or(choice.plan)])?;
            let searched = found.map(|plan| (plan, timings[2]));
            Ok(Checked { choice, tuned: timings[0], default: timings[1], searched, faults })
        })
    }
}
