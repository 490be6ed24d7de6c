//! Finds the presets to embed. `formats.toml` links to the workspace's `configs/`, so that
//! `cargo package` carries its content. A checkout without symbolic links, usual on Windows, holds
//! the link's target as text instead.

use std::{env, fs, io, path::PathBuf};

fn main() -> io::Result<()> {
    let root = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").expect("cargo sets it"));
    let mut presets = root.join("formats.toml");
    let content = fs::read_to_string(&presets)?;
    if content.starts_with("../") {
        presets = root.join(content.trim());
    }
    println!("cargo::rerun-if-changed=formats.toml");
    println!("cargo::rustc-env=TURBOQUANT_PRESETS={}", presets.display());
    Ok(())
}
