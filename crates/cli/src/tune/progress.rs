//! What `tune` says while it works.

use super::comparison::Comparison;
use crate::output::{Output, note};
use anyhow::ensure;
use indicatif::{ProgressBar, ProgressStyle};
use std::fmt::Display;
use std::time::{Duration, Instant};
use turboquant_autotune::{Fault, Key};

/// A line for each key that is done, and on a terminal a bar for the rest.
pub struct Progress {
    bar: ProgressBar,
    start: Instant,
    wrong: usize,
}

impl Progress {
    pub fn new(keys: usize) -> Self {
        let style = ProgressStyle::with_template("{spinner} {elapsed} {bar:24} {msg}")
            .expect("it is valid");
        let bar = ProgressBar::new(keys as u64).with_style(style);
        bar.enable_steady_tick(Duration::from_millis(200));
        Self { bar, start: Instant::now(), wrong: 0 }
    }

    pub fn say(&self, line: String) {
        self.bar.suspend(|| note(line));
    }

    pub fn start(&self, key: Key) {
        self.bar.set_message(key.to_string());
    }

    pub fn finish(&self, key: Key, said: &str) {
        self.bar.inc(1);
        let (done, keys) = (self.bar.position(), self.bar.length().unwrap_or_default());
        self.say(format!(
            "[{done}/{keys}, {:.0} s] {key}: {said}",
            self.start.elapsed().as_secs_f64()
        ));
    }

    pub fn report_faults(&mut self, key: Key, faults: &[Fault]) {
        faults.iter().for_each(|fault| self.report_wrong(key, fault));
    }

    pub fn report_wrong(&mut self, key: Key, fault: &impl Display) {
        self.wrong += 1;
        self.say(format!("WRONG RESULT in {key}: {fault}"));
    }

    pub fn conclude(self, comparison: Comparison, output: Output) -> anyhow::Result<()> {
        self.bar.finish_and_clear();
        if !comparison.0.is_empty() {
            output.result(&comparison)?;
        }
        ensure!(
            self.wrong == 0,
            "{} plans gave a wrong result; please report the lines above",
            self.wrong
        );
        ensure!(!comparison.0.is_empty(), "nothing could be timed");
        Ok(())
    }
}
