//! Finding and opening a GPU.

use super::{Capabilities, GpuError, Runtime, check_device};
use cubecl::Device;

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
