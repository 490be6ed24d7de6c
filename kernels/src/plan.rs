//! The choices that a launch leaves open.

use serde::{Deserialize, Serialize};
use std::fmt;

/// The most parts that a sequence's tokens are split into.
pub const MAX_SPLITS: usize = 256;

/// The most 32-bit words in one load.
pub const MAX_VECTOR_WORDS: usize = 4;

/// A way to read the codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Routine {
    /// f32 arithmetic and shared memory: any GPU, any format.
    Portable,
    /// f32 arithmetic fed from registers, for planes of 32 units or more that have shuffles, at head dims up to 256.
    Subgroup,
    /// Tensor cores fed from registers: NVIDIA's from Ampere on and AMD's from the MI200, at head dims up to 256.
    RegisterMma,
    /// The same tensor cores, fed from 16-bit tiles that a slab of the codes is first expanded into: for long
    /// chunks of queries, at head dims up to 256.
    StagedMma,
    /// The staged routine on Hopper's `wgmma`, at head dims up to 128.
    WarpgroupMma,
    /// The register routine's tensor cores for a latent, whose channels the planes divide.
    LatentMma,
}

impl Routine {
    /// Every routine.
    pub const ALL: &[Self] = &[
        Self::Portable,
        Self::Subgroup,
        Self::RegisterMma,
        Self::StagedMma,
        Self::WarpgroupMma,
        Self::LatentMma,
    ];

    /// Whether it expands the codes first, which pays only for many query rows.
    pub fn is_staged(self) -> bool {
        matches!(self, Self::StagedMma | Self::WarpgroupMma)
    }
}

impl fmt::Display for Routine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Portable => "portable",
            Self::Subgroup => "subgroup",
            Self::RegisterMma => "register-mma",
            Self::StagedMma => "staged-mma",
            Self::WarpgroupMma => "warpgroup-mma",
            Self::LatentMma => "latent-mma",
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
    /// is 16 or 32 for each plane.
    pub rows: usize,
    /// Units in a cube.
    pub units: usize,
    /// Tokens in one step of a cube or, in the register routine, of a plane.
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

/// Query rows from which expanding the codes once for all of them pays.
pub const STAGED_ROWS: usize = 256;

/// The scratch that a staged routine expands the codes into, at most. A longer context takes more slabs.
pub const STAGED_BYTES: usize = 128 << 20;

/// The registers of a unit with which 16 planes share one of NVIDIA's compute units.
pub const SHARING_REGISTERS: usize = 128;

/// What a cube of a plan takes of its compute unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// Its shared memory, with what it takes to write a decode's output if it can.
    pub shared_bytes: usize,
    /// An estimate of each unit's registers, for the routines that keep their data there.
    pub registers: Option<usize>,
    /// Words in the widest load of codes that it makes.
    pub vector_words: usize,
    /// Tokens in one step of the cube. A split of fewer leaves some of its units idle.
    pub step_tokens: usize,
    /// The scratch that one tile takes, if the routine is staged.
    pub tile_bytes: Option<usize>,
}

impl AttentionPlan {
    /// A plan of one split, with one copy of the table and the widest loads.
    pub const fn new(routine: Routine, rows: usize, units: usize, tile_tokens: usize) -> Self {
        let vector_words = MAX_VECTOR_WORDS;
        Self { routine, rows, units, tile_tokens, table_copies: 1, vector_words, splits: 1 }
    }

    /// The same with so many copies of the table.
    #[must_use]
    pub const fn with_copies(self, table_copies: usize) -> Self {
        Self { table_copies, ..self }
    }

    /// The same with other splits, which needs no other decode kernel.
    #[must_use]
    pub const fn with_splits(self, splits: usize) -> Self {
        Self { splits, ..self }
    }
}

/// How to code a long chunk. Every plan writes the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct StorePlan {
    /// Units in a cube.
    pub units: usize,
    /// The most words in one load of keys or values.
    pub vector_words: usize,
    /// Whether each cube copies the encoder's tables to shared memory, if they fit.
    pub shared_tables: bool,
    /// Cubes for each compute unit. Past that a cube takes several pages, which spreads the cost of
    /// copying the tables.
    pub cubes_per_compute_unit: usize,
}

impl Default for StorePlan {
    fn default() -> Self {
        Self {
            units: 128,
            vector_words: MAX_VECTOR_WORDS,
            shared_tables: true,
            cubes_per_compute_unit: 8,
        }
    }
}

impl fmt::Display for StorePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { units, vector_words, shared_tables, cubes_per_compute_unit } = self;
        let tables = if *shared_tables { "shared" } else { "global" };
        write!(
            f,
            "store units={units} vector={vector_words} tables={tables} cubes={cubes_per_compute_unit}"
        )
    }
}

/// Replaces each of `items` by a copy for each of `choices`. With none, they stay as they are.
pub fn vary<T: Clone, C: Clone>(items: &mut Vec<T>, choices: &[C], set: impl Fn(&mut T, C)) {
    if choices.is_empty() {
        return;
    }
    for item in std::mem::take(items) {
        items.extend(choices.iter().map(|choice| {
            let mut item = item.clone();
            set(&mut item, choice.clone());
            item
        }));
    }
}
