//! Our own part of a cell.

use crate::results::Outcome;
use serde::{Deserialize, Serialize};
use turboquant_autotune::trial::{Cell, CpuFixture, GpuFixture, Timing};
use turboquant_core::PlanSource;
use turboquant_kernels::{Gpu, Routine};
use turboquant_runtime::plans::Planner;

#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    pub cell: Cell,
    pub routine: Option<Routine>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Ours {
    pub plan: Option<String>,
    pub plan_source: Option<String>,
    pub relative_error: Option<f64>,
    pub time: Outcome,
}

impl Order {
    /// `wait` is called once all is compiled and checked, and only the timing is left.
    pub fn measure(&self, gpu: Option<&Gpu>, wait: impl FnOnce()) -> Ours {
        let (mut plan, mut plan_source, mut relative_error) = (None, None, None);
        let time = Outcome::of(|| {
            let Some(gpu) = gpu else {
                let fixture = CpuFixture::new(&self.cell)?;
                relative_error = fixture.check()?;
                wait();
                return Ok(Timing::measure(fixture.sampler())?);
            };
            let mut fixture = GpuFixture::new(&gpu.device.client(), &self.cell)?;
            let (chosen, source) = match self.routine {
                Some(routine) => (fixture.plan_of(routine)?, PlanSource::Heuristic),
                None => {
                    let choice = fixture.planned(&Planner::new(fixture.kernels(), None))?;
                    (choice.plan, choice.source)
                }
            };
            (plan, plan_source) = (Some(chosen.to_string()), Some(source.to_string()));
            relative_error = fixture.check(chosen)?;
            let sampler = fixture.sampler(chosen)?;
            gpu.wait_until_idle();
            wait();
            Ok(Timing::measure(sampler)?)
        });
        Ours { plan, plan_source, relative_error, time }
    }
}
