//! Needles in a haystack: facts that are hidden in a long text, and asked for at its end.

use super::Question;
use crate::{Error, Tokenizer};
use serde::{Deserialize, Serialize};
use turboquant_core::SplitMix64;

const PLACES: [&str; 8] =
    ["harbour", "orchard", "library", "mill", "tower", "bakery", "quarry", "chapel"];
const FILLER: &str = "The road ran on past fields and low stone walls. Clouds came over in the \
    afternoon, and by evening it was raining. Nobody in the village thought much about it. ";
/// Codes in the text, for the tasks that have several.
const KEYS: usize = 4;
const VALUES: usize = 3;
/// Variables that get one value, the first among them.
const CHAIN: usize = 3;

/// What is hidden, and what is asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum NeedleTask {
    /// One place's code.
    Single,
    /// One place's code, among those of three other places.
    Keys,
    /// All three codes of one place.
    Values,
    /// The variables that a value was passed on to, beside another such chain.
    Variables,
}

/// A task's sentences.
struct Script {
    start: &'static str,
    /// They are hidden in this order, from the depth that is asked for on.
    needles: Vec<String>,
    /// They are hidden anywhere, in this order.
    decoys: Vec<String>,
    question: String,
    answer: String,
}

impl NeedleTask {
    fn script(self, random: &mut SplitMix64) -> Script {
        let first = random.next_u64() as usize % PLACES.len();
        let place = |index: usize| PLACES[(first + index) % PLACES.len()];
        let mut code = || (100_000 + random.next_u64() % 900_000).to_string();
        let stated = |place: &str, code: &str| format!("The secret code of the {place} is {code}.");
        match self {
            Self::Single | Self::Keys => {
                let (answer, asked) = (code(), place(0));
                let (keys, start) = match self {
                    Self::Keys => (KEYS, "Secret codes are hidden in this text. Remember them."),
                    _ => (1, "A secret code is hidden in this text. Remember it."),
                };
                Script {
                    start,
                    needles: vec![stated(asked, &answer)],
                    decoys: (1..keys).map(|other| stated(place(other), &code())).collect(),
                    question: format!(
                        "What is the secret code of the {asked}? The secret code of the {asked} is"
                    ),
                    answer,
                }
            }
            Self::Values => {
                let (codes, asked) = ([(); VALUES].map(|()| code()), place(0));
                let line = |nth: &str| format!("The {nth} code of the {asked} is");
                let [first, second, third] = ["first", "second", "third"].map(line);
                Script {
                    start: "Secret codes are hidden in this text. Remember them.",
                    needles: ([&first, &second, &third].iter().zip(&codes))
                        .map(|(line, code)| format!("{line} {code}."))
                        .collect(),
                    decoys: Vec::new(),
                    question: format!("What are the three codes of the {asked}?\n{first}"),
                    answer: format!("{}.\n{second} {}.\n{third} {}", codes[0], codes[1], codes[2]),
                }
            }
            Self::Variables => {
                let [(value, names), other] = [code(), code()]
                    .map(|value| (value, [(); CHAIN].map(|()| variable_name(random))));
                let assignments = |value: &String, names: &[String]| {
                    let sources = [value].into_iter().chain(names);
                    names.iter().zip(sources).map(|(to, from)| format!("{to} = {from}")).collect()
                };
                Script {
                    start: "Assignments are hidden in this text. Follow them.\nExample: after \
                        QA = 51, RB = QA and SC = RB,\n51 -> QA -> RB -> SC",
                    needles: assignments(&value, &names),
                    decoys: assignments(&other.0, &other.1),
                    question: format!("Which variables get the value {value}?\n{value} ->"),
                    answer: names.join(" -> "),
                }
            }
        }
    }
}

fn variable_name(random: &mut SplitMix64) -> String {
    (0..4).map(|_| char::from(b'A' + (random.next_u64() % 26) as u8)).collect()
}

impl Question {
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
        Self::needles(NeedleTask::Single, tokenizer, haystack, length, depth, seed)
    }

    /// The same for any task. Its first needle is at `depth`, and any others are between there and the
    /// end.
    ///
    /// # Errors
    /// The same.
    pub fn needles(
        task: NeedleTask,
        tokenizer: &Tokenizer,
        haystack: &[u32],
        length: usize,
        depth: f64,
        seed: u64,
    ) -> Result<Self, Error> {
        let mut random = SplitMix64::new(seed);
        let Script { start, needles, decoys, question, answer } = task.script(&mut random);
        let filler = tokenizer.encode_piece(FILLER)?;
        let source = if haystack.is_empty() { &filler } else { haystack };
        let skipped = random.next_u64() as usize % source.len().max(1);

        let depth = depth.clamp(0.0, 1.0);
        let mut depths = |count: usize, least: f64| {
            let mut depths: Vec<f64> =
                (0..count).map(|_| least + (1.0 - least) * random.uniform()).collect();
            depths.sort_by(f64::total_cmp);
            depths
        };
        let depths = [vec![depth], depths(needles.len() - 1, depth), depths(decoys.len(), 0.0)];
        let line = |(depth, text)| Ok((depth, tokenizer.encode_piece(&format!("\n{text}\n"))?));
        let lines = depths.concat().into_iter().zip(needles.iter().chain(&decoys)).map(line);
        let mut lines = lines.collect::<Result<Vec<(f64, Vec<u32>)>, Error>>()?;
        lines.sort_by(|a, b| a.0.total_cmp(&b.0));

        let mut text = tokenizer.encode(&format!("{start}\n"))?;
        let end = Self::of_text(
            tokenizer.encode_piece(&format!("\n{question}"))?,
            tokenizer.encode_piece(&format!("\n{question} {answer}"))?,
        )?;
        let hidden: usize = lines.iter().map(|(_, line)| line.len()).sum();
        let least = text.len() + hidden + end.tokens().concat().len();
        let room = length.checked_sub(least).ok_or(Error::Haystack { least, given: length })?;
        let (mut hay, mut used) = (source.iter().copied().cycle().skip(skipped), 0);
        for (depth, line) in lines {
            let place = (room as f64 * depth) as usize;
            text.extend(hay.by_ref().take(place - used).chain(line));
            used = place;
        }
        text.extend(hay.take(room - used));
        Ok(end.after(&text))
    }
}
