//! The stand-in for the HIP library, as a folder that `ROCM_PATH` can name.

use crate::system::{self, run};
use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::fs;
use std::path::PathBuf;

pub fn provide() -> anyhow::Result<PathBuf> {
    run(system::cargo().args(["build", "--release", "--package", "turboquant-interpreter"]))?;
    let (target, library) =
        (system::target_folder(), |name| format!("{DLL_PREFIX}{name}{DLL_SUFFIX}"));
    let folder = std::path::absolute(target.join("interpreter"))?;
    fs::create_dir_all(&folder)?;
    for name in ["amdhip64", "hiprtc"] {
        fs::copy(
            target.join("release").join(library("turboquant_interpreter")),
            folder.join(library(name)),
        )?;
    }
    Ok(folder)
}
