//! Appending: code the tokens that leave the window, then keep the new ones exact.

use super::codec::mark_largest;
use super::{Buffers, Chunk, Engine, Originals, exact_start, widen_into};
use crate::codebook::unpack_bf16;
use crate::{Element, Format, Side, SideLayout};
use half::bf16;
use rayon::prelude::*;
use std::ops::Range;

/// Under this many tokens, handing blocks to other threads costs more than coding them.
const TOKENS_PER_TASK: usize = 64;

/// Positions of one stream that lie in one page.
struct Span {
    block: usize,
    stream: usize,
    positions: Range<usize>,
}

impl Engine {
    /// Codes the tokens that `chunk` pushes out of the window.
    pub(super) fn encode<E: Element>(&self, cache: &mut Buffers<E>, chunk: Chunk<E>) {
        let (format, page_tokens) = (self.layout.format(), self.layout.page_tokens());
        let mut spans = Vec::new();
        for (stream, &length) in cache.lengths.iter().enumerate() {
            let mut start = format.coded_positions(length as usize).end;
            let end = format.coded_positions(length as usize + chunk.tokens).end;
            while start < end {
                let stop = end.min((start + 1).next_multiple_of(page_tokens));
                let block = self.block_index(cache.table, stream, start);
                spans.push(Span { block, stream, positions: start..stop });
                start = stop;
            }
        }

        // In the pool's order, each span can take its own block from what is left.
        spans.sort_unstable_by_key(|span| span.block);
        let mut blocks = cache.pool.chunks_exact_mut(self.layout.block_words());
        let mut next_block = 0;
        let work: Vec<(&Span, &mut [u32])> = spans
            .iter()
            .map(|span| {
                let block = blocks.nth(span.block - next_block).expect("the page is in the pool");
                next_block = span.block + 1;
                (span, block)
            })
            .collect();

        let layout = &self.layout;
        let originals = Originals {
            layout,
            exact: cache.exact,
            lengths: cache.lengths,
            table: cache.table,
            chunk,
        };
        work.into_par_iter()
            .with_min_len(TOKENS_PER_TASK.div_ceil(chunk.tokens.max(1)))
            .for_each(|(span, block)| self.encode_span(&originals, span, block));
    }

    fn encode_span<E: Element>(&self, originals: &Originals<E>, span: &Span, block: &mut [u32]) {
        let layout = &self.layout;
        let start = span.positions.start;
        let opens_page =
            start.is_multiple_of(layout.page_tokens()) || start == layout.format().sink_tokens();
        let offset_words = &mut block[layout.offset_start()..][..layout.offset_words()];
        if opens_page && !offset_words.is_empty() {
            write_offset(originals, span.stream, start, offset_words);
        }
        let offset: Vec<f32> = offset_words.iter().copied().flat_map(unpack_bf16).collect();
        for part in [layout.keys(), layout.values()] {
            if opens_page && part.mask_words() > 0 {
                let offset = if part.side == Side::Keys { &offset[..] } else { &[] };
                let mask = &mut block[part.mask_start..][..part.mask_words()];
                mark_largest(&energies(originals, span.stream, start, part, offset), mask);
            }
        }

        let mut key = vec![0.0; layout.keys().padded_dim];
        let mut value = vec![0.0; layout.values().padded_dim];
        for position in span.positions.clone() {
            let row = position % layout.page_tokens();
            widen_into(originals.get(Side::Keys, span.stream, position), &mut key);
            widen_into(originals.get(Side::Values, span.stream, position), &mut value);
            for (channel, offset) in key.iter_mut().zip(&offset) {
                *channel -= offset;
            }
            self.keys.encode(&mut key, block, row);
            self.values.encode(&mut value, block, row);
        }
    }

    /// Keeps the ends of `chunk` exact, and counts it.
    pub(super) fn commit<E: Element>(&self, cache: &mut Buffers<E>, chunk: Chunk<E>) {
        let (layout, format) = (&self.layout, self.layout.format());
        for (stream, length) in cache.lengths.iter_mut().enumerate() {
            let (start, end) = (*length as usize, *length as usize + chunk.tokens);
            let ring_start = end.saturating_sub(format.ring_tokens()).max(start);
            for position in (start..format.sink_tokens().min(end)).chain(ring_start..end) {
                let slot = &mut cache.exact[exact_start(layout, cache.table, stream, position)..];
                let token = stream * chunk.tokens + position - start;
                for (part, data) in [(layout.keys(), chunk.keys), (layout.values(), chunk.values)] {
                    slot[part.exact_start..][..part.dim]
                        .copy_from_slice(&data[token * part.dim..][..part.dim]);
                }
            }
            *length = end as u32;
        }
    }
}

fn write_offset<E: Element>(
    originals: &Originals<E>,
    stream: usize,
    start: usize,
    words: &mut [u32],
) {
    let mut sums = vec![0.0; 2 * words.len()];
    for position in start..start + Format::OFFSET_TOKENS {
        for (sum, channel) in sums.iter_mut().zip(originals.get(Side::Keys, stream, position)) {
            *sum += channel.widen();
        }
    }
    for (mean, sum) in bytemuck::cast_slice_mut::<u32, bf16>(words).iter_mut().zip(sums) {
        *mean = bf16::from_f32(sum / Format::OFFSET_TOKENS as f32);
    }
}

/// Of each channel, over the 16 tokens nearest the page's start that exist when `start` is coded.
fn energies<E: Element>(
    originals: &Originals<E>,
    stream: usize,
    start: usize,
    part: SideLayout,
    offset: &[f32],
) -> Vec<f32> {
    let format = originals.layout.format();
    let end = start + Format::OFFSET_TOKENS.min(format.window_tokens() + 1);
    let mut sums = vec![0.0; part.padded_dim];
    for position in end.saturating_sub(Format::OFFSET_TOKENS).max(format.sink_tokens())..end {
        for (channel, value) in originals.get(part.side, stream, position).iter().enumerate() {
            sums[channel] += (value.widen() - offset.get(channel).unwrap_or(&0.0)).powi(2);
        }
    }
    sums
}
