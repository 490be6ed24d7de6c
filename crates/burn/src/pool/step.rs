//! One step of a ragged batch: planned once, and run for each layer.

use super::KvPool;
use crate::engine::check_not_capturing;
use crate::inputs::batched;
use crate::ops::Call;
use crate::tensors::output_for;
use crate::{Error, SequenceId};
use burn::tensor::{Int, Tensor};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use turboquant_core::Operation;
use turboquant_runtime::{BucketSize, BucketStep, Pass, PoolStep, Request};

/// What one descriptor is for. All layers of a kind that are called alike share it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Use {
    kind: usize,
    operation: Operation,
    /// That of left-padded tensors.
    width: Option<usize>,
    pass: Pass,
}

/// The descriptors that a graph reads.
pub(super) type BucketSteps = HashMap<Use, BucketStep>;

/// A copy of a sequence's exact tokens in one layer.
struct Saved {
    sequence: SequenceId,
    layer: usize,
    words: Tensor<1, Int>,
}

/// New tokens on their way into a [`KvPool`]. They count once every layer has run. Dropping it before then
/// takes them back, as if they had never come, and [`finish`](Self::finish) says so.
#[must_use]
pub struct Step<'a> {
    pub(super) pool: &'a mut KvPool,
    pub(super) plan: PoolStep,
    rows: usize,
    descriptors: HashMap<Use, turboquant_runtime::Step>,
    /// While it is rehearsed for a graph, when it counts nothing.
    pub(super) rehearsal: Option<BucketSteps>,
    has_run: Vec<bool>,
    has_written: bool,
    is_counted: bool,
    /// What it has overwritten, in case it is dropped.
    backups: Vec<Saved>,
    checkpoints: Vec<Saved>,
}

impl<'a> Step<'a> {
    pub(super) fn begin(
        pool: &'a mut KvPool,
        added: &[(SequenceId, usize)],
    ) -> Result<Self, Error> {
        check_not_capturing(&pool.device)?;
        let (plan, edits) = PoolStep::begin(&mut pool.ledger, added)?;
        let step = Self {
            has_run: vec![false; pool.layers.len()],
            pool,
            rows: plan.tokens(),
            plan,
            descriptors: HashMap::new(),
            rehearsal: None,
            has_written: false,
            is_counted: false,
            backups: Vec::new(),
            checkpoints: Vec::new(),
        };
        step.pool.apply(&edits).map(|()| step)
    }

    /// Gives its packed tensors so many `rows`, of which those after its tokens are not read, and have zero as their
    /// output. A few sizes mean few kernels to tune, and few [graphs](crate::StepGraphs).
    ///
    /// # Errors
    /// If it has more tokens.
    pub fn pad_to(&mut self, rows: usize) -> Result<(), Error> {
        match self.plan.tokens() {
            tokens if tokens > rows => return Err(Error::Rows { tokens, rows }),
            _ => self.rows = rows,
        }
        Ok(())
    }

    /// The rows of its packed tensors.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Each row's position in its sequence, in the step's order. That of any padding is 0.
    pub fn positions(&self) -> Vec<usize> {
        self.plan.positions().chain(std::iter::repeat(0)).take(self.rows).collect()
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
        // A graph's later steps may have fewer tokens.
        let has_padding = self.rows > if self.rehearsal.is_some() { 1 } else { self.plan.tokens() };
        self.attend(layer, [queries, keys, values], None, has_padding)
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
        if self.rehearsal.is_some() {
            return Err(Error::Capture { reason: "a pool's graphs take packed tensors" });
        }
        let width = self.plan.most_tokens().max(keys.dims()[2]);
        let has_padding = width * self.plan.added().len() > self.plan.tokens();
        self.attend(layer, [queries, keys, values], Some(width), has_padding)
    }

    /// Only appends a layer's keys and values, as for an encoder's output that [`KvPool::attend`] then reads. They
    /// are `[tokens, heads, dim]`.
    ///
    /// # Errors
    /// Those of [`forward`](Self::forward).
    pub fn append(
        &mut self,
        layer: usize,
        keys: Tensor<3>,
        values: Tensor<3>,
    ) -> Result<(), Error> {
        self.check_chunk(layer, &keys, &values, None)?;
        let calls = self.calls(layer, Operation::Append, None)?;
        self.run(layer, calls, (), |pool, call, ()| {
            pool.layers[layer].tensors.append(call, None, keys.clone(), values.clone())
        });
        Ok(())
    }

    /// Ends it.
    ///
    /// # Errors
    /// If a layer has not run. Its tokens have then been taken back.
    pub fn finish(self) -> Result<(), Error> {
        self.check_all_have_run()
    }

    fn attend<const D: usize>(
        &mut self,
        layer: usize,
        inputs: [Tensor<D>; 3],
        width: Option<usize>,
        has_padding: bool,
    ) -> Result<Tensor<D>, Error> {
        let ([queries, keys, values], own) = (&inputs, self.pool.layer(layer)?);
        let (sequences, tokens) = self.check_chunk(layer, keys, values, width)?;
        let group = self.pool.expected(own, sequences).queries(queries, tokens)?;
        own.layer.check_heads(batched(&queries.dims()))?;
        let layout = own.layer.layout();
        let calls = self.calls(layer, Operation::Forward { group }, width)?;
        let output = output_for(queries, layout, has_padding);
        Ok(self.run(layer, calls, output, |pool, call, output| {
            pool.layers[layer].tensors.attend(call, inputs.clone(), output)
        }))
    }

    /// Returns the sequences and the tokens that the layer's tensors must have.
    fn check_chunk<const D: usize>(
        &self,
        layer: usize,
        keys: &Tensor<D>,
        values: &Tensor<D>,
        width: Option<usize>,
    ) -> Result<(usize, usize), Error> {
        let own = self.pool.layer(layer)?;
        if self.has_run[layer] {
            return Err(Error::LayerDone { layer });
        }
        let (sequences, tokens) =
            width.map_or((1, self.rows), |width| (self.plan.added().len(), width));
        self.pool.expected(own, sequences).chunk(keys, values, tokens).map(|()| (sequences, tokens))
    }

    /// One for each pass.
    fn calls(
        &mut self,
        layer: usize,
        operation: Operation,
        width: Option<usize>,
    ) -> Result<Vec<Call>, Error> {
        let size = self.rehearsal.as_ref().and_then(|_| self.bucket());
        let (pool, plan) = (&*self.pool, &self.plan);
        let own = &pool.layers[layer];
        let call = |&pass: &Pass| {
            let used = Use { kind: own.kind, operation, width, pass };
            let step = match (self.rehearsal.as_mut().zip(size), self.descriptors.entry(used)) {
                (Some((steps, size)), _) => match steps.entry(used) {
                    Entry::Occupied(known) => known.get().step(),
                    Entry::Vacant(entry) => entry
                        .insert(own.layer.engine.plan_in_bucket(request(pool, plan, used)?, size)?)
                        .step(),
                },
                (None, Entry::Occupied(known)) => known.get().clone(),
                (None, Entry::Vacant(entry)) => {
                    entry.insert(own.layer.engine.plan(request(pool, plan, used)?)?).clone()
                }
            };
            Ok(own.call(step))
        };
        plan.passes().iter().map(call).collect()
    }

    /// Runs a layer's passes, each of which hands `state` on, and counts the step after its last layer.
    fn run<T>(
        &mut self,
        layer: usize,
        calls: Vec<Call>,
        mut state: T,
        pass: impl Fn(&KvPool, Call, T) -> T,
    ) -> T {
        self.has_run[layer] = true;
        let is_last = !self.has_run.contains(&false);
        if !is_last && self.rehearsal.is_none() {
            self.back_up(layer);
        }
        self.has_written = true;
        for (index, call) in calls.into_iter().enumerate() {
            state = pass(self.pool, call, state);
            for sequence in self.plan.checkpoints().filter(|_| index == 0) {
                self.checkpoints.push(Saved {
                    sequence,
                    layer,
                    words: self.pool.save_slot(layer, sequence),
                });
            }
        }
        if is_last && self.rehearsal.is_none() {
            self.count();
        }
        state
    }

    fn back_up(&mut self, layer: usize) {
        for sequence in self.plan.backups(&self.pool.ledger) {
            self.backups.push(Saved {
                sequence,
                layer,
                words: self.pool.save_slot(layer, sequence),
            });
        }
    }

    pub(super) fn count(&mut self) {
        self.is_counted = true;
        for (sequence, slot) in self.plan.commit(&mut self.pool.ledger) {
            for saved in self.checkpoints.extract_if(.., |saved| saved.sequence == sequence) {
                self.pool.restore_slot(saved.layer, slot, saved.words);
            }
        }
    }
}

/// For its graphs.
impl Step<'_> {
    /// Its size, if a graph can hold it.
    pub(super) fn bucket(&self) -> Option<BucketSize> {
        let heads = self.pool.layers.iter().map(|own| own.layer.layout().kv_heads());
        self.plan.bucket(self.rows, heads.max()?)
    }

    pub(super) fn is_untouched(&self) -> bool {
        !self.has_run.contains(&true)
    }

    pub(super) fn check_all_have_run(&self) -> Result<(), Error> {
        self.has_run
            .iter()
            .position(|has_run| !has_run)
            .map_or(Ok(()), |layer| Err(Error::Unfinished { layer }))
    }

    /// A short step writes the same bytes however often it runs, so it is its own rehearsal.
    pub(super) fn start_rehearsing(&mut self) {
        (0..self.has_run.len()).for_each(|layer| self.back_up(layer));
        self.rehearsal = Some(BucketSteps::new());
    }

    pub(super) fn rewind(&mut self) {
        self.has_run.fill(false);
    }

    /// Makes the descriptors of an earlier step of its bucket into its own.
    pub(super) fn take_over(&self, steps: &mut BucketSteps) -> Result<(), Error> {
        for (&used, step) in steps {
            let own = self
                .pool
                .layers
                .iter()
                .find(|own| own.kind == used.kind)
                .expect("they are this pool's");
            own.layer.engine.replan(step, request(self.pool, &self.plan, used)?)?;
        }
        // Each waits for any other thread that last used it.
        self.pool.layers.iter().for_each(|own| own.tensors.read(|_| ()));
        Ok(())
    }
}

fn request(
    pool: &KvPool,
    plan: &PoolStep,
    Use { kind, operation, width, pass }: Use,
) -> Result<Request, Error> {
    let group =
        pool.layers.iter().find(|own| own.kind == kind).expect("each kind has a layer").group;
    Ok(plan.request(&pool.ledger, group, pass, width, operation, pool.precision)?)
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        if !self.is_counted && !std::thread::panicking() {
            self.plan.abandon(&mut self.pool.ledger, self.has_written);
            // The earliest copy goes back last.
            for Saved { sequence, layer, words } in self.backups.drain(..).rev() {
                let slot = self.pool.ledger.slot(sequence).expect("a step's sequences are open");
                self.pool.restore_slot(layer, slot, words);
            }
        }
    }
}
