//! `turboquant tune`.

mod check;
mod comparison;
mod progress;

use crate::device::DeviceArgument;
use crate::failure::BadInput;
use crate::output::{Output, note};
use crate::seconds::seconds;
use comparison::{Comparison, Row};
use progress::Progress;
use std::path::PathBuf;
use std::time::Duration;
use turboquant_autotune::{Call, Key, Outcome, Search, Tuned, Tuner, Tuning};
use turboquant_core::Format;
use turboquant_kernels::Gpu;
use turboquant_llama::{Checkpoint, LayerShape};
use turboquant_runtime::plans::{Heads, Tokens};

const USUAL_HEADS: Heads = Heads::new(32, 8, 128);

#[derive(clap::Args)]
pub struct Arguments {
    /// Tune for this model's heads; only its config.json is read
    #[arg(long, value_name = "ID|DIR", conflicts_with = "heads")]
    model: Option<String>,
    /// Or for these, as QUERY/KVxDIM [default: 32/8x128]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    heads: Vec<Heads>,
    /// Formats [default: k4v4]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    format: Vec<Format>,
    /// Only these of store, decode and prefill
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    call: Vec<Call>,
    /// Batch sizes, in place of the usual ones
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    batch: Vec<usize>,
    /// Tokens per sequence, such as 2K,32K
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    context: Vec<Tokens>,
    /// Queries per call: up to 16 make a decode, and more a prefill
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    queries: Vec<Tokens>,
    /// Stop after this long [default: 100, or no limit with --exhaustive or --check]
    #[arg(long, value_name = "SECONDS", value_parser = seconds, allow_negative_numbers = true)]
    budget: Option<Duration>,
    /// The profile to add to [default: the user's own]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// Tune again what the profile already has
    #[arg(long, conflicts_with = "check")]
    force: bool,
    /// Try every plan, and not only the neighbours of the best so far
    #[arg(long)]
    exhaustive: bool,
    /// Time a profile again, and change nothing [default: that of --out, or the one in use]
    #[arg(long, value_name = "FILE")]
    check: Option<Option<PathBuf>>,
    #[command(flatten)]
    device: DeviceArgument,
}

impl Arguments {
    fn tuning(&self) -> Tuning {
        let counts = |list: &[Tokens]| list.iter().map(|tokens| tokens.0).collect();
        let mut tuning = Tuning::default();
        (tuning.calls, tuning.batches) = (self.call.clone(), self.batch.clone());
        (tuning.contexts, tuning.queries) = (counts(&self.context), counts(&self.queries));
        (tuning.out, tuning.force) = (self.out.clone(), self.force);
        if self.exhaustive {
            (tuning.search, tuning.budget) = (Search::Exhaustive, Duration::MAX);
        }
        tuning.budget = self.budget.unwrap_or(tuning.budget);
        tuning
    }

    fn names_shapes(&self) -> bool {
        let lists = [
            self.heads.len(),
            self.format.len(),
            self.call.len(),
            self.batch.len(),
            self.context.len(),
            self.queries.len(),
        ];
        self.model.is_some() || lists != [0; 6]
    }

    fn keys(&self, gpu: &Gpu) -> anyhow::Result<Vec<Key>> {
        let heads: Vec<Heads> =
            match self.model.as_deref().map(Checkpoint::open_cache_shape).transpose()? {
                Some(shape) => {
                    let mut layers = shape.layers;
                    layers.dedup();
                    let heads = |layer: LayerShape| Heads {
                        query: layer.heads,
                        kv: layer.kv_heads,
                        dim: layer.head_dim,
                        latent: layer.latent_dim.unwrap_or(0),
                    };
                    layers.into_iter().map(heads).collect()
                }
                None if self.heads.is_empty() => vec![USUAL_HEADS],
                None => self.heads.clone(),
            };
        let has_latent = heads.iter().any(|heads| heads.latent > 0);
        let usual = [if has_latent { Format::for_latent() } else { Format::default() }];
        let formats = if self.format.is_empty() { &usual } else { &self.format[..] };
        let (tuning, mut keys) = (self.tuning(), Vec::new());
        for &format in formats {
            for &heads in &heads {
                let mut more = tuning.keys(format, heads, &gpu.capabilities)?;
                more.retain(|key| !keys.contains(key));
                keys.extend(more);
            }
        }
        Ok(keys)
    }
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let chosen = arguments.device.open()?;
    let gpu = chosen.gpu.as_ref().ok_or_else(|| {
        BadInput("the CPU has no plans to tune: name a GPU with --device, as `turboquant devices` lists them".into())
    })?;
    if let Some(file) = &arguments.check {
        return check::run(&arguments, file.as_deref().or(arguments.out.as_deref()), gpu, output);
    }

    let mut tuner = Tuner::new(&gpu.device.client(), &arguments.keys(gpu)?, &arguments.tuning())?;
    note(format_args!("tuning {chosen} into {}", tuner.path().display()));
    let (mut progress, mut rows, mut unfinished) = (Progress::new(tuner.len()), Vec::new(), 0);
    while let Some(key) = tuner.next_key() {
        progress.start(key);
        let Tuned { outcome, faults, .. } = tuner.next().expect("it has a key")?;
        progress.report_faults(key, &faults);
        let said = match &outcome {
            Outcome::Measured { entry, tried } => {
                unfinished += usize::from(!entry.complete);
                rows.push(Row::from(entry));
                format!("{}, of {tried} plans", Row::from(entry).summary())
            }
            Outcome::Kept(entry) => {
                rows.push(Row::from(entry));
                "already tuned".into()
            }
            Outcome::Failed(error) => format!("skipped: {error}"),
            _ => {
                unfinished += 1;
                "out of time".into()
            }
        };
        progress.finish(key, &said);
    }
    if unfinished > 0 {
        progress.say(format!("the budget cut {unfinished} of the searches short; a larger --budget takes them further"));
    }
    progress.conclude(Comparison(rows), output)
}
