use std::path::{Path, PathBuf};

/// Why a model could not be loaded or run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum Error {
    #[error("`{model}` is not a folder, and {reason}")]
    NoSuchModel { model: String, reason: &'static str },
    #[error("cannot download {file} of {model}: {reason}")]
    Download { model: String, file: String, reason: String },
    #[error("{}: {reason}", path.display())]
    File { path: PathBuf, reason: String },
    #[error(
        "the architecture {name} is not supported; llama, mistral, qwen2, qwen3 and smollm3 are"
    )]
    Architecture { name: String },
    #[error("{what} is not supported")]
    Unsupported { what: String },
    #[error("the model's chat template failed: {reason}")]
    Template { reason: String },
    #[error("the tokenizer failed: {reason}")]
    Tokenizer { reason: String },
    #[error("there are no tokens to run the model on")]
    NoTokens,
    #[error("expected rows of tokens of one length, got {first} and {other}")]
    RaggedBatch { first: usize, other: usize },
    #[error("token {token} is outside the model's vocabulary of {size}")]
    Token { token: u32, size: usize },
    #[error("{needed} tokens do not fit in the model's context of {available}")]
    Context { needed: usize, available: usize },
    #[error("the cache was made for a model of {given} layers, and this one has {expected}")]
    ForeignCache { expected: usize, given: usize },
    #[error("expected {setting} {expected}, got {given}")]
    Sampling { setting: &'static str, expected: &'static str, given: f32 },
    #[error("the model's logits are not finite; f16 may be too narrow for it")]
    NotFinite,
    #[error("the device failed: {reason}")]
    Device { reason: String },
    #[error("{windows} windows of {context} tokens need more text: it has {given} tokens")]
    TextTooShort { windows: usize, context: usize, given: usize },
    #[error("expected a budget of at least {least:.2} bits per value at this context, got {given}")]
    BitBudget { least: f64, given: f64 },
    #[error("expected a haystack of at least {least} tokens, got {given}")]
    Haystack { least: usize, given: usize },
    #[error("a conversation needs room for {needed} tokens, and the pool has {available}")]
    Conversation { needed: usize, available: usize },
    #[error(transparent)]
    Format(#[from] burn_turboquant::FormatError),
    #[error(transparent)]
    Cache(#[from] burn_turboquant::Error),
}

impl Error {
    pub(crate) fn file(path: &Path, reason: impl ToString) -> Self {
        Self::File { path: path.to_owned(), reason: reason.to_string() }
    }

    /// Whether the caller's input is at fault, and not the network or the device.
    pub fn is_bad_input(&self) -> bool {
        !matches!(self, Self::Download { .. } | Self::NotFinite | Self::Device { .. })
    }
}
