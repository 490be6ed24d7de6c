//! `--device`.

use crate::failure::BadInput;
use crate::output::note;
use burn::tensor::{DType, Device, Tensor};
use std::fmt;
use turboquant_kernels::{Gpu, GpuError};
use turboquant_verify::HostTensor;

#[derive(clap::Args)]
pub struct DeviceArgument {
    /// auto, cpu, wgpu[:N], cuda[:N] or hip[:N]; auto takes the best real GPU, or else the CPU
    #[arg(long, default_value = "auto")]
    device: String,
}

/// The device that a command runs on.
pub struct Chosen {
    pub device: Device,
    /// As `--device` takes it.
    pub label: String,
    pub gpu: Option<Gpu>,
}

/// Says why, if it passes one over.
pub fn usable_gpus() -> impl Iterator<Item = Gpu> {
    Gpu::try_all()
        .filter_map(|gpu| gpu.inspect_err(|error| note(format_args!("warning: {error}"))).ok())
}

impl DeviceArgument {
    pub fn open(&self) -> anyhow::Result<Chosen> {
        let gpu = match &*self.device.trim().to_lowercase() {
            "cpu" => None,
            "auto" => usable_gpus().find(|gpu| !gpu.capabilities.is_software),
            name => match Gpu::named(name) {
                Err(error @ GpuError::UnknownName { .. }) => {
                    return Err(BadInput(format!(
                        "{error}: expected auto, cpu, wgpu[:N], cuda[:N] or hip[:N]"
                    ))
                    .into());
                }
                other => Some(other?),
            },
        };
        Ok(match gpu {
            Some(gpu) => Chosen::gpu(&gpu),
            None => Chosen::cpu(),
        })
    }
}

impl Chosen {
    pub fn cpu() -> Self {
        Self { device: Device::flex(), label: "cpu".into(), gpu: None }
    }

    pub fn gpu(gpu: &Gpu) -> Self {
        #[cfg(any(feature = "wgpu", feature = "cuda", feature = "hip"))]
        return Self {
            device: Device::new(gpu.device.clone()),
            label: gpu.label(),
            gpu: Some(gpu.clone()),
        };
        #[cfg(not(any(feature = "wgpu", feature = "cuda", feature = "hip")))]
        unreachable!("a build with no GPU feature found {}", gpu.label())
    }

    pub fn is_gpu(&self) -> bool {
        self.gpu.is_some()
    }
}

impl fmt::Display for Chosen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.label)?;
        self.gpu.as_ref().map_or(Ok(()), |gpu| write!(f, " ({})", gpu.name))
    }
}

impl Drop for Chosen {
    /// The device's own thread must have finished before exiting unloads the driver under it.
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let _ = self.device.sync();
        }
    }
}

pub fn download(tensor: Tensor<4>) -> anyhow::Result<HostTensor> {
    let dims = tensor.dims();
    Ok(HostTensor::new(dims, tensor.try_into_data()?.convert_dtype(DType::F32).try_to_vec()?))
}
