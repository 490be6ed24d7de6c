//! Top-k inner-product search over coded vectors. The codec needs no training, so vectors can be
//! added at any time.

mod files;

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

/// Vectors, each rotated and coded as a cache's keys are.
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
    rotation: Rotation,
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
        let rotation = Rotation::new(Some(0), Side::Keys, dim.div_ceil(SEGMENT));
        Ok(Self { dim, width, rotation, codes: Vec::new(), scales: Vec::new() })
    }

    /// Adds vectors that lie one after another.
    ///
    /// # Errors
    /// If they are not whole or not finite.
    pub fn add(&mut self, vectors: &[f32]) -> Result<(), IndexError> {
        self.check(vectors)?;
        let (words, mut codes) = (self.row_words(), std::mem::take(&mut self.codes));
        let start = codes.len();
        codes.resize(start + vectors.len() / self.dim * words, 0);
        let encode = |(vector, row): (&[f32], &mut [u32])| {
            let (table, bits) = (Codebook::of(self.width), self.width.code_bits());
            let row = bytemuck::cast_slice_mut(row);
            bf16::from_f32(table::encode(table, bits, &self.rotated(vector), norm(vector), row))
        };
        let rows = codes[start..].par_chunks_exact_mut(words);
        let scales: Vec<bf16> = vectors.par_chunks_exact(self.dim).zip(rows).map(encode).collect();
        self.scales.extend(scales);
        self.codes = codes;
        Ok(())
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
        Ok(rotated
            .par_chunks(QUERIES_PER_TASK * self.padded_dim())
            .flat_map_iter(search_block)
            .collect())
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
        Ok(queries.par_chunks_exact(self.dim).flat_map_iter(|query| self.rotated(query)).collect())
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

    fn rotated(&self, vector: &[f32]) -> Vec<f32> {
        let mut padded = vector.to_vec();
        padded.resize(self.padded_dim(), 0.0);
        self.rotation.forward(&mut padded);
        padded
    }

    fn padded_dim(&self) -> usize {
        self.dim.next_multiple_of(SEGMENT)
    }

    fn row_words(&self) -> usize {
        (self.padded_dim() / 2 * self.width.code_bits()).div_ceil(32)
    }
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
