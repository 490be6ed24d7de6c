//! The choices that a launch of attention leaves open, and which of them a device can run.

use super::cooperative::Geometry;
use super::{mma, portable};
use crate::common::codes::Run;
use crate::common::spec::{Coding, Spec};
use crate::{Capabilities, KernelError, MatrixCores};
use serde::{Deserialize, Serialize};
use std::fmt;
use turboquant_core::Side;

/// The most parts that a sequence's tokens are split into.
pub const MAX_SPLITS: usize = 256;

/// The most 32-bit words in one load.
pub const MAX_VECTOR_WORDS: usize = 4;

/// The widest head whose sums and queries fit in the registers of a plane.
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
    /// Tensor cores fed from registers: NVIDIA from Ampere on, at head dims up to 256.
    RegisterMma,
    /// The same tensor cores, fed from tiles that a cube decodes once into shared memory: for long
    /// chunks of queries, at head dims up to 128.
    StagedMma,
    /// Any matrix cores that CubeCL reaches, at any plane width, fed from shared memory: at 2 to 8
    /// bits and head dims up to 256.
    Cooperative,
}

impl Routine {
    /// Every routine.
    pub const ALL: &[Self] =
        &[Self::Portable, Self::RegisterMma, Self::StagedMma, Self::Cooperative];
}

impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Portable => "portable",
            Self::RegisterMma => "register-mma",
            Self::StagedMma => "staged-mma",
            Self::Cooperative => "cooperative",
        })
    }
}

/// How to launch attention. Every plan that a device can run is right at every length;
/// they differ in speed, and in rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AttentionPlan {
    /// The way to read the codes.
    pub routine: Routine,
    /// Query rows that share a cube's pass over the codes: 4 or 8, or 16 on tensor cores. Staged, it
    /// is 16 or 32 for each plane, and cooperative, a power of two from 4 to 64.
    pub rows: usize,
    /// Units in a cube.
    pub units: usize,
    /// Tokens in one step of a cube if portable or cooperative, else of a plane.
    pub tile_tokens: usize,
    /// Copies of the pair table in shared memory. More copies mean fewer bank conflicts.
    pub table_copies: usize,
    /// The most words in one load of codes. A format may allow only fewer.
    pub vector_words: usize,
    /// Cubes that share the tokens of one sequence and head.
    pub splits: usize,
}

impl fmt::Display for AttentionPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { routine, rows, units, tile_tokens, table_copies, vector_words, splits } = self;
        write!(
            f,
            "{routine} rows={rows} units={units} tile={tile_tokens} copies={table_copies} \
             vector={vector_words} splits={splits}"
        )
    }
}

/// What a cube of a plan takes of its compute unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// Its shared memory.
    pub shared_bytes: usize,
    /// An estimate of each unit's registers, for the routines that keep their data there.
    pub registers: Option<usize>,
    /// Words in the widest load of codes that it makes.
    pub vector_words: usize,
}

/// The part of a plan that changes the generated code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Blueprint {
    pub spec: Spec,
    pub rows: usize,
    pub units: usize,
    pub tile_tokens: usize,
    pub table_copies: usize,
    pub vector_words: usize,
    /// Whether the portable routine unrolls its loops over a vector, which lets their loads overlap.
    pub unrolled: bool,
    /// Those of the cooperative routine.
    pub cores: Option<MatrixCores>,
    /// Whether values of next to no weight are skipped.
    pub sparse: bool,
}

impl Routine {
    /// The runs in which it reads keys and values.
    pub(super) fn runs(self, blueprint: Blueprint) -> [Run; 2] {
        match self {
            Self::Portable => [portable::key_run(blueprint), portable::value_run(blueprint)],
            Self::Cooperative => Side::BOTH.map(|side| Geometry::new(blueprint).run(side)),
            Self::RegisterMma | Self::StagedMma => {
                [mma::key_run(blueprint), mma::value_run(blueprint)]
            }
        }
    }

    pub(crate) fn footprint(self, blueprint: Blueprint) -> Footprint {
        let (shared_bytes, registers) = match self {
            Self::Portable => (portable::shared_bytes(blueprint), None),
            Self::RegisterMma => (mma::shared_bytes(blueprint), Some(mma::registers(blueprint))),
            Self::Cooperative => {
                let geometry = Geometry::new(blueprint);
                (geometry.shared_bytes(), Some(geometry.registers()))
            }
            Self::StagedMma => {
                (mma::staged::shared_bytes(blueprint), Some(mma::staged::registers(blueprint)))
            }
        };
        let [keys, values] = self.runs(blueprint).map(|run| run.vector_words());
        Footprint { shared_bytes, registers, vector_words: keys.max(values) }
    }
}

impl AttentionPlan {
    /// A plan of one split, with one copy of the table and the widest loads.
    pub const fn new(routine: Routine, rows: usize, units: usize, tile_tokens: usize) -> Self {
        let vector_words = MAX_VECTOR_WORDS;
        Self { routine, rows, units, tile_tokens, table_copies: 1, vector_words, splits: 1 }
    }

    /// The same with other splits, which needs no other decode kernel.
    #[must_use]
    pub const fn with_splits(self, splits: usize) -> Self {
        Self { splits, ..self }
    }

    pub(crate) fn blueprint(
        &self,
        spec: Spec,
        device: &Capabilities,
    ) -> Result<Blueprint, KernelError> {
        let Self { routine, rows, units, tile_tokens, table_copies, vector_words, splits } = *self;
        let require = |holds: bool, needs| {
            if holds { Ok(()) } else { Err(KernelError::Plan { plan: *self, needs }) }
        };
        let widest = spec.keys.part.padded_dim.max(spec.values.part.padded_dim);
        require((1..=MAX_SPLITS).contains(&splits), "1 to 256 splits")?;
        require(
            table_copies.is_power_of_two() && table_copies <= 32,
            "1, 2, 4, 8, 16 or 32 table copies",
        )?;
        require(matches!(vector_words, 1 | 2 | 4), "loads of 1, 2 or 4 words")?;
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
        let blueprint = Blueprint {
            spec,
            rows,
            units,
            tile_tokens,
            table_copies,
            vector_words,
            unrolled,
            cores: device.matrix_cores.filter(|_| routine == Routine::Cooperative),
            sparse: false,
        };
        let is_quantized =
            spec.keys.coding != Coding::Float16 && spec.values.coding != Coding::Float16;
        require(is_quantized || routine != Routine::Cooperative, "quantized keys and values")?;
        require(!spec.keys.is_qjl() || routine == Routine::Portable, "keys without QJL signs")?;
        require(
            routine == Routine::Portable || !device.has_few_bindings(),
            "9 buffers in a kernel",
        )?;
        let require_tensor_cores = || {
            require(device.register_mma, "m16n8k16 tensor cores")?;
            require(
                is_quantized || widest <= MAX_STAGED_DIM,
                "a head dim of at most 128 at 16 bits",
            )?;
            require(tile_tokens <= 64, "a tile of at most 64 tokens")
        };
        match routine {
            Routine::Portable => {
                require(matches!(rows, 4 | 8), "4 or 8 rows")?;
                require(tile_tokens <= units, "a unit for each token of a tile")?;
                require(
                    portable::value_units(spec) <= units,
                    "a unit for every 8 channels of a value",
                )?;
            }
            Routine::RegisterMma => {
                require_tensor_cores()?;
                require(matches!(rows, 4 | 8 | 16), "4, 8 or 16 rows")?;
                require(widest <= MAX_MMA_DIM, "a head dim of at most 256")?;
            }
            Routine::Cooperative => {
                require(blueprint.cores.is_some(), "cooperative matrices of f16")?;
                require(widest <= MAX_MMA_DIM, "a head dim of at most 256")?;
                require(matches!(rows, 4 | 8 | 16 | 32 | 64), "4, 8, 16, 32 or 64 rows")?;
                require(
                    units.is_power_of_two() && units >= rows.max(tile_tokens),
                    "a power of two of units, with one for each row and each token of a tile",
                )?;
                let geometry = Geometry::new(blueprint);
                require(
                    geometry.planes() >= geometry.row_blocks() * geometry.key_parts(),
                    "more planes for its rows",
                )?;
            }
            Routine::StagedMma => {
                require_tensor_cores()?;
                require(rows == units / 2 || rows == units, "16 or 32 rows for each plane")?;
                require(
                    (units / 2).is_multiple_of(tile_tokens),
                    "a tile that divides 16 tokens for each plane",
                )?;
                require(widest <= MAX_STAGED_DIM, "a head dim of at most 128")?;
            }
        }

        let shared_bytes = routine.footprint(blueprint).shared_bytes;
        if shared_bytes > device.shared_bytes {
            let available = device.shared_bytes;
            return Err(KernelError::SharedMemory { plan: *self, needed: shared_bytes, available });
        }
        Ok(blueprint)
    }
}
