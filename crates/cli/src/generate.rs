//! `turboquant generate`.

use crate::model::{ModelArguments, NamedFormat};
use crate::output::{Output, note};
use anyhow::Context;
use burn::tensor::DType;
use indicatif::{HumanBytes, ProgressBar};
use serde::Serialize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fmt, fs};
use turboquant_core::verify::tensor_file;
use turboquant_llama::{Checkpoint, Generator, Llama, Message, ModelCache, Sampling, Tokenizer};

#[derive(clap::Args)]
pub struct Arguments {
    /// What to say to the model
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    prompt: String,
    /// The cache's format: a name, or a format file
    #[arg(long, default_value = "k4v4")]
    format: NamedFormat,
    /// The most tokens to generate
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: u32,
    /// A system message, in place of the model's own
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,
    /// Continue the prompt as plain text, with no chat template
    #[arg(long)]
    raw: bool,
    /// Above 0, tokens are drawn at random
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_negative_numbers = true)]
    temperature: f32,
    /// Draw only from the likeliest tokens that have this much probability
    #[arg(long, value_name = "P", default_value_t = 1.0)]
    top_p: f32,
    /// The seed of those draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Write each layer's queries, keys and values here, as files for `attend`
    #[arg(long, value_name = "DIR")]
    dump_qkv: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArguments,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Finish {
    /// The model ended its reply.
    Stop,
    /// `--max-tokens`, or the model's context, did.
    Length,
}

#[derive(Serialize)]
struct Report {
    text: String,
    /// How many were generated.
    tokens: usize,
    token_ids: Vec<u32>,
    prompt_tokens: usize,
    finish: Finish,
    cache_bytes: usize,
    /// The same tokens in a dense cache of the model's dtype.
    dense_bytes: usize,
    bf16_bytes: usize,
    seconds_to_first_token: f64,
    /// After the first; `null` if there was no other.
    tokens_per_second: Option<f64>,
    format: String,
    dtype: &'static str,
    device: String,
    routine: String,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let sampling = Sampling::random(arguments.temperature, arguments.top_p, arguments.seed)?;
    let chosen = arguments.model.device.open()?;
    if let Some(folder) = &arguments.dump_qkv {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot make the folder {}", folder.display()))?;
    }
    let checkpoint = Checkpoint::open(&arguments.model.model)?;
    let format = &arguments.format.format;
    format.layers(checkpoint.config().layers)?;
    let tokenizer = Tokenizer::load(&checkpoint)?;
    let prompt = arguments.prompt_tokens(&tokenizer)?;
    let prompt_tokens = prompt.len();

    let dtype = arguments.model.dtype(&chosen);
    note(format_args!(
        "{} in {} on {chosen}, with a {} cache",
        arguments.model.model,
        DType::from(dtype).name(),
        arguments.format
    ));
    let spinner =
        ProgressBar::new_spinner().with_message("loading the model and reading the prompt");
    spinner.enable_steady_tick(Duration::from_millis(100));
    let model = Llama::load(&checkpoint, dtype, &chosen.device)?;
    let mut cache =
        model.new_cache_with(format, arguments.model.mode.of(format.is_fused(), &chosen))?;
    if arguments.dump_qkv.is_some() {
        cache.record();
    }

    let mut generator =
        Generator::new(&model, &mut cache, prompt, sampling).until(tokenizer.stop_tokens());
    let (mut text_stream, mut token_ids, mut arrivals) =
        (tokenizer.stream(), Vec::new(), Vec::new());
    let start = Instant::now();
    for token in generator.by_ref().take(arguments.max_tokens as usize) {
        spinner.finish_and_clear();
        let token = token?;
        arrivals.push(start.elapsed().as_secs_f64());
        token_ids.push(token);
        output.stream(&text_stream.push(token)?)?;
    }
    spinner.finish_and_clear();
    output.stream("\n")?;
    let finish = if generator.is_stopped() { Finish::Stop } else { Finish::Length };

    let memory = cache.memory();
    let report = Report {
        text: tokenizer.decode(&token_ids)?,
        tokens: token_ids.len(),
        token_ids,
        prompt_tokens,
        finish,
        cache_bytes: memory.used_bytes,
        dense_bytes: memory.dense_bytes,
        bf16_bytes: memory.bf16_bytes(),
        seconds_to_first_token: arrivals.first().copied().unwrap_or(start.elapsed().as_secs_f64()),
        tokens_per_second: match arrivals[..] {
            [first, .., last] => Some((arrivals.len() - 1) as f64 / (last - first)),
            _ => None,
        },
        format: arguments.format.to_string(),
        dtype: DType::from(dtype).name(),
        device: chosen.label.clone(),
        routine: cache.layers()[cache.layers().len() / 2].routine().to_string(),
    };
    if let Some(folder) = &arguments.dump_qkv {
        dump(&cache, folder)?;
    }
    if output.json {
        return output.result(&report);
    }
    note(format_args!("\n{report}"));
    Ok(())
}

impl Arguments {
    fn prompt_tokens(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>, turboquant_llama::Error> {
        if self.raw {
            return tokenizer.encode(&self.prompt);
        }
        let system = self.system.as_ref().map(Message::system);
        tokenizer.encode_chat(
            &system.into_iter().chain([Message::user(&self.prompt)]).collect::<Vec<_>>(),
        )
    }
}

fn dump(cache: &ModelCache, folder: &Path) -> anyhow::Result<()> {
    for (layer, inputs) in cache.recorded().into_iter().enumerate() {
        let [queries, keys, values] =
            [inputs.queries, inputs.keys, inputs.values].map(crate::device::download);
        let path = folder.join(format!("layer_{layer:02}.safetensors"));
        tensor_file::write(&path, &[("q", &queries?), ("k", &keys?), ("v", &values?)])?;
    }
    Ok(())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let against = |bytes: usize| {
            format!("{} ({:.1}×)", HumanBytes(bytes as u64), bytes as f64 / self.cache_bytes as f64)
        };
        write!(
            f,
            "cache: {}, against {} dense in {}",
            HumanBytes(self.cache_bytes as u64),
            against(self.dense_bytes),
            self.dtype
        )?;
        if self.bf16_bytes != self.dense_bytes {
            write!(f, " or {} in bf16", against(self.bf16_bytes))?;
        }
        let Self { prompt_tokens, seconds_to_first_token, tokens, .. } = self;
        write!(
            f,
            "\nspeed: {prompt_tokens} prompt tokens in {seconds_to_first_token:.2} s, then {tokens} generated"
        )?;
        self.tokens_per_second.map_or(Ok(()), |rate| write!(f, " at {rate:.1} tokens per second"))
    }
}
