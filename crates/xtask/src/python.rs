//! The Python package and scripts: their linter, their type checker, their wheel and their tests.

use crate::system::{self, run};
use crate::{conda, llvm};
use anyhow::Context;
use std::path::{Path, PathBuf, absolute};
use std::process::Command;
use std::{env, fs};

/// conda-forge's PyTorch for the CPU is a fraction of the size of PyPI's.
const FROM_CONDA: [&str; 3] = ["python=3.12", "pip", "pytorch-cpu=2.10"];
const FROM_PYPI: [&str; 6] = [
    "transformers==5.17.*",
    "accelerate==1.15.*",
    "maturin==1.*",
    "mypy==1.18.*",
    "pytest",
    "ruff==0.14.*",
];
/// The other scripts are older than these checks.
const SOURCES: [&str; 5] = [
    "benches/quality/experts.py",
    "crates/python/python/turboquant",
    "benches/matrix/fp8.py",
    "benches/matrix/package.py",
    "benches/quality/families.py",
];
const TESTS: &str = "crates/python/tests";

/// The Python that `TURBOQUANT_PYTHON` names, or else one in the target folder, which is made if it is not there.
fn python() -> anyhow::Result<PathBuf> {
    if let Some(own) = env::var_os("TURBOQUANT_PYTHON") {
        return Ok(own.into());
    }
    let prefix = absolute(system::target_folder().join("torch"))?;
    let (python, list) = (prefix.join("bin/python"), prefix.join("packages.txt"));
    let wanted = [&FROM_CONDA[..], &FROM_PYPI].concat().join("\n");
    if fs::read_to_string(&list).ok().as_ref() != Some(&wanted) {
        conda::create(&prefix, &FROM_CONDA, "TURBOQUANT_PYTHON")?;
        run(module(&python, "pip").args(["install", "--quiet"]).args(FROM_PYPI))?;
        fs::write(list, wanted)?;
    }
    Ok(python)
}

fn module(python: &Path, name: &str) -> Command {
    let mut command = system::without_cargos_variables(python);
    command.args(["-B", "-m", name]);
    command
}

pub fn lint() -> anyhow::Result<()> {
    let python = python()?;
    let ruff = |task: &[&str]| {
        let mut ruff = module(&python, "ruff");
        ruff.args(task).args(["--no-cache", "--line-length=100", "--target-version=py310"]);
        ruff
    };
    run(ruff(&["format", "--check"]).args(SOURCES).arg(TESTS))?;
    run(ruff(&["check", "--extend-select=B,I,UP,ANN"]).args(SOURCES))?;
    run(ruff(&["check", "--extend-select=B,I,UP"]).arg(TESTS))?;
    // Triton and FlashInfer are not installed for this, and PyTorch and Transformers have functions without types.
    let lacks = ["--ignore-missing-imports", "--allow-untyped-decorators", "--allow-untyped-calls"];
    let cache = system::target_folder().join("mypy");
    run(module(&python, "mypy")
        .arg("--strict")
        .args(lacks)
        .arg("--cache-dir")
        .arg(cache)
        .args(SOURCES))
}

/// Builds the wheel, with maturin's `arguments`, and gives its path.
pub fn wheel(arguments: &[String]) -> anyhow::Result<PathBuf> {
    let (python, folder) = (python()?, absolute(system::target_folder().join("wheels"))?);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    let mut maturin = module(&python, "maturin");
    maturin.args(["build", "--release", "--manifest-path", "crates/python/Cargo.toml", "--out"]);
    if crate::needs_llvm(arguments) {
        llvm::configure(&mut maturin)?;
    }
    // The wheel is for this machine: making it portable would take patchelf.
    run(maturin.arg(&folder).args(["--auditwheel", "skip"]).args(arguments))?;
    Ok(folder.read_dir()?.next().context("maturin has made no wheel")??.path())
}

/// Runs the package's tests on its wheel, installed in an empty folder outside the checkout. They compare it with `command`.
pub fn test(features: &[String], command: &Path) -> anyhow::Result<()> {
    let (python, wheel, folder) = (python()?, wheel(features)?, tempfile::tempdir()?);
    run(module(&python, "pip")
        .args(["install", "--quiet", "--no-deps", "--target"])
        .arg(folder.path())
        .arg(wheel))?;
    run(module(&python, "pytest")
        .args(["-p", "no:cacheprovider", "--quiet"])
        .arg(absolute(TESTS)?)
        .current_dir(&folder)
        .env("PYTHONPATH", folder.path())
        .env("TURBOQUANT_BIN", absolute(command)?))
}
