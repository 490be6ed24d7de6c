//! What a way to read the codes has to provide. The planner, the tuner, the compiler and the self-test know a
//! routine only by this.

use super::blueprint::Blueprint;
use super::destination::{DestinationLaunch, FloatsLaunch};
use super::work::CallLaunch;
use crate::common::codes::Run;
use crate::common::spec::{Coding, Spec};
use crate::common::whole;
use crate::inputs::{Attention, CacheBuffers, Chunk};
use crate::launcher::Launcher;
use crate::step::{DeviceStep, List, Part};
use crate::store::StoreBlueprint;
use crate::{AttentionPlan, Capabilities, DeviceTensor, vary};
use cubecl::prelude::*;
use cubecl::server::Handle;
use turboquant_core::{Masking, Operation};

/// What is missing, as it follows "needs".
pub(super) type Check = Result<(), &'static str>;

pub(super) fn require(holds: bool, needs: &'static str) -> Check {
    if holds { Ok(()) } else { Err(needs) }
}

pub(super) fn widest_head(spec: Spec) -> usize {
    spec.keys.part.padded_dim.max(spec.values.part.padded_dim)
}

pub(super) fn is_quantized(spec: Spec) -> bool {
    spec.keys.coding != Coding::Float16 && spec.values.coding != Coding::Float16
}

pub(super) trait Implementation: Sync {
    /// Whether the device and the format have what it needs under any plan.
    fn check_capabilities(&self, spec: Spec, device: &Capabilities) -> Check;

    /// Whether a plan's sizes suit it.
    fn check_plan(&self, blueprint: Blueprint) -> Check;

    /// The runs in which it reads keys and values.
    fn runs(&self, blueprint: Blueprint) -> [Run; 2];

    fn shared_bytes(&self, blueprint: Blueprint) -> usize;

    /// An estimate for each unit, if it keeps its data there.
    fn registers(&self, blueprint: Blueprint) -> Option<usize>;

    /// Tokens in one step of a cube.
    fn step_tokens(&self, blueprint: Blueprint) -> usize {
        blueprint.tile_tokens
    }

    /// The scratch of one tile, if it stages its tokens. It then writes the output too, and no merge follows.
    fn tile_bytes(&self, _blueprint: Blueprint) -> Option<usize> {
        None
    }

    /// Whether its arithmetic is all f32.
    fn is_f32(&self) -> bool {
        false
    }

    /// Whether it can write the output too, in a short step whose rows are one block.
    fn can_finish(&self, _blueprint: Blueprint) -> bool {
        false
    }

    /// The store that so many cubes can then do first.
    fn store(
        &self,
        _blueprint: Blueprint,
        _cubes: usize,
        _device: &Capabilities,
    ) -> Option<StoreBlueprint> {
        None
    }

    /// The plan that it prefers for so many query `rows`, and then ones that ask less of the device.
    fn default_plans(&self, spec: Spec, device: &Capabilities, rows: usize) -> Vec<AttentionPlan>;

    /// Tilings around `start` for the tuner, of which some may not pass the checks.
    fn plan_space(&self, start: AttentionPlan, rows: usize) -> Vec<AttentionPlan>;

    /// # Safety
    /// The blueprint has passed both checks, and the buffers are those of the call.
    unsafe fn launch(&self, launch: Launch);
}

/// The cube sizes that the tuner tries.
const UNITS: [usize; 5] = [64, 128, 256, 384, 512];

/// `start` at each cube size and tile, and at half and twice its rows, if a call has `rows` to fill them.
pub(super) fn by_rows_and_tiles(
    start: AttentionPlan,
    rows: usize,
    tiles: &[usize],
) -> Vec<AttentionPlan> {
    let mut plans = vec![start];
    vary(&mut plans, &UNITS, |plan, units| plan.units = units);
    vary(&mut plans, &[start.rows, start.rows / 2, 2 * start.rows], |plan, rows| plan.rows = rows);
    plans.retain(|plan| plan.rows < 2 * rows.max(4));
    vary(&mut plans, tiles, |plan, tokens| plan.tile_tokens = tokens);
    plans
}

/// The arguments of a routine.
#[derive(Clone, Copy)]
pub(super) struct Launch<'a> {
    pub launcher: &'a Launcher,
    pub step: &'a DeviceStep,
    pub part: &'a Part,
    pub blueprint: Blueprint,
    pub attention: &'a Attention,
    pub cache: &'a CacheBuffers,
    pub partials: &'a Handle,
    /// Whether the step's lengths have its own tokens in them.
    pub is_counted: bool,
    /// Tokens that are coded, but not yet among the exact ones.
    pub pending: Option<&'a Chunk>,
    /// Only if the routine has offered it.
    pub store: Option<Store<'a>>,
}

impl<'a> Launch<'a> {
    /// A cube for each of the part's tiles.
    pub fn grid(&self) -> CubeCount {
        self.launcher.grid(self.part.tiles.count * self.launcher.spec.layout.kv_heads())
    }

    /// That of a launch over one of the part's lists.
    pub fn call(&self, list: List) -> CallLaunch {
        let outline = &self.step.outline;
        let shape = outline.operation.queries(1).expect("it attends");
        let is_stored = matches!(outline.operation, Operation::Reread { .. });
        CallLaunch::new(
            self.step.argument(),
            whole(&self.step.lengths, 4),
            shape.group as u32,
            u32::from(shape.masking == Masking::Causal),
            u32::from(!self.is_counted),
            list.count as u32,
            list.start as u32,
            self.part.most_tokens as u32,
            self.part.attention.map_or(1, |plan| plan.splits) as u32,
            self.attention.scale,
            self.attention.soft_cap.into(),
            outline.has_sights.then_some(u32::from(is_stored)).into(),
        )
    }

    /// With sparse values, how far under its row's reference a logit has no weight worth a value.
    pub fn negligible(&self) -> Option<f32> {
        self.attention.sparse_values.map(|sparse| sparse.threshold().ln())
    }

    pub fn destination<E: Float, N: Size>(&self, width: usize) -> DestinationLaunch<E, N> {
        let Attention { output, sink_logits, log_sum_exp, .. } = self.attention;
        DestinationLaunch::new(
            output.argument(width),
            sink_logits.as_ref().map(|logits| FloatsLaunch::new(whole(logits.handle(), 4))).into(),
            log_sum_exp.as_ref().map(|sums| sums.argument(1)).into(),
            log_sum_exp.is_some() && self.launcher.spec.layout.old_age().is_some(),
        )
    }

    /// The pending keys and values. With none the queries stand in for them, and are never read as such.
    pub fn chunk_or_queries(&self) -> [&'a DeviceTensor; 2] {
        self.pending.map_or([&self.attention.queries; 2], |chunk| [&chunk.keys, &chunk.values])
    }

    /// The channels, up to 4, in a load of those, the queries or the output.
    pub fn vector_width(&self) -> usize {
        let ([keys, values], Attention { queries, output, .. }) =
            (self.chunk_or_queries(), self.attention);
        self.launcher.vector_width(self.cache.precision, &[queries, keys, values, output]).min(4)
    }
}

/// A store in a routine's launch.
#[derive(Clone, Copy)]
pub(super) struct Store<'a> {
    pub blueprint: StoreBlueprint,
    pub chunk: &'a Chunk,
}

/// Routines take the same arguments, but as types of their own. `sizes` are the vector sizes of the kernel,
/// `pools` its views of the pages, and `rest` what follows the call.
macro_rules! launch_routine {
    ($($kernel:ident)::+, $launch:ident, $cube_dim:expr,
        sizes: [$($size:expr),*], pools: [$($pool:expr),+], rest: [$($rest:expr),+]) => {
        $($kernel)::+::launch_unchecked(
            &$launch.launcher.client,
            $launch.grid(),
            $cube_dim,
            $($size,)*
            $launch.attention.queries.argument(1),
            $($crate::common::whole($pool, 4),)+
            $crate::common::whole(&$launch.launcher.constants, 4),
            $crate::common::whole(&$launch.cache.exact, $launch.cache.precision.bytes()),
            $crate::common::whole($launch.partials, 4),
            $launch.call($launch.part.tiles),
            $($rest,)+
        )
    };
}
pub(super) use launch_routine;
