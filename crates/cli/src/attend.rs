//! `turboquant attend`.

use crate::device::{DeviceArgument, download};
use crate::failure::BadInput;
use crate::model::ModeArgument;
use crate::output::{Output, note};
use burn::tensor::{DType, Device, Tensor, TensorData};
use burn_turboquant::{Format, QuantizedKvConfig};
use serde::Serialize;
use std::fmt;
use std::path::PathBuf;
use turboquant_core::{Masking, Precision};
use turboquant_verify::tensor_file::{self, Stored};
use turboquant_verify::{HostTensor, Scoring, exact_attention, relative_error};

#[derive(clap::Args)]
pub struct Arguments {
    /// A safetensors file with `q` [heads, q_len, dim], and `k` and `v` [kv_heads, len, dim]. The
    /// queries are those of the last q_len positions, and attend causally
    file: PathBuf,
    /// The cache's format
    #[arg(long, default_value = "k4v4")]
    format: Format,
    /// Write the output here, as an f32 tensor `out` [heads, q_len, dim]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// The factor on the logits [default: 1/√dim]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    scale: Option<f32>,
    /// Each query sees only this many tokens, its own among them
    #[arg(long, value_name = "N")]
    window: Option<usize>,
    /// Each logit x becomes X·tanh(x/X)
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    softcap: Option<f32>,
    #[command(flatten)]
    mode: ModeArgument,
    #[command(flatten)]
    device: DeviceArgument,
}

#[derive(Serialize)]
struct Report {
    format: String,
    device: String,
    routine: String,
    /// Of the output, against attention in f64 over the file's own tensors.
    relative_error: f64,
    bits_per_value: f64,
    cache_bytes: usize,
    dense_bytes: usize,
}

pub fn run(arguments: Arguments, output: Output) -> anyhow::Result<()> {
    let stored = tensor_file::read(&arguments.file, ["q", "k", "v"])?;
    let [queries, keys, values] = stored.each_ref().map(|stored| &stored.tensor);
    let ([_, kv_heads, length, key_dim], query_tokens) = (keys.dims(), queries.dims()[2]);
    if query_tokens > length || values.dims()[..3] != keys.dims()[..3] {
        let [q, k, v] = [queries, keys, values].map(|tensor| tensor.dims()[1..].to_vec());
        let rule =
            "expected `k` and `v` with the same heads and tokens, and `q` with no more tokens";
        return Err(BadInput(format!(
            "{}: {rule}, got q {q:?}, k {k:?}, v {v:?}",
            arguments.file.display()
        ))
        .into());
    }

    let chosen = arguments.device.open()?;
    let scale = arguments.scale.unwrap_or(1.0 / (key_dim as f32).sqrt());
    let config = QuantizedKvConfig::new(kv_heads, key_dim).with_value_dim(values.dims()[3]);
    let config = arguments.window.into_iter().fold(config, QuantizedKvConfig::with_sliding_window);
    let config = arguments.softcap.into_iter().fold(config, QuantizedKvConfig::with_soft_cap);
    let mut scoring = Scoring::from(scale);
    (scoring.sliding_window, scoring.soft_cap) = (arguments.window, arguments.softcap);
    let mut cache = config
        .with_format(arguments.format)
        .with_mode(arguments.mode.of(arguments.format.is_fused(), &chosen))
        .with_scale(scale)
        .with_max_tokens(length)
        .init(&chosen.device)?;
    note(format_args!("{} on {chosen}", cache.format()));

    let dtype = common_dtype(&stored, &chosen.device);
    let upload = |tensor: HostTensor| {
        Tensor::<4>::from_data(
            TensorData::new(tensor.data().to_vec(), tensor.dims()),
            (&chosen.device, dtype),
        )
    };
    let earlier = length - query_tokens;
    if earlier > 0 {
        cache.append(upload(keys.tokens(0..earlier)), upload(values.tokens(0..earlier)))?;
    }
    let [new_keys, new_values] =
        [keys, values].map(|tensor| upload(tensor.tokens(earlier..length)));
    let attended = download(cache.forward(upload(queries.clone()), new_keys, new_values)?)?;
    if !attended.data().iter().all(|value| value.is_finite()) {
        return Err(BadInput(format!(
            "{}: its values or logits overflow f32",
            arguments.file.display()
        ))
        .into());
    }
    if let Some(path) = &arguments.out {
        tensor_file::write(path, &[("out", &attended)])?;
    }

    let (memory, plan) = (cache.memory(), cache.last_plan().expect("it has attended"));
    note(format_args!("plan: {plan}"));
    output.result(&Report {
        format: cache.format().to_string(),
        device: chosen.label.clone(),
        routine: plan.routine().to_string(),
        relative_error: relative_error(
            attended.data(),
            exact_attention(queries, keys, values, Masking::Causal, scoring).data(),
        ),
        bits_per_value: memory.bits_per_value(),
        cache_bytes: memory.used_bytes,
        dense_bytes: memory.dense_bytes,
    })
}

/// The file's own dtype if it has just one that the device supports, and otherwise f32.
fn common_dtype(stored: &[Stored; 3], device: &Device) -> DType {
    let dtype = match stored.each_ref().map(|stored| stored.precision) {
        [Precision::F16, Precision::F16, Precision::F16] => DType::F16,
        [Precision::Bf16, Precision::Bf16, Precision::Bf16] => DType::BF16,
        _ => DType::F32,
    };
    if device.supports_dtype(dtype) { dtype } else { DType::F32 }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "relative error  {:.3e}", self.relative_error)?;
        write!(f, "bits per value  {:.2}, exact tokens included", self.bits_per_value)
    }
}
