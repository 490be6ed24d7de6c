//! A device for the kernels' tests to run on.

use crate::system::{install, stdout_of};
use std::process::Command;

const SOFTWARE_DRIVER: [&str; 2] = ["mesa-vulkan-drivers", "libvulkan1"];

/// Whether there is an adapter, after installing a software one if there was none. `cargo_run`
/// starts the turboquant command, which sees just what the tests will.
pub fn provide(cargo_run: impl Fn() -> anyhow::Result<Command>) -> anyhow::Result<bool> {
    let has_adapter = || {
        let listing = stdout_of(cargo_run()?.args(["--", "devices", "--json"]))?;
        anyhow::Ok(
            ["wgpu", "cuda", "hip"]
                .iter()
                .any(|runtime| listing.contains(&format!("\"{runtime}:0\""))),
        )
    };
    if has_adapter()? {
        return Ok(true);
    }
    let reason = match install(&SOFTWARE_DRIVER) {
        Ok(()) if has_adapter()? => return Ok(true),
        Ok(()) => "the installed driver offers none".to_owned(),
        Err(error) => error.to_string(),
    };
    eprintln!(
        "warning: there is no GPU or software adapter ({reason}), so the device tests will be ignored.\n\
         Install Mesa's software Vulkan driver to run them:\n  \
         Debian, Ubuntu  {}\n  \
         Fedora          mesa-vulkan-drivers vulkan-loader\n  \
         Arch            vulkan-swrast vulkan-icd-loader",
        SOFTWARE_DRIVER.join(" ")
    );
    Ok(false)
}
