//! Generating one sequence.

mod drafts;
mod lookup;

pub use drafts::Acceptance;

use crate::model::PROMPT_CHUNK;
use crate::{Error, Llama, ModelCache, Sampling, Stepper};
use burn::tensor::{DType, Tensor};
use burn_turboquant::{KvPool, SequenceId};
use drafts::Drafter;

enum Memory<'a> {
    Own(&'a mut ModelCache),
    Pooled(&'a mut KvPool, SequenceId),
}

/// The tokens that follow a prompt. It ends at a stop token, at the end of the model's context, or
/// after an error.
pub struct Generator<'a> {
    model: &'a Llama,
    memory: Memory<'a>,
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
        Self::over(model, Memory::Own(cache), prompt, sampling)
    }

    /// The same for a sequence of a pool.
    pub fn in_pool(
        model: &'a Llama,
        pool: &'a mut KvPool,
        sequence: SequenceId,
        prompt: Vec<u32>,
        sampling: Sampling,
    ) -> Self {
        Self::over(model, Memory::Pooled(pool, sequence), prompt, sampling)
    }

    fn over(model: &'a Llama, memory: Memory<'a>, prompt: Vec<u32>, sampling: Sampling) -> Self {
        Self { model, memory, pending: Some(prompt), sampling, stop_tokens: &[], is_stopped: false }
    }

    /// Ends before any of these tokens.
    #[must_use]
    pub fn until(self, stop_tokens: &'a [u32]) -> Self {
        Self { stop_tokens, ..self }
    }

    /// Replays each step of a pool's sequence from a graph, which on a GPU is many times as fast for a small model. No
    /// other thread may use the device while the first is recorded.
    pub fn with_graphs(self) -> GraphGenerator<'a> {
        GraphGenerator { stepper: self.model.stepper(), generator: self, drafter: None }
    }

    /// Only runs the prompt. `progress` is given the number of tokens in each chunk, once that has run.
    ///
    /// # Errors
    /// If it does not fit, or has a token that the model lacks.
    pub fn read(mut self, mut progress: impl FnMut(usize)) -> Result<(), Error> {
        let tokens = self.pending.take().unwrap_or_default();
        self.model.config().check_context(self.length() + tokens.len())?;
        tokens
            .chunks(PROMPT_CHUNK)
            .try_for_each(|chunk| self.token_after(chunk, None).map(|_| progress(chunk.len())))
    }

    /// Whether it has ended at a stop token.
    pub fn is_stopped(&self) -> bool {
        self.is_stopped
    }

    fn length(&self) -> usize {
        match &self.memory {
            Memory::Own(cache) => cache.len(),
            Memory::Pooled(pool, sequence) => pool.len(*sequence).unwrap_or(0),
        }
    }

    fn logits_after(
        &mut self,
        tokens: &[u32],
        mut stepper: Option<&mut Stepper>,
    ) -> Result<Tensor<2>, Error> {
        let model = self.model;
        model.config().check_context(self.length() + tokens.len())?;
        match &mut self.memory {
            Memory::Own(cache) => Ok(model.logits(model.read(tokens, 1, cache)?).flatten(0, 1)),
            Memory::Pooled(pool, sequence) => {
                let step = |_, chunk| match &mut stepper {
                    Some(stepper) => stepper.step(pool, &[(*sequence, chunk)]).map(Some),
                    None => model.step(pool, &[(*sequence, chunk)]).map(Some),
                };
                tokens.chunks(PROMPT_CHUNK).try_fold(None, step)?.ok_or(Error::NoTokens)
            }
        }
    }

    fn token_after(&mut self, tokens: &[u32], stepper: Option<&mut Stepper>) -> Result<u32, Error> {
        let logits = on_host(self.logits_after(tokens, stepper)?)?;
        self.sampling.choose(&logits)
    }

    fn advance(&mut self, stepper: Option<&mut Stepper>) -> Option<Result<u32, Error>> {
        let tokens = self.pending.take()?;
        let token = self.token_after(&tokens, stepper);
        self.emit(token, self.length())
    }

    /// `token` follows so many others.
    fn emit(&mut self, token: Result<u32, Error>, length: usize) -> Option<Result<u32, Error>> {
        if let Ok(token) = token {
            self.is_stopped = self.stop_tokens.contains(&token);
            let can_go_on = !self.is_stopped && length < self.model.config().max_context;
            self.pending = can_go_on.then(|| vec![token]);
        }
        (!self.is_stopped).then_some(token)
    }
}

fn on_host(logits: Tensor<2>) -> Result<Vec<f32>, Error> {
    let logits = logits.cast(DType::F32).try_into_data();
    let logits = logits.map_err(|error| Error::Device { reason: error.to_string() })?;
    Ok(logits.as_slice().expect("they were just made f32").to_vec())
}

impl Iterator for Generator<'_> {
    type Item = Result<u32, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        self.advance(None)
    }
}

/// A [`Generator`] under graphs, which keep it on its thread.
pub struct GraphGenerator<'a> {
    generator: Generator<'a>,
    stepper: Stepper<'a>,
    drafter: Option<Drafter>,
}

impl GraphGenerator<'_> {
    /// Guesses the next tokens by looking up the latest ones in `text`, which is all that the sequence has and is given, and checks a
    /// tree of guesses in each step. The tokens are the same as without, but for rounding. Only a pool's sequence has drafts.
    #[must_use]
    pub fn with_drafts(mut self, text: Vec<u32>) -> Self {
        self.drafter = Some(Drafter::new(text));
        self
    }

    /// How its drafts have fared, if it has any.
    pub fn acceptance(&self) -> Option<Acceptance> {
        self.drafter.as_ref().map(|drafter| drafter.acceptance)
    }

    /// Whether it has ended at a stop token.
    pub fn is_stopped(&self) -> bool {
        self.generator.is_stopped
    }
}

impl Iterator for GraphGenerator<'_> {
    type Item = Result<u32, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let Self { generator, stepper, drafter } = self;
        let Some(drafter) = drafter else { return generator.advance(Some(stepper)) };
        let token = match (&mut generator.memory, generator.pending.as_deref()) {
            (Memory::Pooled(pool, sequence), Some(&[last])) => {
                let room = generator.model.config().max_context;
                let logits = drafter.logits_after(last, stepper, pool, *sequence, room);
                let token = logits.and_then(|logits| generator.sampling.choose(logits));
                generator.pending = None;
                generator.emit(token, generator.length() + drafter.unkept())
            }
            _ => generator.advance(Some(stepper)),
        };
        drafter.text.extend(token.iter().flatten());
        token
    }
}

impl Drop for GraphGenerator<'_> {
    /// The sequence ends as it would have with no drafts.
    fn drop(&mut self) {
        if let (Some(drafter), Memory::Pooled(pool, sequence)) =
            (&mut self.drafter, &mut self.generator.memory)
        {
            // The step that ran them had room for more, and nothing else could use the pool since.
            let _ = drafter.keep(pool, *sequence);
        }
    }
}
