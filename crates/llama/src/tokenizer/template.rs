//! Chat templates, rendered as Transformers renders them.

use super::python;
use crate::Error;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Value};
use regex::Regex;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

// A template is a program from the model's folder, which may never end.
const MOST_SOURCE_BYTES: usize = 128 << 10;
/// Beyond four times those of the messages.
const MOST_OUTPUT_BYTES: usize = 1 << 20;
/// A step is an instruction, or 64 bytes made. Each message adds some, and each of its bytes one.
const MOST_STEPS: usize = 200_000;
const MOST_STEPS_PER_MESSAGE: usize = 2000;
/// Two steps, or two bytes of source, can nest one level deeper, and the engine recurses over each level.
const STACK_PER_STEP: usize = 512;
const MOST_STACK: usize = 1 << 30;

/// One turn of a chat.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    role: Role,
    pub(super) content: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Role {
    System,
    User,
    Assistant,
}

impl Message {
    /// Instructions for the whole chat.
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: Role::System, content: content.into() }
    }

    /// What the user said.
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: Role::User, content: content.into() }
    }

    /// What the model said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: Role::Assistant, content: content.into() }
    }
}

pub(super) struct ChatTemplate {
    pub source: String,
    /// Such as `bos_token`.
    pub tokens: BTreeMap<String, String>,
}

impl ChatTemplate {
    /// The text of `messages`, up to where the model's reply starts.
    pub fn render(&self, messages: &[Message]) -> Result<String, Error> {
        let refuse = |reason: String| Error::Template { reason };
        if self.source.len() > MOST_SOURCE_BYTES {
            return Err(refuse(format!("it is longer than {} KiB", MOST_SOURCE_BYTES >> 10)));
        }
        let given: usize = messages.iter().map(|message| message.content.len()).sum();
        let steps = MOST_STEPS + MOST_STEPS_PER_MESSAGE * messages.len() + given;
        let stack = (STACK_PER_STEP * (steps + self.source.len())).min(MOST_STACK);
        std::thread::scope(|scope| {
            let builder = std::thread::Builder::new().stack_size(stack);
            let thread = builder.spawn_scoped(scope, || self.run(messages, steps));
            let result = thread.map_err(|error| error.to_string())?.join();
            result.unwrap_or_else(|_| Err("its engine gave up".into()))
        })
        .and_then(|text| match MOST_OUTPUT_BYTES + 4 * given {
            most if text.len() > most => Err(format!("it writes more than {most} bytes")),
            _ => Ok(text),
        })
        .map_err(refuse)
    }

    fn run(&self, messages: &[Message], steps: usize) -> Result<String, String> {
        let mut variables: BTreeMap<&str, Value> =
            self.tokens.iter().map(|(name, text)| (&**name, text.as_str().into())).collect();
        variables.extend([
            ("messages", Serde(messages).into()),
            ("add_generation_prompt", true.into()),
            ("tools", ().into()),
            ("documents", ().into()),
        ]);
        // Transformers' own tag marks the replies for training, and only makes a scope here.
        let tag = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})").expect("it is valid");
        let source = tag.replace_all(&self.source, "${1}with${2}");

        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.expect("it has the usual delimiters"));
        environment.set_fuel(Some(steps as u64));
        python::add_to(&mut environment);
        environment.render_str(&source, variables).map_err(|error| error.to_string())
    }
}
