//! The format once more, in f64 and as plainly as `docs/reference/specification.md` states it.
//!
//! It shares only the tables, the generator and its matrices, and the rule for the balance with the
//! implementations. It has its own offsets, reads codes a bit at a time, and rotates by a dense matrix.

use crate::compare::Mismatch;
use crate::exact::{Scoring, attend_row};
use crate::oracle_codec::{Coded, OracleSide, bf16_halves};
use crate::oracle_protection::{Protection, Samples, check_header};
use crate::seen::Place;
use rayon::prelude::*;
use turboquant_core::{Codec, Format, HeadShape, Layout, Mask, Side};

/// Reads pools of one fused format and head shape.
pub struct Oracle {
    format: Format,
    kv_heads: usize,
    sides: [OracleSide; 2],
}

impl Oracle {
    /// Builds the dense rotations.
    pub fn new(format: Format, shape: HeadShape) -> Self {
        let keys = OracleSide::new(format, Side::Keys, shape.key_dim);
        let values = OracleSide::new(format, Side::Values, shape.value_dim);
        Self { format, kv_heads: shape.kv_heads, sides: [keys, values] }
    }

    /// Decodes one head of a sequence of `length` tokens that owns `pages` of `pool`. `original`
    /// gives the vector that was appended at a position, and `exact` is the head's row of exact tokens.
    pub fn read_head<'a>(
        &'a self,
        pool: &[u32],
        pages: &[u32],
        exact: &[f32],
        head: usize,
        length: usize,
        original: impl Fn(Side, usize) -> &'a [f32] + Sync + 'a,
    ) -> StoredHead<'a> {
        let tokens = self.format.page_tokens();
        let [keys, values] = &self.sides;
        let scales_start = tokens * (keys.row_words + values.row_words);
        let offset_words = if self.format.has_key_offsets() { keys.padded_dim / 2 } else { 0 };
        let has_scale = keys.codec != Codec::Fp8;
        let has_plane = [
            matches!(keys.codec, Codec::Qjl(_)) || self.format.protects_keys(),
            matches!(values.codec, Codec::Uniform(_)) && has_scale,
        ];
        let plane_start = |index: usize| {
            scales_start
                + tokens
                + has_plane[..index].iter().filter(|&&has| has).count() * tokens / 2
        };
        let direction_words = if self.format.protects_keys() { offset_words } else { 0 };
        let block_words = (plane_start(2) + offset_words + direction_words).div_ceil(32) * 32;
        let protection = self.format.protects_keys().then(|| Protection::read(exact, keys.dim));

        let read = |index: usize, position: usize| {
            let side = &self.sides[index];
            let block =
                &pool[(pages[position / tokens] as usize * self.kv_heads + head) * block_words..];
            let row = position % tokens;
            let [offset, direction] =
                [(0, offset_words), (offset_words, direction_words)].map(|(start, words)| {
                    let stored =
                        &block[plane_start(2) + start..][..if index == 0 { words } else { 0 }];
                    let mut vector: Vec<f64> =
                        stored.iter().copied().flat_map(bf16_halves).collect();
                    vector.resize(side.padded_dim, 0.0);
                    vector
                });
            let protection = protection.as_ref().filter(|_| index == 0);
            let balance =
                protection.map_or(vec![1.0; side.dim], |protection| protection.balance.clone());
            let codes =
                side.codes(&block[index * tokens * keys.row_words + row * side.row_words..]);
            let halves = bf16_halves(block[scales_start + row]);
            let scale = if side.codec == Codec::Fp8 { 1.0 } else { halves[index] };
            let second = match has_plane[index] {
                true => bf16_halves(block[plane_start(index) + row / 2])[row % 2],
                false => halves[0],
            };
            Coded {
                codes,
                scale,
                second,
                offset,
                direction,
                balance,
                is_protected: protection.is_some(),
            }
        };
        let positions =
            self.format.sink_tokens()..length.saturating_sub(self.format.window_tokens());
        let coded = [0, 1].map(|index| {
            positions
                .clone()
                .into_par_iter()
                .map(|position| read(index, position))
                .collect::<Vec<_>>()
        });
        let decoded = [0, 1].map(|index| {
            coded[index].par_iter().map(|coded| self.sides[index].decode(coded)).collect()
        });
        StoredHead { oracle: self, coded, decoded, protection, original: Box::new(original) }
    }
}

/// The tokens of one head of one sequence.
pub struct StoredHead<'a> {
    oracle: &'a Oracle,
    /// By side, then by position after the sinks.
    coded: [Vec<Coded>; 2],
    decoded: [Vec<Vec<f64>>; 2],
    protection: Option<Protection>,
    original: Box<dyn Fn(Side, usize) -> &'a [f32] + Sync + 'a>,
}

impl StoredHead<'_> {
    fn is_coded(&self, position: usize, visible: usize) -> bool {
        let format = self.oracle.format;
        position >= format.sink_tokens() && position + format.window_tokens() < visible
    }

    fn read(&self, side: Side, (position, is_coded): (usize, bool)) -> Vec<f64> {
        if is_coded {
            self.decoded[side as usize][position - self.oracle.format.sink_tokens()].clone()
        } else {
            (self.original)(side, position).iter().copied().map(f64::from).collect()
        }
    }

    /// A token as the query that sees `visible` tokens reads it.
    pub fn vector(&self, side: Side, position: usize, visible: usize) -> Vec<f64> {
        self.read(side, (position, self.is_coded(position, visible)))
    }

    /// Attention over the first `visible` tokens; zero if there are none.
    pub fn attend(&self, query: &[f32], visible: usize, scoring: impl Into<Scoring>) -> Vec<f64> {
        let seen = (0..visible).map(|position| (position, self.is_coded(position, visible)));
        self.attend_to(query, &seen.collect::<Vec<_>>(), scoring.into())
    }

    /// That of a `draft` of a `tree`, which follows so many tokens `before` it.
    pub fn attend_draft(
        &self,
        query: &[f32],
        layout: Layout,
        before: usize,
        tree: &Mask,
        draft: usize,
        scale: f32,
    ) -> Vec<f64> {
        let place = Place { before, tokens: draft + 1, token: draft, mask: tree, is_reread: false };
        self.attend_to(query, &place.seen(layout), scale.into())
    }

    /// The same over some positions, each through its codes or not. A query that is wider than a key meets the value first,
    /// as a latent.
    pub(crate) fn attend_to(
        &self,
        query: &[f32],
        seen: &[(usize, bool)],
        scoring: Scoring,
    ) -> Vec<f64> {
        let value = |index: usize| self.read(Side::Values, seen[index]);
        let key = |index: usize| {
            let key = self.read(Side::Keys, seen[index]);
            if query.len() > key.len() { [value(index), key].concat() } else { key }
        };
        attend_row(query, seen.len(), scoring, self.oracle.sides[1].dim, key, value)
    }

    /// Whether the balance and every header, field and code are what the originals call for. `sample` gives
    /// the query that a position keeps, if it had any.
    pub fn check_stored<'q>(
        &self,
        sample: impl Fn(usize) -> Option<&'q [f32]> + Sync,
    ) -> Result<(), Mismatch> {
        let (format, key) = (self.oracle.format, |position| (self.original)(Side::Keys, position));
        let (sinks, zeros) = (format.sink_tokens(), vec![0.0; self.oracle.sides[0].dim]);
        let samples = |start: usize| Samples {
            keys: std::array::from_fn(|token| key(start + token)),
            queries: std::array::from_fn(|token| sample(start + token).unwrap_or(&zeros)),
        };
        let mut anchor = 0;
        if let Some(protection) = self.protection.as_ref().filter(|_| !self.coded[0].is_empty()) {
            protection.check(sinks..sinks + self.coded[0].len(), format.page_tokens(), samples)?;
            anchor = protection.anchor;
        }
        for (index, side) in Side::BOTH.into_iter().enumerate() {
            let check = |(after_sinks, coded): (usize, &Coded)| {
                let position = sinks + after_sinks;
                let place = |mismatch: Mismatch| {
                    mismatch.at(format_args!("{side:?} at position {position}"))
                };
                let opens_page = after_sinks == 0 || position.is_multiple_of(format.page_tokens());
                let is_repeat = side == Side::Keys && position < anchor;
                if side == Side::Keys && format.has_key_offsets() && opens_page {
                    check_header(coded, &samples(position), is_repeat).map_err(place)?;
                }
                // A key before the anchor is its page's offset.
                let offset =
                    || coded.offset[..zeros.len()].iter().map(|&value| value as f32).collect();
                let repeated: Option<Vec<f32>> = is_repeat.then(offset);
                let original = repeated.as_deref().unwrap_or((self.original)(side, position));
                self.oracle.sides[index].check(coded, original).map_err(place)
            };
            self.coded[index]
                .par_iter()
                .enumerate()
                .map(check)
                .find_first(Result::is_err)
                .unwrap_or(Ok(()))?;
        }
        Ok(())
    }
}
