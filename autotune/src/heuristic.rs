//! A good plan from the device's properties alone.

use crate::occupancy::{OVERHEAD_TOKENS, Occupancy};
use turboquant_core::{Codec, Layout, Precision, QueryShape, Workload};
use turboquant_kernels::{AttentionPlan, KernelError, Kernels, Routine};

/// Query rows from which decoding a tile once for all of them pays.
pub(crate) const STAGED_ROWS: usize = 96;

/// The plan of the fastest routine that the device and format allow. That is never the cooperative
/// one: most of the devices that offer it have not run it, so it waits for the tuner to check it there.
///
/// # Errors
/// If not even the portable routine fits the device.
pub fn default_plan(kernels: &Kernels, workload: Workload) -> Result<AttentionPlan, KernelError> {
    if needs_f32(kernels.layout(), workload) {
        return default_plan_of(kernels, Routine::Portable, workload);
    }
    let is_long = workload.queries.rows() >= STAGED_ROWS;
    let first = if is_long { Routine::StagedMma } else { Routine::RegisterMma };
    default_plan_of(kernels, first, workload)
        .or_else(|_| default_plan_of(kernels, Routine::RegisterMma, workload))
        .or_else(|_| default_plan_of(kernels, Routine::Portable, workload))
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
    let mut plans = tilings(kernels, routine, workload)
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
    let alone = with_default_splits(
        kernels,
        plan,
        Workload { sequences: 1, context, queries, ..Workload::SMALLEST },
    );
    let alone = alone.unwrap_or(plan).splits;
    plan.with_splits(((alone as f64 * share).round() as usize).min(alone).max(1))
}

/// The preferred tiling, and then ones that ask less of the device.
fn tilings(kernels: &Kernels, routine: Routine, workload: Workload) -> Vec<AttentionPlan> {
    let (layout, device) = (kernels.layout(), kernels.capabilities());
    let rows = workload.queries.rows();
    let plan = |rows, units, tile_tokens: usize, table_copies| {
        let mut plan =
            AttentionPlan::new(routine, rows, units, tile_tokens.min(layout.page_tokens()));
        plan.table_copies = table_copies;
        plan
    };
    if routine == Routine::StagedMma {
        vec![plan(128, 256, 32, 32), plan(128, 256, 32, 8)]
    } else if routine == Routine::RegisterMma {
        // A lane's registers hold its share of two tiles and of each row's sums. Up to 128 of them,
        // two cubes fit on a compute unit; 16 rows need more whatever the tile.
        let is_wide = layout.values().padded_dim > 128 || layout.token_bytes() > 384;
        let rows = rows.next_power_of_two().clamp(4, if is_wide { 8 } else { 16 });
        let is_small = layout.token_bytes() <= if rows == 16 { 160 } else { 80 };
        let tile_tokens = if is_small { 32 } else { 16 };
        vec![plan(rows, 256, tile_tokens, 32), plan(rows.min(8), 128, tile_tokens, 16)]
    } else if routine == Routine::Cooperative {
        let rows = rows.next_power_of_two().clamp(4, 64);
        let sizes = |rows| {
            [(64, 32), (64, 16), (32, 16), (32, 8), (32, 4), (16, 4)]
                .map(|(tile, copies)| plan(rows, 256, tile, copies))
        };
        let smallest = [plan(rows.min(16), 128, 16, 1), plan(4, 64, 16, 1)];
        [rows, rows.min(32), rows.min(16), rows.min(8)]
            .into_iter()
            .flat_map(sizes)
            .chain(smallest)
            .collect()
    } else {
        // A copy of the table is up to 1 KiB, and all may take a sixth of a cube's shared memory. A
        // processor has no banks, so copies would only crowd its cache.
        let room = if device.is_software { 1 } else { device.shared_bytes / 6 / 1024 };
        let copies = 1 << room.clamp(1, 32).ilog2();
        vec![plan(if rows > 4 { 8 } else { 4 }, 128, 128, copies), plan(4, 128, 128, 1)]
    }
}
