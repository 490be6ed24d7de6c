//! The samples that protected keys are coded by, and taking a sequence's balance from them.

use super::{Buffers, Chunk, Engine, Originals, exact_start, row_start};
use crate::protection::{self, Channel};
use crate::{Element, Side};

impl<E: Element> Originals<'_, E> {
    /// Of the 16 keys from `start`.
    pub(super) fn key_channels(&self, stream: usize, start: usize) -> Vec<Channel> {
        Channel::all(std::array::from_fn(|token| self.get(Side::Keys, stream, start + token)))
    }

    /// Of those tokens' queries. A token that had none counts as zero.
    pub(super) fn query_channels(&self, stream: usize, start: usize) -> Vec<Channel> {
        let (layout, dim) = (self.layout, self.layout.keys().dim);
        let zeros = vec![E::zeroed(); dim];
        let sample = |position: usize| match position.checked_sub(self.length(stream)) {
            Some(token) => self.chunk.sample(layout, stream, token, position).unwrap_or(&zeros),
            None => {
                let slot = exact_start(layout, self.sequences, stream, position);
                &self.exact[slot + layout.sample_start()..][..dim]
            }
        };
        Channel::all(std::array::from_fn(|token| sample(start + token)))
    }

    /// A factor for each padded channel; all 1 if the keys are not protected.
    pub(super) fn balance(&self, stream: usize) -> Vec<f32> {
        let (layout, part) = (self.layout, self.layout.keys());
        let mut factors = vec![1.0; part.padded_dim];
        if layout.format().protects_keys() {
            let stored = &self.row(stream)[layout.balance_start()..][..part.dim];
            factors.iter_mut().zip(stored).for_each(|(to, factor)| *to = factor.widen());
        }
        factors
    }

    /// The first position whose key has codes of its own.
    pub(super) fn anchor(&self, stream: usize) -> usize {
        match self.layout.format().protects_keys() {
            true => protection::read_anchor(&self.row(stream)[self.layout.anchor_start()..]),
            false => 0,
        }
    }

    fn row(&self, stream: usize) -> &[E] {
        &self.exact[row_start(self.layout, self.sequences, stream)..]
    }

    fn repeats_next(&self, stream: usize, position: usize) -> bool {
        let [own, next] = [0, 1].map(|step| self.get(Side::Keys, stream, position + step));
        let is_same = |(own, next): (&E, &E)| own.widen() == next.widen();
        own.iter().zip(next).all(is_same)
            && own.iter().all(|own| protection::is_usable(own.widen()))
    }
}

impl Engine {
    /// Gives a balance to each stream that has none yet, if `chunk` lets it code a key that differs from the
    /// next. Until then its keys are their pages' offsets, which no balance changes.
    pub(super) fn take_balances<E: Element>(&self, cache: &mut Buffers<E>, chunk: Chunk<E>) {
        let (layout, format) = (&self.layout, self.layout.format());
        for (stream, stored) in self.lengths(cache.sequences).enumerate() {
            let originals = Originals::of(layout, cache, chunk);
            let [first, end] =
                [0, chunk.tokens].map(|added| format.coded_positions(stored + added).end);
            if first > format.sink_tokens() && originals.anchor(stream) < first {
                continue;
            }
            let anchor = (first..end).find(|&position| !originals.repeats_next(stream, position));
            let balance = anchor.map(|start| {
                let keys = originals.key_channels(stream, start);
                protection::balance(
                    &keys,
                    &originals.query_channels(stream, start),
                    layout.page_tokens(),
                )
            });
            let row = &mut cache.exact
                [row_start(layout, cache.sequences, stream) + layout.balance_start()..];
            protection::write_balance(
                row,
                layout.keys().dim,
                balance.as_deref(),
                anchor.unwrap_or(end),
            );
        }
    }

    /// Gives each sequence's last token the last of `queries`, which have so many `tokens`, as if it had been
    /// appended with them.
    pub fn keep_queries<E: Element>(&self, cache: &mut Buffers<E>, queries: &[E], tokens: usize) {
        let (layout, dim) = (&self.layout, self.layout.keys().dim);
        let group = queries.len() / (self.streams(cache) * tokens * layout.query_dim());
        let lengths =
            self.lengths(cache.sequences).enumerate().filter(|_| layout.format().protects_keys());
        for (stream, position) in
            lengths.filter_map(|(stream, length)| Some((stream, length.checked_sub(1)?)))
        {
            let last = (stream * group + position % group + 1) * tokens - 1;
            let slot =
                exact_start(layout, cache.sequences, stream, position) + layout.sample_start();
            let query = &queries[last * layout.query_dim() + layout.latent_dim()..][..dim];
            cache.exact[slot..][..dim].copy_from_slice(query);
        }
    }
}
