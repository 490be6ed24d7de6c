//! The register routine with a short step's store in the same launch.
//!
//! That store is one cube's chain of loads and barriers, and leaves the device idle. So here a stream's first split
//! stores, and then reads the last tiles, which have the new codes. The other splits start at once, on tiles that it does
//! not write.
//!
//! They do read the balance while it may be being taken. Until then every coded key is zero, so either value will do.

use super::finish::Finish;
use super::spans::Division;
use super::{attend, prefetch};
use crate::attention::blueprint::Blueprint;
use crate::attention::work::{Call, Work};
use crate::common::tokens::{Strided, coded_end};
use crate::store::{Growth, StoreBlueprint, append};
use cubecl::prelude::*;

/// It must `finish`. The pages and the exact tokens have one binding each, so that a load sees what the cube has just stored.
#[cube(launch_unchecked)]
pub(super) fn store_and_decode_mma<E: Float, N: Size, M: Size, K: Size, V: Size>(
    queries: &Strided<E, Const<1>>,
    pool: &mut [u32],
    constants: &[u32],
    exact: &mut [Vector<E, N>],
    partials: &mut [f32],
    call: &Call,
    keys: &Strided<E, N>,
    values: &Strided<E, N>,
    samples: &Strided<E, N>,
    sample_group: usize,
    finish: &mut ComptimeOption<Finish<E, M>>,
    #[comptime] blueprint: Blueprint,
    #[comptime] store: StoreBlueprint,
    #[comptime] _advances: bool,
    #[define(E)] _element: ElemType,
) {
    let layout = comptime!(blueprint.spec.layout);
    let work = Work::of_cube(call, comptime!(blueprint.rows), layout);
    if work.split == 0 {
        let (stored, length) = (work.visibility.stored, work.visibility.length);
        let growth = Growth::new(&call.descriptor, work.stream, stored, length, layout);
        // The page that it will read. The plane that asks has nothing else to wait for.
        if UNIT_POS_Y == 1 {
            prefetch::block(&*pool, call, &work, coded_end(stored as usize, layout), blueprint);
        }
        append(
            keys,
            values,
            samples,
            constants,
            &call.descriptor,
            pool,
            exact,
            sample_group,
            &growth,
            0usize,
            1usize,
            store,
        );
        // On these devices it orders the cube's stores to the pool too, without the fence of `sync_storage`.
        sync_cube();
    }

    let (pool, exact) = (&*pool, &*exact);
    attend::<E, M, K, V>(
        queries,
        pool.as_vectorized().with_vector_size::<K>(),
        pool.as_vectorized().with_vector_size::<V>(),
        pool,
        constants,
        exact.with_vector_size::<M>(),
        partials,
        call,
        ComptimeOption::new_None(),
        finish,
        &work,
        Division::BesideStore,
        blueprint,
    );
}
