//! The end of attention in the register routine's own launch, which spares a short step the merge.
//!
//! The first planes of a stream's first split take its exact tokens, before their codes. At the end a plane for each row adds
//! up the cube's planes and rotates that back. With several splits it then counts itself, and the last to do so adds up all
//! of theirs. That is in the order of the splits, so the result does not depend on which one it is.

use super::exp::exp;
use super::lanes::{own_plane, shuffle};
use super::parts::{self, Sum};
use super::rotation::rotate_back;
use super::softmax::Softmax;
use super::tables::Tables;
use super::{exact, nvidia, planes};
use crate::Geometry;
use crate::async_copy::Words;
use crate::attention::blueprint::Blueprint;
use crate::attention::destination::Destination;
use crate::attention::work::{Call, Work, partial_quads};
use crate::common::Quad;
use crate::common::rotation::{Rotator, SEGMENT_QUADS};
use crate::common::tokens::Strided;
use crate::step::COUNTED_ROWS;
use cubecl::prelude::*;

/// Splits whose partial results a plane loads at once.
const SPLIT_BATCH: usize = 16;

/// Only NVIDIA's memory is known to be ordered as this needs.
pub(super) fn is_possible(blueprint: Blueprint) -> bool {
    matches!(blueprint.geometry, Geometry::Mma | Geometry::EmulatedMma)
        && blueprint.spec.values.quads() <= 32
        && (1..=planes(blueprint).min(4)).contains(&exact::tiles(blueprint))
}

/// What it adds to a cube's shared memory.
pub(super) fn shared_bytes(blueprint: Blueprint) -> usize {
    16 * exact::tiles(blueprint) * parts::quads(blueprint)
}

/// A [part](parts) for each tile of exact tokens.
#[derive(CubeType)]
pub(super) struct ExactParts {
    words: Shared<[Words]>,
    #[cube(comptime)]
    tiles: usize,
}

#[derive(CubeLaunch, CubeType)]
pub(super) struct Lengths {
    pub values: Box<[u32]>,
}

#[derive(CubeLaunch, CubeType)]
pub(super) struct Finish<E: Float, N: Size> {
    pub queries: Strided<E, N>,
    pub destination: Destination<E, N>,
    /// `[streams, COUNTED_ROWS]`: the splits that have written their partial result. Each is zero between launches.
    pub written: Box<[Atomic<u32>]>,
    /// It gets each stream's length with its pending tokens, once no cube needs the old one.
    pub advanced: ComptimeOption<Lengths>,
}

#[cube]
impl<E: Float, N: Size> Finish<E, N> {
    /// Writes the parts of the exact tokens, if they are this plane's. An old tier's go to the last planes, to leave the first
    /// for the recent one's.
    pub fn start(
        &self,
        exact: &[Vector<E, N>],
        call: &Call,
        work: &Work,
        tables: &Tables,
        #[comptime] blueprint: Blueprint,
    ) -> ExactParts {
        let tiles = comptime!(exact::tiles(blueprint));
        let mut words = Shared::<[Words]>::new_slice(comptime!(shared_bytes(blueprint) / 16));
        let mut tile = own_plane(comptime!(blueprint.geometry)) as usize;
        if comptime!(blueprint.spec.layout.old_age().is_some()) {
            tile = comptime!(planes(blueprint) - 1) - tile;
        }
        if work.split == 0 && tile < tiles {
            let softmax = exact::attend(&self.queries, exact, call, work, tables, tile, blueprint);
            parts::write(&mut words, tile, &softmax, blueprint);
        }
        ExactParts { words, tiles }
    }

    /// It starts with a barrier, after which `scratch` is its own.
    pub fn end(
        &mut self,
        partials: &mut [f32],
        constants: &[u32],
        call: &Call,
        work: &Work,
        softmax: &Softmax,
        exact_parts: &Sequence<ExactParts>,
        scratch: &mut Shared<[u32]>,
        #[comptime] blueprint: Blueprint,
    ) {
        let (spec, geometry, planes) =
            comptime!((blueprint.spec, blueprint.geometry, planes(blueprint)));
        // Only the plane that advances the length uses it here.
        let anew = work.anew(call, comptime!(spec.layout));
        let work = &anew;
        let stride = comptime!(parts::quads(blueprint));
        let column = UNIT_POS_X as usize % comptime!(spec.values.quads());
        let rotator = Rotator::new(constants, column / SEGMENT_QUADS, comptime!(spec.values));
        let coded_parts = scratch.as_vectorized_mut().with_vector_size_mut::<Const<4>>();
        sync_cube();
        parts::write(coded_parts, UNIT_POS_Y as usize, softmax, blueprint);
        sync_cube();

        #[unroll]
        for pass in 0..comptime!(blueprint.rows.div_ceil(planes)) {
            let row = comptime!((pass * planes) as u32) + own_plane(geometry);
            if row < call.group * work.visibility.tokens {
                let first = row as usize * comptime!(partial_quads(spec));
                let mut sum = Sum::new(blueprint);
                sum.add::<u32>(
                    &*coded_parts,
                    first,
                    planes,
                    stride,
                    comptime!(planes.next_power_of_two()),
                );
                if comptime!(spec.values.part.codec.is_rotated()) {
                    sum.values = rotate_back(&rotator, sum.values, blueprint);
                }
                if work.split == 0 {
                    #[unroll]
                    for tier in 0..exact_parts.len() {
                        let own = exact_parts.index(tier);
                        let tiles = comptime!(own.tiles);
                        sum.add::<u32>(
                            &own.words,
                            first,
                            tiles,
                            stride,
                            comptime!(tiles.next_power_of_two()),
                        );
                    }
                }
                let mut is_whole = true.runtime();
                if work.splits > 1 {
                    is_whole = self.add_splits(partials, call, work, row, &mut sum, blueprint);
                }
                if is_whole {
                    self.write(call, work, row, &sum, blueprint);
                }
            }
        }
    }

    /// Whether this is the row's last split to finish. `sum` is then that of them all.
    fn add_splits(
        &mut self,
        partials: &mut [f32],
        call: &Call,
        work: &Work,
        row: u32,
        sum: &mut Sum,
        #[comptime] blueprint: Blueprint,
    ) -> bool {
        let (geometry, stride) = comptime!((blueprint.geometry, partial_quads(blueprint.spec)));
        let partials = partials.as_vectorized_mut().with_vector_size_mut::<Const<4>>();
        let first =
            call.partial_index(work.stream, row, 0u32, comptime!(blueprint.spec.layout)) * stride;
        sum.write(partials, first + work.split as usize * stride);
        sync_plane();
        let counter = work.stream * COUNTED_ROWS + row as usize;
        let mut earlier = 0u32.runtime();
        if UNIT_POS_X == 0 {
            earlier = if comptime!(geometry == Geometry::Mma) {
                nvidia::count(&self.written[counter..counter + 1])
            } else {
                self.written[counter].fetch_add(1u32)
            };
        }
        sync_plane();
        let is_last = shuffle::<u32>(earlier, 0u32, geometry) + 1 == work.splits;
        if is_last {
            self.written[counter].store(0u32);
            sum.clear();
            for split in range_stepped(0usize, work.splits as usize, SPLIT_BATCH) {
                sum.add::<f32>(
                    &*partials,
                    first + split * stride,
                    work.splits as usize - split,
                    stride,
                    SPLIT_BATCH,
                );
            }
        }
        is_last
    }

    fn write(
        &mut self,
        call: &Call,
        work: &Work,
        row: u32,
        sum: &Sum,
        #[comptime] blueprint: Blueprint,
    ) {
        let (layout, geometry) = comptime!((blueprint.spec.layout, blueprint.geometry));
        let query = call.query(work.stream, row, layout);
        let (mut reference, mut total, mut kept) = (sum.reference, sum.total, f32::new(1.0f32));
        #[comptime]
        if let ComptimeOption::Some(learned) = &self.destination.sink_logits {
            reference = max(reference, learned.values[query.head]);
            kept = exp(sum.reference - reference, geometry);
            total = total * kept + exp(learned.values[query.head] - reference, geometry);
        }
        let ending = self.destination.ending(reference, total, self.destination.earlier(&query));
        if comptime!(self.destination.goes_on) {
            sync_plane();
        }
        let sums = sum.values * Quad::new(kept);
        self.destination.write(&query, UNIT_POS_X as usize, sums, &ending, layout);
        if UNIT_POS_X == 0 {
            self.destination.write_log_sum_exp(&query, &ending);
            #[comptime]
            if let ComptimeOption::Some(lengths) = &mut self.advanced {
                if row == 0 {
                    lengths.values[work.stream] = work.visibility.length;
                }
            }
        }
    }
}
