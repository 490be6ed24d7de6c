//! Launching the store.

use super::{Phase, commit, store};
use crate::host::tensor::{element_type, whole};
use crate::{Chunk, DeviceCache, DeviceTensor, Kernels};
use cubecl::prelude::*;
use std::ops::Range;

impl Kernels {
    /// `chunk` has been checked against `cache`, and `sequences` are among its own.
    pub(crate) fn launch_store(
        &self,
        cache: &DeviceCache,
        chunk: &Chunk,
        sequences: &Range<usize>,
        phase: Phase,
    ) {
        let (layout, tokens) = (self.spec.layout, chunk.tokens());
        let streams = sequences.len() * layout.kv_heads();
        let first_stream = sequences.start * layout.kv_heads();
        let blueprint = chunk.plan.blueprint(self.spec, phase, &self.capabilities);
        let cubes_per_stream = if phase == Phase::Encode {
            let cubes = chunk.plan.cubes_per_compute_unit * self.capabilities.compute_units;
            (cubes / streams).clamp(1, layout.pages_for(tokens) + 1)
        } else {
            1
        };
        // With no queries the keys stand in for them, and are never read as such.
        let group =
            chunk.queries.as_ref().map_or(0, |queries| queries.dims()[1] / layout.kv_heads());
        let queries = chunk.queries.as_ref().unwrap_or(&chunk.keys);
        let mut width =
            self.vector_width(cache.precision(), &[&chunk.keys, &chunk.values, queries]);
        if phase == Phase::Encode {
            width = width.min(4 * chunk.plan.vector_words / cache.precision().bytes());
        }
        width = width.min(blueprint.slice_channels());
        let handles = cache.handles();
        // SAFETY: the chunk's strides stay inside its buffers (`DeviceTensor::new`), and its shape
        // is the cache's. The cache's buffers have the layout's sizes, its page ids are inside the
        // pool, and the kernel stores nothing past a sequence's capacity.
        unsafe {
            store::launch_unchecked(
                &self.client,
                self.grid(streams * cubes_per_stream),
                CubeDim::new_1d(blueprint.units as u32),
                width,
                chunk.keys.argument(width),
                self.values_argument(&chunk.values, width),
                queries.argument(width),
                whole(&self.constants, 4),
                cache.pages_argument(),
                whole(&handles.pool, 4),
                whole(&handles.exact, cache.precision().bytes()),
                whole(&handles.lengths, 4),
                tokens,
                group,
                cache.capacity(),
                cache.homes(),
                first_stream,
                first_stream + streams,
                cubes_per_stream,
                blueprint,
                element_type(cache.precision()),
            );
        }
    }

    /// `queries` have been checked against `cache`, which counts its own lengths.
    pub(crate) fn launch_keep_queries(&self, cache: &DeviceCache, queries: &DeviceTensor) {
        let (layout, [_, heads, tokens, _]) = (self.spec.layout, queries.dims());
        let width = self.vector_width(cache.precision(), &[queries]);
        // SAFETY: the queries' strides stay inside their buffer, and every position has an exact slot.
        unsafe {
            commit::keep_queries::launch_unchecked(
                &self.client,
                self.grid(cache.streams()),
                CubeDim::new_1d(64),
                width,
                queries.argument(width),
                whole(&cache.handles().exact, cache.precision().bytes()),
                whole(&cache.handles().lengths, 4),
                heads / layout.kv_heads(),
                tokens - 1,
                cache.streams(),
                layout,
                element_type(cache.precision()),
            );
        }
    }
}
