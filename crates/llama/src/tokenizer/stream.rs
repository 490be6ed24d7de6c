//! Text, as the tokens that make it up arrive.

use super::Tokenizer;
use crate::Error;

/// Text, as the tokens that make it up arrive.
pub struct TextStream<'a> {
    tokenizer: &'a Tokenizer,
    /// The last piece's tokens, after which a word keeps its space, and then those that await their end.
    tokens: Vec<u32>,
    given: usize,
}

impl<'a> TextStream<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, tokens: Vec::new(), given: 0 }
    }

    /// The text that `token` completes. It is empty in the middle of a character.
    ///
    /// # Errors
    /// If the tokenizer's decoder fails.
    pub fn push(&mut self, token: u32) -> Result<String, Error> {
        self.tokens.push(token);
        let text = self.pending()?;
        if text.is_empty() || text.ends_with(char::REPLACEMENT_CHARACTER) {
            return Ok(String::new());
        }
        self.tokens.drain(..self.given);
        self.given = self.tokens.len();
        Ok(text)
    }

    /// What is left at the end, if that is in the middle of a character.
    ///
    /// # Errors
    /// The same.
    pub fn finish(self) -> Result<String, Error> {
        self.pending()
    }

    fn pending(&self) -> Result<String, Error> {
        let (given, new) = self.tokens.split_at(self.given);
        match self.tokenizer.decode(&self.tokens)?.strip_prefix(&self.tokenizer.decode(given)?) {
            Some(text) => Ok(text.to_owned()),
            // A stray byte spoils the whole run of bytes before it, which has been given already.
            None => self.tokenizer.decode(new),
        }
    }
}
