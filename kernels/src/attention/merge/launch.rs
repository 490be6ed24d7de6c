//! The merge's launch.

use super::{MergeBlueprint, merge_row};
use crate::attention::destination::Destination;
use crate::attention::routine::Launch;
use crate::attention::work::Call;
use crate::common::descriptor::NO_SEQUENCE;
use crate::common::tokens::Strided;
use crate::common::{Quad, cube_index, element_type, registers, whole};
use crate::pack::{values_argument, values_of};
use cubecl::prelude::*;

/// Rows for each compute unit from which the merge is bound by arithmetic, and not by latency.
const CROWD: usize = 24;

/// Cubes are numbered `[entries, query heads]`, and an entry is a sequence and one of its tokens.
#[cube(launch_unchecked)]
fn merge<E: Float, N: Size>(
    queries: &Strided<E, N>,
    chunk_keys: &Strided<E, N>,
    chunk_values: &ComptimeOption<Strided<E, N>>,
    exact: &[Vector<E, N>],
    partials: &[Quad],
    destination: &mut Destination<E, N>,
    call: &Call,
    #[comptime] blueprint: MergeBlueprint,
    #[define(E)] _element: ElemType,
) {
    if comptime!(blueprint.limits_registers) {
        registers::limit(128usize);
    }
    let layout = comptime!(blueprint.spec.layout);
    let (heads, group) = (comptime!(layout.kv_heads()), call.group as usize);
    let entry = cube_index() / (heads * group);
    if entry >= call.entries as usize {
        terminate!();
    }
    let mut sequence = entry as u32 / call.tokens;
    let mut token = entry as u32 % call.tokens;
    if call.list != 0 {
        sequence = call.descriptor.words[call.list as usize + 2 * entry];
        token = call.descriptor.words[call.list as usize + 2 * entry + 1];
        if sequence == NO_SEQUENCE {
            terminate!();
        }
    }
    let head = cube_index() % (heads * group);
    merge_row(
        queries,
        chunk_keys,
        &values_of(chunk_keys, chunk_values, layout),
        exact,
        partials,
        destination,
        call,
        sequence as usize * heads + head / group,
        token * call.group + (head % group) as u32,
        blueprint,
    );
}

/// # Safety
/// The buffers are those of the call, and its routine has been launched.
pub(in crate::attention) unsafe fn launch(launch: Launch, splits: usize) {
    let Launch { launcher, part, attention, cache, .. } = launch;
    let ([keys, values], width) = (launch.chunk_or_queries(), launch.vector_width());
    let (rows, device) = (part.tokens.count * attention.queries.dims()[1], &launcher.capabilities);
    let is_crowded = !device.is_software && rows > CROWD * device.compute_units;
    let blueprint = MergeBlueprint::new(
        launch.blueprint,
        splits,
        launch.pending.is_some(),
        launch.step.outline.has_sights,
        is_crowded,
    );
    // SAFETY: a row reads only positions that it sees. Each has an exact slot if it is stored, and is in the
    // pending chunk otherwise. The output and any log-sum-exp have every token, and any sink logits every head.
    unsafe {
        merge::launch_unchecked(
            &launcher.client,
            launcher.grid(rows),
            CubeDim::new_1d(blueprint.units as u32),
            width,
            attention.queries.argument(width),
            keys.argument(width),
            values_argument(launcher, values, width),
            whole(&cache.exact, cache.precision.bytes()),
            whole(launch.partials, 4),
            launch.destination(width),
            launch.call(part.tokens),
            blueprint,
            element_type(cache.precision),
        );
    }
}
