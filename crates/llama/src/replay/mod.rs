//! Serving a [`Workload`] from a real pool and model, and measuring it.
//!
//! Each step decodes a token of every reply in progress, and fills up with chunks of prompts in the
//! order that they came. A request starts only when the pool has room for all of it.

mod workload;

pub use workload::Workload;

use crate::{Error, Llama, Stepper};
use burn_turboquant::{KvPool, KvPoolConfig, ModelFormat, SequenceId};
use serde::Serialize;
use std::collections::VecDeque;
use std::time::Instant;
use workload::Turn;

const NAMESPACE: &str = "replay";

/// What one run measured.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Served {
    /// The share of all prompts' tokens that the prefix cache had.
    pub hit_rate: f64,
    /// The same for a cache that never forgets.
    pub best_hit_rate: f64,
    /// From a request's arrival, so with its wait: the median.
    pub first_token_seconds: f64,
    /// The 90th percentile of that.
    pub first_token_p90_seconds: f64,
    /// Tokens generated, over the whole run's time.
    pub tokens_per_second: f64,
    /// That time.
    pub seconds: f64,
    /// Tokens that the pool has pages for.
    pub pool_tokens: usize,
}

struct Request {
    conversation: usize,
    arrival: Instant,
    prompt: usize,
}

struct Running {
    request: Request,
    sequence: SequenceId,
    /// Tokens in the pool.
    done: usize,
    /// Whether it found the shared prefix missing.
    is_first: bool,
}

struct Server<'a, 'b> {
    model: &'a Llama,
    stepper: &'a mut Stepper<'b>,
    workload: &'a Workload,
    pool: &'a mut KvPool,
    /// What a sequence may take beyond its tokens: a last page, and the copy of a shared one.
    slack: usize,
    histories: Vec<Vec<u32>>,
    turns: Vec<Turn>,
    waiting: VecDeque<Request>,
    running: Vec<Running>,
    prompt_tokens: usize,
    hits: usize,
    best_hits: usize,
    first_token_seconds: Vec<f64>,
}

impl Workload {
    /// Serves it from a new pool of `bytes`. `progress` is called after each reply.
    ///
    /// # Errors
    /// If its sizes are out of range, or a conversation does not fit in the model's context or the pool.
    pub fn serve(
        &self,
        model: &Llama,
        format: &ModelFormat,
        bytes: usize,
        progress: impl FnMut(),
    ) -> Result<Served, Error> {
        self.check().map_err(|reason| Error::Workload { reason })?;
        model.config().check_context(self.longest())?;
        let mut pool = KvPoolConfig::of_bytes(model.cache_configs(format)?, bytes)
            .with_dtype(model.dtype())
            .with_max_sequences(self.conversations + self.concurrent + 1)
            .with_step_tokens(self.step_tokens)
            .init(model.device())?;
        let slack = 2 * format
            .layers(pool.layers())?
            .iter()
            .map(|format| format.page_tokens())
            .fold(0, usize::max);
        let (needed, pool_tokens) = (self.longest() + slack, pool.usage().available_tokens);
        if needed > pool_tokens {
            return Err(Error::Conversation { needed, available: pool_tokens });
        }
        // A short run first, so that kernels are compiled and tuned, and graphs recorded, before the clock starts.
        let mut stepper = model.stepper();
        let rehearsal = Self {
            conversations: self.concurrent.min(self.conversations),
            rounds: self.rounds.min(2),
            ..self.clone()
        };
        let mut server = Server::new(model, &mut stepper, &rehearsal, &mut pool, slack);
        server.run_each_size()?;
        server.run(|| ())?;
        pool.forget(NAMESPACE);

        let mut server = Server::new(model, &mut stepper, self, &mut pool, slack);
        let start = Instant::now();
        server.run(progress)?;
        let (seconds, mut waits) = (start.elapsed().as_secs_f64(), server.first_token_seconds);
        waits.sort_by(f64::total_cmp);
        Ok(Served {
            hit_rate: server.hits as f64 / server.prompt_tokens as f64,
            best_hit_rate: server.best_hits as f64 / server.prompt_tokens as f64,
            first_token_seconds: waits[waits.len() / 2],
            first_token_p90_seconds: waits[waits.len() * 9 / 10],
            tokens_per_second: (waits.len() * self.output) as f64 / seconds,
            seconds,
            pool_tokens,
        })
    }
}

impl<'a, 'b> Server<'a, 'b> {
    fn new(
        model: &'a Llama,
        stepper: &'a mut Stepper<'b>,
        workload: &'a Workload,
        pool: &'a mut KvPool,
        slack: usize,
    ) -> Self {
        let (histories, turns) = workload.script(model.config().vocab_size);
        let (waiting, running, first_token_seconds) = Default::default();
        Self {
            model,
            stepper,
            workload,
            pool,
            slack,
            histories,
            turns,
            waiting,
            running,
            prompt_tokens: 0,
            hits: 0,
            best_hits: 0,
            first_token_seconds,
        }
    }

    fn run(&mut self, mut progress: impl FnMut()) -> Result<(), Error> {
        while self.take_requests() {
            (0..self.step()?).for_each(|_| progress());
        }
        Ok(())
    }

    /// A decode and a prompt of each size that the model pads to.
    fn run_each_size(&mut self) -> Result<(), Error> {
        let model = self.model;
        let is_last_of_size = |rows: usize, most: usize| {
            rows == most || model.padded_rows(rows) < model.padded_rows(rows + 1)
        };
        // The CPU does not pad, and has nothing to prepare.
        let sizes = |most: usize| {
            (1..=most)
                .filter(move |&rows| model.padded_rows(2) > 2 && is_last_of_size(rows, most))
                .collect::<Vec<_>>()
        };
        let prompts = sizes(self.workload.step_tokens.min(self.workload.longest() - 1));
        let steps = sizes(self.workload.concurrent)
            .into_iter()
            .map(|sequences| [sequences, 1])
            .chain(prompts.into_iter().map(|tokens| [1, tokens]));
        for [sequences, tokens] in steps {
            let (opened, tokens) = (
                (0..sequences).map(|_| self.pool.open()).collect::<Result<Vec<_>, _>>()?,
                vec![0; tokens],
            );
            self.choose(
                &opened.iter().map(|&sequence| (sequence, &tokens[..])).collect::<Vec<_>>(),
            )?;
            opened.into_iter().try_for_each(|sequence| self.pool.close(sequence))?;
        }
        Ok(())
    }

    /// Lets each idle client send the next turn whose conversation is free. Returns whether any is busy.
    fn take_requests(&mut self) -> bool {
        while self.waiting.len() + self.running.len() < self.workload.concurrent {
            let busy =
                self.waiting.iter().chain(self.running.iter().map(|running| &running.request));
            let is_free = |turn: &Turn| {
                !busy.clone().any(|request| request.conversation == turn.conversation)
            };
            let Some(index) = self.turns.iter().position(is_free) else { break };
            let Turn { conversation, input } = self.turns.remove(index);
            let (history, workload) = (&mut self.histories[conversation], self.workload);
            self.best_hits += match history.len() > workload.shared_prefix + workload.own_prefix {
                // A reply's last token is never run.
                true => history.len() - 1,
                false if self.prompt_tokens > 0 => workload.shared_prefix,
                false => 0,
            };
            history.extend(input);
            self.prompt_tokens += history.len();
            self.waiting.push_back(Request {
                conversation,
                arrival: Instant::now(),
                prompt: history.len(),
            });
        }
        !self.waiting.is_empty() || !self.running.is_empty()
    }

    /// Starts requests while the step has room for their tokens, and the pool for all of theirs.
    fn admit(&mut self) -> Result<(), Error> {
        let end = |request: &Request| request.prompt + self.workload.output + self.slack;
        while let Some(next) = self.waiting.front() {
            let pending = |running: &Running| {
                self.histories[running.request.conversation].len() - running.done
            };
            let promised: usize =
                self.running.iter().map(|running| end(&running.request) - running.done).sum();
            if self.running.iter().map(pending).sum::<usize>() >= self.workload.step_tokens
                || promised + end(next) > self.pool.usage().available_tokens
            {
                break;
            }
            let resumed = self.pool.resume(NAMESPACE, &self.histories[next.conversation])?;
            let (request, done) =
                (self.waiting.pop_front().expect("it was just there"), resumed.tokens);
            self.hits += done;
            self.running.push(Running {
                request,
                sequence: resumed.sequence,
                done,
                is_first: done < self.workload.shared_prefix,
            });
        }
        Ok(())
    }

    /// Returns how many replies it finished.
    fn step(&mut self) -> Result<usize, Error> {
        self.admit()?;
        // The sort is stable, so prompts keep their order behind the replies.
        self.running.sort_by_key(|running| running.done < running.request.prompt);
        let (mut room, mut parts) = (self.workload.step_tokens, Vec::new());
        for running in &self.running {
            let history = &self.histories[running.request.conversation];
            // Only the point where it is remembered can be hit.
            let end = if running.is_first { self.workload.shared_prefix } else { history.len() };
            let pending = &history[running.done..end];
            parts.extend(
                (room > 0).then(|| (running.sequence, pending[..pending.len().min(room)].to_vec())),
            );
            room = room.saturating_sub(pending.len());
        }
        let chosen = self.choose(
            &parts.iter().map(|(sequence, tokens)| (*sequence, &tokens[..])).collect::<Vec<_>>(),
        )?;

        let mut finished = Vec::new();
        for ((running, (_, tokens)), token) in self.running.iter_mut().zip(parts).zip(chosen) {
            let history = &mut self.histories[running.request.conversation];
            running.done += tokens.len();
            if running.is_first && running.done == self.workload.shared_prefix {
                running.is_first = false;
                self.pool.remember(running.sequence, NAMESPACE, &history[..running.done])?;
            }
            if running.done == running.request.prompt {
                self.first_token_seconds.push(running.request.arrival.elapsed().as_secs_f64());
            }
            if running.done == history.len() {
                history.push(token);
            }
            if history.len() == running.request.prompt + self.workload.output {
                self.pool.retire(running.sequence, NAMESPACE, &history[..running.done])?;
                finished.push(running.sequence);
            }
        }
        self.running.retain(|running| !finished.contains(&running.sequence));
        Ok(finished.len())
    }

    /// The likeliest token after each part. It waits for the device.
    fn choose(&mut self, parts: &[(SequenceId, &[u32])]) -> Result<Vec<u32>, Error> {
        let best = self.stepper.step(self.pool, parts)?.argmax(1).try_into_data();
        let best = best.map_err(|error| Error::Device { reason: error.to_string() })?;
        // Logits that are not finite may give any index.
        Ok(best
            .iter::<i64>()
            .map(|token| token.rem_euclid(self.model.config().vocab_size as i64) as u32)
            .collect())
    }
}
