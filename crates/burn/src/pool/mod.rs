//! One budget of memory for all layers and many sequences.

mod config;
mod drafts;
mod graphs;
mod memory;
mod step;

pub use config::KvPoolConfig;
pub use graphs::StepGraphs;
pub use step::Step;

use crate::inputs::{Batch, Expected, batched};
use crate::layer::Layer;
use crate::ops::Call;
use crate::tensors::{Guarded, output_for, sums_for};
use crate::tiers::joined;
use crate::{Error, Memory, Resumed, Routine, SequenceId};
use burn::tensor::{Device, Tensor};
use drafts::Drafts;
use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};
use turboquant_core::pool::Ledger;
use turboquant_core::{Masking, Operation, PoolError, Precision, Side};
use turboquant_runtime::Request;

/// One of the model's layers.
struct ModelLayer {
    /// Each cache that it reads, and its own softmax there: one, or a recent and an old tier.
    tiers: Vec<(usize, Arc<Layer>)>,
    /// The layer whose caches those are, if it has none.
    source: Option<usize>,
}

struct Cache {
    layer: Arc<Layer>,
    tensors: Guarded,
    /// Layers of one kind have one layout and engine.
    kind: usize,
    /// The ledger's.
    group: usize,
}

impl Cache {
    fn call(&self, step: turboquant_runtime::Step) -> Call {
        Call { layer: self.layer.clone(), step }
    }
}

/// The keys and values of a whole model, for sequences that come and go. [`KvPoolConfig`] makes one.
///
/// Sequences share the pages that they have in common, and a page is copied when one of them writes to
/// it. A call that returns an error changes nothing. None waits for the device but
/// [`export`](Self::export) and a deep [rollback](Self::roll_back).
///
/// ```
/// use burn::tensor::{Device, Distribution, Tensor};
/// use burn_turboquant::{KvPoolConfig, QuantizedKvConfig};
///
/// let device = Device::flex();
/// let layers = vec![QuantizedKvConfig::new(2, 64); 4];
/// let mut pool = KvPoolConfig::of_bytes(layers, 32 << 20).init(&device)?;
///
/// // A prompt of 300 tokens and one of 1, in one step. Tensors are [tokens, heads, dim].
/// let (first, second) = (pool.open()?, pool.open()?);
/// let mut step = pool.step(&[(first, 300), (second, 1)])?;
/// for layer in 0..4 {
///     let random = |heads| Tensor::<3>::random([301, heads, 64], Distribution::Default, &device);
///     assert_eq!(step.forward(layer, random(8), random(2), random(2))?.dims(), [301, 8, 64]);
/// }
/// step.finish()?;
///
/// // The next turn of the first conversation finds its tokens there.
/// let mut tokens: Vec<u32> = (0..300).collect();
/// pool.retire(first, "tenant", &tokens)?;
/// tokens.extend([7, 8, 9]);
/// let resumed = pool.resume("tenant", &tokens)?;
/// assert_eq!((resumed.tokens, resumed.is_exact), (300, true));
/// # Ok::<(), burn_turboquant::Error>(())
/// ```
pub struct KvPool {
    layers: Vec<ModelLayer>,
    caches: Vec<Cache>,
    ledger: Ledger,
    device: Device,
    precision: Precision,
    bytes: usize,
    /// It tells this pool from any other, for as long as a graph of it lives.
    identity: Arc<()>,
    /// The latest of `attend` for each kind of layer.
    attended: Mutex<HashMap<usize, (Request, turboquant_runtime::Step)>>,
    drafts: Option<Drafts>,
}

/// How a pool's room is used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Open sequences.
    pub sequences: usize,
    /// Remembered prefixes.
    pub prefixes: usize,
    /// All that it holds on the device.
    pub allocated_bytes: usize,
    /// The pages of its open sequences.
    pub live_bytes: usize,
    /// The pages that only remembered prefixes hold.
    pub cached_bytes: usize,
    /// The tokens of all the pages that are not live. Layers with a sliding window count only if all
    /// have one.
    pub available_tokens: usize,
}

impl KvPool {
    /// A new sequence, with no tokens.
    ///
    /// # Errors
    /// If the pool has its most sequences.
    pub fn open(&mut self) -> Result<SequenceId, Error> {
        Ok(self.ledger.open()?)
    }

    /// Ends a sequence, and frees the pages that only it held.
    ///
    /// # Errors
    /// If it is not open. The same goes for every call that names a sequence.
    pub fn close(&mut self, sequence: SequenceId) -> Result<(), Error> {
        Ok(self.ledger.close(sequence)?)
    }

    /// Plans a step in which each of these sequences gets so many more tokens, and makes room for them.
    /// Any mix of counts takes the same few launches, in any order.
    ///
    /// # Errors
    /// [`PoolError::Full`](crate::PoolError::Full) if they would not fit even with every prefix
    /// forgotten, or if a sequence is named twice or gets no token.
    pub fn step(&mut self, tokens: &[(SequenceId, usize)]) -> Result<Step<'_>, Error> {
        Step::begin(self, tokens)
    }

    /// Attention of so many queries for each of these sequences over one layer, as in cross-attention. Each query sees
    /// all of its sequence's tokens, which [`Step::append`] has stored. `queries` is `[tokens, heads, dim]`, with those
    /// of one sequence after another.
    ///
    /// # Errors
    /// If a sequence is empty or has no query, the layer is not there, or `queries` has the wrong shape, dtype or device.
    pub fn attend(
        &self,
        layer: usize,
        counts: &[(SequenceId, usize)],
        queries: Tensor<3>,
    ) -> Result<Tensor<3>, Error> {
        let (own, mut ranges, mut tokens) = (self.layer(layer)?, Vec::new(), 0usize);
        for &(sequence, count) in counts {
            if self.len(sequence)? == 0 {
                return Err(Error::Empty);
            }
            ranges.push((sequence, tokens..tokens.saturating_add(count)));
            tokens = tokens.saturating_add(count);
        }
        if counts.is_empty() || counts.iter().any(|&(_, count)| count == 0) {
            return Err(PoolError::NoTokens.into());
        }
        let group = self.check_queries(own, 1, &queries, tokens)?;
        let operation = Operation::Attend { group, masking: Masking::Full };

        let mut latest = self.attended.lock().unwrap_or_else(PoisonError::into_inner);
        let mut calls = Vec::new();
        for (index, layer) in &own.tiers {
            let cache = &self.caches[*index];
            let in_step = |(sequence, tokens): &(_, Range<usize>)| {
                self.ledger.in_step(*sequence, cache.group, 0, tokens.clone())
            };
            let sequences = ranges.iter().map(in_step).collect::<Result<_, _>>()?;
            let request = Request { sequences, operation, precision: self.precision };
            if latest.get(&cache.kind).is_none_or(|(known, _)| *known != request) {
                latest.insert(cache.kind, (request.clone(), layer.engine.plan(request)?));
            }
            calls.push((
                &cache.tensors,
                Call { layer: layer.clone(), step: latest[&cache.kind].1.clone() },
            ));
        }
        let inputs = || [(); 3].map(|()| queries.clone());
        let (tensors, call) = calls.remove(0);
        let output = output_for(&queries, call.layer.layout(), false);
        let Some((old, old_call)) = calls.pop() else {
            return Ok(tensors.attend(call, inputs(), output));
        };
        let [output, _] =
            tensors.with_old(old, [call, old_call], inputs(), [output, sums_for(&queries, false)]);
        Ok(output)
    }

    /// A copy of a sequence, which then goes its own way.
    ///
    /// # Errors
    /// If the pool has its most sequences.
    pub fn fork(&mut self, sequence: SequenceId) -> Result<SequenceId, Error> {
        let (copy, edits) = self.ledger.fork(sequence)?;
        self.apply(&edits)?;
        Ok(copy)
    }

    /// Makes `beams[i]` a copy of what `beams[sources[i]]` was, as beam search does after each token.
    ///
    /// # Errors
    /// If there is not one source for each beam.
    pub fn reorder(&mut self, beams: &[SequenceId], sources: &[usize]) -> Result<(), Error> {
        let edits = self.ledger.reorder(beams, sources)?;
        self.drafts = None;
        self.apply(&edits)?;
        Ok(())
    }

    /// Takes back a sequence's last `tokens`. Nothing depends on them afterwards.
    ///
    /// Up to 16 from the longest that it has been, that is as if they had never come. Further back,
    /// the exact window is made from the codes, and the sequence is no longer [exact](Self::is_exact).
    ///
    /// # Errors
    /// If it has fewer, or a sliding window or ageing has freed what the shorter sequence would read.
    /// [`PoolError::Dependent`](crate::PoolError::Dependent) if it would end among the tokens that a
    /// page's statistics were taken from; the error says how many can be taken back instead.
    pub fn roll_back(&mut self, sequence: SequenceId, tokens: usize) -> Result<(), Error> {
        let is_deep = self.ledger.is_deep(sequence, tokens)?;
        let anchors = if is_deep { self.anchors(sequence)? } else { Vec::new() };
        let edits = self.ledger.roll_back(sequence, tokens, &anchors)?;
        self.drafts = None;
        self.apply(&edits)?;
        Ok(())
    }

    /// Keeps a sequence as it is now for [`resume`](Self::resume), until its room is needed. `tokens`
    /// are the ids of all that it holds. A sequence that is not [exact](Self::is_exact) is not kept.
    ///
    /// # Errors
    /// If they are not as many, or open sequences take all of the pool's slots.
    pub fn remember(
        &mut self,
        sequence: SequenceId,
        namespace: &str,
        tokens: &[u32],
    ) -> Result<(), Error> {
        let edits = self.ledger.remember(sequence, namespace, tokens)?;
        self.apply(&edits)?;
        Ok(())
    }

    /// Remembers a sequence and closes it, with no copy.
    ///
    /// # Errors
    /// If `tokens` are not as many as it holds.
    pub fn retire(
        &mut self,
        sequence: SequenceId,
        namespace: &str,
        tokens: &[u32],
    ) -> Result<(), Error> {
        Ok(self.ledger.retire(sequence, namespace, tokens)?)
    }

    /// A new sequence that has the longest start of `prompt` whose exact state is kept in `namespace`, and
    /// so gives just what a cold run gives. The caller must go on with the rest of that prompt.
    ///
    /// Where the prompt parts from a remembered one in mid-turn, the pool remembers the sequence as it
    /// passes that point, so that later prompts hit there.
    ///
    /// # Errors
    /// If the pool has its most sequences.
    pub fn resume(&mut self, namespace: &str, prompt: &[u32]) -> Result<Resumed, Error> {
        let (resumed, edits) = self.ledger.resume(namespace, prompt)?;
        self.apply(&edits)?;
        Ok(resumed)
    }

    /// Drops all that is remembered in `namespace`.
    pub fn forget(&mut self, namespace: &str) {
        self.ledger.forget(namespace);
    }

    /// Tokens in a sequence.
    ///
    /// # Errors
    /// If it is not open.
    pub fn len(&self, sequence: SequenceId) -> Result<usize, Error> {
        Ok(self.ledger.progress(sequence)?.length)
    }

    /// Whether a sequence is just what a cold run of its tokens gives.
    ///
    /// # Errors
    /// If it is not open.
    pub fn is_exact(&self, sequence: SequenceId) -> Result<bool, Error> {
        Ok(self.ledger.progress(sequence)?.is_exact)
    }

    /// The keys and the values that a sequence's last query reads in a layer, `[1, kv_heads, tokens, dim]`.
    ///
    /// # Errors
    /// If there is no such layer, or the sequence is empty.
    pub fn dequantize(
        &self,
        sequence: SequenceId,
        layer: usize,
    ) -> Result<(Tensor<4>, Tensor<4>), Error> {
        let (own, length) = (self.layer(layer)?, self.len(sequence)?);
        let layout = own.tiers[0].1.layout();
        let seen = layout.first_unmasked(length)..length;
        if seen.is_empty() {
            return Err(Error::Empty);
        }
        let of_tier = |&(index, _): &(usize, _), side| {
            let cache = &self.caches[index];
            let sequences = vec![self.ledger.in_step(sequence, cache.group, 0, 0..seen.len())?];
            let request =
                Request { sequences, operation: Operation::Append, precision: self.precision };
            let call = cache.call(cache.layer.engine.plan(request)?);
            cache.tensors.dequantize(call, self.batch(1), side, seen.len(), 0)
        };
        let old_tokens = [layout.first_recent(length) as i32 - seen.start as i32];
        let decode = |side| {
            let tiers = own.tiers.iter().map(|tier| of_tier(tier, side));
            tiers
                .reduce(|recent, old| Ok(joined(recent?, old?, &old_tokens)))
                .expect("there is a tier")
        };
        Ok((decode(Side::Keys)?, decode(Side::Values)?))
    }

    /// A sequence's size over all layers, with the pages that it shares counted in full.
    ///
    /// # Errors
    /// If it is not open.
    pub fn memory(&self, sequence: SequenceId) -> Result<Memory, Error> {
        let length = self.len(sequence)?;
        let of_layer = |own: &Cache| {
            let (layout, (_, pages)) =
                (own.layer.layout(), self.ledger.pages(sequence, own.group)?);
            Ok(Memory::of(
                layout,
                self.batch(1),
                length,
                layout.sequence_bytes(pages.len(), self.precision),
            ))
        };
        self.caches.iter().map(of_layer).sum()
    }

    /// How its room is used.
    pub fn usage(&self) -> Usage {
        let [sequences, prefixes] = self.ledger.population();
        let mut usage =
            Usage { sequences, prefixes, allocated_bytes: self.bytes, ..Usage::default() };
        let mut available = Vec::new();
        for Cache { layer, group, .. } in &self.caches {
            let (layout, pages) = (layer.layout(), self.ledger.page_counts(*group));
            usage.live_bytes += 4 * pages.live * layout.page_words();
            usage.cached_bytes += 4 * pages.cached * layout.page_words();
            available.push((
                layout.lookback().is_some(),
                (pages.cached + pages.free) * layout.page_tokens(),
            ));
        }
        Usage {
            available_tokens: available.into_iter().min().map_or(0, |(_, tokens)| tokens),
            ..usage
        }
    }

    /// The way that a step of one token reads a layer.
    ///
    /// # Errors
    /// If there is no such layer.
    pub fn routine(&self, layer: usize) -> Result<Routine, Error> {
        Ok(self.layer(layer)?.tiers[0].1.routine())
    }

    /// Its number of layers.
    pub fn layers(&self) -> usize {
        self.layers.len()
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    fn layer(&self, layer: usize) -> Result<&ModelLayer, Error> {
        self.layers.get(layer).ok_or(Error::Layer { given: layer, layers: self.layers.len() })
    }

    fn expected(&self, own: &ModelLayer, sequences: usize) -> Expected<'_> {
        let layout = own.tiers[0].1.layout();
        Expected { device: &self.device, layout, batch: self.batch(sequences) }
    }

    /// Returns the query heads of each KV head.
    fn check_queries<const D: usize>(
        &self,
        own: &ModelLayer,
        sequences: usize,
        queries: &Tensor<D>,
        tokens: usize,
    ) -> Result<usize, Error> {
        let group = self.expected(own, sequences).queries(queries, tokens)?;
        own.tiers[0].1.check_heads(batched(&queries.dims())).map(|()| group)
    }

    fn batch(&self, sequences: usize) -> Batch {
        Batch { sequences, precision: self.precision }
    }
}

impl fmt::Debug for KvPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KvPool")
            .field("layers", &self.layers.len())
            .field("usage", &self.usage())
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}
