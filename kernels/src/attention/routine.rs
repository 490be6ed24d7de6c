//! What a way to read the codes has to provide. The planner, the tuner, the compiler and the self-test know a
//! routine only by this.

use super::blueprint::Blueprint;
use super::work::CallLaunch;
use crate::common::codes::Run;
use crate::common::spec::{Coding, Spec};
use crate::inputs::{CacheBuffers, Chunk};
use crate::launcher::Launcher;
use crate::store::StoreBlueprint;
use crate::{AttentionPlan, Capabilities, DeviceTensor, vary};
use cubecl::prelude::*;
use cubecl::server::Handle;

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

/// What all but the portable routine need.
pub(super) fn require_matrix_products(
    spec: Spec,
    device: &Capabilities,
    most_dim: usize,
    needs: &'static str,
) -> Check {
    require(!spec.keys.is_qjl(), "keys without QJL signs")?;
    require(!device.has_few_bindings(), "9 buffers in a kernel")?;
    require(widest_head(spec) <= most_dim, needs)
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

    /// Whether its arithmetic is all f32.
    fn is_f32(&self) -> bool {
        false
    }

    /// The store that so many cubes can do first, in a short step whose rows are one block.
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
pub(super) const UNITS: [usize; 4] = [64, 128, 256, 512];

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
pub(super) struct Launch<'a> {
    pub launcher: &'a Launcher,
    pub blueprint: Blueprint,
    pub grid: CubeCount,
    pub queries: &'a DeviceTensor,
    pub cache: &'a CacheBuffers,
    pub partials: &'a Handle,
    pub call: CallLaunch,
    /// With sparse values, how far under its row's reference a logit has no weight worth a value.
    pub negligible: Option<f32>,
    /// Only if the routine has offered it.
    pub store: Option<Store<'a>>,
}

/// A store in a routine's launch.
#[derive(Clone, Copy)]
pub(super) struct Store<'a> {
    pub blueprint: StoreBlueprint,
    pub chunk: &'a Chunk,
    /// It gets each stream's new length.
    pub counted: &'a Handle,
}

/// Routines take the same arguments, but as types of their own. `sizes` are the vector sizes of the kernel,
/// `pools` its views of the pages, and `rest` what follows the call.
macro_rules! launch_routine {
    ($($kernel:ident)::+, $launch:ident, $cube_dim:expr, query_width: $width:expr,
        sizes: [$($size:expr),*], pools: [$($pool:expr),+], rest: [$($rest:expr),+]) => {
        $($kernel)::+::launch_unchecked(
            &$launch.launcher.client,
            $launch.grid,
            $cube_dim,
            $($size,)*
            $launch.queries.argument($width),
            $($crate::common::whole($pool, 4),)+
            $crate::common::whole(&$launch.launcher.constants, 4),
            $crate::common::whole(&$launch.cache.exact, $launch.cache.precision.bytes()),
            $crate::common::whole($launch.partials, 4),
            $launch.call,
            $($rest,)+
        )
    };
}
pub(super) use launch_routine;
