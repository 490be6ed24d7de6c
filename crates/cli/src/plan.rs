//! `turboquant plan`.

use crate::model::{DEFAULT_MODEL, NamedFormat};
use crate::output::{Output, note};
use crate::table::table;
use burn_turboquant::Preset;
use serde::Serialize;
use std::collections::BTreeMap;
use turboquant_llama::Checkpoint;

/// A latent takes no published format.
const LATENT_FORMATS: [&str; 5] = ["k8v8", "k8v4", "k4v4", "k8v3", "k4v2.5"];

#[derive(clap::Args)]
pub struct Arguments {
    /// A model's id on the Hugging Face Hub, or its folder; only its config.json is read
    #[arg(long, value_name = "ID|DIR", default_value = DEFAULT_MODEL)]
    model: String,
    /// The memory that the cache may take, such as 24GB or 24 GiB
    #[arg(long, value_name = "SIZE", value_parser = crate::size::bytes)]
    memory: usize,
    /// A name or a format file; give it again for more [default: every preset]
    #[arg(long)]
    format: Vec<NamedFormat>,
    /// Sequences that share the memory
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    sequences: u32,
}

#[derive(Serialize)]
struct Row {
    format: String,
    /// In each sequence; `null` if sliding windows let any number fit.
    tokens: Option<usize>,
    bits_per_value: f64,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let shape = Checkpoint::open_cache_shape(&arguments.model)?;
    let mut kinds = BTreeMap::<_, usize>::new();
    for layer in &shape.layers {
        *kinds
            .entry((layer.window, layer.kv_heads, layer.head_dim, layer.latent_dim))
            .or_default() += 1;
    }
    for ((window, kv_heads, dim, latent), count) in kinds {
        let window = window.map_or(String::new(), |tokens| format!(", with a window of {tokens}"));
        let heads = match latent {
            Some(latent) => format!("a latent of {latent} + {dim} channels"),
            None => format!("{kv_heads} KV heads of dim {dim}"),
        };
        note(format_args!("{}: {count} layers of {heads}{window}", arguments.model));
    }
    let mut formats = arguments.format;
    if formats.is_empty() && shape.layers.iter().any(|layer| layer.latent_dim.is_some()) {
        formats = LATENT_FORMATS.map(str::parse).into_iter().collect::<Result<_, _>>()?;
    } else if formats.is_empty() {
        formats.extend(Preset::all().iter().map(|preset| preset.format().into()));
    }
    let bytes = arguments.memory / arguments.sequences as usize;
    let dense = shape.dense_tokens_in(bytes);
    let mut rows = Vec::new();
    for NamedFormat { name, format } in formats {
        let (tokens, bits_per_value) =
            (shape.tokens_in(&format, bytes)?, shape.page_bits_per_value(&format)?);
        rows.push(Row { format: name, tokens, bits_per_value });
    }
    rows.push(Row { format: "bf16".into(), tokens: dense, bits_per_value: 16.0 });

    let cells = |row: &Row| {
        let gain = row.tokens.zip(dense.filter(|&dense| dense > 0));
        vec![
            row.format.clone(),
            format!("{:.2}", row.bits_per_value),
            row.tokens.map_or("any".into(), |tokens| tokens.to_string()),
            gain.map_or(String::new(), |(tokens, dense)| {
                format!("{:.2}×", tokens as f64 / dense as f64)
            }),
        ]
    };
    output.either(
        &rows,
        &table(["format", "bits", "tokens per sequence", "against bf16"], rows.iter().map(cells)),
    )
}
