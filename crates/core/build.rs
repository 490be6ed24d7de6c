//! Finds the presets to embed. `formats.toml` links to the workspace's `configs/`, so that
//! `cargo package` carries its content. A checkout without symbolic links, usual on Windows, holds
//! the link's target as text instead.

use std::{env, fs, io, path::PathBuf};

fn main() -> io::Result<()> {
    let mut presets = fs::read_to_string("formats.toml")?;
    println!("cargo::rerun-if-changed=formats.toml");
    if presets.starts_with("../") {
        println!("cargo::rerun-if-changed={}", presets.trim());
        presets = fs::read_to_string(presets.trim())?;
    }
    fs::write(
        PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it")).join("formats.toml"),
        presets,
    )
}
