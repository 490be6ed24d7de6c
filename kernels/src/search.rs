//! Top-k inner-product search over a [`VectorIndex`] on the device.
//!
//! A cube scores a slab of vectors, one to a unit, against a block of queries. Each unit then counts
//! the slab's better scores, which is its vector's place there, so only each slab's best leave the
//! device.

use crate::common::Quad;
use crate::common::bits::{high_bf16, low_bf16};
use crate::common::codes::{Run, code_of, read_run};
use crate::common::whole;
use crate::{Capabilities, KernelError, MAX_VECTOR_WORDS};
use cubecl::prelude::*;
use cubecl::server::{Handle, ServerError};
use turboquant_core::SEGMENT;
use turboquant_core::codebook::Codebook;
use turboquant_core::index::{Hit, IndexError, VectorIndex, keep_best};

const SLAB: usize = 256;
const QUERY_QUADS: usize = 2;
const QUERIES: usize = 4 * QUERY_QUADS;
/// The most bytes of one buffer, which keeps the slabs within a grid's axis too.
const BUFFER_BYTES: usize = 64 << 20;

/// `queries` is `[blocks, channels, QUERY_QUADS]`, and `hits` is `[queries, slabs, places]` of a score
/// and an id.
#[cube(launch_unchecked)]
fn search<N: Size>(
    codes: &[Vector<u32, N>],
    scales: &[u32],
    points: &[u32],
    queries: &[Quad],
    hits: &mut [u32],
    count: usize,
    segments: usize,
    places: usize,
    #[comptime] run: Run,
) {
    let unit = UNIT_POS as usize;
    let mut table = Shared::<[u32]>::new_slice(SLAB);
    table[unit] = points[unit % comptime!(1usize << run.code_bits)];
    sync_cube();

    let first = CUBE_POS_X as usize * SLAB;
    let id = min(first + unit, count - 1);
    let mut dots = Array::<Quad>::new(QUERY_QUADS);
    #[unroll]
    for quad in 0..QUERY_QUADS {
        dots[quad] = Quad::new(0.0f32);
    }
    for segment in 0..segments {
        let taken = read_run(codes, 0usize, id, segment, run);
        let start = (CUBE_POS_Y as usize * segments + segment) * comptime!(SEGMENT * QUERY_QUADS);
        #[unroll]
        for pair in 0..comptime!(run.pairs) {
            let point = table[code_of(&taken, pair, comptime!(run.code_bits)) as usize];
            #[unroll]
            for quad in 0..QUERY_QUADS {
                let at = start + comptime!(2 * pair * QUERY_QUADS + quad);
                dots[quad] += queries[at] * Quad::new(low_bf16(point))
                    + queries[at + QUERY_QUADS] * Quad::new(high_bf16(point));
            }
        }
    }

    let scale = low_bf16(scales[id / 2] >> (id as u32 % 2 * 16));
    let mut scores = Shared::<[Quad]>::new_slice(comptime!(QUERY_QUADS * SLAB));
    #[unroll]
    for quad in 0..QUERY_QUADS {
        scores[quad * SLAB + unit] = dots[quad] * Quad::new(scale);
    }
    sync_cube();
    if first + unit < count {
        #[unroll]
        for quad in 0..QUERY_QUADS {
            let own = scores[quad * SLAB + unit];
            let mut better = Array::<u32>::new(4usize);
            #[unroll]
            for within in 0..4usize {
                better[within] = 0u32;
            }
            for other in 0..min(count - first, SLAB) {
                let theirs = scores[quad * SLAB + other];
                #[unroll]
                for within in 0..4usize {
                    let wins = theirs.extract(within) > own.extract(within)
                        || (theirs.extract(within) == own.extract(within) && other < unit);
                    better[within] += select(wins, 1u32, 0u32);
                }
            }
            #[unroll]
            for within in 0..4usize {
                if (better[within] as usize) < places {
                    let query = CUBE_POS_Y as usize * QUERIES + comptime!(4 * quad + within);
                    let slab = query * CUBE_COUNT_X as usize + CUBE_POS_X as usize;
                    let at = 2 * (slab * places + better[within] as usize);
                    hits[at] = u32::reinterpret(own.extract(within));
                    hits[at + 1] = id as u32;
                }
            }
        }
    }
}

/// Why a search on a device failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum SearchError {
    /// The queries were refused.
    #[error(transparent)]
    Queries(#[from] IndexError),
    /// The driver reported a fault.
    #[error("the device failed: {0}")]
    Device(#[from] ServerError),
}

/// Vectors that share buffers.
struct Shard {
    codes: Handle,
    scales: Handle,
    first: usize,
    count: usize,
}

/// A [`VectorIndex`] whose codes have been copied to a device.
pub struct DeviceIndex<'a> {
    index: &'a VectorIndex,
    client: Client,
    run: Run,
    points: Handle,
    shards: Vec<Shard>,
}

impl<'a> DeviceIndex<'a> {
    /// Copies the codes of `index` to the device.
    ///
    /// # Errors
    /// If the device's cubes are too small.
    pub fn new(client: &Client, index: &'a VectorIndex) -> Result<Self, KernelError> {
        let available = Capabilities::of(client).max_units;
        if available < SLAB {
            return Err(KernelError::Units { needed: SLAB, available });
        }
        let (width, codes, scales) = index.parts();
        let words = (index.bytes_per_vector() - 2) / 4;
        // A last run may read a word past its row, and the last scale is half of a word.
        let upload = |bytes: &[u8]| {
            let mut padded = bytes.to_vec();
            padded.resize((bytes.len() + 4).next_multiple_of(16), 0);
            client.create_from_slice(&padded)
        };
        let each = BUFFER_BYTES / (4 * words).max(8 * QUERIES);
        let shard = |(index, (codes, scales)): (usize, (&[u32], &[half::bf16]))| Shard {
            codes: upload(bytemuck::cast_slice(codes)),
            scales: upload(bytemuck::cast_slice(scales)),
            first: index * each,
            count: scales.len(),
        };
        Ok(Self {
            index,
            client: client.clone(),
            run: Run::of_rows(width.code_bits(), words, SEGMENT / 2, MAX_VECTOR_WORDS),
            points: upload(bytemuck::cast_slice(Codebook::of(width).words())),
            shards: codes
                .chunks(each * words)
                .zip(scales.chunks(each))
                .enumerate()
                .map(shard)
                .collect(),
        })
    }

    /// What [`VectorIndex::search`] gives, but for rounding.
    ///
    /// # Errors
    /// The same, or if the device fails.
    pub fn search(&self, queries: &[f32], top: usize) -> Result<Vec<Vec<Hit>>, SearchError> {
        let rotated = self.index.rotate_queries(queries)?;
        let (dim, places) = (self.index.dim().next_multiple_of(SEGMENT), top.min(SLAB));
        let mut found = vec![Vec::new(); rotated.len() / dim];
        for shard in self.shards.iter().filter(|_| top > 0) {
            let of_query = shard.count.div_ceil(SLAB) * places;
            let blocks = BUFFER_BYTES / (QUERIES * (8 * of_query).max(4 * dim));
            let batch = QUERIES * blocks.clamp(1, u16::MAX.into());
            for (queries, found) in rotated.chunks(batch * dim).zip(found.chunks_mut(batch)) {
                let words = self.best_of_slabs(shard, queries, dim, places)?;
                for (hits, own) in found.iter_mut().zip(words.as_chunks().0.chunks(of_query)) {
                    let filled = own.iter().filter(|[_, id]| *id != u32::MAX);
                    hits.extend(filled.map(|&[score, id]| Hit {
                        id: shard.first + id as usize,
                        score: f32::from_bits(score),
                    }));
                    keep_best(hits, top);
                }
            }
        }
        Ok(self.index.with_mean(queries, found))
    }

    /// A place that no vector takes has the id `u32::MAX`.
    fn best_of_slabs(
        &self,
        shard: &Shard,
        queries: &[f32],
        dim: usize,
        places: usize,
    ) -> Result<Vec<u32>, ServerError> {
        let (blocks, slabs) = ((queries.len() / dim).div_ceil(QUERIES), shard.count.div_ceil(SLAB));
        let transposed = |at: usize| {
            let query = at / (dim * QUERIES) * QUERIES + at % QUERIES;
            queries.get(query * dim + at / QUERIES % dim).copied().unwrap_or(0.0)
        };
        let queries: Vec<f32> = (0..blocks * dim * QUERIES).map(transposed).collect();
        let queries = self.client.create_from_slice(bytemuck::cast_slice(&queries));
        let hits =
            self.client.create_from_slice(&vec![0xff; 8 * blocks * QUERIES * slabs * places]);
        // SAFETY: ids are clamped to the shard's, whose buffers are padded for the last reads. The
        // queries fill whole blocks, and `hits` has `places` for each of them and each slab.
        unsafe {
            search::launch_unchecked(
                &self.client,
                CubeCount::Static(slabs as u32, blocks as u32, 1),
                CubeDim::new_1d(SLAB as u32),
                self.run.vector_words(),
                whole(&shard.codes, 4),
                whole(&shard.scales, 4),
                whole(&self.points, 4),
                whole(&queries, 4),
                whole(&hits, 4),
                shard.count,
                dim / SEGMENT,
                places,
                self.run,
            );
        }
        Ok(bytemuck::pod_collect_to_vec(&self.client.read_one(hits)?))
    }
}
