//! Launching the store.

use super::{Phase, StoreBlueprint, commit, store};
use crate::common::{element_type, whole};
use crate::inputs::{CacheBuffers, Chunk};
use crate::launcher::{Launcher, Site};
use crate::pack::values_argument;
use crate::step::DeviceStep;
use crate::tensor::DeviceTensor;
use cubecl::prelude::*;

/// How the store reads a chunk.
pub(crate) struct Source<'a> {
    /// With no queries the keys stand in for them, and are never read as such.
    pub queries: &'a DeviceTensor,
    pub group: usize,
    /// Channels in a load.
    pub width: usize,
}

impl<'a> Source<'a> {
    pub fn new(
        launcher: &Launcher,
        cache: &CacheBuffers,
        chunk: &'a Chunk,
        blueprint: StoreBlueprint,
    ) -> Self {
        let heads = launcher.spec.layout.kv_heads();
        let queries = chunk.queries.as_ref().unwrap_or(&chunk.keys);
        let width = launcher.vector_width(cache.precision, &[&chunk.keys, &chunk.values, queries]);
        let group = chunk.queries.as_ref().map_or(0, |queries| queries.dims()[1] / heads);
        Self { queries, group, width: width.min(blueprint.slice_channels()) }
    }
}

/// # Safety
/// `chunk` has been checked against the site's step.
pub(crate) unsafe fn launch(
    Site { launcher, step, part, cache }: Site,
    chunk: &Chunk,
    phase: Phase,
) {
    let (layout, precision) = (launcher.spec.layout, cache.precision);
    let streams = part.sequences.count * layout.kv_heads();
    let blueprint = StoreBlueprint::new(part.store, launcher.spec, phase, &launcher.capabilities);
    let cubes_per_stream = if phase == Phase::Encode {
        let cubes = part.store.cubes_per_compute_unit * launcher.capabilities.compute_units;
        (cubes / streams).clamp(1, layout.pages_for(part.most_tokens) + 1)
    } else {
        1
    };
    let Source { queries, group, mut width } = Source::new(launcher, cache, chunk, blueprint);
    if phase == Phase::Encode {
        width = width.min(4 * part.store.vector_words / precision.bytes());
    }
    // SAFETY: the chunk's strides stay inside its buffers, which have every sequence's tokens. The cache has
    // every page and slot that the descriptor names, and a position is clamped to a sequence's pages.
    unsafe {
        store::launch_unchecked(
            &launcher.client,
            launcher.grid(streams * cubes_per_stream),
            CubeDim::new_1d(blueprint.units as u32),
            width,
            chunk.keys.argument(width),
            values_argument(launcher, &chunk.values, width),
            queries.argument(width),
            whole(&launcher.constants, 4),
            step.argument(),
            whole(&cache.pages, 4),
            whole(&cache.exact, precision.bytes()),
            whole(&step.lengths, 4),
            group,
            part.sequences.count,
            part.sequences.start,
            u32::from(step.advances),
            cubes_per_stream,
            blueprint,
            element_type(precision),
        );
    }
}

/// # Safety
/// `cache` and `queries` have been checked against `step`.
pub(crate) unsafe fn keep_queries(
    launcher: &Launcher,
    step: &DeviceStep,
    cache: &CacheBuffers,
    queries: &DeviceTensor,
) {
    let (layout, precision) = (launcher.spec.layout, cache.precision);
    let (width, streams) =
        (launcher.vector_width(precision, &[queries]), step.outline.records * layout.kv_heads());
    // SAFETY: the queries' strides stay inside their buffer, and every position has an exact slot.
    unsafe {
        commit::keep_queries::launch_unchecked(
            &launcher.client,
            launcher.grid(streams),
            CubeDim::new_1d(64),
            width,
            queries.argument(width),
            whole(&cache.exact, precision.bytes()),
            step.argument(),
            whole(&step.lengths, 4),
            queries.dims()[1] / layout.kv_heads(),
            streams,
            layout,
            element_type(precision),
        );
    }
}
