//! The cooperative routine, as the host sees it.

use super::decode_cooperative;
use super::geometry::Geometry;
use crate::attention::blueprint::Blueprint;
use crate::attention::routine::{
    Check, Implementation, Launch, by_rows_and_tiles, is_quantized, launch_routine, require,
    require_matrix_products,
};
use crate::common::codes::Run;
use crate::common::element_type;
use crate::common::spec::Spec;
use crate::{AttentionPlan, Capabilities, Routine};
use cubecl::prelude::*;
use turboquant_core::Side;

pub(in crate::attention) struct Cooperative;

impl Implementation for Cooperative {
    fn check_capabilities(&self, spec: Spec, device: &Capabilities) -> Check {
        require(device.matrix_cores.is_some(), "cooperative matrices of f16")?;
        require(is_quantized(spec), "quantized keys and values")?;
        require_matrix_products(spec, device, 256, "a head dim of at most 256")
    }

    fn check_plan(&self, blueprint: Blueprint) -> Check {
        let Blueprint { rows, units, tile_tokens, .. } = blueprint;
        require(matches!(rows, 4 | 8 | 16 | 32 | 64), "4, 8, 16, 32 or 64 rows")?;
        require(
            units.is_power_of_two() && units >= rows.max(tile_tokens),
            "a power of two of units, with one for each row and each token of a tile",
        )?;
        let geometry = Geometry::new(blueprint);
        require(
            geometry.planes() >= geometry.row_blocks() * geometry.key_parts(),
            "more planes for its rows",
        )
    }

    fn runs(&self, blueprint: Blueprint) -> [Run; 2] {
        Side::BOTH.map(|side| Geometry::new(blueprint).run(side))
    }

    fn shared_bytes(&self, blueprint: Blueprint) -> usize {
        Geometry::new(blueprint).shared_bytes()
    }

    fn registers(&self, blueprint: Blueprint) -> Option<usize> {
        Some(Geometry::new(blueprint).registers())
    }

    fn default_plans(&self, _: Spec, _: &Capabilities, rows: usize) -> Vec<AttentionPlan> {
        let plan = |rows, units, tile| AttentionPlan::new(Routine::Cooperative, rows, units, tile);
        let rows = rows.next_power_of_two().clamp(4, 64);
        let sizes = |rows| {
            [(64, 32), (64, 16), (32, 16), (32, 8), (32, 4), (16, 4)]
                .map(|(tile, copies)| plan(rows, 256, tile).with_copies(copies))
        };
        let smallest = [plan(rows.min(16), 128, 16), plan(4, 64, 16)];
        [rows, rows.min(32), rows.min(16), rows.min(8)]
            .into_iter()
            .flat_map(sizes)
            .chain(smallest)
            .collect()
    }

    fn plan_space(&self, start: AttentionPlan, rows: usize) -> Vec<AttentionPlan> {
        by_rows_and_tiles(start, rows, &[16, 32, 64, 128])
    }

    unsafe fn launch(&self, launch: Launch) {
        // It skips no values.
        let (blueprint, cache) = (Blueprint { sparse: false, ..launch.blueprint }, launch.cache);
        let [keys, values] = self.runs(blueprint).map(|run| run.vector_words());
        let cores = Geometry::new(blueprint).cores;
        let (width, (operand, per_word)) = (cores.plane_width as u32, cores.operand());
        let planes = CubeDim::new_2d(width, blueprint.units as u32 / width);
        // SAFETY: the caller's.
        unsafe {
            launch_routine!(decode_cooperative, launch, planes, query_width: 1,
                sizes: [keys, values, per_word * cores.store_words, cores.store_words, per_word],
                pools: [&cache.pages, &cache.pages, &cache.pages], rest: [blueprint, element_type(cache.precision), operand])
        }
    }
}
