//! One step of a pool, from the room that it takes to the count of its tokens.

use crate::{BucketSize, Error, Request};
use std::ops::Range;
use turboquant_core::pool::{Edits, Ledger};
use turboquant_core::{Mask, Operation, Precision, SequenceId, StepSequence};

/// Tokens over all sequences and KV heads, up to which a step is light.
const LIGHT_TOKENS: usize = 1 << 17;

/// A step that has begun. It must be committed or abandoned.
#[derive(Debug)]
pub struct PoolStep {
    added: Vec<(SequenceId, usize)>,
    /// Of each sequence, before it.
    lengths: Vec<usize>,
    /// After how many of its tokens the prefix cache takes each sequence, if it does.
    checkpoints: Vec<Option<usize>>,
    masks: Vec<Mask>,
    /// Whether any has had spans, in any layer.
    had_spans: Vec<bool>,
}

/// A step is one pass over a layer, or two if the prefix cache takes a sequence in the middle of its tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// Each sequence's tokens, up to any checkpoint.
    First,
    /// Those after the checkpoints.
    Rest,
}

impl PoolStep {
    /// Makes room for so many more tokens in each sequence.
    pub fn begin(
        ledger: &mut Ledger,
        added: &[(SequenceId, usize)],
    ) -> Result<(Self, Edits), Error> {
        let length =
            |&(sequence, _): &(_, _)| ledger.progress(sequence).map(|progress| progress.length);
        let lengths = added.iter().map(length).collect::<Result<_, _>>()?;
        let edits = ledger.begin(added)?;
        let checkpoints = added
            .iter()
            .map(|&(sequence, tokens)| ledger.checkpoint_in(sequence, tokens))
            .collect();
        let (masks, had_spans) = (vec![Mask::Causal; added.len()], vec![false; added.len()]);
        Ok((Self { added: added.to_vec(), lengths, checkpoints, masks, had_spans }, edits))
    }

    /// Gives its `index`th sequence a mask, for the layers that run after this. Its tokens then go in one pass.
    pub fn set_mask(&mut self, index: usize, mask: Mask) {
        self.checkpoints[index].take_if(|_| mask != Mask::Causal);
        self.had_spans[index] |= matches!(mask, Mask::Spans(_));
        self.masks[index] = mask;
    }

    /// Those of its sequences.
    pub fn masks(&self) -> &[Mask] {
        &self.masks
    }

    /// Whether its tokens are trees of drafts, which it never counts.
    pub fn is_draft(&self) -> bool {
        matches!(self.masks[0], Mask::Tree(_))
    }

    /// That of a layer that attends with so many query heads for each KV head, and has a cache of its own.
    pub fn forward(&self, group: usize) -> Operation {
        if self.is_draft() { Operation::Draft { group } } else { Operation::Forward { group } }
    }

    /// Its sequences, and the tokens of each.
    pub fn added(&self) -> &[(SequenceId, usize)] {
        &self.added
    }

    /// The tokens of all together.
    pub fn tokens(&self) -> usize {
        self.added.iter().map(|&(_, tokens)| tokens).sum()
    }

    /// Those of the sequence that gets the most.
    pub fn most_tokens(&self) -> usize {
        self.added.iter().map(|&(_, tokens)| tokens).fold(0, usize::max)
    }

    /// Its bucket, if a graph can replay it, with tensors of so many `rows`.
    pub fn bucket(&self, rows: usize, kv_heads: usize) -> Option<BucketSize> {
        let most_tokens = self.most_tokens().next_power_of_two();
        let is_light = self.lengths.iter().sum::<usize>() * kv_heads <= LIGHT_TOKENS;
        let has_masks = self.masks.iter().any(|mask| *mask != Mask::Causal);
        (most_tokens <= self.forward(1).short_tokens() && self.checkpoints().next().is_none())
            .then_some(BucketSize {
                rows,
                most_tokens,
                is_light,
                has_masks,
                is_draft: self.is_draft(),
            })
    }

    /// Each new token's position in its sequence.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        let sequences = self.added.iter().zip(&self.lengths).zip(&self.masks);
        sequences.flat_map(|((&(_, added), &length), mask)| {
            (0..added).map(move |token| length + mask.depth(token))
        })
    }

    /// The sequences whose exact tokens the prefix cache wants after the first pass.
    pub fn checkpoints(&self) -> impl Iterator<Item = SequenceId> {
        self.added
            .iter()
            .zip(&self.checkpoints)
            .filter_map(|(&(sequence, _), checkpoint)| checkpoint.map(|_| sequence))
    }

    /// The sequences whose exact tokens have to be saved first, if the step may yet be abandoned.
    pub fn backups(&self, ledger: &Ledger) -> Vec<SequenceId> {
        let added =
            self.added.iter().filter(|&&(sequence, tokens)| ledger.needs_backup(sequence, tokens));
        added.filter(|_| !self.is_draft()).map(|&(sequence, _)| sequence).collect()
    }

    /// Those of an operation, in order.
    pub fn passes(&self, operation: Operation) -> &'static [Pass] {
        let has_rest = (0..self.added.len()).any(|index| !self.piece(index, Pass::Rest).is_empty());
        if has_rest && operation.appends() { &[Pass::First, Pass::Rest] } else { &[Pass::First] }
    }

    /// One pass, for the layers of a group of the ledger. Its tensors are left-padded to a `width`, or else have the
    /// tokens of one sequence after another.
    pub fn request(
        &self,
        ledger: &Ledger,
        group: usize,
        pass: Pass,
        width: Option<usize>,
        operation: Operation,
        precision: Precision,
    ) -> Result<Request, Error> {
        let (mut sequences, mut packed) = (Vec::new(), 0);
        for (index, &(sequence, tokens)) in self.added.iter().enumerate() {
            let first = width.map_or(packed, |width| width - tokens);
            let piece = if operation.appends() { self.piece(index, pass) } else { 0..tokens };
            let done = if operation.has_new_tokens() { piece.start } else { tokens };
            let own =
                ledger.in_step(sequence, group, done, first + piece.start..first + piece.end)?;
            let mask = if piece.is_empty() { Mask::Causal } else { self.masks[index].clone() };
            sequences.push(StepSequence { mask, ..own });
            packed += tokens;
        }
        Ok(Request { sequences, operation, precision })
    }

    /// Counts its tokens. Returns each sequence whose checkpoint is kept, with the slot that its exact tokens go to.
    pub fn commit(&self, ledger: &mut Ledger) -> Vec<(SequenceId, u32)> {
        let with_spans = self.added.iter().zip(&self.had_spans).filter(|(_, had)| **had);
        with_spans.for_each(|(&(sequence, _), _)| ledger.mark_inexact(sequence));
        ledger.commit(&self.added)
    }

    /// Takes them back. In any layer that `has_run`, the caller restores the [backups](Self::backups).
    pub fn abandon(&self, ledger: &mut Ledger, has_run: bool) {
        ledger.abandon(&self.added, has_run && !self.is_draft());
    }

    fn piece(&self, index: usize, pass: Pass) -> Range<usize> {
        let tokens = self.added[index].1;
        let cut = self.checkpoints[index].unwrap_or(tokens);
        if pass == Pass::First { 0..cut } else { cut..tokens }
    }
}
