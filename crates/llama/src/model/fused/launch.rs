//! Launching either product.

use super::few_rows::{self, BLOCK, Blueprint, TILE};
use super::many_rows::{self, PAIRS, PLANES, ROWS, STAGE_BYTES};
use super::shared::{Fusion, LANES, OperandsLaunch, SizesLaunch};
use cubecl::prelude::{BufferArg, Client, CubeCount, CubeDim};
use cubecl::server::Handle;
use turboquant_kernels::Capabilities;

const FEW_ROWS: usize = 64;

/// What the launches need to know of a device.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    compute_units: usize,
    shared_bytes: usize,
}

impl Limits {
    /// If it can run them.
    pub fn of(client: &Client) -> Option<Self> {
        let Capabilities { compute_units, shared_bytes, register_mma, .. } =
            Capabilities::of(client);
        (register_mma && shared_bytes >= 2 * STAGE_BYTES)
            .then_some(Self { compute_units, shared_bytes })
    }

    fn for_few_rows(self, rows: usize, cubes: usize, fusion: Fusion) -> Option<Blueprint> {
        let blocks = rows.div_ceil(BLOCK).next_power_of_two();
        let blueprint = |planes, stages| Blueprint { blocks, planes, stages, fusion };
        // The order of the sums follows the planes, which so must not depend on the rows.
        let largest = Blueprint { blocks: FEW_ROWS / BLOCK, ..blueprint(8, 2) };
        let planes = if largest.shared_bytes() <= self.shared_bytes { 8 } else { 4 };
        let share = self.shared_bytes / cubes.div_ceil(self.compute_units).min(2);
        let stages = if blueprint(planes, 3).shared_bytes() <= share { 3 } else { 2 };
        Some(blueprint(planes, stages))
            .filter(|own| rows <= FEW_ROWS && own.shared_bytes() <= self.shared_bytes)
    }
}

/// All of a launch but its tensors.
#[derive(Clone)]
pub(super) struct Launch {
    pub fusion: Fusion,
    pub device: Limits,
    pub pair_offset: usize,
    pub turned: usize,
    pub outputs: usize,
    pub epsilon: f32,
}

/// bf16 with contiguous rows, each of which starts at a multiple of 16 bytes.
pub(super) struct Matrix {
    pub handle: Handle,
    pub rows: usize,
    pub stride: usize,
}

impl Launch {
    /// # Safety
    /// The input and the weights have `inputs` columns. Those, the weights' rows and `pair_offset` are multiples of what
    /// `many_rows` takes. Each other tensor that is read or written has a value for each input or output.
    pub unsafe fn run(
        &self,
        client: &Client,
        inputs: usize,
        [input, weight, gain, bias, first, second]: [Matrix; 6],
        output: &Handle,
    ) {
        let Self { fusion, device, pair_offset, turned, outputs, epsilon } = *self;
        let (rows, pairs) = (input.rows, weight.rows / 2);
        let sizes = |stride: usize| {
            SizesLaunch::new(
                rows,
                inputs,
                pairs,
                stride / 8,
                weight.stride / 8,
                pair_offset,
                first.stride,
                first.rows,
                turned,
                outputs,
                epsilon,
            )
        };
        let operands = || [&bias, &first, &second].map(|matrix| whole(&matrix.handle, 2));
        let words = |matrix: &Matrix| whole(&matrix.handle, 4);
        let cube = |planes: usize| CubeDim::new_2d(LANES as u32, planes as u32);
        let grid = |x: usize, y: usize| CubeCount::Static(x as u32, y as u32, 1);

        if let Some(blueprint) = device.for_few_rows(rows, pairs / TILE, fusion) {
            let (planes, [bias, first, second]) = (blueprint.planes, operands());
            // SAFETY: rows are clamped to the input's, and the rest is the caller's.
            return unsafe {
                few_rows::few_rows::launch_unchecked(
                    client,
                    grid(pairs / TILE, 1),
                    cube(planes),
                    words(&input),
                    words(&weight),
                    words(&gain),
                    OperandsLaunch::new(bias, first, second),
                    whole(output, 2),
                    sizes(input.stride),
                    blueprint,
                )
            };
        }
        let mut input = input;
        if fusion.has_norm {
            let normed = Matrix { handle: client.empty(2 * rows * inputs), rows, stride: inputs };
            // SAFETY: both have every row, and the gains every input.
            unsafe {
                many_rows::normalize::launch_unchecked(
                    client,
                    grid(rows, 1),
                    cube(1),
                    words(&input),
                    words(&gain),
                    words(&normed),
                    sizes(input.stride),
                )
            };
            input = normed;
        }
        let (stages, [bias, first, second]) =
            ((device.shared_bytes / STAGE_BYTES).min(4), operands());
        // SAFETY: rows, pairs and steps are clamped, and the rest is the caller's.
        unsafe {
            many_rows::many_rows::launch_unchecked(
                client,
                grid(rows.div_ceil(ROWS), pairs.div_ceil(PAIRS)),
                cube(PLANES),
                words(&input),
                words(&weight),
                OperandsLaunch::new(bias, first, second),
                whole(output, 2),
                sizes(input.stride),
                stages,
                Fusion { has_norm: false, ..fusion },
            );
        }
    }
}

fn whole(handle: &Handle, element_bytes: u64) -> BufferArg {
    // SAFETY: the length is the buffer's own.
    unsafe {
        BufferArg::from_raw_parts(handle.clone(), (handle.size_in_used() / element_bytes) as usize)
    }
}
