//! A short chunk's store into both tiers of an ageing layer. Each leaves the device nearly idle, so they run side by side.

use super::launch::Source;
use super::{Phase, StoreBlueprint, store_stream};
use crate::common::descriptor::Descriptor;
use crate::common::tokens::Strided;
use crate::common::{cube_index, element_type, registers, whole};
use crate::inputs::Chunk;
use crate::launcher::Site;
use cubecl::prelude::*;

/// With so many, four cubes share one of NVIDIA's compute units.
const REGISTERS: usize = 128;

#[derive(CubeLaunch, CubeType)]
struct Tier<E: Float, N: Size> {
    constants: Box<[u32]>,
    descriptor: Descriptor,
    pool: Box<[u32]>,
    exact: Box<[Vector<E, N>]>,
    lengths: Box<[u32]>,
    list: usize,
    advances: u32,
}

#[cube]
impl<E: Float, N: Size> Tier<E, N> {
    fn store(
        &mut self,
        keys: &Strided<E, N>,
        values: &Strided<E, N>,
        queries: &Strided<E, N>,
        group: usize,
        sequences: usize,
        index: usize,
        #[comptime] blueprint: StoreBlueprint,
    ) {
        store_stream(
            keys,
            values,
            queries,
            &self.constants,
            &self.descriptor,
            &mut self.pool,
            &mut self.exact,
            &mut self.lengths,
            group,
            sequences,
            self.list,
            self.advances,
            index,
            0usize,
            1usize,
            blueprint,
        );
    }
}

#[cube(launch_unchecked)]
fn store_tiers<E: Float, N: Size>(
    keys: &Strided<E, N>,
    values: &Strided<E, N>,
    queries: &Strided<E, N>,
    recent: &mut Tier<E, N>,
    old: &mut Tier<E, N>,
    group: usize,
    sequences: usize,
    #[comptime] of_recent: StoreBlueprint,
    #[comptime] of_old: StoreBlueprint,
    #[comptime] limits_registers: bool,
    #[define(E)] _element: ElemType,
) {
    if limits_registers {
        registers::limit(REGISTERS);
    }
    let streams = sequences * comptime!(of_old.spec.layout.kv_heads());
    if cube_index() < streams {
        recent.store(keys, values, queries, group, sequences, cube_index(), of_recent);
    } else {
        old.store(keys, values, queries, group, sequences, cube_index() - streams, of_old);
    }
}

/// # Safety
/// `chunk` has been checked against both sites' steps, which are short and of the same sequences. The device has bindings
/// and shared memory as one with tensor cores does.
pub(crate) unsafe fn launch(sites: [Site; 2], chunk: &Chunk) {
    fn tier<E: Float, N: Size>(Site { launcher, step, part, cache }: Site) -> TierLaunch<E, N> {
        TierLaunch::new(
            whole(&launcher.constants, 4),
            step.argument(),
            whole(&cache.pages, 4),
            whole(&cache.exact, cache.precision.bytes()),
            whole(&step.lengths, 4),
            part.sequences.start,
            u32::from(step.advances),
        )
    }
    let Site { launcher, part, cache, .. } = sites[0];
    let device = &launcher.capabilities;
    let [of_recent, of_old] =
        sites.map(|site| StoreBlueprint::with_units(128, site.launcher.spec, Phase::All, device));
    let Source { queries, group, width } = Source::new(launcher, cache, chunk, of_recent);
    // SAFETY: as for one tier.
    unsafe {
        store_tiers::launch_unchecked(
            &launcher.client,
            launcher.grid(2 * part.sequences.count * launcher.spec.layout.kv_heads()),
            CubeDim::new_1d(of_recent.units as u32),
            width,
            chunk.keys.argument(width),
            chunk.values.argument(width),
            queries.argument(width),
            tier(sites[0]),
            tier(sites[1]),
            group,
            part.sequences.count,
            of_recent,
            of_old,
            device.register_mma,
            element_type(cache.precision),
        );
    }
}
