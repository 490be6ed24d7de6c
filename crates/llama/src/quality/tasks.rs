//! Tasks with one right answer: asking them, and a passage's last word.

use super::{Evaluator, likeliest};
use crate::checkpoint::require_text;
use crate::model::PROMPT_CHUNK;
use crate::{Error, Tokenizer};
use burn::tensor::{Device, Int, Tensor};
use burn_turboquant::ModelFormat;
use serde::Deserialize;
use std::cmp::Reverse;
use std::path::Path;

/// Tokens in a batch of questions: enough to fill a GPU, and on the CPU to pay for reading the weights.
const GPU_BATCH_TOKENS: usize = 1 << 15;
const CPU_BATCH_TOKENS: usize = 1 << 10;

/// A prompt, and the tokens that should follow it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Question {
    tokens: Vec<u32>,
    answer_tokens: usize,
}

/// How a model did on a [`Question`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Answer {
    /// Whether greedy decoding gives the answer.
    pub is_right: bool,
    /// Of the whole answer.
    pub log_probability: f64,
}

impl Question {
    /// Its prompt and its answer.
    pub fn tokens(&self) -> [&[u32]; 2] {
        self.tokens.split_at(self.tokens.len() - self.answer_tokens).into()
    }

    /// One for each line of LAMBADA-style JSON lines, `{"text": "..."}`. The last word is the answer.
    ///
    /// # Errors
    /// If the file is missing or empty, or a line is malformed or has a single word.
    pub fn last_words(path: &Path, tokenizer: &Tokenizer) -> Result<Vec<Self>, Error> {
        #[derive(Deserialize)]
        struct Line {
            text: String,
        }
        let question = |(index, line): (usize, &str)| {
            let refuse = |reason: &dyn std::fmt::Display| {
                Error::file(path, format!("line {}: {reason}", index + 1))
            };
            let Line { text } = serde_json::from_str(line).map_err(|error| refuse(&error))?;
            let (prompt, _) = text
                .trim()
                .rsplit_once(char::is_whitespace)
                .ok_or_else(|| refuse(&"its text has no word before the last"))?;
            Self::of_text(tokenizer.encode(prompt.trim_end())?, tokenizer.encode(text.trim())?)
        };
        let text = require_text(path)?;
        let lines = text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty());
        let questions: Vec<Self> = lines.map(question).collect::<Result<_, _>>()?;
        if questions.is_empty() { Err(Error::file(path, "it has no lines")) } else { Ok(questions) }
    }

    /// The answer is whatever tokens the whole has beyond the prompt's.
    pub(super) fn of_text(prompt: Vec<u32>, tokens: Vec<u32>) -> Result<Self, Error> {
        let shared = prompt.iter().zip(&tokens).take_while(|(a, b)| a == b).count().max(1);
        match tokens.len().saturating_sub(shared) {
            0 => Err(Error::NoTokens),
            answer_tokens => Ok(Self { tokens, answer_tokens }),
        }
    }

    /// The same question after `text`.
    pub(super) fn after(self, text: &[u32]) -> Self {
        Self { tokens: [text, &self.tokens].concat(), ..self }
    }

    /// The tokens that the model reads.
    fn read(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - 1]
    }
}

impl Evaluator<'_> {
    /// Puts a question to the model, on a new cache of `format`.
    ///
    /// # Errors
    /// If the question is longer than the model's context, or `format` is not for this model.
    pub fn ask(&self, question: &Question, format: &ModelFormat) -> Result<Answer, Error> {
        Ok(self.ask_together(&[question], question.read().len(), format)?[0])
    }

    /// The same for many, in batches. `progress` is given the number of questions in each.
    ///
    /// # Errors
    /// The same.
    pub fn ask_all(
        &self,
        questions: &[Question],
        format: &ModelFormat,
        mut progress: impl FnMut(usize),
    ) -> Result<Vec<Answer>, Error> {
        let is_cpu = *self.model.device() == Device::flex();
        let mut order: Vec<usize> = (0..questions.len()).collect();
        order.sort_by_key(|&index| Reverse(questions[index].tokens.len()));
        let (mut answers, mut left) = (vec![None; questions.len()], &order[..]);
        while let Some(&longest) = left.first() {
            let length = questions[longest].read().len();
            // A GPU tunes its products for each size, so it gets few.
            let rounded = length.next_power_of_two().min(length.next_multiple_of(PROMPT_CHUNK));
            let (width, room) = match is_cpu {
                true => (length, CPU_BATCH_TOKENS),
                false => {
                    (rounded.min(self.model.config().max_context).max(length), GPU_BATCH_TOKENS)
                }
            };
            let (taken, rest) = left.split_at((room / width).clamp(1, left.len()));
            let batch: Vec<_> = taken.iter().map(|&index| &questions[index]).collect();
            for (&index, answer) in taken.iter().zip(self.ask_together(&batch, width, format)?) {
                answers[index] = Some(answer);
            }
            progress(taken.len());
            left = rest;
        }
        Ok(answers.into_iter().flatten().collect())
    }

    /// Each is padded at its end to `width`, which no earlier position sees.
    fn ask_together(
        &self,
        questions: &[&Question],
        width: usize,
        format: &ModelFormat,
    ) -> Result<Vec<Answer>, Error> {
        let (mut rows, mut places, mut expected) = (Vec::new(), Vec::new(), Vec::new());
        let asked = |question: &&Question| question.read().len() - question.answer_tokens;
        let first = questions.iter().map(asked).fold(width, usize::min);
        for (index, question) in questions.iter().enumerate() {
            let start = index * (width - first) + asked(question) - first;
            places.extend((start..start + question.answer_tokens).map(|place| place as i32));
            expected.extend(question.tokens()[1]);
            let mut row = question.read().to_vec();
            row.resize(width, 0);
            rows.push(row);
        }
        let hidden = self.model.read_rows(&rows, width - first, &mut self.cache(format)?)?;
        let places = Tensor::<1, Int>::from_data(&places[..], self.model.device());
        let predicted =
            self.log_probabilities(hidden.flatten::<2>(0, 1).select(0, places).unsqueeze());
        let is_right = likeliest(predicted.clone())?
            .into_iter()
            .zip(&expected)
            .map(|(given, &token)| given == f64::from(token));
        let mut tokens = is_right.zip(self.picked(predicted, &expected)?);
        let answer = |question: &&Question| {
            let (is_right, log_probability) = (tokens.by_ref().take(question.answer_tokens))
                .fold((true, 0.0), |(all, sum), (is_right, own)| (all && is_right, sum + own));
            Answer { is_right, log_probability }
        };
        Ok(questions.iter().map(answer).collect())
    }
}
