//! A decode cube's queries, scaled, balanced and rotated once, in shared memory.

use super::blueprint::Blueprint;
use super::work::{Call, Work};
use crate::common::rotation::{Rotator, SEGMENT_QUADS};
use crate::common::small_rotation::{across_segments, flip_signs, within_segment};
use crate::common::tokens::{Strided, balance_of};
use crate::common::{Quad, is_within};
use cubecl::prelude::*;

/// Each is `[rows, quads]`, and has the softmax's scale. Units take its quads in turn.
#[derive(CubeType)]
pub(super) struct SharedQueries {
    /// In the model's basis, for the pages' offsets and directions.
    pub plain: Shared<[Quad]>,
    /// In the basis of the codes.
    pub rotated: Shared<[Quad]>,
    /// The quads of this unit, which may still be on their way.
    given: Array<Quad>,
    pub rotators: Sequence<Rotator>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

fn quads(blueprint: Blueprint) -> usize {
    blueprint.rows * blueprint.spec.keys.quads()
}

pub(super) fn shared_bytes(blueprint: Blueprint) -> usize {
    16 * (quads(blueprint) + quads(blueprint).next_multiple_of(blueprint.units))
}

#[cube]
impl SharedQueries {
    /// Nothing may be read before [`rotate`](Self::rotate).
    pub fn load<E: Float>(
        queries: &Strided<E, Const<1>>,
        constants: &[u32],
        call: &Call,
        work: &Work,
        #[comptime] blueprint: Blueprint,
    ) -> SharedQueries {
        let side = comptime!(blueprint.spec.keys);
        let layout = comptime!(blueprint.spec.layout);
        let units = comptime!(blueprint.units);
        let count = comptime!(quads(blueprint));
        let plain = Shared::<[Quad]>::new_slice(count);
        let rotated = Shared::<[Quad]>::new_slice(comptime!(count.next_multiple_of(units)));
        let mut given = Array::<Quad>::new(comptime!(count.div_ceil(units)));
        let mut rotators = Sequence::<Rotator>::new();

        #[unroll]
        for pass in 0..comptime!(count.div_ceil(units)) {
            let index = pass * units + UNIT_POS as usize;
            let column = index % comptime!(side.quads());
            let rotator = Rotator::new(constants, column / SEGMENT_QUADS, side);
            // A unit with no quad takes one too, up to its first store: a compiler would put the loads off to a branch.
            let row = index / comptime!(side.quads()) % comptime!(blueprint.rows);
            given[pass] = work.query(queries, call, row, column, layout) * Quad::new(call.scale);
            rotators.push(rotator);
        }
        SharedQueries { plain, rotated, given, rotators, blueprint }
    }

    /// This unit's quad of a `pass`, with its balance and the rotation's signs.
    pub fn balanced<E: Float>(&self, balance: &Array<E>, #[comptime] pass: usize) -> Quad {
        let mut quad = self.given[pass];
        #[unroll]
        for within in
            0..comptime!(if self.blueprint.spec.format().protects_keys() { 4usize } else { 0 })
        {
            quad.insert(within, quad.extract(within) * f32::cast_from(balance[4 * pass + within]));
        }
        if comptime!(self.blueprint.spec.keys.part.codec.is_rotated()) {
            quad = flip_signs(self.rotators.index(pass), quad, UNIT_POS as usize);
        }
        quad
    }

    /// Writes it as it was given, and as `rotated`.
    pub fn write(&mut self, rotated: Quad, #[comptime] pass: usize) {
        let index = comptime!(pass * self.blueprint.units) + UNIT_POS as usize;
        self.rotated[index] = rotated;
        if is_within(index, comptime!(quads(self.blueprint)), comptime!(self.blueprint.units)) {
            self.plain[index] = self.given[pass];
        }
    }

    /// Cuts each rotated query into so many `runs`, and puts the same quad of each side by side, in different banks. Barriers
    /// stand on both sides.
    pub fn interleave(&mut self, #[comptime] runs: usize) {
        let (count, units) = comptime!((quads(self.blueprint), self.blueprint.units));
        let (of_query, of_run) =
            comptime!((self.blueprint.spec.keys.quads(), self.blueprint.spec.keys.quads() / runs));
        let mut own = Array::<Quad>::new(comptime!(count.div_ceil(units)));
        #[unroll]
        for pass in 0..own.len() {
            own[pass] = self.rotated[pass * units + UNIT_POS as usize];
        }
        sync_cube();
        #[unroll]
        for pass in 0..own.len() {
            let index = pass * units + UNIT_POS as usize;
            if index < count {
                self.rotated[index / of_query * of_query
                    + index % of_run * runs
                    + index % of_query / of_run] = own[pass];
            }
        }
        sync_cube();
    }

    /// It ends with a barrier.
    pub fn rotate<E: Float>(&mut self, balance: &Array<E>) {
        let units = comptime!(self.blueprint.units);
        let count = comptime!(quads(self.blueprint));
        let passes = comptime!(count.div_ceil(units));
        #[unroll]
        for pass in 0..passes {
            let quad = self.balanced::<E>(balance, pass);
            self.write(quad, pass);
        }
        sync_cube();
        #[unroll]
        for step in
            0..comptime!(if self.blueprint.spec.keys.part.codec.is_rotated() { 2usize } else { 0 })
        {
            let mut results = Array::<Quad>::new(passes);
            #[unroll]
            for pass in 0..passes {
                let index = pass * units + UNIT_POS as usize;
                if is_within(index, count, units) {
                    results[pass] = if comptime!(step == 0) {
                        within_segment(&self.rotated, index)
                    } else {
                        across_segments(self.rotators.index(pass), &self.rotated, index, 1.0f32)
                    };
                }
            }
            sync_cube();
            #[unroll]
            for pass in 0..passes {
                let index = pass * units + UNIT_POS as usize;
                if is_within(index, count, units) {
                    self.rotated[index] = results[pass];
                }
            }
            sync_cube();
        }
    }
}

/// Starts loading the factors on this unit's quads, if the keys have a balance.
#[cube]
pub(super) fn load_balance<E: Float>(
    exact: &[E],
    work: &Work,
    #[comptime] blueprint: Blueprint,
) -> Array<E> {
    let layout = comptime!(blueprint.spec.layout);
    let count = comptime!(4 * quads(blueprint).div_ceil(blueprint.units));
    let mut factors = Array::<E>::new(count);
    #[unroll]
    for index in 0..comptime!(if layout.format().protects_keys() { count } else { 0 }) {
        let column = (comptime!(index / 4 * blueprint.units) + UNIT_POS as usize)
            % comptime!(blueprint.spec.keys.quads());
        factors[index] =
            balance_of::<E>(exact, work.exact_row, 4 * column + comptime!(index % 4), layout);
    }
    factors
}

/// Adds the dot product of two quads to `sum`, as one chain of multiply-adds.
#[cube]
pub(super) fn add_dot(sum: f32, left: Quad, right: Quad) -> f32 {
    let mut total = sum;
    #[unroll]
    for index in 0..4usize {
        total += left.extract(index) * right.extract(index);
    }
    total
}
