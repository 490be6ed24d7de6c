//! Lists the profiles to embed. `profiles` links to the workspace's `configs/profiles`, so that
//! `cargo package` carries them. A checkout without symbolic links holds the target as text instead.

use std::{env, fs, io, path::PathBuf};

fn main() -> io::Result<()> {
    let folder = fs::read_to_string("profiles").unwrap_or("profiles".into());
    println!("cargo::rerun-if-changed={}", folder.trim());
    let mut texts = Vec::new();
    for entry in fs::read_dir(folder.trim())? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "toml") {
            texts.push(fs::read_to_string(path)?);
        }
    }
    texts.sort();
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    fs::write(out.join("shipped.rs"), format!("&{texts:?}"))
}
