//! Every kernel, for GPUs that are not here. `cargo xtask compile` runs these with the real compilers.

mod hiprtc;
mod spirv;

use std::fs;
use std::path::Path;
use std::process::{Command, ExitCode};
use tempfile::TempDir;
use turboquant_compile::{CompileError, Kernel, Output, Target, kernels};
use turboquant_core::Format;
use turboquant_kernels::Routine;
use turboquant_runtime::plans::Heads;
use turboquant_testkit::{Outcome, Suite};

fn main() -> ExitCode {
    let mut suite = Suite::without_gpus();
    for name in ["gfx942", "gfx950", "sm_90"] {
        for dim in [64, 128, 256] {
            with_tools(&mut suite, format!("binaries_fit::{name}::dim{dim}"), move || {
                binaries_fit(name, "k4v4", dim)
            });
        }
        with_tools(&mut suite, format!("binaries_fit::{name}::vllm-4bit"), move || {
            binaries_fit(name, "vllm-4bit", 128)
        });
        with_tools(&mut suite, format!("a_latent_fits::{name}"), move || a_latent_fits(name));
    }
    for name in ["gfx90a", "gfx1100", "sm_80"] {
        with_tools(&mut suite, format!("binaries_fit::{name}::dim128"), move || {
            binaries_fit(name, "k4v4", 128)
        });
    }
    with_tools(&mut suite, "both_tiers_fit_one_launch".into(), both_tiers_fit_one_launch);
    with_tools(&mut suite, "hips_own_compiler_takes_the_source".into(), hiprtc::takes_the_source);
    for dim in [64, 128] {
        with_tools(&mut suite, format!("spirv_has_cooperative_matrices::dim{dim}"), move || {
            spirv::has_cooperative_matrices(dim)
        });
    }
    with_tools(&mut suite, "spirv_has_room_for_any_group".into(), spirv::has_room_for_any_group);
    for (name, depth) in [("gfx942", 16), ("gfx950", 32)] {
        with_tools(&mut suite, format!("large_groups_do_not_spill::{name}"), move || {
            large_groups_do_not_spill(name)
        });
        with_tools(&mut suite, format!("mfma_leaves_the_vector_alu_time::{name}"), move || {
            mfma_leaves_the_vector_alu_time(name, depth)
        });
    }
    with_tools(
        &mut suite,
        "an_mi200_keeps_fp8_off_its_matrix_cores".into(),
        an_mi200_keeps_fp8_off_its_matrix_cores,
    );
    if cfg!(feature = "wgpu") {
        suite.test(
            "portable_kernels_know_nothing_of_planes",
            portable_kernels_know_nothing_of_planes,
        );
    } else {
        suite.ignore("portable_kernels_know_nothing_of_planes", "it needs the wgpu feature");
    }
    suite.run()
}

fn with_tools(suite: &mut Suite, name: String, test: impl FnOnce() -> Outcome + Send + 'static) {
    if std::env::var_os("TURBOQUANT_TEST_COMPILERS").is_some() {
        suite.test(name, test);
    } else {
        suite.ignore(name, "`cargo xtask compile` sets up its compilers");
    }
}

fn kernels_of(target: &str, dim: usize) -> Result<Vec<Kernel>, CompileError> {
    kernels(target.parse()?, Format::default(), Heads::new(32, 8, dim), None)
}

fn binaries_fit(name: &str, format: &str, dim: usize) -> Outcome {
    let (target, folder): (Target, _) = (name.parse()?, TempDir::new()?);
    let (mut built, mut faults) = (Vec::new(), Vec::new());
    for kernel in kernels(target, format.parse()?, Heads::new(32, 8, dim), None)? {
        // The other routines are built at one dim, to keep this short.
        if !kernel.is_default() && (format, dim) != ("k4v4", 128) {
            continue;
        }
        let Output { kernel: label, shared_bytes, resources, .. } =
            kernel.write_binary(folder.path())?.unwrap();
        let resources = resources.expect("a tool reports them");
        if shared_bytes > target.shared_bytes()
            || (kernel.is_default() && resources.spill_bytes > 0)
        {
            faults.push(format!("{label}: {resources:?}, {shared_bytes} bytes shared"));
        }
        let is_portable = kernel.plan().is_some_and(|plan| plan.routine == Routine::Portable);
        assert!(
            !(is_portable && kernel.is_default()) || name == "gfx1100",
            "{label} is the default"
        );
        assert!(resources.registers > 0);
        built.push(label);
    }
    assert!(faults.is_empty(), "{faults:#?}");
    for call in ["decode", "prefill"] {
        let has = |role| built.contains(&format!("{call}-{role}"));
        // On NVIDIA's cards a decode of these heads writes the output itself.
        let finishes = call == "decode" && name.starts_with("sm_") && dim <= 128;
        assert!(has("store") && (has("merge") || has("expand")) != finishes, "{built:?}");
        assert!(
            Routine::ALL.iter().any(|routine| built.contains(&format!("{call}-{routine}"))),
            "{built:?}"
        );
    }
    Ok(())
}

fn a_latent_fits(name: &str) -> Outcome {
    let (target, folder): (Target, _) = (name.parse()?, TempDir::new()?);
    let kernels = kernels(target, "k8v4".parse()?, "16/1x512+64".parse()?, None)?;
    let decode =
        kernels.iter().find(|kernel| kernel.name() == "decode-latent-mma" && kernel.is_default());
    let Output { shared_bytes, resources, .. } =
        decode.unwrap().write_binary(folder.path())?.unwrap();
    assert!(shared_bytes <= target.shared_bytes());
    assert_eq!(resources.unwrap().spill_bytes, 0);
    Ok(())
}

fn both_tiers_fit_one_launch() -> Outcome {
    let (format, folder) = ("k4v4+aged=k2.5v2".parse()?, TempDir::new()?);
    let of_both = |target: Target| {
        let mut kernels = kernels(target, format, Heads::new(32, 8, 128), None)?;
        for name in ["recent-decode-register-mma", "old-decode-register-mma"] {
            assert!(kernels.iter().any(|kernel| kernel.name() == name), "{name}");
        }
        kernels.retain(|kernel| kernel.name().starts_with("both-"));
        Ok::<_, CompileError>(kernels)
    };
    assert!(of_both("gfx942".parse()?)?.is_empty());
    let kernels = of_both("sm_90".parse()?)?;
    assert_eq!(kernels.len(), 2);
    for kernel in kernels {
        let resources = kernel.write_binary(folder.path())?.unwrap().resources.unwrap();
        assert!(resources.registers <= 128, "{}: {resources:?}", kernel.name());
        assert_eq!(resources.spill_bytes, 0, "{}", kernel.name());
    }
    Ok(())
}

fn disassemble(object: &Path) -> std::io::Result<String> {
    let output = Command::new("llvm-objdump-22").arg("--disassemble").arg(object).output()?;
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn compile_decode(
    name: &str,
    format: &str,
    heads: &str,
    folder: &Path,
) -> Result<Output, CompileError> {
    let kernels = kernels(name.parse()?, format.parse().unwrap(), heads.parse().unwrap(), None)?;
    let decode =
        kernels.iter().find(|kernel| kernel.name() == "decode-register-mma" && kernel.is_default());
    Ok(decode.unwrap().write_binary(folder)?.unwrap())
}

fn an_mi200_keeps_fp8_off_its_matrix_cores() -> Outcome {
    for (name, routine) in [("gfx90a", Routine::Subgroup), ("gfx942", Routine::RegisterMma)] {
        let kernels = kernels(name.parse()?, "vllm-k8v4".parse()?, "32/8x128".parse()?, None)?;
        assert_eq!(kernels.iter().find_map(Kernel::plan).unwrap().routine, routine);
    }
    Ok(())
}

/// These take the most registers.
fn large_groups_do_not_spill(name: &str) -> Outcome {
    let folder = TempDir::new()?;
    for (format, heads) in [("k3.5v3", "56/8x64"), ("k3.5v3", "128/8x128"), ("k8v8", "71/1x256")] {
        let resources = compile_decode(name, format, heads, folder.path())?.resources.unwrap();
        assert_eq!(resources.spill_bytes, 0, "{format} at {heads}");
    }
    Ok(())
}

fn mfma_leaves_the_vector_alu_time(name: &str, depth: usize) -> Outcome {
    let folder = TempDir::new()?;
    for (format, heads) in
        [("k4v4", "32/8x128"), ("k4v4", "64/8x128"), ("k4v4", "32/8x64"), ("vllm-4bit", "64/8x128")]
    {
        let output = compile_decode(name, format, heads, folder.path())?;
        assert!(disassemble(&output.file)?.contains(&format!("v_mfma_f32_16x16x{depth}_bf16")));
        // A look-up for each byte takes one cycle, and each lane has one of 64 bytes.
        let count = output.hot_loop.unwrap();
        assert!(
            count.vector_cycles > 1.0 && count.estimated_share < 0.7,
            "{format} at {heads}: {count:?}"
        );
    }
    Ok(())
}

/// With no plane operation and no plane's width in them, they cannot depend on it.
fn portable_kernels_know_nothing_of_planes() -> Outcome {
    let (folder, kernels) = (TempDir::new()?, kernels_of("wgsl", 64)?);
    assert!(kernels.len() >= 7);
    for kernel in kernels {
        let output = kernel.write_source(folder.path())?;
        let source = fs::read_to_string(output.file)?;
        assert!(source.contains("@compute") && !source.contains("subgroup"), "{}", kernel.name());
        assert!(output.shared_bytes <= 16 << 10, "{}", kernel.name());
        assert!((3..=8).contains(&source.matches("var<storage").count()), "{}", kernel.name());
    }
    Ok(())
}
