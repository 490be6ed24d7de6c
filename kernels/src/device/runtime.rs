//! CubeCL's runtimes.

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
