//! The linter and the type checker of the Python sources.

use crate::system::{self, run};
use std::process::Command;

const TOOLS: [&str; 2] = ["ruff==0.14.*", "mypy==1.18.*"];
/// The other scripts are older than these checks.
const CHECKED: [&str; 1] = ["benches/matrix/fp8.py"];

/// Installs them in the target folder, if they are not there.
pub fn lint() -> anyhow::Result<()> {
    let folder = system::target_folder().join("python");
    let tool = |name: &str| {
        Command::new(folder.join(if cfg!(windows) { "Scripts" } else { "bin" }).join(name))
    };
    if tool("mypy").arg("--version").output().is_err() {
        run(Command::new("python3").args(["-m", "venv"]).arg(&folder))?;
        run(tool("pip").args(["install", "--quiet"]).args(TOOLS))?;
    }
    let ruff = ["--no-cache", "--line-length=100"];
    run(tool("ruff").args(["format", "--check"]).args(ruff).args(CHECKED))?;
    run(tool("ruff").args(["check", "--extend-select=B,I,UP,ANN"]).args(ruff).args(CHECKED))?;
    // PyTorch and Triton are not installed for this, so their own types are unknown.
    let mypy =
        ["--strict", "--ignore-missing-imports", "--allow-untyped-decorators", "--cache-dir"];
    run(tool("mypy").args(mypy).arg(folder.join("cache")).args(CHECKED))
}
