//! Results go to stdout, and all else to stderr. Nothing here panics on a closed pipe.

use anyhow::Context;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use turboquant_core::file::write_whole;

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints a result, as JSON or for people.
    pub fn result(self, result: &(impl Serialize + Display)) -> anyhow::Result<()> {
        self.either(result, result)
    }

    /// The same, where the two are different values.
    pub fn either(self, as_json: &impl Serialize, for_people: &impl Display) -> anyhow::Result<()> {
        let text =
            if self.json { serde_json::to_string_pretty(as_json)? } else { for_people.to_string() };
        Ok(writeln!(io::stdout(), "{text}")?)
    }

    /// Prints text as it comes, unless the result is to be JSON.
    pub fn stream(self, text: &str) -> io::Result<()> {
        if self.json {
            return Ok(());
        }
        let mut stdout = io::stdout().lock();
        stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush())
    }
}

/// Writes a result to a file, as `--json` prints it.
pub fn save(result: &impl Serialize, path: &Path) -> anyhow::Result<()> {
    write_whole(path, &(serde_json::to_string_pretty(result)? + "\n"))
        .with_context(|| format!("cannot write {}", path.display()))
}

pub fn note(message: impl Display) {
    // With stderr gone there is nobody to tell.
    let _ = writeln!(io::stderr(), "{message}");
}

/// A bar on stderr, which is shown only on a terminal.
pub fn progress(what: impl Display, steps: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}, {eta} left");
    ProgressBar::new(steps as u64)
        .with_style(style.expect("the template is valid"))
        .with_message(what.to_string())
        .with_finish(indicatif::ProgressFinish::AndClear)
}
