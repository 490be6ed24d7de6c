//! The list of routines, and what is the same for all of them.

use super::blueprint::Blueprint;
use super::mma::latent::routine::Latent;
use super::mma::routine::Register;
use super::mma::staged::routine::Staged;
use super::portable::routine::Portable;
use super::routine::{Check, Implementation, require, widest_head};
use crate::launcher::Launcher;
use crate::{AttentionPlan, Footprint, Geometry, KernelError, MAX_SPLITS, Routine, vary};

pub(super) fn implementation(routine: Routine) -> &'static dyn Implementation {
    match routine {
        Routine::Portable => &Portable,
        Routine::Subgroup => &Register { has_matrices: false },
        Routine::RegisterMma => &Register { has_matrices: true },
        Routine::StagedMma => &Staged { by_warpgroups: false },
        Routine::WarpgroupMma => &Staged { by_warpgroups: true },
        Routine::LatentMma => &Latent,
    }
}

impl Routine {
    /// Whether its arithmetic is all f32. The others round their operands to 16 bits.
    pub fn is_f32(self) -> bool {
        implementation(self).is_f32()
    }
}

fn check_capabilities(launcher: &Launcher, routine: Routine) -> Result<(), KernelError> {
    implementation(routine)
        .check_capabilities(launcher.spec, &launcher.capabilities)
        .map_err(|needs| KernelError::Capability { routine, needs })
}

pub(crate) fn default_plans(
    launcher: &Launcher,
    routine: Routine,
    rows: usize,
) -> Result<Vec<AttentionPlan>, KernelError> {
    check_capabilities(launcher, routine)?;
    let mut plans =
        implementation(routine).default_plans(launcher.spec, &launcher.capabilities, rows);
    for plan in &mut plans {
        plan.tile_tokens = plan.tile_tokens.min(launcher.spec.layout.page_tokens());
    }
    Ok(plans)
}

pub(crate) fn plan_space(
    launcher: &Launcher,
    start: AttentionPlan,
    rows: usize,
) -> Result<Vec<AttentionPlan>, KernelError> {
    let (copies, narrower) = (start.table_copies, footprint(launcher, start)?.vector_words / 2);
    let mut plans = implementation(start.routine).plan_space(start, rows);
    // Those do not decode in their loop.
    if start.routine.is_staged() {
        return Ok(plans);
    }
    vary(&mut plans, &[copies, copies / 2, 2 * copies], |plan, copies| plan.table_copies = copies);
    vary(&mut plans, &[start.vector_words, narrower], |plan, words| plan.vector_words = words);
    Ok(plans)
}

pub(crate) fn footprint(
    launcher: &Launcher,
    plan: AttentionPlan,
) -> Result<Footprint, KernelError> {
    let (routine, blueprint) = (implementation(plan.routine), blueprint(launcher, plan)?);
    let [keys, values] = routine.runs(blueprint).map(|run| run.vector_words());
    let finishes = can_finish(launcher, plan.routine, blueprint);
    Ok(Footprint {
        shared_bytes: routine.shared_bytes(Blueprint { finishes, ..blueprint }),
        registers: routine.registers(blueprint),
        vector_words: keys.max(values),
        step_tokens: routine.step_tokens(blueprint),
        tile_bytes: routine.tile_bytes(blueprint),
    })
}

/// Whether its cubes could write the output themselves, in the shared memory that the device has.
pub(super) fn can_finish(launcher: &Launcher, routine: Routine, blueprint: Blueprint) -> bool {
    let (routine, finishing) = (implementation(routine), Blueprint { finishes: true, ..blueprint });
    routine.can_finish(blueprint)
        && routine.shared_bytes(finishing) <= launcher.capabilities.shared_bytes
}

pub(super) fn blueprint(
    launcher: &Launcher,
    plan: AttentionPlan,
) -> Result<Blueprint, KernelError> {
    check_capabilities(launcher, plan.routine)?;
    let (spec, device, routine) =
        (launcher.spec, &launcher.capabilities, implementation(plan.routine));
    let AttentionPlan { rows, units, tile_tokens, table_copies, vector_words, .. } = plan;
    // Unrolling only costs compile time on a processor, and too much of it for a wide head in the portable routine.
    let is_wide = widest_head(spec) > 256 && plan.routine != Routine::LatentMma;
    let unrolled = !device.is_software && !is_wide;
    let blueprint = Blueprint {
        spec,
        rows,
        units,
        tile_tokens,
        table_copies,
        vector_words,
        unrolled,
        shared_limit: device.shared_bytes,
        geometry: device
            .geometry
            .filter(|_| plan.routine != Routine::Subgroup)
            .unwrap_or(Geometry::Fma),
        sparse: false,
        has_soft_cap: false,
        finishes: false,
        options: [false; 5],
    };
    check_sizes(launcher, plan)
        .and_then(|()| routine.check_plan(blueprint))
        .map_err(|needs| KernelError::Plan { plan, needs })?;
    match (routine.shared_bytes(blueprint), device.shared_bytes) {
        (needed, available) if needed > available => {
            Err(KernelError::SharedMemory { plan, needed, available })
        }
        _ => Ok(blueprint),
    }
}

fn check_sizes(launcher: &Launcher, plan: AttentionPlan) -> Check {
    let AttentionPlan { units, tile_tokens, table_copies, .. } = plan;
    require((1..=MAX_SPLITS).contains(&plan.splits), "1 to 256 splits")?;
    require(
        table_copies.is_power_of_two() && table_copies <= 32,
        "1, 2, 4, 8, 16 or 32 table copies",
    )?;
    require(matches!(plan.vector_words, 1 | 2 | 4), "loads of 1, 2 or 4 words")?;
    require(
        units.is_multiple_of(32) && (32..=launcher.capabilities.max_units).contains(&units),
        "a multiple of 32 units, up to the device's limit",
    )?;
    require(
        tile_tokens.is_power_of_two()
            && (16..=launcher.spec.layout.page_tokens()).contains(&tile_tokens),
        "a tile of a power of two of tokens, from 16 to a page",
    )
}
