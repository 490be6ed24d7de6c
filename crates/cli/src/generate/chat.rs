//! `--session`: a chat that goes on from a file.

use super::lock::Lock;
use crate::failure::BadInput;
use crate::output::note;
use burn_turboquant::{
    Format, KvPool, KvPoolConfig, ModelFormat, SequenceId, Session, SessionError,
};
use serde::{Deserialize, Serialize};
use std::path::Path;
use turboquant_llama::{Checkpoint, Llama, Message};

/// What this command keeps in a session's note.
#[derive(Default, Serialize, Deserialize)]
struct Note {
    /// Of the model that made the cache.
    fingerprint: Option<String>,
    messages: Vec<Message>,
}

/// What a file held, or nothing if there is none yet.
pub struct Chat<'a> {
    path: &'a Path,
    session: Option<Session>,
    note: Note,
    _lock: Lock,
}

/// A chat's cache.
pub struct Opened {
    pub pool: KvPool,
    pub sequence: SequenceId,
    /// How many of the prompt's tokens it has.
    pub known: usize,
}

impl<'a> Chat<'a> {
    pub fn open(path: &'a Path) -> anyhow::Result<Self> {
        let lock = Lock::take(path)
            .map_err(|error| BadInput(format!("cannot write {}: {error}", path.display())))?;
        if !path.metadata().is_ok_and(|file| file.len() > 0) {
            return Ok(Self { path, session: None, note: Note::default(), _lock: lock });
        }
        let session = Session::load(path)?;
        let note = serde_json::from_str::<Note>(&session.note).ok();
        let note = note.filter(|_| session.tokens.len() == session.len()).ok_or_else(|| {
            BadInput(format!(
                "{}: this session is not a chat that `generate` saved",
                path.display()
            ))
        })?;
        Ok(Self { path, session: Some(session), note, _lock: lock })
    }

    pub fn messages(&self) -> &[Message] {
        &self.note.messages
    }

    /// The one that it was saved in, if that suits a model of so many layers.
    pub fn format(&self, layers: usize) -> Option<ModelFormat> {
        self.session.as_ref().map(Session::format).filter(|format| format.layers(layers).is_ok())
    }

    /// Restores as much as `prompt` starts with, and has room for `more` tokens after it.
    pub fn restore(
        &mut self,
        checkpoint: &Checkpoint,
        model: &Llama,
        format: &ModelFormat,
        prompt: &[u32],
        more: usize,
    ) -> anyhow::Result<Opened> {
        let saved = self.session.as_ref().map_or(0, Session::len);
        let mut pool = pool_for(
            model,
            format,
            prompt.len().saturating_add(more).min(model.config().max_context).max(saved),
        )?;

        // Other weights of the same shape would read the cache, and make nonsense of it.
        let fingerprint = Some(checkpoint.fingerprint()?);
        let is_same =
            std::mem::replace(&mut self.note.fingerprint, fingerprint) == self.note.fingerprint;
        if let Some(session) = self.session.take() {
            let reason = match is_same.then(|| pool.import(&session)) {
                None => Some("is not known to be this model's"),
                Some(Err(burn_turboquant::Error::Session(_))) => Some("is in another format"),
                Some(sequence) => {
                    let sequence = sequence?;
                    let is_exact = pool.is_exact(sequence)?;
                    pool.retire(sequence, "", &session.tokens)?;
                    (!is_exact).then_some("is of another dtype")
                }
            };
            if let Some(reason) = reason {
                let path = self.path.display();
                note(format_args!("the cache in {path} {reason}, so its messages are read again"));
            }
        }
        let resumed = pool.resume("", prompt)?;
        pool.forget("");
        Ok(Opened { pool, sequence: resumed.sequence, known: resumed.tokens })
    }

    /// `tokens` start with those of `session`.
    pub fn save(
        mut self,
        mut session: Session,
        mut tokens: Vec<u32>,
        messages: Vec<Message>,
    ) -> Result<(), SessionError> {
        tokens.truncate(session.len());
        self.note.messages = messages;
        session.tokens = tokens;
        session.note = serde_json::to_string(&self.note).expect("it has only text");
        session.save(self.path)
    }
}

/// A pool for one chat of so many tokens.
pub fn pool_for(model: &Llama, format: &ModelFormat, tokens: usize) -> anyhow::Result<KvPool> {
    // A fork holds the last page, and under sliding windows those that the reply leaves behind.
    let page = format.layers(model.config().layers)?.iter().map(Format::page_tokens).max();
    let room = tokens + 2 * page.unwrap_or(0);
    let config = KvPoolConfig::of_tokens(model.cache_configs(format)?, room).with_step_tokens(room);
    Ok(config.with_dtype(model.dtype()).with_max_sequences(2).init(model.device())?)
}
