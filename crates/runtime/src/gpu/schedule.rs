//! Dividing a step among launches and cubes.

use crate::plans::{
    Plan, Planner, default_plan_of, default_unstaged_plan, for_contexts, split_tokens,
    splits_by_tokens, splits_of, with_default_splits,
};
use crate::{BucketSize, Request};
use turboquant_core::{Format, MAX_TOKENS, QueryShape, Workload};
use turboquant_kernels::{
    AttentionPlan, Bucket, KernelError, Kernels, MAX_SPLITS, PartPlan, Routine, STAGED_BYTES,
    StepPlan, StorePlan,
};

/// Where a step's plans come from.
pub trait Plans {
    /// That of sequences with these `contexts`. Its splits are the longest one's.
    fn attention(
        &self,
        kernels: &Kernels,
        workload: Workload,
        contexts: &[usize],
    ) -> Result<AttentionPlan, KernelError>;

    /// The tokens of all splits but each sequence's last, if they should not be even.
    fn split_tokens(
        &self,
        kernels: &Kernels,
        plan: AttentionPlan,
        workload: Workload,
        contexts: &[usize],
    ) -> Option<usize> {
        split_tokens(kernels, plan, contexts, workload.queries, usize::MAX)
    }

    /// That of an append of `tokens` to each of `sequences`.
    fn store(&self, _sequences: usize, _tokens: usize) -> StorePlan {
        StorePlan::default()
    }

    /// The scratch that a staged routine may take for its tiles.
    fn staged_bytes(&self) -> usize {
        STAGED_BYTES
    }
}

impl Plans for Planner {
    fn attention(
        &self,
        kernels: &Kernels,
        workload: Workload,
        contexts: &[usize],
    ) -> Result<AttentionPlan, KernelError> {
        Ok(for_contexts(
            kernels,
            self.attention(kernels, workload)?.plan,
            contexts,
            workload.queries,
            usize::MAX,
        ))
    }

    fn store(&self, sequences: usize, tokens: usize) -> StorePlan {
        self.store(sequences, tokens).plan
    }
}

/// The heuristic's plans of one routine.
impl Plans for Routine {
    fn attention(
        &self,
        kernels: &Kernels,
        workload: Workload,
        contexts: &[usize],
    ) -> Result<AttentionPlan, KernelError> {
        Ok(for_contexts(
            kernels,
            default_plan_of(kernels, *self, workload)?,
            contexts,
            workload.queries,
            usize::MAX,
        ))
    }
}

/// Just this one, and the portable routine for what it is no plan of.
impl Plans for Plan {
    fn attention(
        &self,
        kernels: &Kernels,
        workload: Workload,
        contexts: &[usize],
    ) -> Result<AttentionPlan, KernelError> {
        match self {
            Self::Attention(plan) => Ok(*plan),
            Self::Store(_) => Routine::Portable.attention(kernels, workload, contexts),
        }
    }

    fn store(&self, _: usize, _: usize) -> StorePlan {
        match self {
            Self::Store(plan) => *plan,
            Self::Attention(_) => StorePlan::default(),
        }
    }
}

/// Some sequences of a step that share their launches.
struct Part {
    indices: Vec<usize>,
    contexts: Vec<usize>,
    most_tokens: usize,
    /// How many sequences of that many tokens they come to.
    sequences: usize,
}

impl Part {
    fn of(kernels: &Kernels, request: &Request, is_long: bool) -> Option<Self> {
        let tokens = |&index: &usize| request.sequences[index].tokens.len();
        let short = request.operation.short_tokens();
        let belongs = |index: &usize| tokens(index) > 0 && (tokens(index) > short) == is_long;
        let indices: Vec<usize> = (0..request.sequences.len()).filter(belongs).collect();
        let most_tokens = indices.iter().map(tokens).max()?;
        // A short one has its cubes however few its rows.
        let sequences = if is_long {
            indices.iter().map(tokens).sum::<usize>().div_ceil(most_tokens)
        } else {
            indices.len()
        };
        let contexts =
            indices.iter().map(|&index| request.context(kernels.layout(), index)).collect();
        Some(Self { indices, contexts, most_tokens, sequences })
    }

    fn workload(&self, request: &Request) -> Option<Workload> {
        let (queries, precision) =
            (request.operation.queries(self.most_tokens)?, request.precision);
        let context = self.contexts.iter().copied().fold(0, usize::max);
        Some(Workload { sequences: self.sequences, context, queries, precision })
    }

    /// On NVIDIA's cards the register routine can store in its first split, which then has little time to read. So a device with room gets
    /// one more.
    fn with_split_to_store(
        &self,
        kernels: &Kernels,
        request: &Request,
        plan: AttentionPlan,
    ) -> AttentionPlan {
        let stores = request.operation.appends()
            && plan.routine == Routine::RegisterMma
            && kernels.capabilities().register_mma
            && self.most_tokens <= Format::SPARE_TOKENS;
        let has_room =
            (1..(one_wave(kernels) / self.sequences).min(MAX_SPLITS)).contains(&plan.splits);
        plan.with_splits(plan.splits + usize::from(stores && has_room))
    }

    /// Of so many `tokens` each, or else even ones, of which the longest sequence gets `most`.
    fn splits(&self, tokens: Option<usize>, most: usize) -> Vec<(usize, usize)> {
        let indices = self.indices.iter().copied();
        match tokens {
            Some(tokens) => indices.zip(splits_by_tokens(&self.contexts, tokens)).collect(),
            None => indices.zip(splits_of(&self.contexts, most)).collect(),
        }
    }
}

/// The splits of all sequences together that give each compute unit a cube.
fn one_wave(kernels: &Kernels) -> usize {
    kernels.capabilities().compute_units / kernels.layout().kv_heads()
}

/// The plan of a step: one part for its decodes and drafts, and one for its prompt chunks.
pub fn schedule(
    kernels: &Kernels,
    request: &Request,
    plans: &dyn Plans,
) -> Result<StepPlan, KernelError> {
    let plan = |part: Part| {
        let workload = part.workload(request);
        let attention = workload
            .map(|workload| plans.attention(kernels, workload, &part.contexts))
            .transpose()?;
        let is_long = request.operation.appends() && part.most_tokens > Format::SPARE_TOKENS;
        let store = if is_long {
            plans.store(part.sequences, part.most_tokens)
        } else {
            StorePlan::default()
        };
        let attention = attention.map(|plan| part.with_split_to_store(kernels, request, plan));
        let split_tokens = attention.zip(workload).and_then(|(plan, workload)| {
            plans.split_tokens(kernels, plan, workload, &part.contexts)
        });
        Ok(PartPlan {
            splits: part.splits(split_tokens, attention.map_or(1, |plan| plan.splits)),
            split_tokens,
            attention,
            store,
            staged_bytes: plans.staged_bytes(),
        })
    };
    let parts = [false, true].into_iter().filter_map(|is_long| Part::of(kernels, request, is_long));
    Ok(StepPlan {
        operation: request.operation,
        parts: parts.map(plan).collect::<Result<_, KernelError>>()?,
        bucket: None,
    })
}

/// The context that a bucket's tiling is chosen for, since it has to serve at any.
const USUAL_CONTEXT: usize = 8192;
/// The page ids that a bucket has room for.
const MOST_PAGES: usize = 1 << 18;

/// The part of a plan that all the steps of one graph share.
#[derive(Clone, Copy, Debug)]
pub struct BucketPlan {
    tiling: AttentionPlan,
    bucket: Bucket,
}

impl BucketPlan {
    /// For steps like `request`.
    pub fn new(
        kernels: &Kernels,
        plans: &dyn Plans,
        request: &Request,
        BucketSize { rows, most_tokens, is_light, .. }: BucketSize,
    ) -> Result<Self, KernelError> {
        let queries = request.operation.queries(most_tokens).ok_or(NO_BUCKET)?;
        let workload = Workload {
            sequences: rows.div_ceil(most_tokens),
            context: USUAL_CONTEXT,
            queries,
            precision: request.precision,
        };
        let mut tiling = plans.attention(kernels, workload, &[])?;
        // Its launches would depend on the context.
        if tiling.routine.is_staged() {
            tiling = default_unstaged_plan(kernels, workload)?;
        }
        // A cube with no work still takes a moment, so one sequence gets only the tiles that fill the device once.
        let alone = Workload {
            sequences: 1,
            context: MAX_TOKENS,
            queries: QueryShape { tokens: 1, ..queries },
            ..workload
        };
        let spare = with_default_splits(kernels, tiling, alone)?.splits * rows.min(2);
        let one_wave = one_wave(kernels);
        let splits = if is_light && rows <= one_wave { one_wave } else { rows - 1 + spare };
        let tiles = splits * queries.group.div_ceil(tiling.rows);
        Ok(Self { tiling, bucket: Bucket { tokens: rows, most_tokens, tiles, pages: MOST_PAGES } })
    }

    /// The plan of one of them.
    pub fn schedule(&self, kernels: &Kernels, request: &Request) -> Result<StepPlan, KernelError> {
        let (Self { tiling, bucket }, operation) = (*self, request.operation);
        let part = Part::of(kernels, request, false).ok_or(NO_BUCKET)?;
        let workload = part.workload(request).ok_or(NO_BUCKET)?;
        let (queries, plan) = (workload.queries, with_default_splits(kernels, tiling, workload)?);
        let room = bucket.tiles / queries.rows().div_ceil(tiling.rows);
        let best = for_contexts(kernels, plan, &part.contexts, queries, room);
        let best = part.with_split_to_store(kernels, request, best);
        let split_tokens = split_tokens(kernels, best, &part.contexts, queries, room);
        let tiles = |&(index, splits): &(usize, usize)| {
            splits * rows_of(request, index).div_ceil(tiling.rows)
        };
        let mut choices = (1..=best.splits).rev().map(|most| part.splits(split_tokens, most));
        let splits = choices
            .find(|splits| splits.iter().map(tiles).sum::<usize>() <= bucket.tiles)
            .ok_or(NO_BUCKET)?;
        let part = PartPlan {
            splits,
            split_tokens,
            attention: Some(tiling),
            store: StorePlan::default(),
            staged_bytes: 0,
        };
        Ok(StepPlan { operation, parts: vec![part], bucket: Some(bucket) })
    }
}

const NO_BUCKET: KernelError = KernelError::Step { reason: "no bucket holds it" };

fn rows_of(request: &Request, index: usize) -> usize {
    request
        .operation
        .queries(request.sequences[index].tokens.len())
        .map_or(0, |queries| queries.rows())
}
