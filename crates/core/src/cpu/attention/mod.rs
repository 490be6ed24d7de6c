//! Attention over the codes, a tile at a time, and then over the exact tokens.

mod code_pass;
mod pairs;

use super::simd::{self, ROWS};
use super::{Buffers, Chunk, Engine, Originals, widen_into};
use crate::{
    Element, Masking, NO_LOGIT, QueryShape, Seen, Side, Sight, SparseValues, StepSequence,
};
use code_pass::CodePass;
use pulp::Arch;
use rayon::prelude::*;
use std::ops::Range;

/// Tokens decoded at a time. They stay in the first-level cache, and never span two pages.
const TILE: usize = 32;
/// Query rows that share the decoding of a tile.
const ROWS_PER_TASK: usize = 64;
/// Tokens per task. It is fixed so that the result does not depend on the number of threads.
const TOKENS_PER_TASK: usize = 2048;

/// The queries of every sequence.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Queries<'a, E> {
    /// `[sequences, kv_heads × group, tokens, query_dim]`.
    pub data: &'a [E],
    /// Their number, and what they see.
    pub shape: QueryShape,
    /// The factor on each logit.
    pub scale: f32,
    /// Whether values of next to no weight are skipped.
    pub sparse_values: Option<SparseValues>,
    /// Each logit `x` becomes `cap × tanh(x / cap)`.
    pub soft_cap: Option<f32>,
    /// For each query head, the logit of one more token, whose value is zero.
    pub sink_logits: Option<&'a [f32]>,
}

/// The result of attention.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attended<E> {
    /// `[sequences, heads, tokens, value_dim]`.
    pub output: Vec<E>,
    /// Of each query's logits, `[sequences, heads, tokens]`.
    pub log_sum_exp: Vec<f32>,
}

impl<E: Element> Attended<E> {
    /// Adds the same queries' attention over other tokens.
    pub fn merge(&mut self, output: &[E], log_sum_exp: &[f32]) {
        let dim = output.len() / log_sum_exp.len();
        let rows = self.output.chunks_exact_mut(dim).zip(output.chunks_exact(dim));
        for ((own, other), (sum, &other_sum)) in
            rows.zip(self.log_sum_exp.iter_mut().zip(log_sum_exp))
        {
            let largest = sum.max(other_sum);
            let [weight, other_weight] = [*sum, other_sum].map(|sum| (sum - largest).exp());
            let total = weight + other_weight;
            for (own, other) in own.iter_mut().zip(other) {
                *own = E::narrow((own.widen() * weight + other.widen() * other_weight) / total);
            }
            *sum = largest + total.ln();
        }
    }
}

impl<'a, E> Queries<'a, E> {
    /// Queries that skip nothing.
    pub fn new(data: &'a [E], shape: QueryShape, scale: f32) -> Self {
        Self { data, shape, scale, sparse_values: None, soft_cap: None, sink_logits: None }
    }
}

/// Up to [`ROWS_PER_TASK`] query rows of one stream, followed by zero rows up to whole [`ROWS`].
struct RowBlock {
    stream: usize,
    /// Scaled queries in the model's basis, for offsets, directions and exact keys.
    plain: Vec<f32>,
    rotated: Vec<f32>,
    /// The same two of the channels that meet a latent, or none.
    plain_latent: Vec<f32>,
    rotated_latent: Vec<f32>,
    seen: Vec<Seen>,
    /// Where each row's softmax starts: no higher than its largest logit.
    floors: Vec<f32>,
    /// How far under its row's reference a logit has no weight worth a value.
    negligible: f32,
    soft_cap: Option<f32>,
}

impl RowBlock {
    fn capped(&self, logit: f32) -> f32 {
        self.soft_cap.map_or(logit, |cap| cap * (logit / cap).tanh())
    }

    /// It leaves that token in `key` and `value`.
    fn exact_logit<E: Element>(
        &self,
        originals: &Originals<E>,
        row: usize,
        position: usize,
        [key, value]: &mut [Vec<f32>; 2],
    ) -> f32 {
        widen_into(originals.get(Side::Keys, self.stream, position), key);
        widen_into(originals.get(Side::Values, self.stream, position), value);
        let latent = self.plain_latent.chunks_exact(value.len()).nth(row);
        let of_key = simd::dot(&self.plain[row * key.len()..][..key.len()], key);
        self.capped(latent.map_or(of_key, |query| of_key + simd::dot(query, value)))
    }
}

/// A softmax in progress, for each row of a block.
struct Partial {
    max: Vec<f32>,
    total: Vec<f32>,
    sums: Vec<f32>,
}

impl Partial {
    fn new(floors: &[f32], dim: usize) -> Self {
        let rows = floors.len();
        Self { max: floors.to_vec(), total: vec![0.0; rows], sums: vec![0.0; rows * dim] }
    }

    #[inline(always)]
    fn sums_of(&mut self, row: usize) -> &mut [f32] {
        let dim = self.sums.len() / self.max.len();
        &mut self.sums[row * dim..][..dim]
    }

    /// Makes a row's reference at least `logit`.
    #[inline(always)]
    fn raise(&mut self, row: usize, logit: f32) {
        if logit > self.max[row] {
            let factor = simd::exp(self.max[row] - logit);
            self.max[row] = logit;
            self.total[row] *= factor;
            self.sums_of(row).iter_mut().for_each(|sum| *sum *= factor);
        }
    }

    /// Adds to a row the weighted `values` of tokens whose weights sum to `total × e^logit`.
    fn add(&mut self, row: usize, logit: f32, total: f32, values: &[f32]) {
        self.raise(row, logit);
        let weight = simd::exp(logit - self.max[row]);
        self.total[row] += weight * total;
        for (sum, value) in self.sums_of(row).iter_mut().zip(values) {
            *sum += weight * value;
        }
    }
}

impl Engine {
    /// `chunk` is coded. Unless it `is_stored`, it is not yet committed.
    pub(super) fn attention<E: Element>(
        &self,
        cache: &Buffers<E>,
        chunk: Chunk<E>,
        queries: Queries<E>,
        is_stored: bool,
    ) -> Attended<E> {
        let originals = Originals::of(&self.layout, cache, chunk);
        let (shape, dim) = (queries.shape, self.values.part.dim);
        let blocks_per_stream = shape.rows().div_ceil(ROWS_PER_TASK);
        let rows_of = |task: usize| {
            let first = task % blocks_per_stream * ROWS_PER_TASK;
            first..shape.rows().min(first + ROWS_PER_TASK)
        };
        let results: Vec<Partial> = (0..self.streams(cache) * blocks_per_stream)
            .into_par_iter()
            .map(|task| {
                let stream = task / blocks_per_stream;
                let mut block =
                    self.row_block(&originals, queries, stream, rows_of(task), is_stored);
                if queries.sparse_values.is_some() {
                    self.start_at_sinks(&originals, &mut block);
                }
                let mut partial = self.attend_codes(cache.pool, cache.sequences, &block);
                self.attend_exact(&originals, &block, &mut partial);
                partial
            })
            .collect();

        let mut output = vec![E::zeroed(); self.streams(cache) * shape.rows() * dim];
        let mut log_sum_exp = vec![NO_LOGIT; self.streams(cache) * shape.rows()];
        for (task, mut partial) in results.into_iter().enumerate() {
            for (index, row) in rows_of(task).enumerate() {
                let place = tensor_row(shape, task / blocks_per_stream, row);
                if let Some(logits) = queries.sink_logits {
                    partial.add(index, logits[place / shape.tokens % logits.len()], 1.0, &[]);
                }
                let (start, total) = (place * dim, partial.total[index]);
                if total != 0.0 {
                    log_sum_exp[place] = partial.max[index] + total.ln();
                }
                let factor = if total == 0.0 { 0.0 } else { 1.0 / total };
                for (to, sum) in output[start..][..dim].iter_mut().zip(partial.sums_of(index)) {
                    *to = E::narrow(*sum * factor);
                }
            }
        }
        Attended { output, log_sum_exp }
    }

    fn row_block<E: Element>(
        &self,
        originals: &Originals<E>,
        queries: Queries<E>,
        stream: usize,
        rows: Range<usize>,
        is_stored: bool,
    ) -> RowBlock {
        let (layout, shape, part) = (&self.layout, queries.shape, self.keys.part);
        let (count, latent_dim) = (rows.len().next_multiple_of(ROWS), layout.latent_dim());
        let [mut plain, mut plain_latent] =
            [part.padded_dim, latent_dim].map(|dim| vec![0.0; count * dim]);
        let mut seen = vec![Seen::default(); count];
        let StepSequence { length, mask, .. } = &originals.sequences[stream / layout.kv_heads()];
        for (index, row) in rows.enumerate() {
            let dim = layout.query_dim();
            let (latent, query) =
                queries.data[tensor_row(shape, stream, row) * dim..][..dim].split_at(latent_dim);
            widen_into(query, &mut plain[index * part.padded_dim..][..part.padded_dim]);
            widen_into(latent, &mut plain_latent[index * latent_dim..][..latent_dim]);
            let (token, added) = (row / shape.group, originals.chunk.tokens);
            if added == shape.tokens && shape.masking == Masking::Causal {
                seen[index] =
                    layout.seen_by(*length, layout.sight(mask, *length, token, added, is_stored));
            } else if let Some(last) = shape.visible(token, length + added).checked_sub(1) {
                seen[index] = layout.seen_by(last, Sight::causal(0));
            }
        }
        plain.iter_mut().chain(&mut plain_latent).for_each(|value| *value *= queries.scale);
        let mut rotated_latent = plain_latent.clone();
        rotated_latent
            .chunks_exact_mut(self.values.part.padded_dim)
            .for_each(|query| self.values.rotate(query));
        let balance = originals.balance(stream);
        let mut rotated: Vec<f32> = plain
            .iter()
            .zip(balance.iter().cycle())
            .map(|(value, factor)| value * factor)
            .collect();
        rotated.chunks_exact_mut(part.padded_dim).for_each(|query| self.keys.rotate(query));
        let floors = vec![f32::MIN; count];
        let negligible =
            queries.sparse_values.map_or(f32::NEG_INFINITY, |sparse| sparse.threshold().ln());
        let soft_cap = queries.soft_cap;
        RowBlock {
            stream,
            plain,
            rotated,
            plain_latent,
            rotated_latent,
            seen,
            floors,
            negligible,
            soft_cap,
        }
    }

    /// The sinks often have a row's largest logits, so against them far more values are negligible.
    fn start_at_sinks<E: Element>(&self, originals: &Originals<E>, block: &mut RowBlock) {
        let (sinks, mut token) = (self.layout.format().sink_tokens(), self.token());
        for (row, seen) in block.seen.iter().enumerate() {
            for &position in seen.exact.iter().take_while(|&&position| position < sinks) {
                let logit = block.exact_logit(originals, row, position, &mut token);
                block.floors[row] = block.floors[row].max(logit);
            }
        }
    }

    /// Room for a key and a value.
    fn token(&self) -> [Vec<f32>; 2] {
        [&self.keys, &self.values].map(|codec| vec![0.0; codec.part.padded_dim])
    }

    /// The result is in the model's basis. It is not generic, so it is optimized with this crate whatever calls it.
    fn attend_codes(&self, pool: &[u32], sequences: &[StepSequence], block: &RowBlock) -> Partial {
        let (rows, dim) = (block.seen.len(), self.values.part.padded_dim);
        let coded = (block.seen.iter().map(|seen| seen.coded.clone()))
            .filter(|own| !own.is_empty())
            .reduce(|all, own| all.start.min(own.start)..all.end.max(own.end))
            .unwrap_or_default();
        let pass = |positions| {
            Arch::new().dispatch(CodePass { engine: self, pool, sequences, block, positions })
        };
        let mut merged = if rows == ROWS_PER_TASK || coded.len() <= TOKENS_PER_TASK {
            pass(coded)
        } else {
            let parts: Vec<Partial> = (coded.start / TOKENS_PER_TASK
                ..coded.end.div_ceil(TOKENS_PER_TASK))
                .into_par_iter()
                .map(|split| split * TOKENS_PER_TASK)
                .map(|start| pass(start.max(coded.start)..coded.end.min(start + TOKENS_PER_TASK)))
                .collect();
            let mut merged = Partial::new(&block.floors, dim);
            for part in parts {
                for (row, sums) in part.sums.chunks_exact(dim).enumerate() {
                    merged.add(row, part.max[row], part.total[row], sums);
                }
            }
            merged
        };
        merged.sums.chunks_exact_mut(dim).for_each(|sums| self.values.unrotate(sums));
        merged
    }

    fn attend_exact<E: Element>(
        &self,
        originals: &Originals<E>,
        block: &RowBlock,
        partial: &mut Partial,
    ) {
        let mut token = self.token();
        for (row, seen) in block.seen.iter().enumerate() {
            for &position in &seen.exact {
                let logit = block.exact_logit(originals, row, position, &mut token);
                partial.add(row, logit, 1.0, &token[Side::Values as usize]);
            }
        }
    }
}

/// Where a stream's query row lies in a `[sequences, heads, tokens]` tensor.
fn tensor_row(shape: QueryShape, stream: usize, row: usize) -> usize {
    (stream * shape.group + row % shape.group) * shape.tokens + row / shape.group
}
