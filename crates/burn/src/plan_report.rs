//! Which plan a call used, and why.

use crate::{PlanSource, Routine};
use std::fmt;
use turboquant_core::Workload;
use turboquant_runtime::Engine;

/// How an attention call was launched. Its `Display` says all of it in a line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PlanReport {
    pub(crate) routine: Routine,
    #[cfg(feature = "cube")]
    pub(crate) on_gpu: Option<turboquant_runtime::plans::Choice<turboquant_kernels::AttentionPlan>>,
}

impl PlanReport {
    #[cfg_attr(not(feature = "cube"), allow(unused_variables, reason = "the CPU has one plan"))]
    pub(crate) fn of(engine: &Engine, workload: Workload) -> Option<Self> {
        #[cfg(feature = "cube")]
        if let Engine::Gpu(gpu) = engine {
            let choice = gpu.planner.attention(&gpu.kernels, workload).ok()?;
            return Some(Self { routine: choice.plan.routine.into(), on_gpu: Some(choice) });
        }
        let is_remote = matches!(engine, Engine::Remote(..));
        Some(Self::without_kernels(if is_remote { Routine::Remote } else { Routine::Cpu }))
    }

    pub(crate) fn without_kernels(routine: Routine) -> Self {
        Self {
            routine,
            #[cfg(feature = "cube")]
            on_gpu: None,
        }
    }

    /// The way that it read the codes.
    pub fn routine(&self) -> Routine {
        self.routine
    }

    /// Where the plan came from. The CPU has no profiles.
    pub fn source(&self) -> PlanSource {
        #[cfg(feature = "cube")]
        if let Some(choice) = &self.on_gpu {
            return choice.source.clone();
        }
        PlanSource::Heuristic
    }

    /// The block sizes, on a GPU.
    #[cfg(feature = "cube")]
    pub fn launch(&self) -> Option<turboquant_kernels::AttentionPlan> {
        self.on_gpu.as_ref().map(|choice| choice.plan)
    }

    /// The profile's entry: the call's own bucket, or its nearest neighbour.
    #[cfg(feature = "cube")]
    pub fn entry(&self) -> Option<turboquant_runtime::plans::Key> {
        self.on_gpu.as_ref()?.entry
    }
}

impl fmt::Display for PlanReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        #[cfg(feature = "cube")]
        if let Some(choice) = &self.on_gpu {
            write!(f, "{}, from {}", choice.plan, choice.source)?;
            return choice.entry.map_or(Ok(()), |key| write!(f, " at `{key}`"));
        }
        self.routine().fmt(f)
    }
}
