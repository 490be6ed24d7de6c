//! Appending: code the tokens that leave the window, and keep the new ones exact.
//!
//! A short chunk takes a cube per stream, in one launch or in that of a routine. A long one would overwrite exact tokens
//! that its first queries still read, so it is coded by one launch, with a cube per page, and
//! committed by another after attention has run. Those cubes all need the balance, so a launch before
//! them takes it.
//!
//! A unit codes a *slice* of a vector. In a long chunk that is a segment, which needs the least arithmetic.
//! In a short one it is a quad, which takes the least time. Both do the same operations in the same order.

mod balance;
mod blueprint;
mod commit;
mod direction;
mod encode;
mod header;
pub(crate) mod launch;
mod planes;
mod quantize;
mod samples;
pub(crate) mod tiers;

use crate::common::descriptor::{Descriptor, FIRST_TOKEN, NO_SEQUENCE, TOKENS};
use crate::common::tokens::Strided;
use crate::common::{Quad, cube_index};
use crate::pack::values_of;
pub(crate) use blueprint::{Phase, StoreBlueprint};
use cubecl::prelude::*;
use turboquant_core::Layout;

/// The tokens that a launch adds to one stream.
#[derive(CubeType, Clone, Copy)]
pub(crate) struct Growth {
    stream: usize,
    stored: usize,
    length: usize,
    /// Where they start in the chunk.
    first_token: usize,
}

#[cube]
impl Growth {
    pub fn new(
        descriptor: &Descriptor,
        stream: usize,
        stored: u32,
        length: u32,
        #[comptime] layout: Layout,
    ) -> Growth {
        let first_token = descriptor.field(stream, FIRST_TOKEN, layout) as usize;
        Growth { stream, stored: stored as usize, length: length as usize, first_token }
    }

    /// The token of the chunk that has `position`.
    fn token(&self, position: usize) -> usize {
        self.first_token + position - self.stored
    }
}

// No fast math, and every sum in a fixed order: one backend always writes the same bytes. `group` is the
// query heads of each stream, or zero if the chunk has no queries. `list` is where the launch's `sequences` are
// listed, if they are. Only with `advances` does it count their new tokens.
#[cube(launch_unchecked)]
fn store<E: Float, N: Size>(
    keys: &Strided<E, N>,
    values: &ComptimeOption<Strided<E, N>>,
    queries: &Strided<E, N>,
    constants: &[u32],
    descriptor: &Descriptor,
    pool: &mut [u32],
    exact: &mut [Vector<E, N>],
    lengths: &mut [u32],
    group: usize,
    sequences: usize,
    list: usize,
    advances: u32,
    cubes_per_stream: usize,
    #[comptime] blueprint: StoreBlueprint,
    #[define(E)] _element: ElemType,
) {
    let (index, cube) = (cube_index() / cubes_per_stream, cube_index() % cubes_per_stream);
    let values = values_of(keys, values, comptime!(blueprint.spec.layout));
    store_stream(
        keys,
        &values,
        queries,
        constants,
        descriptor,
        pool,
        exact,
        lengths,
        group,
        sequences,
        list,
        advances,
        index,
        cube,
        cubes_per_stream,
        blueprint,
    );
}

/// For the `index`th stream of a launch, if it has one.
#[cube]
fn store_stream<E: Float, N: Size>(
    keys: &Strided<E, N>,
    values: &Strided<E, N>,
    queries: &Strided<E, N>,
    constants: &[u32],
    descriptor: &Descriptor,
    pool: &mut [u32],
    exact: &mut [Vector<E, N>],
    lengths: &mut [u32],
    group: usize,
    sequences: usize,
    list: usize,
    advances: u32,
    index: usize,
    cube: usize,
    cubes_per_stream: usize,
    #[comptime] blueprint: StoreBlueprint,
) {
    let layout = comptime!(blueprint.spec.layout);
    let heads = comptime!(layout.kv_heads());
    if index >= sequences * heads {
        terminate!();
    }
    let mut stream = index;
    if list != 0 {
        let sequence = descriptor.words[list + index / heads];
        if sequence == NO_SEQUENCE {
            terminate!();
        }
        stream = sequence as usize * heads + index % heads;
    }
    let stored = lengths[stream];
    let length =
        descriptor.length_after(stream, stored, descriptor.field(stream, TOKENS, layout), layout);
    let growth = Growth::new(descriptor, stream, stored, length, layout);
    append(
        keys,
        values,
        queries,
        constants,
        descriptor,
        pool,
        exact,
        group,
        &growth,
        cube,
        cubes_per_stream,
        blueprint,
    );
    if comptime!(blueprint.has(Phase::Commit)) {
        // Every unit has read the old length.
        sync_cube();
        if UNIT_POS == 0 && advances != 0 {
            lengths[stream] = length;
        }
    }
}

/// The blueprint's phases, as the `cube`th of a stream's. It needs the strict arithmetic of [`store`].
#[cube]
pub(crate) fn append<E: Float, N: Size>(
    keys: &Strided<E, N>,
    values: &Strided<E, N>,
    queries: &Strided<E, N>,
    constants: &[u32],
    descriptor: &Descriptor,
    pool: &mut [u32],
    exact: &mut [Vector<E, N>],
    group: usize,
    growth: &Growth,
    cube: usize,
    cubes_per_stream: usize,
    #[comptime] blueprint: StoreBlueprint,
) {
    let layout = comptime!(blueprint.spec.layout);
    let exact_row = descriptor.exact_row(growth.stream, layout);
    // It loads while the balance's anchor does.
    let first_id =
        descriptor.page(growth.stream, encode::first_position(growth, cube, blueprint), layout)
            + quantize::touch_encoders(constants, blueprint);

    // With all phases the chunk is short, and only overwrites the ring's spare slots. So this can come
    // first, which frees its registers for the encoder.
    if comptime!(blueprint.has(Phase::Commit)) {
        commit::keep_exact(keys, values, queries, group, exact, exact_row, growth, blueprint);
    }
    // The rotation's exchange, which between tokens holds the samples of a statistic.
    let mut scratch = Shared::<[Quad]>::new_slice(comptime!(blueprint.scratch_quads()));
    if comptime!(blueprint.has(Phase::Balance)) {
        balance::take(keys, queries, group, exact, exact_row, growth, &mut scratch, blueprint);
    }
    if comptime!(blueprint.has(Phase::Encode)) {
        encode::encode_pages(
            keys,
            values,
            queries,
            group,
            &*exact,
            constants,
            descriptor,
            pool,
            &mut scratch,
            growth,
            first_id,
            cube,
            cubes_per_stream,
            blueprint,
        );
    }
}
