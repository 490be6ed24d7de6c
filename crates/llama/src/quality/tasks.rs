//! Tasks with one right answer: a passage's last word, and a needle in a haystack.

use super::{Evaluator, likeliest};
use crate::checkpoint::require_text;
use crate::{Error, Tokenizer};
use burn_turboquant::ModelFormat;
use serde::Deserialize;
use std::path::Path;
use turboquant_core::SplitMix64;

const PLACES: [&str; 8] =
    ["harbour", "orchard", "library", "mill", "tower", "bakery", "quarry", "chapel"];
const FILLER: &str = "The road ran on past fields and low stone walls. Clouds came over in the \
    afternoon, and by evening it was raining. Nobody in the village thought much about it. ";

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
    fn of_text(prompt: Vec<u32>, tokens: Vec<u32>) -> Result<Self, Error> {
        let shared = prompt.iter().zip(&tokens).take_while(|(a, b)| a == b).count().max(1);
        match tokens.len().saturating_sub(shared) {
            0 => Err(Error::NoTokens),
            answer_tokens => Ok(Self { tokens, answer_tokens }),
        }
    }

    /// `length` tokens of `haystack`, or of some dull sentences if it is empty, with a seeded code
    /// hidden at `depth` from 0 to 1. The code is asked for at the end.
    ///
    /// # Errors
    /// If `length` leaves no room for a haystack.
    pub fn needle(
        tokenizer: &Tokenizer,
        haystack: &[u32],
        length: usize,
        depth: f64,
        seed: u64,
    ) -> Result<Self, Error> {
        let mut random = SplitMix64::new(seed);
        let place = PLACES[random.next_u64() as usize % PLACES.len()];
        let code = 100_000 + random.next_u64() % 900_000;
        let start = tokenizer.encode("A secret code is hidden in this text. Remember it.\n")?;
        let needle =
            tokenizer.encode_piece(&format!("\nThe secret code of the {place} is {code}.\n"))?;
        let ask =
            format!("\nWhat is the secret code of the {place}? The secret code of the {place} is");
        let end = Self::of_text(
            tokenizer.encode_piece(&ask)?,
            tokenizer.encode_piece(&format!("{ask} {code}"))?,
        )?;

        let least = start.len() + needle.len() + end.tokens.len();
        let room = length.checked_sub(least).ok_or(Error::Haystack { least, given: length })?;
        let filler = tokenizer.encode_piece(FILLER)?;
        let source = if haystack.is_empty() { &filler } else { haystack };
        let skipped = random.next_u64() as usize % source.len().max(1);
        let hay: Vec<u32> = source.iter().copied().cycle().skip(skipped).take(room).collect();
        let (before, after) = hay.split_at((hay.len() as f64 * depth.clamp(0.0, 1.0)) as usize);
        Ok(Self { tokens: [&start, before, &needle, after, &end.tokens].concat(), ..end })
    }
}

impl Evaluator<'_> {
    /// Puts a question to the model, on a new cache of `format`.
    ///
    /// # Errors
    /// If the question is longer than the model's context, or `format` is not for this model.
    pub fn ask(&self, question: &Question, format: &ModelFormat) -> Result<Answer, Error> {
        let ([_, answer], read) =
            (question.tokens(), &question.tokens[..question.tokens.len() - 1]);
        let predicted = self.log_probabilities(self.model.read(
            read,
            answer.len(),
            &mut self.cache(format)?,
        )?);
        Ok(Answer {
            is_right: likeliest(predicted.clone())?
                .into_iter()
                .eq(answer.iter().copied().map(f64::from)),
            log_probability: self.picked(predicted, answer)?.iter().sum(),
        })
    }
}
