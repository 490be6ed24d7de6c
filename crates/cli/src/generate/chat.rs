//! `--session`: a chat that goes on from a file.

use crate::failure::BadInput;
use crate::output::note;
use burn_turboquant::{KvPool, KvPoolConfig, ModelFormat, SequenceId, Session};
use serde::{Deserialize, Serialize};
use std::path::Path;
use turboquant_llama::{Llama, Message};

/// What this command keeps in a session's note.
#[derive(Serialize, Deserialize)]
struct Note {
    model: String,
    messages: Vec<Message>,
}

/// What a file held, or nothing if there is none yet.
pub struct Chat<'a> {
    path: &'a Path,
    session: Option<Session>,
    note: Note,
}

/// A chat's cache.
pub struct Opened {
    pub pool: KvPool,
    pub sequence: SequenceId,
    /// How many of the prompt's tokens it has.
    pub known: usize,
}

impl<'a> Chat<'a> {
    pub fn open(path: &'a Path, model: &str) -> anyhow::Result<Self> {
        let new = Note { model: model.to_owned(), messages: Vec::new() };
        if !path.try_exists().unwrap_or(true) {
            return Ok(Self { path, session: None, note: new });
        }
        let session = Session::load(path)?;
        let old = serde_json::from_str::<Note>(&session.note)
            .ok()
            .filter(|_| session.tokens.len() == session.len());
        let old = old.ok_or_else(|| {
            BadInput(format!(
                "{}: this session is not a chat that `generate` saved",
                path.display()
            ))
        })?;
        // Another model of the same shape would read the cache, and make nonsense of it.
        let is_same = old.model == model;
        if !is_same {
            note(format_args!(
                "{} was saved with {}, so its messages are read again",
                path.display(),
                old.model
            ));
        }
        Ok(Self {
            path,
            session: is_same.then_some(session),
            note: Note { messages: old.messages, ..new },
        })
    }

    pub fn messages(&self) -> &[Message] {
        &self.note.messages
    }

    pub fn format(&self) -> Option<ModelFormat> {
        self.session.as_ref().map(Session::format)
    }

    /// Restores as much as `prompt` starts with, and has room for `more` tokens after it.
    pub fn restore(
        &self,
        model: &Llama,
        format: &ModelFormat,
        prompt: &[u32],
        more: usize,
    ) -> anyhow::Result<Opened> {
        let saved = self.session.as_ref().map_or(0, Session::len);
        let room = (prompt.len() + more).min(model.config().max_context).max(saved);
        let config =
            KvPoolConfig::of_tokens(model.cache_configs(format)?, room).with_step_tokens(room);
        let mut pool =
            config.with_dtype(model.dtype()).with_max_sequences(1).init(model.device())?;
        if let Some(session) = &self.session {
            let sequence = pool
                .import(session)
                .map_err(|error| BadInput(format!("{}: {error}", self.path.display())))?;
            pool.retire(sequence, "", &session.tokens)?;
        }
        let resumed = pool.resume("", prompt)?;
        Ok(Opened { pool, sequence: resumed.sequence, known: resumed.tokens })
    }

    /// `tokens` start with those in the cache.
    pub fn save(
        mut self,
        opened: &Opened,
        mut tokens: Vec<u32>,
        messages: Vec<Message>,
    ) -> anyhow::Result<()> {
        let mut session = opened.pool.export(opened.sequence)?;
        tokens.truncate(session.len());
        self.note.messages = messages;
        (session.tokens, session.note) = (tokens, serde_json::to_string(&self.note)?);
        Ok(session.save(self.path)?)
    }
}
