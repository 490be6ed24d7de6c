//! The splits of a batch whose contexts differ.

use super::occupancy::{MAX_WAVES, OVERHEAD_TOKENS, Occupancy};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use turboquant_core::{QueryShape, Workload};
use turboquant_kernels::{AttentionPlan, Kernels, MAX_SPLIT_TOKENS, MAX_SPLITS, SPLIT_STEP};

/// In a shorter split, rounding to whole steps costs more than uneven splits gain.
const LEAST_TOKENS: usize = 8 * SPLIT_STEP;

/// Whether the longest context is so far above the mean that each should get splits in proportion.
fn is_ragged(contexts: &[usize]) -> bool {
    8 * contexts.iter().sum::<usize>() < 7 * contexts.len() * longest(contexts)
}

fn longest(contexts: &[usize]) -> usize {
    contexts.iter().copied().fold(0, usize::max)
}

/// Those of each context, when the longest gets `most`.
pub(crate) fn splits_of(contexts: &[usize], most: usize) -> impl Iterator<Item = usize> {
    let (per_split, is_ragged) =
        (longest(contexts).max(1).div_ceil(most.max(1)), is_ragged(contexts));
    contexts
        .iter()
        .map(move |context| if is_ragged { context.div_ceil(per_split).max(1) } else { most })
}

/// Those of each context, when all but its last have so many `tokens`. That one takes any rest too short for its own.
pub(crate) fn splits_by_tokens(contexts: &[usize], tokens: usize) -> impl Iterator<Item = usize> {
    let of_context =
        move |context: &usize| context.saturating_sub(OVERHEAD_TOKENS).div_ceil(tokens);
    contexts.iter().map(of_context).map(|splits| splits.clamp(1, MAX_SPLITS))
}

/// How the longest of a ragged batch would fill the device by itself.
fn alone(
    kernels: &Kernels,
    plan: AttentionPlan,
    contexts: &[usize],
    queries: QueryShape,
) -> Option<Occupancy> {
    let alone =
        Workload { sequences: 1, context: longest(contexts), queries, ..Workload::SMALLEST };
    is_ragged(contexts).then(|| Occupancy::new(kernels, plan, alone).ok()).flatten()
}

/// `plan` with the splits that the longest of these contexts should get. It prefers to keep all within `room` splits.
pub fn for_contexts(
    kernels: &Kernels,
    plan: AttentionPlan,
    contexts: &[usize],
    queries: QueryShape,
    room: usize,
) -> AttentionPlan {
    let Some(alone) = alone(kernels, plan, contexts, queries) else { return plan };
    plan.with_splits(best_splits(contexts, alone.splits(), alone.one_wave().max(1), room))
}

/// The tokens of a split, if cutting all contexts into that length is as fast as the plan's even splits.
pub(crate) fn split_tokens(
    kernels: &Kernels,
    plan: AttentionPlan,
    contexts: &[usize],
    queries: QueryShape,
    room: usize,
) -> Option<usize> {
    let alone = alone(kernels, plan, contexts, queries).filter(|_| !plan.routine.is_staged())?;
    best_tokens(contexts, plan.splits, alone.one_wave().max(1), room)
}

/// Whole splits then take one wave, and the sequences' rests share the slots that those leave.
fn best_tokens(contexts: &[usize], most: usize, wave: usize, room: usize) -> Option<usize> {
    let fair = contexts.iter().sum::<usize>() / wave;
    let choices = [0, 1, 2, 4].map(|more| (fair + fair * more / 32).next_multiple_of(SPLIT_STEP));
    let suits = |&tokens: &usize| {
        (LEAST_TOKENS..=MAX_SPLIT_TOKENS).contains(&tokens)
            && splits_by_tokens(contexts, tokens).sum::<usize>() <= room
    };
    let timed = |tokens: usize| {
        let of_context = |(&context, splits): (&usize, usize)| {
            std::iter::repeat_n(tokens, splits - 1).chain([context - tokens * (splits - 1)])
        };
        let splits = contexts.iter().zip(splits_by_tokens(contexts, tokens)).flat_map(of_context);
        (time(splits.collect(), wave), tokens)
    };
    let (best, tokens) = choices.into_iter().filter(suits).map(timed).min()?;
    // The short rests fill whatever gaps the device really leaves, so these also win a near tie.
    (32 * best < 33 * even_time(contexts, most, wave)).then_some(tokens)
}

/// The longest context would get `alone` by itself, and the device runs `wave` splits at once.
fn best_splits(contexts: &[usize], alone: usize, wave: usize, room: usize) -> usize {
    let all_tokens: usize = contexts.iter().map(|context| context + OVERHEAD_TOKENS).sum();
    let in_proportion = (2 * alone * (longest(contexts) + OVERHEAD_TOKENS) / all_tokens)
        .div_ceil(2)
        .clamp(1, alone);
    // Rounding up gives that a few splits more than a wave, which can cost a whole one. So those that fill waves compete.
    let choices: Vec<usize> = (1..=alone).collect();
    let filling = |waves: usize| {
        choices
            .partition_point(|&most| {
                splits_of(contexts, most).sum::<usize>() <= room.min(waves * wave)
            })
            .max(1)
    };
    let cost = |&most: &usize| {
        (splits_of(contexts, most).sum::<usize>() > room, even_time(contexts, most, wave))
    };
    [in_proportion]
        .into_iter()
        .chain((1..=MAX_WAVES).map(filling))
        .min_by_key(cost)
        .expect("there are choices")
}

fn even_time(contexts: &[usize], most: usize, wave: usize) -> usize {
    let each = |(context, splits): (&usize, usize)| std::iter::repeat_n(context / splits, splits);
    time(contexts.iter().zip(splits_of(contexts, most)).flat_map(each).collect(), wave)
}

/// In tokens, of splits of these lengths, if the longest start first.
fn time(mut splits: Vec<usize>, wave: usize) -> usize {
    splits.sort_unstable();
    let mut ends = BinaryHeap::from(vec![Reverse(0); wave]);
    for tokens in splits.into_iter().rev() {
        ends.peek_mut().expect("a wave has a split").0 += tokens + OVERHEAD_TOKENS;
    }
    ends.into_iter().map(|Reverse(end)| end).fold(0, usize::max)
}

#[test]
fn a_ragged_batch_fills_whole_waves() {
    let spread: Vec<usize> = (0..16).map(|index| 8192 + 16384 * index / 15).collect();
    let all = |room| splits_of(&spread, best_splits(&spread, 33, 33, room)).sum::<usize>();
    assert_eq!([all(usize::MAX), all(33)], [60, 28]);
    // The short ones share the few slots that the long one leaves.
    let lopsided = [vec![131_072], vec![1024; 31]].concat();
    assert!((23..=25).contains(&best_splits(&lopsided, 33, 33, usize::MAX)));
}

#[test]
fn splits_of_one_length_balance_a_wave() {
    let spread: Vec<usize> = (0..16).map(|index| 8192 + 16384 * index / 15).collect();
    let most = best_splits(&spread, 33, 33, usize::MAX);
    assert_eq!(best_tokens(&spread, most, 33, usize::MAX), Some(8192));
    assert_eq!(splits_by_tokens(&spread, 8192).sum::<usize>(), 39);
    assert_eq!(best_tokens(&spread, most, 33, 20), None);
    let lopsided = [vec![131_072], vec![1024; 31]].concat();
    assert_eq!(best_tokens(&lopsided, 25, 33, usize::MAX), Some(5376));
}
