//! The two routines that decode into registers, as the host sees them.

use super::finish::{self, Finish, FinishLaunch, LengthsLaunch};
use super::storing::store_and_decode_mma;
use super::{decode_mma, key_run, pass_tokens, planes, registers, shared_bytes, value_run};
use crate::attention::blueprint::Blueprint;
use crate::attention::routine::{
    Check, Implementation, Launch, Store, by_rows_and_tiles, is_quantized, launch_routine, require,
    widest_head,
};
use crate::common::codes::Run;
use crate::common::spec::{Coding, Spec};
use crate::common::{element_type, whole};
use crate::store::launch::Source;
use crate::store::{Phase, StoreBlueprint};
use crate::{AttentionPlan, Capabilities, Geometry, Routine};
use cubecl::prelude::*;

pub(in crate::attention) struct Register {
    /// Whether matrix instructions take its products, and not f32 arithmetic.
    pub has_matrices: bool,
}

pub(super) fn cube_dim(blueprint: Blueprint) -> CubeDim {
    CubeDim::new_2d(blueprint.geometry.lanes() as u32, planes(blueprint) as u32)
}

pub(super) fn require_geometry(device: &Capabilities) -> Check {
    require(
        device.geometry.is_some(),
        "NVIDIA's m16n8k16 tensor cores under CUDA or SPIR-V, or AMD's MFMA under CubeCL's LLVM compiler",
    )?;
    require(!device.has_few_bindings(), "9 buffers in a kernel")
}

impl Implementation for Register {
    /// The limits on a head are those of a plane's registers, which hold its sums and queries.
    fn check_capabilities(&self, spec: Spec, device: &Capabilities) -> Check {
        if self.has_matrices {
            require_geometry(device)?;
        } else {
            require(device.has_subgroups, "subgroups of at least 32 lanes")?;
            require(!device.has_few_bindings(), "9 buffers in a kernel")?;
        }
        require(!spec.layout.variant().is_latent, "values that are not a latent")?;
        require(!spec.keys.is_qjl(), "keys without QJL signs")?;
        // A small FP8 is decoded to a subnormal f16.
        require(
            !(self.has_matrices && device.flushes_subnormals && spec.keys.coding == Coding::Fp8),
            "keys that are not FP8 on this card",
        )?;
        require(
            is_quantized(spec) || widest_head(spec) <= 128,
            "a head dim of at most 128 at 16 bits",
        )?;
        require(widest_head(spec) <= 256, "a head dim of at most 256")
    }

    fn check_plan(&self, blueprint: Blueprint) -> Check {
        let Blueprint { units, tile_tokens, geometry, .. } = blueprint;
        require(units.is_multiple_of(geometry.lanes()), "whole planes")?;
        require(tile_tokens >= geometry.depth(), "a tile of at least 32 tokens on this card")?;
        require(tile_tokens <= 64, "a tile of at most 64 tokens")?;
        require(self.has_matrices || blueprint.rows == 4, "4 rows")?;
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

    fn is_f32(&self) -> bool {
        !self.has_matrices
    }

    fn can_finish(&self, blueprint: Blueprint) -> bool {
        finish::is_possible(blueprint)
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
        (fits && !blueprint.sparse && store.slice_quads == 1 && is_one_wave).then_some(store)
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
        if !self.has_matrices {
            // Under Vulkan a compute unit may have no more shared memory than one cube can, so a cube has all of its planes.
            let units = [256, 128, 64];
            let plan = |(units, copies)| {
                AttentionPlan::new(Routine::Subgroup, 4, units, if is_wide { 16 } else { 32 })
                    .with_copies(copies)
            };
            return units
                .into_iter()
                .flat_map(|units| [32, 16, 8].map(|copies| (units, copies)))
                .map(plan)
                .collect();
        }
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
        if device.geometry == Some(Geometry::Cooperative) {
            // A compute unit runs one cube, so that has as many planes as the registers and 48 KiB of shared memory allow.
            let most = if rows == 4 && !is_wide { 512 } else { 256 };
            let sizes = [(rows, most), (rows, most / 2), (rows.min(8), 128), (4, 128)];
            let with_copies =
                |(rows, units)| [32, 16, 8].map(|copies| plan(rows, units).with_copies(copies));
            return sizes.into_iter().flat_map(with_copies).collect();
        }
        vec![plan(rows, 256).with_copies(32), plan(rows.min(8), 128).with_copies(16)]
    }

    fn plan_space(&self, start: AttentionPlan, rows: usize) -> Vec<AttentionPlan> {
        by_rows_and_tiles(start, rows, &[16, 32, 64])
    }

    unsafe fn launch(&self, launch: Launch) {
        let Launch { blueprint, launcher, step, cache, .. } = launch;
        let [keys, values] = self.runs(blueprint).map(|run| run.vector_words());
        let (element, width) = (
            element_type(cache.precision),
            if blueprint.finishes { launch.vector_width() } else { 1 },
        );
        // SAFETY: the caller's. The step has counters and a length for each stream.
        unsafe {
            if let Some(Store { blueprint: store, chunk }) = launch.store {
                let Source { queries: samples, group, width: wide } =
                    Source::new(launcher, cache, chunk, store);
                launch_routine!(store_and_decode_mma, launch, cube_dim(blueprint), sizes: [wide, width, keys, values],
                    pools: [&cache.pages],
                    rest: [chunk.keys.argument(wide), chunk.values.argument(wide), samples.argument(wide), group,
                        finish_of(launch, width), blueprint, store, step.advances, element])
            } else {
                launch_routine!(decode_mma, launch, cube_dim(blueprint), sizes: [width, keys, values],
                    pools: [&cache.pages, &cache.pages, &cache.pages],
                    rest: [launch.negligible().into(), finish_of(launch, width), blueprint, element])
            }
        }
    }
}

fn finish_of<E: Float, N: Size>(launch: Launch, width: usize) -> ComptimeOptionArgs<Finish<E, N>> {
    launch.blueprint.finishes.then(|| finish_argument(launch, width)).into()
}

pub(super) fn finish_argument<E: Float, N: Size>(
    launch: Launch,
    width: usize,
) -> FinishLaunch<E, N> {
    let Launch { step, attention, .. } = launch;
    let advanced = (launch.store.is_some() && step.advances)
        .then(|| LengthsLaunch::new(whole(&step.lengths, 4)));
    FinishLaunch::new(
        attention.queries.argument(width),
        launch.destination(width),
        whole(&step.counters, 4),
        advanced.into(),
    )
}
