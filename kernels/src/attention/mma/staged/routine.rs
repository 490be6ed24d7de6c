//! The staged routine, as the host sees it.

use super::{decode_staged, registers, shared_bytes};
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::routine::{check_fragments, cube_dim, require_geometry};
use crate::attention::mma::{key_run, planes, value_run};
use crate::attention::routine::{
    Check, Implementation, Launch, UNITS, launch_routine, require, require_matrix_products,
};
use crate::common::codes::Run;
use crate::common::element_type;
use crate::common::spec::Spec;
use crate::{AttentionPlan, Capabilities, Geometry, Routine, vary};

pub(in crate::attention) struct StagedMma;

impl Implementation for StagedMma {
    fn check_capabilities(&self, spec: Spec, device: &Capabilities) -> Check {
        require_geometry(spec, device)?;
        require_matrix_products(spec, device, 128, "a head dim of at most 128")
    }

    fn check_plan(&self, blueprint: Blueprint) -> Check {
        check_fragments(blueprint)?;
        let planes = planes(blueprint);
        require(
            [16 * planes, 32 * planes].contains(&blueprint.rows),
            "16 or 32 rows for each plane",
        )?;
        require(
            (planes * blueprint.geometry.depth()).is_multiple_of(blueprint.tile_tokens),
            "a tile that divides the tokens that the planes decode at once",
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

    fn default_plans(&self, _: Spec, device: &Capabilities, _: usize) -> Vec<AttentionPlan> {
        let copies: &[usize] =
            if device.geometry.is_some_and(Geometry::is_mfma) { &[32, 8, 4] } else { &[32, 8] };
        let plan = AttentionPlan::new(Routine::StagedMma, 128, 256, 32);
        copies.iter().map(|&copies| plan.with_copies(copies)).collect()
    }

    fn plan_space(&self, start: AttentionPlan, _: usize) -> Vec<AttentionPlan> {
        let mut plans = vec![start];
        vary(&mut plans, &UNITS, |plan, units| plan.units = units);
        // Two of these are 16 and 32 rows for each plane, whatever its width.
        vary(&mut plans, &[4, 2, 1], |plan, row_units| plan.rows = plan.units / row_units);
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
