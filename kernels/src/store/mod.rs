//! Appending: code the tokens that leave the window, and keep the new ones exact.
//!
//! A short chunk takes one launch with a cube per stream. A long one would overwrite exact tokens
//! that its first queries still read, so it is coded by one launch, with a cube per page, and
//! committed by another after attention has run.

mod commit;
mod encode;
pub(crate) mod launch;
pub(crate) mod plan;
mod planes;
mod quantize;

use crate::common::cube_index;
use crate::common::spec::Spec;
use crate::common::tokens::{Pages, Strided, home_of, length_after};
use cubecl::prelude::*;

/// What one launch of the store does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Phase {
    Encode,
    Commit,
    Both,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StoreBlueprint {
    spec: Spec,
    phase: Phase,
    units: usize,
    /// Whether the encoder's look-ups are first copied to shared memory, which pays for itself
    /// over a page but not over a token.
    shared_encoder: bool,
    /// Whether loops that only load are unrolled, which on a processor just costs compile time.
    unrolled: bool,
}

impl StoreBlueprint {
    /// Units that work on one token: one for each segment of the wider side.
    fn units_per_token(&self) -> usize {
        self.spec.keys.part.segments().max(self.spec.values.part.segments())
    }

    fn encoder_words(&self) -> usize {
        if self.shared_encoder {
            self.spec.tables_size(|table| table.encoder_words).max(1)
        } else {
            1
        }
    }

    fn shared_bytes(&self) -> usize {
        let per_unit = turboquant_core::SEGMENT + quantize::partials_per_unit(self.spec);
        4 * (self.units * per_unit
            + self.encoder_words()
            + self.spec.keys.part.padded_dim
            + planes::shared_words(self.spec))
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

// No fast math, and every sum in a fixed order: one backend always writes the same bytes.
#[cube(launch_unchecked)]
fn store<E: Float, N: Size>(
    keys: &Strided<E, N>,
    values: &Strided<E, N>,
    constants: &[u32],
    pages: &Pages,
    pool: &mut [u32],
    exact: &mut [Vector<E, N>],
    lengths: &mut [u32],
    tokens: usize,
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
    let stored = lengths[stream] as usize;
    let length = length_after(stored as u32, tokens as u32, capacity as u32) as usize;
    let growth = Growth { stream, homes, stored, length };

    if comptime!(blueprint.phase != Phase::Commit) {
        let cube = cube_index() % cubes_per_stream;
        encode::encode_pages(
            keys,
            values,
            &*exact,
            &*lengths,
            constants,
            pages,
            pool,
            &growth,
            cube,
            cubes_per_stream,
            blueprint,
        );
    }
    if comptime!(blueprint.phase != Phase::Encode) {
        // With both phases the chunk is short: it only overwrites the ring's spare slots.
        commit::keep_exact(keys, values, exact, growth.home(&*lengths), &growth, blueprint);
        // Every unit has read the old length.
        sync_cube();
        if UNIT_POS == 0 && homes == 0 {
            lengths[stream] = length as u32;
        }
    }
}
