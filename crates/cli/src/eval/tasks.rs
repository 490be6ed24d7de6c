//! `turboquant eval --needle` and `--last-word`.

use super::{Job, shown};
use crate::output::{Output, progress};
use crate::table::table;
use serde::Serialize;
use std::path::Path;
use turboquant_llama::quality::{Answer, Estimate, Evaluator, NeedleTask, Question};
use turboquant_runtime::plans::Tokens;

/// Enough for a standard error of at most 0.035 in an accuracy.
const USUAL_QUESTIONS: usize = 200;

#[derive(Serialize)]
struct Row {
    format: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    task: Option<NeedleTask>,
    page_bits_per_value: f64,
    questions: usize,
    accuracy: f64,
    accuracy_error: Option<f64>,
    exact_accuracy: f64,
    /// The standard error of the difference of those two, question by question.
    change_error: Option<f64>,
    /// Of the whole answers.
    perplexity: f64,
    exact_perplexity: f64,
    /// What an answer's log-probability is under the exact model's.
    nats_lost: f64,
    nats_lost_error: Option<f64>,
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

/// Questions that are scored together.
struct Quiz {
    task: Option<NeedleTask>,
    questions: Vec<Question>,
    /// The length and depth of each, if they are needles.
    places: Vec<(usize, u8)>,
}

pub(super) fn last_words(job: &Job, path: &Path, output: Output) -> anyhow::Result<()> {
    let questions = Question::last_words(path, &job.tokenizer)?;
    report(job, &[Quiz { task: None, questions, places: Vec::new() }], output)
}

pub(super) fn needles(job: &Job, output: Output) -> anyhow::Result<()> {
    let quizzes = job.arguments.tasks.iter().map(|&task| hide(job, task));
    report(job, &quizzes.collect::<anyhow::Result<Vec<_>>>()?, output)
}

fn hide(job: &Job, task: NeedleTask) -> anyhow::Result<Quiz> {
    let (lengths, depths) = (&job.arguments.lengths, &job.arguments.depths);
    let usual = if task == NeedleTask::Single { 1 } else { USUAL_QUESTIONS };
    let least = job.arguments.questions.map_or(usual, |count| count as usize);
    let repeats = least.div_ceil(lengths.len() * depths.len()) as u64;
    let (mut questions, mut places) = (Vec::new(), Vec::new());
    for &Tokens(length) in lengths {
        job.checkpoint.config().check_context(length)?;
        for (&depth, repeat) in
            depths.iter().flat_map(|depth| std::iter::repeat(depth).zip(0..repeats))
        {
            let seed = 101 * length as u64 + u64::from(depth) + (repeat << 32);
            let share = f64::from(depth) / 100.0;
            questions.push(Question::needles(
                task,
                &job.tokenizer,
                &job.tokens,
                length,
                share,
                seed,
            )?);
            places.push((length, depth));
        }
    }
    Ok(Quiz { task: Some(task), questions, places })
}

fn report(job: &Job, quizzes: &[Quiz], output: Output) -> anyhow::Result<()> {
    let all = || quizzes.iter().flat_map(|quiz| &quiz.questions);
    let config = job.checkpoint.config();
    all().try_for_each(|question| config.check_context(question.tokens().concat().len()))?;
    let (model, formats) = (job.load()?, &job.arguments.format);
    let (evaluator, bar) =
        (job.evaluator(&model), progress("asking", all().count() * (1 + formats.len())));
    let (mut rows, mut lines) = (Vec::new(), Vec::new());
    for quiz in quizzes {
        let ask = |format| evaluator.ask_all(&quiz.questions, format, |done| bar.inc(done as u64));
        let exact_format = Evaluator::exact_format().into();
        let exact = ask(&exact_format)?;
        lines.push(quiz.cells("exact", &exact, &exact));
        for named in formats {
            let answers = ask(&named.format)?;
            let bits = config.cache_shape().page_bits_per_value(&named.format)?;
            lines.push(quiz.cells(&named.name, &answers, &exact));
            rows.push(quiz.row(&named.name, bits, &answers, &exact));
        }
    }
    drop(bar);
    let task = quizzes[0].task.map(|_| "task");
    let scores = ["format", "accuracy", "change", "perplexity", "nats lost"];
    let lengths = quizzes[0].places.chunk_by(|a, b| a.0 == b.0);
    let headings = (task.into_iter().chain(scores).map(String::from))
        .chain(lengths.map(|places| format!("{} by depth", Tokens(places[0].0))));
    output.either(&rows, &table(headings, lines))
}

impl Quiz {
    fn row(&self, name: &str, bits: f64, answers: &[Answer], exact: &[Answer]) -> Row {
        let needle = |(index, &(length, depth)): (usize, &(usize, u8))| Needle {
            length,
            depth,
            found: answers[index].is_right,
            exact_found: exact[index].is_right,
        };
        let (accuracy, lost) = (mean(answers, score), excess(exact, answers, log_probability));
        Row {
            format: name.to_owned(),
            task: self.task,
            page_bits_per_value: bits,
            questions: answers.len(),
            accuracy: accuracy.mean,
            accuracy_error: accuracy.error,
            exact_accuracy: mean(exact, score).mean,
            change_error: excess(answers, exact, score).error,
            perplexity: mean(answers, log_probability).perplexity().mean,
            exact_perplexity: mean(exact, log_probability).perplexity().mean,
            nats_lost: lost.mean,
            nats_lost_error: lost.error,
            needles: self.places.iter().enumerate().map(needle).collect(),
        }
    }

    fn cells(&self, name: &str, answers: &[Answer], exact: &[Answer]) -> Vec<String> {
        let task = self.task.map(|task| format!("{task:?}").to_lowercase());
        let scores = [
            name.to_owned(),
            shown(mean(answers, score), 1.0, 3),
            shown(excess(answers, exact, score), 1.0, 3),
            shown(mean(answers, log_probability).perplexity(), 1.0, 2),
            shown(excess(exact, answers, log_probability), 1.0, 3),
        ];
        let placed: Vec<_> = self.places.iter().zip(answers).collect();
        let mark = |alike: &[(_, &Answer)]| match alike {
            [(_, answer)] => (if answer.is_right { "✓" } else { "·" }).to_owned(),
            _ => format!("{:3}", alike.iter().filter(|(_, answer)| answer.is_right).count()),
        };
        let by_length = placed.chunk_by(|a, b| a.0.0 == b.0.0);
        let marks = by_length.map(|own| own.chunk_by(|a, b| a.0 == b.0).map(mark).collect());
        task.into_iter().chain(scores).chain(marks).collect()
    }
}

fn score(answer: &Answer) -> f64 {
    f64::from(answer.is_right)
}

fn log_probability(answer: &Answer) -> f64 {
    answer.log_probability
}

fn mean(answers: &[Answer], of: fn(&Answer) -> f64) -> Estimate {
    Estimate::of(&answers.iter().map(of).collect::<Vec<_>>())
}

/// Question by question, which takes their difficulty out of the error.
fn excess(answers: &[Answer], others: &[Answer], of: fn(&Answer) -> f64) -> Estimate {
    Estimate::of(&answers.iter().zip(others).map(|(a, b)| of(a) - of(b)).collect::<Vec<_>>())
}
