//! A chunk's keys and values in one buffer, for devices that bind only as many as WebGPU promises.

#![allow(clippy::let_and_return, reason = "only a statement can be marked as comptime")]

use crate::common::tokens::Strided;
use crate::common::{cube_index, element_type, whole};
use crate::launcher::Launcher;
use crate::{Chunk, DeviceTensor, KernelError};
use cubecl::prelude::*;
use turboquant_core::Layout;

const UNITS: usize = 64;

/// A cube copies one token of one stream: its key, and then its value.
#[cube(launch_unchecked)]
fn pack<E: Float>(
    keys: &Strided<E, Const<1>>,
    values: &Strided<E, Const<1>>,
    packed: &mut [Vector<E, Const<1>>],
    tokens: usize,
    rows: usize,
    #[comptime] layout: Layout,
    #[define(E)] _element: ElemType,
) {
    let key_dim = comptime!(layout.keys().dim);
    let width = comptime!(layout.sample_start());
    let row = cube_index();
    for channel in range_stepped(UNIT_POS as usize, select(row < rows, width, 0usize), UNITS) {
        packed[row * width + channel] = if channel < key_dim {
            keys.read_stream(row / tokens, row % tokens, channel, layout)
        } else {
            values.read_stream(row / tokens, row % tokens, channel - key_dim, layout)
        };
    }
}

/// A chunk's values. Without a buffer of their own, each follows its key.
#[cube]
pub(crate) fn values_of<E: Float, N: Size>(
    keys: &Strided<E, N>,
    values: &ComptimeOption<Strided<E, N>>,
    #[comptime] layout: Layout,
) -> Strided<E, N> {
    let width = N::value();
    #[comptime]
    let found = match values {
        ComptimeOption::Some(own) => own.starting_at(0usize),
        ComptimeOption::None => keys.starting_at(comptime!(layout.keys().dim / width)),
    };
    found
}

/// `chunk`, which has been checked, as this device's kernels take it.
pub(crate) fn packed(launcher: &Launcher, chunk: &Chunk) -> Result<Chunk, KernelError> {
    if !launcher.capabilities.has_few_bindings() {
        return Ok(chunk.clone());
    }
    let (layout, precision) = (launcher.spec.layout, chunk.keys.precision());
    let [sequences, heads, tokens, _] = chunk.keys.dims();
    let dims = [sequences, heads, tokens, layout.sample_start()];
    let (both, rows) = (launcher.allocate("a chunk", dims, precision)?, sequences * heads * tokens);
    // SAFETY: the strides stay inside their buffers, and `both` has a row for each token.
    unsafe {
        pack::launch_unchecked(
            &launcher.client,
            launcher.grid(rows),
            CubeDim::new_1d(UNITS as u32),
            chunk.keys.argument(1),
            chunk.values.argument(1),
            whole(both.handle(), precision.bytes()),
            tokens,
            rows,
            layout,
            element_type(precision),
        );
    }
    Ok(Chunk { keys: both.clone(), values: both, ..chunk.clone() })
}

/// What [`values_of`] takes, of a chunk that [`packed`] gave.
pub(crate) fn values_argument<E: Float, N: Size>(
    launcher: &Launcher,
    values: &DeviceTensor,
    width: usize,
) -> ComptimeOptionArgs<Strided<E, N>> {
    (!launcher.capabilities.has_few_bindings()).then(|| values.argument(width)).into()
}
