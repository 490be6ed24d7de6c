//! The kernels of one cache on one GPU.

use crate::engine::Plan;
use crate::{Error, Routine};
use cubecl::device::WgpuDeviceKind;
use cubecl::{Device, RuntimeId};
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use turboquant_autotune::{Choice, Planner, for_lengths};
use turboquant_core::{Layout, Precision, Workload};
use turboquant_kernels::{AttentionPlan, DeviceTensor, KernelError, Kernels, SplitTable};

pub(crate) struct GpuEngine {
    pub kernels: Kernels,
    pub planner: Planner,
    pub routine: Routine,
    device: Device,
}

impl GpuEngine {
    pub fn new(layout: Layout, profile: Option<&Path>, device: &Device) -> Result<Self, Error> {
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
        turboquant_kernels::check_device(device).map_err(|error| unsupported(device, error))?;
        let kernels =
            Kernels::new(&device.client(), layout).map_err(|error| unsupported(device, error))?;
        let planner = Planner::new(&kernels, profile);
        let choice = planner
            .attention(&kernels, Workload::SMALLEST)
            .map_err(|error| unsupported(device, error))?;
        Ok(Self { kernels, planner, routine: routine_of(choice.plan), device: device.clone() })
    }

    pub fn choose(&self, workload: Workload) -> Result<Choice<AttentionPlan>, Error> {
        let choice = self.checked(self.planner.attention(&self.kernels, workload))?;
        self.checked(self.kernels.check_attention(
            workload.sequences,
            workload.queries,
            choice.plan,
        ))?;
        Ok(choice)
    }

    /// A batch whose longest context is well above its mean gets splits in proportion.
    pub fn plan(&self, workload: Workload, contexts: &[usize]) -> Result<Plan, Error> {
        let plan = self.choose(workload)?.plan;
        let is_ragged = 8 * contexts.iter().sum::<usize>() < 7 * contexts.len() * workload.context;
        if !is_ragged || self.kernels.check_options().is_err() {
            return Ok(Plan::Gpu(plan, None));
        }
        let plan = for_lengths(&self.kernels, plan, contexts, workload.queries);
        self.checked(self.kernels.check_attention(workload.sequences, workload.queries, plan))?;
        Ok(Plan::Gpu(plan, Some(self.checked(SplitTable::new(&self.kernels, contexts, plan))?)))
    }

    pub fn upload_sink_logits(&self, logits: &[f32]) -> Result<DeviceTensor, Error> {
        self.checked(self.kernels.check_options())?;
        let handle = self.kernels.client().create_from_slice(bytemuck::cast_slice(logits));
        self.checked(DeviceTensor::contiguous(handle, [1, logits.len(), 1, 1], Precision::F32))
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

pub(crate) fn routine_of(plan: AttentionPlan) -> Routine {
    match plan.routine {
        turboquant_kernels::Routine::RegisterMma => Routine::RegisterMma,
        turboquant_kernels::Routine::StagedMma => Routine::StagedMma,
        turboquant_kernels::Routine::Cooperative => Routine::Cooperative,
        _ => Routine::Portable,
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
