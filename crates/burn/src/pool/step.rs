//! One step of a ragged batch: planned once, and run for each layer.

use super::KvPool;
use super::memory::Uploaded;
use crate::engine::Plan;
use crate::inputs::Expected;
use crate::ops::{Attention, Context, KvOps};
use crate::{Error, SequenceId};
use burn::backend::Dispatch;
use burn::tensor::{Int, Tensor};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use turboquant_core::QueryShape;

/// Neighbouring sequences that get as many tokens. They are one batch to the kernels.
struct Run {
    sequences: Vec<SequenceId>,
    tokens: usize,
    /// Of the step's sequences and tokens, those before it.
    first_sequence: usize,
    first_token: usize,
    /// After how many tokens the prefix cache takes its one sequence.
    checkpoint: Option<usize>,
    /// By the layers' kind, their query heads per KV head, and the piece's first token.
    plans: HashMap<[usize; 3], Planned>,
}

impl Run {
    /// Its tokens, in one piece or on either side of the checkpoint.
    fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let cut = self.checkpoint.unwrap_or(self.tokens);
        [0..cut, cut..self.tokens].into_iter().filter(|piece| !piece.is_empty())
    }
}

struct Planned {
    uploaded: Uploaded,
    plan: Plan,
}

/// The call of each piece of a run.
type Calls = Vec<(Context, Attention)>;

/// A copy of a sequence's exact tokens in one layer.
struct Saved {
    sequence: SequenceId,
    layer: usize,
    words: Tensor<1, Int>,
}

/// New tokens on their way into a [`KvPool`]. They count once every layer has run. Dropping it before then
/// takes them back, as if they had never come.
#[must_use]
pub struct Step<'a> {
    pool: &'a mut KvPool,
    added: Vec<(SequenceId, usize)>,
    /// Of each sequence, before it.
    lengths: Vec<usize>,
    runs: Vec<Run>,
    has_run: Vec<bool>,
    /// What it has overwritten, in case it is dropped.
    backups: Vec<Saved>,
    checkpoints: Vec<Saved>,
}

impl<'a> Step<'a> {
    pub(super) fn begin(
        pool: &'a mut KvPool,
        added: &[(SequenceId, usize)],
    ) -> Result<Self, Error> {
        let lengths =
            added.iter().map(|&(sequence, _)| pool.len(sequence)).collect::<Result<_, _>>()?;
        let edits = pool.ledger.begin(added)?;
        pool.apply(&edits);
        let checkpoint = |&(sequence, tokens): &(_, _)| pool.ledger.checkpoint_in(sequence, tokens);
        let (mut runs, mut first_sequence, mut first_token) = (Vec::new(), 0, 0);
        for run in added.chunk_by(|a, b| a.1 == b.1 && checkpoint(a).or(checkpoint(b)).is_none()) {
            let (sequences, tokens) =
                (run.iter().map(|&(sequence, _)| sequence).collect(), run[0].1);
            runs.push(Run {
                sequences,
                tokens,
                first_sequence,
                first_token,
                checkpoint: checkpoint(&run[0]),
                plans: HashMap::new(),
            });
            (first_sequence, first_token) =
                (first_sequence + run.len(), first_token + run.len() * tokens);
        }
        Ok(Self {
            has_run: vec![false; pool.layers.len()],
            pool,
            added: added.to_vec(),
            lengths,
            runs,
            backups: Vec::new(),
            checkpoints: Vec::new(),
        })
    }

    /// Each new token's position in its sequence, in the step's order.
    pub fn positions(&self) -> Vec<usize> {
        self.added
            .iter()
            .zip(&self.lengths)
            .flat_map(|(&(_, added), &length)| length..length + added)
            .collect()
    }

    /// Appends a layer's keys and values, and returns the causal attention of its queries. Tensors are
    /// `[tokens, heads, dim]`, with the tokens of one sequence after another.
    ///
    /// # Errors
    /// If a tensor has the wrong shape, dtype or device, or the layer is not there or has run.
    pub fn forward(
        &mut self,
        layer: usize,
        queries: Tensor<3>,
        keys: Tensor<3>,
        values: Tensor<3>,
    ) -> Result<Tensor<3>, Error> {
        let inputs = [queries, keys, values];
        let total = self.added.iter().map(|&(_, added)| added).sum();
        let calls = self.prepare(
            layer,
            &inputs.clone().map(|tensor| tensor.swap_dims(0, 1).unsqueeze()),
            1,
            total,
        )?;
        let outputs = self.run(layer, calls, |run, index| {
            let (sequences, [_, heads, dim]) = (run.sequences.len(), inputs[index].dims());
            let own = inputs[index].clone().narrow(0, run.first_token, sequences * run.tokens);
            own.reshape([sequences, run.tokens, heads, dim]).swap_dims(1, 2)
        });
        Ok(joined(outputs.into_iter().map(|output| output.swap_dims(1, 2).flatten(0, 1)), 0))
    }

    /// The same for a left-padded batch, `[sequences, heads, most tokens, dim]`. The padding is not read,
    /// and its outputs are zero.
    ///
    /// # Errors
    /// The same.
    pub fn forward_padded(
        &mut self,
        layer: usize,
        queries: Tensor<4>,
        keys: Tensor<4>,
        values: Tensor<4>,
    ) -> Result<Tensor<4>, Error> {
        let longest = self.runs.iter().map(|run| run.tokens).fold(keys.dims()[2], usize::max);
        let inputs = [queries, keys, values];
        let calls = self.prepare(layer, &inputs, self.added.len(), longest)?;
        let outputs = self.run(layer, calls, |run, index| {
            let own = inputs[index].clone().narrow(0, run.first_sequence, run.sequences.len());
            own.narrow(2, longest - run.tokens, run.tokens)
        });
        let padded = |output: Tensor<4>| match output.dims() {
            [sequences, heads, tokens, dim] if tokens < longest => {
                let padding = Tensor::zeros(
                    [sequences, heads, longest - tokens, dim],
                    (&output.device(), output.dtype()),
                );
                Tensor::cat(vec![padding, output], 2)
            }
            _ => output,
        };
        Ok(joined(outputs.into_iter().map(padded), 0))
    }

    /// Checks a layer's inputs, and gives each run its calls.
    fn prepare(
        &mut self,
        layer: usize,
        [queries, keys, values]: &[Tensor<4>; 3],
        sequences: usize,
        tokens: usize,
    ) -> Result<Vec<Calls>, Error> {
        let (pool, own) = (&*self.pool, self.pool.layer(layer)?);
        if self.has_run[layer] {
            return Err(Error::LayerDone { layer });
        }
        let layout = own.layer.settings.layout;
        let expected =
            Expected { device: &pool.device, shape: layout.shape(), batch: pool.batch(sequences) };
        expected.chunk_of(keys, values, tokens)?;
        let shape = expected.queries(queries, Some(tokens))?;

        let call = |run: &mut Run, piece: Range<usize>| {
            let (batch, shape) =
                (pool.batch(run.sequences.len()), QueryShape { tokens: piece.len(), ..shape });
            let lengths = &self.lengths[run.first_sequence..][..batch.sequences];
            let workload = |length: &usize| own.layer.workload(batch, length + piece.end, shape);
            let longest = workload(lengths.iter().max().expect("a run has sequences"))?;
            let planned = match run.plans.entry([own.kind, shape.group, piece.start]) {
                Entry::Occupied(planned) => planned.into_mut(),
                Entry::Vacant(place) => {
                    let contexts = lengths.iter().map(|length| Ok(workload(length)?.context));
                    let plan = own
                        .layer
                        .engine
                        .plan(longest, &contexts.collect::<Result<Vec<_>, Error>>()?)?;
                    let listing = pool.ledger.listing(&run.sequences, own.group, piece.clone())?;
                    place.insert(Planned { uploaded: own.upload(listing), plan })
                }
            };
            Ok((own.context(&planned.uploaded), own.layer.attention(longest, planned.plan.clone())))
        };
        self.runs
            .iter_mut()
            .map(|run| run.pieces().map(|piece| call(run, piece)).collect())
            .collect()
    }

    /// `input` gives a run's queries, keys or values.
    fn run(
        &mut self,
        layer: usize,
        calls: Vec<Calls>,
        input: impl Fn(&Run, usize) -> Tensor<4>,
    ) -> Vec<Tensor<4>> {
        self.has_run[layer] = true;
        let (pool, is_last) = (&*self.pool, !self.has_run.contains(&false));
        let save = |sequence| Saved { sequence, layer, words: pool.save_slot(layer, sequence) };
        for &(sequence, tokens) in &self.added {
            if !is_last && pool.ledger.needs_backup(sequence, tokens) {
                self.backups.push(save(sequence));
            }
        }

        let mut outputs = Vec::new();
        for (run, calls) in self.runs.iter().zip(calls) {
            let attend = |(piece, (context, attention)): (Range<usize>, _)| {
                let [queries, keys, values] = [0, 1, 2].map(|index| match input(run, index) {
                    whole if piece.len() == run.tokens => whole.into_dispatch(),
                    whole => whole.narrow(2, piece.start, piece.len()).into_dispatch(),
                });
                let output = pool.layers[layer].tensors.run(|buffers| {
                    Dispatch::kv_forward(buffers, queries, keys, values, context, attention)
                });
                if run.checkpoint == Some(piece.end) {
                    self.checkpoints.push(save(run.sequences[0]));
                }
                Tensor::from_dispatch(output)
            };
            outputs.push(joined(run.pieces().zip(calls).map(attend), 2));
        }
        if is_last {
            for (sequence, slot) in self.pool.ledger.commit(&self.added) {
                for saved in self.checkpoints.extract_if(.., |saved| saved.sequence == sequence) {
                    self.pool.restore_slot(saved.layer, slot, saved.words);
                }
            }
        }
        outputs
    }
}

/// `cat` would copy even a single one.
fn joined<const D: usize>(parts: impl Iterator<Item = Tensor<D>>, axis: usize) -> Tensor<D> {
    let mut parts: Vec<_> = parts.collect();
    if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(parts, axis) }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        if self.has_run.contains(&false) && !std::thread::panicking() {
            self.pool.ledger.abandon(&self.added, self.has_run.contains(&true));
            for Saved { sequence, layer, words } in self.backups.drain(..) {
                let slot = self.pool.ledger.slot(sequence).expect("a step's sequences are open");
                self.pool.restore_slot(layer, slot, words);
            }
        }
    }
}
