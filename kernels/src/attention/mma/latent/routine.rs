//! The latent routine, as the host sees it.

use super::{ROWS, decode_latent, of_latent, registers, round_tokens, shared_bytes};
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::routine::{cube_dim, require_geometry};
use crate::attention::mma::{key_run, planes, value_run};
use crate::attention::routine::{Check, Implementation, Launch, launch_routine, require};
use crate::common::codes::Run;
use crate::common::element_type;
use crate::common::spec::Spec;
use crate::{AttentionPlan, Capabilities, Routine, vary};

/// The channels of the latent that a plane may have sums of.
const SHARES: [usize; 2] = [128, 64];

pub(in crate::attention) struct Latent;

impl Implementation for Latent {
    fn check_capabilities(&self, spec: Spec, device: &Capabilities) -> Check {
        require(spec.layout.variant().is_latent, "a latent")?;
        require_geometry(device)?;
        require(spec.values.table().is_some(), "a latent of at most 4 bits")?;
        require(spec.keys.part.padded_dim <= 64, "a RoPE part of at most 64 channels")?;
        require(spec.layout.page_tokens() >= 128, "pages of at least 128 tokens")
    }

    fn check_plan(&self, blueprint: Blueprint) -> Check {
        let Blueprint { spec, rows, units, tile_tokens, geometry, .. } = blueprint;
        require(rows == ROWS, "16 rows")?;
        require(units.is_multiple_of(geometry.lanes()) && units >= 64, "two planes or a wave")?;
        let is_shared =
            SHARES.map(|share| share * planes(blueprint)).contains(&spec.values.part.dim);
        require(is_shared, "a plane for every 64 or 128 channels of the latent")?;
        require((geometry.depth()..=32).contains(&tile_tokens), "a tile of one or two products")?;
        require(
            round_tokens(blueprint) <= spec.layout.page_tokens(),
            "a page for all planes' tiles",
        )
    }

    fn runs(&self, blueprint: Blueprint) -> [Run; 2] {
        [key_run(of_latent(blueprint)), value_run(of_latent(blueprint))]
    }

    fn shared_bytes(&self, blueprint: Blueprint) -> usize {
        shared_bytes(blueprint)
    }

    fn registers(&self, blueprint: Blueprint) -> Option<usize> {
        Some(registers(blueprint))
    }

    fn step_tokens(&self, blueprint: Blueprint) -> usize {
        round_tokens(blueprint)
    }

    fn default_plans(&self, spec: Spec, device: &Capabilities, _: usize) -> Vec<AttentionPlan> {
        let geometry = device.geometry.unwrap_or_default();
        let units = SHARES.map(|share| spec.values.part.dim / share * geometry.lanes());
        let plan = |(units, copies)| {
            AttentionPlan::new(Routine::LatentMma, ROWS, units, geometry.depth())
                .with_copies(copies)
        };
        units
            .into_iter()
            .flat_map(|units| [32, 8, 4].map(|copies| (units, copies)))
            .map(plan)
            .collect()
    }

    fn plan_space(&self, start: AttentionPlan, _: usize) -> Vec<AttentionPlan> {
        let mut plans = vec![start];
        vary(&mut plans, &[64, 128, 256, 512], |plan, units| plan.units = units);
        vary(&mut plans, &[16, 32], |plan, tokens| plan.tile_tokens = tokens);
        plans
    }

    unsafe fn launch(&self, launch: Launch) {
        let Launch { blueprint, cache, .. } = launch;
        let [keys, values] = self.runs(blueprint).map(|run| run.vector_words());
        // SAFETY: the caller's.
        unsafe {
            launch_routine!(decode_latent, launch, cube_dim(blueprint),
                sizes: [key_run(blueprint).vector_words(), keys],
                pools: [&cache.pages, &cache.pages, &cache.pages],
                rest: [blueprint, values, element_type(cache.precision)])
        }
    }
}
