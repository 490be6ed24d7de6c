//! The cells to run, as `configs/matrix.toml` lists them.

use crate::InputError;
use crate::input::read_text;
use crate::model::ModelSize;
use serde::{Deserialize, Serialize};
use std::path::Path;
use std::{fmt, str::FromStr};
use turboquant_autotune::trial::{Batch, Cell, Data, Work};
use turboquant_core::Format;
use turboquant_kernels::Routine;
use turboquant_runtime::plans::Heads;

const MAX_CELLS: usize = 10_000;

/// Whose attention ours is compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Library {
    /// PyTorch's SDPA on a dense bf16 cache.
    Pytorch,
    /// burn's attention on a dense cache.
    Burn,
    /// vLLM's TurboQuant kernels, at 4 bits.
    Vllm,
    /// FlashInfer's XQA on an FP8 cache.
    Flashinfer,
    /// Flash decoding in Triton, on an FP8 cache.
    Triton,
    /// Our own kernels, through the Python package.
    Package,
    /// The `generate` of Transformers, on our cache and on its own.
    Transformers,
}

impl Library {
    pub(crate) fn is_dense(self) -> bool {
        matches!(self, Self::Pytorch | Self::Burn)
    }

    /// Whether it is timed with our own cache.
    pub(crate) fn runs_ours(self) -> bool {
        matches!(self, Self::Package | Self::Transformers)
    }

    pub(crate) fn is_fp8(self) -> bool {
        matches!(self, Self::Flashinfer | Self::Triton)
    }
}

impl FromStr for Library {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        turboquant_runtime::plans::text::variant(name)
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Pytorch => "PyTorch",
            Self::Burn => "burn",
            Self::Vllm => "vLLM",
            Self::Flashinfer => "FlashInfer",
            Self::Triton => "Triton",
            Self::Package => "Python package",
            Self::Transformers => "Transformers",
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Processor {
    #[default]
    Gpu,
    Cpu,
}

#[derive(Clone, Copy, Deserialize)]
struct FormatName(#[serde(with = "serde_with::As::<serde_with::DisplayFromStr>")] Format);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Group {
    title: String,
    #[serde(default)]
    on: Processor,
    work: Option<Work>,
    batches: Vec<Batch>,
    queries: Option<Vec<usize>>,
    heads: Option<Vec<Heads>>,
    formats: Option<Vec<FormatName>>,
    data: Option<Vec<Data>>,
    sparse_values: Option<Vec<bool>>,
    routines: Option<Vec<Routine>>,
    #[serde(default)]
    peers: Vec<Library>,
    model: Option<ModelSize>,
    aged: Option<FormatName>,
    generate: Option<ModelSize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MatrixFile {
    group: Vec<Group>,
}

/// A cell, and what to measure of it.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub group: String,
    pub on: Processor,
    pub cell: Cell,
    pub routine: Option<Routine>,
    pub peers: Vec<Library>,
    pub model: Option<ModelSize>,
    /// The format of old pages, with which the model is timed too.
    pub aged: Option<Format>,
    /// The model that Transformers runs.
    pub generate: Option<ModelSize>,
}

/// Each of `entries` with each of `choices`, or as it is if there is no such list.
fn vary<T: Clone>(
    entries: &mut Vec<Entry>,
    choices: Option<Vec<T>>,
    set: impl Fn(&mut Entry, T),
) -> Result<(), String> {
    let Some(choices) = choices else { return Ok(()) };
    if !(1..=MAX_CELLS).contains(&(entries.len() * choices.len())) {
        return Err(format!("expected lists that make 1 to {MAX_CELLS} cells"));
    }
    turboquant_kernels::vary(entries, &choices, set);
    Ok(())
}

impl Group {
    fn entries(self) -> Result<Vec<Entry>, String> {
        let first = self.batches.first().ok_or("expected at least one batch")?;
        let cell = Cell::new(self.work.unwrap_or(Work::Decode), first.clone());
        let Self { title, on, peers, model, generate, .. } = self;
        let aged = self.aged.map(|format| format.0);
        let mut entries =
            vec![Entry { group: title, on, cell, routine: None, peers, model, aged, generate }];
        vary(&mut entries, Some(self.batches), |entry, batch| {
            entry.cell = Cell::new(entry.cell.work, batch)
        })?;
        vary(&mut entries, self.queries, |entry, queries| entry.cell.queries = queries)?;
        vary(&mut entries, self.heads, |entry, heads| entry.cell.heads = heads)?;
        vary(&mut entries, self.formats, |entry, format| entry.cell.format = format.0)?;
        vary(&mut entries, self.data, |entry, data| entry.cell.data = data)?;
        vary(&mut entries, self.sparse_values, |entry, is_on| entry.cell.sparse_values = is_on)?;
        vary(&mut entries, self.routines, |entry, routine| entry.routine = Some(routine))?;
        for entry in &entries {
            entry.check().map_err(|reason| format!("{}: {reason}", entry.cell))?;
        }
        Ok(entries)
    }
}

impl Entry {
    /// Its cell in the ageing format, if it has one.
    pub fn aged_cell(&self) -> anyhow::Result<Option<Cell>> {
        let Some(aged) = self.aged else { return Ok(None) };
        let mut cell = self.cell.clone();
        cell.format = format!("{}+aged={aged}", cell.format).parse()?;
        Ok(Some(cell))
    }

    fn check(&self) -> anyhow::Result<()> {
        let cell = &self.cell;
        cell.layout()?;
        let is_plain_decode =
            cell.work == Work::Decode && cell.queries == 1 && !cell.batch.is_ragged();
        anyhow::ensure!(
            self.routine.is_none() || self.on == Processor::Gpu,
            "the CPU has no routines to choose from"
        );
        anyhow::ensure!(
            self.routine.is_none() || cell.work != Work::Store,
            "a store has no routines to choose from"
        );
        anyhow::ensure!(
            self.peers.is_empty() || !cell.batch.is_ragged(),
            "a ragged batch has no peers"
        );
        anyhow::ensure!(
            self.peers.is_empty() || !matches!(cell.work, Work::Mixed | Work::Tree),
            "a {} step has no peers",
            cell.work
        );
        anyhow::ensure!(
            cell.heads.latent == 0 || (self.peers.is_empty() && self.model.is_none()),
            "a latent has no peers and no model"
        );
        anyhow::ensure!(
            is_plain_decode || (self.model.is_none() && !self.peers.contains(&Library::Burn)),
            "a model, and burn as a peer, need a decode of one query over sequences of one length"
        );
        anyhow::ensure!(
            self.generate.is_some() == self.peers.contains(&Library::Transformers)
                && (is_plain_decode || self.generate.is_none()),
            "`generate` and the peer `transformers` go together, on a decode of one query"
        );
        anyhow::ensure!(
            self.aged_cell()?.is_none() || self.model.is_some(),
            "`aged` needs a `model`"
        );
        self.model
            .iter()
            .chain(&self.generate)
            .try_for_each(|&size| crate::model::config(size, cell).map(drop))
    }
}

/// A list of benchmarks.
#[derive(Clone, Debug)]
pub struct Matrix {
    pub(crate) entries: Vec<Entry>,
}

impl Default for Matrix {
    /// That of `configs/matrix.toml`.
    fn default() -> Self {
        Self::parse(include_str!(concat!(env!("OUT_DIR"), "/matrix.toml")))
            .expect("the default matrix is valid")
    }
}

impl Matrix {
    /// Reads a file like `configs/matrix.toml`.
    pub fn load(path: &Path) -> Result<Self, InputError> {
        Self::parse(&read_text(path)?).map_err(|reason| InputError::in_file(path, reason))
    }

    fn parse(text: &str) -> Result<Self, String> {
        let file: MatrixFile = toml::from_str(text).map_err(|error| error.to_string())?;
        let mut entries = Vec::new();
        for group in file.group {
            let title = group.title.clone();
            entries.extend(group.entries().map_err(|reason| format!("group `{title}`: {reason}"))?);
        }
        Ok(Self { entries })
    }

    /// Keeps only the groups with these titles.
    pub fn keep_groups(&mut self, titles: &[String]) -> Result<(), InputError> {
        let is_named =
            |entry: &Entry, title: &String| entry.group.eq_ignore_ascii_case(title.trim());
        if let Some(unknown) =
            titles.iter().find(|title| !self.entries.iter().any(|entry| is_named(entry, title)))
        {
            let known: std::collections::BTreeSet<_> =
                self.entries.iter().map(|entry| &entry.group).collect();
            return Err(InputError(format!(
                "the matrix has no group `{unknown}`; it has {known:?}"
            )));
        }
        self.entries.retain(|entry| titles.iter().any(|title| is_named(entry, title)));
        Ok(())
    }

    /// Leaves out these peers.
    pub fn skip_peers(&mut self, skipped: &[Library]) {
        self.entries
            .iter_mut()
            .for_each(|entry| entry.peers.retain(|peer| !skipped.contains(peer)));
    }
}
