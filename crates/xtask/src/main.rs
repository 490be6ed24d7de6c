//! Set-up, tests and builds that need more than plain cargo.

mod adapter;
mod compilers;
mod conda;
mod gfx950;
mod install;
mod interpreter;
mod llvm;
mod python;
mod system;

use anyhow::bail;
use std::env;
use std::process::Command;
use system::run;

const USAGE: &str = "\
usage: cargo xtask <task> [cargo's arguments]

  test        run every test; installs a software Vulkan driver if there is no adapter
  build       build in release mode
  run         the same, and run the turboquant command
  wheel       build the Python package's wheel
  pytest      test that wheel, with a PyTorch for the CPU that it installs
  lint        check the formatting and the docs, and run clippy on every target and set of features
  compile     build the kernels for NVIDIA and AMD GPUs that are not here, check their resources,
              and run a few cases on an interpreter of AMD's
  interpret   run every case on that interpreter
  installs    install the last commit from outside, and try it: git, packages, library or all three
  gfx950 DIR  put a CubeCL crate that knows the MI355 in DIR, for a workspace of your own

With `--features cuda` or `--features hip`, each sets up LLVM without downloading it from GitHub.
With `--gfx950`, it builds against that crate.
With `--interpreter`, the HIP devices are those of the interpreter.";

fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.split_first().map(|(task, rest)| (task.as_str(), rest)) {
        Some(("test", rest)) => test(rest),
        Some((task @ ("build" | "run"), rest)) => run(&mut cargo(task, rest)?),
        Some(("wheel", rest)) => python::wheel(rest).map(|wheel| println!("{}", wheel.display())),
        Some(("pytest", rest)) => {
            // With the tests, so that it has their features and is already built.
            run(cargo("test", rest)?.args(["--no-run", "--test", "cli"]))?;
            python::test(
                if needs_llvm(rest) { rest } else { &[] },
                &system::target_folder().join("release/turboquant"),
            )
        }
        Some(("lint", [])) => lint(),
        Some(("compile", rest)) => run(with_compilers()?.args(rest)),
        Some(("interpret", rest)) => run(with_compilers()?
            .args(["--test", "interpreter"])
            .args(rest)
            .env("TURBOQUANT_TEST_INTERPRETED", "1")),
        Some(("installs", routes)) => install::check(routes),
        Some(("gfx950", [folder])) => {
            let copy = serde_json::to_string(&gfx950::patched_copy(folder.as_ref())?)?;
            println!(
                "# Add this to your workspace's Cargo.toml:\n[patch.crates-io]\ncubecl-ir = {{ path = {copy} }}"
            );
            Ok(())
        }
        Some(("help" | "--help" | "-h", _)) => {
            println!("{USAGE}");
            Ok(())
        }
        _ => bail!(USAGE),
    }
}

/// Every task uses the release profile, so that they all share one build of the dependencies.
fn cargo(task: &str, arguments: &[impl AsRef<str>]) -> anyhow::Result<Command> {
    let mut arguments: Vec<&str> = arguments.iter().map(AsRef::as_ref).collect();
    let mut command = system::cargo();
    command.args([task, "--release"]);
    if let Some(flag) = arguments.iter().position(|&argument| argument == "--gfx950") {
        arguments.remove(flag);
        gfx950::configure(&mut command)?;
    }
    if let Some(flag) = arguments.iter().position(|&argument| argument == "--interpreter") {
        arguments.remove(flag);
        compilers::configure(&mut command, Some(&interpreter::provide()?))?;
    }
    command.args(&arguments);
    if needs_llvm(&arguments) {
        llvm::configure(&mut command)?;
    }
    Ok(command)
}

fn needs_llvm(arguments: &[impl AsRef<str>]) -> bool {
    let flags = feature_flags(&arguments.iter().map(AsRef::as_ref).collect::<Vec<_>>());
    flags.iter().any(|flag| ["cuda", "hip", "all-features"].iter().any(|name| flag.contains(name)))
}

/// Those of cargo's arguments that choose features.
fn feature_flags<'a>(arguments: &[&'a str]) -> Vec<&'a str> {
    let own = &arguments
        [..arguments.iter().position(|&argument| argument == "--").unwrap_or(arguments.len())];
    let is_flag = |index: usize| {
        ["--features", "-F", "--all-features"].iter().any(|flag| own[index].starts_with(flag))
            || (index > 0 && matches!(own[index - 1], "--features" | "-F"))
    };
    (0..own.len()).filter(|&index| is_flag(index)).map(|index| own[index]).collect()
}

fn test(arguments: &[String]) -> anyhow::Result<()> {
    let features = feature_flags(&arguments.iter().map(String::as_str).collect::<Vec<_>>());
    let has_adapter = adapter::provide(|| cargo("run", &features))?;
    let mut tests = cargo("test", arguments)?;
    if has_adapter {
        tests.env("TURBOQUANT_REQUIRE_GPU", "1");
    }
    run(&mut tests)
}

/// The patch rebuilds all that is above CubeCL, so this build leaves burn out.
fn with_compilers() -> anyhow::Result<Command> {
    let packages = [
        "--package",
        "turboquant-compile",
        "--package",
        "turboquant-foreign",
        "--package",
        "turboquant-interpreter",
    ];
    let mut tests = cargo(
        "test",
        &[&packages[..], &["--gfx950", "--features", "cuda,hip,turboquant-compile/vulkan"]]
            .concat(),
    )?;
    compilers::configure(&mut tests, None)?;
    tests.env("TURBOQUANT_TEST_COMPILERS", "1");
    Ok(tests)
}

fn lint() -> anyhow::Result<()> {
    run(system::cargo().args(["fmt", "--all", "--check"]))?;
    python::lint()?;
    let cpu_only = ["--package", "turboquant-cli", "--no-default-features"];
    // Users build this crate alone, with none of the features that the rest of the workspace turns on.
    let library = ["--package", "burn-turboquant"];
    for selection in [
        &["--all-targets"][..],
        &["--workspace", "--all-targets", "--all-features"],
        &cpu_only,
        &library,
    ] {
        run(cargo("clippy", selection)?.args(["--", "--deny", "warnings"]))?;
    }
    run(cargo("doc", &["--no-deps", "--lib"])?.env("RUSTDOCFLAGS", "--deny warnings"))
}

#[cfg(test)]
mod tests {
    use super::feature_flags;

    #[test]
    fn only_cargos_own_feature_flags_count() {
        assert_eq!(
            feature_flags(&["cuda", "-F", "hip", "--features=a,b", "--", "--features", "c"]),
            ["-F", "hip", "--features=a,b"]
        );
    }
}
