//! How a plan's cubes fill a device.

use turboquant_core::Workload;
use turboquant_kernels::{
    AttentionPlan, Footprint, KernelError, Kernels, MAX_SPLITS, Routine, SHARING_REGISTERS,
};

/// Tokens that take a cube about as long as its start and end do.
pub(crate) const OVERHEAD_TOKENS: usize = 384;
const MAX_UNIT_REGISTERS: usize = 255;
/// Units that a compute unit keeps busy when registers are not the limit.
const RESIDENT_UNITS: usize = 1024;
/// More waves of cubes than these only add starts and ends.
pub(crate) const MAX_WAVES: usize = 4;

/// One tiling on one call.
#[derive(Clone, Copy)]
pub struct Occupancy {
    plan: AttentionPlan,
    footprint: Footprint,
    compute_units: usize,
    /// Of a compute unit.
    registers: usize,
    /// Cubes that share a compute unit.
    resident: usize,
    /// Cubes for each split.
    cubes: usize,
    context: usize,
}

impl Occupancy {
    /// If the device can run `plan`.
    pub fn new(
        kernels: &Kernels,
        plan: AttentionPlan,
        workload: Workload,
    ) -> Result<Self, KernelError> {
        let (footprint, device) = (kernels.check_plan(plan)?, kernels.capabilities());
        let by_units = RESIDENT_UNITS / plan.units;
        let registers = device.geometry.unwrap_or_default().registers();
        // Under wgpu a cube's limit of shared memory says nothing of a compute unit's.
        let resident = footprint.registers.map_or(by_units, |each| {
            // That routine has no limit past these, and `ptxas` then takes nearly all that a unit may have.
            let is_unlimited = device.register_mma
                && plan.routine == Routine::RegisterMma
                && each > SHARING_REGISTERS;
            let each = if is_unlimited { MAX_UNIT_REGISTERS } else { each };
            let by_memory = device.shared_bytes / footprint.shared_bytes;
            by_units.min(by_memory).min(registers / (each * plan.units))
        });
        let streams = workload.sequences * kernels.layout().kv_heads();
        Ok(Self {
            plan,
            footprint,
            compute_units: device.compute_units,
            registers,
            resident: resident.max(1),
            cubes: (streams * workload.queries.rows().div_ceil(plan.rows)).max(1),
            context: workload.context,
        })
    }

    /// Whether it is worth compiling: it keeps its data in registers, and has planes to switch to.
    pub fn is_promising(&self) -> bool {
        let most = MAX_UNIT_REGISTERS.min(self.registers / self.plan.units);
        self.footprint.registers.is_none_or(|registers| registers <= most)
            && self.resident * self.plan.units >= 256
    }

    /// The splits that a model of waves expects to be fastest.
    pub fn splits(&self) -> usize {
        let one_wave = self.one_wave();
        // A second cube on each compute unit hides latency, but makes the merge longer.
        if matches!(self.plan.routine, Routine::RegisterMma | Routine::Subgroup)
            && self.context < 4 * self.footprint.step_tokens * one_wave
        {
            return self.allowed(self.compute_units / self.cubes);
        }
        let time = |&splits: &usize| {
            (self.cubes * splits).div_ceil(self.slots()) * (self.context / splits + OVERHEAD_TOKENS)
        };
        let fills = (1..=MAX_WAVES).map(|waves| self.allowed(waves * self.slots() / self.cubes));
        fills.min_by_key(time).expect("there are waves")
    }

    /// The splits that the device runs at once.
    pub(crate) fn one_wave(&self) -> usize {
        self.slots() / self.cubes
    }

    /// The model's splits, and their half and double.
    pub fn likely_splits(&self) -> Vec<usize> {
        let splits = self.splits();
        self.distinct([splits / 2, splits, 2 * splits])
    }

    /// Every count that may be best: round numbers, and those that give each compute unit as many.
    pub fn all_splits(&self) -> Vec<usize> {
        let round = (0..=MAX_SPLITS.ilog2()).flat_map(|power| [1 << power, 3 << power]);
        let worthwhile = self.compute_units / 4..=2 * MAX_WAVES * self.slots();
        let round = round.filter(|splits| worthwhile.contains(&(splits * self.cubes)));
        let shares = (1..=self.resident).chain((2..=MAX_WAVES).map(|waves| waves * self.resident));
        let even = shares.map(|share| share * self.compute_units / self.cubes);
        self.distinct(round.chain(even).chain(self.likely_splits()))
    }

    fn slots(&self) -> usize {
        self.compute_units * self.resident
    }

    fn allowed(&self, splits: usize) -> usize {
        splits.min(self.context / self.footprint.step_tokens).clamp(1, MAX_SPLITS)
    }

    fn distinct(&self, splits: impl IntoIterator<Item = usize>) -> Vec<usize> {
        let allowed = splits.into_iter().map(|splits| self.allowed(splits));
        allowed.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }
}
