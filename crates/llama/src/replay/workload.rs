//! A seeded set of conversations.

use crate::checkpoint::require_text;
use crate::{Error, ModelShape};
use serde::Deserialize;
use std::path::Path;
use turboquant_core::SplitMix64;

/// Over all conversations.
const MAX_TOKENS: usize = 1 << 28;
const MAX_CONVERSATIONS: usize = 16_384;

/// Conversations of random tokens. The default takes seconds on a CPU.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Workload {
    /// How many there are.
    pub conversations: usize,
    /// How many wait for a reply at any time.
    pub concurrent: usize,
    /// Tokens that all of them start with.
    pub shared_prefix: usize,
    /// Tokens of each one's own that follow.
    pub own_prefix: usize,
    /// Turns in each.
    pub rounds: usize,
    /// The least and the most tokens that a turn adds.
    pub input: [usize; 2],
    /// Tokens in each reply.
    pub output: usize,
    /// The most tokens in one pass of the model.
    pub step_tokens: usize,
    /// Of the tokens, and of the order of the turns.
    pub seed: u64,
    /// The model to seed, where no other is given.
    pub model: ModelShape,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            conversations: 12,
            concurrent: 3,
            shared_prefix: 128,
            own_prefix: 1024,
            rounds: 3,
            input: [64, 96],
            output: 8,
            step_tokens: 512,
            seed: 0,
            model: ModelShape {
                vocab_size: 512,
                hidden_size: 128,
                intermediate_size: 256,
                layers: 2,
                heads: 4,
                kv_heads: 2,
                head_dim: 64,
            },
        }
    }
}

/// One request.
pub(super) struct Turn {
    pub conversation: usize,
    pub input: Vec<u32>,
}

impl Workload {
    /// Reads a TOML file of these fields. One that is left out has its default.
    ///
    /// # Errors
    /// If the file is missing, empty or malformed, or its sizes are out of range.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let text = require_text(path)?;
        if text.parse::<toml::Table>().is_ok_and(|table| table.is_empty()) {
            return Err(Error::file(path, "it sets nothing"));
        }
        let workload: Self = toml::from_str(&text).map_err(|error| Error::file(path, error))?;
        workload.check().map_err(|reason| Error::file(path, reason)).map(|()| workload)
    }

    /// The same with all lengths times `factor`.
    #[must_use]
    pub fn scaled(&self, factor: f64) -> Self {
        let scale = |tokens: usize| (tokens as f64 * factor).ceil() as usize;
        Self {
            shared_prefix: scale(self.shared_prefix),
            own_prefix: scale(self.own_prefix),
            input: self.input.map(scale),
            output: scale(self.output),
            ..self.clone()
        }
    }

    /// The most tokens that a conversation reaches.
    pub fn longest(&self) -> usize {
        let turns = self.rounds.saturating_mul(self.input[1].saturating_add(self.output));
        turns.saturating_add(self.shared_prefix).saturating_add(self.own_prefix)
    }

    /// The most tokens that all of them reach, with the shared ones counted once.
    pub fn total(&self) -> usize {
        self.conversations
            .saturating_mul(self.longest() - self.shared_prefix)
            .saturating_add(self.shared_prefix)
    }

    pub(super) fn check(&self) -> Result<(), &'static str> {
        if [self.conversations, self.concurrent, self.rounds, self.input[0], self.output]
            .contains(&0)
        {
            Err(
                "expected at least 1 of `conversations`, `concurrent`, `rounds`, `input` and `output`",
            )
        } else if self.input[0] > self.input[1] {
            Err("expected `input` as [least, most]")
        } else if self.step_tokens <= self.concurrent || self.step_tokens > 1 << 16 {
            Err("expected `step_tokens` above `concurrent`, and at most 65,536")
        } else if self.conversations > MAX_CONVERSATIONS
            || self.longest().saturating_mul(self.conversations) > MAX_TOKENS
        {
            Err("expected at most 16,384 conversations, and 2^28 tokens in all")
        } else {
            Ok(())
        }
    }

    /// Each conversation's prefix, and all turns. Each round is in another order.
    pub(super) fn script(&self, vocab_size: usize) -> (Vec<Vec<u32>>, Vec<Turn>) {
        let mut random = SplitMix64::new(self.seed);
        let tokens = |random: &mut SplitMix64, count| -> Vec<u32> {
            (0..count).map(|_| (random.next_u64() % vocab_size as u64) as u32).collect()
        };
        let shared = tokens(&mut random, self.shared_prefix);
        let prefixes = (0..self.conversations)
            .map(|_| [shared.clone(), tokens(&mut random, self.own_prefix)].concat())
            .collect();
        let (mut order, mut turns) = (Vec::from_iter(0..self.conversations), Vec::new());
        for _ in 0..self.rounds {
            random.shuffle(&mut order);
            for &conversation in &order {
                let count = self.input[0]
                    + random.next_u64() as usize % (self.input[1] - self.input[0] + 1);
                turns.push(Turn { conversation, input: tokens(&mut random, count) });
            }
        }
        (prefixes, turns)
    }
}
