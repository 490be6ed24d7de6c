//! What building kernels for absent GPUs needs: NVIDIA's `ptxas` and libdevice, and AMD's device
//! libraries.

use crate::system::{self, run, works};
use anyhow::Context;
use std::env;
use std::process::Command;

/// Debian's are too old for gfx942.
const PACKAGES: [&str; 3] = ["cuda-nvvm-tools=13.0", "cuda-nvcc-tools=13.0", "rocm-device-libs"];
const FOLDERS: [(&str, &str); 2] =
    [("CUDA_PATH", ""), ("HIP_DEVICE_LIB_PATH", "lib/amdgcn/bitcode")];

/// Uses those that the environment names, and installs the others from conda-forge.
pub fn configure(cargo: &mut Command) -> anyhow::Result<()> {
    let prefix = std::path::absolute(system::target_folder().join("compilers"))?;
    for (variable, folder) in
        FOLDERS.into_iter().filter(|(variable, _)| env::var_os(variable).is_none())
    {
        if !prefix.join("bin/ptxas").exists() || !prefix.join(folder).exists() {
            let installer = ["micromamba", "mamba", "conda"]
                .into_iter()
                .find(|name| works(name, &["--version"]));
            let lack = || {
                format!("set {variable}, or install micromamba to fetch {}", PACKAGES.join(", "))
            };
            let mut install = Command::new(installer.with_context(lack)?);
            install.args([
                "create",
                "--quiet",
                "--yes",
                "--override-channels",
                "--channel",
                "conda-forge",
                "--prefix",
            ]);
            run(install.arg(&prefix).args(PACKAGES))?;
        }
        cargo.env(variable, prefix.join(folder));
    }
    Ok(())
}
