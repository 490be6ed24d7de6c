//! `turboquant eval --text`, `--recall` and `--fit-bits`.

use super::{Job, USUAL_OUT, USUAL_WINDOWS, shown};
use crate::model::NamedFormat;
use crate::output::{Output, note, progress};
use crate::table::table;
use anyhow::Context;
use burn_turboquant::Mode;
use serde::Serialize;
use turboquant_core::SplitMix64;
use turboquant_llama::quality::{Comparison, Estimate, Evaluator, Sensitivity, Windows};

/// Ids from which random words are drawn. Vocabularies start with special tokens and bytes, and then
/// have their commonest words.
const COMMON_WORDS: std::ops::Range<usize> = 1000..9000;
const MOST_RANDOM_TOKENS: usize = 1 << 26;

#[derive(Serialize)]
struct Row {
    format: String,
    bits_per_value: f64,
    page_bits_per_value: f64,
    #[serde(flatten)]
    text: Option<OnText>,
    #[serde(flatten)]
    recall: Option<OnRecall>,
    context: usize,
    scored_tokens: usize,
    pre_dequant: bool,
}

#[derive(Serialize)]
struct OnText {
    perplexity: f64,
    perplexity_error: Option<f64>,
    exact_perplexity: f64,
    kl: f64,
    kl_error: Option<f64>,
    kl_floor: f64,
    top1: f64,
    top1_error: Option<f64>,
}

#[derive(Serialize)]
struct OnRecall {
    recall_kl: f64,
    recall_kl_error: Option<f64>,
    recall_kl_floor: f64,
}

/// The comparisons that were asked for. Their first quality is the exact model's.
struct Scores {
    text: Option<Comparison>,
    recall: Option<Comparison>,
}

pub(super) fn run(job: &Job, output: Output) -> anyhow::Result<()> {
    let (arguments, shape) = (&job.arguments, job.checkpoint.config().cache_shape());
    let (context, has_text) = (arguments.context.0, arguments.text.is_some());
    job.checkpoint.config().check_context(context)?;
    let random = (!has_text).then(|| random_words(job));
    let tokens = random.as_ref().unwrap_or(&job.tokens);
    let others = arguments.fit_bits.map_or(0, |_| arguments.fit_windows as usize);
    let available = (tokens.len() / context.max(1)).saturating_sub(others);
    let count = arguments.windows.map_or(available.clamp(1, USUAL_WINDOWS), |count| count as usize);
    let start = job.tokenizer.start_tokens()?;
    let [windows, to_fit] = Windows::spread_with_others(tokens, context, count, others)?
        .map(|windows| windows.starting_with(&start));
    if let Some(bits) = arguments.fit_bits {
        Sensitivity::check_budget(&shape, arguments.fit_like, context, bits)?;
    }

    let model = job.load()?;
    let (evaluator, mut formats) = (job.evaluator(&model), arguments.format.clone());
    if let Some(bits) = arguments.fit_bits {
        formats.push(fit(job, evaluator, &to_fit, bits)?);
    }

    let texts = usize::from(has_text) + usize::from(arguments.recall);
    let bar = progress("scoring", texts * count * (2 + formats.len()));
    let plain: Vec<_> = formats.iter().map(|named| named.format.clone()).collect();
    let compare = |windows: &Windows| evaluator.compare(windows, &plain, || bar.inc(1));
    let scores = Scores {
        text: has_text.then(|| compare(&windows)).transpose()?,
        recall: arguments.recall.then(|| compare(&windows.for_recall())).transpose()?,
    };
    drop(bar);

    let (mut rows, mut lines) = (Vec::new(), vec![scores.cells("exact", 16.0, 0)]);
    for (NamedFormat { name, format }, index) in formats.into_iter().zip(1..) {
        let bits_per_value = shape.bits_per_value(&format, context)?;
        lines.push(scores.cells(&name, bits_per_value, index));
        rows.push(Row {
            format: name,
            bits_per_value,
            page_bits_per_value: shape.page_bits_per_value(&format)?,
            text: scores.text.as_ref().map(|text| OnText::new(text, index)),
            recall: scores.recall.as_ref().map(|recall| OnRecall::new(recall, index)),
            context,
            scored_tokens: count * (context / 2),
            pre_dequant: evaluator.mode_of(&format) == Mode::PreDequant,
        });
    }
    lines.push(scores.floor_cells());
    output.either(&rows, &table(scores.headings(), lines))
}

fn random_words(job: &Job) -> Vec<u32> {
    let vocabulary = job.checkpoint.config().vocab_size;
    let ids = if vocabulary < COMMON_WORDS.end { 0..vocabulary } else { COMMON_WORDS };
    let windows = job.arguments.windows.map_or(USUAL_WINDOWS, |count| count as usize);
    let count = windows.saturating_mul(job.arguments.context.0).min(MOST_RANDOM_TOKENS);
    let mut random = SplitMix64::new(0);
    (0..count).map(|_| (ids.start + random.next_u64() as usize % ids.len()) as u32).collect()
}

fn fit(
    job: &Job,
    evaluator: Evaluator,
    windows: &Windows,
    bits: f64,
) -> anyhow::Result<NamedFormat> {
    let bar = progress("fitting", 2 * job.checkpoint.config().layers * windows.tokens().len());
    let format =
        evaluator.sensitivity(windows, job.arguments.fit_like, || bar.inc(1))?.fit(bits)?;
    let out = job.arguments.out.as_deref().unwrap_or(USUAL_OUT.as_ref());
    let name = out.display().to_string();
    format.save(out).with_context(|| format!("cannot write {name}"))?;
    drop(bar);
    note(format_args!("wrote {name}; it is scored on other windows than it was fitted to"));
    Ok(NamedFormat { name, format })
}

impl OnText {
    fn new(Comparison { qualities, floor, .. }: &Comparison, index: usize) -> Self {
        let own = qualities[index];
        Self {
            perplexity: own.perplexity.mean,
            perplexity_error: own.perplexity.error,
            exact_perplexity: qualities[0].perplexity.mean,
            kl: own.kl.mean,
            kl_error: own.kl.error,
            kl_floor: floor.mean,
            top1: own.top1.mean,
            top1_error: own.top1.error,
        }
    }
}

impl OnRecall {
    fn new(Comparison { qualities, floor, .. }: &Comparison, index: usize) -> Self {
        let Estimate { mean, error, .. } = qualities[index].kl;
        Self { recall_kl: mean, recall_kl_error: error, recall_kl_floor: floor.mean }
    }
}

impl Scores {
    fn headings(&self) -> Vec<&'static str> {
        let text = self.text.iter().flat_map(|_| ["perplexity", "same top token, %", "KL, nats"]);
        let recall = self.recall.iter().map(|_| "KL on recall");
        ["format", "bits"].into_iter().chain(text).chain(recall).collect()
    }

    fn cells(&self, name: &str, bits: f64, index: usize) -> Vec<String> {
        let text = self.text.iter().map(|text| text.qualities[index]).flat_map(|own| {
            [shown(own.perplexity, 1.0, 2), shown(own.top1, 100.0, 1), shown(own.kl, 1.0, 4)]
        });
        let recall = self.recall.iter().map(|recall| shown(recall.qualities[index].kl, 1.0, 4));
        [name.into(), format!("{bits:.2}")].into_iter().chain(text).chain(recall).collect()
    }

    fn floor_cells(&self) -> Vec<String> {
        let floor = |comparison: &Comparison| shown(comparison.floor, 1.0, 4);
        let text = self.text.iter().flat_map(|text| [String::new(), String::new(), floor(text)]);
        let start = ["rounding alone".into(), String::new()];
        start.into_iter().chain(text).chain(self.recall.iter().map(floor)).collect()
    }
}
