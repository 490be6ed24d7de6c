//! PTX, and what `ptxas` makes of it.

use crate::{CompileError, Kernel, Output, Resources};
use cubecl::ir::nvidia::SmArch;
use cubecl_llvm::nvptx::ptx_version::PtxVersion;
use cubecl_llvm::{LlvmTarget, PlironArtifact, PlironCompiler, PlironOptions};
use std::path::Path;
use std::process::Command;

/// The oldest driver that the PTX is for.
const CUDA_VERSION: i32 = 12_080;

pub(super) fn write(kernel: &Kernel, version: u32, folder: &Path) -> Result<Output, CompileError> {
    let options = PlironOptions {
        sm_arch: Some(SmArch::new(version, true)),
        ptx_version: PtxVersion::for_driver(CUDA_VERSION),
        grid_constants: true,
        ..Default::default()
    };
    let module = match kernel.compile(PlironCompiler { target: LlvmTarget::Nvptx }, &options) {
        Ok(PlironArtifact::NvptxCode(module)) => module,
        Ok(_) => unreachable!("that target gives PTX"),
        Err(error) if error.to_string().contains("CUDA_PATH") => {
            return Err(kernel.unavailable("the CUDA toolkit's libdevice: set CUDA_PATH"));
        }
        Err(error) => return Err(error),
    };
    let ptx: Vec<u8> =
        module.ptx.iter().map(|&byte| byte as u8).take_while(|&byte| byte != 0).collect();
    let output = kernel.write(folder, "ptx", &ptx, module.shared_memory_size)?;
    Ok(Output { resources: assemble(kernel, &output.file, version)?, ..output })
}

/// Writes a cubin beside the PTX, if there is a `ptxas`.
fn assemble(kernel: &Kernel, ptx: &Path, version: u32) -> Result<Option<Resources>, CompileError> {
    let in_toolkit =
        std::env::var_os("CUDA_PATH").map(|toolkit| Path::new(&toolkit).join("bin/ptxas"));
    let architecture = format!("--gpu-name=sm_{version}{}", if version >= 90 { "a" } else { "" });
    let mut runs = in_toolkit.into_iter().chain(["ptxas".into()]).map(|ptxas| {
        Command::new(ptxas)
            .args(["--verbose", &architecture, "--output-file"])
            .args([&ptx.with_extension("cubin"), ptx])
            .output()
    });
    let Some(run) = runs.find_map(Result::ok) else { return Ok(None) };
    let said = String::from_utf8_lossy(&run.stderr);
    let resources = resources(&said).filter(|_| run.status.success());
    resources.map(Some).ok_or_else(|| kernel.failure(format_args!("ptxas said: {said}")))
}

fn resources(said: &str) -> Option<Resources> {
    let number_before = |unit| said.split_once(unit)?.0.rsplit(' ').next()?.parse().ok();
    Some(Resources {
        registers: number_before(" registers")?,
        spill_bytes: number_before(" bytes stack frame")?,
    })
}

#[test]
fn the_report_of_ptxas_is_read() {
    let said = "    24 bytes stack frame, 20 bytes spill stores, 20 bytes spill loads\nptxas info    : Used 128 registers";
    assert_eq!(resources(said), Some(Resources { registers: 128, spill_bytes: 24 }));
    assert_eq!(resources("ptxas fatal"), None);
}
