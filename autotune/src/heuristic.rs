//! A good plan from the device's properties alone.

use turboquant_core::{QueryShape, Workload};
use turboquant_kernels::{AttentionPlan, KernelError, Kernels, MAX_SPLITS, Routine};

/// Query rows from which decoding a tile once for all of them pays.
const STAGED_ROWS: usize = 96;
/// Tokens that take a cube about as long as its start and end do.
const OVERHEAD_TOKENS: usize = 384;

/// The plan of the fastest routine that the device and format allow.
///
/// # Errors
/// If not even the portable routine fits the device.
pub fn default_plan(kernels: &Kernels, workload: Workload) -> Result<AttentionPlan, KernelError> {
    let is_long = workload.queries.rows() >= STAGED_ROWS;
    let first = if is_long { Routine::StagedMma } else { Routine::RegisterMma };
    default_plan_of(kernels, first, workload)
        .or_else(|_| default_plan_of(kernels, Routine::RegisterMma, workload))
        .or_else(|_| default_plan_of(kernels, Routine::Portable, workload))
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
    let mut refusal = None;
    for plan in tilings(kernels, routine, workload) {
        match kernels.check_plan(plan) {
            Ok(()) => return Ok(AttentionPlan { splits: splits(kernels, plan, workload), ..plan }),
            Err(error) => refusal = Some(error),
        }
    }
    Err(refusal.expect("every routine has a tiling"))
}

/// `plan` with the splits that the longest of a ragged batch should get in a
/// [`SplitTable`](turboquant_kernels::SplitTable).
pub fn for_lengths(
    kernels: &Kernels,
    plan: AttentionPlan,
    lengths: &[usize],
    queries: QueryShape,
) -> AttentionPlan {
    let context = lengths.iter().copied().fold(1, usize::max);
    let cost = |length: &usize| (length + OVERHEAD_TOKENS) as f64;
    let share = cost(&context) / lengths.iter().map(cost).sum::<f64>();
    let alone = splits(kernels, plan, Workload { sequences: 1, context, queries });
    AttentionPlan { splits: ((alone as f64 * share).round() as usize).clamp(1, alone), ..plan }
}

/// The preferred tiling, and then ones that ask less of the device.
fn tilings(kernels: &Kernels, routine: Routine, workload: Workload) -> Vec<AttentionPlan> {
    let layout = kernels.layout();
    let rows = workload.queries.rows();
    let plan = |rows, units, tile_tokens: usize, table_copies| {
        let tile_tokens = tile_tokens.min(layout.page_tokens());
        AttentionPlan { routine, rows, units, tile_tokens, table_copies, splits: 1 }
    };
    if routine == Routine::StagedMma {
        vec![plan(128, 256, 32, 32), plan(128, 256, 32, 8)]
    } else if routine == Routine::RegisterMma {
        // A lane's registers hold its share of two tiles and of each row's sums. Up to 128 of them,
        // two cubes fit on a compute unit; 16 rows need more whatever the tile.
        let is_wide = layout.values().padded_dim > 128;
        let rows = rows.next_power_of_two().clamp(4, if is_wide { 8 } else { 16 });
        let tile_tokens =
            if layout.token_bytes() <= 80 || (rows == 16 && layout.token_bytes() <= 160) {
                32
            } else {
                16
            };
        vec![plan(rows, 256, tile_tokens, 32), plan(rows.min(8), 128, tile_tokens, 16)]
    } else {
        // A processor has no banks, so copies of the table would only crowd its cache.
        let copies = if kernels.capabilities().is_software { 1 } else { 16 };
        vec![plan(if rows > 4 { 8 } else { 4 }, 128, 128, copies), plan(4, 128, 128, 1)]
    }
}

/// Enough splits to fill the device once, but none so short that setting it up is most of its work.
fn splits(kernels: &Kernels, plan: AttentionPlan, workload: Workload) -> usize {
    let (cubes_per_compute_unit, shortest) = match plan.routine {
        Routine::RegisterMma => {
            (if plan.rows > 8 { 1 } else { 2 }, plan.tile_tokens * plan.units / 32)
        }
        Routine::StagedMma => (1, plan.units),
        _ => (8, plan.tile_tokens),
    };
    let cubes = workload.sequences
        * kernels.layout().kv_heads()
        * workload.queries.rows().div_ceil(plan.rows);
    let to_fill = kernels.capabilities().compute_units * cubes_per_compute_unit / cubes.max(1);
    // A second cube on each compute unit hides latency, but makes the merge longer.
    let to_occupy = kernels.capabilities().compute_units / cubes.max(1);
    let is_brief =
        plan.routine == Routine::RegisterMma && workload.context < 4 * shortest * to_fill;
    let splits = if is_brief { to_occupy } else { to_fill };
    splits.min(workload.context / shortest).clamp(1, MAX_SPLITS)
}
