//! `turboquant eval`.

mod tasks;
mod text;

use crate::device::Chosen;
use crate::failure::BadInput;
use crate::model::{ModelArguments, NamedFormat};
use crate::output::{Output, note};
use burn::tensor::DType;
use burn_turboquant::{Format, ModelFormat};
use std::path::{Path, PathBuf};
use turboquant_core::file;
use turboquant_llama::quality::{Estimate, Evaluator, NeedleTask};
use turboquant_llama::{Checkpoint, Llama, Tokenizer};
use turboquant_runtime::plans::Tokens;

const USUAL_OUT: &str = "turboquant-format.toml";
const USUAL_WINDOWS: usize = 4;
/// Of a longer text, only the parts that are used are tokenized.
const WHOLE_TEXT_BYTES: usize = 2 << 20;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("input").required(true).multiple(true).args(["text", "recall", "needle", "last_word"])))]
pub struct Arguments {
    /// The text to score, or with --needle the haystack
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// A name or a format file; give it again for more [default: k4v4]
    #[arg(long)]
    format: Vec<NamedFormat>,
    /// Tokens in a window, whose second half is scored
    #[arg(long, value_name = "N", default_value = "1024", conflicts_with_all = ["needle", "last_word"])]
    context: Tokens,
    /// Windows, spread over the text [default: 4, or as many as it has]
    #[arg(long, value_name = "N", conflicts_with_all = ["needle", "last_word"], value_parser = clap::value_parser!(u32).range(1..))]
    windows: Option<u32>,
    /// Also score each window scrambled and then repeated, so that its second half can be predicted only
    /// from its first; with no --text, of random words
    #[arg(long, conflicts_with_all = ["needle", "last_word"])]
    recall: bool,
    /// Attend exactly over the first half of each window, as vLLM does over a prompt's first chunk
    #[arg(long, conflicts_with_all = ["needle", "last_word"])]
    exact_prompt: bool,
    /// Fit a format to each layer in this many bits per value, write it to --out, and score it too
    #[arg(long, value_name = "B", requires = "text", conflicts_with_all = ["needle", "last_word"])]
    fit_bits: Option<f64>,
    /// Windows to fit on; they are never among those scored
    #[arg(long, value_name = "N", default_value_t = 1, requires = "fit_bits", value_parser = clap::value_parser!(u32).range(1..))]
    fit_windows: u32,
    /// The format whose pages and exact tokens the fitted ones have
    #[arg(long, value_name = "FORMAT", default_value = "k4v4", requires = "fit_bits")]
    fit_like: Format,
    /// Where the fitted format goes [default: turboquant-format.toml, unless that exists]
    #[arg(long, value_name = "FILE", requires = "fit_bits")]
    out: Option<PathBuf>,
    /// Ask for a code that is hidden in a long text
    #[arg(long)]
    needle: bool,
    /// What is hidden: single, keys, values or variables
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "single", requires = "needle", value_parser = turboquant_runtime::plans::text::variant::<NeedleTask>)]
    tasks: Vec<NeedleTask>,
    /// At least so many for each task, shared evenly among the lengths and depths [default: 200, or for
    /// `single` one of each]
    #[arg(long, value_name = "N", requires = "needle", value_parser = clap::value_parser!(u32).range(1..=10_000))]
    questions: Option<u32>,
    /// The lengths of that text
    #[arg(
        long,
        value_name = "LIST",
        value_delimiter = ',',
        default_value = "512,1K,2K",
        requires = "needle"
    )]
    lengths: Vec<Tokens>,
    /// How far into it the code is, in percent
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "0,25,50,75,100", requires = "needle", value_parser = clap::value_parser!(u8).range(0..=100))]
    depths: Vec<u8>,
    /// Ask for the last word of each line's `text`, in LAMBADA-style JSON lines
    #[arg(long, value_name = "FILE", conflicts_with_all = ["needle", "text"])]
    last_word: Option<PathBuf>,
    #[command(flatten)]
    model: ModelArguments,
}

/// All but the weights, which are loaded once the input is known to be good.
struct Job {
    arguments: Arguments,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    /// Of `--text`, if any.
    tokens: Vec<u32>,
    chosen: Chosen,
}

pub fn run(mut arguments: Arguments, output: Output) -> anyhow::Result<()> {
    if arguments.fit_bits.is_some() && arguments.out.is_none() && Path::new(USUAL_OUT).exists() {
        Err(BadInput(format!(
            "{USUAL_OUT} exists; name it with --out to replace it, or another file"
        )))?;
    }
    let read = |path: &PathBuf| {
        let text = file::read_text(path).map(|text| file::with_unix_line_ends(&text));
        text.map_err(|error| BadInput(format!("{}: {error}", path.display())))
    };
    let text = arguments.text.as_ref().map(read).transpose()?;
    let chosen = arguments.model.device.open()?;
    let checkpoint = Checkpoint::open(&arguments.model.model)?;
    if arguments.format.is_empty() && arguments.fit_bits.is_none() {
        arguments.format.push(ModelFormat::default().into());
    }
    for named in &arguments.format {
        named
            .format
            .layers(checkpoint.config().layers)
            .map_err(|error| BadInput(format!("{named}: {error}")))?;
    }
    let tokenizer = Tokenizer::load(&checkpoint)?;
    let (count, length) = arguments.stretches();
    let tokens = match text {
        Some(text) if text.len() > WHOLE_TEXT_BYTES => {
            checkpoint.config().check_context(length)?;
            tokenizer.excerpts(&text, count.min(text.len() / length.max(1)), length)?
        }
        Some(text) => tokenizer.encode(&text)?,
        None => Vec::new(),
    };

    let job = Job { arguments, checkpoint, tokenizer, tokens, chosen };
    match &job.arguments.last_word {
        Some(path) => tasks::last_words(&job, path, output),
        None if job.arguments.needle => tasks::needles(&job, output),
        None => text::run(&job, output),
    }
}

impl Arguments {
    /// How many stretches of the text it needs, and their tokens.
    fn stretches(&self) -> (usize, usize) {
        let windows = self.windows.map_or(USUAL_WINDOWS, |count| count as usize);
        match self.lengths.iter().map(|length| length.0).max().filter(|_| self.needle) {
            Some(longest) => (USUAL_WINDOWS, longest),
            None => {
                (windows + self.fit_bits.map_or(0, |_| self.fit_windows as usize), self.context.0)
            }
        }
    }
}

impl Job {
    fn load(&self) -> anyhow::Result<Llama> {
        let Self { arguments: Arguments { model, .. }, chosen, .. } = self;
        let dtype = model.dtype.of(self.checkpoint.config(), chosen);
        note(format_args!("{} in {} on {chosen}", model.model, DType::from(dtype).name()));
        Ok(Llama::load(&self.checkpoint, dtype, &chosen.device)?)
    }

    fn evaluator<'a>(&self, model: &'a Llama) -> Evaluator<'a> {
        let evaluator = Evaluator::new(model, self.arguments.model.mode.of(true, &self.chosen));
        if self.arguments.exact_prompt { evaluator.with_exact_prompt() } else { evaluator }
    }
}

fn shown(estimate: Estimate, factor: f64, places: usize) -> String {
    let error = estimate.error.map(|error| format!(" ± {:.places$}", factor * error));
    format!("{:.places$}{}", factor * estimate.mean, error.unwrap_or_default())
}
