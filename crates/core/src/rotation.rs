//! The orthogonal transform that spreads a vector's energy evenly over its coordinates.

use crate::{Format, MAX_HEAD_DIM, RotationKind, SEGMENT, Side, SplitMix64};
use std::f64::consts::TAU;

/// Random signs, a Walsh-Hadamard transform within each segment, and a mix across segments.
///
/// With `2^a · m` segments, `m` odd, the mix is the Kronecker product of a Fourier matrix of order
/// `m` and a Hadamard matrix of order `2^a`, and takes each pair of coordinates as a complex number.
/// So a power-of-two width gets the plain Walsh-Hadamard transform, and at any width every input
/// gives the same energy to every pair.
#[derive(Clone, Debug)]
pub struct Rotation {
    signs: Vec<u32>,
    mix: Vec<[f32; 2]>,
}

impl Rotation {
    /// The seed of a format's signs, if it has any.
    pub fn seed_of(format: Format) -> Option<u64> {
        (format.rotation() != RotationKind::Hadamard).then_some(format.seed())
    }

    /// The rotation of one side's vectors of `segments` segments. With no seed it has no signs.
    pub fn new(seed: Option<u64>, side: Side, segments: usize) -> Self {
        let mut random = seed.map(SplitMix64::new);
        let shift = match side {
            Side::Keys => 0,
            Side::Values => 32,
        };
        let signs = (0..segments)
            .map(|_| (random.as_mut().map_or(0, SplitMix64::next_u64) >> shift) as u32)
            .collect();

        let hadamard_order = 1 << segments.trailing_zeros();
        let fourier_order = segments / hadamard_order;
        let entry = |row: usize, column: usize| {
            let turns = (row / hadamard_order) * (column / hadamard_order) % fourier_order;
            let angle = TAU * turns as f64 / fourier_order as f64;
            let parity = (row & column & (hadamard_order - 1)).count_ones() % 2;
            let sign = if parity == 0 { 1.0 } else { -1.0 };
            [angle.cos(), angle.sin()]
                .map(|part| (sign * part / ((segments * SEGMENT) as f64).sqrt()) as f32)
        };
        let mix = (0..segments * segments).map(|i| entry(i / segments, i % segments)).collect();
        Self { signs, mix }
    }

    /// A word per segment; bit `i` set means that its coordinate `i` is negated.
    pub fn signs(&self) -> &[u32] {
        &self.signs
    }

    /// The mix, `[segments, segments]` of real and imaginary parts, scaled to make the whole
    /// transform orthogonal. It is symmetric, so its conjugate undoes it.
    pub fn mix(&self) -> &[[f32; 2]] {
        &self.mix
    }

    /// Rotates a padded vector.
    pub fn forward(&self, vector: &mut [f32]) {
        self.flip_signs(vector);
        vector.as_chunks_mut().0.iter_mut().for_each(walsh_hadamard);
        self.mix_segments(vector, 1.0);
    }

    /// Undoes [`forward`](Self::forward).
    pub fn inverse(&self, vector: &mut [f32]) {
        self.mix_segments(vector, -1.0);
        vector.as_chunks_mut().0.iter_mut().for_each(walsh_hadamard);
        self.flip_signs(vector);
    }

    fn flip_signs(&self, vector: &mut [f32]) {
        for (segment, signs) in vector.as_chunks_mut::<SEGMENT>().0.iter_mut().zip(&self.signs) {
            for (bit, value) in segment.iter_mut().enumerate() {
                *value = f32::from_bits(value.to_bits() ^ (signs >> bit << 31));
            }
        }
    }

    /// `direction` is the sign of the mix's imaginary part.
    fn mix_segments(&self, vector: &mut [f32], direction: f32) {
        let segments = vector.as_chunks_mut::<SEGMENT>().0;
        // Only an index has vectors too wide for the stack.
        let (mut narrow, mut wide) = ([[0.0; SEGMENT]; MAX_HEAD_DIM / SEGMENT], Vec::new());
        let sources = narrow.get_mut(..segments.len()).unwrap_or_else(|| {
            wide.resize(segments.len(), [0.0; SEGMENT]);
            &mut wide
        });
        sources.copy_from_slice(segments);
        for (segment, weights) in segments.iter_mut().zip(self.mix.chunks(self.signs.len())) {
            *segment = [0.0; SEGMENT];
            for (source, &[real, imaginary]) in sources.iter().zip(weights) {
                let imaginary = direction * imaginary;
                for (sum, [x, y]) in segment.as_chunks_mut().0.iter_mut().zip(source.as_chunks().0)
                {
                    let [sum_x, sum_y] = sum;
                    *sum_x += real * x - imaginary * y;
                    *sum_y += real * y + imaginary * x;
                }
            }
        }
    }
}

/// Each round takes neighbours' sums and differences into the two halves. Five rounds give the
/// natural order, with the same additions as the in-place butterflies, in a form that vectorizes.
fn walsh_hadamard(values: &mut [f32; SEGMENT]) {
    for _ in 0..SEGMENT.ilog2() {
        let before = *values;
        for pair in 0..SEGMENT / 2 {
            values[pair] = before[2 * pair] + before[2 * pair + 1];
            values[pair + SEGMENT / 2] = before[2 * pair] - before[2 * pair + 1];
        }
    }
}
