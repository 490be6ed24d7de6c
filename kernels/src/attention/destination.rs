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
    /// Whether that and the output hold the recent tier's results, which an old tier adds its own to.
    #[cube(comptime)]
    pub goes_on: bool,
}

/// A query row, in the caller's tensors.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Query {
    pub sequence: usize,
    pub head: usize,
    pub token: usize,
}

/// How a row's softmax ends.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Ending {
    log_sum_exp: f32,
    /// The factors on its weighted sum of values, and on what the output holds.
    own: f32,
    earlier: f32,
}

#[cube]
impl<E: Float, N: Size> Destination<E, N> {
    /// The log-sum-exp that a query starts from. All of its units must read this before any writes.
    pub fn earlier(&self, query: &Query) -> f32 {
        let mut earlier = f32::new(NO_LOGIT);
        #[comptime]
        if let ComptimeOption::Some(sums) = &self.log_sum_exp {
            if comptime!(self.goes_on) {
                earlier =
                    sums.read(query.sequence, query.head, query.token, 0usize).extract(0usize);
            }
        }
        earlier
    }

    /// That of a row whose weights have this `total`, relative to `reference`. A row that sees nothing is zero.
    pub fn ending(&self, reference: f32, total: f32, earlier: f32) -> Ending {
        let (mut largest, mut all, mut own) = (reference, total, f32::new(1.0f32));
        let mut kept = f32::new(0.0f32);
        if comptime!(self.goes_on) {
            largest = max(reference, earlier);
            own = (reference - largest).exp();
            kept = (earlier - largest).exp();
            all = total * own + kept;
        }
        let factor = select(all == 0.0f32, 0.0f32, 1.0f32 / all);
        Ending {
            log_sum_exp: select(all == 0.0f32, NO_LOGIT, largest + all.ln()),
            own: own * factor,
            earlier: kept * factor,
        }
    }

    /// Sets a `quad` of a query's output from its weighted `sums`, as far as its channels go.
    pub fn write(
        &mut self,
        query: &Query,
        quad: usize,
        sums: Quad,
        ending: &Ending,
        #[comptime] layout: Layout,
    ) {
        let width = N::value();
        #[unroll]
        for store in 0..comptime!(4 / width) {
            let mut narrow = Vector::<f32, N>::empty();
            #[unroll]
            for channel in 0..width {
                narrow
                    .insert(channel, sums.extract(comptime!(store * width + channel)) * ending.own);
            }
            let at = quad * comptime!(4 / width) + store;
            if at < comptime!(layout.values().dim / width) {
                if comptime!(self.goes_on) {
                    let earlier = self.output.read(query.sequence, query.head, query.token, at);
                    narrow += Vector::<f32, N>::cast_from(earlier)
                        * Vector::<f32, N>::new(ending.earlier);
                }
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

    /// If the caller wants it.
    pub fn write_log_sum_exp(&mut self, query: &Query, ending: &Ending) {
        #[comptime]
        if let ComptimeOption::Some(sums) = &mut self.log_sum_exp {
            let sum = Vector::<f32, Const<1>>::new(ending.log_sum_exp);
            sums.write(query.sequence, query.head, query.token, 0usize, sum);
        }
    }
}
