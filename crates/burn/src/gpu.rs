//! The kernels of one cache on one GPU.

use crate::{Error, Routine};
use cubecl::device::WgpuDeviceKind;
use cubecl::{Device, RuntimeId};
use std::sync::{Mutex, PoisonError};
use turboquant_autotune::default_plan;
use turboquant_core::{Layout, Workload};
use turboquant_kernels::{AttentionPlan, KernelError, Kernels};

pub(crate) struct GpuEngine {
    pub kernels: Kernels,
    pub routine: Routine,
    device: Device,
}

impl GpuEngine {
    pub fn new(layout: Layout, device: &Device) -> Result<Self, Error> {
        if device.runtime() == RuntimeId::Cpu {
            return Err(unsupported(
                device,
                "CubeCL's CPU runtime is not supported; use `Device::flex()`",
            ));
        }
        if !is_present(device) {
            return Err(unsupported(
                device,
                "there is no such device, or its driver is not installed",
            ));
        }
        let kernels =
            Kernels::new(&device.client(), layout).map_err(|error| unsupported(device, error))?;
        let plan = default_plan(&kernels, Workload::SMALLEST)
            .map_err(|error| unsupported(device, error))?;
        let routine = match plan.routine {
            turboquant_kernels::Routine::RegisterMma => Routine::RegisterMma,
            _ => Routine::Portable,
        };
        Ok(Self { kernels, routine, device: device.clone() })
    }

    pub fn plan(&self, workload: Workload) -> Result<AttentionPlan, Error> {
        let plan = self.checked(default_plan(&self.kernels, workload))?;
        self.checked(self.kernels.check_attention(workload.sequences, workload.queries, plan))?;
        Ok(plan)
    }

    pub fn checked<T>(&self, result: Result<T, KernelError>) -> Result<T, Error> {
        result.map_err(|error| match error {
            KernelError::TooLarge { what, needed, available } => {
                Error::TooLarge { what, needed, available }
            }
            other => unsupported(&self.device, other),
        })
    }
}

fn unsupported(device: &Device, reason: impl ToString) -> Error {
    Error::UnsupportedDevice { device: format!("{device:?}"), reason: reason.to_string() }
}

/// Opening an absent device panics. Looking for one loads its driver, so each is looked for once.
fn is_present(device: &Device) -> bool {
    static FOUND: Mutex<Vec<Device>> = Mutex::new(Vec::new());
    let mut found = FOUND.lock().unwrap_or_else(PoisonError::into_inner);
    let is_the_callers = matches!(device, Device::Wgpu(adapter) if matches!(adapter.kind, WgpuDeviceKind::Existing(_)));
    if !found.contains(device)
        && (is_the_callers || Device::enumerate(device.to_id()).contains(&device.to_id()))
    {
        found.push(device.clone());
    }
    found.contains(device)
}
