use crate::{AttentionPlan, Routine, StorePlan};
use turboquant_core::{Format, Precision};

/// Why a launch was refused. Nothing has run when one is returned.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum KernelError {
    /// `format` is not fused.
    #[error("the GPU kernels do not have the format `{format}`; use the CPU, or pre-dequant mode")]
    Format { format: Format },
    /// A kernel has `needed` buffers, and the device allows `available`.
    #[error("the kernels need {needed} buffer bindings, and this device has {available}")]
    Bindings { needed: usize, available: usize },
    /// A cube has `needed` units, and the device allows `available`.
    #[error("the kernel needs cubes of {needed} units, and this device has {available}")]
    Units { needed: usize, available: usize },
    /// The device lacks `precision`.
    #[error("this device does not support {precision}")]
    UnsupportedPrecision { precision: Precision },
    /// The device or the layout lacks what `routine` `needs` under any plan.
    #[error("the {routine} routine needs {needs}")]
    Capability { routine: Routine, needs: &'static str },
    /// `plan` lacks what it `needs`.
    #[error("the plan `{plan}` needs {needs}")]
    Plan { plan: AttentionPlan, needs: &'static str },
    /// `plan` takes `needed` bytes of shared memory, and the device has `available`.
    #[error(
        "the plan `{plan}` needs {needed} bytes of shared memory, and this device has {available}"
    )]
    SharedMemory { plan: AttentionPlan, needed: usize, available: usize },
    /// `what` has `needed` bytes, and a buffer at most `available`.
    #[error(
        "{what} would take {needed} bytes, and the largest buffer on this device is {available}"
    )]
    TooLarge { what: &'static str, needed: u64, available: u64 },
    /// `what` has the `given` shape, and not the `expected`.
    #[error("expected {what} of shape {expected:?}, got {given:?}")]
    Shape { what: &'static str, expected: [usize; 4], given: [usize; 4] },
    /// `what` has the `given` type, and not the `expected`.
    #[error("expected {what} in {expected}, got {given}")]
    Precision { what: &'static str, expected: Precision, given: Precision },
    /// A view of `dims` and `strides` does not lie in a buffer of `bytes`.
    #[error(
        "a tensor of shape {dims:?} and strides {strides:?} is empty, is misaligned, or reaches past its {bytes} bytes"
    )]
    Strides { dims: [usize; 4], strides: [usize; 4], bytes: u64 },
    /// The device or `plan` itself lacks what it `needs`.
    #[error("the plan `{plan}` needs {needs}")]
    StorePlan { plan: StorePlan, needs: &'static str },
    /// A step's sequences and its plan do not agree.
    #[error("cannot run the step: {reason}")]
    Step { reason: &'static str },
    /// Some rows reach to the `needed` byte of a buffer of `available`.
    #[error("the rows reach to byte {needed} of a buffer of {available}, or are misaligned")]
    Rows { needed: u64, available: u64 },
    /// The step is of another layout, or names a page or slot that the cache lacks.
    #[error("the cache is not the one that the step was planned for")]
    ForeignCache,
}

impl KernelError {
    /// Whether it names something that the device or the format lacks, and not a fault of the call or its plan.
    #[doc(hidden)]
    pub fn is_missing_capability(&self) -> bool {
        matches!(
            self,
            Self::Format { .. }
                | Self::Bindings { .. }
                | Self::UnsupportedPrecision { .. }
                | Self::Capability { .. }
        )
    }
}
