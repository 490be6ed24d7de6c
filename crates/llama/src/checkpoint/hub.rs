//! Downloading from the Hugging Face Hub.

use super::mirror::Mirror;
use super::weights::{SHARD_INDEX, WEIGHTS, weight_files};
use super::{CHAT_TEMPLATE, CONFIG, Checkpoint, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG};
use crate::Error;
use hf_hub::Cache;
use hf_hub::api::sync::{ApiBuilder, ApiError};
use std::env;
use std::path::{Path, PathBuf};

const RETRIES: usize = 3;

/// What is wanted of a model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Files {
    Config,
    All,
}

pub(super) fn fetch(model: &str, files: Files) -> Result<PathBuf, Error> {
    let no_such_model = |reason| Error::NoSuchModel { model: model.to_owned(), reason };
    if !is_model_id(model) {
        return Err(no_such_model(
            "it is not a model id such as HuggingFaceTB/SmolLM2-135M-Instruct",
        ));
    }
    let cache =
        Cache::new(variable("HF_HUB_CACHE").map_or_else(|| home().join("hub"), PathBuf::from));
    let cached = cache.model(model.to_owned()).get(CONFIG).map(folder_of);
    if let Some(folder) = cached
        .filter(|folder| files == Files::Config || is_complete(folder) || is_on("HF_HUB_OFFLINE"))
    {
        return Ok(folder);
    }

    let failed = |file: &str, reason: String| Error::Download {
        model: model.to_owned(),
        file: file.to_owned(),
        reason,
    };
    if is_on("HF_HUB_OFFLINE") {
        return Err(failed(
            CONFIG,
            "HF_HUB_OFFLINE is set, and the model is not in the cache".into(),
        ));
    }
    let token = variable("HF_TOKEN").or_else(|| Cache::new(home().join("hub")).token());
    let mut builder = ApiBuilder::from_cache(cache.clone())
        .with_token(token.clone())
        .with_progress(!is_on("HF_HUB_DISABLE_PROGRESS_BARS"))
        .with_retries(RETRIES);
    if let Some(endpoint) = variable("HF_ENDPOINT") {
        builder = builder.with_endpoint(endpoint.trim_end_matches('/').to_owned());
    }
    let repo =
        builder.build().map_err(|error| failed(CONFIG, error.to_string()))?.model(model.to_owned());

    let mirror = Mirror { model, repo: &repo, cache: &cache, token: token.as_deref() };
    let or_from_mirror = |result, file: &str| match result {
        Err(ApiError::MissingHeader(_)) => mirror.download(file),
        result => result,
    };

    // Downloading this one again points the cache at the latest revision, so the rest join it.
    let folder = match or_from_mirror(repo.download(CONFIG), CONFIG) {
        Ok(config) => folder_of(config),
        Err(error) if matches!(status(&error), Some(401 | 403 | 404)) => {
            return Err(no_such_model(
                "the Hub has no such model, or HF_TOKEN does not give access to it",
            ));
        }
        Err(error) => return Err(failed(CONFIG, error.to_string())),
    };
    if files == Files::Config {
        return Ok(folder);
    }
    // An architecture that cannot run is refused before its weights are downloaded.
    Checkpoint::from_folder(&folder)?;
    let get_if_present = |file: &str| match or_from_mirror(repo.get(file), file) {
        Ok(_) => Ok(true),
        Err(error) if status(&error) == Some(404) => Ok(false),
        Err(error) => Err(failed(file, error.to_string())),
    };
    // The weights come last, so a folder that has them has all else.
    for file in [GENERATION_CONFIG, CHAT_TEMPLATE, TOKENIZER_CONFIG, TOKENIZER] {
        get_if_present(file)?;
    }
    if !get_if_present(WEIGHTS)? && get_if_present(SHARD_INDEX)? {
        for shard in weight_files(&folder)? {
            get_if_present(&shard)?;
        }
    }
    Ok(folder)
}

fn is_complete(folder: &Path) -> bool {
    weight_files(folder).is_ok_and(|weights| {
        weights
            .iter()
            .map(String::as_str)
            .chain([TOKENIZER])
            .all(|file| folder.join(file).is_file())
    })
}

/// `name` or `owner/name`, in the characters that the Hub allows.
fn is_model_id(model: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    model.split('/').count() <= 2 && model.split('/').all(is_name) && !Path::new(model).exists()
}

fn folder_of(mut file: PathBuf) -> PathBuf {
    file.pop();
    file
}

fn status(error: &ApiError) -> Option<u16> {
    match error {
        ApiError::RequestError(request) => match **request {
            ureq::Error::Status(status, _) => Some(status),
            ureq::Error::Transport(_) => None,
        },
        _ => None,
    }
}

fn home() -> PathBuf {
    let caches = || {
        variable("XDG_CACHE_HOME")
            .map_or_else(|| env::home_dir().unwrap_or_default().join(".cache"), PathBuf::from)
    };
    variable("HF_HOME").map_or_else(|| caches().join("huggingface"), PathBuf::from)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name)
        .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"))
}
