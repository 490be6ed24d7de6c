//! The plans that are worth trying on one call.

use crate::trial::{Cell, Work};
use turboquant_core::Workload;
use turboquant_kernels::{
    AttentionPlan, KernelError, Kernels, Routine, STAGED_ROWS, StorePlan, vary,
};
use turboquant_runtime::plans::{Occupancy, Plan, default_plan, default_plan_of};

const UNITS: [usize; 4] = [64, 128, 256, 512];

/// One kernel, which has to be compiled, and the grids to launch it on, which do not.
#[derive(Clone, Debug)]
pub(crate) struct Tiling {
    pub plan: Plan,
    pub likely_grids: Vec<usize>,
    pub all_grids: Vec<usize>,
}

pub(crate) struct Space {
    /// The heuristic's plan.
    pub default: Plan,
    /// Its plans for the other routines.
    pub rivals: Vec<Plan>,
    /// Those that the device's limits and occupancy leave.
    pub tilings: Vec<Tiling>,
}

impl Space {
    pub fn new(kernels: &Kernels, cell: &Cell) -> Result<Self, KernelError> {
        if cell.work == Work::Store {
            Ok(Self::of_store(kernels))
        } else {
            Self::of_attention(kernels, cell.workload())
        }
    }

    fn of_store(kernels: &Kernels) -> Self {
        let mut plans = vec![StorePlan::default()];
        vary(&mut plans, &UNITS, |plan, units| plan.units = units);
        vary(&mut plans, &[4, 2], |plan, words| plan.vector_words = words);
        vary(&mut plans, &[true, false], |plan, is_shared| plan.shared_tables = is_shared);
        plans.retain(|&plan| kernels.check_store_plan(plan).is_ok());
        let tiling = |plan| Tiling {
            plan: Plan::Store(plan),
            likely_grids: vec![4, 8, 16],
            all_grids: vec![1, 2, 3, 4, 6, 8, 12, 16, 32],
        };
        let tilings = plans.into_iter().map(tiling).collect();
        Self { default: Plan::Store(StorePlan::default()), rivals: Vec::new(), tilings }
    }

    fn of_attention(kernels: &Kernels, workload: Workload) -> Result<Self, KernelError> {
        let default = default_plan(kernels, workload)?;
        let rows = workload.queries.rows();
        let others = Routine::ALL.iter().filter(|&&routine| routine != default.routine);
        let rivals: Vec<AttentionPlan> = others
            .filter(|&&routine| !routine.is_staged() || rows >= STAGED_ROWS / 3)
            .filter_map(|&routine| default_plan_of(kernels, routine, workload).ok())
            .collect();

        let mut tilings = Vec::new();
        for &start in [default].iter().chain(&rivals) {
            // Only near a crossover can another routine's tiling make up for its default.
            let is_contender = match start.routine {
                routine if routine == default.routine => true,
                Routine::Portable => default.routine == Routine::Subgroup,
                Routine::Subgroup => default.routine == Routine::Portable,
                _ => (STAGED_ROWS / 3..=4 * STAGED_ROWS).contains(&rows),
            };
            let plans = if is_contender { kernels.plan_space(start, rows)? } else { vec![start] };
            for plan in plans {
                let Ok(occupancy) = Occupancy::new(kernels, plan, workload) else { continue };
                if plan == start || occupancy.is_promising() {
                    let (likely_grids, all_grids) =
                        (occupancy.likely_splits(), occupancy.all_splits());
                    tilings.push(Tiling { plan: Plan::Attention(plan), likely_grids, all_grids });
                }
            }
        }
        let rivals = rivals.into_iter().map(Plan::Attention).collect();
        Ok(Self { default: Plan::Attention(default), rivals, tilings })
    }
}
