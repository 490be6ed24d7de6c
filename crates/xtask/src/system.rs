//! Running programs, and installing packages.

use anyhow::{Context, ensure};
use std::env;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub fn cargo() -> Command {
    without_cargos_variables(env::var_os("CARGO").unwrap_or("cargo".into()))
}

/// Cargo set some for this program. Build scripts that watch them would all run again.
pub fn without_cargos_variables(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os().filter(|(name, _)| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
    }) {
        command.env_remove(name);
    }
    command
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

pub fn run(command: &mut Command) -> anyhow::Result<()> {
    let status =
        command.status().with_context(|| format!("cannot start `{}`", describe(command)))?;
    ensure!(status.success(), "`{}` failed with {status}", describe(command));
    Ok(())
}

pub fn stdout_of(command: &mut Command) -> anyhow::Result<String> {
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot start `{}`", describe(command)))?;
    ensure!(output.status.success(), "`{}` failed with {}", describe(command), output.status);
    Ok(String::from_utf8(output.stdout)?)
}

pub fn works(program: &str, arguments: &[&str]) -> bool {
    Command::new(program).args(arguments).output().is_ok_and(|output| output.status.success())
}

/// Installs the Debian packages that are missing, if that needs no password.
pub fn install(packages: &[&str]) -> anyhow::Result<()> {
    ensure!(works("apt-get", &["--version"]), "this system has no apt-get");
    let is_installed = |package: &&str| {
        let status = Command::new("dpkg-query")
            .args(["--show", "--showformat=${db:Status-Status}", package])
            .output();
        status.is_ok_and(|status| status.stdout == b"installed")
    };
    if packages.iter().all(is_installed) {
        return Ok(());
    }
    let is_root = stdout_of(Command::new("id").arg("-u"))?.trim() == "0";
    ensure!(is_root || works("sudo", &["--non-interactive", "true"]), "installing needs root");
    let apt_get = || {
        let mut command = Command::new(if is_root { "env" } else { "sudo" });
        command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]);
        command
    };
    eprintln!("installing {}", packages.join(", "));
    // One unreachable source fails the update, and the others may still have the packages.
    if let Err(error) = run(apt_get().arg("update")) {
        eprintln!("warning: {error}");
    }
    run(apt_get().args(["install", "--yes", "--no-install-recommends"]).args(packages))
}

pub fn target_folder() -> PathBuf {
    // Cargo sets this one as it runs the task, so it is right even if the checkout has moved.
    let workspace =
        || Path::new(&env::var_os("CARGO_MANIFEST_DIR").unwrap_or_default()).join("../../target");
    env::var_os("CARGO_TARGET_DIR").map_or_else(workspace, PathBuf::from)
}
