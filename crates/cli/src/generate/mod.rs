//! `turboquant generate`.

mod chat;
mod lock;
mod report;

use crate::failure::BadInput;
use crate::model::{ModelArguments, NamedFormat};
use crate::output::{Output, note, progress};
use anyhow::Context;
use burn::tensor::DType;
use burn_turboquant::{Format, Mode};
use chat::Chat;
use indicatif::ProgressBar;
use report::{Drafts, Finish, Report};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use turboquant_core::file;
use turboquant_llama::{Checkpoint, Generator, Llama, Message, ModelCache, Sampling, Tokenizer};
use turboquant_verify::tensor_file;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("input").required(true).multiple(true).args(["prompt", "prompt_file"])))]
pub struct Arguments {
    /// What to say to the model
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    prompt: Option<String>,
    /// The same from a file, or with `-` from standard input; any --prompt follows it
    #[arg(long, value_name = "FILE")]
    prompt_file: Option<PathBuf>,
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
    /// Guess the next tokens from earlier text, and check a tree of guesses in each step
    #[arg(long, conflicts_with_all = ["dump_qkv", "pre_dequant"])]
    draft: bool,
    /// Write each layer's queries, keys and values here, as files for `attend`
    #[arg(long, value_name = "DIR")]
    dump_qkv: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArguments,
}

/// What the model said, and when.
struct Reply {
    text: String,
    token_ids: Vec<u32>,
    finish: Finish,
    seconds_to_first_token: f64,
    tokens_per_second: Option<f64>,
    drafts: Option<Drafts>,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let sampling = Sampling::random(arguments.temperature, arguments.top_p, arguments.seed)?;
    let (name, said) = (&arguments.model.model, arguments.said()?);
    let chat = arguments.session.as_deref().map(Chat::open).transpose()?;
    let mut messages = arguments.messages(chat.as_ref().map_or(&[], Chat::messages), &said)?;
    let chosen = arguments.model.device.open()?;
    if let Some(folder) = &arguments.dump_qkv {
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot make the folder {}", folder.display()))?;
    }
    let checkpoint = Checkpoint::open(name)?;
    let config = checkpoint.config();
    let saved =
        || chat.as_ref().and_then(|chat| chat.format(config.layers)).unwrap_or_default().into();
    let NamedFormat { name: format_name, format } = arguments.format.clone().unwrap_or_else(saved);
    format.layers(config.layers)?;
    if Tokenizer::is_far_too_long(&said, config.max_context) {
        let (bytes, context) = (said.len(), config.max_context);
        Err(BadInput(format!(
            "a prompt of {bytes} bytes does not fit in the model's context of {context} tokens"
        )))?;
    }
    let tokenizer = Tokenizer::load(&checkpoint)?;
    let prompt =
        if arguments.raw { tokenizer.encode(&said)? } else { tokenizer.encode_chat(&messages)? };
    config.check_context(prompt.len())?;
    let (&last, early) = prompt.split_last().ok_or(turboquant_llama::Error::NoTokens)?;

    let dtype = arguments.model.dtype.of(config, &chosen);
    note(format_args!(
        "{name} in {} on {chosen}, with a {format_name} cache",
        DType::from(dtype).name()
    ));
    let spinner = ProgressBar::new_spinner().with_message("loading the model");
    spinner.enable_steady_tick(Duration::from_millis(100));
    let model = Llama::load(&checkpoint, dtype, &chosen.device)?;
    let max_tokens = arguments.max_tokens as usize;
    // Returns when it began.
    let read = |generator: Generator, tokens: usize| {
        spinner.finish_and_clear();
        let (start, bar) = (Instant::now(), progress("reading the prompt's tokens", tokens));
        bar.tick();
        generator.read(|done| bar.inc(done as u64)).map(|()| start)
    };

    let (middle, mut saving) = (config.layers / 2, Ok(()));
    let mode = arguments.model.mode.of(format.is_fused(), &chosen);
    if arguments.draft && mode != Mode::Packed {
        Err(BadInput(format!(
            "--draft needs a format that the GPU kernels have, and not {format_name}"
        )))?;
    }
    let drafted_from = arguments.draft.then_some(&prompt[..]);
    let (reply, memory, cached_tokens, routine) = match chat {
        Some(mut chat) => {
            let chat::Opened { mut pool, sequence, known } =
                chat.restore(&checkpoint, &model, &format, &prompt, max_tokens)?;
            let rest = early[known..].to_vec();
            let generator =
                Generator::in_pool(&model, &mut pool, sequence, rest, Sampling::greedy());
            let start = read(generator, early.len() - known)?;
            let before_reply = pool.fork(sequence)?;
            let generator = Generator::in_pool(&model, &mut pool, sequence, vec![last], sampling);
            let reply = stream(generator, drafted_from, &tokenizer, max_tokens, start, output)?;

            // A reply may come back from the template, or from its text, as other tokens. The next turn then
            // goes on from before it.
            messages.push(Message::assistant(&reply.text));
            let tokens = [&prompt[..], &reply.token_ids].concat();
            let next = tokenizer.encode_chat(&[&messages[..], &[Message::user("?")]].concat());
            let shared = next.iter().flatten().zip(&tokens).take_while(|(a, b)| a == b).count();
            let is_kept = shared + Format::SPARE_TOKENS >= pool.len(sequence)?;
            let session = pool.export(if is_kept { sequence } else { before_reply })?;
            saving = chat.save(session, tokens, messages);
            (reply, pool.memory(sequence)?, known, pool.routine(middle)?)
        }
        // A pool's steps are graphs, and only it has drafts.
        None if (chosen.is_gpu() || arguments.draft)
            && mode == Mode::Packed
            && arguments.dump_qkv.is_none() =>
        {
            let mut pool = chat::pool_for(
                &model,
                &format,
                prompt.len().saturating_add(max_tokens).min(config.max_context),
            )?;
            let sequence = pool.open()?;
            let start = read(
                Generator::in_pool(&model, &mut pool, sequence, early.to_vec(), Sampling::greedy()),
                early.len(),
            )?;
            let generator = Generator::in_pool(&model, &mut pool, sequence, vec![last], sampling);
            let reply = stream(generator, drafted_from, &tokenizer, max_tokens, start, output)?;
            (reply, pool.memory(sequence)?, 0, pool.routine(middle)?)
        }
        None => {
            let mut cache = model.new_cache_with(&format, mode)?;
            if arguments.dump_qkv.is_some() {
                cache.record();
            }
            let generator = Generator::new(&model, &mut cache, early.to_vec(), Sampling::greedy());
            let start = read(generator, early.len())?;
            let generator = Generator::new(&model, &mut cache, vec![last], sampling);
            let reply = stream(generator, drafted_from, &tokenizer, max_tokens, start, output)?;
            if let Some(folder) = &arguments.dump_qkv {
                dump(&cache, folder)?;
            }
            (reply, cache.memory(), 0, cache.layers()[middle].routine())
        }
    };
    let Reply { text, token_ids, finish, seconds_to_first_token, tokens_per_second, drafts } =
        reply;
    let report = Report {
        text,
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
        drafts,
        format: format_name,
        dtype: DType::from(dtype).name(),
        device: chosen.label.clone(),
        routine: routine.to_string(),
    };
    // The reply is shown even if it could not be saved.
    if output.json {
        let shown = output.result(&report);
        return saving.map_err(Into::into).and(shown);
    }
    note(format_args!("\n{report}"));
    Ok(saving?)
}

fn stream(
    generator: Generator,
    drafted_from: Option<&[u32]>,
    tokenizer: &Tokenizer,
    max_tokens: usize,
    start: Instant,
    output: Output,
) -> anyhow::Result<Reply> {
    let (mut generator, mut pieces) =
        (generator.until(tokenizer.stop_tokens()).with_graphs(), tokenizer.stream());
    if let Some(prompt) = drafted_from {
        generator = generator.with_drafts(prompt.to_vec());
    }
    let (mut text, mut token_ids, mut arrivals) = (String::new(), Vec::new(), Vec::new());
    let mut show = |piece: String| output.stream(&piece).map(|()| text += &piece);
    for token in generator.by_ref().take(max_tokens) {
        let token = token?;
        arrivals.push(start.elapsed().as_secs_f64());
        token_ids.push(token);
        show(pieces.push(token)?)?;
    }
    show(pieces.finish()?)?;
    output.stream("\n")?;
    Ok(Reply {
        text,
        token_ids,
        finish: if generator.is_stopped() { Finish::Stop } else { Finish::Length },
        seconds_to_first_token: arrivals.first().copied().unwrap_or(start.elapsed().as_secs_f64()),
        tokens_per_second: match arrivals[..] {
            [first, .., last] => Some((arrivals.len() - 1) as f64 / (last - first)),
            _ => None,
        },
        drafts: generator.acceptance().map(Drafts::from),
    })
}

impl Arguments {
    /// The file's text, and after an empty line the prompt.
    fn said(&self) -> Result<String, BadInput> {
        let Some(path) = &self.prompt_file else {
            return Ok(self.prompt.clone().unwrap_or_default());
        };
        let refuse =
            |reason: &dyn std::fmt::Display| BadInput(format!("{}: {reason}", path.display()));
        let text = if path == "-" { file::read_stdin() } else { file::read_text(path) };
        let text = file::with_unix_line_ends(&text.map_err(|error| refuse(&error))?);
        match (text.trim_end_matches('\n'), &self.prompt) {
            ("", _) => Err(refuse(&"it is empty")),
            (text, Some(prompt)) => Ok(format!("{text}\n\n{prompt}")),
            (text, None) => Ok(text.to_owned()),
        }
    }

    /// The chat so far, and what is `said` now.
    fn messages(&self, earlier: &[Message], said: &str) -> Result<Vec<Message>, BadInput> {
        let system = self.system.as_ref().map(Message::system);
        let start = match earlier.first() {
            None => Vec::from_iter(system),
            Some(first) if system.is_none_or(|system| system == *first) => earlier.to_vec(),
            Some(_) => {
                return Err(BadInput("--system differs from how the session's chat starts".into()));
            }
        };
        Ok(start.into_iter().chain([Message::user(said)]).collect())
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
