//! The kernels of an NVIDIA card under Vulkan.

use crate::kernels_of;
use std::path::Path;
use std::process::Command;
use tempfile::TempDir;
use turboquant_compile::{Kernel, Target, kernels};
use turboquant_kernels::Routine;
use turboquant_testkit::Outcome;

/// What one of Khronos's tools prints of a module that it accepts.
fn tool(name: &str, arguments: &[&str], module: &Path) -> std::io::Result<String> {
    let program = Path::new(&std::env::var_os("VULKAN_SDK").unwrap()).join("bin").join(name);
    let output = Command::new(program).args(arguments).arg(module).output()?;
    assert!(output.status.success(), "{module:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn has_cooperative_matrices(dim: usize) -> Outcome {
    let (folder, mut with_products) = (TempDir::new()?, Vec::new());
    for kernel in kernels_of("spirv", dim)?.into_iter().filter(Kernel::is_default) {
        let output = kernel.write_source(folder.path())?;
        assert!(output.shared_bytes <= 48 << 10, "{}", kernel.name());
        tool("spirv-val", &["--target-env", "vulkan1.3"], &output.file)?;
        if tool("spirv-dis", &[], &output.file)?.contains("OpCooperativeMatrixMulAddKHR") {
            with_products.push(output.kernel);
        }
    }
    assert_eq!(with_products, ["decode-register-mma", "prefill-staged-mma"]);
    Ok(())
}

/// Their sums take the most shared memory.
pub fn has_room_for_any_group() -> Outcome {
    let (target, folder): (Target, _) = ("spirv".parse()?, TempDir::new()?);
    for (format, heads) in [("k4v4", "64/8x128"), ("k3v3", "128/8x128"), ("k8v8", "71/1x256")] {
        let kernels = kernels(target, format.parse()?, heads.parse()?, None)?;
        let decode = kernels.iter().find(|kernel| kernel.plan().is_some()).unwrap();
        assert_eq!(decode.plan().unwrap().routine, Routine::RegisterMma, "{format} at {heads}");
        assert!(decode.write_source(folder.path())?.shared_bytes <= target.shared_bytes());
    }
    Ok(())
}
