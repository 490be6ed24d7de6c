//! The choices that a launch of attention leaves open, and which of them a device can run.

use super::{mma, portable};
use crate::common::codes::Run;
use crate::common::spec::{Coding, Spec};
use crate::{Capabilities, KernelError};
use serde::{Deserialize, Serialize};
use std::fmt;

/// The most parts that a sequence's tokens are split into.
pub const MAX_SPLITS: usize = 256;

/// The widest head whose sums and queries fit in the registers of [`Routine::RegisterMma`].
const MAX_MMA_DIM: usize = 256;

/// The same, for the more rows that a plane of [`Routine::StagedMma`] has.
const MAX_STAGED_DIM: usize = 128;

/// A way to read the codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Routine {
    /// f32 arithmetic and shared memory: any GPU, any format.
    Portable,
    /// Tensor cores fed from registers: NVIDIA from Ampere on, at 2 to 8 bits and head dims up
    /// to 256.
    RegisterMma,
    /// The same tensor cores, fed from tiles that a cube decodes once into shared memory: for long
    /// chunks of queries, at head dims up to 128.
    StagedMma,
}

impl Routine {
    /// Every routine.
    pub const ALL: &[Self] = &[Self::Portable, Self::RegisterMma, Self::StagedMma];
}

impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Portable => "portable",
            Self::RegisterMma => "register-mma",
            Self::StagedMma => "staged-mma",
        })
    }
}

/// How to launch attention. Every plan that `Kernels::check_plan` accepts is right at every length;
/// they differ in speed, and in rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionPlan {
    /// The way to read the codes.
    pub routine: Routine,
    /// Query rows that share a cube's pass over the codes: 4 or 8, or 16 on tensor cores. Staged, it
    /// is 16 or 32 for each plane.
    pub rows: usize,
    /// Units in a cube.
    pub units: usize,
    /// Tokens in one step of a cube if portable, else of a plane.
    pub tile_tokens: usize,
    /// Copies of the pair table in shared memory. More copies mean fewer bank conflicts.
    pub table_copies: usize,
    /// Cubes that share the tokens of one sequence and head.
    pub splits: usize,
}

impl fmt::Display for AttentionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { routine, rows, units, tile_tokens, table_copies, splits } = self;
        write!(
            f,
            "{routine} rows={rows} units={units} tile={tile_tokens} copies={table_copies} splits={splits}"
        )
    }
}

/// The part of a plan that changes the generated code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Blueprint {
    pub spec: Spec,
    pub rows: usize,
    pub units: usize,
    pub tile_tokens: usize,
    pub table_copies: usize,
    /// Whether the portable routine unrolls its loops over a vector, which lets their loads overlap.
    pub unrolled: bool,
    /// Whether values of next to no weight are skipped.
    pub sparse: bool,
}

impl AttentionPlan {
    /// The runs in which the routine reads keys and values.
    pub(super) fn runs(&self, spec: Spec) -> [Run; 2] {
        match self.routine {
            Routine::Portable => [portable::key_run(spec), portable::value_run(spec)],
            Routine::RegisterMma | Routine::StagedMma => [mma::key_run(spec), mma::value_run(spec)],
        }
    }

    pub(crate) fn blueprint(
        &self,
        spec: Spec,
        device: &Capabilities,
    ) -> Result<Blueprint, KernelError> {
        let Self { routine, rows, units, tile_tokens, table_copies, splits } = *self;
        let require = |holds: bool, needs| {
            if holds { Ok(()) } else { Err(KernelError::Plan { plan: *self, needs }) }
        };
        let widest = spec.keys.part.padded_dim.max(spec.values.part.padded_dim);
        require((1..=MAX_SPLITS).contains(&splits), "1 to 256 splits")?;
        require(
            table_copies.is_power_of_two() && table_copies <= 32,
            "1, 2, 4, 8, 16 or 32 table copies",
        )?;
        require(
            units.is_multiple_of(32) && (32..=device.max_units).contains(&units),
            "a multiple of 32 units, up to the device's limit",
        )?;
        require(
            tile_tokens.is_power_of_two()
                && (16..=spec.layout.page_tokens()).contains(&tile_tokens),
            "a tile of a power of two of tokens, from 16 to a page",
        )?;
        // Unrolling only costs compile time on a processor, and too much of it for a wide head.
        let unrolled = !device.is_software && widest <= 256;
        let blueprint =
            Blueprint { spec, rows, units, tile_tokens, table_copies, unrolled, sparse: false };
        let require_tensor_cores = || {
            require(device.register_mma, "m16n8k16 tensor cores")?;
            require(tile_tokens <= 64, "a tile of at most 64 tokens")?;
            require(
                spec.keys.coding != Coding::Float16 && spec.values.coding != Coding::Float16,
                "quantized keys and values",
            )
        };
        let shared_bytes = match routine {
            Routine::Portable => {
                require(matches!(rows, 4 | 8), "4 or 8 rows")?;
                require(tile_tokens <= units, "a unit for each token of a tile")?;
                require(
                    portable::value_units(spec) <= units,
                    "a unit for every 8 channels of a value",
                )?;
                portable::shared_bytes(blueprint)
            }
            Routine::RegisterMma => {
                require_tensor_cores()?;
                require(matches!(rows, 4 | 8 | 16), "4, 8 or 16 rows")?;
                require(widest <= MAX_MMA_DIM, "a head dim of at most 256")?;
                mma::shared_bytes(blueprint)
            }
            Routine::StagedMma => {
                require_tensor_cores()?;
                require(rows == units / 2 || rows == units, "16 or 32 rows for each plane")?;
                require(
                    (units / 2).is_multiple_of(tile_tokens),
                    "a tile that divides 16 tokens for each plane",
                )?;
                require(widest <= MAX_STAGED_DIM, "a head dim of at most 128")?;
                mma::staged::shared_bytes(blueprint)
            }
        };

        if shared_bytes > device.shared_bytes {
            let available = device.shared_bytes;
            return Err(KernelError::SharedMemory { plan: *self, needed: shared_bytes, available });
        }
        Ok(blueprint)
    }
}
