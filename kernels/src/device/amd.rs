//! CubeCL asserts, as it opens an AMD card, that it knows the architecture. This asks first.

use super::GpuError;
use cubecl::Device;
use cubecl_ir::amd::GfxArch;

/// Whether this build's CubeCL knows an AMD architecture, such as `gfx942`.
pub fn check_amd_architecture(name: &str) -> Result<(), GpuError> {
    let parsed = GfxArch::parse(name);
    match parsed.plane_dim() {
        Some(_) => Ok(()),
        None if parsed.name() == "gfx950" => Err(GpuError::NeedsPatch),
        None => Err(GpuError::UnknownArchitecture { name: parsed.name().to_owned() }),
    }
}

/// Whether CubeCL can open a device that is present.
pub fn check_device(device: &Device) -> Result<(), GpuError> {
    architecture_of(device).map_or(Ok(()), |name| check_amd_architecture(&name))
}

#[cfg(feature = "hip")]
fn architecture_of(device: &Device) -> Option<String> {
    use cubecl_hip_sys::{HIP_SUCCESS, hipGetDevicePropertiesR0600, is_available};
    let Device::Hip(card) = device else { return None };
    let mut properties = std::mem::MaybeUninit::zeroed();
    // SAFETY: the library is loaded, and it is given a struct of the type that it fills.
    let is_described = is_available()
        && unsafe { hipGetDevicePropertiesR0600(properties.as_mut_ptr(), card.index as _) }
            == HIP_SUCCESS;
    // SAFETY: it has been filled.
    let name = is_described.then(|| unsafe { properties.assume_init() }.gcnArchName)?;
    Some(name.iter().take_while(|&&byte| byte != 0).map(|&byte| char::from(byte as u8)).collect())
}

#[cfg(not(feature = "hip"))]
fn architecture_of(_: &Device) -> Option<String> {
    None
}
