//! `turboquant replay`.

use crate::device::DeviceArgument;
use crate::model::{DtypeArgument, NamedFormat};
use crate::output::{Output, note, progress};
use crate::table::table;
use anyhow::Context;
use burn_turboquant::FormatError;
use indicatif::HumanBytes;
use serde::Serialize;
use std::path::PathBuf;
use turboquant_llama::replay::{Served, Workload};
use turboquant_llama::{Checkpoint, Llama, LlamaConfig};

/// 16 bits, and no tokens kept twice.
const DENSE: &str = "k16v16+sinks=0+window=0";

#[derive(clap::Args)]
pub struct Arguments {
    /// A workload, such as configs/workloads/amd.toml [default: a small one]
    #[arg(long, value_name = "FILE")]
    workload: Option<PathBuf>,
    /// A factor on all of its lengths
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = factor)]
    scale: f64,
    /// `dense`, a name or a format file; give it again for more
    #[arg(long, default_values = ["dense", "k4v4", "k2.5v2"], value_parser = format)]
    format: Vec<NamedFormat>,
    /// Budgets: sizes such as 24GB, or percentages of the whole workload in bf16
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "35%", value_parser = budget)]
    memory: Vec<Budget>,
    /// A model's id or folder, in place of the workload's seeded one
    #[arg(long, value_name = "ID|DIR")]
    model: Option<String>,
    #[command(flatten)]
    dtype: DtypeArgument,
    #[command(flatten)]
    device: DeviceArgument,
}

#[derive(Clone, Copy)]
enum Budget {
    Bytes(usize),
    Share(f64),
}

fn factor(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|factor| (1e-6..=1e6).contains(factor))
        .ok_or("expected a number above 0")
}

fn budget(text: &str) -> Result<Budget, String> {
    match text.trim().strip_suffix('%') {
        Some(percent) => Ok(Budget::Share(factor(percent)? / 100.0)),
        None => crate::size::bytes(text).map(Budget::Bytes),
    }
}

fn format(text: &str) -> Result<NamedFormat, FormatError> {
    if text.trim().eq_ignore_ascii_case("dense") {
        return Ok(NamedFormat { name: "dense".into(), format: DENSE.parse()? });
    }
    text.parse()
}

#[derive(Serialize)]
struct Row {
    format: String,
    memory_bytes: usize,
    #[serde(flatten)]
    served: Served,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let workload = arguments
        .workload
        .as_deref()
        .map(Workload::load)
        .transpose()?
        .unwrap_or_default()
        .scaled(arguments.scale);
    let chosen = arguments.device.open()?;
    let dtype = |config: &LlamaConfig| arguments.dtype.of(config, &chosen);
    let model = match &arguments.model {
        Some(model) => {
            let checkpoint = Checkpoint::open(model)?;
            Llama::load(&checkpoint, dtype(checkpoint.config()), &chosen.device)?
        }
        None => {
            let config = LlamaConfig::of_shape(workload.model)?;
            Llama::seeded(&config, workload.seed, dtype(&config), &chosen.device)?
        }
    };
    let config = model.config();
    let in_bf16 =
        workload.total() as f64 * (4 * config.layers * config.kv_heads * config.head_dim) as f64;
    let turns = workload.conversations * workload.rounds;
    note(format_args!(
        "{turns} turns of up to {} tokens, {} in bf16, on {chosen}",
        workload.longest(),
        HumanBytes(in_bf16 as u64)
    ));

    let mut rows = Vec::new();
    for &budget in &arguments.memory {
        let memory_bytes = match budget {
            Budget::Bytes(bytes) => bytes,
            Budget::Share(share) => (share * in_bf16) as usize,
        };
        for named in &arguments.format {
            let run = format!("{named} in {}", HumanBytes(memory_bytes as u64));
            let bar = progress(&run, turns);
            let served = workload
                .serve(&model, &named.format, memory_bytes, || bar.inc(1))
                .context(run.clone())?;
            drop(bar);
            note(format_args!("{run}: {:.1} s", served.seconds));
            rows.push(Row { format: named.name.clone(), memory_bytes, served });
        }
    }
    let cells = |Row { format, memory_bytes, served }: &Row| {
        vec![
            format.clone(),
            HumanBytes(*memory_bytes as u64).to_string(),
            format!("{:.1} of {:.1}", 100.0 * served.hit_rate, 100.0 * served.best_hit_rate),
            format!("{:.3}", served.first_token_seconds),
            format!("{:.3}", served.first_token_p90_seconds),
            format!("{:.0}", served.tokens_per_second),
        ]
    };
    let headings =
        ["format", "memory", "hit rate, %", "median first token, s", "90th percentile", "tokens/s"];
    output.either(&rows, &table(headings, rows.iter().map(cells)))
}
