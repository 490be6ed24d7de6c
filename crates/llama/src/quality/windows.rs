//! The stretches of text that a format is scored on.

use crate::Error;
use turboquant_core::SplitMix64;

/// Tokens that stay together when a text is scrambled. The model still knows the words, but not what
/// comes after a run.
const RUN_TOKENS: usize = 4;
/// The second half of a recall window repeats the first in so many blocks, in another order.
const BLOCKS: usize = 8;

/// Stretches of a text, of one length, that do not overlap.
#[derive(Clone, Debug)]
pub struct Windows<'a> {
    stretches: Vec<&'a [u32]>,
    start: Vec<u32>,
    is_recall: bool,
}

impl<'a> Windows<'a> {
    /// `count` windows of `context` tokens, spread evenly over the text.
    ///
    /// # Errors
    /// If the text does not hold them, or they would have nothing to score.
    pub fn spread(tokens: &'a [u32], context: usize, count: usize) -> Result<Self, Error> {
        Self::spread_with_others(tokens, context, count, 0).map(|[windows, _]| windows)
    }

    /// The same windows, and `others` more from the rest of the text.
    ///
    /// # Errors
    /// The same.
    pub fn spread_with_others(
        tokens: &'a [u32],
        context: usize,
        count: usize,
        others: usize,
    ) -> Result<[Self; 2], Error> {
        if context < 2 || count == 0 {
            return Err(Error::NoTokens);
        }
        let mut left: Vec<&[u32]> = tokens.chunks_exact(context).collect();
        let windows = count.saturating_add(others);
        if left.len() < windows {
            return Err(Error::TextTooShort { windows, context, given: tokens.len() });
        }
        Ok([count, others].map(|count| {
            let all = left.len();
            let places = (0..count).rev().map(|index| (2 * index + 1) * all / (2 * count));
            let mut stretches: Vec<_> = places.map(|place| left.remove(place)).collect();
            stretches.reverse();
            Self { stretches, start: Vec::new(), is_recall: false }
        }))
    }

    /// With these in place of each one's first tokens. Give it the
    /// [tokenizer's](crate::Tokenizer::start_tokens): a model that was trained on a BOS predicts badly
    /// without one.
    #[must_use]
    pub fn starting_with(self, tokens: &[u32]) -> Self {
        Self { start: tokens.to_vec(), ..self }
    }

    /// Windows whose second half can be predicted only from their first. That is this one's first half,
    /// scrambled in runs of four tokens, and the second half repeats it in shuffled blocks.
    #[must_use]
    pub fn for_recall(&self) -> Self {
        Self { is_recall: true, ..self.clone() }
    }

    /// The stretches of the text that they are made from.
    pub fn tokens(&self) -> &[&'a [u32]] {
        &self.stretches
    }

    /// The tokens that the model is given.
    pub fn iter(&self) -> impl Iterator<Item = Vec<u32>> {
        self.stretches.iter().zip(0..).map(|(stretch, seed)| {
            let mut tokens = if self.is_recall { recall(stretch, seed) } else { stretch.to_vec() };
            let unscored = &mut tokens[..stretch.len().div_ceil(2)];
            unscored.iter_mut().zip(&self.start).for_each(|(token, &start)| *token = start);
            tokens
        })
    }
}

fn recall(stretch: &[u32], seed: u64) -> Vec<u32> {
    let mut random = SplitMix64::new(seed);
    let mut shuffled = |tokens: &[u32], together: usize| {
        let mut pieces: Vec<&[u32]> = tokens.chunks(together).collect();
        random.shuffle(&mut pieces);
        pieces.concat()
    };
    let first = shuffled(&stretch[..stretch.len().div_ceil(2)], RUN_TOKENS);
    let second = shuffled(&first, first.len().div_ceil(BLOCKS));
    [&first[..], &second[..stretch.len() / 2]].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recall_window_repeats_its_scrambled_first_half_in_another_order() {
        let text: Vec<u32> = (0..256).collect();
        let window = Windows::spread(&text, 256, 1).unwrap().for_recall().iter().next().unwrap();
        let (first, second) = window.split_at(128);
        let sorted = |tokens: &[u32]| std::collections::BTreeSet::from_iter(tokens.to_vec());
        assert_eq!([sorted(first), sorted(second)], [sorted(&text[..128]), sorted(&text[..128])]);
        assert!(first != &text[..128] && first != second);
        assert!(second.chunks(16).all(|block| first.chunks(16).any(|own| own == block)));
    }

    #[test]
    fn every_window_starts_with_the_start_tokens() {
        let text: Vec<u32> = (1..=27).collect();
        let windows = Windows::spread(&text, 9, 3).unwrap().starting_with(&[0]);
        assert_eq!(windows.iter().nth(1).unwrap(), [0, 11, 12, 13, 14, 15, 16, 17, 18]);
        assert!(windows.for_recall().iter().all(|window| window[0] == 0 && window.len() == 9));
    }
}
