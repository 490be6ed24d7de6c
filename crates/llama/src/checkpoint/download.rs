//! Fetching one file of a repository, whole or not at all.
//!
//! The `hf-hub` crate is not used: it waits for ever on a server that stalls, resumes without looking
//! whether the server did, and cannot read the mirrors that name a revision only in answer to `HEAD`.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;
use ureq::{Agent, RedirectAuthHeaders, Response};

const ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const MOST_REDIRECTS: u32 = 5;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("the server answered with status {0}")]
    Status(u16),
    #[error("{0}")]
    Network(String),
    #[error("{0}")]
    Protocol(&'static str),
    #[error("it cannot be saved: {0}")]
    Disk(#[from] io::Error),
}

impl Failure {
    fn may_pass(&self) -> bool {
        matches!(self, Self::Network(_) | Self::Status(408 | 429 | 500..))
    }
}

impl From<ureq::Error> for Failure {
    fn from(error: ureq::Error) -> Self {
        match error {
            ureq::Error::Status(status, _) => Self::Status(status),
            // Its message would quote the token.
            _ if error.kind() == ureq::ErrorKind::BadHeader => {
                Self::Protocol("a header is malformed; is the token whole?")
            }
            _ => Self::Network(error.to_string()),
        }
    }
}

/// One model's files on a server.
pub(super) struct Remote<'a> {
    pub endpoint: String,
    pub model: &'a str,
    pub token: Option<String>,
    /// The longest silence from the server.
    pub timeout: Duration,
    pub shows_progress: bool,
}

impl Remote<'_> {
    /// The commit that the main branch is at, if it has `file`.
    pub fn commit_of(&self, file: &str) -> Result<String, Failure> {
        let (agent, mut url) = (self.agent(0), self.url(file));
        for _ in 0..=MOST_REDIRECTS {
            let response = retried(|| Ok(self.request(&agent, "HEAD", &url).call()?))?;
            // It becomes the name of a folder.
            let is_name = |commit: &&str| {
                !commit.is_empty() && commit.bytes().all(|letter| letter.is_ascii_alphanumeric())
            };
            match (response.header("x-repo-commit").filter(is_name), response.header("location")) {
                (Some(commit), _) => return Ok(commit.to_owned()),
                // A model that was renamed.
                (None, Some(path)) if path.starts_with('/') => {
                    url = format!("{}{path}", self.origin())
                }
                _ => break,
            }
        }
        Err(Failure::Protocol("the server names no revision; is HF_ENDPOINT a Hugging Face Hub?"))
    }

    /// Puts `file` in `folder`. What an earlier try left of it is kept.
    pub fn download(&self, file: &str, folder: &Path) -> Result<(), Failure> {
        let (whole, partial) = (folder.join(file), folder.join(format!(".{file}.part")));
        fs::create_dir_all(folder)?;
        let mut bytes = File::options().create(true).write(true).truncate(false).open(&partial)?;
        // Another process may be fetching it. Some network file systems have no locks.
        let _ = bytes.lock();
        if whole.is_file() {
            let _ = fs::remove_file(partial);
            return Ok(());
        }
        let agent = self.agent(MOST_REDIRECTS);
        retried(|| self.fetch_the_rest(&agent, file, &mut bytes))?;
        bytes.sync_all()?;
        Ok(fs::rename(partial, whole)?)
    }

    fn fetch_the_rest(&self, agent: &Agent, file: &str, bytes: &mut File) -> Result<(), Failure> {
        let (request, had) = (self.request(agent, "GET", &self.url(file)), bytes.metadata()?.len());
        let is_rest = |response: &Response| {
            let range = response.header("content-range").unwrap_or_default();
            response.status() == 206 && range.starts_with(&format!("bytes {had}-"))
        };
        let rest = (had > 0).then(|| request.clone().set("range", &format!("bytes={had}-")));
        let (response, start) = match rest.map(|rest| rest.call().map_err(Failure::from)) {
            Some(Ok(response)) if is_rest(&response) => (response, had),
            Some(Ok(response)) if response.status() == 200 => (response, 0),
            None | Some(Ok(_) | Err(Failure::Status(416))) => (request.call()?, 0),
            Some(Err(failure)) => return Err(failure),
        };
        bytes.set_len(start)?;
        bytes.seek(SeekFrom::Start(start))?;

        let left = response.header("content-length").and_then(|length| length.parse::<u64>().ok());
        let bar = self.bar(file, start.saturating_add(left.unwrap_or(0))).with_position(start);
        // The reader fails if the body ends short of its length. `io::copy` would not say whose fault that was.
        let (mut body, mut buffer) = (bar.wrap_read(response.into_reader()), vec![0; 1 << 16]);
        loop {
            match body.read(&mut buffer).map_err(|error| Failure::Network(error.to_string()))? {
                0 => return Ok(()),
                count => bytes.write_all(&buffer[..count])?,
            }
        }
    }

    fn url(&self, file: &str) -> String {
        format!("{}/{}/resolve/main/{file}", self.endpoint, self.model)
    }

    /// The endpoint without any path.
    fn origin(&self) -> String {
        self.endpoint.split('/').take(3).collect::<Vec<_>>().join("/")
    }

    fn agent(&self, redirects: u32) -> Agent {
        ureq::builder()
            .user_agent(concat!("turboquant/", env!("CARGO_PKG_VERSION")))
            .try_proxy_from_env(true)
            .redirects(redirects)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(self.timeout)
            .timeout_read(self.timeout)
            .timeout_write(self.timeout)
            .build()
    }

    fn request(&self, agent: &Agent, method: &str, url: &str) -> ureq::Request {
        // A range would count the compressed bytes.
        let request = agent.request(method, url).set("accept-encoding", "identity");
        match &self.token {
            Some(token) => request.set("authorization", &format!("Bearer {token}")),
            None => request,
        }
    }

    fn bar(&self, file: &str, bytes: u64) -> ProgressBar {
        let template = "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left";
        if self.shows_progress { ProgressBar::new(bytes) } else { ProgressBar::hidden() }
            .with_style(ProgressStyle::with_template(template).expect("the template is valid"))
            .with_message(file.to_owned())
            .with_finish(ProgressFinish::AndClear)
    }
}

fn retried<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    for doublings in 0..ATTEMPTS - 1 {
        match attempt() {
            Err(failure) if failure.may_pass() => {
                std::thread::sleep(FIRST_PAUSE * (1 << doublings))
            }
            result => return result,
        }
    }
    attempt()
}
