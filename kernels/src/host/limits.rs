//! Whether a device can hold a buffer, or run a plan.

use crate::{AttentionPlan, Capabilities, Footprint, KernelError, Kernels, StorePlan};
use turboquant_core::{Precision, QueryShape};

/// Buffers of a decode routine. The merge has one less, and each optional argument takes one more.
pub(super) const BINDINGS: usize = 9;
/// Those of every kernel where the device has fewer: WebGPU's eight, less the one of the scalars.
pub(super) const LEAST_BINDINGS: usize = 7;

impl Kernels {
    /// Whether the device can hold a cache of this size and precision.
    pub fn check_cache(
        &self,
        sequences: usize,
        pages_per_sequence: usize,
        precision: Precision,
    ) -> Result<(), KernelError> {
        if !self.capabilities.precisions.contains(&precision) {
            return Err(KernelError::UnsupportedPrecision { precision });
        }
        let layout = self.layout();
        let exact = [sequences, layout.kv_heads(), layout.exact_elements_per_head()];
        self.buffer_bytes(
            "the page pool",
            &[sequences, pages_per_sequence, layout.page_words()],
            4,
        )?;
        self.buffer_bytes("the exact tokens", &exact, precision.bytes()).map(drop)
    }

    /// The most pages that a pool on this device can have.
    pub fn max_pool_pages(&self) -> usize {
        self.largest_buffer(4) as usize / (4 * self.layout().page_words())
    }

    /// Whether the device can run `plan`.
    pub fn check_store_plan(&self, plan: StorePlan) -> Result<(), KernelError> {
        plan.check(&self.capabilities)
    }

    /// What `plan` takes of the device, if it can run on this layout.
    pub fn check_plan(&self, plan: AttentionPlan) -> Result<Footprint, KernelError> {
        Ok(plan.routine.footprint(plan.blueprint(self.spec, &self.capabilities)?))
    }

    /// Whether the device can run `plan`, and hold the scratch and output of such a call.
    pub fn check_attention(
        &self,
        sequences: usize,
        shape: QueryShape,
        plan: AttentionPlan,
    ) -> Result<(), KernelError> {
        // The output is smaller than the scratch.
        self.prepare_attention(sequences, shape, plan).map(drop)
    }

    /// Whether the device has the bindings for every optional part of [`Queries`] at once.
    pub fn check_options(&self) -> Result<(), KernelError> {
        check_bindings(&self.capabilities, BINDINGS + 2)
    }

    /// Whether the device can hold a contiguous tensor.
    pub fn check_tensor(
        &self,
        what: &'static str,
        dims: [usize; 4],
        precision: Precision,
    ) -> Result<(), KernelError> {
        self.buffer_bytes(what, &dims, precision.bytes()).map(drop)
    }

    /// Whether the device has the memory now for all of these buffers. CubeCL reports a failed allocation
    /// only when a result is read, so this makes them and asks. Their pages then serve the real ones.
    pub fn has_memory_for(&self, buffers: &[usize]) -> bool {
        let probes: Vec<_> = buffers.iter().map(|&bytes| self.client.empty(bytes)).collect();
        let is_granted = self.client.check(&probes).is_ok();
        drop(probes);
        if !is_granted {
            // Those that did fit would keep the memory from other streams and programs.
            let _ = self.client.memory_cleanup();
        }
        is_granted
    }

    /// Kernels index with 32 bits, which is faster.
    fn largest_buffer(&self, element_bytes: usize) -> u64 {
        self.capabilities.buffer_bytes.min(u64::from(u32::MAX) * element_bytes as u64)
    }

    /// The size of a buffer with these dimensions, if the device can hold it.
    pub(crate) fn buffer_bytes(
        &self,
        what: &'static str,
        dims: &[usize],
        element_bytes: usize,
    ) -> Result<usize, KernelError> {
        let needed =
            dims.iter().fold(element_bytes as u64, |bytes, &dim| bytes.saturating_mul(dim as u64));
        let available = self.largest_buffer(element_bytes);
        if needed <= available {
            Ok(needed as usize)
        } else {
            Err(KernelError::TooLarge { what, needed, available })
        }
    }
}

pub(super) fn check_bindings(device: &Capabilities, needed: usize) -> Result<(), KernelError> {
    let available = device.bindings;
    if needed <= available { Ok(()) } else { Err(KernelError::Bindings { needed, available }) }
}
