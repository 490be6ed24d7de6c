//! The inner loops of attention, for whichever vector unit the processor has.
//!
//! Everything here is inlined into the caller, which is compiled once per instruction set. Rows
//! are whole segments, so they divide into vectors of any width.

use pulp::Simd;

/// Query rows that share each load of a key or value.
pub(crate) const ROWS: usize = 4;

/// The dot products of each of `vectors` with each of the [`ROWS`] rows of `rows`. Two vectors make
/// eight independent sums, and share each load of a row.
#[inline(always)]
pub(crate) fn dots<S: Simd, const N: usize>(
    simd: S,
    rows: &[f32],
    vectors: [&[f32]; N],
) -> [[f32; ROWS]; N] {
    let rows = S::as_simd_f32s(rows).0;
    let width = rows.len() / ROWS;
    let rows: [&[S::f32s]; ROWS] = std::array::from_fn(|row| &rows[row * width..][..width]);
    let vectors: [&[S::f32s]; N] =
        std::array::from_fn(|index| &S::as_simd_f32s(vectors[index]).0[..width]);
    let mut sums = [[simd.splat_f32s(0.0); ROWS]; N];
    for column in 0..width {
        for row in 0..ROWS {
            for index in 0..N {
                sums[index][row] = simd.mul_add_e_f32s(
                    rows[row][column],
                    vectors[index][column],
                    sums[index][row],
                );
            }
        }
    }
    let mut dots = [[0.0; ROWS]; N];
    for index in 0..N {
        for row in 0..ROWS {
            dots[index][row] = simd.reduce_sum_f32s(sums[index][row]);
        }
    }
    dots
}

/// Zeros that start on a cache line, so that no vector in them straddles two.
pub(crate) fn aligned(storage: &mut Vec<f32>, length: usize) -> &mut [f32] {
    const LINE: usize = 16;
    *storage = vec![0.0; length + LINE];
    let start = storage.as_ptr().align_offset(4 * LINE).min(LINE);
    &mut storage[start..][..length]
}

/// Adds `weights[row][token] × vectors[token]` to each of the [`ROWS`] rows of `sums`.
#[inline(always)]
pub(crate) fn accumulate<S: Simd, const TOKENS: usize>(
    simd: S,
    weights: &[[f32; TOKENS]; ROWS],
    vectors: &[f32],
    sums: &mut [f32],
) {
    // Two columns of four rows are eight independent sums, enough to keep the FMA units busy.
    let sums = S::as_mut_simd_f32s(sums).0.as_chunks_mut::<2>().0;
    let vectors = S::as_simd_f32s(vectors).0.as_chunks::<2>().0;
    let width = sums.len() / ROWS;
    for column in 0..width {
        let mut held: [[S::f32s; 2]; ROWS] = std::array::from_fn(|row| sums[row * width + column]);
        for (token, vector) in vectors.chunks_exact(width).take(TOKENS).enumerate() {
            for row in 0..ROWS {
                let weight = simd.splat_f32s(weights[row][token]);
                for half in 0..2 {
                    held[row][half] =
                        simd.mul_add_e_f32s(weight, vector[column][half], held[row][half]);
                }
            }
        }
        for row in 0..ROWS {
            sums[row * width + column] = held[row];
        }
    }
}

/// `e^x` for `x ≤ 0`, to 3e-7 and without branches, so that a loop over it vectorizes.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding 1.5 × 2^23 rounds to an integer, and leaves it in the low bits.
    const ROUND: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let shifted = x * std::f32::consts::LOG2_E + ROUND;
    let whole = shifted - ROUND;
    let rest = x - whole * LN_2_HIGH - whole * LN_2_LOW;
    let mut series = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + coefficient;
    }
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

/// The largest of `values`.
#[inline(always)]
pub(crate) fn max<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut largest = simd.splat_f32s(f32::MIN);
    for &part in S::as_simd_f32s(values).0 {
        largest = simd.max_f32s(largest, part);
    }
    simd.reduce_max_f32s(largest)
}

/// The sum of `values`.
#[inline(always)]
pub(crate) fn sum<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut total = simd.splat_f32s(0.0);
    for &part in S::as_simd_f32s(values).0 {
        total = simd.add_f32s(total, part);
    }
    simd.reduce_sum_f32s(total)
}

/// One dot product, in independent lanes so that it vectorizes on any processor.
#[inline]
pub(crate) fn dot(left: &[f32], right: &[f32]) -> f32 {
    let mut lanes = [0.0; 16];
    for (left, right) in left.as_chunks::<16>().0.iter().zip(right.as_chunks::<16>().0) {
        for lane in 0..16 {
            lanes[lane] += left[lane] * right[lane];
        }
    }
    lanes.iter().sum()
}
