//! Whether a device can be opened.

use cubecl::device::WgpuDeviceKind;
use cubecl::{Device, RuntimeId};
use std::sync::{Mutex, PoisonError};

pub(super) fn check(device: &Device) -> Result<(), String> {
    if device.runtime() == RuntimeId::Cpu {
        Err("CubeCL's CPU runtime is not supported; use `Device::flex()`".into())
    } else if !is_present(device) {
        Err("there is no such device, or its driver is not installed".into())
    } else {
        turboquant_kernels::check_device(device).map_err(|error| error.to_string())
    }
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
