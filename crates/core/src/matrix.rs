//! The seeded dense matrices of the published recipes.

use crate::{Side, SplitMix64};
use std::f64::consts::FRAC_PI_2;

/// A square matrix.
#[derive(Clone, Debug)]
pub struct Matrix {
    size: usize,
    entries: Vec<f32>,
}

/// Standard normal rows. Each use of a seed has its own stream of the generator.
fn normal_rows(seed: u64, stream: u64, size: usize) -> Vec<Vec<f64>> {
    let mut random = SplitMix64::new(seed ^ (stream << 32));
    (0..size).map(|_| (0..size).map(|_| random.normal()).collect()).collect()
}

impl Matrix {
    /// QJL's projection: normal entries times `√(π/2) / size`. Its transpose takes the signs of a
    /// projected unit vector back to an unbiased estimate of that vector.
    pub fn projection(seed: u64, size: usize) -> Self {
        let factor = FRAC_PI_2.sqrt() / size as f64;
        let entries = normal_rows(seed, 1, size).concat();
        Self { size, entries: entries.into_iter().map(|entry| (entry * factor) as f32).collect() }
    }

    /// A uniformly random rotation: normal rows, made orthonormal in order.
    pub(crate) fn rotation(seed: u64, side: Side, size: usize) -> Self {
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let mut rows = normal_rows(seed, 2 + side as u64, size);
        for index in 0..size {
            let (done, rest) = rows.split_at_mut(index);
            let row = &mut rest[0];
            for earlier in done {
                let along = dot(row, earlier);
                row.iter_mut().zip(earlier).for_each(|(entry, other)| *entry -= along * *other);
            }
            let norm = dot(row, row).sqrt();
            row.iter_mut().for_each(|entry| *entry /= norm);
        }
        Self { size, entries: rows.concat().into_iter().map(|entry| entry as f32).collect() }
    }

    /// Row by row.
    pub fn entries(&self) -> &[f32] {
        &self.entries
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    /// Its product with `vector`.
    pub(crate) fn times(&self, vector: &[f32]) -> Vec<f32> {
        let dot = |row: &[f32]| row.iter().zip(vector).map(|(a, b)| a * b).sum();
        self.entries.chunks_exact(self.size).map(dot).collect()
    }

    /// Adds its transpose's product with `weights` to `sums`.
    pub(crate) fn add_transposed(&self, weights: impl Iterator<Item = f32>, sums: &mut [f32]) {
        for (row, weight) in self.entries.chunks_exact(self.size).zip(weights) {
            sums.iter_mut().zip(row).for_each(|(sum, entry)| *sum += weight * entry);
        }
    }
}
