//! The register routine on both tiers of an ageing layer, in one launch.
//!
//! The recent tier is a few tiles for each plane, which is less than the start and end of a launch of its own. So the old
//! tier's cubes read it first, into the same softmax.

use super::finish::{self, ExactParts, Finish};
use super::routine::{cube_dim, finish_argument};
use super::scan::{Operands, Scan};
use super::softmax::Softmax;
use super::spans::{self, Division};
use super::{
    key_run, prefetch, scratch_words, shared_bytes, shares_compute_unit, tables, value_run,
};
use crate::attention::blueprint::Blueprint;
use crate::attention::queries;
use crate::attention::routine::Launch;
use crate::attention::work::{Call, Work};
use crate::common::tokens::Strided;
use crate::common::{element_type, registers, whole};
use crate::{Capabilities, SHARING_REGISTERS};
use cubecl::ir::FastMath;
use cubecl::prelude::*;

fn table_words(old: Blueprint) -> usize {
    tables::shared_words(old).max(4)
}

/// The recent tier's blueprint in the old one's cubes, if the two can share those.
pub(in crate::attention) fn joined(
    recent: Blueprint,
    old: Blueprint,
    device: &Capabilities,
) -> Option<Blueprint> {
    let own = Blueprint { units: old.units, ..recent };
    let basis = |own: Blueprint| (own.spec.values.part.codec.is_rotated(), own.spec.has_centres());
    let bytes = shared_bytes(own)
        + queries::shared_bytes(old)
        + finish::shared_bytes(old)
        + 4 * table_words(old);
    // As many cubes must fit on a compute unit, up to the two that their registers allow.
    let resident = (device.shared_bytes / shared_bytes(old)).min(2);
    let suits = recent.finishes && old.finishes && finish::is_possible(own) && own.rows == old.rows;
    (suits && !old.sparse && basis(own) == basis(old) && resident * bytes <= device.shared_bytes)
        .then_some(own)
}

#[derive(CubeLaunch, CubeType)]
struct Tier<E: Float, N: Size, K: Size, V: Size> {
    key_codes: Box<[Vector<u32, K>]>,
    value_codes: Box<[Vector<u32, V>]>,
    pool: Box<[u32]>,
    constants: Box<[u32]>,
    exact: Box<[Vector<E, N>]>,
    call: Call,
}

#[cube]
impl<E: Float, N: Size, K: Size, V: Size> Tier<E, N, K, V> {
    fn operands(
        &self,
        queries: &Strided<E, Const<1>>,
        work: &Work,
        words: Shared<[u32]>,
        #[comptime] blueprint: Blueprint,
    ) -> Operands<E> {
        let exact = self.exact.with_vector_size::<Const<1>>().downcast::<E>();
        Operands::<E>::load(queries, &self.constants, exact, &self.call, work, words, blueprint)
    }

    fn start(
        &self,
        work: &Work,
        #[comptime] division: Division,
        #[comptime] blueprint: Blueprint,
    ) -> Scan {
        Scan::start(
            &self.key_codes,
            &self.value_codes,
            &self.pool,
            &self.call,
            work,
            division,
            blueprint,
        )
    }

    /// Asks for the page that this plane will start on.
    fn prefetch(&self, work: &Work, #[comptime] blueprint: Blueprint) {
        let coded = spans::coded(&self.call, work, blueprint);
        let span = spans::own(&self.call, work, &coded, Division::Even, blueprint);
        prefetch::block(&self.pool, &self.call, work, span.start as usize, blueprint);
    }

    fn run(&self, scan: &mut Scan, work: &Work, operands: &Operands<E>, softmax: &mut Softmax) {
        let exact = self.exact.with_vector_size::<Const<1>>().downcast::<E>();
        scan.run::<E, K, V>(
            &self.key_codes,
            &self.value_codes,
            &self.pool,
            exact,
            &self.call,
            work,
            operands,
            ComptimeOption::new_None(),
            softmax,
        );
    }
}

#[cube(launch_unchecked, fast_math = FastMath::ReducedPrecision | FastMath::AllowContraction)]
fn decode_tiers<E: Float, N: Size, K: Size, V: Size, L: Size, W: Size>(
    queries: &Strided<E, Const<1>>,
    recent: &Tier<E, N, K, V>,
    old: &Tier<E, N, L, W>,
    partials: &mut [f32],
    finish: &mut Finish<E, N>,
    #[comptime] of_recent: Blueprint,
    #[comptime] of_old: Blueprint,
    #[define(E)] _element: ElemType,
) {
    if comptime!(shares_compute_unit(of_recent) && shares_compute_unit(of_old)) {
        registers::limit(SHARING_REGISTERS);
    }
    let work = Work::of_cube(&old.call, comptime!(of_old.rows), comptime!(of_old.spec.layout));
    let recent_work = work.in_tier(&recent.call, comptime!(of_recent.spec.layout));
    let mut scratch =
        Shared::<[u32]>::new_aligned_slice(comptime!(scratch_words(of_recent)), 16usize);
    let old_words = Shared::<[u32]>::new_aligned_slice(comptime!(table_words(of_old)), 16usize);

    // After these barriers no plane waits for another until the end.
    let mut recent_operands = recent.operands(queries, &recent_work, scratch.clone(), of_recent);
    let mut old_operands = old.operands(queries, &work, old_words, of_old);
    let mut recent_scan = recent.start(&recent_work, Division::BeforeOld, of_recent);
    // All planes change tiers at about the same time, so none would hide the others' wait for memory.
    old.prefetch(&work, of_old);
    recent_operands.prepare(&recent.constants);
    old_operands.prepare(&old.constants);

    let mut exact_parts = Sequence::<ExactParts>::new();
    exact_parts.push(finish.start(
        &recent.exact,
        &recent.call,
        &recent_work,
        &recent_operands.tables,
        of_recent,
    ));
    exact_parts.push(finish.start(&old.exact, &old.call, &work, &old_operands.tables, of_old));
    let mut earlier = Softmax::new(&recent.call, &recent_work, of_recent);
    recent.run(&mut recent_scan, &recent_work, &recent_operands, &mut earlier);

    let work = work.anew(&old.call, comptime!(of_old.spec.layout));
    let mut old_scan = old.start(&work, Division::Even, of_old);
    let mut softmax = Softmax::new(&old.call, &work, of_old);
    softmax.go_on_from(&earlier);
    old.run(&mut old_scan, &work, &old_operands, &mut softmax);
    finish.end(
        partials,
        &old.constants,
        &old.call,
        &work,
        &softmax,
        &exact_parts,
        &mut scratch,
        of_old,
    );
}

/// The old tier's plan divides the work, and the recent one has the destination.
///
/// # Safety
/// The blueprints are [`joined`], and the buffers are those of the two calls, which are of the same sequences.
pub(in crate::attention) unsafe fn launch(recent: Launch, old: Launch) {
    fn tier<E: Float, N: Size, K: Size, V: Size>(launch: Launch) -> TierLaunch<E, N, K, V> {
        let Launch { launcher, cache, part, .. } = launch;
        let [keys, values, pool] = [(); 3].map(|()| whole(&cache.pages, 4));
        let exact = whole(&cache.exact, cache.precision.bytes());
        TierLaunch::new(
            keys,
            values,
            pool,
            whole(&launcher.constants, 4),
            exact,
            launch.call(part.tiles),
        )
    }
    let widths = |own: Launch| {
        [key_run(own.blueprint), value_run(own.blueprint)].map(|run| run.vector_words())
    };
    let ([recent_keys, recent_values], [old_keys, old_values]) = (widths(recent), widths(old));
    let width = recent.vector_width();
    // SAFETY: the caller's. Each step has counters and a length for each stream.
    unsafe {
        decode_tiers::launch_unchecked(
            &old.launcher.client,
            old.grid(),
            cube_dim(old.blueprint),
            width,
            recent_keys,
            recent_values,
            old_keys,
            old_values,
            recent.attention.queries.argument(1),
            tier(recent),
            tier(old),
            whole(old.partials, 4),
            finish_argument(recent, width),
            recent.blueprint,
            old.blueprint,
            element_type(old.cache.precision),
        );
    }
}
