//! The register routine, as the host sees it.

use super::storing::store_and_decode_mma;
use super::{decode_mma, key_run, pass_tokens, planes, registers, shared_bytes, value_run};
use crate::attention::blueprint::Blueprint;
use crate::attention::routine::{
    Check, Implementation, Launch, Store, by_rows_and_tiles, is_quantized, launch_routine, require,
    require_matrix_products, widest_head,
};
use crate::common::codes::Run;
use crate::common::spec::{Coding, Spec};
use crate::common::{element_type, whole};
use crate::store::launch::Source;
use crate::store::{Phase, StoreBlueprint};
use crate::{AttentionPlan, Capabilities, Geometry, Routine};
use cubecl::prelude::*;

pub(in crate::attention) struct RegisterMma;

pub(super) fn cube_dim(blueprint: Blueprint) -> CubeDim {
    CubeDim::new_2d(blueprint.geometry.lanes() as u32, planes(blueprint) as u32)
}

pub(super) fn require_geometry(spec: Spec, device: &Capabilities) -> Check {
    require(
        device.geometry.is_some(),
        "NVIDIA's m16n8k16 tensor cores, or AMD's MFMA under CubeCL's LLVM compiler",
    )?;
    // A small FP8 is decoded to a subnormal f16.
    require(
        !(device.flushes_subnormals && spec.keys.coding == Coding::Fp8),
        "keys that are not FP8 on this card",
    )
}

/// What a plan of either routine needs.
pub(super) fn check_fragments(Blueprint { units, tile_tokens, geometry, .. }: Blueprint) -> Check {
    require(units.is_multiple_of(geometry.lanes()), "whole planes")?;
    require(tile_tokens >= geometry.depth(), "a tile of at least 32 tokens on this card")?;
    require(tile_tokens <= 64, "a tile of at most 64 tokens")
}

impl Implementation for RegisterMma {
    /// The limits on a head are those of a plane's registers, which hold its sums and queries.
    fn check_capabilities(&self, spec: Spec, device: &Capabilities) -> Check {
        require_geometry(spec, device)?;
        require(
            is_quantized(spec) || widest_head(spec) <= 128,
            "a head dim of at most 128 at 16 bits",
        )?;
        require_matrix_products(spec, device, 256, "a head dim of at most 256")
    }

    fn check_plan(&self, blueprint: Blueprint) -> Check {
        check_fragments(blueprint)?;
        require(matches!(blueprint.rows, 4 | 8 | 16), "4, 8 or 16 rows")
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
        pass_tokens(blueprint) * planes(blueprint)
    }

    fn store(
        &self,
        blueprint: Blueprint,
        cubes: usize,
        device: &Capabilities,
    ) -> Option<StoreBlueprint> {
        let store = StoreBlueprint::with_units(blueprint.units, blueprint.spec, Phase::All, device);
        let fits = shared_bytes(blueprint) + store.shared_bytes() <= device.shared_bytes;
        // With it a unit takes over 128 registers, so a compute unit runs only 256.
        let is_one_wave = cubes <= device.compute_units * (256 / blueprint.units);
        // Only NVIDIA's barrier is known to order a cube's stores to memory.
        let is_ordered = !blueprint.geometry.is_mfma();
        (fits && !blueprint.sparse && store.slice_quads == 1 && is_one_wave && is_ordered)
            .then_some(store)
    }

    fn default_plans(
        &self,
        Spec { layout, .. }: Spec,
        device: &Capabilities,
        rows: usize,
    ) -> Vec<AttentionPlan> {
        // A lane's registers hold its share of two tiles and of each row's sums. Up to 128 of them,
        // two cubes fit on a compute unit; 16 rows need more whatever the tile.
        let is_wide = layout.values().padded_dim > 128 || layout.token_bytes() > 384;
        let rows = rows.next_power_of_two().clamp(4, if is_wide { 8 } else { 16 });
        if device.geometry.is_some_and(Geometry::is_mfma) {
            let is_narrow =
                layout.token_bytes() <= 80 && layout.values().padded_dim <= 64 && rows <= 8;
            // The tables leave an MI300 room for one cube, so that has as many planes as the registers allow.
            let (units, tile) = (if is_wide { 256 } else { 512 }, if is_narrow { 64 } else { 32 });
            let plan = AttentionPlan::new(Routine::RegisterMma, rows, units, tile);
            return [32, 16, 8].map(|copies| plan.with_copies(copies)).into();
        }
        let is_small = layout.token_bytes() <= if rows == 16 { 160 } else { 80 };
        let plan = |rows, units| {
            AttentionPlan::new(Routine::RegisterMma, rows, units, if is_small { 32 } else { 16 })
        };
        vec![plan(rows, 256).with_copies(32), plan(rows.min(8), 128).with_copies(16)]
    }

    fn plan_space(&self, start: AttentionPlan, rows: usize) -> Vec<AttentionPlan> {
        by_rows_and_tiles(start, rows, &[16, 32, 64])
    }

    unsafe fn launch(&self, launch: Launch) {
        let Launch { blueprint, negligible, cache, .. } = launch;
        let [keys, values] = self.runs(blueprint).map(|run| run.vector_words());
        if let Some(Store { blueprint: store, chunk, counted }) = launch.store {
            let Source { queries: samples, group, width } =
                Source::new(launch.launcher, cache, chunk, store);
            // SAFETY: the caller's.
            return unsafe {
                launch_routine!(store_and_decode_mma, launch, cube_dim(blueprint), query_width: 1, sizes: [width, keys, values],
                    pools: [&cache.pages],
                    rest: [chunk.keys.argument(width), chunk.values.argument(width), samples.argument(width), group,
                        whole(counted, 4), blueprint, store, element_type(cache.precision)])
            };
        }
        // SAFETY: the caller's.
        unsafe {
            launch_routine!(decode_mma, launch, cube_dim(blueprint), query_width: 1, sizes: [keys, values],
                pools: [&cache.pages, &cache.pages, &cache.pages],
                rest: [negligible.into(), blueprint, element_type(cache.precision)])
        }
    }
}
