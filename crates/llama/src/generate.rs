//! Generating one sequence.

use crate::{Error, Llama, ModelCache, Sampling};
use burn::tensor::DType;

/// The tokens that follow a prompt. It ends at a stop token, at the end of the model's context, or
/// after an error.
pub struct Generator<'a> {
    model: &'a Llama,
    cache: &'a mut ModelCache,
    /// Tokens that the model has not yet run; `None` once it has ended.
    pending: Option<Vec<u32>>,
    sampling: Sampling,
    stop_tokens: &'a [u32],
    is_stopped: bool,
}

impl<'a> Generator<'a> {
    /// `prompt` follows whatever `cache` holds. It is run when the first token is asked for.
    pub fn new(
        model: &'a Llama,
        cache: &'a mut ModelCache,
        prompt: Vec<u32>,
        sampling: Sampling,
    ) -> Self {
        Self { model, cache, pending: Some(prompt), sampling, stop_tokens: &[], is_stopped: false }
    }

    /// Ends before any of these tokens.
    #[must_use]
    pub fn until(self, stop_tokens: &'a [u32]) -> Self {
        Self { stop_tokens, ..self }
    }

    /// Whether it has ended at a stop token.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    fn token_after(&mut self, tokens: &[u32]) -> Result<u32, Error> {
        let logits = self.model.logits(self.model.read(tokens, 1, self.cache)?).try_into_data();
        let logits = logits
            .map_err(|error| Error::Device { reason: error.to_string() })?
            .convert_dtype(DType::F32);
        self.sampling.choose(logits.as_slice().expect("they were just made f32"))
    }
}

impl Iterator for Generator<'_> {
    type Item = Result<u32, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let tokens = self.pending.take()?;
        let token = self.token_after(&tokens);
        if let Ok(token) = token {
            self.is_stopped = self.stop_tokens.contains(&token);
            let can_go_on = !self.is_stopped && self.cache.len() < self.model.config().max_context;
            self.pending = can_go_on.then(|| vec![token]);
        }
        (!self.is_stopped).then_some(token)
    }
}
