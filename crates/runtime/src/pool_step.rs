//! One step of a pool, from the room that it takes to the count of its tokens.

use crate::{BucketSize, Error, Request};
use std::ops::Range;
use turboquant_core::pool::{Edits, Ledger};
use turboquant_core::{Format, Operation, Precision, SequenceId};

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
        Ok((Self { added: added.to_vec(), lengths, checkpoints }, edits))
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
        (most_tokens <= Format::SPARE_TOKENS && self.checkpoints().next().is_none())
            .then_some(BucketSize { rows, most_tokens, is_light })
    }

    /// Each new token's position in its sequence.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.added
            .iter()
            .zip(&self.lengths)
            .flat_map(|(&(_, added), &length)| length..length + added)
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
        added.map(|&(sequence, _)| sequence).collect()
    }

    /// Its passes, in order.
    pub fn passes(&self) -> &'static [Pass] {
        let has_rest = (0..self.added.len()).any(|index| !self.piece(index, Pass::Rest).is_empty());
        if has_rest { &[Pass::First, Pass::Rest] } else { &[Pass::First] }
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
            let (first, piece) =
                (width.map_or(packed, |width| width - tokens), self.piece(index, pass));
            sequences.push(ledger.in_step(
                sequence,
                group,
                piece.start,
                first + piece.start..first + piece.end,
            )?);
            packed += tokens;
        }
        Ok(Request { sequences, operation, precision })
    }

    /// Counts its tokens. Returns each sequence whose checkpoint is kept, with the slot that its exact tokens go to.
    pub fn commit(&self, ledger: &mut Ledger) -> Vec<(SequenceId, u32)> {
        ledger.commit(&self.added)
    }

    /// Takes them back. In any layer that `has_run`, the caller restores the [backups](Self::backups).
    pub fn abandon(&self, ledger: &mut Ledger, has_run: bool) {
        ledger.abandon(&self.added, has_run);
    }

    fn piece(&self, index: usize, pass: Pass) -> Range<usize> {
        let tokens = self.added[index].1;
        let cut = self.checkpoints[index].unwrap_or(tokens);
        if pass == Pass::First { 0..cut } else { cut..tokens }
    }
}
