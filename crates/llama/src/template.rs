//! Chat templates, rendered as Transformers renders them.

use crate::Error;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde::{Deserialize, Serialize};

/// A template is a program from the model's folder, which may never end.
const MOST_INSTRUCTIONS: u64 = 20_000_000;

/// One turn of a chat.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    role: Role,
    content: String,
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

    pub(crate) fn content(&self) -> &str {
        &self.content
    }
}

pub(crate) struct ChatTemplate {
    pub source: String,
    pub bos_token: Option<String>,
    pub eos_token: Option<String>,
}

impl ChatTemplate {
    /// The text of `messages`, up to where the model's reply starts.
    pub fn render(&self, messages: &[Message]) -> Result<String, Error> {
        #[derive(Serialize)]
        struct Variables<'a> {
            messages: &'a [Message],
            add_generation_prompt: bool,
            bos_token: &'a str,
            eos_token: &'a str,
        }
        let variables = Variables {
            messages,
            add_generation_prompt: true,
            bos_token: self.bos_token.as_deref().unwrap_or_default(),
            eos_token: self.eos_token.as_deref().unwrap_or_default(),
        };
        let render = || {
            let mut environment = Environment::new();
            environment
                .set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
            environment.set_fuel(Some(MOST_INSTRUCTIONS));
            // Templates are written for Python, and call its string methods.
            environment
                .set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
            environment.add_function("raise_exception", |message: String| {
                Err::<String, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
            });
            environment.render_str(&self.source, Serde(variables))
        };
        render().map_err(|error| Error::Template { reason: error.to_string() })
    }
}
