//! Appending: code the tokens that leave the window, then keep the new ones exact.

use super::codec::{mark_largest, write_channel_ranges};
use super::{Buffers, Chunk, Engine, Originals, exact_start, read_vector, widen_into};
use crate::cpu::simd::dot;
use crate::protection::{self, Channel, LEAST_ENERGY};
use crate::{Codec, Element, Side, SideLayout};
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
        if format.protects_keys() {
            self.take_balances(cache, chunk);
        }
        let mut spans = Vec::new();
        for (stream, length) in self.lengths(cache.sequences).enumerate() {
            let mut start = format.coded_positions(length).end;
            let end = format.coded_positions(length + chunk.tokens).end;
            while start < end {
                let stop = end.min((start + 1).next_multiple_of(page_tokens));
                let block = self.block_index(cache.sequences, stream, start);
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
        let originals = Originals { layout, exact: cache.exact, sequences: cache.sequences, chunk };
        work.into_par_iter()
            .with_min_len(TOKENS_PER_TASK.div_ceil(chunk.tokens.max(1)))
            .for_each(|(span, block)| self.encode_span(&originals, span, block));
    }

    fn encode_span<E: Element>(&self, originals: &Originals<E>, span: &Span, block: &mut [u32]) {
        let (layout, Span { stream, positions, .. }) = (&self.layout, span);
        let (balance, anchor) = (originals.balance(*stream), originals.anchor(*stream));
        let start = positions.start;
        if start.is_multiple_of(layout.page_tokens()) || start == layout.format().sink_tokens() {
            self.open_page(originals, span, (start >= anchor).then_some(&balance), block);
        }
        let offset = read_vector(block, layout.offset_start(), layout.offset_words());
        let mut direction = read_vector(block, layout.direction_start(), layout.direction_words());
        let gains: Vec<f32> = balance.iter().map(|factor| 1.0 / factor).collect();
        if layout.format().protects_keys() {
            direction.iter_mut().zip(&gains).for_each(|(channel, gain)| *channel *= gain);
            self.keys.rotate(&mut direction);
        }
        let energy = dot(&direction, &direction);

        let [mut key, mut error] = [(); 2].map(|()| vec![0.0; layout.keys().padded_dim]);
        let mut value = vec![0.0; layout.values().padded_dim];
        for position in positions.clone() {
            let row = position % layout.page_tokens();
            widen_into(originals.get(Side::Keys, *stream, position), &mut key);
            widen_into(originals.get(Side::Values, *stream, position), &mut value);
            for ((channel, offset), gain) in key.iter_mut().zip(&offset).zip(&gains) {
                *channel = if position < anchor { 0.0 } else { (*channel - offset) * gain };
            }
            self.keys.encode(&mut key, block, row);
            self.values.encode(&mut value, block, row);
            if layout.format().protects_keys() {
                self.keys.error(block, row, &key, &mut error);
                let along =
                    if energy > LEAST_ENERGY { dot(&error, &direction) / energy } else { 0.0 };
                self.keys.write_correction(block, row, along);
            }
        }
    }

    /// Writes what a block has once. There is no `balance` for a page that starts before the anchor.
    fn open_page<E: Element>(
        &self,
        originals: &Originals<E>,
        span: &Span,
        balance: Option<&Vec<f32>>,
        block: &mut [u32],
    ) {
        let (layout, stream, start) = (&self.layout, span.stream, span.positions.start);
        if layout.format().has_key_offsets() {
            let offset: Vec<f32> = match balance {
                Some(_) => {
                    originals.key_channels(stream, start).iter().map(Channel::mean).collect()
                }
                None => {
                    originals.get(Side::Keys, stream, start).iter().map(|key| key.widen()).collect()
                }
            };
            write_vector(&offset, &mut block[layout.offset_start()..][..layout.offset_words()]);
        }
        if layout.format().protects_keys() {
            let even = vec![1.0; layout.keys().dim];
            let queries = originals.query_channels(stream, start);
            let direction = protection::direction(&queries, balance.unwrap_or(&even));
            write_vector(
                &direction,
                &mut block[layout.direction_start()..][..layout.direction_words()],
            );
        }
        let offset = read_vector(block, layout.offset_start(), layout.offset_words());
        for part in
            [layout.keys(), layout.values()].into_iter().filter(|part| part.header_words() > 0)
        {
            let offset = if part.side == Side::Keys { &offset[..] } else { &[] };
            let header = &mut block[part.header_start..][..part.header_words()];
            if let Codec::Kivi(width) = part.codec {
                let page = start..(start + 1).next_multiple_of(layout.page_tokens());
                let channel = |channel| {
                    let residual = move |position| {
                        residual(originals.get(part.side, stream, position), offset, channel)
                    };
                    page.clone().map(residual)
                };
                write_channel_ranges(width, channel, header);
            } else {
                mark_largest(&energies(originals, stream, start, part, offset), header);
            }
        }
    }

    /// Keeps the ends of `chunk` exact.
    pub(super) fn commit<E: Element>(&self, cache: &mut Buffers<E>, chunk: Chunk<E>) {
        let (layout, format) = (&self.layout, self.layout.format());
        for (stream, start) in self.lengths(cache.sequences).enumerate() {
            let end = start + chunk.tokens;
            let ring_start = end.saturating_sub(format.ring_tokens()).max(start);
            for position in (start..format.sink_tokens().min(end)).chain(ring_start..end) {
                let slot =
                    &mut cache.exact[exact_start(layout, cache.sequences, stream, position)..];
                let token = stream * chunk.tokens + position - start;
                for (part, data) in [(layout.keys(), chunk.keys), (layout.values(), chunk.values)] {
                    slot[part.exact_start..][..part.dim]
                        .copy_from_slice(&data[token * part.dim..][..part.dim]);
                }
                let sample = &mut slot[layout.sample_start()..layout.slot_elements()];
                match chunk.sample(layout, stream, position - start, position) {
                    Some(query) => sample.copy_from_slice(&query[..sample.len()]),
                    None => sample.fill(E::zeroed()),
                }
            }
        }
    }
}

/// As bf16, with zeros for the padding.
fn write_vector(vector: &[f32], words: &mut [u32]) {
    words.fill(0);
    for (to, &value) in bytemuck::cast_slice_mut::<u32, bf16>(words).iter_mut().zip(vector) {
        *to = bf16::from_f32(value);
    }
}

/// A channel less its offset; zero in the padding.
fn residual<E: Element>(vector: &[E], offset: &[f32], channel: usize) -> f32 {
    vector.get(channel).map_or(0.0, |value| value.widen() - offset.get(channel).unwrap_or(&0.0))
}

/// Of each channel, over the samples of the page that opens at `start`.
fn energies<E: Element>(
    originals: &Originals<E>,
    stream: usize,
    start: usize,
    part: SideLayout,
    offset: &[f32],
) -> Vec<f32> {
    let mut sums = vec![0.0; part.padded_dim];
    for position in originals.layout.format().header_samples(start) {
        for (channel, sum) in sums.iter_mut().enumerate() {
            *sum += residual(originals.get(part.side, stream, position), offset, channel).powi(2);
        }
    }
    sums
}
