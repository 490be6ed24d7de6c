//! CubeCL does not know the MI350 and MI355. One line teaches it that they are like the MI300.

use crate::system::{self, stdout_of};
use anyhow::Context;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const CRATE: &str = "cubecl-ir";
const FILE: &str = "src/amd.rs";
const PATCH: &str = include_str!("../gfx950.patch");

/// Has cargo build a patched copy in place of the published crate. The lock file stays as it is.
pub fn configure(cargo: &mut Command) -> anyhow::Result<()> {
    let copy = patched_copy(&system::target_folder().join("gfx950"))?;
    cargo.arg("--config").arg(format!("paths = [{}]", serde_json::to_string(&copy)?));
    Ok(())
}

/// Makes such a copy in `folder`, and returns its path.
pub fn patched_copy(folder: &Path) -> anyhow::Result<PathBuf> {
    let published = published()?;
    let copy = std::path::absolute(
        folder.join(published.file_name().context("the crate has no folder")?),
    )?;
    let patched = apply(&fs::read_to_string(published.join(FILE))?)?;
    // Writing it again would make cargo build everything again.
    if fs::read_to_string(copy.join(FILE)).ok().as_ref() != Some(&patched) {
        copy_folder(&published, &copy)
            .with_context(|| format!("cannot write {}", copy.display()))?;
        fs::write(copy.join(FILE), patched)?;
    }
    Ok(copy)
}

fn apply(source: &str) -> anyhow::Result<String> {
    diffy::apply(source, &diffy::Patch::from_str(&PATCH.replace("\r\n", "\n"))?)
        .with_context(|| format!("the gfx950 patch does not fit this {CRATE}"))
}

fn published() -> anyhow::Result<PathBuf> {
    let metadata = stdout_of(system::cargo().args(["metadata", "--format-version", "1"]))?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let mut packages = metadata["packages"].as_array().into_iter().flatten();
    let package = packages.find(|package| package["name"] == CRATE);
    let manifest = package.and_then(|package| package["manifest_path"].as_str());
    Ok(Path::new(manifest.with_context(|| format!("the workspace has no {CRATE}"))?)
        .with_file_name(""))
}

fn copy_folder(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir_all(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if from.is_dir() { copy_folder(&from, &to) } else { fs::write(to, fs::read(from)?) }
    })
}

#[test]
fn the_published_crate_still_needs_the_patch() {
    let source = fs::read_to_string(published().unwrap().join(FILE)).unwrap();
    assert!(
        !source.contains("gfx95"),
        "{CRATE} knows gfx950 now: remove the patch, `--gfx950` and their docs"
    );
    assert!(apply(&source).unwrap().contains("gfx950"));
}
