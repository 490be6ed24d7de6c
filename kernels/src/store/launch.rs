//! Launching the store.

use super::{Phase, store};
use crate::host::tensor::{element_type, whole};
use crate::{Chunk, DeviceCache, Kernels};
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
        let mut width = self.vector_width(cache.precision(), &[&chunk.keys, &chunk.values]);
        if phase == Phase::Encode {
            width = width.min(4 * chunk.plan.vector_words / cache.precision().bytes());
        }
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
                chunk.values.argument(width),
                whole(&self.constants, 4),
                cache.pages_argument(),
                whole(&handles.pool, 4),
                whole(&handles.exact, cache.precision().bytes()),
                whole(&handles.lengths, 4),
                tokens,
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
}
