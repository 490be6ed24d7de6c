//! Fetching one file of a repository, whole or not at all.

use backon::{BackoffBuilder, ExponentialBuilder};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use ureq::http::{HeaderValue, Method, Request};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::Url;

type Response = ureq::http::Response<Body>;

const RETRIES: usize = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The Hub counts requests over five minutes.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const MOST_REDIRECTS: u32 = 5;

#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// With any pause that the server asks for.
    #[error("the server answered with status {0}")]
    Status(u16, Option<Duration>),
    #[error("{0}")]
    Network(String),
    #[error("{0}")]
    Protocol(&'static str),
    #[error("it cannot be saved: {0}")]
    Disk(#[from] io::Error),
}

fn network(error: impl ToString) -> Failure {
    Failure::Network(error.to_string())
}

/// What the server says of a file.
pub(super) struct Described {
    pub commit: String,
    size: Option<u64>,
}

/// One model's files on a server.
pub(super) struct Remote {
    agent: Agent,
    /// Of the model, with no slash at its end.
    url: String,
    token: Option<String>,
    shows_progress: bool,
}

impl Remote {
    /// `timeout` is the longest silence from the server.
    pub fn new(
        url: String,
        token: Option<String>,
        timeout: Duration,
        shows_progress: bool,
    ) -> Self {
        #[allow(
            deprecated,
            reason = "the other provider adds a large C library to the first build"
        )]
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
        let config = Agent::config_builder()
            .user_agent(concat!("turboquant/", env!("CARGO_PKG_VERSION")))
            .tls_config(tls.build())
            .http_status_as_error(false)
            // Its own would take the token to another port, and lose the headers that name the revision.
            .max_redirects(0)
            .timeout_connect(Some(timeout))
            .timeout_per_read(Some(timeout))
            .timeout_per_write(Some(timeout));
        Self { agent: config.build().into(), url, token, shows_progress }
    }

    pub fn describe(&self, revision: &str, file: &str) -> Result<Described, Failure> {
        // It becomes the name of a folder.
        let commit = |response: &Response| {
            let is_name =
                |commit: &&str| commit.bytes().all(|letter| letter.is_ascii_alphanumeric());
            header(response, "x-repo-commit").filter(is_name).map(str::to_owned)
        };
        let size = |response: &Response| {
            let own = header(response, "content-length").filter(|_| response.status().is_success());
            header(response, "x-linked-size").or(own)?.parse().ok()
        };
        let is_last = |response: &Response| commit(response).is_some() && size(response).is_some();
        let url = self.url_of(revision, file)?;
        let responses = retried(|| self.follow(Method::HEAD, url.clone(), 0, is_last))?;
        let commit = responses.iter().find_map(commit).ok_or(Failure::Protocol(
            "the server names no revision; is HF_ENDPOINT a Hugging Face Hub?",
        ))?;
        Ok(Described { commit, size: responses.iter().find_map(size) })
    }

    /// Puts a commit's `file` in `folder`. What an earlier try left of it is kept.
    pub fn download(&self, commit: &str, file: &str, folder: &Path) -> Result<(), Failure> {
        let size = self.describe(commit, file)?.size;
        let (whole, partial) = (folder.join(file), folder.join(format!(".{file}.part")));
        fs::create_dir_all(folder)?;
        let mut bytes = File::options().create(true).write(true).truncate(false).open(&partial)?;
        // Another process may be fetching it. Some network file systems have no locks.
        let _ = bytes.lock();
        if whole.is_file() {
            let _ = fs::remove_file(partial);
            return Ok(());
        }
        let url = self.url_of(commit, file)?;
        retried(|| {
            self.fetch_the_rest(&url, self.bar(file, size), &mut bytes)?;
            // A body with no length of its own just ends when it is cut.
            match (bytes.metadata()?.len(), size) {
                (got, Some(size)) if got != size => {
                    Err(network(format!("got {got} bytes of {size}")))
                }
                _ => Ok(()),
            }
        })?;
        bytes.sync_all()?;
        Ok(fs::rename(partial, whole)?)
    }

    fn fetch_the_rest(&self, url: &Url, bar: ProgressBar, bytes: &mut File) -> Result<(), Failure> {
        let get = |start| {
            Ok(self
                .follow(Method::GET, url.clone(), start, |_| false)?
                .pop()
                .expect("one answered"))
        };
        let had = bytes.metadata()?.len();
        let is_rest = |response: &Response| {
            header(response, "content-range")
                .is_some_and(|range| range.starts_with(&format!("bytes {had}-")))
        };
        let (response, start) = match get(had) {
            Ok(response) if response.status() == 200 => (response, 0),
            Ok(response) if is_rest(&response) => (response, had),
            Ok(_) | Err(Failure::Status(416, _)) => (get(0)?, 0),
            Err(failure) => return Err(failure),
        };
        bytes.set_len(start)?;
        bytes.seek(SeekFrom::Start(start))?;

        // `io::copy` would not say whose fault a failure was.
        let mut body = bar.with_position(start).wrap_read(response.into_body().into_reader());
        let mut buffer = vec![0; 1 << 16];
        loop {
            match body.read(&mut buffer).map_err(network)? {
                0 => return Ok(()),
                count => bytes.write_all(&buffer[..count])?,
            }
        }
    }

    /// The answers along any redirects, up to one that succeeds or `is_last`. Only the Hub's own scheme, host
    /// and port get the token.
    fn follow(
        &self,
        method: Method,
        mut url: Url,
        start: u64,
        is_last: impl Fn(&Response) -> bool,
    ) -> Result<Vec<Response>, Failure> {
        let (origin, mut responses) = (url.origin(), Vec::new());
        for _ in 0..=MOST_REDIRECTS {
            let mut request = Request::builder().method(&method).uri(url.as_str());
            // A range would count the compressed bytes.
            request = request.header("accept-encoding", "identity");
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            if let Some(token) = self.token.as_ref().filter(|_| url.origin() == origin) {
                let value = HeaderValue::try_from(format!("Bearer {token}"));
                let malformed = Failure::Protocol("a header is malformed; is the token whole?");
                request = request.header("authorization", value.map_err(|_| malformed)?);
            }
            let response = self.agent.run(request.body(()).map_err(network)?).map_err(network)?;
            let status = response.status();
            let next = header(&response, "location").filter(|_| status.is_redirection());
            let next = next.and_then(|location| url.join(location).ok());
            if next.is_none() && !status.is_success() {
                return Err(Failure::Status(status.as_u16(), asked_pause(&response)));
            }
            let next = next.filter(|_| !is_last(&response));
            responses.push(response);
            let Some(next) = next else { return Ok(responses) };
            url = next;
        }
        Err(Failure::Protocol("the server redirects without end"))
    }

    fn url_of(&self, revision: &str, file: &str) -> Result<Url, Failure> {
        let malformed = || Failure::Protocol("HF_ENDPOINT is not a URL");
        let mut url = Url::parse(&self.url).map_err(|_| malformed())?;
        url.path_segments_mut().map_err(|()| malformed())?.extend(["resolve", revision, file]);
        Ok(url)
    }

    fn bar(&self, file: &str, bytes: Option<u64>) -> ProgressBar {
        let template = "{msg} {wide_bar} {bytes}/{total_bytes}, {eta} left";
        if self.shows_progress {
            ProgressBar::new(bytes.unwrap_or(0))
        } else {
            ProgressBar::hidden()
        }
        .with_style(ProgressStyle::with_template(template).expect("the template is valid"))
        .with_message(file.to_owned())
        .with_finish(ProgressFinish::AndClear)
    }
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok().filter(|value| !value.is_empty())
}

/// In seconds, or until a date.
fn asked_pause(response: &Response) -> Option<Duration> {
    let text = header(response, "retry-after")?;
    let until = || {
        (chrono::DateTime::parse_from_rfc2822(text).ok()?.to_utc() - chrono::Utc::now())
            .to_std()
            .ok()
    };
    text.parse().ok().map(Duration::from_secs).or_else(until)
}

fn retried<T>(mut attempt: impl FnMut() -> Result<T, Failure>) -> Result<T, Failure> {
    let mut pauses =
        ExponentialBuilder::new().with_min_delay(FIRST_PAUSE).with_max_times(RETRIES).build();
    loop {
        let result = attempt();
        let asked = match result {
            Err(Failure::Network(_)) => None,
            Err(Failure::Status(408 | 429 | 500.., asked)) => asked,
            _ => return result,
        };
        match pauses.next().map(|usual| asked.unwrap_or(usual)) {
            Some(pause) if pause <= LONGEST_PAUSE => std::thread::sleep(pause),
            _ => return result,
        }
    }
}
