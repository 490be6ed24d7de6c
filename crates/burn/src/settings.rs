//! What one layer is set to do.

use std::path::Path;
use std::sync::Arc;
use turboquant_core::Layout;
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
    pub layout: Layout,
    pub mode: Mode,
    pub softmax: Softmax,
    pub budget: Option<Budget>,
    pub profile: Option<Arc<Path>>,
}

/// A fixed size, which the first append allocates in full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Budget {
    Tokens(usize),
    Bytes(usize),
}
