//! What building kernels for absent GPUs needs: NVIDIA's `ptxas` and libdevice, AMD's device
//! libraries and run-time compiler, and Khronos's validator of SPIR-V.

use crate::{conda, system};
use std::env;
use std::path::Path;
use std::process::Command;

/// From conda-forge, since Debian's are too old for gfx942.
const PACKAGES: [&str; 5] = [
    "cuda-nvvm-tools=13.0",
    "cuda-nvcc-tools=13.0",
    "rocm-device-libs=6.4",
    "hip-runtime-amd=6.3",
    "spirv-tools",
];

struct Tool {
    variable: &'static str,
    folder: &'static str,
    /// What shows that it is in that folder.
    file: &'static str,
}

const TOOLS: [Tool; 4] = [
    Tool { variable: "CUDA_PATH", folder: "", file: "bin/ptxas" },
    Tool { variable: "HIP_DEVICE_LIB_PATH", folder: "lib/amdgcn/bitcode", file: "ocml.bc" },
    Tool { variable: "ROCM_PATH", folder: "", file: "lib/libhiprtc.so" },
    Tool { variable: "VULKAN_SDK", folder: "", file: "bin/spirv-val" },
];

/// Uses those that the environment names, and installs the others. `hip` is a folder with another HIP library.
pub fn configure(cargo: &mut Command, hip: Option<&Path>) -> anyhow::Result<()> {
    let mut runner = vec!["env".to_owned()];
    let prefix = std::path::absolute(system::target_folder().join("compilers"))?;
    for Tool { variable, folder, file } in
        TOOLS.into_iter().filter(|tool| env::var_os(tool.variable).is_none())
    {
        if !prefix.join(folder).join(file).exists() {
            conda::create(&prefix, &PACKAGES, variable)?;
        }
        runner.push(format!("{variable}={}", prefix.join(folder).display()));
    }
    if env::var_os("ROCM_PATH").is_none() {
        // That HIP needs a newer C++ library than the system's, which LLVM would have loaded first.
        runner.push(format!("LD_PRELOAD={}", prefix.join("lib/libstdc++.so.6").display()));
    }
    runner.extend(hip.map(|folder| format!("ROCM_PATH={}", folder.display())));
    // Build scripts watch these variables, so only the tests may see them.
    cargo
        .arg("--config")
        .arg(format!("target.'cfg(all())'.runner = {}", serde_json::to_string(&runner)?));
    Ok(())
}
