//! LLVM for the CUDA and HIP builds.
//!
//! CubeCL links LLVM 23, which its build script downloads from GitHub unless it finds it in the
//! user's data folder. Debian's LLVM 22 serves as well, so the build gets a data folder of its own
//! in which that one stands in.

use crate::system::{install, target_folder, works};
use std::process::Command;
use std::{env, fs};

const PACKAGES: [&str; 4] = ["llvm-22-dev", "liblld-22-dev", "libpolly-22-dev", "libzstd-dev"];
/// Where `tracel-llvm-bundler` looks.
const BUNDLE: &str = "tracel/tracel-llvm-23.1.0-4";
/// CubeCL uses nothing that needs Z3 or libxml2, and the build script cannot parse Z3's path.
const LLVM_CONFIG: &str =
    "#!/bin/sh\nllvm-config-22 \"$@\" | sed -e 's#[^ ]*libz3\\.so##g' -e 's#-lxml2##g'\n";
/// With no toolkit to ask, build for CUDA 13.0.
const CUDA_VERSION: &str = "13000";

pub fn configure(cargo: &mut Command) -> anyhow::Result<()> {
    if env::var_os("CUDARC_CUDA_VERSION").is_none() && !works("nvcc", &["--version"]) {
        cargo.env("CUDARC_CUDA_VERSION", CUDA_VERSION);
    }
    if let Err(error) = install(&PACKAGES) {
        eprintln!(
            "warning: cannot install {} ({error}), so CubeCL will download its own LLVM",
            PACKAGES.join(" ")
        );
        return Ok(());
    }

    let data_home = std::path::absolute(target_folder().join("llvm"))?;
    let bundle = data_home.join(BUNDLE);
    let script = bundle.join("bin/llvm-config");
    if fs::read_to_string(&script).ok().as_deref() != Some(LLVM_CONFIG) {
        fs::create_dir_all(bundle.join("bin"))?;
        fs::write(bundle.join(".tracel-llvm-installed"), "")?;
        fs::write(&script, LLVM_CONFIG)?;
        #[cfg(unix)]
        fs::set_permissions(&script, std::os::unix::fs::PermissionsExt::from_mode(0o755))?;
    }
    cargo.env("XDG_DATA_HOME", data_home);
    Ok(())
}
