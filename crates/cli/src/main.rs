//! The `turboquant` command.

mod attend;
mod bench;
mod compile;
mod device;
mod devices;
mod dtype;
mod eval;
mod failure;
mod generate;
#[cfg(feature = "kernel-cache")]
mod kernel_cache;
mod model;
mod output;
mod plan;
mod replay;
mod report;
mod search;
mod seconds;
mod selftest;
mod size;
mod survey;
mod table;
mod tune;

use clap::{Parser, Subcommand};
use output::Output;
use std::process::ExitCode;
use std::{env, panic};

/// A quantized KV cache for LLM inference: smaller than bf16, and faster.
#[derive(Parser)]
#[command(
    name = "turboquant",
    version,
    after_help = "Exit codes: 0 done, 1 failed, 2 bad usage or input."
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print the result as JSON; progress still goes to stderr
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// List the devices, and the routine that each gets
    Devices,
    /// Stream a model's reply from a quantized cache
    Generate(generate::Arguments),
    /// Try a format on your own queries, keys and values
    Attend(attend::Arguments),
    /// Measure what formats cost a model in quality
    Eval(Box<eval::Arguments>),
    /// Say how many of a model's tokens fit in some memory, for each format
    Plan(plan::Arguments),
    /// Serve many conversations under a memory budget, from a dense cache and from quantized ones
    Replay(replay::Arguments),
    /// Find the largest inner products among coded vectors
    Search(search::Arguments),
    /// Find the fastest launch plans of a GPU, and save them as its profile
    Tune(tune::Arguments),
    /// Run the benchmark matrix on a device
    Bench(bench::Arguments),
    /// Turn saved benchmark results into tables and a chart
    Report(report::Arguments),
    /// Check every routine of a GPU against the oracle, and write a report
    Selftest(selftest::Arguments),
    /// Run the self-test, the tuner and the matrix on a GPU, and write one file to send us
    Survey(survey::Arguments),
    /// Write the generated kernels for a GPU that need not be present
    Compile(compile::Arguments),
}

fn main() -> ExitCode {
    // On a server or in a container, Mesa looks for a Wayland display and prints an error for each try.
    let is_unset = |name| env::var_os(name).is_none();
    if cfg!(target_os = "linux") && is_unset("XDG_RUNTIME_DIR") && is_unset("WAYLAND_DISPLAY") {
        // SAFETY: no other thread has started.
        unsafe { env::set_var("WAYLAND_DISPLAY", "/dev/null") };
    }
    let Arguments { command, json } = Arguments::parse();
    #[cfg(feature = "kernel-cache")]
    kernel_cache::enable();
    let output = Output { json };
    let run = || match command {
        Command::Devices => devices::run(output),
        Command::Generate(arguments) => generate::run(arguments, output),
        Command::Attend(arguments) => attend::run(arguments, output),
        Command::Eval(arguments) => eval::run(*arguments, output),
        Command::Plan(arguments) => plan::run(arguments, output),
        Command::Replay(arguments) => replay::run(arguments, output),
        Command::Search(arguments) => search::run(arguments, output),
        Command::Tune(arguments) => tune::run(arguments, output),
        Command::Selftest(arguments) => selftest::run(arguments, output),
        Command::Survey(arguments) => survey::run(arguments, output),
        Command::Compile(arguments) => compile::run(arguments, output),
        Command::Bench(arguments) => bench::run(arguments, output),
        Command::Report(arguments) => report::run(arguments, output),
    };
    match panic::catch_unwind(run) {
        Ok(Ok(())) => ExitCode::SUCCESS,
        Ok(Err(error)) => failure::report(&error),
        // A driver's failure reaches us as a panic, whose message is already printed.
        Err(_) => ExitCode::FAILURE,
    }
}
