//! One block of query rows over a range of coded positions.

use super::pairs::{self, ByPair};
use super::{Partial, RowBlock, TILE};
use crate::StepSequence;
use crate::codebook::unpack_bf16;
use crate::cpu::Engine;
use crate::cpu::simd::{self, ROWS};
use pulp::{Simd, WithSimd};
use std::ops::Range;

/// With more rows than these, decoding a tile once for all of them is the less work.
const MOST_DIRECT_ROWS: usize = 2 * ROWS;

pub(super) struct CodePass<'a> {
    pub engine: &'a Engine,
    pub pool: &'a [u32],
    pub sequences: &'a [StepSequence],
    pub block: &'a RowBlock,
    pub positions: Range<usize>,
}

/// What [`ROWS`] rows have for reading pair codes directly.
struct Direct {
    queries: ByPair,
    sums: ByPair,
    /// The references that those sums are relative to. A row's own may have risen since.
    references: [f32; ROWS],
}

impl Direct {
    /// The factors that bring the sums to these references.
    #[inline(always)]
    fn catch_up(&mut self, references: &[f32]) -> [f32; ROWS] {
        std::array::from_fn(|row| {
            simd::exp(
                std::mem::replace(&mut self.references[row], references[row]) - references[row],
            )
        })
    }
}

impl WithSimd for CodePass<'_> {
    type Output = Partial;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Partial {
        let Self { engine, pool, sequences, block, positions } = self;
        let layout = &engine.layout;
        let (key_dim, value_dim) = (layout.keys().padded_dim, layout.values().padded_dim);
        let rows = block.seen.len();
        let mut partial = Partial::new(&block.floors, value_dim);
        let mut storage = Vec::new();
        let buffers = simd::aligned(&mut storage, (TILE + rows) * key_dim + TILE * value_dim);
        let (rotated, tiles) = buffers.split_at_mut(rows * key_dim);
        let (keys, values) = tiles.split_at_mut(TILE * key_dim);
        rotated.copy_from_slice(&block.rotated);
        // The page's offset and then its direction, and each group of rows' logits for the two.
        let mut header = vec![0.0; 2 * key_dim];
        let mut header_logits = vec![[[0.0; ROWS]; 2]; rows / ROWS];
        let is_direct = rows <= MOST_DIRECT_ROWS && pairs::suit::<S>();
        let mut direct: Vec<Direct> = (rotated.chunks_exact(ROWS * key_dim).filter(|_| is_direct))
            .map(|queries| Direct {
                queries: ByPair::of(queries),
                sums: ByPair::zeros(value_dim),
                references: [f32::MIN; ROWS],
            })
            .collect();

        let mut start = positions.start;
        while start < positions.end {
            let tokens = (TILE - start % TILE).min(positions.end - start);
            let words = engine.block(pool, sequences, block.stream, start);
            let first_row = start % layout.page_tokens();
            if first_row == 0 || start == positions.start {
                let stored = &words[layout.offset_start()..]
                    [..layout.offset_words() + layout.direction_words()];
                for (pair, &word) in header.as_chunks_mut::<2>().0.iter_mut().zip(stored) {
                    *pair = unpack_bf16(word);
                }
                for (logits, queries) in
                    header_logits.iter_mut().zip(block.plain.chunks(ROWS * key_dim))
                {
                    *logits = simd::dots(simd, queries, header.split_at(key_dim).into());
                }
            }
            let (mut key_scales, mut value_scales) = ([0.0; TILE], [0.0; TILE]);
            engine.keys.scales(words, first_row, &mut key_scales[..tokens]);
            engine.values.scales(words, first_row, &mut value_scales[..tokens]);
            let mut corrections = [0.0; TILE];
            for (row, correction) in (first_row..).zip(&mut corrections[..tokens]) {
                *correction = engine.keys.correction(words, row);
            }
            let [key_codes, value_codes] = [&engine.keys, &engine.values]
                .map(|codec| codec.pair_codes(words, first_row).filter(|_| is_direct));
            if key_codes.is_none() {
                engine.keys.decode(words, first_row, &mut keys[..tokens * key_dim]);
            }
            let mut has_values = layout.variant().is_latent;
            if has_values {
                engine.values.decode(words, first_row, &mut values[..tokens * value_dim]);
            }

            for (group, queries) in rotated.chunks_exact(ROWS * key_dim).enumerate() {
                let mut weights = match key_codes {
                    Some(codes) => direct[group].queries.dots(simd, codes, tokens),
                    None => dots(simd, queries, keys, tokens),
                };
                let [offsets, directions] = header_logits[group];
                for (row, logits) in weights.iter_mut().enumerate() {
                    for ((logit, scale), correction) in
                        logits.iter_mut().zip(key_scales).zip(corrections)
                    {
                        *logit = *logit * scale + correction * directions[row] + offsets[row];
                    }
                }
                if let Some(latent) = block.rotated_latent.chunks(ROWS * value_dim).nth(group) {
                    for (logits, dots) in weights.iter_mut().zip(dots(simd, latent, values, tokens))
                    {
                        for ((logit, dot), scale) in logits.iter_mut().zip(dots).zip(value_scales) {
                            *logit += dot * scale;
                        }
                    }
                }
                let mut needs_values = false;
                for (index, logits) in weights.iter_mut().enumerate() {
                    let row = group * ROWS + index;
                    let coded = &block.seen[row].coded;
                    let [behind, seen] =
                        [coded.start, coded.end].map(|edge| edge.saturating_sub(start).min(tokens));
                    if block.soft_cap.is_some() {
                        logits.iter_mut().for_each(|logit| *logit = block.capped(*logit));
                    }
                    logits[..behind].fill(f32::NEG_INFINITY);
                    logits[seen..].fill(f32::NEG_INFINITY);
                    let largest = simd::max(simd, logits);
                    let is_negligible = largest - partial.max[row] < block.negligible;
                    needs_values |= seen > behind && !is_negligible;
                    partial.raise(row, largest);
                    for logit in logits.iter_mut() {
                        *logit = simd::exp(*logit - partial.max[row]);
                    }
                    partial.total[row] += simd::sum(simd, logits);
                    for (weight, scale) in logits[..seen].iter_mut().zip(value_scales) {
                        *weight *= scale;
                    }
                }
                if !needs_values {
                    continue;
                }
                if let Some(codes) = value_codes {
                    let factors = direct[group].catch_up(&partial.max[group * ROWS..]);
                    direct[group].sums.accumulate(simd, factors, &weights, codes, tokens);
                    continue;
                }
                if !std::mem::replace(&mut has_values, true) {
                    engine.values.decode(words, first_row, &mut values[..tokens * value_dim]);
                }
                let sums = &mut partial.sums[group * ROWS * value_dim..][..ROWS * value_dim];
                simd::accumulate(simd, &weights, &values[..tokens * value_dim], sums);
            }
            start += tokens;
        }
        for (group, direct) in direct.iter_mut().enumerate() {
            let factors = direct.catch_up(&partial.max[group * ROWS..]);
            direct
                .sums
                .add_to(factors, &mut partial.sums[group * ROWS * value_dim..][..ROWS * value_dim]);
        }
        partial
    }
}

/// Of [`ROWS`] queries with so many decoded keys. After an odd token comes an earlier tile's key, which must be masked.
#[inline(always)]
fn dots<S: Simd>(simd: S, queries: &[f32], keys: &[f32], tokens: usize) -> [[f32; TILE]; ROWS] {
    let (mut dots, dim) = ([[0.0; TILE]; ROWS], queries.len() / ROWS);
    for (pair, both) in keys.chunks_exact(2 * dim).take(tokens.div_ceil(2)).enumerate() {
        let [first, second] = simd::dots(simd, queries, [&both[..dim], &both[dim..]]);
        for row in 0..ROWS {
            [dots[row][2 * pair], dots[row][2 * pair + 1]] = [first[row], second[row]];
        }
    }
    dots
}
