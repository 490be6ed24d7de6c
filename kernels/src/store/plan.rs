//! The choices that a launch of the store leaves open.

use super::{Phase, StoreBlueprint};
use crate::common::spec::Spec;
use crate::{Capabilities, KernelError};
use std::fmt;

/// How to code a long chunk. Every plan writes the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct StorePlan {
    /// Units in a cube.
    pub units: usize,
    /// Cubes for each compute unit. Past that a cube takes several pages, which spreads the cost of
    /// copying the encoder to shared memory.
    pub cubes_per_compute_unit: usize,
}

impl Default for StorePlan {
    fn default() -> Self {
        Self { units: 128, cubes_per_compute_unit: 8 }
    }
}

impl fmt::Display for StorePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "store units={} cubes={}", self.units, self.cubes_per_compute_unit)
    }
}

impl StorePlan {
    pub(crate) fn check(self, device: &Capabilities) -> Result<(), KernelError> {
        let Self { units, cubes_per_compute_unit } = self;
        let fits = units.is_multiple_of(64) && (64..=device.max_units).contains(&units);
        if fits && (1..=1024).contains(&cubes_per_compute_unit) {
            Ok(())
        } else {
            Err(KernelError::StorePlan { plan: self, max_units: device.max_units })
        }
    }

    /// The first that fits in shared memory. The last fits in the 16 KiB that every GPU has.
    pub(super) fn blueprint(
        self,
        spec: Spec,
        phase: Phase,
        device: &Capabilities,
    ) -> StoreBlueprint {
        let unrolled = !device.is_software;
        let blueprint =
            |units, shared_encoder| StoreBlueprint { spec, phase, units, shared_encoder, unrolled };
        let is_long = phase == Phase::Encode;
        [blueprint(if is_long { self.units } else { 128 }, is_long), blueprint(64, is_long)]
            .into_iter()
            .find(|blueprint| blueprint.shared_bytes() <= device.shared_bytes)
            .unwrap_or(blueprint(64, false))
    }
}
