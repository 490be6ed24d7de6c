//! The staged routines, as the host sees them.

use super::attend::{GATHER, attend_staged};
use super::expand;
use super::tiling::{Tiling, WARPGROUP};
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::routine::require_geometry;
use crate::attention::routine::{Check, Implementation, Launch, require, widest_head};
use crate::common::codes::Run;
use crate::common::segments::segment_run;
use crate::common::spec::Spec;
use crate::common::{element_type, whole};
use crate::{AttentionPlan, Capabilities, Geometry, Routine, vary};
use cubecl::prelude::*;
use turboquant_core::Side;

pub(in crate::attention) struct Staged {
    pub by_warpgroups: bool,
}

impl Staged {
    fn tiling(&self, blueprint: Blueprint) -> Tiling {
        Tiling::new(blueprint, self.by_warpgroups)
    }
}

impl Implementation for Staged {
    /// The limits on a head are those of a plane's registers, which hold its sums, and under `wgmma` two tiles' weights.
    fn check_capabilities(&self, spec: Spec, device: &Capabilities) -> Check {
        require(!spec.layout.variant().is_latent, "values that are not a latent")?;
        if self.by_warpgroups {
            require(device.has_warpgroups, "Hopper's wgmma")?;
            require(widest_head(spec) <= 128, "a head dim of at most 128")?;
        }
        require_geometry(device)?;
        // Two wider tiles are more than the shared memory that Vulkan gives.
        if device.geometry == Some(Geometry::Cooperative) {
            require(widest_head(spec) <= 128, "a head dim of at most 128 under Vulkan")?;
        }
        require(!spec.keys.is_qjl(), "keys without QJL signs")?;
        require(widest_head(spec) <= 256, "a head dim of at most 256")
    }

    fn check_plan(&self, blueprint: Blueprint) -> Check {
        let Blueprint { units, rows, tile_tokens, geometry, .. } = blueprint;
        let planes = units / geometry.lanes();
        require(units.is_multiple_of(geometry.lanes()), "whole planes")?;
        require((32..=128).contains(&tile_tokens), "a tile of 32 to 128 tokens")?;
        if self.by_warpgroups {
            require(planes.is_multiple_of(WARPGROUP), "a multiple of 128 units")?;
            require(rows == 16 * planes, "16 rows for each plane")
        } else {
            require([16 * planes, 32 * planes].contains(&rows), "16 or 32 rows for each plane")
        }
    }

    fn runs(&self, blueprint: Blueprint) -> [Run; 2] {
        Side::BOTH.map(|side| segment_run(blueprint.spec, side))
    }

    fn shared_bytes(&self, blueprint: Blueprint) -> usize {
        let tiling = self.tiling(blueprint);
        tiling.shared_bytes().max(expand::shared_bytes(tiling.tile))
    }

    fn registers(&self, blueprint: Blueprint) -> Option<usize> {
        Some(self.tiling(blueprint).registers())
    }

    /// A split of fewer tiles would spend more on its partial results than on them.
    fn step_tokens(&self, _: Blueprint) -> usize {
        512
    }

    fn tile_bytes(&self, blueprint: Blueprint) -> Option<usize> {
        Some(16 * self.tiling(blueprint).tile.stride())
    }

    fn default_plans(&self, spec: Spec, device: &Capabilities, rows: usize) -> Vec<AttentionPlan> {
        // The largest that the registers hold. A unit of 512 has 256 of them under MFMA, and one of 256 twice as many.
        let (is_mfma, dim) = (device.geometry.is_some_and(Geometry::is_mfma), widest_head(spec));
        let sizes: &[_] = match (is_mfma, dim, rows > 128) {
            _ if self.by_warpgroups => &[(128, 256, 128)],
            (true, ..=64, true) => &[(256, 512, 32), (128, 256, 32)],
            (true, ..=128, true) => &[(128, 256, 32)],
            (true, ..=128, false) => &[(128, 512, 32), (64, 256, 32)],
            (true, ..) => &[(64, 256, 32)],
            (false, ..=128, true) => &[(128, 128, 32), (128, 256, 32)],
            (false, ..=128, false) => &[(128, 256, 64), (128, 256, 32), (32, 64, 32)],
            (false, ..) => &[(128, 256, 32), (32, 64, 32)],
        };
        let routine = if self.by_warpgroups { Routine::WarpgroupMma } else { Routine::StagedMma };
        sizes
            .iter()
            .map(|&(rows, units, tile)| AttentionPlan::new(routine, rows, units, tile))
            .collect()
    }

    fn plan_space(&self, start: AttentionPlan, _: usize) -> Vec<AttentionPlan> {
        let mut plans = vec![start];
        vary(&mut plans, &[128, 256, 384, 512], |plan, units| plan.units = units);
        // Two of these are 16 and 32 rows for each plane, whatever its width.
        vary(&mut plans, &[4, 2, 1], |plan, row_units| plan.rows = plan.units / row_units);
        vary(&mut plans, &[32, 64, 128], |plan, tokens| plan.tile_tokens = tokens);
        plans
    }

    unsafe fn launch(&self, launch: Launch) {
        let Launch { launcher, part, cache, attention, .. } = launch;
        let tiling = self.tiling(launch.blueprint);
        let (shape, slabs) = (tiling.tile, part.slabs.expect("its step has slabs"));
        let (heads, lanes) = (launcher.spec.layout.kv_heads(), shape.geometry.lanes());
        let (element, [keys, values]) = (element_type(cache.precision), launch.chunk_or_queries());
        let [key_words, value_words] = self.runs(launch.blueprint).map(|run| run.vector_words());
        let width = launch.vector_width();
        let staged = launcher.client.empty(slabs.bytes);
        let cube_dim = |units: usize| CubeDim::new_2d(lanes as u32, (units / lanes) as u32);
        for slab in (0..slabs.count as u32).chain(slabs.has_splits.then_some(GATHER)) {
            // SAFETY: the caller's. A tile is one of its stream's own in the scratch, and is read only where it was just written.
            unsafe {
                if slab != GATHER {
                    expand::expand::launch_unchecked(
                        &launcher.client,
                        launcher.grid(part.sequences.count * slabs.most_tiles * heads),
                        cube_dim(expand::units(shape)),
                        key_words,
                        value_words,
                        if self.by_warpgroups { 1 } else { 4 },
                        whole(&cache.pages, 4),
                        whole(&cache.pages, 4),
                        whole(&cache.pages, 4),
                        whole(&launcher.constants, 4),
                        whole(&cache.exact, cache.precision.bytes()),
                        whole(&staged, 4),
                        launch.call(part.sequences),
                        slab,
                        slabs.most_tiles as u32,
                        shape,
                        tiling.options,
                        element,
                    );
                }
                attend_staged::launch_unchecked(
                    &launcher.client,
                    launch.grid(),
                    cube_dim(tiling.units),
                    width,
                    attention.queries.argument(width),
                    keys.argument(width),
                    values.argument(width),
                    whole(&cache.exact, cache.precision.bytes()),
                    whole(&cache.pages, 4),
                    whole(&staged, 4),
                    whole(launch.partials, 4),
                    launch.destination(width),
                    launch.call(part.tiles),
                    slab,
                    u32::from(launch.pending.is_some()),
                    tiling,
                    element,
                );
            }
        }
    }
}
