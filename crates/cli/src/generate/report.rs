//! What `generate` says of a reply.

use indicatif::HumanBytes;
use serde::Serialize;
use std::fmt;
use turboquant_llama::Acceptance;

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    /// The model ended its reply.
    Stop,
    /// `--max-tokens`, or the model's context, did.
    Length,
}

#[derive(Serialize)]
pub struct Drafts {
    /// Passes of the model.
    steps: usize,
    drafted: usize,
    accepted: usize,
    acceptance_rate: f64,
}

impl From<Acceptance> for Drafts {
    fn from(Acceptance { steps, drafted, accepted, .. }: Acceptance) -> Self {
        Self { steps, drafted, accepted, acceptance_rate: accepted as f64 / drafted.max(1) as f64 }
    }
}

#[derive(Serialize)]
pub struct Report {
    pub text: String,
    /// How many were generated.
    pub tokens: usize,
    pub token_ids: Vec<u32>,
    pub prompt_tokens: usize,
    /// Those of them that a session already had.
    pub cached_tokens: usize,
    pub finish: Finish,
    pub cache_bytes: usize,
    /// The same tokens in a dense cache of the model's dtype.
    pub dense_bytes: usize,
    pub bf16_bytes: usize,
    pub seconds_to_first_token: f64,
    /// After the first; `null` if there was no other.
    pub tokens_per_second: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drafts: Option<Drafts>,
    pub format: String,
    pub dtype: &'static str,
    pub device: String,
    pub routine: String,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let against = |bytes: usize| {
            format!("{} ({:.1}×)", HumanBytes(bytes as u64), bytes as f64 / self.cache_bytes as f64)
        };
        write!(
            f,
            "cache: {}, against {} dense in {}",
            HumanBytes(self.cache_bytes as u64),
            against(self.dense_bytes),
            self.dtype
        )?;
        if self.bf16_bytes != self.dense_bytes {
            write!(f, " or {} in bf16", against(self.bf16_bytes))?;
        }
        let Self { prompt_tokens, seconds_to_first_token, tokens, .. } = self;
        write!(
            f,
            "\nspeed: {} prompt tokens in {seconds_to_first_token:.2} s, then {tokens} generated",
            prompt_tokens - self.cached_tokens
        )?;
        if let Some(rate) = self.tokens_per_second {
            write!(f, " at {rate:.1} tokens per second")?;
        }
        self.drafts.iter().try_for_each(|Drafts { steps, drafted, accepted, acceptance_rate }| {
            let percent = 100.0 * acceptance_rate;
            write!(
                f,
                "\ndrafts: {accepted} of {drafted} accepted ({percent:.0}%), in {steps} steps"
            )
        })
    }
}
