//! `turboquant eval --text`, and `--fit-bits`.

use super::{Job, shown};
use crate::model::NamedFormat;
use crate::output::{Output, note, progress};
use crate::table::Table;
use anyhow::Context;
use burn_turboquant::Mode;
use serde::Serialize;
use turboquant_llama::quality::{Quality, Sensitivity, Windows};

const USUAL_WINDOWS: usize = 4;

#[derive(Serialize)]
struct Row {
    format: String,
    bits_per_value: f64,
    page_bits_per_value: f64,
    perplexity: f64,
    perplexity_error: Option<f64>,
    exact_perplexity: f64,
    kl: f64,
    kl_error: Option<f64>,
    top1: f64,
    top1_error: Option<f64>,
    context: usize,
    scored_tokens: usize,
    pre_dequant: bool,
}

pub(super) fn run(job: &Job, output: Output) -> anyhow::Result<()> {
    let (arguments, shape) = (&job.arguments, job.checkpoint.config().cache_shape());
    let context = arguments.context.0;
    job.checkpoint.config().check_context(context)?;
    let others = arguments.fit_bits.map_or(0, |_| arguments.fit_windows as usize);
    let available = (job.tokens.len() / context.max(1)).saturating_sub(others);
    let count = arguments.windows.map_or(available.clamp(1, USUAL_WINDOWS), |count| count as usize);
    let [windows, to_fit] = Windows::spread_with_others(&job.tokens, context, count, others)?;
    if let Some(bits) = arguments.fit_bits {
        Sensitivity::check_budget(&shape, arguments.fit_like, context, bits)?;
    }

    let model = job.load()?;
    let (evaluator, mut formats) = (job.evaluator(&model), arguments.format.clone());
    if let Some(bits) = arguments.fit_bits {
        let bar = progress("fitting", 2 * shape.windows.len() * others);
        let format =
            evaluator.sensitivity(&to_fit, arguments.fit_like, || bar.inc(1))?.fit(bits)?;
        let name = arguments.out.display().to_string();
        format.save(&arguments.out).with_context(|| format!("cannot write {name}"))?;
        drop(bar);
        note(format_args!("wrote {name}; it is scored on other windows than it was fitted to"));
        formats.push(NamedFormat { name, format });
    }

    let bar = progress("scoring", count * (1 + formats.len()));
    let plain: Vec<_> = formats.iter().map(|named| named.format.clone()).collect();
    let qualities = evaluator.on_text(&windows, &plain, || bar.inc(1))?;
    drop(bar);
    let cells = |name: &str, bits: f64, quality: &Quality| {
        let Quality { perplexity, kl, top1, .. } = *quality;
        vec![
            name.into(),
            format!("{bits:.2}"),
            shown(perplexity, 1.0, 2),
            shown(kl, 1.0, 4),
            shown(top1, 100.0, 1),
        ]
    };
    let (mut rows, mut lines) = (Vec::new(), vec![cells("exact", 16.0, &qualities[0])]);
    for (NamedFormat { name, format }, quality) in formats.into_iter().zip(&qualities[1..]) {
        let bits_per_value = shape.bits_per_value(&format, context)?;
        lines.push(cells(&name, bits_per_value, quality));
        rows.push(Row {
            format: name,
            bits_per_value,
            page_bits_per_value: shape.page_bits_per_value(&format)?,
            perplexity: quality.perplexity.mean,
            perplexity_error: quality.perplexity.error,
            exact_perplexity: qualities[0].perplexity.mean,
            kl: quality.kl.mean,
            kl_error: quality.kl.error,
            top1: quality.top1.mean,
            top1_error: quality.top1.error,
            context,
            scored_tokens: quality.tokens,
            pre_dequant: evaluator.mode_of(&format) == Mode::PreDequant,
        });
    }
    output.either(
        &rows,
        &Table::new(["format", "bits", "perplexity", "KL, nats", "same top token, %"], lines),
    )
}
