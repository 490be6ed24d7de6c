//! Top-k inner-product search over coded vectors. The codec needs no training, so vectors can be
//! added at any time.

mod files;
mod text;

pub use files::{VectorFileError, Vectors};

use crate::codebook::Codebook;
use crate::cpu::codec::{norm, table};
use crate::cpu::simd::{self, ROWS};
use crate::{PairWidth, Rotation, SEGMENT, Side};
use half::bf16;
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;
use std::ops::Range;

/// The widest vector.
pub const MAX_DIM: usize = 16_384;
/// Queries that share the decoding of a vector.
const QUERIES_PER_TASK: usize = 64;
const VECTORS_PER_TASK: usize = 8192;
/// One round of signs and Hadamard leaves a sparse vector with few distinct values, far from normal.
const ROTATIONS: usize = 3;
/// Vectors that give a mean to within a sixteenth of their spread.
const MEAN_SAMPLES: usize = 256;

/// Why vectors were refused. The index is then as it was.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum IndexError {
    /// The `given` width is zero or above [`MAX_DIM`].
    #[error("expected vectors of 1 to {MAX_DIM} values, got {given}")]
    Dim { given: usize },
    /// The `given` number of values is no multiple of `dim`.
    #[error("{given} values are not whole vectors of {dim}")]
    Ragged { given: usize, dim: usize },
    /// The one numbered `vector` has no finite norm in f32.
    #[error("vector {vector} has a value that is not finite, or a norm above 1e19")]
    NotFinite { vector: usize },
}

/// A vector that a search found.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Hit {
    /// How many vectors were added before it.
    pub id: usize,
    /// Its inner product with the query, as coded.
    pub score: f32,
}

/// Keeps the `count` best of `hits`, in order. Of equal scores, the lower id is the better.
#[doc(hidden)]
pub fn keep_best(hits: &mut Vec<Hit>, count: usize) {
    let better_first = |a: &Hit, b: &Hit| b.score.total_cmp(&a.score).then(a.id.cmp(&b.id));
    if hits.len() > count {
        hits.select_nth_unstable_by(count, better_first);
        hits.truncate(count);
    }
    hits.sort_unstable_by(better_first);
}

/// Vectors, each less their mean, rotated, and coded with the tables of a cache's keys.
///
/// The mean is that of all vectors so far when an [`add`](Self::add) first brings them to 256, so a large
/// first batch should be typical of the rest.
///
/// ```
/// use turboquant_core::PairWidth;
/// use turboquant_core::index::VectorIndex;
///
/// let mut index = VectorIndex::new(3, PairWidth::Four)?;
/// index.add(&[1.0, 0.0, 0.0, 0.0, 2.0, 0.0, 0.0, 0.0, 3.0])?;
/// let hits = index.search(&[0.0, 1.0, 0.1], 2)?;
/// assert_eq!([hits[0][0].id, hits[0][1].id], [1, 2]);
/// # Ok::<(), turboquant_core::index::IndexError>(())
/// ```
#[derive(Clone, Debug)]
pub struct VectorIndex {
    dim: usize,
    width: PairWidth,
    rotations: [Rotation; ROTATIONS],
    mean: Vec<f32>,
    /// All vectors, for as long as they are too few to fix the mean.
    early: Vec<f32>,
    codes: Vec<u32>,
    scales: Vec<bf16>,
}

impl VectorIndex {
    /// An empty one.
    ///
    /// # Errors
    /// If `dim` is zero or above [`MAX_DIM`].
    pub fn new(dim: usize, width: PairWidth) -> Result<Self, IndexError> {
        if !(1..=MAX_DIM).contains(&dim) {
            return Err(IndexError::Dim { given: dim });
        }
        let rotations = std::array::from_fn(|round| {
            Rotation::new(Some(round as u64), Side::Keys, dim.div_ceil(SEGMENT))
        });
        let (early, codes, scales) = Default::default();
        Ok(Self { dim, width, rotations, mean: vec![0.0; dim], early, codes, scales })
    }

    /// Adds vectors that lie one after another.
    ///
    /// # Errors
    /// If they are not whole or not finite.
    pub fn add(&mut self, vectors: &[f32]) -> Result<(), IndexError> {
        self.check(vectors)?;
        if self.len() >= MEAN_SAMPLES {
            self.encode_all(vectors);
            return Ok(());
        }
        let early = std::mem::take(&mut self.early);
        let all = early.chunks_exact(self.dim).chain(vectors.chunks_exact(self.dim));
        self.mean = mean(&all.collect::<Vec<_>>(), self.dim);
        (self.codes, self.scales) = Default::default();
        self.encode_all(&early);
        self.encode_all(vectors);
        if self.len() < MEAN_SAMPLES {
            self.early = [&early, vectors].concat();
        }
        Ok(())
    }

    fn encode_all(&mut self, vectors: &[f32]) {
        let (words, mut codes) = (self.row_words(), std::mem::take(&mut self.codes));
        let start = codes.len();
        codes.resize(start + vectors.len() / self.dim * words, 0);
        let rows =
            vectors.par_chunks_exact(self.dim).zip(codes[start..].par_chunks_exact_mut(words));
        let scales: Vec<bf16> = rows.map(|(vector, row)| self.encode(vector, row)).collect();
        self.scales.extend(scales);
        self.codes = codes;
    }

    /// Returns the scale under which the vector's product with itself is right. One that restored its norm
    /// would leave every score too small, by the cosine of the coding's error.
    fn encode(&self, vector: &[f32], row: &mut [u32]) -> bf16 {
        let (table, bits) = (Codebook::of(self.width), self.width.code_bits());
        let centred = vector.iter().zip(&self.mean).map(|(value, mean)| value - mean);
        let (rotated, row) = (self.rotated(centred.collect()), bytemuck::cast_slice_mut(row));
        let (energy, mut points) = (dot(&rotated, &rotated), vec![0.0; rotated.len()]);
        table::encode(table, bits, &rotated, energy.sqrt() as f32, row);
        table::decode(table, bits, row, &mut points);
        let overlap = dot(&rotated, &points);
        bf16::from_f64(if overlap > 0.0 { energy / overlap } else { 0.0 })
    }

    /// The `top` vectors of the largest inner product with each query, the best first.
    ///
    /// # Errors
    /// If the queries are not whole or not finite.
    pub fn search(&self, queries: &[f32], top: usize) -> Result<Vec<Vec<Hit>>, IndexError> {
        let rotated = self.rotate_queries(queries)?;
        let search_block = |queries: &[f32]| {
            let scan = |first: usize| {
                let ids = first..self.len().min(first + VECTORS_PER_TASK);
                Arch::new().dispatch(Scan { index: self, queries, ids, top })
            };
            let join = |mut all: Vec<Vec<Hit>>, more: Vec<Vec<Hit>>| {
                for (hits, more) in all.iter_mut().zip(more) {
                    hits.extend(more);
                    keep_best(hits, top);
                }
                all
            };
            let none = || vec![Vec::new(); queries.len() / self.padded_dim()];
            (0..self.len()).into_par_iter().step_by(VECTORS_PER_TASK).map(scan).reduce(none, join)
        };
        let blocks = rotated.par_chunks(QUERIES_PER_TASK * self.padded_dim());
        Ok(self.with_mean(queries, blocks.flat_map_iter(search_block).collect()))
    }

    /// Adds to each query's scores what the mean gives them all.
    #[doc(hidden)]
    pub fn with_mean(&self, queries: &[f32], mut found: Vec<Vec<Hit>>) -> Vec<Vec<Hit>> {
        for (query, hits) in queries.chunks_exact(self.dim).zip(&mut found) {
            let shared = dot(query, &self.mean) as f32;
            hits.iter_mut().for_each(|hit| hit.score += shared);
        }
        found
    }

    /// Vectors in it.
    pub fn len(&self) -> usize {
        self.scales.len()
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.scales.is_empty()
    }

    /// Values in a vector.
    pub fn dim(&self) -> usize {
        self.dim
    }

    /// Bytes that a vector takes: its codes, padded to whole segments, and its scale.
    pub fn bytes_per_vector(&self) -> usize {
        4 * self.row_words() + size_of::<bf16>()
    }

    /// What a device needs of it.
    #[doc(hidden)]
    pub fn parts(&self) -> (PairWidth, &[u32], &[bf16]) {
        (self.width, &self.codes, &self.scales)
    }

    /// Queries in the basis of the codes, each padded to whole segments.
    #[doc(hidden)]
    pub fn rotate_queries(&self, queries: &[f32]) -> Result<Vec<f32>, IndexError> {
        self.check(queries)?;
        Ok(queries
            .par_chunks_exact(self.dim)
            .flat_map_iter(|query| self.rotated(query.to_vec()))
            .collect())
    }

    fn check(&self, vectors: &[f32]) -> Result<(), IndexError> {
        if !vectors.len().is_multiple_of(self.dim) {
            return Err(IndexError::Ragged { given: vectors.len(), dim: self.dim });
        }
        match vectors.chunks_exact(self.dim).position(|vector| !norm(vector).is_finite()) {
            Some(vector) => Err(IndexError::NotFinite { vector }),
            None => Ok(()),
        }
    }

    fn rotated(&self, mut vector: Vec<f32>) -> Vec<f32> {
        vector.resize(self.padded_dim(), 0.0);
        self.rotations.iter().for_each(|rotation| rotation.forward(&mut vector));
        vector
    }

    fn padded_dim(&self) -> usize {
        self.dim.next_multiple_of(SEGMENT)
    }

    fn row_words(&self) -> usize {
        (self.padded_dim() / 2 * self.width.code_bits()).div_ceil(32)
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// A vector counts as at most twice the median's length, so that a few long ones cannot spoil it.
fn mean(vectors: &[&[f32]], dim: usize) -> Vec<f32> {
    let mut norms: Vec<f32> = vectors.iter().map(|vector| norm(vector)).collect();
    norms.sort_unstable_by(f32::total_cmp);
    let (longest, mut sums) =
        (norms.get(norms.len() / 2).map_or(0.0, |median| 2.0 * median), vec![0.0; dim]);
    for vector in vectors {
        let weight = f64::from((longest / norm(vector)).min(1.0)) / vectors.len() as f64;
        sums.iter_mut().zip(*vector).for_each(|(sum, &value)| *sum += weight * f64::from(value));
    }
    sums.into_iter().map(|sum| sum as f32).collect()
}

/// Some queries over some vectors. It gives at least the `top` best of each, in no order.
struct Scan<'a> {
    index: &'a VectorIndex,
    queries: &'a [f32],
    ids: Range<usize>,
    top: usize,
}

impl WithSimd for Scan<'_> {
    type Output = Vec<Vec<Hit>>;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        let Self { index, queries, ids, top } = self;
        let (dim, words, table) =
            (index.padded_dim(), index.row_words(), Codebook::of(index.width));
        let count = queries.len() / dim;
        let mut storage = Vec::new();
        let buffers = simd::aligned(&mut storage, (2 + count.next_multiple_of(ROWS)) * dim);
        let (pair, rows) = buffers.split_at_mut(2 * dim);
        rows[..queries.len()].copy_from_slice(queries);

        let (mut hits, mut floors) = (vec![Vec::new(); count], vec![f32::NEG_INFINITY; count]);
        for first in ids.clone().step_by(2) {
            let own = first..ids.end.min(first + 2);
            for (id, vector) in own.clone().zip(pair.chunks_exact_mut(dim)) {
                let codes = bytemuck::cast_slice(&index.codes[id * words..][..words]);
                table::decode(table, index.width.code_bits(), codes, vector);
            }
            for (group, rows) in rows.chunks_exact(ROWS * dim).enumerate() {
                let dots = simd::dots(simd, rows, [&pair[..dim], &pair[dim..]]);
                for (id, dots) in own.clone().zip(dots) {
                    for (query, dot) in (group * ROWS..count).zip(dots) {
                        let score = dot * index.scales[id].to_f32();
                        if score > floors[query] {
                            hits[query].push(Hit { id, score });
                            if hits[query].len() / 2 > top {
                                keep_best(&mut hits[query], top);
                                floors[query] =
                                    hits[query].last().map_or(f32::MAX, |hit| hit.score);
                            }
                        }
                    }
                }
            }
        }
        hits
    }
}
