//! `turboquant eval --needle` and `--last-word`.

use super::{Job, shown};
use crate::output::{Output, progress};
use crate::table::Table;
use serde::Serialize;
use std::path::Path;
use turboquant_autotune::trial::Tokens;
use turboquant_llama::quality::{Answer, Estimate, Evaluator, Question};

#[derive(Serialize)]
struct Row {
    format: String,
    page_bits_per_value: f64,
    questions: usize,
    accuracy: f64,
    accuracy_error: Option<f64>,
    exact_accuracy: f64,
    /// Of the whole answers.
    perplexity: f64,
    exact_perplexity: f64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    needles: Vec<Needle>,
}

#[derive(Serialize)]
struct Needle {
    length: usize,
    depth: u8,
    found: bool,
    exact_found: bool,
}

pub(super) fn last_words(job: &Job, path: &Path, output: Output) -> anyhow::Result<()> {
    report(job, &Question::last_words(path, &job.tokenizer)?, &[], output)
}

pub(super) fn needles(job: &Job, output: Output) -> anyhow::Result<()> {
    let (mut questions, mut places) = (Vec::new(), Vec::new());
    for &Tokens(length) in &job.arguments.lengths {
        job.checkpoint.config().check_context(length)?;
        for &depth in &job.arguments.depths {
            let seed = 101 * length as u64 + u64::from(depth);
            questions.push(Question::needle(
                &job.tokenizer,
                &job.tokens,
                length,
                f64::from(depth) / 100.0,
                seed,
            )?);
            places.push(Needle { length, depth, found: false, exact_found: false });
        }
    }
    report(job, &questions, &places, output)
}

fn accuracy(answers: &[Answer]) -> Estimate {
    Estimate::of(&answers.iter().map(|answer| f64::from(answer.is_right)).collect::<Vec<_>>())
}

fn perplexity(answers: &[Answer]) -> Estimate {
    Estimate::of(&answers.iter().map(|answer| answer.log_probability).collect::<Vec<_>>())
        .perplexity()
}

/// `places` are those of the questions, if they are needles.
fn report(
    job: &Job,
    questions: &[Question],
    places: &[Needle],
    output: Output,
) -> anyhow::Result<()> {
    questions.iter().try_for_each(|question| {
        job.checkpoint.config().check_context(question.tokens().concat().len())
    })?;
    let (model, formats) = (job.load()?, &job.arguments.format);
    let (evaluator, bar) =
        (job.evaluator(&model), progress("asking", questions.len() * (1 + formats.len())));
    let ask_all = |format| {
        let ask = |question| evaluator.ask(question, &format).inspect(|_| bar.inc(1));
        questions.iter().map(ask).collect::<Result<Vec<_>, _>>()
    };
    let per_length = if places.is_empty() { usize::MAX } else { job.arguments.depths.len() };
    let cells = |name: &str, answers: &[Answer]| {
        let marks = |answers: &[Answer]| {
            answers.iter().map(|answer| if answer.is_right { '✓' } else { '·' }).collect()
        };
        let scores =
            [name.to_owned(), shown(accuracy(answers), 1.0, 3), shown(perplexity(answers), 1.0, 2)];
        scores
            .into_iter()
            .chain(answers[..places.len()].chunks(per_length).map(marks))
            .collect::<Vec<String>>()
    };

    let exact = ask_all(Evaluator::exact_format().into())?;
    let (mut rows, mut lines) = (Vec::new(), vec![cells("exact", &exact)]);
    for named in formats {
        let answers = ask_all(named.format.clone())?;
        lines.push(cells(&named.name, &answers));
        let needle = |(index, place): (usize, &Needle)| Needle {
            found: answers[index].is_right,
            exact_found: exact[index].is_right,
            ..*place
        };
        rows.push(Row {
            format: named.name.clone(),
            page_bits_per_value: job
                .checkpoint
                .config()
                .cache_shape()
                .page_bits_per_value(&named.format)?,
            questions: questions.len(),
            accuracy: accuracy(&answers).mean,
            accuracy_error: accuracy(&answers).error,
            exact_accuracy: accuracy(&exact).mean,
            perplexity: perplexity(&answers).mean,
            exact_perplexity: perplexity(&exact).mean,
            needles: places.iter().enumerate().map(needle).collect(),
        });
    }
    drop(bar);
    let lengths =
        places.chunks(per_length).map(|places| format!("{} by depth", Tokens(places[0].length)));
    let headings =
        ["format", "accuracy", "perplexity"].map(String::from).into_iter().chain(lengths);
    output.either(&rows, &Table::new(headings, lines))
}
