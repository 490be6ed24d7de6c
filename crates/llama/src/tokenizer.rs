//! Text to tokens and back.

use crate::checkpoint::{
    CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, read_json, read_text,
    require_text,
};
use crate::template::ChatTemplate;
use crate::{Checkpoint, Error, Message};
use serde::Deserialize;
use tokenizers::{
    DecodeStream, DecoderWrapper, ModelWrapper, NormalizerWrapper, PostProcessorWrapper,
    PreTokenizerWrapper,
};

#[derive(Default, Deserialize)]
struct TokenizerConfig {
    chat_template: Option<Templates>,
    bos_token: Option<SpecialToken>,
    eos_token: Option<SpecialToken>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum SpecialToken {
    Text(String),
    Object { content: String },
}

#[derive(Deserialize)]
struct StopTokens {
    eos_token_id: Option<Ids>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Ids {
    One(u32),
    Several(Vec<u32>),
}

/// A checkpoint's tokenizer, chat template and stop tokens.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<ChatTemplate>,
    stop_tokens: Vec<u32>,
}

impl Tokenizer {
    /// Reads a checkpoint's.
    ///
    /// # Errors
    /// If `tokenizer.json` is missing, or it or a file beside it is malformed.
    pub fn load(checkpoint: &Checkpoint) -> Result<Self, Error> {
        let path = |file| checkpoint.folder().join(file);
        let text = require_text(&path(TOKENIZER))?;
        let mut inner: tokenizers::Tokenizer =
            text.parse().map_err(|error| Error::file(&path(TOKENIZER), error))?;
        // Some files keep the settings that they were trained with.
        inner.with_padding(None).with_truncation(None).map_err(failed)?;

        let config: TokenizerConfig = read_json(&path(TOKENIZER_CONFIG))?.unwrap_or_default();
        let [bos_token, eos_token] = [config.bos_token, config.eos_token].map(|token| {
            token.map(|(SpecialToken::Text(content) | SpecialToken::Object { content })| content)
        });
        let source =
            read_text(&path(CHAT_TEMPLATE))?.or(config.chat_template.and_then(|templates| {
                match templates {
                    Templates::One(template) => Some(template),
                    Templates::Named(all) => {
                        all.into_iter().find(|one| one.name == "default").map(|one| one.template)
                    }
                }
            }));

        let mut stop_tokens =
            Vec::from_iter(eos_token.as_deref().and_then(|token| inner.token_to_id(token)));
        for file in [CONFIG, GENERATION_CONFIG] {
            match read_json::<StopTokens>(&path(file))?.and_then(|stops| stops.eos_token_id) {
                Some(Ids::One(id)) => stop_tokens.push(id),
                Some(Ids::Several(ids)) => stop_tokens.extend(ids),
                None => {}
            }
        }
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        Ok(Self {
            inner,
            template: source.map(|source| ChatTemplate { source, bos_token, eos_token }),
            stop_tokens,
        })
    }

    /// Plain text, with any token that the model expects a text to start with.
    ///
    /// # Errors
    /// If the tokenizer cannot represent it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        Ok(self.inner.encode(text, true).map_err(failed)?.get_ids().to_vec())
    }

    /// The tokens that [`encode`](Self::encode) puts before every text: a BOS, or none.
    ///
    /// # Errors
    /// If the tokenizer cannot represent a letter.
    pub fn start_tokens(&self) -> Result<Vec<u32>, Error> {
        let letter = self.inner.encode("a", true).map_err(failed)?;
        let added = letter.get_special_tokens_mask().iter().take_while(|&&mask| mask == 1).count();
        Ok(letter.get_ids()[..added].to_vec())
    }

    /// Plain text with no such token, for text that goes on from other text.
    pub(crate) fn encode_piece(&self, text: &str) -> Result<Vec<u32>, Error> {
        Ok(self.inner.encode(text, false).map_err(failed)?.get_ids().to_vec())
    }

    /// A chat, up to where the model's reply starts. A model with no template gets the plain text
    /// of the messages to continue.
    ///
    /// # Errors
    /// If the template is malformed, or refuses these messages.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>, Error> {
        match &self.template {
            Some(template) => self.encode_piece(&template.render(messages)?),
            None => {
                self.encode(&messages.iter().map(Message::content).collect::<Vec<_>>().join("\n\n"))
            }
        }
    }

    /// The text of `tokens`, without the special ones.
    ///
    /// # Errors
    /// If the tokenizer's decoder fails.
    pub fn decode(&self, tokens: &[u32]) -> Result<String, Error> {
        self.inner.decode(tokens, true).map_err(failed)
    }

    /// Decodes tokens as they come.
    pub fn stream(&self) -> TextStream<'_> {
        TextStream(self.inner.decode_stream(true))
    }

    /// The tokens that end a reply.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }
}

/// Text, as the tokens that make it up arrive.
pub struct TextStream<'a>(
    DecodeStream<
        'a,
        ModelWrapper,
        NormalizerWrapper,
        PreTokenizerWrapper,
        PostProcessorWrapper,
        DecoderWrapper,
    >,
);

impl TextStream<'_> {
    /// The text that `token` completes. It is empty in the middle of a character.
    ///
    /// # Errors
    /// If the tokenizer's decoder fails.
    pub fn push(&mut self, token: u32) -> Result<String, Error> {
        Ok(self.0.step(token).map_err(failed)?.unwrap_or_default())
    }
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Tokenizer { reason: error.to_string() }
}
