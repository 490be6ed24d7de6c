//! Models from the Hugging Face Hub, in the cache that its own clients use.

use super::download::{Failure, Remote};
use super::weights::{SHARD_INDEX, WEIGHTS, weight_files};
use super::{
    ADDED_TOKENS, CHAT_TEMPLATE, CONFIG, Checkpoint, GENERATION_CONFIG, SPECIAL_TOKENS, TOKENIZER,
    TOKENIZER_CONFIG,
};
use crate::Error;
use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;
use turboquant_core::file::{read_text, write_whole};

const SMALL_FILES: [&str; 6] =
    [GENERATION_CONFIG, CHAT_TEMPLATE, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, TOKENIZER];
const USUAL_TIMEOUT: Duration = Duration::from_secs(30);

/// What is wanted of a model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Files {
    Config,
    All,
}

/// A model's folder.
pub(super) struct Snapshot {
    pub folder: PathBuf,
    pub may_lack_template: bool,
}

/// One commit of a model in the cache.
struct Cached {
    commit: String,
    folder: PathBuf,
    /// Has an empty file for each that the commit is known to lack.
    absent: PathBuf,
}

impl Cached {
    fn new(repository: &Path, commit: &str) -> Self {
        let [folder, absent] =
            ["snapshots", ".no_exist"].map(|part| repository.join(part).join(commit));
        Self { commit: commit.to_owned(), folder, absent }
    }

    fn has(&self, file: &str) -> bool {
        self.folder.join(file).is_file()
    }

    fn is_settled(&self, file: &str) -> bool {
        self.has(file) || self.absent.join(file).exists()
    }

    fn can_run(&self) -> bool {
        let has_weights =
            weight_files(&self.folder).is_ok_and(|all| all.iter().all(|file| self.has(file)));
        has_weights && self.has(TOKENIZER)
    }

    fn into_snapshot(self) -> Snapshot {
        let may_lack_template =
            !self.is_settled(CHAT_TEMPLATE) || !self.is_settled(TOKENIZER_CONFIG);
        Snapshot { folder: self.folder, may_lack_template }
    }

    fn complete(&self, model: &str, remote: &Remote, files: Files) -> Result<(), Error> {
        let get = |file: &str| {
            if !self.is_settled(file) {
                match remote.download(&self.commit, file, &self.folder) {
                    Err(Failure::Status(404, _)) => {
                        write_whole(&self.absent.join(file), "").map_err(Failure::Disk)
                    }
                    result => result,
                }
                .map_err(|failure| failed(model, file, failure))?;
            }
            Ok::<_, Error>(self.has(file))
        };
        get(CONFIG)?;
        if files == Files::Config {
            return Ok(());
        }
        // An architecture that cannot run is refused before its weights are downloaded.
        Checkpoint::from_folder(&self.folder)?;
        SMALL_FILES.into_iter().try_for_each(|file| get(file).map(drop))?;
        if !self.can_run() && !get(WEIGHTS)? && get(SHARD_INDEX)? {
            weight_files(&self.folder)?.iter().try_for_each(|shard| get(shard).map(drop))?;
        }
        Ok(())
    }
}

fn failed(model: &str, file: &str, reason: impl ToString) -> Error {
    Error::Download { model: model.to_owned(), file: file.to_owned(), reason: reason.to_string() }
}

pub(super) fn fetch(model: &str, files: Files) -> Result<Snapshot, Error> {
    let no_such_model = |reason| Error::NoSuchModel { model: model.to_owned(), reason };
    if !is_model_id(model) {
        return Err(no_such_model(
            "it is not a model id such as HuggingFaceTB/SmolLM2-135M-Instruct",
        ));
    }
    let cache = path_in("HF_HUB_CACHE").or_else(|| path_in("HUGGINGFACE_HUB_CACHE"));
    let cache = cache.unwrap_or_else(|| home().join("hub"));
    let repository = cache.join(format!("models--{}", model.replace('/', "--")));
    let (branch, is_offline) = (repository.join("refs").join("main"), is_on("HF_HUB_OFFLINE"));
    let known = read_text(&branch).ok().map(|commit| Cached::new(&repository, commit.trim()));
    match known.filter(|cached| cached.has(CONFIG)) {
        Some(cached) if files == Files::Config || is_offline => return Ok(cached.into_snapshot()),
        // Another client may have left out a small file. With no Hub to ask, the rest is still of use.
        Some(cached) if cached.can_run() => {
            let _ = cached.complete(model, &remote(model), files);
            return Ok(cached.into_snapshot());
        }
        _ if is_offline => {
            return Err(failed(
                model,
                CONFIG,
                "HF_HUB_OFFLINE is set, and the model is not in the cache",
            ));
        }
        _ => {}
    }

    let remote = remote(model);
    let latest = remote.describe("main", CONFIG).map_err(|failure| match failure {
        Failure::Status(401 | 403 | 404, _) => {
            no_such_model("the Hub has no such model, or HF_TOKEN does not give access to it")
        }
        _ => failed(model, CONFIG, failure),
    })?;
    let cached = Cached::new(&repository, &latest.commit);
    cached.complete(model, &remote, Files::Config)?;
    write_whole(&branch, &cached.commit)
        .map_err(|error| failed(model, CONFIG, Failure::Disk(error)))?;
    cached.complete(model, &remote, files)?;
    Ok(cached.into_snapshot())
}

/// `name` or `owner/name`, in the characters that the Hub allows.
fn is_model_id(model: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    model.split('/').count() <= 2 && model.split('/').all(is_name) && !Path::new(model).exists()
}

fn remote(model: &str) -> Remote {
    let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
    let saved =
        || read_text(&path_in("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"))).ok();
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved);
    let token = token.map(|token| token.trim().to_owned());
    let seconds =
        variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.trim().parse::<u32>().ok());
    Remote::new(
        format!("{}/{model}", endpoint.trim().trim_end_matches('/')),
        token.filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
        seconds
            .filter(|&seconds| seconds > 0)
            .map_or(USUAL_TIMEOUT, |seconds| Duration::from_secs(seconds.into())),
        !is_on("HF_HUB_DISABLE_PROGRESS_BARS"),
    )
}

fn home() -> PathBuf {
    let caches = || {
        path_in("XDG_CACHE_HOME")
            .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"))
    };
    path_in("HF_HOME").unwrap_or_else(|| caches().join("huggingface"))
}

/// With any `~` expanded, as Hugging Face's own clients do.
fn path_in(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    Some(
        path.strip_prefix("~")
            .ok()
            .zip(env::home_dir())
            .map_or(path.clone(), |(rest, home)| home.join(rest)),
    )
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_on(name: &str) -> bool {
    variable(name)
        .is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"))
}
