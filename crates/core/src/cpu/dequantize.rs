//! A dense copy of the cache, for inspection.

use super::{Buffers, Chunk, Engine, Originals, exact_start};
use crate::codebook::unpack_bf16;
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
        let offset_words = if side == Side::Keys { layout.offset_words() } else { 0 };

        let mut output = vec![E::zeroed(); cache.lengths.len() * length * codec.part.dim];
        let scratch = || vec![0.0; codec.part.padded_dim];
        let vectors = output.par_chunks_exact_mut(codec.part.dim).enumerate();
        vectors.for_each_init(scratch, |decoded, (index, vector)| {
            let (stream, position) = (index / length, positions.start + index % length);
            let coded = layout.format().coded_positions(cache.lengths[stream] as usize);
            if !coded.contains(&position) {
                return vector.copy_from_slice(originals.get(side, stream, position));
            }
            let (block, row) =
                (self.block(cache, stream, position), position % layout.page_tokens());
            codec.decode(block, row, decoded);
            codec.unrotate(decoded);
            let mut scale = 0.0;
            codec.scales(block, row, std::slice::from_mut(&mut scale));
            let stored = &block[layout.offset_start()..][..offset_words];
            let mut offsets = stored.iter().copied().flat_map(unpack_bf16);
            for (to, value) in vector.iter_mut().zip(&*decoded) {
                *to = E::narrow(value * scale + offsets.next().unwrap_or(0.0));
            }
        });
        output
    }

    /// Puts what some coded positions decode to in their exact slots.
    pub fn refill<E: Element>(&self, cache: &mut Buffers<E>, positions: Range<usize>) {
        for part in Side::BOTH.map(|side| self.layout.side(side)) {
            let decoded = self.dequantize(cache, part.side, positions.clone());
            for (index, vector) in decoded.chunks_exact(part.dim).enumerate() {
                let (stream, position) =
                    (index / positions.len(), positions.start + index % positions.len());
                let start =
                    exact_start(&self.layout, cache.table, stream, position) + part.exact_start;
                cache.exact[start..][..part.dim].copy_from_slice(vector);
            }
        }
    }
}
