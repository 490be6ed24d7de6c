//! The model over a shared pool: one pass for a ragged batch.

use super::Llama;
use crate::Error;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use burn_turboquant::{KvPool, SequenceId, Step, StepGraphs};

/// For each row of a step, its token and its position; and the rows that logits are wanted of.
type Inputs = (Tensor<2, Int>, Tensor<1>, Tensor<1, Int>);

/// A sequence, the tokens of its drafts, and their parents.
type Tree<'a> = (SequenceId, &'a [u32], &'a [Option<usize>]);

/// Which tokens of a step give logits.
#[derive(Clone, Copy)]
enum Wanted<'a> {
    Last,
    All,
    /// All, and they are drafts with these parents.
    Drafts(&'a [(SequenceId, &'a [Option<usize>])]),
}

/// A model's steps over a pool, in which decodes and drafts are replayed from graphs. [`Llama::stepper`] makes one.
///
/// The first step of each size records one, and no other thread may use the device meanwhile.
pub struct Stepper<'a> {
    model: &'a Llama,
    graphs: StepGraphs<'a, Inputs, Tensor<2>, Error>,
}

impl Stepper<'_> {
    /// As [`Llama::step`].
    ///
    /// # Errors
    /// The same.
    pub fn step(
        &mut self,
        pool: &mut KvPool,
        parts: &[(SequenceId, &[u32])],
    ) -> Result<Tensor<2>, Error> {
        self.model
            .run_step(pool, parts, Wanted::Last, |step, inputs| self.graphs.run(step, &inputs))
    }

    /// As [`Llama::step_all`].
    ///
    /// # Errors
    /// The same.
    pub fn step_all(
        &mut self,
        pool: &mut KvPool,
        parts: &[(SequenceId, &[u32])],
    ) -> Result<Tensor<2>, Error> {
        self.model.run_step(pool, parts, Wanted::All, |step, inputs| self.graphs.run(step, &inputs))
    }

    /// Runs a [tree of drafts](KvPool::draft) for each sequence, given as their tokens and their parents, and returns the logits
    /// after every draft. [`KvPool::keep`] then appends those that were right.
    ///
    /// # Errors
    /// The same, or if a tree is out of order, or has not one parent for each token.
    pub fn draft(&mut self, pool: &mut KvPool, trees: &[Tree]) -> Result<Tensor<2>, Error> {
        let (parts, parents): (Vec<_>, Vec<_>) = trees
            .iter()
            .map(|&(sequence, tokens, parents)| ((sequence, tokens), (sequence, parents)))
            .unzip();
        if trees.iter().any(|(_, tokens, parents)| tokens.len() != parents.len()) {
            return Err(Error::Unsupported {
                what: "a tree without one parent for each token".into(),
            });
        }
        let wanted = Wanted::Drafts(&parents);
        self.model.run_step(pool, &parts, wanted, |step, inputs| self.graphs.run(step, &inputs))
    }

    /// How many graphs it has recorded. The CPU has none.
    pub fn graphs(&self) -> usize {
        self.graphs.recorded()
    }
}

impl Llama {
    /// Runs the next tokens of each sequence in one pass, and returns the logits after each one's
    /// last, `[sequences, vocab_size]`.
    ///
    /// # Errors
    /// If they do not fit in the model's context or in the pool, or the pool is another model's.
    pub fn step(
        &self,
        pool: &mut KvPool,
        parts: &[(SequenceId, &[u32])],
    ) -> Result<Tensor<2>, Error> {
        self.run_step(pool, parts, Wanted::Last, |mut step, inputs| self.pass(&mut step, inputs))
    }

    /// The same with the logits after every token, `[tokens, vocab_size]`, as for verifying drafts.
    ///
    /// # Errors
    /// The same.
    pub fn step_all(
        &self,
        pool: &mut KvPool,
        parts: &[(SequenceId, &[u32])],
    ) -> Result<Tensor<2>, Error> {
        self.run_step(pool, parts, Wanted::All, |mut step, inputs| self.pass(&mut step, inputs))
    }

    /// The same steps under graphs, which on a GPU spares the host nearly all of a decode's launches.
    pub fn stepper(&self) -> Stepper<'_> {
        Stepper { model: self, graphs: StepGraphs::new(|step, inputs| self.pass(step, inputs)) }
    }

    fn run_step(
        &self,
        pool: &mut KvPool,
        parts: &[(SequenceId, &[u32])],
        wanted: Wanted,
        run: impl FnOnce(Step, Inputs) -> Result<Tensor<2>, Error>,
    ) -> Result<Tensor<2>, Error> {
        if pool.layers() != self.blocks.len() {
            return Err(Error::ForeignCache { expected: self.blocks.len(), given: pool.layers() });
        }
        let (mut tokens, mut ends, mut counts) = (Vec::new(), Vec::new(), Vec::new());
        for &(sequence, own) in parts {
            self.config.check_context(pool.len(sequence)? + own.len())?;
            tokens.extend(own);
            ends.push(tokens.len() as i32 - 1);
            counts.push((sequence, own.len()));
        }
        let trees = if let Wanted::Drafts(trees) = wanted { Some(trees) } else { None };
        let mut wanted = match wanted {
            Wanted::Last => ends,
            Wanted::All | Wanted::Drafts(_) => (0..tokens.len() as i32).collect(),
        };
        let (count, rows) = (wanted.len(), self.padded_rows(tokens.len()));
        tokens.resize(rows, 0);
        wanted.resize(self.padded_rows(count), 0);
        let tokens = self.tokens(&[tokens])?;

        let mut step = match trees {
            Some(trees) => pool.draft(trees)?,
            None => pool.step(&counts)?,
        };
        step.pad_to(rows)?;
        let positions = step.positions().into_iter().map(|position| position as f32).collect();
        let positions =
            Tensor::from_data(TensorData::new(positions, [rows]), (&self.device, DType::F32));
        Ok(run(step, (tokens, positions, Tensor::from_data(&wanted[..], &self.device)))?
            .narrow(0, 0, count))
    }

    fn pass(
        &self,
        step: &mut Step,
        (tokens, positions, wanted): Inputs,
    ) -> Result<Tensor<2>, Error> {
        let (mut hidden, angles) =
            (self.embed(tokens), self.rotary.angles_at(positions, self.dtype()));
        for (layer, block) in self.blocks.iter().enumerate() {
            hidden = block.forward(hidden, &angles, |[queries, keys, values]| {
                Ok(step.forward(layer, queries, keys, values)?)
            })?;
        }
        Ok(self.head.normed(hidden.select(0, wanted), &self.norm))
    }

    /// On a GPU each size of step has a graph, and burn tunes its products for it, which takes seconds. So steps are
    /// padded to a few. Up to 64 rows the time is that of reading the weights anyway.
    pub(crate) fn padded_rows(&self, rows: usize) -> usize {
        match rows {
            _ if self.device == Device::flex() => rows,
            0 | 1 => rows,
            2..=64 => rows.next_power_of_two().max(8),
            _ => rows.next_multiple_of(128),
        }
    }
}
