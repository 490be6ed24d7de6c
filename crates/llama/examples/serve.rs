//! Serves several chats at once from one pool: continuous batching, under graphs.
//!
//! ```sh
//! cargo run --release --example serve                          # on the CPU
//! cargo xtask run --features cuda --example serve -- cuda      # on an NVIDIA GPU
//! ```
//!
//! Each request is then run again alone, to show that a batch changes no reply.

use burn::tensor::{Device, FloatDType};
use burn_turboquant::{KvPool, KvPoolConfig, ModelFormat, SequenceId};
use std::collections::VecDeque;
use std::error::Error;
use std::time::Instant;
use turboquant_kernels::Gpu;
use turboquant_llama::{Checkpoint, Llama, Message, Stepper, Tokenizer};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const QUESTIONS: [&str; 8] = [
    "Why is the sky blue?",
    "Name three rivers.",
    "What is the capital of France?",
    "Write a line about autumn.",
    "How do bees make honey?",
    "What is a prime number?",
    "Give me a name for a cat.",
    "Explain rain to a child.",
];
const MAX_BATCH: usize = 6;
const MAX_REPLY: usize = 64;

struct Running {
    request: usize,
    sequence: SequenceId,
    /// The prompt at first, and then the last token of the reply.
    pending: Vec<u32>,
}

fn main() -> Result<(), Box<dyn Error>> {
    let (device, dtype) = match std::env::args().nth(1) {
        Some(name) => {
            let device = Device::new(Gpu::named(&name)?.device);
            let has_bf16 = device.supports_dtype(FloatDType::BF16);
            (device, if has_bf16 { FloatDType::BF16 } else { FloatDType::F32 })
        }
        None => (Device::flex(), FloatDType::F32),
    };
    let checkpoint = Checkpoint::open(MODEL)?;
    let (model, tokenizer) =
        (Llama::load(&checkpoint, dtype, &device)?, Tokenizer::load(&checkpoint)?);
    let layers = model.cache_configs(&ModelFormat::default())?;
    let mut pool =
        KvPoolConfig::of_bytes(layers, 256 << 20).with_dtype(model.dtype()).init(&device)?;
    let mut stepper = model.stepper();

    let prompt = |question: &&str| tokenizer.encode_chat(&[Message::user(*question)]);
    let prompts = QUESTIONS.iter().map(prompt).collect::<Result<Vec<_>, _>>()?;
    let replies = serve(&mut stepper, &mut pool, &prompts, tokenizer.stop_tokens(), MAX_BATCH)?;
    for (question, reply) in QUESTIONS.iter().zip(&replies) {
        println!("> {question}\n{}\n", tokenizer.decode(reply)?);
    }

    let start = Instant::now();
    let alone = serve(&mut stepper, &mut pool, &prompts, tokenizer.stop_tokens(), 1)?;
    let rate = alone.concat().len() as f64 / start.elapsed().as_secs_f64();
    let same = replies.iter().zip(&alone).filter(|(batched, alone)| batched == alone).count();
    println!(
        "{same} of {} replies are the same alone, at {rate:.0} tokens/s, with {} graphs",
        replies.len(),
        stepper.graphs()
    );
    Ok(device.sync()?)
}

/// The greedy reply to each prompt, with up to `batch` of them running at a time.
fn serve(
    stepper: &mut Stepper,
    pool: &mut KvPool,
    prompts: &[Vec<u32>],
    stop_tokens: &[u32],
    batch: usize,
) -> Result<Vec<Vec<u32>>, Box<dyn Error>> {
    let mut waiting: VecDeque<usize> = (0..prompts.len()).collect();
    let (mut running, mut replies) = (Vec::<Running>::new(), vec![Vec::new(); prompts.len()]);
    while !waiting.is_empty() || !running.is_empty() {
        // One prompt joins at a time, so that no reply waits long for its next token.
        if running.len() < batch
            && let Some(request) = waiting.pop_front()
        {
            running.push(Running {
                request,
                sequence: pool.open()?,
                pending: prompts[request].clone(),
            });
        }
        let parts: Vec<_> = running.iter().map(|own| (own.sequence, &own.pending[..])).collect();
        let best = stepper.step(pool, &parts)?.argmax(1).try_into_data()?;

        for (own, token) in std::mem::take(&mut running).into_iter().zip(best.iter::<u32>()) {
            let (reply, is_stop) = (&mut replies[own.request], stop_tokens.contains(&token));
            reply.extend((!is_stop).then_some(token));
            if is_stop || reply.len() == MAX_REPLY {
                pool.close(own.sequence)?;
            } else {
                running.push(Running { pending: vec![token], ..own });
            }
        }
    }
    Ok(replies)
}
