//! Llama-family models in plain burn, on a [`QuantizedKv`](burn_turboquant::QuantizedKv) per layer.
//!
//! It loads Hugging Face checkpoints of the types `llama`, `mistral`, `qwen2`, `qwen3` and
//! `smollm3`, and also `gpt_neox`, which Pythia is.
//!
//! ```no_run
//! use burn::tensor::{Device, FloatDType};
//! use burn_turboquant::Format;
//! use turboquant_llama::{Checkpoint, Generator, Llama, Message, Sampling, Tokenizer};
//!
//! let checkpoint = Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let model = Llama::load(&checkpoint, FloatDType::F32, &Device::flex())?;
//! let tokenizer = Tokenizer::load(&checkpoint)?;
//!
//! let prompt = tokenizer.encode_chat(&[Message::user("Name three rivers.")])?;
//! let mut cache = model.new_cache(Format::default())?;
//! let reply = Generator::new(&model, &mut cache, prompt, Sampling::greedy())
//!     .until(tokenizer.stop_tokens())
//!     .take(100)
//!     .collect::<Result<Vec<u32>, _>>()?;
//! println!("{}", tokenizer.decode(&reply)?);
//! # Ok::<(), turboquant_llama::Error>(())
//! ```

mod cache;
mod checkpoint;
mod error;
mod generate;
mod model;
pub mod quality;
pub mod replay;
mod sampling;
mod tokenizer;

pub use cache::{AttentionInputs, ModelCache};
pub use checkpoint::Checkpoint;
pub use checkpoint::cache_shape::{CacheShape, LayerShape};
pub use checkpoint::config::{LlamaConfig, ModelShape};
pub use error::Error;
pub use generate::{Acceptance, Generator, GraphGenerator};
pub use model::{Llama, Stepper};
pub use sampling::Sampling;
pub use tokenizer::{Message, TextStream, Tokenizer};
