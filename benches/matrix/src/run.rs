//! Running a matrix on one device.

use crate::burn_peer::{self, BurnDevice};
use crate::machine::{Machine, precision_on};
use crate::matrix::{Entry, Processor};
use crate::ours::{Order, Ours};
use crate::python_peers::PythonPeers;
use crate::results::{AgedSteps, ModelSteps, Outcome, Peer};
use crate::{InputError, Library, Matrix, Results, Row, Workers, model};
use burn::tensor::Device;
use std::collections::VecDeque;
use turboquant_autotune::trial::{Cell, Timing};
use turboquant_kernels::Gpu;

/// A matrix that is being run.
pub struct Run<'a> {
    entries: std::vec::IntoIter<Entry>,
    gpu: Option<&'a Gpu>,
    burn: BurnDevice<'a>,
    python: PythonPeers,
    workers: Option<Workers>,
    /// What they have measured of the next entries.
    ahead: VecDeque<Option<Ours>>,
    results: Results,
}

impl<'a> Run<'a> {
    /// Measures the read bandwidth, and has `python` time its peers while the device's memory is
    /// still free. `device` is burn's for `gpu`, or for the CPU if there is none.
    pub fn start(
        matrix: Matrix,
        gpu: Option<&'a Gpu>,
        device: &'a Device,
        python: &str,
    ) -> anyhow::Result<Self> {
        let (on, name) =
            if gpu.is_some() { (Processor::Gpu, "gpu") } else { (Processor::Cpu, "cpu") };
        let entries: Vec<Entry> =
            matrix.entries.into_iter().filter(|entry| entry.on == on).collect();
        if entries.is_empty() {
            return Err(
                InputError(format!("none of the groups to run has `on = \"{name}\"`")).into()
            );
        }
        let mut results = Results::new(Machine::measure(gpu)?);
        let python = PythonPeers::measure(python, gpu, &entries);
        results.peer_versions = python.versions.clone();
        if entries.iter().any(|entry| entry.peers.contains(&Library::Burn)) {
            results.peer_versions.insert(Library::Burn, burn_peer::VERSION.into());
        }
        let burn = BurnDevice { device, precision: precision_on(gpu), is_gpu: gpu.is_some() };
        Ok(Self {
            entries: entries.into_iter(),
            gpu,
            burn,
            python,
            workers: None,
            ahead: VecDeque::new(),
            results,
        })
    }

    /// Has other processes prepare the cells, which takes as many times the device's memory.
    #[must_use]
    pub fn with_workers(self, workers: Workers) -> Self {
        Self { workers: Some(workers), ..self }
    }

    /// Cells still to measure.
    pub fn remaining(&self) -> usize {
        self.entries.len()
    }

    /// What has been measured so far.
    pub fn results(&self) -> &Results {
        &self.results
    }

    /// Measures the next cell, if there is one.
    pub fn advance(&mut self) -> Option<&Row> {
        let order = |entry: &Entry| Order { cell: entry.cell.clone(), routine: entry.routine };
        if let Some(workers) = self.workers.as_ref().filter(|_| self.ahead.is_empty()) {
            self.ahead = workers.measure(self.entries.as_slice().iter().map(order)).into();
        }
        let entry = self.entries.next()?;
        // A worker may only have lacked the memory that the others took.
        let from_worker = self
            .ahead
            .pop_front()
            .flatten()
            .filter(|ours| !matches!(ours.time, Outcome::Skipped(_)));
        let Ours { plan, plan_source, relative_error, time } = from_worker
            .unwrap_or_else(|| self.cleaning_up(|| order(&entry).measure(self.gpu, || ())));

        let mut peers = self.python.of(&entry);
        let has_burn = entry.peers.contains(&Library::Burn);
        if has_burn {
            let time = self.measure(|| burn_peer::time(self.burn, &entry.cell));
            peers.push(Peer {
                library: Library::Burn,
                kernel: "attention".into(),
                time,
                peak_bytes: None,
            });
        }
        let model = entry.model.map(|size| {
            let mut model = None;
            let mut step = |time: model::Timer, cell: &Cell| {
                self.measure(|| {
                    time(model::get_or_seed(&mut model, self.burn, size, cell)?, self.burn, cell)
                })
            };
            let quantized = step(model::time_quantized, &entry.cell);
            let pooled = Some(step(model::time_pooled, &entry.cell));
            let aged = entry.aged_cell().expect("the matrix has checked its cells").map(|cell| {
                AgedSteps {
                    format: cell.format.to_string(),
                    quantized: step(model::time_quantized, &cell),
                    pooled: step(model::time_pooled, &cell),
                }
            });
            let dense = if has_burn {
                step(model::time_dense, &entry.cell)
            } else {
                Outcome::Skipped("burn is not among the peers".into())
            };
            ModelSteps { size, quantized, pooled, aged, dense }
        });

        let Entry { group, cell, routine, .. } = entry;
        let bytes = cell.bytes(self.burn.precision).expect("the matrix has checked its cells");
        self.results.rows.push(Row {
            group,
            cell,
            routine: routine.map(|routine| routine.to_string()),
            plan,
            plan_source,
            bytes,
            relative_error,
            time,
            peers,
            model,
        });
        self.results.rows.last()
    }

    fn measure(&self, measure: impl FnOnce() -> anyhow::Result<Timing>) -> Outcome {
        self.cleaning_up(|| Outcome::of(measure))
    }

    /// Gives the memory back afterwards, for the next.
    fn cleaning_up<T>(&self, work: impl FnOnce() -> T) -> T {
        let outcome = work();
        // A failure here has already been reported as the outcome.
        let _ = self.burn.device.sync();
        if let Some(gpu) = self.gpu {
            let _ = gpu.device.client().memory_cleanup();
        }
        outcome
    }
}
