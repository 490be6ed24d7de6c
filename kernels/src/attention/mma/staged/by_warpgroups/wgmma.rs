//! Hopper's `wgmma`: four planes multiply their rows by a matrix that the tensor cores read from shared memory.
//!
//! Weights and results are in the registers where `mma` has them. A matrix is `[steps, groups]` fragments, each of four core
//! matrices of 128 bytes, with no swizzle. Results must be left alone from a product's start to its [`wait`].

#![allow(unused_variables, reason = "an intrinsic uses its arguments only when it is traced")]

use crate::async_copy::Words;
use crate::attention::mma::Results;
use crate::common::operands::Operand;
use crate::common::ptx::{MEMORY, pointer_to, ptx};
use cubecl::ir::prelude::Value;
use cubecl::prelude::*;
use half::f16;

/// Lets the tensor cores and the copy engine see what this unit has written to shared memory.
#[cube]
pub(super) fn publish() {
    intrinsic!(|scope| {
        ptx(scope, "fence.proxy.async.shared::cta;", &[MEMORY], Vec::new());
    })
}

/// Starts setting `scores` to the product of two matrices.
#[cube]
pub(super) fn start_scores(
    queries: &[u32],
    keys: &[Words],
    scores: &mut Array<Results>,
    #[comptime] steps: usize,
) {
    let count = scores.len();
    set_all(scores, product_of_matrices(queries, keys, comptime!(2 * count), steps));
}

/// Starts adding the weighted values to `sums`.
#[cube]
pub(super) fn start_output(
    weights: &Array<Operand<f16>>,
    values: &[Words],
    sums: &mut Array<Results>,
) {
    let mut registers = Sequence::<u32>::new();
    #[unroll]
    for index in 0..weights.len() {
        registers.push(u32::reinterpret(weights[index]));
    }
    let started = product_of_registers(all_of(&*sums), registers, values);
    set_all(sums, started);
}

/// Waits for `results`, which are those of all but the latest `pending` products.
#[cube]
pub(super) fn wait(results: &mut Array<Results>, #[comptime] pending: usize) {
    let ended = after_wait(all_of(&*results), pending);
    set_all(results, ended);
}

#[cube]
fn all_of(results: &Array<Results>) -> Sequence<f32> {
    let (count, mut all) = (results.len(), Sequence::<f32>::new());
    #[unroll]
    for index in 0..comptime!(2 * count) {
        all.push(results[index / 2].extract(comptime!(index % 2)));
    }
    all
}

#[cube]
fn set_all(results: &mut Array<Results>, all: Sequence<f32>) {
    #[unroll]
    for index in 0..results.len() {
        let mut pair = Results::empty();
        pair.insert(0usize, *all.index(comptime!(2 * index)));
        pair.insert(1usize, *all.index(comptime!(2 * index + 1)));
        results[index] = pair;
    }
}

#[cube]
fn after_wait(results: Sequence<f32>, #[comptime] pending: usize) -> Sequence<f32> {
    intrinsic!(|scope| {
        let text = format!("wgmma.wait_group.sync.aligned {pending};");
        with_results(scope, &text, results.len(), &results, Vec::new())
    })
}

#[cube]
fn product_of_matrices(
    rows: &[u32],
    others: &[Words],
    #[comptime] results: usize,
    #[comptime] steps: usize,
) -> Sequence<f32> {
    intrinsic!(|scope| {
        let step = |step: usize| {
            let product = text_of_step(results, "rows", &format!("{}, 1, 1, 0, 0", step.min(1)));
            format!("{product} add.s64 rows, rows, 128;")
        };
        let steps: String = (0..steps).map(step).collect();
        let text = text_of_product(&[("rows", results), ("others", results + 1)], &steps);
        let operands = vec![("s", pointer_to(scope, rows)), ("s", pointer_to(scope, others))];
        with_results(scope, &text, results, &Sequence::<f32>::__expand_new(scope), operands)
    })
}

#[cube]
fn product_of_registers(
    sums: Sequence<f32>,
    rows: Sequence<u32>,
    others: &[Words],
) -> Sequence<f32> {
    intrinsic!(|scope| {
        let results = sums.len();
        let step =
            |step: usize| text_of_step(results, &list(2 * results + 4 * step, 4), "1, 1, 1, 0");
        let steps: String = (0..rows.len() / 4).map(step).collect();
        let text = text_of_product(&[("others", 2 * results + rows.len())], &steps);
        let registers = rows.iter_cloned().map(|register| ("r", register.read_value(scope)));
        with_results(
            scope,
            &text,
            results,
            &sums,
            registers.chain([("s", pointer_to(scope, others))]).collect(),
        )
    })
}

fn list(first: usize, count: usize) -> String {
    let operands: Vec<_> = (first..first + count).map(|index| format!("${index}")).collect();
    format!("{{{}}}", operands.join(", "))
}

/// One product of depth 16. A descriptor counts 16 bytes, so it then moves on by two for each of the others.
fn text_of_step(results: usize, rows: &str, options: &str) -> String {
    let (others, sums) = (2 * results, list(0, results));
    format!(
        "wgmma.mma_async.sync.aligned.m64n{others}k16.f32.f16.f16 {sums}, {rows}, others, {options}; \
         add.s64 others, others, {}; ",
        2 * others
    )
}

/// `matrices` has a name for each descriptor, and the operand with its address. Core matrices are 128 bytes apart along the
/// depth, and 256 along the rest.
fn text_of_product(matrices: &[(&str, usize)], steps: &str) -> String {
    let descriptor = |(name, operand): &(&str, usize)| {
        format!(
            ".reg .b64 {name}; bfe.u32 low, ${operand}, 4, 14; or.b32 low, low, {}; mov.b64 {name}, {{low, 16}}; ",
            8 << 16
        )
    };
    let descriptors: String = matrices.iter().map(descriptor).collect();
    format!(
        "{{ .reg .b32 low; {descriptors}wgmma.fence.sync.aligned; {steps}wgmma.commit_group.sync.aligned; }}"
    )
}

/// The operands of `text` are so many `results`, any values that they start as, and the `rest`.
fn with_results(
    scope: &Scope,
    text: &str,
    results: usize,
    starts: &SequenceExpand<f32>,
    rest: Vec<(&str, Value)>,
) -> SequenceExpand<f32> {
    let tied: Vec<String> = (0..starts.len()).map(|index| index.to_string()).collect();
    let starts = tied
        .iter()
        .map(String::as_str)
        .zip(starts.iter_cloned().map(|start| start.read_value(scope)));
    let (inputs, operands): (Vec<_>, Vec<_>) = starts.chain(rest).unzip();
    let mut sequence = Sequence::<f32>::__expand_new(scope);
    for result in ptx(scope, text, &[vec!["=f"; results], inputs, vec![MEMORY]].concat(), operands)
    {
        sequence.__expand_push_method(scope, result.into());
    }
    sequence
}
