//! Writing a step's [descriptor](crate::common::descriptor), which every layer of one layout then reads.

use crate::common::descriptor::*;
use crate::common::spec::Spec;
use crate::common::whole;
use crate::{AttentionPlan, KernelError, MAX_SPLITS, StorePlan};
use cubecl::server::Handle;
use std::cmp::Reverse;
use turboquant_core::{Format, Layout, MAX_TOKENS, Mask, Masking, Operation, Sight, StepSequence};

/// The most query rows of a stream whose splits a launch counts.
pub const COUNTED_ROWS: usize = 16;

/// Whole tiles of any decode routine.
pub const SPLIT_STEP: usize = 256;
/// With longer splits, a position could overflow.
pub const MAX_SPLIT_TOKENS: usize = MAX_TOKENS / MAX_SPLITS;

/// How to run a step. Each part has launches of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StepPlan {
    /// What it does.
    pub operation: Operation,
    /// No sequence is in two.
    pub parts: Vec<PartPlan>,
    /// With one, the launches of its one part do not depend on its sequences.
    pub bucket: Option<Bucket>,
}

/// Some of a step's sequences, and the plans of their launches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PartPlan {
    /// The index of each in the step, and how many cubes share the tokens of each of its heads.
    pub splits: Vec<(usize, usize)>,
    /// With this, each split of a decode routine takes so many tokens, and a sequence's last the rest. It is a multiple of
    /// [`SPLIT_STEP`].
    pub split_tokens: Option<usize>,
    /// If the step has queries. Its own splits are the most that the merge is tuned for.
    pub attention: Option<AttentionPlan>,
    /// If any has more than 16 tokens.
    pub store: StorePlan,
    /// What a staged routine may take for its tiles, beyond one for each stream.
    pub staged_bytes: usize,
}

/// The sizes that a captured step has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bucket {
    /// Tokens in its tensors, and so the most sequences.
    pub tokens: usize,
    /// Those of one sequence, up to 16, or 64 drafts.
    pub most_tokens: usize,
    /// Over all sequences, their blocks of rows times their splits.
    pub tiles: usize,
    /// Over all sequences, their pages.
    pub pages: usize,
}

/// The work of one launch: so many entries, listed from a word of the descriptor, or else from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct List {
    pub start: usize,
    pub count: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Part {
    /// Of the store.
    pub sequences: List,
    /// Of the routine: a sequence, a block of its rows, and a split.
    pub tiles: List,
    /// Of the merge: a sequence and one of its tokens.
    pub tokens: List,
    pub most_tokens: usize,
    /// Partial results for each KV head.
    pub partials: usize,
    /// If its routine is a staged one.
    pub slabs: Option<Slabs>,
    pub attention: Option<AttentionPlan>,
    pub store: StorePlan,
}

/// How a staged routine goes through the codes of a part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slabs {
    pub count: usize,
    /// Of one stream, in a slab.
    pub most_tiles: usize,
    /// Of a slab of every stream.
    pub bytes: usize,
    /// Whether a sequence has more than one split.
    pub has_splits: bool,
}

/// All that the launches' grids and scalars depend on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Outline {
    pub layout: Layout,
    pub operation: Operation,
    pub records: usize,
    /// Whether the descriptor says what each query sees.
    pub has_sights: bool,
    pub parts: Vec<Part>,
}

impl Outline {
    /// Whether it has the same sequences in the same parts, as far as their counts show.
    pub fn is_like(&self, other: &Self) -> bool {
        let sizes = |part: &Part| (part.sequences.count, part.most_tokens);
        (self.operation, self.records, self.has_sights)
            == (other.operation, other.records, other.has_sights)
            && self.parts.iter().map(sizes).eq(other.parts.iter().map(sizes))
    }
}

/// What the buffers must have.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extent {
    pub tokens: usize,
    pub pages: usize,
    pub slots: usize,
}

/// A step whose descriptor is on the device.
#[derive(Clone, Debug)]
pub struct DeviceStep {
    pub(crate) outline: Outline,
    pub(crate) extent: Extent,
    pub(crate) descriptor: Handle,
    /// `[records, kv_heads]`. With one for each head, the cube that stores a head can count its tokens without
    /// racing another.
    pub(crate) lengths: Handle,
    /// Whether the store does count them.
    pub(crate) advances: bool,
    /// `[records, kv_heads, COUNTED_ROWS]` zeros, on which a routine that writes the output counts a row's splits.
    pub(crate) counters: Handle,
    pub(crate) scratch_bytes: usize,
}

impl DeviceStep {
    pub(crate) fn argument(&self) -> DescriptorLaunch {
        DescriptorLaunch::new(whole(&self.descriptor, 4))
    }

    /// What it does.
    pub fn operation(&self) -> Operation {
        self.outline.operation
    }

    /// The only buffer of its own that its launches write: [`COUNTED_ROWS`] words for each sequence and KV head, which
    /// they find zero and leave so.
    pub fn counters(&self) -> &Handle {
        &self.counters
    }

    /// What its largest part allocates.
    pub fn scratch_bytes(&self) -> usize {
        self.scratch_bytes
    }
}

/// A step's descriptor on the host.
pub(crate) struct Written {
    pub outline: Outline,
    pub extent: Extent,
    pub words: Vec<u32>,
    /// The words that any step of its bucket may have.
    pub room: usize,
}

fn require(holds: bool, reason: &'static str) -> Result<(), KernelError> {
    if holds { Ok(()) } else { Err(KernelError::Step { reason }) }
}

impl Written {
    /// `tile_bytes` has those of each part's routine, if it is staged. A step that `grows` is run again at any lengths.
    pub fn new(
        spec: Spec,
        sequences: &[StepSequence],
        plan: &StepPlan,
        tile_bytes: &[Option<usize>],
        grows: bool,
    ) -> Result<Self, KernelError> {
        check(sequences, plan)?;
        let (layout, bucket) = (spec.layout, plan.bucket);
        let records = bucket.map_or(sequences.len(), |bucket| bucket.tokens);
        let mut words = spec.values.rotation_words();
        words.resize(records_start(layout) + records * RECORD_WORDS, 0);
        let mut writer =
            Writer { layout, words, sequences, operation: plan.operation, bucket, grows };
        let parts = plan
            .parts
            .iter()
            .zip(tile_bytes)
            .map(|(part, &bytes)| writer.part(part, bytes))
            .collect::<Result<_, _>>()?;

        let (lists_end, mut extent) = (writer.words.len(), Extent::default());
        for (index, StepSequence { slot, pages, tokens, .. }) in sequences.iter().enumerate() {
            let fields = [
                (FIRST_TOKEN, tokens.start),
                (TOKENS, tokens.len()),
                (SLOT, *slot as usize),
                (FIRST_PAGE, writer.words.len()),
                (PAGES, pages.len()),
            ];
            writer.set(index, fields);
            writer.words.extend(pages);
            extent.tokens = extent.tokens.max(tokens.end);
            extent.pages =
                pages.iter().map(|&page| page as usize + 1).fold(extent.pages, usize::max);
            extent.slots = extent.slots.max(*slot as usize + 1);
        }
        let has_sights = match plan.operation {
            Operation::Forward { .. } => sequences.iter().any(|own| own.mask != Mask::Causal),
            other => matches!(other, Operation::Draft { .. } | Operation::Reread { .. }),
        };
        (0..sequences.len()).filter(|_| has_sights).for_each(|index| writer.sights(index));
        let words = writer.words;
        let room = bucket
            .map_or(words.len(), |bucket| lists_end + bucket.pages + SIGHT_WORDS * bucket.tokens);
        if let Some(bucket) = bucket {
            require(
                extent.tokens <= bucket.tokens && words.len() <= room,
                "it is larger than its bucket",
            )?;
            extent.tokens = bucket.tokens;
        }
        Ok(Self {
            outline: Outline { layout, operation: plan.operation, records, has_sights, parts },
            extent,
            words,
            room,
        })
    }
}

fn check(sequences: &[StepSequence], plan: &StepPlan) -> Result<(), KernelError> {
    require(!sequences.is_empty(), "it has no sequence")?;
    for StepSequence { pages, length, tokens, mask, .. } in sequences {
        let is_kept = matches!(mask, Mask::Tree(_)) && plan.operation.appends();
        require(mask.suits(tokens.len()) && !is_kept, "a mask is not of its sequence's tokens")?;
        require(!pages.is_empty(), "a sequence has no page")?;
        require(
            tokens.start <= tokens.end && tokens.end.max(*length) <= MAX_TOKENS,
            "a sequence is too long",
        )?;
        // The ring has the windows of only the last few.
        if let Operation::Attend { masking: Masking::Causal, .. } = plan.operation {
            require(
                tokens.len() <= Format::SPARE_TOKENS + 1,
                "the exact tokens of its first causal queries are gone",
            )?;
        }
    }
    let mut is_taken = vec![false; sequences.len()];
    for part in &plan.parts {
        require(!part.splits.is_empty(), "a part is empty")?;
        let has_queries = plan.operation.queries(1).is_some_and(|queries| queries.group > 0);
        require(
            part.attention.is_some() == has_queries,
            "it needs an attention plan if, and only if, it has queries",
        )?;
        let is_whole =
            |tokens: usize| tokens.is_multiple_of(SPLIT_STEP) && tokens <= MAX_SPLIT_TOKENS;
        require(part.split_tokens.is_none_or(is_whole), "its splits are not whole tiles")?;
        for &(index, splits) in &part.splits {
            let is_new =
                is_taken.get_mut(index).is_some_and(|is_taken| !std::mem::replace(is_taken, true));
            require(
                is_new && !sequences[index].tokens.is_empty(),
                "a part has a sequence twice, or one with no tokens",
            )?;
            require((1..=MAX_SPLITS).contains(&splits), "expected 1 to 256 splits")?;
        }
    }
    let fits = |bucket: Bucket| {
        plan.parts.len() == 1
            && sequences.len() <= bucket.tokens
            && sequences.iter().all(|sequence| sequence.tokens.len() <= bucket.most_tokens)
            && (1..=plan.operation.short_tokens()).contains(&bucket.most_tokens)
    };
    require(plan.bucket.is_none_or(fits), "it is larger than its bucket")
}

struct Writer<'a> {
    layout: Layout,
    words: Vec<u32>,
    sequences: &'a [StepSequence],
    operation: Operation,
    bucket: Option<Bucket>,
    grows: bool,
}

impl Writer<'_> {
    fn set<const N: usize>(&mut self, sequence: usize, fields: [(usize, usize); N]) {
        for (field, value) in fields {
            self.words[records_start(self.layout) + sequence * RECORD_WORDS + field] = value as u32;
        }
    }

    fn sights(&mut self, index: usize) {
        let StepSequence { length, tokens, mask, .. } = &self.sequences[index];
        let is_stored = matches!(self.operation, Operation::Reread { .. });
        let stored = if is_stored { length.saturating_sub(tokens.len()) } else { *length };
        let of_token = |token| self.layout.sight(mask, stored, token, tokens.len(), is_stored);
        let mut sights: Vec<Sight> = (0..tokens.len()).map(of_token).collect();
        sights.sort_by_key(|sight| sight.own);
        self.set(index, [(SIGHTS, self.words.len())]);
        for Sight { token, own, coded, end, hidden } in sights {
            self.words.extend([token, own, coded, end].map(|count| count as u32));
            self.words.extend([hidden as u32, (hidden >> 32) as u32]);
        }
    }

    fn part(&mut self, plan: &PartPlan, tile_bytes: Option<usize>) -> Result<Part, KernelError> {
        let PartPlan { ref splits, split_tokens, attention, store, .. } = *plan;
        let (sequences, operation, bucket) = (self.sequences, self.operation, self.bucket);
        let tokens = |index: usize| sequences[index].tokens.len();
        let rows = |index| operation.queries(tokens(index)).map_or(0, |queries| queries.rows());
        let blocks = |index| attention.map_or(0, |plan| rows(index).div_ceil(plan.rows));
        let mut partials = 0;
        for &(index, count) in splits {
            self.set(
                index,
                [
                    (SPLITS, count),
                    (SPLIT_TOKENS, split_tokens.unwrap_or(0)),
                    (FIRST_PARTIAL, partials),
                ],
            );
            partials += rows(index) * count;
        }
        require(
            bucket.is_none() || tile_bytes.is_none(),
            "a bucket has no room for a staged routine's slabs",
        )?;
        let slabs = attention
            .zip(tile_bytes)
            .map(|(tiling, bytes)| self.slabs(plan, tiling.tile_tokens, bytes));
        if slabs.is_some_and(|slabs| slabs.count == 1 && !slabs.has_splits) {
            partials = 0;
        }
        let most_tokens = splits.iter().map(|&(index, _)| tokens(index)).fold(1, usize::max);
        let usual = attention.map_or(1, |plan| plan.splits);
        let is_even = |(rank, &(index, count)): (usize, &(usize, usize))| {
            (index, tokens(index), count) == (rank, most_tokens, usual)
        };
        if bucket.is_none() && splits.iter().enumerate().all(is_even) {
            let [sequences, tiles, tokens] = [1, blocks(0) * usual, most_tokens]
                .map(|each| List { start: 0, count: each * splits.len() });
            return Ok(Part {
                sequences,
                tiles,
                tokens,
                most_tokens,
                partials,
                slabs,
                attention,
                store,
            });
        }

        // The longest splits start first, and the short ones fill the gaps that they leave.
        let layout = self.layout;
        let of_sequence = |&(index, count): &(usize, usize)| {
            let context = layout.seen(sequences[index].length + tokens(index)).len();
            let each = split_tokens.unwrap_or(context / count);
            let last = split_tokens.map_or(each, |each| context.saturating_sub(each * (count - 1)));
            (0..count).map(move |split| (if split + 1 < count { each } else { last }, index, split))
        };
        let mut order: Vec<_> = splits.iter().flat_map(of_sequence).collect();
        order.sort_by_key(|&(tokens, ..)| Reverse(tokens));
        let tiles = order.into_iter().flat_map(|(_, index, split)| {
            (0..blocks(index)).rev().map(move |block| [index, block, split])
        });
        let each_token = splits.iter().filter(|_| attention.is_some());
        let each_token =
            each_token.flat_map(|&(index, _)| (0..tokens(index)).map(move |token| [index, token]));
        Ok(Part {
            sequences: self.list(
                splits.iter().map(|&(index, _)| [index]),
                bucket.map(|bucket| bucket.tokens),
            )?,
            tiles: self.list(tiles, bucket.map(|bucket| bucket.tiles))?,
            tokens: self.list(each_token, bucket.map(|bucket| bucket.tokens))?,
            most_tokens: bucket.map_or(most_tokens, |bucket| bucket.most_tokens),
            partials: bucket
                .zip(attention)
                .map_or(partials, |(bucket, plan)| bucket.tiles * plan.rows),
            slabs,
            attention,
            store,
        })
    }

    /// Each sequence gets a share of the scratch in proportion to its tokens, so all need about as many slabs.
    fn slabs(&mut self, plan: &PartPlan, tile_tokens: usize, tile_bytes: usize) -> Slabs {
        let (layout, of_heads) = (self.layout, self.layout.kv_heads() * tile_bytes);
        let tiles_of = |&(index, _): &(usize, usize)| {
            let StepSequence { pages, length, tokens, .. } = &self.sequences[index];
            let longest = if self.grows {
                MAX_TOKENS
            } else {
                length + if self.operation.has_new_tokens() { tokens.len() } else { 0 }
            };
            // A window need not start where a tile does.
            let in_reach = layout.lookback().map_or(pages.len() * layout.page_tokens(), |window| {
                window + tokens.len() + tile_tokens
            });
            longest.min(in_reach).div_ceil(tile_tokens).max(1)
        };
        let tiles: Vec<usize> = plan.splits.iter().map(tiles_of).collect();
        let most = tiles.iter().copied().fold(1, usize::max);
        let room = (plan.staged_bytes / of_heads).max(1);
        let count = tiles.iter().sum::<usize>().div_ceil(room).min(most);
        let mut first = 0;
        for (&(index, _), own) in plan.splits.iter().zip(tiles) {
            self.set(index, [(FIRST_STAGED, first), (SLAB_TILES, own.div_ceil(count))]);
            first += own.div_ceil(count);
        }
        let has_splits = plan.splits.iter().any(|&(_, splits)| splits > 1);
        Slabs { count, most_tiles: most.div_ceil(count), bytes: first * of_heads, has_splits }
    }

    /// With `room`, it has just so many entries.
    fn list<const N: usize>(
        &mut self,
        entries: impl Iterator<Item = [usize; N]>,
        room: Option<usize>,
    ) -> Result<List, KernelError> {
        let start = self.words.len();
        self.words.extend(entries.flatten().map(|word| word as u32));
        let used = (self.words.len() - start) / N;
        let count = room.unwrap_or(used);
        require(used <= count, "it is larger than its bucket")?;
        self.words.resize(start + count * N, NO_SEQUENCE);
        Ok(List { start, count })
    }
}
