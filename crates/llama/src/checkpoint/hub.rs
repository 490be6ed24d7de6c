//! Models from the Hugging Face Hub, in the cache that its own clients use.

use super::download::{Failure, Remote};
use super::weights::{SHARD_INDEX, WEIGHTS, weight_files};
use super::{CHAT_TEMPLATE, CONFIG, Checkpoint, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG};
use crate::Error;
use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;
use turboquant_core::file::{read_text, write_whole};

const USUAL_TIMEOUT: Duration = Duration::from_secs(30);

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
    let cache = variable("HF_HUB_CACHE").map_or_else(|| home().join("hub"), PathBuf::from);
    let repository = cache.join(format!("models--{}", model.replace('/', "--")));
    let snapshot = |commit: &str| repository.join("snapshots").join(commit.trim());
    let (branch, is_offline) = (repository.join("refs").join("main"), is_on("HF_HUB_OFFLINE"));
    if let Ok(folder) = read_text(&branch).map(|commit| snapshot(&commit))
        && folder.join(CONFIG).is_file()
        && (files == Files::Config || is_complete(&folder) || is_offline)
    {
        return Ok(folder);
    }

    let failed = |file: &str, reason: &dyn ToString| Error::Download {
        model: model.to_owned(),
        file: file.to_owned(),
        reason: reason.to_string(),
    };
    if is_offline {
        return Err(failed(CONFIG, &"HF_HUB_OFFLINE is set, and the model is not in the cache"));
    }
    let remote = remote(model);
    let commit = remote.commit_of(CONFIG).map_err(|failure| match failure {
        Failure::Status(401 | 403 | 404) => {
            no_such_model("the Hub has no such model, or HF_TOKEN does not give access to it")
        }
        _ => failed(CONFIG, &failure),
    })?;
    let folder = snapshot(&commit);
    let get_if_present = |file: &str| {
        if folder.join(file).is_file() {
            return Ok(true);
        }
        let fetched = remote.commit_of(file).and_then(|now| match now == commit {
            true => remote.download(file, &folder),
            false => Err(Failure::Protocol("the model has changed meanwhile; try again")),
        });
        match fetched {
            Ok(()) => Ok(true),
            Err(Failure::Status(404)) => Ok(false),
            Err(failure) => Err(failed(file, &failure)),
        }
    };
    get_if_present(CONFIG)?;
    write_whole(&branch, &commit).map_err(|error| failed(CONFIG, &Failure::Disk(error)))?;
    if files == Files::Config {
        return Ok(folder);
    }
    // An architecture that cannot run is refused before its weights are downloaded.
    Checkpoint::from_folder(&folder)?;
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

fn remote(model: &str) -> Remote<'_> {
    let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let token = variable("HF_TOKEN").or_else(|| read_text(&home().join("token")).ok());
    let seconds =
        variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.trim().parse::<u32>().ok());
    Remote {
        endpoint: endpoint.trim().trim_end_matches('/').to_owned(),
        model,
        token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
        timeout: seconds
            .filter(|&seconds| seconds > 0)
            .map_or(USUAL_TIMEOUT, |seconds| Duration::from_secs(seconds.into())),
        shows_progress: !is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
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
