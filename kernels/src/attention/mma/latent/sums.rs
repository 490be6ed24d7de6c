//! A plane's channels of the output.
//!
//! A point has two channels of one token, but the two halves of an operand register are summed together. A product with the
//! identity transposes them, exactly. Unlike a second look-up, that leaves shared memory alone, and it fills the
//! softmax's waits.

use super::codes::own_run;
use super::queries::place_of;
use super::rows::{Rows, write_quad};
use super::{GROUPS, ROWS, add_rows_times, latent_run};
use crate::Geometry;
use crate::async_copy::Words;
use crate::attention::blueprint::Blueprint;
use crate::attention::mma::lanes::{fragment_column, fragment_row, operand_row};
use crate::attention::mma::products::{accumulate, operands_of, zeros};
use crate::attention::mma::{Results, amd, blocks, nvidia};
use crate::common::operands::Operand;
use crate::common::{Quad, opaque};
use cubecl::prelude::*;
use half::{bf16, f16};

#[derive(CubeType)]
pub(super) struct Sums {
    /// `[pairs of the lane's run, blocks]`.
    results: Array<Results>,
    identity: Array<Operand<f16>>,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl Sums {
    pub fn new(#[comptime] blueprint: Blueprint) -> Sums {
        let results = zeros(comptime!(latent_run(blueprint).pairs * blocks(blueprint)));
        Sums { results, identity: identity(comptime!(blueprint.geometry)), blueprint }
    }

    /// By a factor for each of the lane's rows, which is nearly always 1.
    pub fn rescale(&mut self, factors: &Array<f32>) {
        let blocks = comptime!(blocks(self.blueprint));
        if factors[0] != 1.0f32 || factors[comptime!(blocks - 1)] != 1.0f32 {
            #[unroll]
            for index in 0..self.results.len() {
                self.results[index] *= Results::new(factors[comptime!(index % blocks)]);
            }
        }
    }

    /// Adds a round's [`transposed`](Self::transposed) `values` times their `weights`, `[groups, 2]`.
    pub fn add(&mut self, weights: &Array<u32>, values: &Array<Operand<bf16>>) {
        let blueprint = comptime!(self.blueprint);
        let (blocks, depth) = comptime!((blocks(blueprint), blueprint.geometry.depth() / 8));
        #[unroll]
        for quad in 0..comptime!(latent_run(blueprint).pairs / 2) {
            #[unroll]
            for product in 0..comptime!(2 * GROUPS / depth) {
                let (step, part) = comptime!((product / blocks, product % blocks));
                let mut own = Array::<Operand<bf16>>::new(depth);
                #[unroll]
                for register in 0..depth {
                    own[register] = values
                        [comptime!(2 * GROUPS * quad + (step * depth + register) * blocks + part)];
                }
                let first = comptime!(2 * (quad * blocks + part));
                add_rows_times::<bf16>(weights, step, &own, &mut self.results, first, blueprint);
            }
        }
    }

    /// By way of `scratch`, so that neighbouring lanes write neighbouring quads. It starts with a barrier.
    pub fn write(&self, partials: &mut [Quad], rows: &Rows, scratch: &mut Shared<[u32]>) {
        let blueprint = comptime!(self.blueprint);
        let (blocks, quads) = comptime!((blocks(blueprint), latent_run(blueprint).pairs / 2));
        let (spec, units) = comptime!((blueprint.spec, blueprint.units));
        let staged = scratch.as_vectorized_mut().with_vector_size_mut::<Const<4>>();
        sync_cube();
        #[unroll]
        for index in 0..comptime!(blocks * quads) {
            let (block, quad) = comptime!((index / quads, index % quads));
            let mut sums = Quad::empty();
            #[unroll]
            for within in 0..4usize {
                let pair = self.results[comptime!((2 * quad + within / 2) * blocks + block)];
                sums.insert(within, pair.extract(comptime!(within % 2)));
            }
            let row = operand_row(block, blueprint);
            staged[place_of(row, own_run(blueprint) * quads + quad, blueprint)] =
                Words::reinterpret(sums);
        }
        sync_cube();
        // A store waits for the loads before it, so those all come first.
        let (columns, passes) =
            comptime!((spec.values.quads(), ROWS * spec.values.quads() / units));
        let (first_row, column) = (UNIT_POS as usize / columns, UNIT_POS as usize % columns);
        let mut own = Array::<Quad>::new(passes);
        let mut places = Array::<u32>::new(passes);
        #[unroll]
        for pass in 0..passes {
            let row = first_row + comptime!(pass * units / columns);
            own[pass] = Quad::reinterpret(staged[place_of(row, column, blueprint)]);
            places[pass] = rows.place(row);
        }
        #[unroll]
        for pass in 0..passes {
            write_quad(partials, places[pass], column, own[pass]);
        }
    }

    /// The `points` as `[quads of a run, groups, 2]`. Each register has two tokens of the channel of the lane's fragment row.
    pub fn transposed(&self, points: &Array<u32>) -> Array<Operand<bf16>> {
        let (geometry, pairs) =
            comptime!((self.blueprint.geometry, latent_run(self.blueprint).pairs));
        let mut values = Array::<Operand<bf16>>::new(points.len());
        #[unroll]
        for index in 0..comptime!(GROUPS * pairs / 2) {
            let first = comptime!(index % GROUPS * pairs + index / GROUPS * 2);
            let own = operands_of::<f16>(points, first, 2usize);
            let mut turned = zeros(2usize);
            if comptime!(geometry.is_mfma()) {
                accumulate::<f16>(&own, &self.identity, &mut turned, 0usize, geometry);
            } else {
                accumulate::<f16>(&self.identity, &own, &mut turned, 0usize, geometry);
            }
            #[unroll]
            for register in 0..2usize {
                values[2 * index + register] = as_bf16(turned[register], geometry);
            }
        }
        values
    }
}

/// Of order 16.
#[cube]
fn identity(#[comptime] geometry: Geometry) -> Array<Operand<f16>> {
    let registers = comptime!(if geometry.is_mfma() { 2usize } else { 4 });
    let mut identity = Array::<Operand<f16>>::new(registers);
    #[unroll]
    for register in 0..registers {
        // NVIDIA's assembler would make a register that it knows to be zero, or a copy, anew for each product.
        let row = fragment_row(geometry);
        let column = fragment_column(geometry) + opaque(0usize) * comptime!(register + 1);
        let (own, first) = if comptime!(geometry.is_mfma()) {
            (row, 4 * column + comptime!(2 * register))
        } else {
            (row + comptime!(register % 2 * 8), 2 * column + comptime!(register / 2 * 8))
        };
        let one = comptime!(u32::from(f16::ONE.to_bits())).runtime();
        let word = select(own / 2 == first / 2, one << (own as u32 % 2 * 16), 0u32);
        identity[register] = Operand::<f16>::reinterpret(word);
    }
    identity
}

/// Two points, which need no rounding.
#[cube]
fn as_bf16(pair: Results, #[comptime] geometry: Geometry) -> Operand<bf16> {
    let (low, high) =
        (u32::reinterpret(pair.extract(0usize)), u32::reinterpret(pair.extract(1usize)));
    Operand::<bf16>::reinterpret(if comptime!(geometry == Geometry::Mma) {
        nvidia::high_halves(low, high)
    } else {
        amd::permute(high, low, 0x0706_0302u32)
    })
}
