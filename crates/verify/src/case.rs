//! Running one conformance case on one implementation.

use crate::seen::Place;
use crate::{
    Failure, HostTensor, Mismatch, Oracle, Scoring, Setup, Stepping, Subject, Tolerance,
    compare_vectors,
};
use turboquant_core::{
    Format, HeadShape, Layout, Mask, Operation, PageTable, Precision, Side, SparseValues,
    SplitMix64, Variant,
};

/// One call, and its number of tokens.
#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Append(usize),
    Forward(usize),
    Attend(usize),
    /// A forward in which every other sequence has these spans, each a start and an end.
    Spans(usize, &'static [[usize; 2]]),
    /// Each sequence has a seeded tree of its own. Then they are all appended, in their order.
    Tree(usize),
    /// Other queries for the last call's tokens, with its masks.
    Reread,
}

impl Step {
    fn added(self) -> usize {
        match self {
            Self::Append(tokens)
            | Self::Forward(tokens)
            | Self::Spans(tokens, _)
            | Self::Tree(tokens) => tokens,
            Self::Attend(_) | Self::Reread => 0,
        }
    }

    fn mask(self, sequence: usize) -> Mask {
        match self {
            Self::Spans(_, spans) if sequence.is_multiple_of(2) => {
                Mask::Spans(spans.iter().map(|&[start, end]| start..end).collect())
            }
            Self::Tree(drafts) => {
                // The first sequence's are bushy, and the next one's deep.
                let (mut random, reach) = (SplitMix64::new(sequence as u64), [64, 2][sequence % 2]);
                let parent = |draft: usize| {
                    draft.checked_sub(1 + random.next_u64() as usize % reach.min(draft + 1))
                };
                Mask::Tree((0..drafts).map(parent).collect())
            }
            _ => Mask::Causal,
        }
    }
}

/// Turns a standard normal element into the one that a case wants.
pub(super) type Shaping = fn([usize; 4], f32) -> f32;

/// A sequence of calls on seeded data. Every result, and every stored code, must match the oracle.
#[derive(Clone, Debug)]
pub struct Case {
    pub(super) name: String,
    pub(super) format: Format,
    pub(super) shape: HeadShape,
    pub(super) group: usize,
    pub(super) sequences: usize,
    pub(super) precision: Precision,
    pub(super) stepping: Stepping,
    pub(super) splits: Option<usize>,
    pub(super) split_tokens: Option<usize>,
    pub(super) staged_bytes: Option<usize>,
    pub(super) sparse_values: Option<SparseValues>,
    pub(super) sliding_window: Option<usize>,
    pub(super) variant: Variant,
    pub(super) soft_cap: Option<f32>,
    /// The first query head's; each later one's is 1 less.
    pub(super) sink_logit: Option<f32>,
    pub(super) steps: Vec<Step>,
    pub(super) queries: Shaping,
    pub(super) keys: Shaping,
    pub(super) values: Shaping,
    /// A sequence that is given NaN, and whose own results do not count.
    pub(super) spoiled: Option<usize>,
    /// Times that it is run again, which must all give the bits of the first.
    pub(super) repeats: usize,
}

/// What a case's calls gave.
struct Played {
    attended: Vec<Attended>,
    dense: [HostTensor; 2],
    pool: Vec<u32>,
    exact: Vec<f32>,
}

impl Played {
    fn bits(&self) -> impl Iterator<Item = u32> {
        let tensors = self.attended.iter().map(|attended| &attended.output).chain(&self.dense);
        tensors.flat_map(HostTensor::data).map(|value| value.to_bits()).chain(self.pool.clone())
    }
}

/// An attention call's queries and result.
struct Attended {
    step: usize,
    queries: HostTensor,
    output: HostTensor,
    call: Step,
    /// Of each sequence.
    masks: Vec<Mask>,
    length: usize,
}

impl Case {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The one of that name.
    pub fn named(name: &str) -> Result<Self, Failure> {
        Self::all()
            .into_iter()
            .find(|case| case.name == name)
            .ok_or_else(|| format!("there is no case `{name}`").into())
    }

    /// The cache that it needs.
    pub fn setup(&self) -> Setup {
        let layout = Layout::new(self.format, self.shape)
            .and_then(|layout| layout.with_sliding_window(self.sliding_window))
            .and_then(|layout| layout.with_variant(self.variant))
            .expect("cases have valid shapes");
        let table = PageTable::interleaved(self.sequences, layout.pages_for(self.length()));
        let table = table.expect("cases have tokens").shuffled(1);
        Setup {
            layout,
            table,
            precision: self.precision,
            stepping: self.stepping,
            splits: self.splits,
            split_tokens: self.split_tokens,
            staged_bytes: self.staged_bytes,
            sparse_values: self.sparse_values,
            soft_cap: self.soft_cap,
            sink_logits: self.sink_logit.map(|first| {
                (0..self.group * layout.kv_heads()).map(|head| first - head as f32).collect()
            }),
        }
    }

    fn length(&self) -> usize {
        self.steps.iter().map(|step| step.added()).sum()
    }

    fn data(
        &self,
        heads: usize,
        tokens: usize,
        dim: usize,
        shaping: Shaping,
        seed: u64,
    ) -> HostTensor {
        HostTensor::normal([self.sequences, heads, tokens, dim], seed)
            .map(shaping)
            .rounded(self.precision)
    }

    fn query_dim(&self) -> usize {
        self.shape.key_dim + if self.variant.is_latent { self.shape.value_dim } else { 0 }
    }

    fn scale(&self) -> f32 {
        1.0 / (self.query_dim() as f32).sqrt()
    }

    /// Makes its calls on a new cache.
    fn play(
        &self,
        subject: &dyn Subject,
        [keys, values]: [&HostTensor; 2],
    ) -> Result<Played, Failure> {
        let (group, scale) = (self.group, self.scale());
        let mut cache = subject.open(&self.setup())?;
        let (mut attended, mut new, mut masks) = (Vec::new(), 0..0, Vec::new());
        for (step, &call) in self.steps.iter().enumerate() {
            if call.added() > 0 {
                new = new.end..new.end + call.added();
                masks = (0..self.sequences).map(|sequence| call.mask(sequence)).collect();
            }
            let (keys, values) = (keys.tokens(new.clone()), values.tokens(new.clone()));
            let tokens = if let Step::Attend(tokens) = call { tokens } else { new.len() };
            let heads = self.shape.kv_heads * group;
            let queries = self.data(heads, tokens, self.query_dim(), self.queries, 3 + step as u64);
            let inputs = [&queries, &keys, &values];
            let output = match call {
                Step::Append(_) => {
                    cache.append(&keys, &values)?;
                    continue;
                }
                Step::Forward(_) => cache.forward(&queries, &keys, &values, scale)?,
                Step::Attend(_) => cache.attend(&queries, scale)?,
                Step::Spans(..) => {
                    cache.masked(Operation::Forward { group }, &masks, inputs, scale)?
                }
                Step::Reread => cache.masked(Operation::Reread { group }, &masks, inputs, scale)?,
                Step::Tree(_) => {
                    let output = cache.masked(Operation::Draft { group }, &masks, inputs, scale)?;
                    cache.append_with(Some(&queries), &keys, &values)?;
                    output
                }
            };
            let (masks, length) = (masks.clone(), new.end);
            attended.push(Attended { step, queries, output, call, masks, length });
        }
        let length = new.end;
        let dense =
            [cache.dequantize(Side::Keys, length)?, cache.dequantize(Side::Values, length)?];
        Ok(Played { attended, dense, pool: cache.pool()?, exact: cache.exact()? })
    }

    /// Those that each token was given, or zeros.
    fn queries_by_position(&self, attended: &[Attended]) -> HostTensor {
        let mut sources = vec![None; self.length()];
        for call in attended.iter().filter(|attended| attended.call.added() > 0) {
            let tokens = call.queries.dims()[2];
            (0..tokens)
                .for_each(|token| sources[call.length - tokens + token] = Some((call, token)));
        }
        let dims =
            [self.sequences, self.shape.kv_heads * self.group, self.length(), self.query_dim()];
        HostTensor::from_fn(dims, |[sequence, head, position, channel]| {
            sources[position]
                .map_or(0.0, |(call, token)| call.queries.vector(sequence, head, token)[channel])
        })
    }

    /// Runs it, and returns the largest relative error of any attention output.
    pub fn run(&self, subject: &dyn Subject) -> Result<f64, Failure> {
        let (setup, total, scale) = (self.setup(), self.length(), self.scale());
        let HeadShape { kv_heads, key_dim, value_dim } = self.shape;
        let keys = self.data(kv_heads, total, key_dim, self.keys, 1);
        let values = self.data(kv_heads, total, value_dim, self.values, 2);
        let originals = [&keys, &values];

        let played = self.play(subject, originals)?;
        for _ in 0..self.repeats {
            if !self.play(subject, originals)?.bits().eq(played.bits()) {
                return Err(Mismatch("the same calls gave other bits in another run".into()).into());
            }
        }
        let Played { attended, dense, pool, exact } = played;
        let queries = self.queries_by_position(&attended);

        let mut whole = subject.open(&setup)?;
        whole.append_with(Some(&queries), &keys, &values)?;
        if let Some(word) =
            whole.pool()?.iter().zip(&pool).position(|(whole, stepped)| whole != stepped)
        {
            return Err(Mismatch(format!(
                "word {word} of the pool depends on how tokens were chunked"
            ))
            .into());
        }

        // Stored bytes never change, so the final pool serves for every step.
        let rounding =
            if self.precision == Precision::F32 { Tolerance::Single } else { Tolerance::Half };
        let bound = rounding.max(subject.tolerance()).bound();
        let oracle = Oracle::new(self.format, self.shape);
        let mut worst = 0f64;
        for sequence in (0..self.sequences).filter(|&sequence| Some(sequence) != self.spoiled) {
            for head in 0..kv_heads {
                let place = |what: String| {
                    move |mismatch: Mismatch| {
                        mismatch.at(format!("sequence {sequence}, KV head {head}, {what}"))
                    }
                };
                let original =
                    move |side, position| originals[side as usize].vector(sequence, head, position);
                let elements = setup.layout.exact_elements_per_head();
                let exact = &exact[(sequence * kv_heads + head) * elements..][..elements];
                let stored = oracle.read_head(
                    &pool,
                    setup.table.row(sequence),
                    exact,
                    head,
                    total,
                    original,
                );
                let sample = |position: usize| {
                    let query_head = head * self.group + position % self.group;
                    Some(
                        &queries.vector(sequence, query_head, position)
                            [setup.layout.latent_dim()..],
                    )
                };
                stored.check_stored(sample).map_err(place("store".into()))?;

                for (side, dense) in Side::BOTH.into_iter().zip(&dense) {
                    for position in 0..total {
                        let expected = stored.vector(side, position, total);
                        compare_vectors(
                            dense.vector(sequence, head, position),
                            &expected,
                            rounding.bound(),
                        )
                        .map_err(place(format!("dequantized {side:?} at {position}")))?;
                    }
                }
                for Attended { step, queries, output, call, masks, length } in &attended {
                    let tokens = queries.dims()[2];
                    for row in 0..self.group * tokens {
                        let (query_head, token) =
                            (head * self.group + row % self.group, row / self.group);
                        let query = queries.vector(sequence, query_head, token);
                        let sink_logit =
                            setup.sink_logits.as_ref().map(|logits| logits[query_head]);
                        let scoring =
                            Scoring { soft_cap: self.soft_cap, sink_logit, ..scale.into() };
                        let is_reread = matches!(call, Step::Reread);
                        let own = match call {
                            Step::Attend(_) => Place {
                                before: length.saturating_sub(1),
                                tokens: 1,
                                token: 0,
                                mask: &Mask::Causal,
                                is_reread,
                            },
                            _ => Place {
                                before: length - tokens,
                                tokens,
                                token,
                                mask: &masks[sequence],
                                is_reread,
                            },
                        };
                        let seen = if *length == 0 { Vec::new() } else { own.seen(setup.layout) };
                        let expected = stored.attend_to(query, &seen, scoring);
                        let error = compare_vectors(
                            output.vector(sequence, query_head, token),
                            &expected,
                            bound,
                        )
                        .map_err(place(format!(
                            "step {step}, query head {query_head}, token {token}"
                        )))?;
                        worst = worst.max(error);
                    }
                }
            }
        }
        Ok(worst)
    }
}
