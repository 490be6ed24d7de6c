//! `turboquant bench`.

use crate::device::DeviceArgument;
use crate::output::{Output, note};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::Command;
use turboquant_matrix::{Library, Matrix, Report, Run, Workers};

#[derive(clap::Args)]
pub struct Arguments {
    /// The cells to run [default: the built-in configs/matrix.toml]
    #[arg(long, value_name = "FILE")]
    matrix: Option<PathBuf>,
    /// Run only the groups with these titles
    #[arg(long, value_name = "TITLES", value_delimiter = ',')]
    only: Vec<String>,
    /// Leave out these peers, such as pytorch, burn, vllm, flashinfer or triton
    #[arg(long, value_name = "PEERS", value_delimiter = ',')]
    skip: Vec<Library>,
    /// Save the results here for `report`, after each cell
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The Python that has PyTorch or vLLM
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    python: String,
    /// Compile and check this many cells at once; each is still timed alone
    #[arg(long, value_name = "N", default_value = "1")]
    jobs: NonZeroUsize,
    /// Measure the one cell that stdin has
    #[arg(long, hide = true)]
    worker: bool,
    #[command(flatten)]
    device: DeviceArgument,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    if arguments.worker {
        return Workers::serve(arguments.device.open()?.gpu.as_ref());
    }
    let mut matrix = arguments.matrix.as_deref().map(Matrix::load).transpose()?.unwrap_or_default();
    if !arguments.only.is_empty() {
        matrix.keep_groups(&arguments.only)?;
    }
    matrix.skip_peers(&arguments.skip);

    let chosen = arguments.device.open()?;
    note(format_args!("measuring the read bandwidth and the peers on {chosen}"));
    let mut run = Run::start(matrix, chosen.gpu.as_ref(), &chosen.device, &arguments.python)?;
    if arguments.jobs.get() > 1 {
        let (program, device) = (std::env::current_exe()?, chosen.label.clone());
        run = run.with_workers(Workers::new(arguments.jobs, move || {
            let mut command = Command::new(&program);
            command.args(["bench", "--worker", "--device", &device]);
            command
        }));
    }
    let cells = run.remaining();
    for number in 1..=cells {
        if let Some(row) = run.advance() {
            note(format_args!("[{number}/{cells}] {row}"));
        }
        if let Some(path) = &arguments.out {
            run.results().save(path)?;
        }
    }

    let results = run.results();
    output.either(results, &Report::from(results.clone()))?;
    anyhow::ensure!(results.wrong() == 0, "{} of the results were wrong", results.wrong());
    Ok(())
}
