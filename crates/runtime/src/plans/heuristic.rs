//! A good plan from the device's properties alone.

use super::occupancy::Occupancy;
use turboquant_core::{Codec, Layout, Precision, Workload};
use turboquant_kernels::{AttentionPlan, KernelError, Kernels, Routine, STAGED_ROWS};

/// The plan of the fastest routine that the device and format allow.
///
/// # Errors
/// If not even the portable routine fits the device.
pub fn default_plan(kernels: &Kernels, workload: Workload) -> Result<AttentionPlan, KernelError> {
    let layout = kernels.layout();
    // On NVIDIA's cards a wider head makes the staged routine spill a few bytes, so only a tuner may choose it.
    let spills = kernels.capabilities().register_mma && layout.values().padded_dim > 128;
    let is_long = workload.queries.rows() >= STAGED_ROWS && !needs_f32(layout, workload) && !spills;
    let staged = [Routine::WarpgroupMma, Routine::StagedMma].into_iter().filter(|_| is_long);
    let mut plans = staged.filter_map(|routine| default_plan_of(kernels, routine, workload).ok());
    plans.next().map_or_else(|| default_unstaged_plan(kernels, workload), Ok)
}

/// The same of the routines that read the codes where they are.
pub(crate) fn default_unstaged_plan(
    kernels: &Kernels,
    workload: Workload,
) -> Result<AttentionPlan, KernelError> {
    let is_allowed = |routine: &Routine| match routine {
        Routine::Subgroup => !kernels.capabilities().spills_subgroups,
        _ => !needs_f32(kernels.layout(), workload),
    };
    let faster = [Routine::LatentMma, Routine::RegisterMma, Routine::Subgroup]
        .into_iter()
        .filter(is_allowed);
    let mut plans = faster.filter_map(|routine| default_plan_of(kernels, routine, workload).ok());
    plans.next().map_or_else(|| default_plan_of(kernels, Routine::Portable, workload), Ok)
}

/// Tensor cores would round f32 tensors by more than an unquantized format does.
pub(crate) fn needs_f32(layout: Layout, workload: Workload) -> bool {
    workload.precision == Precision::F32
        && [layout.keys().codec, layout.values().codec].contains(&Codec::Float16)
}

/// The plan of one routine.
///
/// # Errors
/// If the routine cannot serve this device or format.
pub fn default_plan_of(
    kernels: &Kernels,
    routine: Routine,
    workload: Workload,
) -> Result<AttentionPlan, KernelError> {
    let mut plans = kernels
        .default_plans(routine, workload.queries.rows())?
        .into_iter()
        .map(|plan| with_default_splits(kernels, plan, workload));
    let preferred = plans.next().expect("every routine has a tiling");
    preferred.or_else(|refusal| plans.find_map(Result::ok).ok_or(refusal))
}

pub(crate) fn with_default_splits(
    kernels: &Kernels,
    plan: AttentionPlan,
    workload: Workload,
) -> Result<AttentionPlan, KernelError> {
    Ok(plan.with_splits(Occupancy::new(kernels, plan, workload)?.splits()))
}
