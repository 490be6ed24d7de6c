//! Installing from conda-forge.

use crate::system::{run, works};
use anyhow::Context;
use std::path::Path;
use std::process::Command;

/// Makes an environment of `packages`. `variable` is how a user can name their own.
pub fn create(prefix: &Path, packages: &[&str], variable: &str) -> anyhow::Result<()> {
    let installer =
        ["micromamba", "mamba", "conda"].into_iter().find(|name| works(name, &["--version"]));
    let lack = || format!("set {variable}, or install micromamba to fetch {}", packages.join(", "));
    let flags = [
        "create",
        "--quiet",
        "--yes",
        "--override-channels",
        "--channel",
        "conda-forge",
        "--prefix",
    ];
    run(Command::new(installer.with_context(lack)?).args(flags).arg(prefix).args(packages))
}
