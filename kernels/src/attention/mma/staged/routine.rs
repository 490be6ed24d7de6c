//! The staged routine, as the host sees it.

use super::stage::SLAB_TOKENS;
use super::{decode_staged, registers, shared_bytes};
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::routine::cube_dim;
use crate::attention::mma::{LANES, key_run, value_run};
use crate::attention::routine::{
    Check, Implementation, Launch, UNITS, launch_routine, require, require_matrix_products,
};
use crate::common::codes::Run;
use crate::common::element_type;
use crate::common::spec::Spec;
use crate::{AttentionPlan, Capabilities, Routine, vary};

pub(in crate::attention) struct StagedMma;

impl Implementation for StagedMma {
    fn check_capabilities(&self, spec: Spec, device: &Capabilities) -> Check {
        require(device.register_mma, "m16n8k16 tensor cores")?;
        require_matrix_products(spec, device, 128, "a head dim of at most 128")
    }

    fn check_plan(&self, Blueprint { rows, units, tile_tokens, .. }: Blueprint) -> Check {
        require(tile_tokens <= 64, "a tile of at most 64 tokens")?;
        require(rows == units / 2 || rows == units, "16 or 32 rows for each plane")?;
        require(
            (units / LANES * SLAB_TOKENS).is_multiple_of(tile_tokens),
            "a tile that divides 16 tokens for each plane",
        )
    }

    fn runs(&self, blueprint: Blueprint) -> [Run; 2] {
        [key_run(blueprint), value_run(blueprint)]
    }

    fn shared_bytes(&self, blueprint: Blueprint) -> usize {
        shared_bytes(blueprint)
    }

    fn registers(&self, blueprint: Blueprint) -> Option<usize> {
        Some(registers(blueprint))
    }

    fn step_tokens(&self, blueprint: Blueprint) -> usize {
        blueprint.units
    }

    fn default_plans(&self, _: Spec, _: &Capabilities, _: usize) -> Vec<AttentionPlan> {
        [32, 8]
            .map(|copies| AttentionPlan::new(Routine::StagedMma, 128, 256, 32).with_copies(copies))
            .into()
    }

    fn plan_space(&self, start: AttentionPlan, _: usize) -> Vec<AttentionPlan> {
        let mut plans = vec![start];
        vary(&mut plans, &UNITS, |plan, units| plan.units = units);
        vary(&mut plans, &[16, 32], |plan, plane_rows| plan.rows = plane_rows * plan.units / LANES);
        vary(&mut plans, &[16, 32, 64], |plan, tokens| plan.tile_tokens = tokens);
        plans
    }

    unsafe fn launch(&self, launch: Launch) {
        // It skips no values.
        let (blueprint, cache) = (Blueprint { sparse: false, ..launch.blueprint }, launch.cache);
        let [keys, values] = self.runs(blueprint).map(|run| run.vector_words());
        let width = launch.launcher.vector_width(cache.precision, &[launch.queries]).min(4);
        // SAFETY: the caller's.
        unsafe {
            launch_routine!(decode_staged, launch, cube_dim(blueprint), query_width: width, sizes: [keys, values, width],
                pools: [&cache.pages, &cache.pages, &cache.pages], rest: [blueprint, element_type(cache.precision)])
        }
    }
}
