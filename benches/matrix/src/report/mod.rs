//! The results of several devices, as Markdown and as a chart.

mod chart;
mod escape;
mod pytorch;
mod tables;

use crate::input::{read_text, write_whole};
use crate::{InputError, Results};
use serde::Serialize;
use std::fmt;
use std::path::{Path, PathBuf};

type Render = fn(&[Results]) -> String;

/// Each has a name, by which a document asks for it.
const SECTIONS: [(&str, Render); 6] = [
    ("headline", tables::headline),
    ("devices", tables::devices),
    ("times", tables::times),
    ("peers", tables::peers),
    ("model", tables::model),
    ("pytorch", pytorch::tables),
];
const OPENING: &str = "<!-- report:";
const CLOSING: &str = "<!-- /report -->";

/// The results of one or more devices.
#[derive(Debug, Serialize)]
#[serde(transparent)]
pub struct Report {
    /// CUDA first, and the CPU last.
    devices: Vec<Results>,
}

impl From<Results> for Report {
    fn from(results: Results) -> Self {
        Self { devices: vec![results] }
    }
}

impl Report {
    /// Reads result files, and the `.json` files of folders.
    ///
    /// # Errors
    /// If there is none, if one is malformed, or if two are of one device.
    pub fn load(paths: &[PathBuf]) -> Result<Self, InputError> {
        let mut devices: Vec<Results> = Vec::new();
        for path in paths {
            for file in files_at(path)? {
                let results = Results::load(&file)?;
                let label = results.machine.label();
                if devices.iter().any(|earlier| earlier.machine.label() == label) {
                    return Err(InputError::in_file(
                        &file,
                        format!("another file already has the results of {label}"),
                    ));
                }
                devices.push(results);
            }
        }
        devices.sort_by_key(|results| (results.machine.runtime, results.machine.device.clone()));
        Ok(Self { devices })
    }

    /// An SVG of the first group's speeds.
    pub fn chart(&self) -> String {
        chart::render(&self.devices)
    }

    /// Writes that chart.
    pub fn save_chart(&self, path: &Path) -> anyhow::Result<()> {
        write_whole(path, &self.chart())
    }

    /// Rewrites each part of a Markdown file between `<!-- report:NAME -->` and `<!-- /report -->`.
    pub fn update(&self, path: &Path) -> anyhow::Result<()> {
        let updated =
            self.fill(&read_text(path)?).map_err(|reason| InputError::in_file(path, reason))?;
        write_whole(path, &updated)
    }

    fn fill(&self, document: &str) -> Result<String, String> {
        let newline = if document.contains("\r\n") { "\r\n" } else { "\n" };
        let (mut filled, mut sections) = (String::new(), 0);
        let mut lines = document.lines();
        while let Some(line) = lines.next() {
            filled.extend([line, newline]);
            let Some(name) = line.trim().strip_prefix(OPENING) else { continue };
            let name = name.trim_end_matches("-->").trim();
            let (_, render) =
                SECTIONS.iter().find(|(known, _)| *known == name).ok_or_else(|| {
                    format!(
                        "expected a section among {:?}, got `{name}`",
                        SECTIONS.map(|(name, _)| name)
                    )
                })?;
            let end = lines.find(|line| line.trim() == CLOSING || line.trim().starts_with(OPENING));
            let end = end
                .filter(|line| line.trim() == CLOSING)
                .ok_or(format!("the section `{name}` has no `{CLOSING}`"))?;
            filled.extend(
                render(&self.devices).lines().chain([end]).flat_map(|line| [line, newline]),
            );
            sections += 1;
        }
        if sections > 0 { Ok(filled) } else { Err(format!("it has no line `{OPENING}NAME -->`")) }
    }
}

fn files_at(path: &Path) -> Result<Vec<PathBuf>, InputError> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let listing =
        path.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut files: Vec<PathBuf> = listing.map_err(|error| InputError::in_file(path, error))?;
    files.retain(|file| {
        file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
    });
    files.sort();
    if files.is_empty() {
        Err(InputError::in_file(path, "it has no .json files"))
    } else {
        Ok(files)
    }
}

impl fmt::Display for Report {
    /// Every section but the headline, which only repeats them.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sections = SECTIONS[1..].iter().map(|(_, render)| render(&self.devices));
        f.write_str(
            sections
                .filter(|section| !section.is_empty())
                .collect::<Vec<_>>()
                .join("\n")
                .trim_end(),
        )
    }
}
