use crate::{AttentionPlan, StorePlan};
use turboquant_core::{Format, Precision};

/// Why a launch was refused. Nothing has run when one is returned.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum KernelError {
    #[error("the GPU kernels do not have the format `{format}`; use the CPU, or pre-dequant mode")]
    Format { format: Format },
    #[error("the kernels need {needed} buffer bindings, and this device has {available}")]
    Bindings { needed: usize, available: usize },
    #[error("the kernel needs cubes of {needed} units, and this device has {available}")]
    Units { needed: usize, available: usize },
    #[error("this device does not support {precision}")]
    UnsupportedPrecision { precision: Precision },
    #[error("the plan `{plan}` needs {needs}")]
    Plan { plan: AttentionPlan, needs: &'static str },
    #[error(
        "the plan `{plan}` needs {needed} bytes of shared memory, and this device has {available}"
    )]
    SharedMemory { plan: AttentionPlan, needed: usize, available: usize },
    #[error(
        "{what} would take {needed} bytes, and the largest buffer on this device is {available}"
    )]
    TooLarge { what: &'static str, needed: u64, available: u64 },
    #[error("expected {what} of shape {expected:?}, got {given:?}")]
    Shape { what: &'static str, expected: [usize; 4], given: [usize; 4] },
    #[error("expected {what} in {expected}, got {given}")]
    Precision { what: &'static str, expected: Precision, given: Precision },
    #[error(
        "a tensor of shape {dims:?} and strides {strides:?} is empty, or reaches past its {bytes} bytes"
    )]
    Strides { dims: [usize; 4], strides: [usize; 4], bytes: u64 },
    #[error(
        "expected at most {most} causal queries, got {given}: the exact tokens of earlier ones are gone"
    )]
    CausalQueries { given: usize, most: usize },
    #[error("the plan `{plan}` needs {needs}")]
    StorePlan { plan: StorePlan, needs: &'static str },
    #[error("there is no sequence {given}: the cache has {sequences}")]
    Sequence { given: usize, sequences: usize },
    #[error("expected a split table of {expected} sequences, got one of {given}")]
    SplitTable { expected: usize, given: usize },
    #[error("the rows reach to byte {needed} of a buffer of {available}")]
    Rows { needed: u64, available: u64 },
    #[error("the cache was made for another layout")]
    ForeignCache,
    #[error("those matrix cores are another device's")]
    ForeignCores,
}
