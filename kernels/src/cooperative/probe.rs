//! Whether a driver gives each lane the elements that it has in NVIDIA's instruction. Vulkan promises nothing of that, so one
//! small product on the device decides.

use super::multiply;
use crate::common::operands::{Operand, Results, operand};
use crate::common::whole;
use cubecl::prelude::*;
use half::{bf16, f16};
use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

/// A lane's pairs: four of `a`, two of `b` and two of addends.
const PAIRS: usize = 8;
/// Two planes, to see that a cube's rows are its planes.
const UNITS: usize = 64;

/// Runs once for each kind of device.
pub(crate) fn has_nvidias_layout(client: &Client) -> bool {
    static KNOWN: Mutex<BTreeMap<String, bool>> = Mutex::new(BTreeMap::new());
    let kind = client.properties().identity.fingerprint.clone();
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    *known.entry(kind).or_insert_with(|| {
        let given = elements();
        let (input, output) = (
            client.create_from_slice(bytemuck::cast_slice(&given)),
            client.empty(2 * UNITS * size_of::<[f32; 4]>()),
        );
        probe::launch(
            client,
            CubeCount::new_single(),
            CubeDim::new_2d(32, 2),
            whole(&input, 8),
            whole(&output, 8),
        );
        let expected = products(&given).repeat(2);
        client
            .read_one(output)
            .is_ok_and(|bytes| bytes[..] == *bytemuck::cast_slice::<_, u8>(&expected))
    })
}

/// Small integers with no pattern, whose products are exact. None is zero, so no sum is a negative zero.
fn elements() -> Vec<[f32; 2]> {
    let value = |index: usize| (1 + (index * index + index / 7) % 61) as f32;
    (0..UNITS * PAIRS).map(|pair| [value(2 * pair), value(2 * pair + 1)]).collect()
}

/// Each lane's two pairs of results, as PTX specifies them.
fn products(given: &[[f32; 2]]) -> Vec<[f32; 2]> {
    let result = |unit: usize, half: usize, within: usize| {
        let (row, column) = (unit / 4 * 4, unit / 32 * 32 + unit % 4 * 8 + 4 * within);
        let term = |term: usize| {
            let (lane, eight, side) = (term % 8 / 2, term / 8, term % 2);
            given[(row + lane) * PAIRS + 2 * eight + half][side]
                * given[(column + lane) * PAIRS + 4 + eight][side]
        };
        (0..16).map(term).sum::<f32>() + given[unit * PAIRS + 6 + half][within]
    };
    (0..2 * UNITS).map(|pair| [0, 1].map(|within| result(pair / 2, pair % 2, within))).collect()
}

#[cube(launch)]
fn probe(given: &[Results], sums: &mut [Results]) {
    multiply_own::<f16>(given, sums, 0usize);
    multiply_own::<bf16>(given, sums, comptime!(2 * UNITS));
}

#[cube]
fn multiply_own<F: Float>(given: &[Results], sums: &mut [Results], #[comptime] first: usize) {
    let (unit, mut results) = (UNIT_POS as usize, Array::<Results>::new(2usize));
    let (mut a, mut b) = (Array::<Operand<F>>::new(4usize), Array::<Operand<F>>::new(2usize));
    #[unroll]
    for index in 0..PAIRS {
        let pair = given[unit * PAIRS + index];
        let narrow = operand::<F>(pair.extract(0usize), pair.extract(1usize));
        if comptime!(index < 4) {
            a[index] = narrow;
        } else if comptime!(index < 6) {
            b[comptime!(index - 4)] = narrow;
        } else {
            results[comptime!(index - 6)] = pair;
        }
    }
    multiply::<F>(&a, &b, &mut results);
    sums[first + 2 * unit] = results[0];
    sums[first + 2 * unit + 1] = results[1];
}
