//! How fast a device reads memory, which is the roofline of decoding.

use anyhow::ensure;
use cubecl::prelude::*;
use rayon::prelude::*;
use std::time::Instant;
use turboquant_autotune::trial::{Recording, Timing};
use turboquant_kernels::Capabilities;

const GPU_BYTES: u64 = 2 << 30;
const CPU_BYTES: usize = 512 << 20;
const UNITS: usize = 256;
/// Loads that a unit has in flight.
const LOADS: usize = 8;
/// So the cubes of the largest buffer fit one axis of the grid.
const ROUNDS: usize = 2;
const CUBE_VECTORS: usize = UNITS * LOADS * ROUNDS;

type Words = Vector<u32, Const<4>>;

/// An odd multiplier makes words that memory cannot compress.
const SCATTER: u32 = 0x9e37_79b9;

#[cube(launch_unchecked)]
fn fill(data: &mut [Words]) {
    for step in 0..LOADS * ROUNDS {
        let index = CUBE_POS_X as usize * CUBE_VECTORS + step * UNITS + UNIT_POS as usize;
        let mut words = Words::empty();
        #[unroll]
        for word in 0..4usize {
            words.insert(word, (4 * index + word) as u32 * SCATTER);
        }
        data[index] = words;
    }
}

/// Every unit adds up its words. Only a sum that is `wanted` is stored, so all must be computed.
#[cube(launch_unchecked)]
fn read(data: &[Words], sums: &mut [u32], wanted: u32) {
    let first = CUBE_POS_X as usize * CUBE_VECTORS + UNIT_POS as usize;
    let mut sum = Words::new(0u32);
    #[unroll]
    for step in 0..LOADS * ROUNDS {
        sum += data[first + step * UNITS];
    }
    let total =
        sum.extract(0usize) + sum.extract(1usize) + sum.extract(2usize) + sum.extract(3usize);
    if total == wanted {
        sums[0] = total;
    }
}

/// In GB/s, from one pass over 2 GiB or the device's largest buffer.
pub fn gpu_read_bandwidth(client: &Client) -> anyhow::Result<f64> {
    let device = Capabilities::of(client);
    let cubes = (device.buffer_bytes.min(GPU_BYTES) as usize / (16 * CUBE_VECTORS)).max(1);
    let bytes = 16 * CUBE_VECTORS * cubes;
    let (data, sums) = (client.empty(bytes), client.create_from_slice(&[0; 4]));
    let words = (0..LOADS * ROUNDS).flat_map(|step| 4 * step * UNITS..4 * step * UNITS + 4);
    let wanted = (words.sum::<usize>() as u32).wrapping_mul(SCATTER);
    let (grid, units) = (|| CubeCount::Static(cubes as u32, 1, 1), CubeDim::new_1d(UNITS as u32));
    // SAFETY: the lengths are the buffers' own.
    let (data, sum) = unsafe {
        (
            || BufferArg::from_raw_parts(data.clone(), bytes / 4),
            || BufferArg::from_raw_parts(sums.clone(), 1),
        )
    };
    // SAFETY: each cube has a whole share of `data`.
    unsafe { fill::launch_unchecked(client, grid(), units, data()) };
    let recording = Recording::new(client, || {
        // SAFETY: the same.
        unsafe { read::launch_unchecked(client, grid(), units, data(), sum(), wanted) };
        Ok(())
    })?;
    // SAFETY: both buffers live to the end of this function.
    let timing = Timing::measure(|| unsafe { recording.time() })?;
    ensure!(
        *client.read_one(sums.clone())? == wanted.to_le_bytes(),
        "the device did not read what was written"
    );
    Ok(gigabytes_per_second(bytes, timing))
}

/// In GB/s, on all cores.
pub fn cpu_read_bandwidth() -> anyhow::Result<f64> {
    ensure!(
        turboquant_core::can_allocate(CPU_BYTES),
        "measuring the bandwidth takes 512 MiB of memory"
    );
    let words: Vec<u64> = (0..CPU_BYTES as u64 / 8).collect();
    let timing = Timing::measure(|| {
        let start = Instant::now();
        // Eight sums keep enough loads in flight without vector instructions.
        let add = |mut sums: [u64; 8], line: &[u64; 8]| {
            sums.iter_mut().zip(line).for_each(|(sum, word)| *sum ^= word);
            sums
        };
        words.par_chunks(1 << 16).for_each(|chunk| {
            std::hint::black_box(chunk.as_chunks().0.iter().fold([0; 8], add));
        });
        anyhow::Ok(start.elapsed().as_secs_f64() * 1e6)
    })?;
    Ok(gigabytes_per_second(CPU_BYTES, timing))
}

fn gigabytes_per_second(bytes: usize, timing: Timing) -> f64 {
    (bytes as f64 / timing.median_us / 100.0).round() / 10.0
}
