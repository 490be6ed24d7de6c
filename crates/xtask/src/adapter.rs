//! A device for the kernels' tests to run on.

use crate::system::{install, stdout_of};
use std::process::Command;

const SOFTWARE_DRIVER: [&str; 2] = ["mesa-vulkan-drivers", "libvulkan1"];

/// Whether there is an adapter, after installing a software one if there is no GPU. `cargo_run`
/// starts the turboquant command, which sees just what the tests will.
pub fn provide(cargo_run: impl Fn() -> anyhow::Result<Command>) -> anyhow::Result<bool> {
    let listing = || stdout_of(cargo_run()?.args(["--", "devices", "--json"]));
    if listing()?.contains(r#""software": false"#) {
        return Ok(true);
    }
    // A software adapter may be Mesa's OpenGL one, which compiles kernels far more slowly.
    let installed = install(&SOFTWARE_DRIVER);
    if listing()?.contains(r#""software": true"#) {
        return Ok(true);
    }
    let reason = installed
        .map_or_else(|error| error.to_string(), |()| "the installed driver offers none".to_owned());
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
