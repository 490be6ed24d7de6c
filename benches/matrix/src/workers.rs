//! Preparing several cells at once, each in a process of its own.
//!
//! Most of a cell's time is compiling, which a process does on one thread. So a batch of workers compile
//! and check side by side. When all are ready, each is timed while the others wait.

use crate::ours::{Order, Ours};
use anyhow::Context;
use std::io::{self, BufRead, BufReader, Write};
use std::num::NonZeroUsize;
use std::process::{Child, ChildStdout, Command, Stdio};
use turboquant_kernels::Gpu;

/// A driver may print lines of its own.
const MARK: &str = "turboquant-worker:";

/// How to start the processes of a [`Run`](crate::Run).
pub struct Workers {
    count: NonZeroUsize,
    command: Box<dyn Fn() -> Command>,
}

impl Workers {
    /// `command` must lead to [`serve`](Self::serve), on the run's device.
    pub fn new(count: NonZeroUsize, command: impl Fn() -> Command + 'static) -> Self {
        Self { count, command: Box::new(command) }
    }

    /// The worker's side.
    pub fn serve(gpu: Option<&Gpu>) -> anyhow::Result<()> {
        let mut orders = io::stdin().lines();
        let order: Order = serde_json::from_str(&orders.next().context("there is no order")??)?;
        let ours = order.measure(gpu, || {
            // If the run has gone, the answer's own write will say so.
            let _ = writeln!(io::stdout(), "{MARK}");
            orders.next();
        });
        writeln!(io::stdout(), "{MARK}{}", serde_json::to_string(&ours)?)?;
        // Ending frees memory, which must not fall in another's timing.
        orders.for_each(drop);
        Ok(())
    }

    /// The results of the first of `orders`. There is none where a worker failed.
    pub(crate) fn measure(&self, orders: impl Iterator<Item = Order>) -> Vec<Option<Ours>> {
        let mut batch: Vec<_> = orders
            .take(self.count.get())
            .map(|order| Worker::start((self.command)(), &order))
            .collect();
        let first_words: Vec<_> = batch.iter_mut().map(|worker| worker.as_mut()?.hear()).collect();
        let time = |(worker, said): (&mut Option<Worker>, Option<String>)| {
            let (worker, said) = (worker.as_mut()?, said?);
            let answer =
                if said.is_empty() { worker.tell("").and_then(|()| worker.hear())? } else { said };
            serde_json::from_str(&answer).ok()
        };
        let results = batch.iter_mut().zip(first_words).map(time).collect();
        batch.iter_mut().flatten().for_each(|worker| worker.child.stdin = None);
        batch.into_iter().flatten().for_each(|mut worker| _ = worker.child.wait());
        results
    }
}

struct Worker {
    child: Child,
    said: io::Lines<BufReader<ChildStdout>>,
}

impl Worker {
    fn start(mut command: Command, order: &Order) -> Option<Self> {
        let order = serde_json::to_string(order).ok()?;
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok()?;
        let mut worker = Self { said: BufReader::new(child.stdout.take()?).lines(), child };
        // One that has already ended is found out when it says nothing.
        let _ = worker.tell(&order);
        Some(worker)
    }

    fn tell(&mut self, line: &str) -> Option<()> {
        writeln!(self.child.stdin.as_mut()?, "{line}").ok()
    }

    fn hear(&mut self) -> Option<String> {
        self.said
            .by_ref()
            .map_while(Result::ok)
            .find_map(|line| Some(line.strip_prefix(MARK)?.to_owned()))
    }
}
