//! Downloading from a mirror of the Hub that gives a file's revision only in answer to `HEAD`.
//!
//! That is how Hugging Face's Python client asks, so caching proxies are built for it. hf-hub asks
//! with a ranged `GET`, and gives up when the headers are missing.

use hf_hub::api::sync::{ApiError, ApiRepo};
use hf_hub::{Cache, Repo};
use std::path::PathBuf;
use std::{fs, io};
use tempfile::NamedTempFile;

const COMMIT: &str = "x-repo-commit";

pub(super) struct Mirror<'a> {
    pub model: &'a str,
    pub repo: &'a ApiRepo,
    pub cache: &'a Cache,
    pub token: Option<&'a str>,
}

impl Mirror<'_> {
    /// Puts `file` where hf-hub would. It appears whole or not at all.
    pub fn download(&self, file: &str) -> Result<PathBuf, ApiError> {
        let request = |method, redirects| {
            let agent = ureq::builder().try_proxy_from_env(true).redirects(redirects).build();
            let request = agent.request(method, &self.repo.url(file));
            match self.token {
                Some(token) => request.set("authorization", &format!("Bearer {token}")),
                None => request,
            }
            .call()
            .map_err(Box::new)
        };
        let head = request("HEAD", 0)?;
        let commit = head.header(COMMIT).ok_or(ApiError::MissingHeader(COMMIT))?;
        // It becomes the name of a folder.
        if commit.is_empty() || !commit.bytes().all(|letter| letter.is_ascii_alphanumeric()) {
            return Err(ApiError::InvalidHeader(COMMIT));
        }

        let repo = Repo::model(self.model.to_owned());
        let folder = self.cache.path().join(repo.folder_name()).join("snapshots").join(commit);
        fs::create_dir_all(&folder)?;
        let mut partial = NamedTempFile::new_in(&folder)?;
        io::copy(&mut request("GET", 5)?.into_reader(), &mut partial)?;
        partial.persist(folder.join(file)).map_err(io::Error::from)?;
        self.cache.repo(repo).create_ref(commit)?;
        Ok(folder.join(file))
    }
}
