//! `turboquant search`.

use crate::device::DeviceArgument;
use crate::failure::BadInput;
use crate::output::{Output, note};
use serde::Serialize;
use std::fmt;
use std::path::PathBuf;
use std::time::Instant;
use turboquant_core::PairWidth;
use turboquant_core::index::{Hit, VectorIndex, Vectors};
use turboquant_kernels::DeviceIndex;

#[derive(clap::Args)]
pub struct Arguments {
    /// The vectors to search: .npy, .fvecs, CSV, or GloVe or word2vec text
    #[arg(long, value_name = "FILE")]
    base: PathBuf,
    /// The queries, in any of those forms
    #[arg(long, value_name = "FILE")]
    queries: PathBuf,
    /// Bits per value: 2, 2.5, 3, 3.5 or 4
    #[arg(long, value_name = "B", default_value = "4", value_parser = width)]
    bits: PairWidth,
    /// Vectors to find for each query
    #[arg(long, value_name = "K", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    top: u32,
    #[command(flatten)]
    device: DeviceArgument,
}

fn width(text: &str) -> Result<PairWidth, &'static str> {
    let is_meant = |width: &PairWidth| text.trim().replace(',', ".").parse() == Ok(width.bits());
    PairWidth::ALL.into_iter().find(is_meant).ok_or("expected 2, 2.5, 3, 3.5 or 4")
}

#[derive(Serialize)]
struct Report {
    ids: Vec<Vec<usize>>,
    scores: Vec<Vec<f32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    words: Option<Vec<Vec<String>>>,
    bytes_per_vector: usize,
    index_seconds: f64,
    search_seconds: f64,
    device: String,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let (base, queries) = (Vectors::read(&arguments.base)?, Vectors::read(&arguments.queries)?);
    if base.dim != queries.dim {
        let (path, given, expected) = (arguments.queries.display(), queries.dim, base.dim);
        return Err(BadInput(format!(
            "{path}: its vectors have {given} values, and the base's {expected}"
        ))
        .into());
    }
    let chosen = arguments.device.open()?;
    let in_file =
        |path: &PathBuf, error: &dyn fmt::Display| BadInput(format!("{}: {error}", path.display()));
    let start = Instant::now();
    let mut index = VectorIndex::new(base.dim, arguments.bits)?;
    index.add(&base.values).map_err(|error| in_file(&arguments.base, &error))?;
    let on_gpu = chosen
        .gpu
        .as_ref()
        .map(|gpu| DeviceIndex::new(&gpu.device.client(), &index))
        .transpose()?;
    let index_seconds = start.elapsed().as_secs_f64();
    note(format_args!("{} vectors of {} bytes on {chosen}", index.len(), index.bytes_per_vector()));

    let (start, top) = (Instant::now(), arguments.top as usize);
    let hits = match on_gpu.map(|index| index.search(&queries.values, top)) {
        Some(Err(turboquant_kernels::SearchError::Queries(error))) => Err(error),
        Some(hits) => Ok(hits?),
        None => index.search(&queries.values, top),
    };
    let hits = hits.map_err(|error| in_file(&arguments.queries, &error))?;
    output.result(&Report {
        search_seconds: start.elapsed().as_secs_f64(),
        ids: each(&hits, |hit| hit.id),
        scores: each(&hits, |hit| hit.score),
        words: base.words.map(|words| each(&hits, |hit| words[hit.id].clone())),
        bytes_per_vector: index.bytes_per_vector(),
        index_seconds,
        device: chosen.label.clone(),
    })
}

fn each<T>(hits: &[Vec<Hit>], part: impl Fn(&Hit) -> T) -> Vec<Vec<T>> {
    hits.iter().map(|hits| hits.iter().map(&part).collect()).collect()
}

impl fmt::Display for Report {
    /// A line for each query.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbers =
            || self.ids.iter().map(|ids| ids.iter().map(usize::to_string).collect()).collect();
        let lines: Vec<Vec<String>> = self.words.clone().unwrap_or_else(numbers);
        f.write_str(&lines.iter().map(|line| line.join(" ")).collect::<Vec<_>>().join("\n"))
    }
}
