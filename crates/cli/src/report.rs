//! `turboquant report`.

use crate::output::Output;
use std::path::PathBuf;
use turboquant_matrix::Report;

#[derive(clap::Args)]
pub struct Arguments {
    /// Files that `bench --out` wrote, or folders of them
    #[arg(default_value = "benches/results")]
    results: Vec<PathBuf>,
    /// Write an SVG chart here
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Rewrite the marked tables of this Markdown file; can be repeated
    #[arg(long, value_name = "FILE")]
    update: Vec<PathBuf>,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let report = Report::load(&arguments.results)?;
    arguments.update.iter().try_for_each(|path| report.update(path))?;
    if let Some(path) = &arguments.chart {
        report.save_chart(path)?;
    }
    output.result(&report)
}
