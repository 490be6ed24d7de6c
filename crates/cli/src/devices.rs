//! `turboquant devices`.

use crate::device::{Chosen, usable_gpus};
use crate::output::Output;
use burn_turboquant::QuantizedKvConfig;
use indicatif::HumanBytes;
use serde::Serialize;
use std::fmt;
use turboquant_core::Precision;
use turboquant_kernels::Capabilities;

#[derive(Serialize)]
struct Listing(Vec<Entry>);

#[derive(Serialize)]
struct Entry {
    /// What `--device` takes.
    device: String,
    name: String,
    runtime: String,
    /// For `k4v4` at head dim 128; `null` if it cannot run.
    routine: Option<String>,
    dtypes: Vec<String>,
    #[serde(flatten)]
    limits: Option<Limits>,
}

#[derive(Serialize)]
struct Limits {
    software: bool,
    plane_width: usize,
    shared_memory_bytes: usize,
    max_buffer_bytes: u64,
}

pub fn run(output: Output) -> anyhow::Result<()> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let name = format!("{} processor, {threads} threads", std::env::consts::ARCH);
    let cpu = entry(&Chosen::cpu(), name, "cpu".into(), None);
    let gpus = usable_gpus().map(|gpu| {
        entry(
            &Chosen::gpu(&gpu),
            gpu.name.clone(),
            gpu.runtime.to_string(),
            Some(&gpu.capabilities),
        )
    });
    output.result(&Listing(gpus.chain([cpu]).collect()))
}

fn entry(chosen: &Chosen, name: String, runtime: String, gpu: Option<&Capabilities>) -> Entry {
    let cache = QuantizedKvConfig::new(8, 128).init(&chosen.device);
    let precisions = gpu.map_or(&Precision::ALL[..], |gpu| &gpu.precisions);
    Entry {
        device: chosen.label.clone(),
        name,
        runtime,
        routine: cache.ok().map(|cache| cache.routine().to_string()),
        dtypes: precisions.iter().map(Precision::to_string).collect(),
        limits: gpu.map(|gpu| Limits {
            software: gpu.is_software,
            plane_width: gpu.plane_width,
            shared_memory_bytes: gpu.shared_bytes,
            max_buffer_bytes: gpu.buffer_bytes,
        }),
    }
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:8}{:14}{:14}name", "device", "routine", "dtypes")?;
        for Entry { device, name, routine, dtypes, limits, .. } in &self.0 {
            write!(
                f,
                "\n{device:8}{:14}{:14}{name}",
                routine.as_deref().unwrap_or("none"),
                dtypes.join(" ")
            )?;
            if let Some(Limits { software, plane_width, shared_memory_bytes, max_buffer_bytes }) =
                limits
            {
                let (shared, buffer) =
                    (HumanBytes(*shared_memory_bytes as u64), HumanBytes(*max_buffer_bytes));
                let kind = if *software { "software, " } else { "" };
                write!(f, ": {kind}planes of {plane_width}, {shared} shared, buffers to {buffer}")?;
            }
        }
        Ok(())
    }
}
