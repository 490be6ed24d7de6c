//! Where attention's results go.

use super::NO_LOGIT;
use crate::common::Quad;
use crate::common::tokens::Strided;
use cubecl::prelude::*;
use turboquant_core::Layout;

#[derive(CubeLaunch, CubeType)]
pub(super) struct Floats {
    pub values: Box<[f32]>,
}

/// `N` is at most 4.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Destination<E: Float, N: Size> {
    pub output: Strided<E, N>,
    /// For each query head, the logit of one more token, whose value is zero.
    pub sink_logits: ComptimeOption<Floats>,
    pub log_sum_exp: ComptimeOption<Strided<f32, Const<1>>>,
}

/// A query row, in the caller's tensors.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Query {
    pub sequence: usize,
    pub head: usize,
    pub token: usize,
}

#[cube]
impl<E: Float, N: Size> Destination<E, N> {
    /// Sets a `quad` of a query's output, as far as its channels go.
    pub fn write(
        &mut self,
        query: &Query,
        quad: usize,
        channels: Quad,
        #[comptime] layout: Layout,
    ) {
        let width = N::value();
        #[unroll]
        for store in 0..comptime!(4 / width) {
            let mut narrow = Vector::<f32, N>::empty();
            #[unroll]
            for channel in 0..width {
                narrow.insert(channel, channels.extract(comptime!(store * width + channel)));
            }
            let at = quad * comptime!(4 / width) + store;
            if at < comptime!(layout.values().dim / width) {
                self.output.write(
                    query.sequence,
                    query.head,
                    query.token,
                    at,
                    Vector::<E, N>::cast_from(narrow),
                );
            }
        }
    }

    /// From the `total` of a query's weights relative to `reference`, if the caller wants it.
    pub fn write_log_sum_exp(&mut self, query: &Query, reference: f32, total: f32) {
        #[comptime]
        if let ComptimeOption::Some(sums) = &mut self.log_sum_exp {
            let sum = select(total == 0.0f32, NO_LOGIT, reference + total.ln());
            sums.write(
                query.sequence,
                query.head,
                query.token,
                0usize,
                Vector::<f32, Const<1>>::new(sum),
            );
        }
    }
}
