//! A model's files.

pub(crate) mod config;
mod hub;
mod mirror;
pub(crate) mod rope;
pub(crate) mod weights;

use crate::Error;
use config::LlamaConfig;
use serde::de::DeserializeOwned;
use std::path::{Path, PathBuf};
use std::{fs, io};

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
    /// It honours `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN`, `HF_HUB_OFFLINE` and
    /// `HF_HUB_DISABLE_PROGRESS_BARS`, and trusts the system's certificates.
    ///
    /// # Errors
    /// If there is no such model, the download fails, or its configuration is not supported. That
    /// is found before any weights are downloaded.
    pub fn open(model: &str) -> Result<Self, Error> {
        if Path::new(model).is_dir() { Self::from_folder(model) } else { hub::fetch(model) }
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

/// A text file, as any editor may have saved it; `None` if there is none.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>, Error> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(|error| Error::file(path, error))?,
    };
    let utf16 = |units: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&units.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>()).ok()
    };
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    };
    let text = text.ok_or_else(|| Error::file(path, "it is not UTF-8 or UTF-16 text"))?;
    Ok(Some(text.replace("\r\n", "\n")))
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let parse =
        |text: String| serde_json::from_str(&text).map_err(|error| Error::file(path, error));
    read_text(path)?.map(parse).transpose()
}

pub(crate) fn missing(path: &Path) -> Error {
    Error::file(path, "the file does not exist")
}
