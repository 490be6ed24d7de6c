//! A dense copy of the cache, for inspection.

use super::{Buffers, Chunk, Engine, Originals, exact_start, read_vector};
use crate::{Element, Side};
use rayon::prelude::*;
use std::ops::Range;

impl Engine {
    /// One side of some positions that every sequence has, as its last query reads them.
    pub fn dequantize<E: Element>(
        &self,
        cache: &Buffers<E>,
        side: Side,
        positions: Range<usize>,
    ) -> Vec<E> {
        let (layout, codec) = (&self.layout, self.codec(side));
        let originals = Originals::of(layout, cache, Chunk::EMPTY);
        let length = positions.len();
        let balances: Vec<_> =
            (0..self.streams(cache)).map(|stream| originals.balance(stream)).collect();

        let mut output = vec![E::zeroed(); self.streams(cache) * length * codec.part.dim];
        let scratch = || vec![0.0; codec.part.padded_dim];
        let vectors = output.par_chunks_exact_mut(codec.part.dim).enumerate();
        vectors.for_each_init(scratch, |decoded, (index, vector)| {
            let (stream, position) = (index / length, positions.start + index % length);
            let coded = layout.format().coded_positions(originals.length(stream));
            if !coded.contains(&position) {
                return vector.copy_from_slice(originals.get(side, stream, position));
            }
            let (block, row) = (
                self.block(cache.pool, cache.sequences, stream, position),
                position % layout.page_tokens(),
            );
            codec.decode(block, row, decoded);
            codec.unrotate(decoded);
            let mut scale = 0.0;
            codec.scales(block, row, std::slice::from_mut(&mut scale));
            decoded.iter_mut().for_each(|value| *value *= scale);
            if side == Side::Keys {
                let correction = codec.correction(block, row);
                let direction =
                    read_vector(block, layout.direction_start(), layout.direction_words());
                for ((value, factor), along) in
                    decoded.iter_mut().zip(&balances[stream]).zip(direction)
                {
                    *value = *value * factor + correction * along;
                }
                let offset = read_vector(block, layout.offset_start(), layout.offset_words());
                decoded.iter_mut().zip(offset).for_each(|(value, offset)| *value += offset);
            }
            vector.iter_mut().zip(&*decoded).for_each(|(to, &value)| *to = E::narrow(value));
        });
        output
    }

    /// Puts what some coded positions decode to in their exact slots, with no queries.
    pub fn refill<E: Element>(&self, cache: &mut Buffers<E>, positions: Range<usize>) {
        for part in Side::BOTH.map(|side| self.layout.side(side)) {
            let decoded = self.dequantize(cache, part.side, positions.clone());
            for (index, vector) in decoded.chunks_exact(part.dim).enumerate() {
                let (stream, position) =
                    (index / positions.len(), positions.start + index % positions.len());
                let layout = &self.layout;
                let slot =
                    &mut cache.exact[exact_start(layout, cache.sequences, stream, position)..];
                slot[part.exact_start..][..part.dim].copy_from_slice(vector);
                slot[layout.sample_start()..layout.slot_elements()].fill(E::zeroed());
            }
        }
    }
}
