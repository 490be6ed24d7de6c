//! `turboquant selftest`.
//!
//! Each case runs in a process of its own. A process compiles one kernel at a time, so that is what
//! uses every core, and a case that crashes the driver takes no other with it.

mod report;
mod worker;

use crate::device::DeviceArgument;
use crate::failure::BadInput;
use crate::output::{Output, note, save};
use anyhow::Context;
use indicatif::ProgressBar;
use report::{Report, Row, Verdict};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};
use turboquant_kernels::{Gpu, Routine};
use turboquant_verify::{Check, GpuSubject};

/// Each worker holds a context of the driver's, which takes the device's memory.
const MOST_JOBS: usize = 16;

#[derive(clap::Args)]
pub struct Arguments {
    /// Where to write the report [default: turboquant-selftest.json, with a number if that exists]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Only the cases whose ROUTINE/NAME has this in it
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
    /// Cases to run at once [default: the processor's threads, up to 16]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// A case that takes longer has failed
    #[arg(long, value_name = "SECONDS", default_value = "600", value_parser = crate::seconds::seconds)]
    timeout: Duration,
    /// Run this one case here, and print its verdict
    #[arg(long, hide = true)]
    worker: Option<String>,
    #[command(flatten)]
    device: DeviceArgument,
}

struct Test {
    name: String,
    check: Check,
}

fn tests(gpu: &Gpu) -> impl Iterator<Item = Test> {
    Routine::ALL.iter().flat_map(|&routine| {
        let checks = GpuSubject::new(gpu.device.client(), routine).checks();
        checks.map(move |check| Test { name: format!("{routine}/{}", check.name()), check })
    })
}

/// For the report of a command, in the working folder.
pub fn unused_name(command: &str) -> PathBuf {
    let numbers = [String::new()].into_iter().chain((2..).map(|number| format!("-{number}")));
    let mut names =
        numbers.map(|number| PathBuf::from(format!("turboquant-{command}{number}.json")));
    names.find(|name| !name.exists()).expect("there is no last name")
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let chosen = arguments.device.open()?;
    let gpu = chosen.gpu.as_ref().ok_or_else(|| {
        BadInput(
            "the self-test is of a GPU: name one with --device, as `turboquant devices` lists them"
                .into(),
        )
    })?;
    if let Some(name) = &arguments.worker {
        let test = tests(gpu).find(|test| test.name == *name).context("there is no such case")?;
        return worker::serve(gpu, &test.check);
    }

    let (start, mut rows, mut queue) = (Instant::now(), Vec::new(), Vec::new());
    for Test { name, check } in tests(gpu).filter(|test| test.name.contains(&arguments.only)) {
        match check.lacks() {
            None => queue.push(name),
            Some(reason) => rows
                .push(Row { case: name, verdict: Verdict::Skipped { reason: reason.to_string() } }),
        }
    }
    if queue.is_empty() {
        Err(BadInput(format!(
            "{chosen} can run no case that has `{}` in its name",
            arguments.only
        )))?;
    }
    let out = arguments.out.unwrap_or_else(|| unused_name("selftest"));
    let mut report = Report::new(gpu, rows);
    save(&report, &out)?;

    note(format_args!("running {} cases on {chosen}", queue.len()));
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let jobs = arguments.jobs.map_or(threads.min(MOST_JOBS), usize::from).min(queue.len());
    let (bar, queue) = (ProgressBar::new(queue.len() as u64), Mutex::new(queue.into_iter()));
    let (sender, finished) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        for sender in vec![sender; jobs] {
            let (queue, timeout) = (&queue, arguments.timeout);
            let cases = std::iter::from_fn(move || queue.lock().ok()?.next());
            let label = gpu.label();
            let mut rows =
                cases.map(move |case| Row { verdict: worker::ask(&label, &case, timeout), case });
            scope.spawn(move || rows.try_for_each(|row| sender.send(row)).is_ok());
        }
        // The report is saved as it grows, in case the machine does not survive a case.
        finished.into_iter().try_for_each(|row| {
            bar.inc(1);
            report.add(row, start.elapsed());
            save(&report, &out)
        })
    })?;
    bar.finish_and_clear();

    output.result(&report)?;
    note(format_args!("the report is in {}", out.display()));
    anyhow::ensure!(report.failed == 0, "{} of the cases failed", report.failed);
    Ok(())
}
