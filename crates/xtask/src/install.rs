//! Installs the last commit as someone with no checkout would, and tries the result.

use crate::system::{self, run, stdout_of};
use anyhow::{Context, bail, ensure};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A way for the project to reach a user.
#[derive(Debug, Clone, Copy)]
enum Route {
    /// `cargo install --git`.
    Git,
    /// `cargo install` of what `cargo package` makes.
    Packages,
    /// A new crate that depends on the library by its git URL.
    Library,
}

/// Checks the routes that are named, or all.
pub fn check(names: &[String]) -> anyhow::Result<()> {
    let parse = |name: &String| match name.as_str() {
        "git" => Ok(Route::Git),
        "packages" => Ok(Route::Packages),
        "library" => Ok(Route::Library),
        _ => bail!("`{name}` is not one of git, packages and library"),
    };
    let routes = match names {
        [] => vec![Route::Git, Route::Packages, Route::Library],
        _ => names.iter().map(parse).collect::<anyhow::Result<_>>()?,
    };
    for route in routes {
        let stranger = Stranger::new()?;
        match route {
            Route::Git => stranger.install_from_git(),
            Route::Packages => stranger.install_from_packages(),
            Route::Library => stranger.depend_on_the_library(),
        }
        .with_context(|| format!("the {route:?} route failed"))?;
        println!("{route:?}: ok");
    }
    Ok(())
}

/// Works in an empty folder, where cargo finds neither our workspace nor its lock file.
struct Stranger {
    home: tempfile::TempDir,
    checkout: PathBuf,
    commit: String,
    target: PathBuf,
}

impl Stranger {
    fn new() -> anyhow::Result<Self> {
        let rev_parse = |what| {
            anyhow::Ok(stdout_of(Command::new("git").args(["rev-parse", what]))?.trim().to_owned())
        };
        Ok(Self {
            home: tempfile::tempdir()?,
            checkout: rev_parse("--show-toplevel")?.into(),
            commit: rev_parse("HEAD")?,
            target: std::path::absolute(system::target_folder())?,
        })
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn url(&self) -> String {
        format!("file:///{}", self.checkout.to_string_lossy().trim_start_matches('/'))
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(&self.home);
        command
    }

    fn cargo(&self, task: &str) -> Command {
        let mut cargo = system::cargo();
        cargo.current_dir(&self.home).arg(task).arg("--target-dir").arg(&self.target);
        cargo
    }

    fn install_from_git(&self) -> anyhow::Result<()> {
        let source = ["--git", &self.url(), "--rev", &self.commit, "turboquant-cli"];
        run(self.cargo("install").args(source).args(["--root", "."]))?;
        self.try_the_command()
    }

    fn install_from_packages(&self) -> anyhow::Result<()> {
        run(self.command("git").args(["clone", "--quiet", &self.url(), "clone"]))?;
        run(system::cargo()
            .current_dir(self.path("clone"))
            .args(["package", "--workspace", "--no-verify", "--target-dir", "../made"])
            .args([
                "--exclude",
                "xtask",
                "--exclude",
                "turboquant-testkit",
                "--exclude",
                "turboquant-python",
            ]))?;

        // A package has no profiles. With ours, the dependencies need not be built a second time.
        let manifest = fs::read_to_string(self.path("clone/Cargo.toml"))?;
        let profiles = manifest.find("[profile.").context("the workspace has no profiles")?;
        let mut config = format!("{}\n[patch.crates-io]\n", &manifest[profiles..]);
        fs::remove_dir_all(self.path("clone"))?;
        for entry in fs::read_dir(self.path("made/package"))? {
            let file = entry?.file_name().to_string_lossy().into_owned();
            if let Some(name) = file.strip_suffix(concat!("-", env!("CARGO_PKG_VERSION"), ".crate"))
            {
                run(self.command("tar").arg("-xzf").arg(format!("made/package/{file}")))?;
                let folder = serde_json::to_string(&self.path(&file).with_extension(""))?;
                config += &format!("{name}.path = {folder}\n");
            }
        }
        fs::write(self.path("packages.toml"), config)?;
        let cli = concat!("turboquant-cli-", env!("CARGO_PKG_VERSION"));
        run(self.cargo("install").args([
            "--path",
            cli,
            "--root",
            ".",
            "--config",
            "packages.toml",
        ]))?;
        self.try_the_command()
    }

    /// `vllm-4bit` is known only from the presets, and a gfx942 gets its plan from a shipped profile.
    fn try_the_command(&self) -> anyhow::Result<()> {
        let turboquant = || self.command(self.path("bin/turboquant"));
        let prompt = "What is the capital of France?";
        let answer = stdout_of(turboquant().args([
            "generate",
            "--prompt",
            prompt,
            "--format",
            "vllm-4bit",
        ]))?;
        ensure!(answer.contains("Paris"), "asked {prompt:?}, it said {answer:?}");

        let compile = ["compile", "--target=gfx942", "--only=decode-portable", "--out=kernels"];
        let output = turboquant().args(compile).output()?;
        let notes = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success() && notes.contains("from the shipped profile"),
            "it has no profile of the MI300X: {notes}"
        );
        Ok(())
    }

    fn depend_on_the_library(&self) -> anyhow::Result<()> {
        let manifest = format!(
            r#"[package]
name = "stranger"
edition = "2024"

[dependencies]
burn = "0.22"
burn-turboquant = {{ git = "{}", rev = "{}" }}

[profile.dev]
debug = false
"#,
            self.url(),
            self.commit
        );
        fs::write(self.path("Cargo.toml"), manifest)?;
        fs::create_dir(self.path("src"))?;
        fs::copy(
            self.checkout.join("crates/burn/examples/attention.rs"),
            self.path("src/main.rs"),
        )?;
        let said = stdout_of(&mut self.cargo("run"))?;
        ensure!(said.starts_with("2003 tokens in "), "the example said {said:?}");
        Ok(())
    }
}
