//! Finds the default matrix, and the commit that results are stamped with.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

/// The workspace's files that a timing depends on.
const MEASURED: [&str; 5] =
    ["../../kernels/src", "../../crates/core/src", "../../autotune/src", "../src", "src"];

fn git(arguments: &[&str]) -> Option<String> {
    let output = Command::new("git").args(arguments).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

fn main() -> io::Result<()> {
    // It links to `configs/`. Where a checkout has no links, it holds the target's path.
    let link = fs::read_to_string("matrix.toml")?;
    let matrix = if link.starts_with("../") { link.trim() } else { "matrix.toml" };
    fs::copy(
        matrix,
        PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("matrix.toml"),
    )?;

    let history = git(&["rev-parse", "--git-path", "logs/HEAD"]).unwrap_or_default();
    for path in
        [matrix, &history].into_iter().chain(MEASURED).filter(|path| Path::new(path).exists())
    {
        println!("cargo::rerun-if-changed={path}");
    }
    // A packaged crate may lie inside someone else's repository.
    let commit = git(&["ls-files", "--error-unmatch", "build.rs"])
        .and_then(|_| git(&["describe", "--always", "--dirty"]));
    let version = || format!("version {}", env!("CARGO_PKG_VERSION"));
    println!("cargo::rustc-env=TURBOQUANT_COMMIT={}", commit.unwrap_or_else(version));
    Ok(())
}
