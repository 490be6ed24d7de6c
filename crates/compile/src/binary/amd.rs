//! AMD code objects, and what their metadata says.

use super::hot_loop::cost_of_pass;
use crate::{CompileError, HotLoop, Kernel, Output, Resources};
use cubecl::ir::amd::GfxArch;
use cubecl_llvm::{LlvmTarget, PlironArtifact, PlironCompiler, PlironOptions};
use std::path::Path;
use std::process::Command;
use turboquant_kernels::{Routine, check_amd_architecture};

pub(super) fn write(kernel: &Kernel, folder: &Path) -> Result<Output, CompileError> {
    let name = kernel.target.to_string();
    check_amd_architecture(&name)
        .map_err(|error| kernel.unavailable(format!("more than this build has: {error}")))?;
    let architecture = GfxArch::parse(&name);
    let options = PlironOptions { arch: Some(architecture), ..Default::default() };
    let module = match kernel.compile(PlironCompiler { target: LlvmTarget::AmdGpu }, &options) {
        Ok(PlironArtifact::AmdGpuCode(module)) => module,
        Ok(_) => unreachable!("that target gives a code object"),
        Err(error) if error.to_string().contains("no ROCm device libraries") => {
            return Err(kernel.unavailable("ROCm's device libraries: set HIP_DEVICE_LIB_PATH"));
        }
        Err(error) => return Err(error),
    };
    let resources = resources(&module.code_object)
        .ok_or_else(|| kernel.failure("its code object has no metadata"))?;
    let output = kernel.write(folder, "hsaco", &module.code_object, module.shared_memory_size)?;
    Ok(Output { resources: Some(resources), hot_loop: hot_loop(kernel, &output.file), ..output })
}

/// Only the register routine is meant to be bound by memory.
fn hot_loop(kernel: &Kernel, object: &Path) -> Option<HotLoop> {
    let (plan, layout) =
        (kernel.plan().filter(|plan| plan.routine == Routine::RegisterMma)?, kernel.layout);
    let disassemble = |tool| {
        Command::new(tool)
            .arg("--disassemble")
            .arg(object)
            .output()
            .ok()
            .filter(|output| output.status.success())
    };
    let listing = ["llvm-objdump-22", "llvm-objdump"].into_iter().find_map(disassemble)?.stdout;
    let tokens = kernel.step_tokens? * kernel.target.plane_width() as usize / plan.units;
    let cost = cost_of_pass(&String::from_utf8_lossy(&listing), layout.page_tokens() / tokens)?;
    let (keys, values) = (layout.keys(), layout.values());
    let tokens = tokens as f64;
    let lines = tokens * (keys.row_bytes + values.row_bytes) as f64 / 64.0;
    let vector_cycles = cost.vector_cycles / lines;
    let bytes = tokens * (4 * layout.block_words()) as f64 / layout.page_tokens() as f64;
    let estimated_share = cost.vector_cycles * kernel.target.bytes_a_cycle()? / bytes;
    Some(HotLoop { instructions: cost.instructions / lines, vector_cycles, estimated_share })
}

fn resources(object: &[u8]) -> Option<Resources> {
    Some(Resources {
        registers: field(object, ".vgpr_count")?,
        spill_bytes: field(object, ".private_segment_fixed_size")?,
    })
}

/// The metadata of an object's one kernel is a MessagePack map, in which a number follows its name.
fn field(object: &[u8], name: &str) -> Option<usize> {
    let start = object.windows(name.len()).position(|bytes| bytes == name.as_bytes())? + name.len();
    let number =
        |bytes: &[u8]| bytes.iter().fold(0, |number, &byte| number << 8 | usize::from(byte));
    match object.get(start..)? {
        &[small @ ..0x80, ..] => Some(small.into()),
        [marker @ 0xcc..=0xce, rest @ ..] => rest.get(..1 << (marker - 0xcc)).map(number),
        _ => None,
    }
}

#[test]
fn metadata_is_read_in_each_width() {
    let object = b".private_segment_fixed_size\xcd\x01\x04\xab.vgpr_count\xcc\xc8\xa2.a\x05";
    assert_eq!(resources(object), Some(Resources { registers: 200, spill_bytes: 260 }));
    assert_eq!([".a", ".b"].map(|name| field(object, name)), [Some(5), None]);
}
