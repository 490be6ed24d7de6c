//! What is fixed when a launch of the store is compiled.

use super::{balance, header, planes, quantize, samples};
use crate::common::rotation::SEGMENT_QUADS;
use crate::common::spec::{SideSpec, Spec};
use crate::{Capabilities, StorePlan};
use turboquant_core::protection::SAMPLES;

/// What one launch of the store does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Phase {
    Balance,
    Encode,
    Commit,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct StoreBlueprint {
    pub spec: Spec,
    pub phase: Phase,
    pub units: usize,
    /// Quads in a slice: one, or a segment's.
    pub slice_quads: usize,
    /// Whether the encoder's look-ups are first copied to shared memory, which pays for itself
    /// over a page but not over a token.
    pub shared_encoder: bool,
    /// Whether loops that only load are unrolled, which on a processor just costs compile time.
    pub unrolled: bool,
}

impl StoreBlueprint {
    /// The first that fits in shared memory. The last fits in the 16 KiB that every GPU has, at the
    /// usual page size and head dims up to 128.
    pub fn new(plan: StorePlan, spec: Spec, phase: Phase, device: &Capabilities) -> StoreBlueprint {
        let blueprint = |units, shared_encoder| Self {
            shared_encoder,
            ..Self::with_units(units, spec, phase, device)
        };
        let (units, is_shared) =
            if phase == Phase::Encode { (plan.units, plan.shared_tables) } else { (128, false) };
        [blueprint(units, is_shared), blueprint(64, is_shared)]
            .into_iter()
            .find(|blueprint| blueprint.shared_bytes() <= device.shared_bytes)
            .unwrap_or(blueprint(64, false))
    }

    pub fn with_units(units: usize, spec: Spec, phase: Phase, device: &Capabilities) -> Self {
        let quads = spec.keys.quads().max(spec.values.quads());
        let slice_quads = if phase == Phase::All && quads <= units { 1 } else { SEGMENT_QUADS };
        Self {
            spec,
            phase,
            units,
            slice_quads,
            shared_encoder: false,
            unrolled: !device.is_software,
        }
    }

    /// For the rotation, which has two quads of each unit or else its segment, and for a statistic's samples.
    pub fn scratch_quads(&self) -> usize {
        (self.slice_quads.max(2) * self.units).max(SAMPLES * samples::COLUMNS)
    }

    pub fn slice_channels(&self) -> usize {
        4 * self.slice_quads
    }

    pub fn slices(&self, side: SideSpec) -> usize {
        side.quads() / self.slice_quads
    }

    /// Units that work on one token: one for each slice of the wider side.
    pub fn units_per_token(&self) -> usize {
        self.slices(self.spec.keys).max(self.slices(self.spec.values))
    }

    pub fn encoder_words(&self) -> usize {
        if self.shared_encoder {
            self.spec.tables_size(|table| table.encoder_words).max(1)
        } else {
            1
        }
    }

    pub fn shared_bytes(&self) -> usize {
        let words = self.units * quantize::partials_per_unit(self.spec)
            + self.encoder_words()
            + planes::shared_words(self.spec);
        let balance =
            usize::from(self.has(Phase::Balance)) * balance::shared_bytes(self.spec.layout);
        4 * words + 16 * self.scratch_quads() + header::shared_bytes(self.spec) + balance
    }

    pub fn has(&self, phase: Phase) -> bool {
        let is_needed = phase != Phase::Balance || self.spec.format().protects_keys();
        is_needed && (self.phase == phase || self.phase == Phase::All)
    }
}
