//! `--model`, `--dtype`, `--device` and `--pre-dequant`, for the commands that run a model.

use crate::device::{Chosen, DeviceArgument};
use crate::dtype::Dtype;
use burn::tensor::{DType, FloatDType};
use burn_turboquant::{FormatError, Mode, ModelFormat};
use std::{fmt, str::FromStr};
use turboquant_llama::LlamaConfig;

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[derive(clap::Args)]
pub struct ModelArguments {
    /// A model's id on the Hugging Face Hub, or its folder
    #[arg(long, value_name = "ID|DIR", default_value = DEFAULT_MODEL)]
    pub model: String,
    #[command(flatten)]
    pub dtype: DtypeArgument,
    #[command(flatten)]
    pub mode: ModeArgument,
    #[command(flatten)]
    pub device: DeviceArgument,
}

#[derive(clap::Args)]
pub struct DtypeArgument {
    /// The type of the weights and activations [default: bf16 on a GPU that has it; else, and for
    /// gpt_neox, f32]
    #[arg(long, value_enum, ignore_case = true)]
    dtype: Option<Dtype>,
}

impl DtypeArgument {
    pub fn of(&self, model: &LlamaConfig, chosen: &Chosen) -> FloatDType {
        let has_bf16 = chosen.is_gpu() && chosen.device.supports_dtype(DType::BF16);
        match self.dtype {
            Some(Dtype::Bf16) => FloatDType::BF16,
            Some(Dtype::F16) => FloatDType::F16,
            None if has_bf16 && !model.needs_f32() => FloatDType::BF16,
            Some(Dtype::F32) | None => FloatDType::F32,
        }
    }
}

#[derive(clap::Args)]
pub struct ModeArgument {
    /// Pass tokens through the codec into a dense cache [default: only where the device's kernels
    /// lack the format]
    #[arg(long)]
    pre_dequant: bool,
}

impl ModeArgument {
    pub fn of(&self, is_fused: bool, chosen: &Chosen) -> Mode {
        if self.pre_dequant || (chosen.is_gpu() && !is_fused) {
            Mode::PreDequant
        } else {
            Mode::Packed
        }
    }
}

/// A model's format, which results call by its name, or by its file's.
#[derive(Clone)]
pub struct NamedFormat {
    pub name: String,
    pub format: ModelFormat,
}

impl From<ModelFormat> for NamedFormat {
    fn from(format: ModelFormat) -> Self {
        Self { name: format.to_string(), format }
    }
}

impl FromStr for NamedFormat {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self, FormatError> {
        let from_file = |_| Ok(Self { name: text.to_owned(), format: ModelFormat::open(text)? });
        text.parse::<ModelFormat>().map(Self::from).or_else(from_file)
    }
}

impl fmt::Display for NamedFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name)
    }
}
