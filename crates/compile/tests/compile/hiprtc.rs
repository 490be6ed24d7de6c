//! The HIP C++, through the compiler that `hip-cpp` uses on a real card.

use cubecl_hip_sys as hip;
use std::ffi::{CStr, CString};
use std::ptr::null_mut;
use tempfile::TempDir;
use turboquant_compile::{Kernel, kernels};
use turboquant_core::{Format, Precision};
use turboquant_runtime::plans::Heads;
use turboquant_testkit::Outcome;

/// In f32, since the other types need headers that only ROCm itself has. That compiler gets no MMA routine.
pub fn takes_the_source() -> Outcome {
    assert!(compile("__global__ void broken() { return 1; }").is_err());
    let (folder, heads) = (TempDir::new()?, Heads::new(32, 8, 128));
    let kernels = kernels("gfx942".parse()?, Format::default(), heads, Some(Precision::F32))?;
    let has_source = |kernel: &Kernel| kernel.plan().is_none_or(|plan| plan.routine.is_f32());
    for kernel in kernels.into_iter().filter(has_source) {
        let source = std::fs::read_to_string(kernel.write_source(folder.path())?.file)?;
        compile(&source).map_err(|log| format!("{}: {log}", kernel.name()))?;
    }
    Ok(())
}

fn compile(source: &str) -> Result<(), String> {
    let (source, mut program) = (CString::new(source).unwrap(), null_mut());
    let mut options = [c"--std=c++17", c"-O3", c"--offload-arch=gfx942"].map(CStr::as_ptr);
    // SAFETY: the strings outlive the program, and the log has the size that was asked for.
    unsafe {
        let created = hip::hiprtcCreateProgram(
            &mut program,
            source.as_ptr(),
            null_mut(),
            0,
            null_mut(),
            null_mut(),
        );
        assert_eq!(created, 0);
        let status = hip::hiprtcCompileProgram(program, options.len() as _, options.as_mut_ptr());
        let mut size = 0;
        hip::hiprtcGetProgramLogSize(program, &mut size);
        let mut log = vec![0u8; size + 1];
        hip::hiprtcGetProgramLog(program, log.as_mut_ptr().cast());
        hip::hiprtcDestroyProgram(&mut program);
        if status == 0 { Ok(()) } else { Err(String::from_utf8_lossy(&log).into_owned()) }
    }
}
