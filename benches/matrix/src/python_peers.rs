//! The peers that are timed by `peers.py`.

use crate::Library;
use crate::matrix::Entry;
use crate::model::ModelSize;
use crate::results::{Outcome, Peer};
use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use turboquant_autotune::trial::Work;
use turboquant_kernels::{Gpu, Runtime};

/// What a peer's time depends on.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Request {
    library: Library,
    work: Work,
    batch: usize,
    context: usize,
    queries: usize,
    heads: usize,
    kv_heads: usize,
    dim: usize,
    /// For those that run our own cache.
    format: Option<String>,
    generate: Option<ModelSize>,
}

#[derive(Serialize)]
struct Job<'a> {
    device_name: &'a str,
    /// Where PyTorch numbers its devices as the runtime does.
    device_index: Option<usize>,
    requests: &'a [Request],
}

#[derive(Deserialize)]
struct Answer {
    request: Request,
    version: Option<String>,
    kernel: String,
    time: Outcome,
    peak_bytes: Option<u64>,
}

#[derive(Default)]
pub(crate) struct PythonPeers {
    pub versions: BTreeMap<Library, String>,
    answers: Vec<Answer>,
    /// Why a request may have no answer.
    failure: String,
}

fn requests(entry: &Entry) -> impl Iterator<Item = Request> {
    let cell = &entry.cell;
    entry.peers.iter().filter(|&&library| library != Library::Burn).map(|&library| Request {
        library,
        work: cell.work,
        batch: cell.batch.sequences(),
        context: cell.batch.longest(),
        queries: cell.queries,
        heads: cell.heads.query,
        kv_heads: cell.heads.kv,
        dim: cell.heads.dim,
        format: library.runs_ours().then(|| cell.format.to_string()),
        generate: entry.generate.filter(|_| library == Library::Transformers),
    })
}

impl PythonPeers {
    pub fn measure(python: &str, gpu: Option<&Gpu>, entries: &[Entry]) -> Self {
        let mut distinct = Vec::new();
        for request in entries.iter().flat_map(requests) {
            if !distinct.contains(&request) {
                distinct.push(request);
            }
        }
        let mut peers = Self::default();
        if let Err(error) = peers.ask(python, gpu, &distinct) {
            peers.failure = format!("{error:#}");
        }
        peers
    }

    /// What was answered before a failure is kept.
    fn ask(&mut self, python: &str, gpu: Option<&Gpu>, requests: &[Request]) -> anyhow::Result<()> {
        if requests.is_empty() {
            return Ok(());
        }
        let gpu = gpu.context("it is timed only on a GPU")?;
        let device_index = (gpu.runtime != Runtime::Wgpu).then_some(gpu.index);
        let folder = tempfile::tempdir()?;
        let [script, job, answers] =
            ["peers.py", "job.json", "answers.jsonl"].map(|name| folder.path().join(name));
        std::fs::write(&script, include_str!("../peers.py"))?;
        std::fs::write(folder.path().join("fp8.py"), include_str!("../fp8.py"))?;
        std::fs::write(folder.path().join("package.py"), include_str!("../package.py"))?;
        std::fs::write(
            &job,
            serde_json::to_string(&Job { device_name: &gpu.name, device_index, requests })?,
        )?;
        // Libraries log to stdout, which is for our results.
        let status = Command::new(python)
            .args([&script, &job, &answers])
            .stdin(Stdio::null())
            .stdout(std::io::stderr())
            .status()
            .with_context(|| format!("cannot start `{python}`"))?;
        for line in std::fs::read_to_string(answers).unwrap_or_default().lines() {
            let answer: Answer = serde_json::from_str(line)?;
            self.versions
                .extend(answer.version.clone().map(|version| (answer.request.library, version)));
            self.answers.push(answer);
        }
        ensure!(status.success(), "`{python}` ended with {status}");
        Ok(())
    }

    pub fn of(&self, entry: &Entry) -> Vec<Peer> {
        let mut peers = Vec::new();
        for request in requests(entry) {
            let (library, before) = (request.library, peers.len());
            let answers = self.answers.iter().filter(|answer| answer.request == request);
            peers.extend(answers.map(|Answer { kernel, time, peak_bytes, .. }| Peer {
                library,
                kernel: kernel.clone(),
                time: time.clone(),
                peak_bytes: *peak_bytes,
            }));
            if peers.len() == before {
                peers.push(Peer {
                    library,
                    kernel: "any".into(),
                    time: Outcome::Skipped(self.failure.clone()),
                    peak_bytes: None,
                });
            }
        }
        peers
    }
}
