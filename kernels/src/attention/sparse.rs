//! What a decode routine needs to skip values.
//!
//! A weight is known to be negligible only against a larger logit, and a cube sees few of a row's.
//! The sinks often have the largest, so each softmax starts from theirs. A routine's `sparse` argument is the
//! logarithm of the threshold.

use super::NO_LOGIT;
use super::blueprint::Blueprint;
use super::queries::add_dot;
use super::work::{Call, Work};
use crate::common::Quad;
use crate::common::tokens::exact_start;
use cubecl::prelude::*;

/// Quads of a sink's key that one unit takes.
const PIECE_QUADS: usize = 4;

fn pieces(blueprint: Blueprint) -> usize {
    blueprint.spec.keys.quads() / PIECE_QUADS
}

pub(super) fn shared_bytes(blueprint: Blueprint) -> usize {
    4 * (blueprint.rows * blueprint.spec.format().sink_tokens() * pieces(blueprint)).max(1)
}

/// The pieces of each row's logit for each sink, `[rows, sinks, pieces]`.
#[derive(CubeType)]
pub(super) struct SinkLogits {
    dots: Shared<[f32]>,
    sinks: usize,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl SinkLogits {
    /// It ends with a barrier.
    pub fn new<E: Float>(
        exact: &[E],
        plain: &Shared<[Quad]>,
        work: &Work,
        #[comptime] blueprint: Blueprint,
    ) -> SinkLogits {
        let layout = comptime!(blueprint.spec.layout);
        let part = comptime!(layout.keys());
        let pieces = comptime!(pieces(blueprint));
        let mut dots = Shared::<[f32]>::new_slice(comptime!(shared_bytes(blueprint) / 4));
        // Those of a pending chunk are not in their slots yet, and a sliding window leaves them behind.
        let sinks = min(
            work.visibility.stored as usize,
            comptime!(layout.lookback().map_or(layout.format().sink_tokens(), |_| 0)),
        );
        // WGSL refuses a division by a constant zero, even in a loop that never runs.
        let per_row = max(sinks, 1);
        for index in range_stepped(
            UNIT_POS as usize,
            comptime!(blueprint.rows * pieces) * sinks,
            comptime!(blueprint.units),
        ) {
            let key = exact_start(work.exact_row, index / pieces % per_row, part, layout);
            let query = index / pieces / per_row * comptime!(blueprint.spec.keys.quads());
            let mut dot = f32::new(0.0f32);
            #[unroll]
            for step in 0..PIECE_QUADS {
                let quad = index % pieces * PIECE_QUADS + step;
                let mut channels = Quad::empty();
                #[unroll]
                for within in 0..4usize {
                    // The query is zero in the padding.
                    let channel = min(4 * quad + within, comptime!(part.dim - 1));
                    channels.insert(within, f32::cast_from(exact[key + channel]));
                }
                dot = add_dot(dot, plain[query + quad], channels);
            }
            dots[index] = dot;
        }
        sync_cube();
        SinkLogits { dots, sinks, blueprint }
    }

    pub fn largest(&self, call: &Call, row: usize) -> f32 {
        let pieces = comptime!(pieces(self.blueprint));
        let mut largest = f32::new(NO_LOGIT);
        for sink in 0..self.sinks {
            let mut logit = f32::new(0.0f32);
            #[unroll]
            for piece in 0..pieces {
                logit += self.dots[(row * self.sinks + sink) * pieces + piece];
            }
            largest = max(largest, call.capped(logit));
        }
        largest
    }
}
