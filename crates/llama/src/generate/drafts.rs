//! Walking down a tree of drafts for as long as the model agrees with it.

use super::lookup::Tree;
use super::on_host;
use crate::{Error, Stepper};
use burn_turboquant::{KvPool, SequenceId};

/// How a generator's drafts have fared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Acceptance {
    /// Passes of the model.
    pub steps: usize,
    /// Tokens that were guessed.
    pub drafted: usize,
    /// Those that the model chose too. Each saved a pass.
    pub accepted: usize,
}

/// A tree that has been run, and of which nothing is kept yet.
struct Walk {
    tree: Tree,
    /// `[drafts, vocab_size]`.
    logits: Vec<f32>,
    /// The last draft that was right, and how many lead up to it and it.
    node: usize,
    length: usize,
}

pub(super) struct Drafter {
    /// Up to the token that the model has yet to run.
    pub text: Vec<u32>,
    pub acceptance: Acceptance,
    walk: Option<Walk>,
}

impl Drafter {
    pub fn new(text: Vec<u32>) -> Self {
        Self { text, acceptance: Acceptance::default(), walk: None }
    }

    /// Of the sequence's `next` token. It runs the model only if that was not among the drafts.
    pub fn logits_after(
        &mut self,
        next: u32,
        stepper: &mut Stepper,
        pool: &mut KvPool,
        sequence: SequenceId,
        max_context: usize,
    ) -> Result<&[f32], Error> {
        let child = self.walk.as_ref().and_then(|walk| walk.tree.child(walk.node, next));
        let walk = match child.and_then(|node| Some((node, self.walk.take()?))) {
            Some((node, walk)) => {
                self.acceptance.accepted += 1;
                Walk { node, length: walk.length + 1, ..walk }
            }
            None => {
                self.keep(pool, sequence)?;
                if self.text.last() != Some(&next) {
                    self.text.push(next);
                }
                let room = max_context.saturating_sub(pool.len(sequence)?);
                let tree = Tree::of(&self.text, room, !pool.is_opening_a_page(sequence)?);
                // A plain step has fewer launches, and nothing to keep.
                let logits = match &tree.tokens[..] {
                    [_] => stepper.step(pool, &[(sequence, &tree.tokens)])?,
                    _ => stepper.draft(pool, &[(sequence, &tree.tokens, &tree.parents)])?,
                };
                self.acceptance.steps += 1;
                self.acceptance.drafted += tree.tokens.len() - 1;
                let length = usize::from(tree.tokens.len() > 1);
                Walk { tree, logits: on_host(logits)?, node: 0, length }
            }
        };
        let Walk { tree, logits, node, .. } = self.walk.insert(walk);
        let vocab_size = logits.len() / tree.tokens.len();
        Ok(&logits[*node * vocab_size..][..vocab_size])
    }

    /// Tokens that the sequence has in effect, but not yet in the pool.
    pub fn unkept(&self) -> usize {
        self.walk.as_ref().map_or(0, |walk| walk.length)
    }

    pub fn keep(&mut self, pool: &mut KvPool, sequence: SequenceId) -> Result<(), Error> {
        let walk = self.walk.take().filter(|walk| walk.length > 0);
        Ok(walk.map_or(Ok(()), |walk| pool.keep(&[(sequence, walk.node)]))?)
    }
}
