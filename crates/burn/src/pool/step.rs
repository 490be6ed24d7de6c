//! One step of a ragged batch: planned once, and run for each layer.

use super::KvPool;
use super::drafts::{Drafted, Drafts};
use crate::engine::check_not_capturing;
use crate::ops::Call;
use crate::tensors::{Guarded, output_for, sums_for};
use crate::{Error, PoolError, SequenceId};
use burn::tensor::{Int, Tensor};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use turboquant_core::{Mask, Operation};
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

/// A copy of a sequence's exact tokens in one cache.
struct Saved {
    sequence: SequenceId,
    cache: usize,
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
    pub(super) drafted: Drafted,
}

impl<'a> Step<'a> {
    pub(super) fn begin(
        pool: &'a mut KvPool,
        added: &[(SequenceId, usize)],
    ) -> Result<Self, Error> {
        check_not_capturing(&pool.device)?;
        let (plan, edits) = PoolStep::begin(&mut pool.ledger, added)?;
        pool.drafts = None;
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
            drafted: Drafted::default(),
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

    /// Lets some of a sequence's new tokens attend both ways, as those of an image do, in the layers that run after this. The
    /// `spans` are in order, and count from the first of those tokens. A token in one sees the rest of it too.
    ///
    /// Token ids do not say what such a sequence holds, so it is then not [exact](KvPool::is_exact), and never remembered.
    ///
    /// # Errors
    /// If the sequence is not in the step, the spans overlap or pass its tokens, or the step is of drafts.
    pub fn set_spans(&mut self, sequence: SequenceId, spans: &[Range<usize>]) -> Result<(), Error> {
        if self.plan.is_draft() {
            return Err(Error::Conflict { what: "spans", with: "drafts" });
        } else if self.rehearsal.is_some() {
            return Err(Error::Capture { reason: "a replay would not set its spans" });
        }
        let index = self.plan.added().iter().position(|&(own, _)| own == sequence);
        let index = index.ok_or(PoolError::UnknownSequence { id: sequence })?;
        self.plan.set_mask(index, Mask::spans(spans, self.plan.added()[index].1)?);
        self.descriptors.clear();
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
    /// `[tokens, heads, dim]`, with the tokens of one sequence after another. A layer that
    /// [reads another's cache](crate::QuantizedKvConfig::with_cache_of) takes that one's keys and values, and stores nothing.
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
        let (inputs, own) = ([queries, keys, values], self.pool.layer(layer)?);
        let drafted =
            (self.plan.is_draft() && own.source.is_none()).then(|| (layer, inputs.clone()));
        let output = self.attend(layer, inputs, None, has_padding)?;
        self.drafted.0.extend(drafted);
        self.end_layer(layer);
        Ok(output)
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
        } else if self.plan.is_draft() {
            return Err(Error::Conflict { what: "padded tensors", with: "drafts" });
        }
        let width = self.plan.most_tokens().max(keys.dims()[2]);
        let has_padding = width * self.plan.added().len() > self.plan.tokens();
        let output = self.attend(layer, [queries, keys, values], Some(width), has_padding)?;
        self.end_layer(layer);
        Ok(output)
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
        if self.plan.is_draft() {
            return Err(Error::Conflict { what: "`append`", with: "drafts" });
        }
        self.append_with(layer, None, keys, values)
    }

    /// Ends it.
    ///
    /// # Errors
    /// If a layer has not run. Its tokens have then been taken back.
    pub fn finish(self) -> Result<(), Error> {
        self.check_all_have_run()
    }

    /// Any `queries` have been checked.
    pub(super) fn append_with(
        &mut self,
        layer: usize,
        queries: Option<Tensor<3>>,
        keys: Tensor<3>,
        values: Tensor<3>,
    ) -> Result<(), Error> {
        self.check_chunk(layer, &keys, &values, None)?;
        if self.pool.layers[layer].source.is_none() {
            let passes = self.calls(layer, Operation::Append, None)?;
            self.run(layer, passes, (), |tiers, ()| {
                for (tensors, call) in tiers {
                    tensors.append(call, queries.clone(), keys.clone(), values.clone());
                }
            });
        }
        self.end_layer(layer);
        Ok(())
    }

    /// Takes the layers that store nothing as having run.
    pub(super) fn skip_readers(&mut self) {
        let layers = self.has_run.iter_mut().zip(&self.pool.layers);
        layers.for_each(|(has_run, layer)| *has_run |= layer.source.is_some());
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
        let group = self.pool.check_queries(own, sequences, queries, tokens)?;
        let operation = match own.source {
            Some(source) if !self.has_run[source] => {
                return Err(Error::Shared { reason: "the layer that fills it has not yet run" });
            }
            Some(_) if !self.plan.is_draft() => Operation::Reread { group },
            _ => self.plan.forward(group),
        };
        let (layout, ages) = (own.tiers[0].1.layout(), own.tiers.len() > 1);
        let passes = self.calls(layer, operation, width)?;
        let output = output_for(queries, layout, has_padding);
        if !ages {
            return Ok(self.run(layer, passes, output, |mut tiers, output| {
                let (tensors, call) = tiers.remove(0);
                tensors.attend(call, inputs.clone(), output)
            }));
        }
        // Nothing reads the sums of the padding.
        let outputs = [output, sums_for(queries, false)];
        let [output, _] = self.run(layer, passes, outputs, |mut tiers, outputs| {
            let [(recent, first), (old, second)] = [tiers.remove(0), tiers.remove(0)];
            recent.with_old(old, [first, second], inputs.clone(), outputs)
        });
        Ok(output)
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

    /// For each pass over a layer, a call for each of its tiers.
    fn calls(
        &mut self,
        layer: usize,
        operation: Operation,
        width: Option<usize>,
    ) -> Result<Vec<Vec<Call>>, Error> {
        let size = self.rehearsal.as_ref().and_then(|_| self.bucket());
        let (pool, plan, mut passes) = (&*self.pool, &self.plan, Vec::new());
        for &pass in plan.passes(operation) {
            let mut calls = Vec::new();
            for (cache, own) in &pool.layers[layer].tiers {
                let used = Use { kind: pool.caches[*cache].kind, operation, width, pass };
                let step = match (self.rehearsal.as_mut().zip(size), self.descriptors.entry(used)) {
                    (Some((steps, size)), _) => match steps.entry(used) {
                        Entry::Occupied(known) => known.get().step(),
                        Entry::Vacant(entry) => entry
                            .insert(own.engine.plan_in_bucket(request(pool, plan, used)?, size)?)
                            .step(),
                    },
                    (None, Entry::Occupied(known)) => known.get().clone(),
                    (None, Entry::Vacant(entry)) => {
                        entry.insert(own.engine.plan(request(pool, plan, used)?)?).clone()
                    }
                };
                calls.push(Call { layer: own.clone(), step });
            }
            passes.push(calls);
        }
        Ok(passes)
    }

    /// Runs the passes over a layer's tiers, each of which hands `state` on.
    fn run<T>(
        &mut self,
        layer: usize,
        passes: Vec<Vec<Call>>,
        mut state: T,
        pass: impl Fn(Vec<(&Guarded, Call)>, T) -> T,
    ) -> T {
        let own = &self.pool.layers[layer];
        let (stores, caches) =
            (own.source.is_none(), own.tiers.iter().map(|tier| tier.0).collect::<Vec<_>>());
        let is_last = self.has_run.iter().filter(|has_run| !**has_run).count() == 1;
        if stores && !is_last && self.rehearsal.is_none() {
            caches.iter().for_each(|&cache| self.back_up(cache));
        }
        self.has_written = true;
        for (index, calls) in passes.into_iter().enumerate() {
            let tensors = caches.iter().map(|&cache| &self.pool.caches[cache].tensors);
            state = pass(tensors.zip(calls).collect(), state);
            for sequence in self.plan.checkpoints().filter(|_| stores && index == 0) {
                for &cache in &caches {
                    let words = self.pool.save_slot(cache, sequence);
                    self.checkpoints.push(Saved { sequence, cache, words });
                }
            }
        }
        state
    }

    /// The step counts after its last.
    fn end_layer(&mut self, layer: usize) {
        self.has_run[layer] = true;
        if !self.has_run.contains(&false) && self.rehearsal.is_none() {
            self.count();
        }
    }

    fn back_up(&mut self, cache: usize) {
        for sequence in self.plan.backups(&self.pool.ledger) {
            self.backups.push(Saved {
                sequence,
                cache,
                words: self.pool.save_slot(cache, sequence),
            });
        }
    }

    /// Drafts are not counted, but left with the pool.
    pub(super) fn count(&mut self) {
        if self.plan.is_draft() {
            let trees = self.plan.added().iter().copied().zip(self.plan.masks().to_vec()).collect();
            self.pool.drafts = Some(Drafts { trees, inputs: std::mem::take(&mut self.drafted) });
            return;
        }
        self.is_counted = true;
        for (sequence, slot) in self.plan.commit(&mut self.pool.ledger) {
            for saved in self.checkpoints.extract_if(.., |saved| saved.sequence == sequence) {
                self.pool.restore_slot(saved.cache, slot, saved.words);
            }
        }
    }
}

/// For its graphs.
impl Step<'_> {
    /// Its size, if a graph can hold it.
    pub(super) fn bucket(&self) -> Option<BucketSize> {
        let heads = self.pool.caches.iter().map(|own| own.layer.layout().kv_heads());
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
        (0..self.pool.caches.len()).for_each(|cache| self.back_up(cache));
        self.rehearsal = Some(BucketSteps::new());
    }

    pub(super) fn rewind(&mut self) {
        self.has_run.fill(false);
        self.drafted.0.clear();
    }

    /// Makes the descriptors of an earlier step of its bucket into its own.
    pub(super) fn take_over(&self, steps: &mut BucketSteps) -> Result<(), Error> {
        for (&used, step) in steps {
            let own = self
                .pool
                .caches
                .iter()
                .find(|own| own.kind == used.kind)
                .expect("they are this pool's");
            own.layer.engine.replan(step, request(self.pool, &self.plan, used)?)?;
        }
        // Each waits for any other thread that last used it.
        self.pool.caches.iter().for_each(|own| own.tensors.read(|_| ()));
        Ok(())
    }
}

fn request(
    pool: &KvPool,
    plan: &PoolStep,
    Use { kind, operation, width, pass }: Use,
) -> Result<Request, Error> {
    let group =
        pool.caches.iter().find(|own| own.kind == kind).expect("each kind has a layer").group;
    Ok(plan.request(&pool.ledger, group, pass, width, operation, pool.precision)?)
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        if !self.is_counted && !std::thread::panicking() {
            self.plan.abandon(&mut self.pool.ledger, self.has_written);
            // The earliest copy goes back last.
            for Saved { sequence, cache, words } in self.backups.drain(..).rev() {
                let slot = self.pool.ledger.slot(sequence).expect("a step's sequences are open");
                self.pool.restore_slot(cache, slot, words);
            }
        }
    }
}
