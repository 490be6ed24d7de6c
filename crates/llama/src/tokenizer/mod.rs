//! Text to tokens and back.

mod python;
mod settings;
mod stream;
mod template;

pub use stream::TextStream;
pub use template::Message;

use crate::checkpoint::{
    CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, TOKENIZER, read_json, read_text, require_text,
};
use crate::{Checkpoint, Error};
use serde::Deserialize;
use settings::Settings;
use template::ChatTemplate;
use tokenizers::{Model, OffsetType, PreTokenizer};

/// The memory that tokenizing takes for a byte of text, at the most.
const BYTES_PER_BYTE: usize = 300;
/// Real text has under five bytes to a token.
const MOST_BYTES_PER_TOKEN: usize = 32;

#[derive(Deserialize)]
struct ModelFields {
    model_type: Option<String>,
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
    may_lack_template: bool,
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

        let settings = Settings::load(checkpoint.folder())?;
        let [config, generation] =
            [CONFIG, GENERATION_CONFIG].map(|file| read_json::<ModelFields>(&path(file)));
        let files = [config?, generation?];
        let model_type = files[0].as_ref().and_then(|config| config.model_type.as_deref());
        settings.apply(&mut inner, checkpoint.folder(), model_type.unwrap_or_default())?;
        let tokens = settings.named_tokens();

        let mut stop_tokens =
            Vec::from_iter(tokens.get("eos_token").and_then(|token| inner.token_to_id(token)));
        for ids in files.into_iter().filter_map(|fields| fields?.eos_token_id) {
            match ids {
                Ids::One(id) => stop_tokens.push(id),
                Ids::Several(ids) => stop_tokens.extend(ids),
            }
        }
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        let source = read_text(&path(CHAT_TEMPLATE))?.or_else(|| settings.template());
        Ok(Self {
            inner,
            template: source.map(|source| ChatTemplate { source, tokens }),
            may_lack_template: checkpoint.may_lack_template,
            stop_tokens,
        })
    }

    /// Plain text, with any token that the model expects a text to start with. A special token that is
    /// spelled in it is that token.
    ///
    /// # Errors
    /// If the tokenizer cannot represent it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, Error> {
        self.ids(text, true, None)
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
        self.ids(text, false, None)
    }

    /// `count` stretches of `length` tokens, one after another, from evenly spread parts of a text. Only
    /// those parts are read, and one that has too few tokens is left out.
    ///
    /// # Errors
    /// If the tokenizer cannot represent them.
    pub fn excerpts(&self, text: &str, count: usize, length: usize) -> Result<Vec<u32>, Error> {
        let (share, mut all) = (text.len() / count.max(1), Vec::new());
        for start in (0..count).map(|part| text.ceil_char_boundary(part * share)) {
            for bytes_per_token in [MOST_BYTES_PER_TOKEN / 4, MOST_BYTES_PER_TOKEN] {
                let bytes = share.min(bytes_per_token.saturating_mul(length + 2));
                let tokens =
                    self.encode_piece(&text[start..text.floor_char_boundary(start + bytes)])?;
                // The first and the last may be parts of words.
                if let Some([_, whole @ .., _]) = tokens.get(..length + 2) {
                    all.extend(whole);
                    break;
                }
            }
        }
        Ok(all)
    }

    /// Whether a text is so long that it cannot be expected to fit in `tokens`, and need not be read.
    pub fn is_far_too_long(text: &str, tokens: usize) -> bool {
        text.len() / MOST_BYTES_PER_TOKEN > tokens
    }

    /// A chat, up to where the model's reply starts. A special token that is spelled in a message stays
    /// text. A model with no template gets the plain text of the messages to continue.
    ///
    /// # Errors
    /// If the template is malformed, or refuses these messages.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>, Error> {
        let source = self.template.as_ref().map_or("", |template| &template.source);
        let texts = || messages.iter().map(|message| &*message.content).chain([source]);
        let mark = ('\u{f0000}'..=char::MAX).find(|&mark| !texts().any(|text| text.contains(mark)));
        let mark = mark.ok_or_else(|| failed("the chat has every private character".into()))?;
        let mut messages = messages.to_vec();
        messages
            .iter_mut()
            .for_each(|message| self.mark_special_tokens(&mut message.content, mark));
        match &self.template {
            Some(template) => self.ids(&template.render(&messages)?, false, Some(mark)),
            None if self.may_lack_template => Err(Error::Template {
                reason: "the cache has none, and the Hub could not be asked for it; connect once, or give \
                         the model plain text"
                    .into(),
            }),
            None => {
                let texts: Vec<_> = messages.into_iter().map(|message| message.content).collect();
                self.ids(&texts.join("\n\n"), true, Some(mark))
            }
        }
    }

    /// Puts `mark` inside each, so that it is not found.
    fn mark_special_tokens(&self, text: &mut String, mark: char) {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().values();
        for spelling in added.filter(|token| token.special).map(|token| &token.content) {
            let Some((second, _)) = spelling.char_indices().nth(1) else { continue };
            while text.contains(spelling) {
                let (first, rest) = spelling.split_at(second);
                *text = text.replace(spelling, &format!("{first}{mark}{rest}"));
            }
        }
    }

    /// The tokenizer's own steps, with any `mark` taken out once the special tokens have been found.
    fn ids(&self, text: &str, adds_start: bool, mark: Option<char>) -> Result<Vec<u32>, Error> {
        if !turboquant_core::can_allocate(text.len().saturating_mul(BYTES_PER_BYTE)) {
            let reason =
                format!("{} bytes of text are too many for this machine's memory", text.len());
            return Err(Error::Tokenizer { reason });
        }
        let (inner, added) = (&self.inner, self.inner.get_added_vocabulary());
        let encode = || {
            let mut pieces = added.extract_and_normalize(inner.get_normalizer(), text);
            if mark.is_some_and(|mark| text.contains(mark)) {
                pieces.normalize(|piece| Ok(_ = piece.filter(|letter| Some(letter) != mark)))?;
            }
            inner
                .get_pre_tokenizer()
                .map_or(Ok(()), |splitter| splitter.pre_tokenize(&mut pieces))?;
            pieces.tokenize(|piece| inner.get_model().tokenize(piece.get()))?;
            inner.post_process(pieces.into_encoding(None, 0, OffsetType::None)?, None, adds_start)
        };
        Ok(encode().map_err(failed)?.get_ids().to_vec())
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
        TextStream::new(self)
    }

    /// The tokens that end a reply.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Tokenizer { reason: error.to_string() }
}
