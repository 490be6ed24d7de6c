//! `turboquant survey`: the self-test, the tuner and the matrix, in one file for us.
//!
//! Each is this program run again, so that one that crashes the driver loses nothing of the others.

use crate::device::DeviceArgument;
use crate::failure::BadInput;
use crate::output::{Output, note, save};
use crate::selftest::unused_name;
use anyhow::Context;
use serde::Serialize;
use serde_json::Value;
use std::io::{BufRead, BufReader};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fmt, fs};
use tempfile::TempDir;
use turboquant_matrix::Matrix;
use turboquant_runtime::plans::Heads;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to write it all [default: turboquant-survey.json, with a number if that exists]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Only the self-test's cases whose ROUTINE/NAME has this in it
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    cases: String,
    /// The heads to tune for, as QUERY/KVxDIM
    #[arg(long, default_value = "32/8x128")]
    heads: Heads,
    /// How long the tuner may take
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = crate::seconds::seconds)]
    budget: Duration,
    /// The cells to time [default: the built-in configs/matrix.toml]
    #[arg(long, value_name = "FILE")]
    matrix: Option<PathBuf>,
    /// Cases, and cells, to compile at once
    #[arg(long, value_name = "N", default_value = "4")]
    jobs: NonZeroUsize,
    #[command(flatten)]
    device: DeviceArgument,
}

#[derive(Default, Serialize)]
struct Survey {
    selftest: Option<Value>,
    /// The text of the tuned profile, which has each plan's time.
    profile: Option<String>,
    bench: Option<Value>,
    failures: Vec<Failure>,
}

#[derive(Serialize)]
struct Failure {
    command: &'static str,
    status: String,
    /// What it wrote to stderr.
    said: Vec<String>,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let Arguments { out, cases, heads, budget, matrix, jobs, device } = arguments;
    matrix.as_deref().map(Matrix::load).transpose()?;
    let chosen = device.open()?;
    if chosen.gpu.is_none() {
        Err(BadInput(
            "a survey is of a GPU: name one with --device, as `turboquant devices` lists them"
                .into(),
        ))?;
    }
    let (out, folder) = (out.unwrap_or_else(|| unused_name("survey")), TempDir::new()?);
    let mut survey = Survey::default();
    save(&survey, &out)?;

    let (program, profile) = (env::current_exe()?, folder.path().join("profile.toml"));
    let command = |name: &str, file: &Path| {
        let mut command = Command::new(&program);
        command.args([name, "--device", &chosen.label, "--out"]).arg(file);
        // The user's own profile is neither read nor changed.
        command.env("TURBOQUANT_PROFILE_DIR", folder.path()).env_remove("TURBOQUANT_PROFILE");
        command
    };
    let saved = |file: &Path| serde_json::from_slice(&fs::read(file).ok()?).ok();

    let report = folder.path().join("selftest.json");
    survey.run(
        "selftest",
        command("selftest", &report).args([format!("--only={cases}"), format!("--jobs={jobs}")]),
    )?;
    survey.selftest = saved(&report);
    save(&survey, &out)?;

    survey.run(
        "tune",
        command("tune", &profile)
            .args([format!("--heads={heads}"), format!("--budget={}", budget.as_secs_f64())]),
    )?;
    survey.profile = fs::read_to_string(&profile).ok();
    save(&survey, &out)?;

    let results = folder.path().join("bench.json");
    let mut bench = command("bench", &results);
    bench
        .arg(format!("--jobs={jobs}"))
        .args(matrix.iter().flat_map(|file| ["--matrix".as_ref(), file.as_os_str()]));
    survey.run(
        "bench",
        bench.envs(survey.profile.is_some().then_some(("TURBOQUANT_PROFILE", &profile))),
    )?;
    survey.bench = saved(&results);
    save(&survey, &out)?;

    output.result(&survey)?;
    note(format_args!("please send us {}, whether or not all went well", out.display()));
    anyhow::ensure!(
        survey.failures.is_empty(),
        "{} of its three parts failed",
        survey.failures.len()
    );
    Ok(())
}

impl Survey {
    fn run(&mut self, name: &'static str, command: &mut Command) -> anyhow::Result<()> {
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        let lines = BufReader::new(child.stderr.take().context("it has no stderr")?).split(b'\n');
        let lines =
            lines.map_while(Result::ok).map(|line| String::from_utf8_lossy(&line).into_owned());
        let said = lines.inspect(|line| note(format_args!("{name}: {line}"))).collect();
        let status = child.wait()?;
        if !status.success() {
            self.failures.push(Failure { command: name, status: status.to_string(), said });
        }
        Ok(())
    }
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = |name| {
            let has_failed = self.failures.iter().any(|failure| failure.command == name);
            format!("{name}: {}", if has_failed { "FAILED" } else { "done" })
        };
        f.write_str(&["selftest", "tune", "bench"].map(line).join("\n"))
    }
}
