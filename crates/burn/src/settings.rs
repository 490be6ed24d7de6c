//! What one layer is set to do.

use std::path::Path;
use std::sync::Arc;
use turboquant_core::{Format, Layout};
use turboquant_runtime::Softmax;

/// How attention gets at the codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// It reads them where they are. A GPU can for each format that [`is_fused`](crate::Format::is_fused),
    /// and the CPU for all.
    #[default]
    Packed,
    /// Tokens go through the host's codec into a dense cache. That has the format's loss and none of
    /// its savings, and works for every format on every burn backend. Each call waits for the device.
    PreDequant,
}

/// A config that has been checked.
#[derive(Clone)]
pub(crate) struct Settings {
    pub format: Format,
    /// With ageing, that of the recent tier.
    pub layout: Layout,
    pub old: Option<Layout>,
    /// The layer of a pool whose cache it reads.
    pub source: Option<usize>,
    pub mode: Mode,
    pub softmax: Softmax,
    pub budget: Option<Budget>,
    pub profile: Option<Arc<Path>>,
}

impl Settings {
    /// Those of its one cache, or of its recent and its old tier. A learned sink counts once.
    pub fn tiers(&self) -> Vec<Self> {
        let softmax = Softmax { sink_logits: None, ..self.softmax.clone() };
        let old = self.old.map(|layout| Self { layout, softmax, ..self.clone() });
        [self.clone()].into_iter().chain(old).collect()
    }
}

/// A fixed size, which the first append allocates in full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Budget {
    Tokens(usize),
    Bytes(usize),
}
