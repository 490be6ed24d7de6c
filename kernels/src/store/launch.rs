//! Launching the store.

use super::{Phase, StoreBlueprint, store};
use crate::host::tensor::{element_type, whole};
use crate::{Chunk, DeviceCache, Kernels};
use cubecl::prelude::*;

/// Cubes for each compute unit when a long chunk is coded. Past that, a cube takes several pages,
/// which spreads the cost of copying the encoder.
const CUBES_PER_COMPUTE_UNIT: usize = 8;

impl Kernels {
    /// `chunk` has been checked against `cache`.
    pub(crate) fn launch_store(&self, cache: &DeviceCache, chunk: &Chunk, phase: Phase) {
        let (layout, tokens) = (self.spec.layout, chunk.tokens());
        let streams = cache.streams();
        let blueprint = self.store_blueprint(phase);
        let cubes_per_stream = if phase == Phase::Encode {
            let enough =
                (CUBES_PER_COMPUTE_UNIT * self.capabilities.compute_units).div_ceil(streams);
            enough.min(layout.pages_for(tokens) + 1)
        } else {
            1
        };
        let width = self.vector_width(cache.precision(), &[&chunk.keys, &chunk.values]);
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
                streams,
                cubes_per_stream,
                blueprint,
                element_type(cache.precision()),
            );
        }
    }

    /// The fastest that fits in shared memory. The last fits in the 16 KiB that every GPU has.
    fn store_blueprint(&self, phase: Phase) -> StoreBlueprint {
        let blueprint = |units, shared_encoder| StoreBlueprint {
            spec: self.spec,
            phase,
            units,
            shared_encoder,
            unrolled: !self.capabilities.is_software,
        };
        let is_long = phase == Phase::Encode;
        [blueprint(128, is_long), blueprint(64, is_long)]
            .into_iter()
            .find(|blueprint| blueprint.shared_bytes() <= self.capabilities.shared_bytes)
            .unwrap_or(blueprint(64, false))
    }
}
