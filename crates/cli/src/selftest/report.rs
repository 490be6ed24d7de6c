//! What a user sends back. It has nothing of theirs but the card and the system.

use serde::{Deserialize, Serialize};
use std::env::consts::{ARCH, OS};
use std::fmt;
use std::time::Duration;
use turboquant_kernels::{Gpu, Routine};
use turboquant_matrix::{COMMIT, driver_of};

#[derive(Serialize)]
pub struct Report {
    device: String,
    runtime: String,
    driver: Option<String>,
    system: String,
    commit: &'static str,
    plane_width: usize,
    shared_memory_bytes: usize,
    seconds: f64,
    passed: usize,
    pub failed: usize,
    skipped: usize,
    cases: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    pub case: String,
    #[serde(flatten)]
    pub verdict: Verdict,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "verdict", rename_all = "lowercase")]
pub enum Verdict {
    Passed { relative_error: f64 },
    Failed { reason: String },
    Skipped { reason: String },
}

impl Report {
    pub fn new(gpu: &Gpu, mut skipped: Vec<Row>) -> Self {
        skipped.sort_by(|a, b| a.case.cmp(&b.case));
        Self {
            device: gpu.name.clone(),
            runtime: gpu.runtime.to_string(),
            driver: driver_of(gpu),
            system: format!("{OS} {ARCH}"),
            commit: COMMIT,
            plane_width: gpu.capabilities.plane_width,
            shared_memory_bytes: gpu.capabilities.shared_bytes,
            seconds: 0.0,
            passed: 0,
            failed: 0,
            skipped: skipped.len(),
            cases: skipped,
        }
    }

    pub fn add(&mut self, row: Row, elapsed: Duration) {
        *match row.verdict {
            Verdict::Passed { .. } => &mut self.passed,
            Verdict::Failed { .. } => &mut self.failed,
            Verdict::Skipped { .. } => &mut self.skipped,
        } += 1;
        self.cases.insert(self.cases.partition_point(|earlier| earlier.case < row.case), row);
        self.seconds = elapsed.as_secs_f64();
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Row { case, verdict } in &self.cases {
            if let Verdict::Failed { reason } = verdict {
                writeln!(f, "FAILED {case}: {reason}")?;
            }
        }
        for routine in Routine::ALL {
            let own = self.cases.iter().filter(|row| row.case.starts_with(&format!("{routine}/")));
            let errors = own.filter_map(|row| match row.verdict {
                Verdict::Passed { relative_error } => Some(relative_error),
                _ => None,
            });
            if let Some(largest) = errors.clone().reduce(f64::max) {
                writeln!(
                    f,
                    "{routine}: {} passed, with relative errors up to {largest:.1e}",
                    errors.count()
                )?;
            }
        }
        let Self { passed, failed, skipped, seconds, .. } = self;
        write!(f, "{passed} passed, {failed} failed and {skipped} skipped, in {seconds:.0} s")
    }
}
