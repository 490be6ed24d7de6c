//! One step of a ragged batch: planned once, and run for each layer.

use super::KvPool;
use super::memory::Uploaded;
use crate::engine::Plan;
use crate::inputs::Expected;
use crate::ops::{Attention, Context, KvOps};
use crate::{Error, SequenceId};
use burn::backend::Dispatch;
use burn::tensor::Tensor;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use turboquant_core::QueryShape;

/// Neighbouring sequences that get as many tokens. They are one batch to the kernels.
struct Run {
    sequences: Vec<SequenceId>,
    tokens: usize,
    /// Of the step's sequences and tokens, those before it.
    first_sequence: usize,
    first_token: usize,
    /// By the layers' kind and their query heads per KV head.
    plans: HashMap<[usize; 2], Planned>,
}

struct Planned {
    uploaded: Uploaded,
    plan: Plan,
}

/// New tokens on their way into a [`KvPool`]. They count once every layer has run.
///
/// Dropping it before then takes them back. That is exact unless some layer has stored more than 16 for
/// a sequence, which is then as after a deep [rollback](KvPool::roll_back).
#[must_use]
pub struct Step<'a> {
    pool: &'a mut KvPool,
    added: Vec<(SequenceId, usize)>,
    /// Of each sequence, before it.
    lengths: Vec<usize>,
    runs: Vec<Run>,
    has_run: Vec<bool>,
}

impl<'a> Step<'a> {
    pub(super) fn begin(
        pool: &'a mut KvPool,
        added: &[(SequenceId, usize)],
    ) -> Result<Self, Error> {
        let lengths =
            added.iter().map(|&(sequence, _)| pool.len(sequence)).collect::<Result<_, _>>()?;
        let edits = pool.ledger.begin(added)?;
        pool.apply(&edits, |_| true);
        let (mut runs, mut first_sequence, mut first_token) = (Vec::new(), 0, 0);
        for run in added.chunk_by(|a, b| a.1 == b.1) {
            let (sequences, tokens) =
                (run.iter().map(|&(sequence, _)| sequence).collect(), run[0].1);
            runs.push(Run {
                sequences,
                tokens,
                first_sequence,
                first_token,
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
        Ok(joined(outputs.into_iter().map(|output| output.swap_dims(1, 2).flatten(0, 1)).collect()))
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
        Ok(joined(outputs.into_iter().map(padded).collect()))
    }

    /// Checks a layer's inputs, and gives each run its call.
    fn prepare(
        &mut self,
        layer: usize,
        [queries, keys, values]: &[Tensor<4>; 3],
        sequences: usize,
        tokens: usize,
    ) -> Result<Vec<(Context, Attention)>, Error> {
        let (pool, own) = (&*self.pool, self.pool.layer(layer)?);
        if self.has_run[layer] {
            return Err(Error::LayerDone { layer });
        }
        let layout = own.layer.settings.layout;
        let expected =
            Expected { device: &pool.device, shape: layout.shape(), batch: pool.batch(sequences) };
        expected.chunk_of(keys, values, tokens)?;
        let shape = expected.queries(queries, Some(tokens))?;

        let call = |run: &mut Run| {
            let (batch, shape) =
                (pool.batch(run.sequences.len()), QueryShape { tokens: run.tokens, ..shape });
            let lengths = &self.lengths[run.first_sequence..][..batch.sequences];
            let workload = |length: &usize| own.layer.workload(batch, length + shape.tokens, shape);
            let longest = workload(lengths.iter().max().expect("a run has sequences"))?;
            let planned = match run.plans.entry([own.kind, shape.group]) {
                Entry::Occupied(planned) => planned.into_mut(),
                Entry::Vacant(place) => {
                    let contexts = lengths.iter().map(|length| Ok(workload(length)?.context));
                    let plan = own
                        .layer
                        .engine
                        .plan(longest, &contexts.collect::<Result<Vec<_>, Error>>()?)?;
                    let listing = pool.ledger.listing(&run.sequences, own.group, run.tokens)?;
                    place.insert(Planned { uploaded: own.upload(listing), plan })
                }
            };
            Ok((own.context(&planned.uploaded), own.layer.attention(longest, planned.plan.clone())))
        };
        self.runs.iter_mut().map(call).collect()
    }

    /// `input` gives a run's queries, keys or values.
    fn run(
        &mut self,
        layer: usize,
        calls: Vec<(Context, Attention)>,
        input: impl Fn(&Run, usize) -> Tensor<4>,
    ) -> Vec<Tensor<4>> {
        let attend = |(run, (context, attention)): (&Run, (Context, Attention))| {
            let [queries, keys, values] = [0, 1, 2].map(|index| input(run, index).into_dispatch());
            Tensor::from_dispatch(self.pool.layers[layer].tensors.run(|buffers| {
                Dispatch::kv_forward(buffers, queries, keys, values, context, attention)
            }))
        };
        let outputs = self.runs.iter().zip(calls).map(attend).collect();
        self.has_run[layer] = true;
        if !self.has_run.contains(&false) {
            self.pool.ledger.commit(&self.added);
        }
        outputs
    }
}

/// `cat` would copy even a single one.
fn joined<const D: usize>(mut parts: Vec<Tensor<D>>) -> Tensor<D> {
    if parts.len() == 1 { parts.remove(0) } else { Tensor::cat(parts, 0) }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        if self.has_run.contains(&false) && !std::thread::panicking() {
            let edits = self.pool.ledger.abandon(&self.added, self.has_run.contains(&true));
            self.pool.apply(&edits, |layer| self.has_run[layer]);
        }
    }
}
