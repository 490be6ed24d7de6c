//! What a run was made on.

use serde::{Deserialize, Serialize};
use std::process::Command;
use std::{env, fs, thread};
use turboquant_benches::{cpu_read_bandwidth, gpu_read_bandwidth};
use turboquant_core::Precision;
use turboquant_kernels::{Gpu, Runtime};

/// The commit that this was built from.
pub const COMMIT: &str = env!("TURBOQUANT_COMMIT");

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Api {
    Cuda,
    Hip,
    /// wgpu when it compiles to SPIR-V, whose routines and times are not those of WGSL on the same card.
    Vulkan,
    Wgpu,
    Cpu,
}

impl Api {
    fn of(gpu: &Gpu) -> Self {
        match gpu.runtime {
            Runtime::Cuda => Self::Cuda,
            Runtime::Hip => Self::Hip,
            _ if gpu.device.client().name() == "wgpu<spirv>" => Self::Vulkan,
            _ => Self::Wgpu,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Machine {
    pub device: String,
    pub runtime: Api,
    pub driver: Option<String>,
    pub commit: String,
    /// Of queries, keys and values.
    pub dtype: String,
    pub read_bandwidth_gb_s: f64,
}

pub(crate) fn precision_on(gpu: Option<&Gpu>) -> Precision {
    gpu.map_or(Precision::F32, |gpu| gpu.capabilities.usual_precision())
}

impl Machine {
    pub fn measure(gpu: Option<&Gpu>) -> anyhow::Result<Self> {
        Ok(Self {
            device: gpu.map_or_else(processor, |gpu| gpu.name.clone()),
            runtime: gpu.map_or(Api::Cpu, Api::of),
            driver: gpu.and_then(driver_of),
            commit: COMMIT.into(),
            dtype: precision_on(gpu).to_string(),
            read_bandwidth_gb_s: gpu
                .map_or_else(cpu_read_bandwidth, |gpu| gpu_read_bandwidth(&gpu.device.client()))?,
        })
    }

    pub fn is_cpu(&self) -> bool {
        self.runtime == Api::Cpu
    }

    pub fn label(&self) -> String {
        match self.runtime {
            Api::Cuda => format!("{}, CUDA", self.device),
            Api::Hip => format!("{}, HIP", self.device),
            Api::Vulkan => format!("{}, Vulkan", self.device),
            Api::Wgpu => format!("{}, wgpu", self.device),
            Api::Cpu => self.device.clone(),
        }
    }
}

fn processor() -> String {
    let listing = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let name = listing.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
    let threads = thread::available_parallelism().map_or(1, usize::from);
    format!("{}, {threads} threads", name.map_or(env::consts::ARCH, |(_, name)| name.trim()))
}

/// The version of a GPU's driver. CubeCL does not pass it on, so the system is asked.
pub fn driver_of(gpu: &Gpu) -> Option<String> {
    let output_of = |program, arguments: &[&str]| {
        String::from_utf8(Command::new(program).args(arguments).output().ok()?.stdout).ok()
    };
    let text = if gpu.name.contains("NVIDIA") {
        output_of("nvidia-smi", &["--query-gpu=driver_version", "--format=csv,noheader"])
    } else if gpu.name.contains("AMD") {
        fs::read_to_string("/sys/module/amdgpu/version").ok()
    } else if gpu.name.contains("Apple") {
        output_of("sw_vers", &["-productVersion"]).map(|version| format!("macOS {version}"))
    } else {
        None
    };
    text?.lines().next().map(|line| line.trim().to_owned())
}
