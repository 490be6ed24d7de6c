//! A model's files.

pub(crate) mod cache_shape;
pub(crate) mod config;
mod download;
mod families;
mod hub;
pub(crate) mod rope;
pub(crate) mod weights;

use crate::Error;
use cache_shape::CacheShape;
use config::LlamaConfig;
use hub::{Files, Snapshot};
use regex::{Captures, Regex};
use serde::de::DeserializeOwned;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use weights::SafetensorsFiles;
use xxhash_rust::xxh3::Xxh3;

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const ADDED_TOKENS: &str = "added_tokens.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";

/// A folder in Hugging Face's layout, of a model that is supported.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    config: LlamaConfig,
    /// Whether the Hub may have a chat template that the cache lacks, and could not be asked.
    pub(crate) may_lack_template: bool,
}

impl Checkpoint {
    /// Opens a folder, or else downloads the model of that id into Hugging Face's cache, with
    /// progress on stderr. A model already there needs no network.
    ///
    /// It honours the variables of Hugging Face's own clients, such as `HF_HOME` and `HF_TOKEN`, and those
    /// of proxies, and trusts the system's certificates.
    ///
    /// # Errors
    /// If there is no such model, the download fails, or its configuration is not supported. That
    /// is found before any weights are downloaded.
    pub fn open(model: &str) -> Result<Self, Error> {
        let Snapshot { folder, may_lack_template } = snapshot_of(model, Files::All)?;
        Ok(Self { may_lack_template, ..Self::from_folder(folder)? })
    }

    /// The configuration that [`open`](Self::open) would give, with no weights downloaded.
    ///
    /// # Errors
    /// The same.
    pub fn open_config(model: &str) -> Result<LlamaConfig, Error> {
        LlamaConfig::load(snapshot_of(model, Files::Config)?.folder.join(CONFIG))
    }

    /// The shape of a model's cache, from its `config.json` alone. The architecture need not be one
    /// that this crate can run.
    ///
    /// # Errors
    /// If there is no such model, the download fails, or its family is not known.
    pub fn open_cache_shape(model: &str) -> Result<CacheShape, Error> {
        CacheShape::load(&snapshot_of(model, Files::Config)?.folder.join(CONFIG))
    }

    /// Opens a folder.
    ///
    /// # Errors
    /// If its `config.json` is missing, malformed or not supported.
    pub fn from_folder(folder: impl AsRef<Path>) -> Result<Self, Error> {
        let folder = folder.as_ref().to_owned();
        Ok(Self {
            config: LlamaConfig::load(folder.join(CONFIG))?,
            folder,
            may_lack_template: false,
        })
    }

    /// Where its files are.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The model's shape.
    pub fn config(&self) -> &LlamaConfig {
        &self.config
    }

    /// A hash of its configuration and of all its weights, by which a cache that was saved can be known for
    /// this model's. The folder's name and the sharding do not change it.
    ///
    /// # Errors
    /// If a file is missing or malformed.
    pub fn fingerprint(&self) -> Result<String, Error> {
        let mut hash = Xxh3::new();
        hash.update(format!("{:?}", self.config).as_bytes());
        SafetensorsFiles::open(&self.folder)?.hash_into(&mut hash);
        Ok(format!("{:032x}", hash.digest128()))
    }
}

fn snapshot_of(model: &str, files: Files) -> Result<Snapshot, Error> {
    match Path::new(model).is_dir() {
        true => Ok(Snapshot { folder: model.into(), may_lack_template: false }),
        false => hub::fetch(model, files),
    }
}

/// A text file, as any editor may have saved it; `None` if there is none.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>, Error> {
    match turboquant_core::file::read_text(path) {
        Ok(text) => Ok(Some(turboquant_core::file::with_unix_line_ends(&text))),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::file(path, error)),
    }
}

pub(crate) fn require_text(path: &Path) -> Result<String, Error> {
    read_text(path)?.ok_or_else(|| Error::file(path, "the file does not exist"))
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    read_text(path)?.map(|text| parse_json(&text, path)).transpose()
}

/// From the text and not a `Value`, so that an error has its line. Python writes numbers that JSON lacks,
/// which become strings: only a field that is used then fails.
fn parse_json<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T, Error> {
    static TOKEN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|(-?Infinity|NaN)"#).expect("it is valid"));
    let quote = |found: &Captures| match found.get(1) {
        Some(number) => format!("\"{}\"", number.as_str()),
        None => found[0].to_owned(),
    };
    serde_json::from_str(&TOKEN.replace_all(text, quote)).map_err(|error| Error::file(path, error))
}
