//! The portable routine, as the host sees it.

use super::{
    decode_by_words, decode_portable, key_run, latent, shared_bytes, value_run, value_units,
};
use crate::attention::blueprint::Blueprint;
use crate::attention::routine::{
    Check, Implementation, Launch, by_rows_and_tiles, launch_routine, require,
};
use crate::common::codes::Run;
use crate::common::element_type;
use crate::common::spec::Spec;
use crate::{AttentionPlan, Capabilities, Routine};
use cubecl::prelude::*;

pub(in crate::attention) struct Portable;

impl Implementation for Portable {
    fn check_capabilities(&self, _: Spec, _: &Capabilities) -> Check {
        Ok(())
    }

    fn check_plan(&self, blueprint: Blueprint) -> Check {
        let Blueprint { spec, rows, units, tile_tokens, .. } = blueprint;
        require(matches!(rows, 4 | 8), "4 or 8 rows")?;
        require(tile_tokens <= units, "a unit for each token of a tile")?;
        latent::check_plan(blueprint)?;
        require(value_units(spec) <= units, "a unit for every 8 channels of a value")
    }

    fn runs(&self, blueprint: Blueprint) -> [Run; 2] {
        [key_run(blueprint), value_run(blueprint)]
    }

    fn shared_bytes(&self, blueprint: Blueprint) -> usize {
        shared_bytes(blueprint)
    }

    fn registers(&self, _: Blueprint) -> Option<usize> {
        None
    }

    fn is_f32(&self) -> bool {
        true
    }

    fn default_plans(&self, _: Spec, device: &Capabilities, rows: usize) -> Vec<AttentionPlan> {
        // A copy of the table is up to 1 KiB, and all may take a sixth of a cube's shared memory. A
        // processor has no banks, so copies would only crowd its cache.
        let room = if device.is_software { 1 } else { device.shared_bytes / 6 / 1024 };
        let plan = |rows| AttentionPlan::new(Routine::Portable, rows, 128, 128);
        vec![
            plan(if rows > 4 { 8 } else { 4 }).with_copies(1 << room.clamp(1, 32).ilog2()),
            plan(4),
        ]
    }

    fn plan_space(&self, start: AttentionPlan, rows: usize) -> Vec<AttentionPlan> {
        let mut plans = by_rows_and_tiles(start, rows, &[32, 64, 128, 256]);
        // Most of a cube would idle through the scores of a much shorter tile.
        let most_idle = (start.units / start.tile_tokens).max(2);
        plans.retain(|plan| plan.units <= most_idle * plan.tile_tokens);
        plans
    }

    unsafe fn launch(&self, launch: Launch) {
        let Launch { blueprint, cache, .. } = launch;
        let (units, element) =
            (CubeDim::new_1d(blueprint.units as u32), element_type(cache.precision));
        let [keys, values] = self.runs(blueprint).map(|run| run.vector_words());
        // SAFETY: the caller's.
        unsafe {
            if launch.launcher.capabilities.has_few_bindings() {
                launch_routine!(decode_by_words, launch, units, sizes: [], pools: [&cache.pages],
                    rest: [launch.negligible().into(), Blueprint { vector_words: 1, ..blueprint }, element])
            } else {
                launch_routine!(decode_portable, launch, units, sizes: [keys, values],
                    pools: [&cache.pages, &cache.pages, &cache.pages], rest: [launch.negligible().into(), blueprint, element])
            }
        }
    }
}
