//! `turboquant generate`.

mod chat;

use crate::failure::BadInput;
use crate::model::{ModelArguments, NamedFormat};
use crate::output::{Output, note};
use anyhow::Context;
use burn::tensor::DType;
use chat::Chat;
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
    /// The cache's format: a name, or a format file [default: the session's, or k4v4]
    #[arg(long)]
    format: Option<NamedFormat>,
    /// Go on with the chat in this file, if there is one, and save it there
    #[arg(long, value_name = "FILE", conflicts_with_all = ["raw", "dump_qkv", "pre_dequant"])]
    session: Option<PathBuf>,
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
    /// Those of them that a session already had.
    cached_tokens: usize,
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

/// What the model said, and when.
struct Reply {
    token_ids: Vec<u32>,
    finish: Finish,
    seconds_to_first_token: f64,
    tokens_per_second: Option<f64>,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let sampling = Sampling::random(arguments.temperature, arguments.top_p, arguments.seed)?;
    let name = &arguments.model.model;
    let chat = arguments.session.as_deref().map(|path| Chat::open(path, name)).transpose()?;
    let mut messages = arguments.messages(chat.as_ref().map_or(&[], Chat::messages))?;
    let saved = || chat.as_ref().and_then(Chat::format).unwrap_or_default().into();
    let NamedFormat { name: format_name, format } = arguments.format.clone().unwrap_or_else(saved);
    let chosen = arguments.model.device.open()?;
    if let Some(folder) = &arguments.dump_qkv {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot make the folder {}", folder.display()))?;
    }
    let checkpoint = Checkpoint::open(name)?;
    format.layers(checkpoint.config().layers)?;
    let tokenizer = Tokenizer::load(&checkpoint)?;
    let prompt = if arguments.raw {
        tokenizer.encode(&arguments.prompt)?
    } else {
        tokenizer.encode_chat(&messages)?
    };
    checkpoint.config().check_context(prompt.len())?;

    let dtype = arguments.model.dtype.of(checkpoint.config(), &chosen);
    note(format_args!(
        "{name} in {} on {chosen}, with a {format_name} cache",
        DType::from(dtype).name()
    ));
    let spinner =
        ProgressBar::new_spinner().with_message("loading the model and reading the prompt");
    spinner.enable_steady_tick(Duration::from_millis(100));
    let model = Llama::load(&checkpoint, dtype, &chosen.device)?;
    let max_tokens = arguments.max_tokens as usize;
    let stream = |generator: Generator| stream(generator, &tokenizer, max_tokens, &spinner, output);

    let middle = model.config().layers / 2;
    let (reply, memory, cached_tokens, routine) = match chat {
        Some(chat) => {
            let mut opened = chat.restore(&model, &format, &prompt, max_tokens)?;
            let (sequence, rest) = (opened.sequence, prompt[opened.known..].to_vec());
            let reply =
                stream(Generator::in_pool(&model, &mut opened.pool, sequence, rest, sampling))?;
            messages.push(Message::assistant(tokenizer.decode(&reply.token_ids)?));
            chat.save(&opened, [&prompt[..], &reply.token_ids].concat(), messages)?;
            (reply, opened.pool.memory(sequence)?, opened.known, opened.pool.routine(middle)?)
        }
        None => {
            let mode = arguments.model.mode.of(format.is_fused(), &chosen);
            let mut cache = model.new_cache_with(&format, mode)?;
            if arguments.dump_qkv.is_some() {
                cache.record();
            }
            let reply = stream(Generator::new(&model, &mut cache, prompt.clone(), sampling))?;
            if let Some(folder) = &arguments.dump_qkv {
                dump(&cache, folder)?;
            }
            (reply, cache.memory(), 0, cache.layers()[middle].routine())
        }
    };
    let Reply { token_ids, finish, seconds_to_first_token, tokens_per_second } = reply;
    let report = Report {
        text: tokenizer.decode(&token_ids)?,
        tokens: token_ids.len(),
        token_ids,
        prompt_tokens: prompt.len(),
        cached_tokens,
        finish,
        cache_bytes: memory.used_bytes,
        dense_bytes: memory.dense_bytes,
        bf16_bytes: memory.bf16_bytes(),
        seconds_to_first_token,
        tokens_per_second,
        format: format_name,
        dtype: DType::from(dtype).name(),
        device: chosen.label.clone(),
        routine: routine.to_string(),
    };
    if output.json {
        return output.result(&report);
    }
    note(format_args!("\n{report}"));
    Ok(())
}

fn stream(
    generator: Generator,
    tokenizer: &Tokenizer,
    max_tokens: usize,
    spinner: &ProgressBar,
    output: Output,
) -> anyhow::Result<Reply> {
    let (mut generator, mut text) = (generator.until(tokenizer.stop_tokens()), tokenizer.stream());
    let (start, mut token_ids, mut arrivals) = (Instant::now(), Vec::new(), Vec::new());
    for token in generator.by_ref().take(max_tokens) {
        spinner.finish_and_clear();
        let token = token?;
        arrivals.push(start.elapsed().as_secs_f64());
        token_ids.push(token);
        output.stream(&text.push(token)?)?;
    }
    spinner.finish_and_clear();
    output.stream("\n")?;
    Ok(Reply {
        token_ids,
        finish: if generator.is_stopped() { Finish::Stop } else { Finish::Length },
        seconds_to_first_token: arrivals.first().copied().unwrap_or(start.elapsed().as_secs_f64()),
        tokens_per_second: match arrivals[..] {
            [first, .., last] => Some((arrivals.len() - 1) as f64 / (last - first)),
            _ => None,
        },
    })
}

impl Arguments {
    /// The chat so far, and the prompt.
    fn messages(&self, earlier: &[Message]) -> Result<Vec<Message>, BadInput> {
        let system = self.system.as_ref().map(Message::system);
        let start = match earlier.first() {
            None => Vec::from_iter(system),
            Some(first) if system.is_none_or(|system| system == *first) => earlier.to_vec(),
            Some(_) => {
                return Err(BadInput("--system differs from how the session's chat starts".into()));
            }
        };
        Ok(start.into_iter().chain([Message::user(&self.prompt)]).collect())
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
            "\nspeed: {} prompt tokens in {seconds_to_first_token:.2} s, then {tokens} generated",
            prompt_tokens - self.cached_tokens
        )?;
        self.tokens_per_second.map_or(Ok(()), |rate| write!(f, " at {rate:.1} tokens per second"))
    }
}
