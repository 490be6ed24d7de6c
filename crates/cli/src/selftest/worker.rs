//! One case, in a process of its own.

use super::report::Verdict;
use std::io::{self, Read};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use turboquant_kernels::Gpu;
use turboquant_verify::Check;

/// The worker's side.
pub fn serve(gpu: &Gpu, check: &Check) -> anyhow::Result<()> {
    // In CubeCL's pooled pages, a sanitizer would not see a kernel leave its buffer.
    let verdict = match gpu.device.client().memory_dedicated_allocation((), |()| check.run()) {
        Ok(relative_error) => Verdict::Passed { relative_error },
        Err(failure) => Verdict::Failed { reason: failure.to_string() },
    };
    Ok(serde_json::to_writer(io::stdout(), &verdict)?)
}

pub fn ask(device: &str, case: &str, timeout: Duration) -> Verdict {
    try_ask(device, case, timeout)
        .unwrap_or_else(|error| Verdict::Failed { reason: format!("{error:#}") })
}

fn try_ask(device: &str, case: &str, timeout: Duration) -> anyhow::Result<Verdict> {
    let mut child = Command::new(std::env::current_exe()?)
        .args(["selftest", "--device", device, "--worker", case])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let (stdout, stderr) = (drain(child.stdout.take()), drain(child.stderr.take()));
    let start = Instant::now();
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if start.elapsed() < timeout => std::thread::sleep(Duration::from_millis(10)),
            None => {
                child.kill().and_then(|()| child.wait())?;
                anyhow::bail!("it had not ended after {} s", timeout.as_secs_f64());
            }
        }
    };
    let [printed, said] = [stdout, stderr].map(|reader| reader.join().unwrap_or_default());
    anyhow::ensure!(status.success(), "it ended with {status}: {}", said.trim());
    // A driver may print lines of its own first.
    Ok(serde_json::from_str(printed.lines().next_back().unwrap_or_default())?)
}

/// A pipe that is full would stop the worker.
fn drain(pipe: Option<impl Read + Send + 'static>) -> std::thread::JoinHandle<String> {
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        let _ = pipe.map(|mut pipe| pipe.read_to_end(&mut bytes));
        String::from_utf8_lossy(&bytes).into_owned()
    })
}
