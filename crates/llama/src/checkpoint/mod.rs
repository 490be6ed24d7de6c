//! A model's files.

pub(crate) mod cache_shape;
pub(crate) mod config;
mod download;
mod hub;
pub(crate) mod rope;
pub(crate) mod weights;

use crate::Error;
use cache_shape::CacheShape;
use config::LlamaConfig;
use hub::Files;
use serde::de::DeserializeOwned;
use std::io;
use std::path::{Path, PathBuf};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const GENERATION_CONFIG: &str = "generation_config.json";
pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";

/// A folder in Hugging Face's layout, of a model that is supported.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    config: LlamaConfig,
}

impl Checkpoint {
    /// Opens a folder, or else downloads the model of that id into Hugging Face's cache, with
    /// progress on stderr. A model already there needs no network.
    ///
    /// It honours `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN`, `HF_HUB_OFFLINE`,
    /// `HF_HUB_DOWNLOAD_TIMEOUT` and `HF_HUB_DISABLE_PROGRESS_BARS`, and trusts the system's certificates.
    ///
    /// # Errors
    /// If there is no such model, the download fails, or its configuration is not supported. That
    /// is found before any weights are downloaded.
    pub fn open(model: &str) -> Result<Self, Error> {
        Self::from_folder(folder_of(model, Files::All)?)
    }

    /// The configuration that [`open`](Self::open) would give, with no weights downloaded.
    ///
    /// # Errors
    /// The same.
    pub fn open_config(model: &str) -> Result<LlamaConfig, Error> {
        LlamaConfig::load(folder_of(model, Files::Config)?.join(CONFIG))
    }

    /// The shape of a model's cache, from its `config.json` alone. The architecture need not be one
    /// that this crate can run.
    ///
    /// # Errors
    /// If there is no such model, the download fails, or the file does not say.
    pub fn open_cache_shape(model: &str) -> Result<CacheShape, Error> {
        CacheShape::load(&folder_of(model, Files::Config)?.join(CONFIG))
    }

    /// Opens a folder.
    ///
    /// # Errors
    /// If its `config.json` is missing, malformed or not supported.
    pub fn from_folder(folder: impl AsRef<Path>) -> Result<Self, Error> {
        let folder = folder.as_ref().to_owned();
        Ok(Self { config: LlamaConfig::load(folder.join(CONFIG))?, folder })
    }

    /// Where its files are.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The model's shape.
    pub fn config(&self) -> &LlamaConfig {
        &self.config
    }
}

fn folder_of(model: &str, files: Files) -> Result<PathBuf, Error> {
    if Path::new(model).is_dir() { Ok(model.into()) } else { hub::fetch(model, files) }
}

/// A text file, as any editor may have saved it; `None` if there is none.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>, Error> {
    match turboquant_core::file::read_text(path) {
        Ok(text) => Ok(Some(text.replace("\r\n", "\n"))),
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

/// From the text and not a `Value`, so that an error has its line.
fn parse_json<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T, Error> {
    serde_json::from_str(text).map_err(|error| Error::file(path, error))
}
