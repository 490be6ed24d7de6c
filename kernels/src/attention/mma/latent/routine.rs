//! The latent routine, as the host sees it.

use super::{PLANES, ROWS, decode_latent, latent_run, registers, shared_bytes};
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::key_run;
use crate::attention::mma::routine::{cube_dim, require_geometry};
use crate::attention::routine::{Check, Implementation, Launch, launch_routine, require};
use crate::common::codes::Run;
use crate::common::element_type;
use crate::common::spec::Spec;
use crate::{AttentionPlan, Capabilities, Geometry, Routine};

pub(in crate::attention) struct Latent;

impl Implementation for Latent {
    fn check_capabilities(&self, spec: Spec, device: &Capabilities) -> Check {
        require(spec.layout.variant().is_latent, "a latent")?;
        require_geometry(device)?;
        // It reads the same shared memory at several widths, which SPIR-V cannot.
        require(device.geometry != Some(Geometry::Cooperative), "CUDA or HIP")?;
        require(spec.values.table().is_some(), "a latent of at most 4 bits")?;
        require(spec.keys.part.padded_dim <= 64, "a RoPE part of at most 64 channels")?;
        require(spec.layout.page_tokens() >= 64, "pages of at least 64 tokens")
    }

    fn check_plan(&self, Blueprint { rows, units, tile_tokens, geometry, .. }: Blueprint) -> Check {
        require(rows == ROWS, "16 rows")?;
        require(units == PLANES * geometry.lanes(), "four planes")?;
        require(tile_tokens == geometry.lanes(), "a tile with a token for each lane of a plane")
    }

    fn runs(&self, blueprint: Blueprint) -> [Run; 2] {
        [key_run(blueprint), latent_run(blueprint)]
    }

    fn shared_bytes(&self, blueprint: Blueprint) -> usize {
        shared_bytes(blueprint)
    }

    fn registers(&self, blueprint: Blueprint) -> Option<usize> {
        Some(registers(blueprint))
    }

    /// A cube's start is long, so it should have a few rounds.
    fn step_tokens(&self, blueprint: Blueprint) -> usize {
        2 * blueprint.tile_tokens
    }

    fn default_plans(&self, _: Spec, device: &Capabilities, _: usize) -> Vec<AttentionPlan> {
        let lanes = device.geometry.unwrap_or_default().lanes();
        let plan = AttentionPlan::new(Routine::LatentMma, ROWS, PLANES * lanes, lanes);
        [32, 16, 8, 4].map(|copies| plan.with_copies(copies)).into()
    }

    fn plan_space(&self, start: AttentionPlan, _: usize) -> Vec<AttentionPlan> {
        vec![start]
    }

    unsafe fn launch(&self, launch: Launch) {
        let Launch { blueprint, cache, .. } = launch;
        let [rope, latent] = self.runs(blueprint).map(|run| run.vector_words());
        // SAFETY: the caller's.
        unsafe {
            launch_routine!(decode_latent, launch, cube_dim(blueprint), sizes: [rope, latent],
                pools: [&cache.pages, &cache.pages, &cache.pages],
                rest: [blueprint, element_type(cache.precision)])
        }
    }
}
