//! The GPUs that this build can reach.

use crate::{Capabilities, check_device};
use cubecl::Device;
use cubecl::device::WgpuDeviceKind;
use std::fmt;

/// A way to reach a GPU, the preferred first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Runtime {
    /// NVIDIA's own.
    Cuda,
    /// AMD's own.
    Hip,
    /// Vulkan, Metal or DirectX 12.
    Wgpu,
}

impl Runtime {
    /// Every runtime.
    pub const ALL: [Self; 3] = [Self::Cuda, Self::Hip, Self::Wgpu];

    /// Whether this build has it.
    pub const fn is_built(self) -> bool {
        match self {
            Self::Cuda => cfg!(feature = "cuda"),
            Self::Hip => cfg!(feature = "hip"),
            Self::Wgpu => cfg!(feature = "wgpu"),
        }
    }

    /// Its devices, with real GPUs before software ones. None is opened.
    pub fn devices(self) -> Vec<Device> {
        let any = match self {
            Self::Cuda => Device::Cuda(Default::default()),
            Self::Hip => Device::Hip(Default::default()),
            Self::Wgpu => Device::Wgpu(Default::default()),
        };
        let mut devices = Device::enumerate_all();
        devices.retain(|device| device.runtime() == any.runtime());
        devices.sort_by_key(|device| match device {
            Device::Wgpu(adapter) => match adapter.kind {
                WgpuDeviceKind::DiscreteGpu(_) => 0,
                WgpuDeviceKind::Cpu => 2,
                _ => 1,
            },
            _ => 0,
        });
        devices
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "cuda",
            Self::Hip => "hip",
            Self::Wgpu => "wgpu",
        })
    }
}

/// An open GPU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gpu {
    /// How it is reached.
    pub runtime: Runtime,
    /// Its place among that runtime's [`devices`](Runtime::devices).
    pub index: usize,
    /// The name that its driver gives it.
    pub name: String,
    /// CubeCL's device.
    pub device: Device,
    /// What it can do.
    pub capabilities: Capabilities,
}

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

impl Gpu {
    /// Opens the GPUs one by one, the preferred first.
    pub fn all() -> impl Iterator<Item = Self> {
        Self::try_all().flatten()
    }

    /// The same, with the reason for each that cannot be opened.
    pub fn try_all() -> impl Iterator<Item = Result<Self, GpuError>> {
        Runtime::ALL.into_iter().flat_map(|runtime| {
            let devices = runtime.devices().into_iter().enumerate();
            devices.map(move |(index, device)| Self::open(runtime, index, device))
        })
    }

    /// Opens the GPU named `wgpu`, `cuda` or `hip`, with an optional `:N`.
    pub fn named(name: &str) -> Result<Self, GpuError> {
        let unknown = || GpuError::UnknownName { name: name.to_owned() };
        let (runtime, index) = name.trim().split_once(':').unwrap_or((name.trim(), "0"));
        let is_meant = |known: &Runtime| known.to_string().eq_ignore_ascii_case(runtime);
        let runtime = Runtime::ALL.into_iter().find(is_meant).ok_or_else(unknown)?;
        let index: usize = index.parse().map_err(|_| unknown())?;

        let devices = runtime.devices();
        match (devices.get(index), devices.len()) {
            (Some(device), _) => Self::open(runtime, index, device.clone()),
            (None, 0) if !runtime.is_built() => Err(GpuError::NotBuilt { runtime }),
            (None, 0) => Err(GpuError::NoDevices { runtime }),
            (None, count) => Err(GpuError::Index { runtime, index, last: count - 1 }),
        }
    }

    fn open(runtime: Runtime, index: usize, device: Device) -> Result<Self, GpuError> {
        check_device(&device)?;
        let client = device.client();
        let name = client.properties().identity.name.clone();
        Ok(Self { runtime, index, name, device, capabilities: Capabilities::of(&client) })
    }

    /// Waits for the work that this thread has queued, whether it succeeds or not.
    pub fn wait_until_idle(&self) {
        let _ = cubecl::future::block_on(self.device.client().sync());
    }

    /// The name that [`named`](Self::named) takes.
    pub fn label(&self) -> String {
        format!("{}:{}", self.runtime, self.index)
    }
}
