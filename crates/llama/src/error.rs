use std::path::{Path, PathBuf};

/// Why a model could not be loaded or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the variants say what their fields are")]
pub enum Error {
    /// `model` is neither a folder nor on the Hub.
    #[error("`{model}` is not a folder, and {reason}")]
    NoSuchModel { model: String, reason: &'static str },
    /// The network, the Hub or the disk failed over `file` of `model`.
    #[error("cannot download {file} of {model}: {reason}")]
    Download { model: String, file: String, reason: String },
    /// The file at `path` is missing or malformed.
    #[error("{}: {reason}", path.display())]
    File { path: PathBuf, reason: String },
    /// The model, of the kind `name`, is of no family that this crate has.
    #[error(
        "the architecture {name} is not supported; gpt_neox, llama, mistral, qwen2, qwen3 and smollm3 are"
    )]
    Architecture { name: String },
    /// Nothing is known of the layers of the `model_type` `name`.
    #[error("the family `{name}` is not known, so neither is the shape of its cache")]
    Family { name: String },
    /// The model has `what`, and this crate or the device does not.
    #[error("{what} is not supported")]
    Unsupported { what: String },
    /// The chat template is malformed, or refuses the messages.
    #[error("the model's chat template failed: {reason}")]
    Template { reason: String },
    /// A text could not be encoded, or tokens decoded.
    #[error("the tokenizer failed: {reason}")]
    Tokenizer { reason: String },
    /// The input is empty.
    #[error("there are no tokens to run the model on")]
    NoTokens,
    /// Two rows have the lengths `first` and `other`.
    #[error("expected rows of tokens of one length, got {first} and {other}")]
    RaggedBatch { first: usize, other: usize },
    /// `what` is the `given` kind of tensor, and not the `expected`.
    #[error("expected {what} as {expected}, got {given}")]
    Tensor { what: &'static str, expected: String, given: String },
    /// `token` is not under the vocabulary's `size`.
    #[error("token {token} is outside the model's vocabulary of {size}")]
    Token { token: u32, size: usize },
    /// The `needed` tokens are more than the `available` context.
    #[error("{needed} tokens do not fit in the model's context of {available}")]
    Context { needed: usize, available: usize },
    /// The cache has the `given` layers, and the model the `expected`.
    #[error("the cache was made for a model of {given} layers, and this one has {expected}")]
    ForeignCache { expected: usize, given: usize },
    /// The `given` value of `setting` is not as `expected`.
    #[error("expected {setting} {expected}, got {given}")]
    Sampling { setting: &'static str, expected: &'static str, given: f32 },
    /// The model gave NaN or infinity.
    #[error("the model's logits are not finite; f16 may be too narrow for it")]
    NotFinite,
    /// The driver reported a fault.
    #[error("the device failed: {reason}")]
    Device { reason: String },
    /// The `given` tokens do not hold so many `windows` of `context`.
    #[error("{windows} windows of {context} tokens need more text: it has {given} tokens")]
    TextTooShort { windows: usize, context: usize, given: usize },
    /// The `given` bits per value are under the `least` that any format takes.
    #[error("expected a budget of at least {least:.2} bits per value at this context, got {given}")]
    BitBudget { least: f64, given: f64 },
    /// The `given` tokens are under the `least` that the needle and its question take.
    #[error("expected a haystack of at least {least} tokens, got {given}")]
    Haystack { least: usize, given: usize },
    /// A conversation's `needed` tokens are more than the pool's `available`.
    #[error("a conversation needs room for {needed} tokens, and the pool has {available}")]
    Conversation { needed: usize, available: usize },
    /// A workload's sizes are out of range.
    #[error("the workload is out of range: {reason}")]
    Workload { reason: &'static str },
    /// The weights' `needed` bytes could not be allocated.
    #[error("the model's weights take {needed} bytes, which is more than this machine's memory")]
    OutOfMemory { needed: usize },
    /// The format is not for this model.
    #[error(transparent)]
    Format(#[from] burn_turboquant::FormatError),
    /// The cache refused a call.
    #[error(transparent)]
    Cache(#[from] burn_turboquant::Error),
}

impl Error {
    pub(crate) fn file(path: &Path, reason: impl ToString) -> Self {
        Self::File { path: path.to_owned(), reason: reason.to_string() }
    }

    /// Whether the caller's input is at fault, and not the network or the device.
    pub fn is_bad_input(&self) -> bool {
        !matches!(
            self,
            Self::Download { .. }
                | Self::NotFinite
                | Self::Device { .. }
                | Self::Cache(burn_turboquant::Error::DeviceFailed { .. })
        )
    }
}
