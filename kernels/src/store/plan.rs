//! The choices that a launch of the store leaves open.

use super::{Phase, StoreBlueprint};
use crate::common::rotation::SEGMENT_QUADS;
use crate::common::spec::Spec;
use crate::{Capabilities, KernelError, MAX_VECTOR_WORDS};
use serde::{Deserialize, Serialize};
use std::fmt;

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

impl StorePlan {
    pub(crate) fn check(self, device: &Capabilities) -> Result<(), KernelError> {
        let require = |holds: bool, needs| {
            if holds { Ok(()) } else { Err(KernelError::StorePlan { plan: self, needs }) }
        };
        require(
            self.units.is_multiple_of(64) && (64..=device.max_units).contains(&self.units),
            "a multiple of 64 units, up to the device's limit",
        )?;
        require(matches!(self.vector_words, 1 | 2 | 4), "loads of 1, 2 or 4 words")?;
        require((1..=1024).contains(&self.cubes_per_compute_unit), "1 to 1,024 cubes")
    }

    /// The first that fits in shared memory. The last fits in the 16 KiB that every GPU has, at the
    /// usual page size and head dims up to 128.
    pub(super) fn blueprint(
        self,
        spec: Spec,
        phase: Phase,
        device: &Capabilities,
    ) -> StoreBlueprint {
        let unrolled = !device.is_software;
        let quads = spec.keys.quads().max(spec.values.quads());
        let blueprint = |units, shared_encoder| {
            let slice_quads = if phase == Phase::All && quads <= units { 1 } else { SEGMENT_QUADS };
            StoreBlueprint { spec, phase, units, slice_quads, shared_encoder, unrolled }
        };
        let (units, is_shared) =
            if phase == Phase::Encode { (self.units, self.shared_tables) } else { (128, false) };
        [blueprint(units, is_shared), blueprint(64, is_shared)]
            .into_iter()
            .find(|blueprint| blueprint.shared_bytes() <= device.shared_bytes)
            .unwrap_or(blueprint(64, false))
    }
}
