//! What a format costs a model, measured through the real cache.
//!
//! Every position of a chunk reads the cache just as it would while decoding, so a text can be scored
//! in chunks with no loss hidden.

mod estimate;
mod fit;
mod needle;
mod tasks;
mod text;
mod uncached;
mod windows;

pub use estimate::Estimate;
pub use fit::Sensitivity;
pub use needle::NeedleTask;
pub use tasks::{Answer, Question};
pub use text::{Comparison, Quality};
pub use windows::Windows;

use crate::{Error, Llama, ModelCache};
use burn::tensor::activation::log_softmax;
use burn::tensor::{DType, Device, Tensor};
use burn_turboquant::{Codec, Format, Mode, ModelFormat};

/// Measures formats on one model.
#[derive(Clone, Copy)]
pub struct Evaluator<'a> {
    model: &'a Llama,
    mode: Mode,
    has_exact_prompt: bool,
}

impl<'a> Evaluator<'a> {
    /// One whose caches are in `mode`. A format that the device's kernels lack is in pre-dequant mode
    /// all the same.
    pub fn new(model: &'a Llama, mode: Mode) -> Self {
        Self { model, mode, has_exact_prompt: false }
    }

    /// One that attends exactly over the first half of a window, and only then keeps it in the format.
    /// That is what vLLM does with a prompt's first chunk.
    #[must_use]
    pub fn with_exact_prompt(self) -> Self {
        Self { has_exact_prompt: true, ..self }
    }

    /// The format of the exact model, `k16v16`.
    pub fn exact_format() -> Format {
        Format::new(Codec::Float16, Codec::Float16).expect("the codec suits both sides")
    }

    /// The mode in which it runs `format`.
    pub fn mode_of(&self, format: &ModelFormat) -> Mode {
        if format.is_fused() || *self.model.device() == Device::flex() {
            self.mode
        } else {
            Mode::PreDequant
        }
    }

    fn cache(&self, format: &ModelFormat) -> Result<ModelCache, Error> {
        self.model.new_cache_with(format, self.mode_of(format))
    }

    /// `[tokens, vocab_size]`, from `[1, tokens, hidden_size]`.
    fn log_probabilities(&self, hidden: Tensor<3>) -> Tensor<2> {
        log_softmax(self.model.logits(hidden).cast(DType::F32).flatten(0, 1), 1)
    }

    /// Of the token that follows each row.
    fn picked(&self, log_probabilities: Tensor<2>, tokens: &[u32]) -> Result<Vec<f64>, Error> {
        download(log_probabilities.gather(1, self.model.tokens(&[tokens])?.transpose()))
    }
}

fn download(tensor: Tensor<2>) -> Result<Vec<f64>, Error> {
    let data =
        tensor.try_into_data().map_err(|error| Error::Device { reason: error.to_string() })?;
    let values: Vec<f64> = data.iter::<f64>().collect();
    if values.iter().all(|value| value.is_finite()) { Ok(values) } else { Err(Error::NotFinite) }
}

/// The likeliest token of each row.
fn likeliest(log_probabilities: Tensor<2>) -> Result<Vec<f64>, Error> {
    download(log_probabilities.argmax(1).cast(burn::tensor::FloatDType::F32))
}
