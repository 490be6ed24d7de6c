//! What the files beside `tokenizer.json` add to it, as Transformers reads them.

use super::failed;
use crate::Error;
use crate::checkpoint::{ADDED_TOKENS, SPECIAL_TOKENS, TOKENIZER_CONFIG, read_json};
use serde::Deserialize;
use serde_json::{Map, Value};
use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use tokenizers::decoders::{
    byte_fallback::ByteFallback, fuse::Fuse, sequence::Sequence, strip::Strip,
};
use tokenizers::normalizers::{NormalizerWrapper, Replace};
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, Tokenizer};

/// SentencePiece's space.
const SPACE: char = '▁';

#[derive(Default, Deserialize)]
pub(super) struct Settings {
    chat_template: Option<Templates>,
    tokenizer_class: Option<String>,
    legacy: Option<bool>,
    add_prefix_space: Option<bool>,
    added_tokens_decoder: Option<BTreeMap<String, Token>>,
    /// Among them are `bos_token` and its like.
    #[serde(flatten)]
    others: Map<String, Value>,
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

#[derive(Default, Deserialize)]
#[serde(default)]
struct Token {
    content: String,
    single_word: bool,
    lstrip: bool,
    rstrip: bool,
    normalized: Option<bool>,
    special: bool,
}

impl From<&Token> for AddedToken {
    fn from(token: &Token) -> Self {
        Self::from(&token.content, token.special)
            .single_word(token.single_word)
            .lstrip(token.lstrip)
            .rstrip(token.rstrip)
            .normalized(token.normalized.unwrap_or(!token.special))
    }
}

/// A special token is written as its text, or as an object with that.
fn special(value: &Value) -> Option<Token> {
    let plain = value.as_str().map(|text| Token { content: text.into(), ..Token::default() });
    let token = plain.or_else(|| Token::deserialize(value).ok())?;
    Some(Token { special: true, ..token }).filter(|token| !token.content.is_empty())
}

impl Settings {
    pub fn load(folder: &Path) -> Result<Self, Error> {
        let mut settings: Self = read_json(&folder.join(TOKENIZER_CONFIG))?.unwrap_or_default();
        // Those two files are from before that field.
        if settings.added_tokens_decoder.is_none() {
            let named: Option<Map<_, _>> = read_json(&folder.join(SPECIAL_TOKENS))?;
            settings.others.extend(named.unwrap_or_default());
        }
        let class = settings.tokenizer_class.as_deref().unwrap_or_default();
        let usual: &[_] = match class.trim_end_matches("Fast") {
            "LlamaTokenizer" => {
                &[("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")]
            }
            "Qwen2Tokenizer" => {
                &["eos_token", "unk_token", "pad_token"].map(|name| (name, "<|endoftext|>"))
            }
            "GPT2Tokenizer" | "GPTNeoXTokenizer" => {
                &["bos_token", "eos_token", "unk_token"].map(|name| (name, "<|endoftext|>"))
            }
            _ => &[],
        };
        for &(name, text) in usual {
            settings.others.entry(name).or_insert(text.into());
        }
        Ok(settings)
    }

    pub fn template(&self) -> Option<String> {
        match self.chat_template.as_ref()? {
            Templates::One(template) => Some(template.clone()),
            Templates::Named(all) => {
                Some(all.iter().find(|one| one.name == "default")?.template.clone())
            }
        }
    }

    /// Such as `bos_token`, each with its text.
    pub fn named_tokens(&self) -> BTreeMap<String, String> {
        self.named().map(|(name, token)| (name.clone(), token.content)).collect()
    }

    fn named(&self) -> impl Iterator<Item = (&String, Token)> {
        let extra = self.others.get("extra_special_tokens").and_then(Value::as_object);
        let all = self.others.iter().chain(extra.into_iter().flatten());
        all.filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, value)| Some((name, special(value)?)))
    }

    /// `model_type` is the checkpoint's.
    pub fn apply(
        &self,
        tokenizer: &mut Tokenizer,
        folder: &Path,
        model_type: &str,
    ) -> Result<(), Error> {
        let is_llama =
            self.tokenizer_class.as_ref().is_some_and(|class| class.starts_with("LlamaTokenizer"));
        // Some byte-level tokenizers name that class wrongly.
        if is_llama
            && model_type != "mistral"
            && tokenizer.token_to_id(&SPACE.to_string()).is_some()
        {
            self.split_as_llama(tokenizer).map_err(failed)?;
        }

        let lists = ["additional_special_tokens", "extra_special_tokens"];
        let listed = lists.iter().filter_map(|name| self.others.get(*name)?.as_array()).flatten();
        let specials: Vec<_> =
            self.named().map(|(_, token)| token).chain(listed.filter_map(special)).collect();
        let older = match &self.added_tokens_decoder {
            Some(_) => None,
            None => read_json::<HashMap<String, u32>>(&folder.join(ADDED_TOKENS))?,
        };
        let mut numbered = BTreeMap::new();
        for (text, id) in
            older.into_iter().flatten().filter(|(text, _)| tokenizer.token_to_id(text).is_none())
        {
            let is_special = specials.iter().any(|token| token.content == text);
            numbered.insert(id, AddedToken::from(text, is_special));
        }
        for (id, token) in self.added_tokens_decoder.iter().flatten() {
            let id =
                id.parse().map_err(|error| Error::file(&folder.join(TOKENIZER_CONFIG), error))?;
            numbered.insert(id, token.into());
        }
        // New tokens take the next ids, in this order.
        tokenizer.add_tokens(numbered.into_values()).map_err(failed)?;

        // One that has no id would have no embedding either.
        let added = tokenizer.get_added_vocabulary().get_vocab();
        let is_plain = |token: &&Token| {
            !added.contains_key(&token.content) && tokenizer.token_to_id(&token.content).is_some()
        };
        let plain: Vec<AddedToken> = specials.iter().filter(is_plain).map(Into::into).collect();
        tokenizer.add_tokens(plain).map(drop).map_err(failed)
    }

    /// That class takes only the vocabulary from the file. Unless it is `legacy`, no space follows a special
    /// token.
    fn split_as_llama(&self, tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
        let scheme = match (self.add_prefix_space, self.legacy) {
            (Some(false), _) => PrependScheme::Never,
            (_, Some(true)) => PrependScheme::Always,
            _ => PrependScheme::First,
        };
        let stripped = usize::from(scheme != PrependScheme::Never);
        let decoders = vec![
            Replace::new(SPACE.to_string(), " ")?.into(),
            ByteFallback::new().into(),
            Fuse::new().into(),
            Strip::new(' ', stripped, 0).into(),
        ];
        tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
        tokenizer.with_pre_tokenizer(Some(Metaspace::new(SPACE, scheme, false)));
        tokenizer.with_decoder(Some(Sequence::new(decoders)));
        Ok(())
    }
}
