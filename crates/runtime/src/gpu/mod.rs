//! Planning a step on a GPU. Its [`Kernels`] then run each layer.

mod open;
mod schedule;

pub use schedule::{BucketPlan, Plans, schedule};

use crate::Error;
use crate::plans::Planner;
use cubecl::Device;
use cubecl::prelude::Client;
use std::path::Path;
use turboquant_core::{Layout, Precision, Workload};
use turboquant_kernels::{DeviceTensor, KernelError, Kernels, Routine};

/// The kernels of one layout on one GPU, and their plans.
pub struct GpuEngine {
    /// The kernels.
    pub kernels: Kernels,
    /// Their plans.
    pub planner: Planner,
    /// That of a step of one token.
    pub routine: Routine,
    device: Device,
}

impl GpuEngine {
    /// With the plans of `profile`, before the user's own and the shipped ones.
    pub fn new(layout: Layout, profile: Option<&Path>, device: &Device) -> Result<Self, Error> {
        Self::through(&open(device)?, layout, profile, device)
    }

    /// The same, where `client` stands for the device.
    pub fn through(
        client: &Client,
        layout: Layout,
        profile: Option<&Path>,
        device: &Device,
    ) -> Result<Self, Error> {
        let kernels = Kernels::new(client, layout).map_err(|error| unsupported(device, error))?;
        let planner = Planner::new(&kernels, profile);
        let choice = planner
            .attention(&kernels, Workload::SMALLEST)
            .map_err(|error| unsupported(device, error))?;
        Ok(Self { kernels, planner, routine: choice.plan.routine, device: device.clone() })
    }

    /// A layer's learned sinks, as the kernels take them.
    pub fn upload_sink_logits(&self, logits: &[f32]) -> Result<DeviceTensor, Error> {
        self.checked(self.kernels.check_options())?;
        self.checked(DeviceTensor::upload(
            self.kernels.client(),
            logits,
            [1, logits.len(), 1, 1],
            Precision::F32,
        ))
    }

    /// Whether there is the memory now for all of these buffers. CubeCL reports a failed allocation only when a
    /// result is read, so this makes them and asks. Their pages then serve the real ones.
    pub(crate) fn has_memory_for(&self, buffers: &[usize]) -> bool {
        let client = self.kernels.client();
        let probes: Vec<_> = buffers.iter().map(|&bytes| client.empty(bytes)).collect();
        let is_granted = client.check(&probes).is_ok();
        drop(probes);
        if !is_granted {
            // Those that did fit would keep the memory from other streams and programs.
            let _ = client.memory_cleanup();
        }
        is_granted
    }

    /// With the device's name in any error.
    pub fn checked<T>(&self, result: Result<T, KernelError>) -> Result<T, Error> {
        result.map_err(|error| match error {
            KernelError::TooLarge { what, needed, available } => {
                Error::TooLarge { what, needed, available }
            }
            other => unsupported(&self.device, other),
        })
    }
}

/// The client of a device, if it is there and CubeCL can open it.
pub fn open(device: &Device) -> Result<Client, Error> {
    open::check(device).map_err(|reason| unsupported(device, reason)).map(|()| device.client())
}

fn unsupported(device: &Device, reason: impl ToString) -> Error {
    Error::Unsupported { device: format!("{device:?}"), reason: reason.to_string() }
}
