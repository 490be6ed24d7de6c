//! `turboquant compile`.

use crate::dtype::Dtype;
use crate::failure::BadInput;
use crate::output::{Output, note};
use serde::Serialize;
use std::fmt;
use std::path::PathBuf;
use turboquant_compile::{CompileError, HotLoop, Target, kernels};
use turboquant_core::Format;
use turboquant_runtime::plans::Heads;

#[derive(clap::Args)]
pub struct Arguments {
    /// sm_80, sm_90, gfx90a, gfx942, gfx950, gfx1100, spirv or wgsl
    #[arg(long)]
    target: Target,
    /// The folder to write into
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// The cache's format
    #[arg(long, default_value = "k4v4")]
    format: Format,
    /// The model's heads, as QUERY/KVxDIM
    #[arg(long, default_value = "32/8x128")]
    heads: Heads,
    /// The type of queries, keys and values [default: bf16, or f32 for wgsl]
    #[arg(long, value_enum, ignore_case = true)]
    dtype: Option<Dtype>,
    /// Only the kernels whose names have this in them
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    only: String,
}

#[derive(Serialize)]
struct Listing(Vec<turboquant_compile::Output>);

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let Arguments { target, out, format, heads, dtype, only } = arguments;
    let mut kernels = kernels(target, format, heads, dtype.map(Into::into))?;
    let names: Vec<String> = kernels.iter().map(|kernel| kernel.name().to_owned()).collect();
    kernels.retain(|kernel| kernel.name().contains(&only));
    if kernels.is_empty() {
        Err(BadInput(format!(
            "no kernel has `{only}` in its name; {target} has {}",
            names.join(", ")
        )))?;
    }

    let (mut written, mut lacks) = (Vec::new(), Vec::new());
    for kernel in kernels {
        let (name, source) = (kernel.name(), kernel.plan_source());
        note(
            kernel.plan().map_or(name.to_owned(), |plan| format!("{name}: {plan}, from {source}")),
        );
        for file in [kernel.write_source(&out).map(Some), kernel.write_binary(&out)] {
            match file {
                Err(lack @ CompileError::Unavailable { .. }) => lacks.push(lack.to_string()),
                file => written.extend(file?),
            }
        }
    }
    if written
        .iter()
        .any(|file| file.file.extension() == Some("ptx".as_ref()) && file.resources.is_none())
    {
        lacks.push("counting registers needs `ptxas`, on the PATH or under CUDA_PATH".into());
    }
    lacks.sort();
    lacks.dedup();
    lacks.iter().for_each(|lack| note(format_args!("note: {lack}")));
    output.result(&Listing(written))
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "registers  spill bytes  shared bytes  file")?;
        for written in &self.0 {
            let [registers, spills] =
                written.resources.map_or(["-", "-"].map(String::from), |resources| {
                    [resources.registers, resources.spill_bytes].map(|count| count.to_string())
                });
            write!(
                f,
                "\n{registers:>9}{spills:>13}{:>14}  {}",
                written.shared_bytes,
                written.file.display()
            )?;
            if let Some(HotLoop { instructions, vector_cycles, estimated_share, .. }) =
                written.hot_loop
            {
                write!(
                    f,
                    "\n{:38}for 64 bytes of codes, {instructions:.1} instructions and {vector_cycles:.1} cycles of the vector ALU: \
                    an estimated {:.0}% of their time at peak bandwidth",
                    "",
                    100.0 * estimated_share
                )?;
            }
        }
        Ok(())
    }
}
