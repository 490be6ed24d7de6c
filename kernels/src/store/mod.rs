//! Appending: code the tokens that leave the window, and keep the new ones exact.
//!
//! A short chunk takes one launch with a cube per stream. A long one would overwrite exact tokens
//! that its first queries still read, so it is coded by one launch, with a cube per page, and
//! committed by another after attention has run. Those cubes all need the balance, so a launch before
//! them takes it.
//!
//! A unit codes a *slice* of a vector. In a long chunk that is a segment, which needs the least arithmetic.
//! In a short one it is a quad, which takes the least time. Both do the same operations in the same order.

mod balance;
mod commit;
mod direction;
mod encode;
mod header;
pub(crate) mod launch;
pub(crate) mod plan;
mod planes;
mod quantize;
mod samples;

use crate::common::rotation::SEGMENT_QUADS;
use crate::common::spec::{SideSpec, Spec};
use crate::common::tokens::{Pages, Strided, home_of, length_after};
use crate::common::{Quad, cube_index};
use crate::pack::values_of;
use cubecl::prelude::*;

/// What one launch of the store does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Phase {
    Balance,
    Encode,
    Commit,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StoreBlueprint {
    spec: Spec,
    phase: Phase,
    units: usize,
    /// Quads in a slice: one, or a segment's.
    slice_quads: usize,
    /// Whether the encoder's look-ups are first copied to shared memory, which pays for itself
    /// over a page but not over a token.
    shared_encoder: bool,
    /// Whether loops that only load are unrolled, which on a processor just costs compile time.
    unrolled: bool,
}

impl StoreBlueprint {
    fn slice_channels(&self) -> usize {
        4 * self.slice_quads
    }

    fn slices(&self, side: SideSpec) -> usize {
        side.quads() / self.slice_quads
    }

    /// Units that work on one token: one for each slice of the wider side.
    fn units_per_token(&self) -> usize {
        self.slices(self.spec.keys).max(self.slices(self.spec.values))
    }

    fn encoder_words(&self) -> usize {
        if self.shared_encoder {
            self.spec.tables_size(|table| table.encoder_words).max(1)
        } else {
            1
        }
    }

    fn shared_bytes(&self) -> usize {
        let words = self.units * quantize::partials_per_unit(self.spec)
            + self.encoder_words()
            + planes::shared_words(self.spec);
        let balance =
            usize::from(self.has(Phase::Balance)) * balance::shared_bytes(self.spec.layout);
        4 * words + 16 * SEGMENT_QUADS * self.units + header::shared_bytes(self.spec) + balance
    }

    fn has(&self, phase: Phase) -> bool {
        let is_needed = phase != Phase::Balance || self.spec.format().protects_keys();
        is_needed && (self.phase == phase || self.phase == Phase::All)
    }
}

/// The tokens that a launch adds to one stream.
#[derive(CubeType, Clone, Copy)]
pub(crate) struct Growth {
    stream: usize,
    homes: usize,
    stored: usize,
    length: usize,
}

#[cube]
impl Growth {
    /// Read where it is used: held in a register through the encoder's loop, it causes a spill.
    fn home(&self, lengths: &[u32]) -> usize {
        home_of(lengths, self.homes, self.stream)
    }
}

// No fast math, and every sum in a fixed order: one backend always writes the same bytes. `group` is the
// query heads of each stream, or zero if the chunk has no queries.
#[cube(launch_unchecked)]
fn store<E: Float, N: Size>(
    keys: &Strided<E, N>,
    values: &ComptimeOption<Strided<E, N>>,
    queries: &Strided<E, N>,
    constants: &[u32],
    pages: &Pages,
    pool: &mut [u32],
    exact: &mut [Vector<E, N>],
    lengths: &mut [u32],
    tokens: usize,
    group: usize,
    capacity: usize,
    homes: usize,
    first_stream: usize,
    end_stream: usize,
    cubes_per_stream: usize,
    #[comptime] blueprint: StoreBlueprint,
    #[define(E)] _element: ElemType,
) {
    let stream = first_stream + cube_index() / cubes_per_stream;
    if stream >= end_stream {
        terminate!();
    }
    let values = values_of(keys, values, comptime!(blueprint.spec.layout));
    let stored = lengths[stream] as usize;
    let length = length_after(stored as u32, tokens as u32, capacity as u32) as usize;
    let growth = Growth { stream, homes, stored, length };

    let cube = cube_index() % cubes_per_stream;
    // It loads while the balance's anchor does.
    let first_id = pages.id(
        stream,
        encode::first_position(&growth, cube, blueprint),
        comptime!(blueprint.spec.layout),
    );

    // With all phases the chunk is short, and only overwrites the ring's spare slots. So this can come
    // first, which frees its registers for the encoder.
    if comptime!(blueprint.has(Phase::Commit)) {
        commit::keep_exact(
            keys,
            &values,
            queries,
            group,
            exact,
            growth.home(&*lengths),
            &growth,
            blueprint,
        );
    }
    // The rotation's exchange, which between tokens holds the samples of a statistic.
    let mut scratch = Shared::<[Quad]>::new_slice(comptime!(SEGMENT_QUADS * blueprint.units));
    if comptime!(blueprint.has(Phase::Balance)) {
        let home = growth.home(&*lengths);
        balance::take(keys, queries, group, exact, home, &growth, &mut scratch, blueprint);
    }
    if comptime!(blueprint.has(Phase::Encode)) {
        encode::encode_pages(
            keys,
            &values,
            queries,
            group,
            &*exact,
            &*lengths,
            constants,
            pages,
            pool,
            &mut scratch,
            &growth,
            first_id,
            cube,
            cubes_per_stream,
            blueprint,
        );
    }
    if comptime!(blueprint.has(Phase::Commit)) {
        // Every unit has read the old length.
        sync_cube();
        if UNIT_POS == 0 && homes == 0 {
            lengths[stream] = length as u32;
        }
    }
}
