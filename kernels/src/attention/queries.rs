//! A decode cube's queries, scaled and rotated once, in shared memory.

use super::work::{Call, Work};
use crate::common::{Quad, is_within};
use crate::common::rotation::{Rotator, SEGMENT_QUADS, quad_of, set_quad};
use crate::common::spec::Spec;
use crate::common::tokens::Strided;
use cubecl::prelude::*;
use turboquant_core::SEGMENT;

/// Both are `[rows, quads]`, and have the softmax's scale.
#[derive(CubeType)]
pub(super) struct SharedQueries {
    /// In the model's basis, for the key offsets.
    pub plain: Shared<[Quad]>,
    /// In the basis of the codes.
    pub rotated: Shared<[Quad]>,
    rotator: Rotator,
    #[cube(comptime)]
    slots: usize,
    #[cube(comptime)]
    is_rotated: bool,
}

pub(super) fn shared_bytes(spec: Spec, rows: usize) -> usize {
    2 * rows * spec.keys.part.padded_dim * 4
}

#[cube]
impl SharedQueries {
    /// Nothing may be read before [`rotate`](Self::rotate).
    pub fn load<E: Float>(
        queries: &Strided<E, Const<1>>,
        constants: &[u32],
        call: &Call,
        work: &Work,
        #[comptime] spec: Spec,
        #[comptime] rows: usize,
        #[comptime] units: usize,
    ) -> SharedQueries {
        let heads = comptime!(spec.layout.kv_heads());
        let quads = comptime!(spec.keys.quads());
        let segments = comptime!(spec.keys.part.segments());
        let slots = comptime!(rows * segments);
        let unit = UNIT_POS as usize;
        let mut plain = Shared::<[Quad]>::new_slice(comptime!(rows * quads));
        let rotated = Shared::<[Quad]>::new_slice(comptime!(rows * quads));
        let rotator = Rotator::new(constants, unit % segments, comptime!(spec.keys), slots);

        #[unroll]
        for pass in 0..comptime!((rows * quads).div_ceil(units)) {
            let index = pass * units + unit;
            if is_within(index, comptime!(rows * quads), units) {
                let row = work.row(call, index / quads);
                let head = work.stream % heads * call.group + row % call.group;
                let mut quad = Quad::new(0.0f32);
                #[unroll]
                for within in 0..4usize {
                    let channel = index % quads * 4 + within;
                    if channel < comptime!(spec.keys.part.dim) {
                        let value =
                            queries.read(work.stream / heads, head, row / call.group, channel);
                        quad.insert(within, f32::cast_from(value) * call.scale);
                    }
                }
                plain[index] = quad;
            }
        }
        let is_rotated = comptime!(spec.keys.part.codec.is_rotated());
        SharedQueries { plain, rotated, rotator, slots, is_rotated }
    }

    /// Needs a unit for each segment of each row. It starts and ends with a barrier.
    pub fn rotate(&mut self) {
        let unit = UNIT_POS as usize;
        let has_segment = unit < self.slots;
        let mut channels = Array::<f32>::new(SEGMENT);
        sync_cube();
        if has_segment {
            #[unroll]
            for quad in 0..SEGMENT_QUADS {
                set_quad(&mut channels, quad, self.plain[unit * SEGMENT_QUADS + quad]);
            }
        }
        if comptime!(self.is_rotated) {
            // `rotated` is the exchange until the result takes its place.
            if has_segment {
                self.rotator.start_forward(&mut channels, &mut self.rotated);
            }
            sync_cube();
            if has_segment {
                self.rotator.finish_forward(&mut channels, &self.rotated);
            }
            sync_cube();
        }
        if has_segment {
            #[unroll]
            for quad in 0..SEGMENT_QUADS {
                self.rotated[unit * SEGMENT_QUADS + quad] = quad_of(&channels, quad);
            }
        }
        sync_cube();
    }
}

/// Adds the dot product of two quads to `sum`, as one chain of multiply-adds.
#[cube]
pub(super) fn add_dot(sum: f32, left: Quad, right: Quad) -> f32 {
    let mut total = sum;
    #[unroll]
    for index in 0..4usize {
        total += left.extract(index) * right.extract(index);
    }
    total
}
