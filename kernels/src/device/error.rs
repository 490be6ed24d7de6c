use super::runtime::Runtime;

/// Why there is no such GPU.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum GpuError {
    /// `name` is not a runtime with an optional index.
    #[error("unknown device `{name}`")]
    UnknownName { name: String },
    /// The feature of `runtime` is off.
    #[error("this build has no {runtime} support; build it with `--features {runtime}`")]
    NotBuilt { runtime: Runtime },
    /// `runtime` has no driver or no card.
    #[error("no {runtime} device was found; {}", what_to_install(*.runtime))]
    NoDevices { runtime: Runtime },
    /// `index` is above the `last` of `runtime`.
    #[error("there is no {runtime}:{index}; the last {runtime} device is {runtime}:{last}")]
    Index { runtime: Runtime, index: usize, last: usize },
    /// The card is a gfx950, which this build's CubeCL does not know.
    #[error(
        "CubeCL does not know gfx950 (MI350 and MI355) without a patch; build with `cargo xtask build --gfx950 --features hip`, or see docs/hardware.md for a workspace of your own"
    )]
    NeedsPatch,
    /// CubeCL does not know the AMD architecture `name`.
    #[error("CubeCL does not know the AMD architecture {name}; try `--device wgpu`")]
    UnknownArchitecture { name: String },
}

fn what_to_install(runtime: Runtime) -> &'static str {
    match runtime {
        Runtime::Cuda => "it needs an NVIDIA GPU, its driver and the CUDA toolkit",
        Runtime::Hip => "it needs an AMD GPU and ROCm",
        Runtime::Wgpu => {
            "it needs a Vulkan, Metal or DirectX 12 driver (on Debian, the packages \
             mesa-vulkan-drivers and libvulkan1 give a software one)"
        }
    }
}
