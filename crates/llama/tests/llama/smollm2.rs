//! The real model, which these tests download.

use crate::support::*;
use burn::tensor::{Device, FloatDType, Tensor};
use burn_turboquant::{KvPoolConfig, ModelFormat};
use serde::Deserialize;
use std::sync::LazyLock;
use turboquant_llama::{Checkpoint, Generator, Llama, Message, Sampling, Tokenizer};
use turboquant_testkit::{Outcome, Suite, register};

pub fn register(suite: &mut Suite) {
    register!(suite.test:
        smollm2_unquantized_gives_the_logits_of_transformers,
        smollm2_unquantized_gives_the_reply_of_transformers,
        smollm2_at_k4v4_is_within_a_kl_of_one_hundredth,
        smollm2_with_channels_rescaled_loses_no_more,
        smollm2_replies_to_a_shared_system_prompt_as_it_does_alone,
    );
}

#[derive(Deserialize)]
struct Expected {
    prompt: String,
    tokens: Vec<u32>,
    largest_logit_at_each_position: Vec<f32>,
    every_256th_last_logit: Vec<f32>,
    greedy_reply: String,
}

static CHECKPOINT: LazyLock<Checkpoint> =
    LazyLock::new(|| Checkpoint::open("HuggingFaceTB/SmolLM2-135M-Instruct").unwrap());
static MODEL: LazyLock<Llama> =
    LazyLock::new(|| Llama::load(&CHECKPOINT, FloatDType::F32, &Device::flex()).unwrap());

fn smollm2_unquantized_gives_the_logits_of_transformers() -> Outcome {
    let expected: Expected = read_json(reference("smollm2.json"));
    let tokens = Tokenizer::load(&CHECKPOINT)?.encode_chat(&[Message::user(expected.prompt)])?;
    assert_eq!(tokens, expected.tokens);

    let rows = logits(&MODEL, "k16v16", &tokens, &[tokens.len() - 2, 1, 1]);
    let largest = rows.iter().map(|row| row.iter().copied().fold(f32::MIN, f32::max));
    let given = largest.chain(rows[rows.len() - 1].iter().copied().step_by(256));
    let expected =
        [expected.largest_logit_at_each_position, expected.every_256th_last_logit].concat();
    assert_eq!(given.clone().count(), expected.len());
    for (index, (given, expected)) in given.zip(expected).enumerate() {
        // Logits reach 30, and the cache keeps 11 bits of each f32.
        assert!((given - expected).abs() < 5e-3, "logit {index} is {given}, expected {expected}");
    }
    Ok(())
}

fn smollm2_unquantized_gives_the_reply_of_transformers() -> Outcome {
    let expected: Expected = read_json(reference("smollm2.json"));
    let tokenizer = Tokenizer::load(&CHECKPOINT)?;
    let mut cache = MODEL.new_cache("k16v16".parse()?)?;
    let reply = Generator::new(&MODEL, &mut cache, expected.tokens, Sampling::greedy())
        .until(tokenizer.stop_tokens());
    assert_eq!(
        tokenizer.decode(&reply.take(24).collect::<Result<Vec<_>, _>>()?)?,
        expected.greedy_reply
    );
    Ok(())
}

fn smollm2_replies_to_a_shared_system_prompt_as_it_does_alone() -> Outcome {
    let tokens = Tokenizer::load(&CHECKPOINT)?.encode(include_str!("../reference/story.txt"))?;
    let layers = MODEL.cache_configs(&ModelFormat::default())?;
    let mut pool =
        KvPoolConfig::of_tokens(layers, 2048).with_max_sequences(5).init(MODEL.device())?;
    for (own, expected_hits) in [(300, 0), (400, 0), (500, 135)] {
        let prompt = [&tokens[..135], &tokens[own..own + 30]].concat();
        let resumed = pool.resume("", &prompt)?;
        assert_eq!(resumed.tokens, expected_hits);
        let given = MODEL.step(&mut pool, &[(resumed.sequence, &prompt[resumed.tokens..])])?;
        pool.retire(resumed.sequence, "", &prompt)?;
        let alone = logits(&MODEL, "k4v4", &prompt, &[prompt.len()]).pop().unwrap();
        let kl = kl(&alone, &given.into_data().try_to_vec::<f32>()?);
        assert!(kl < 1e-6, "{kl}");
    }
    Ok(())
}

/// Each position of a chunk reads the cache just as it would while decoding.
fn smollm2_at_k4v4_is_within_a_kl_of_one_hundredth() -> Outcome {
    const SCORED: usize = 192;
    let tokens = Tokenizer::load(&CHECKPOINT)?.encode(include_str!("../reference/story.txt"))?;
    let tokens = &tokens[..512 + SCORED];
    let scored = |format| logits(&MODEL, format, tokens, &[512, SCORED]).split_off(512);
    let exact = scored("k16v16");
    let mean_kl = |format| {
        exact.iter().zip(scored(format)).map(|(exact, other)| kl(exact, &other)).sum::<f64>()
            / SCORED as f64
    };
    let (default, smallest) = (mean_kl("k4v4"), mean_kl("k2.5v2"));
    println!("KL at positions 512 to 703: k4v4 {default:.4}, k2.5v2 {smallest:.4}");
    assert!(default < 0.01, "k4v4 has a KL of {default}");
    assert!(smallest > 3.0 * default, "fewer bits must show: {smallest} against {default}");
    Ok(())
}

/// Two RoPE pairs of every key times 32, and of every query over 32: the very same function.
fn smollm2_with_channels_rescaled_loses_no_more() -> Outcome {
    let tokens = Tokenizer::load(&CHECKPOINT)?.encode(include_str!("../reference/story.txt"))?;
    let run = |format: &str, gain: f32| {
        let gains: [f32; 64] =
            std::array::from_fn(|at| if [25, 30].contains(&(at % 32)) { gain } else { 1.0 });
        let gains = Tensor::<1>::from_data(gains, MODEL.device()).unsqueeze::<4>();
        let mut cache = MODEL.new_cache(format.parse().unwrap()).unwrap();
        let (start, tokens) =
            (Tensor::zeros([1], MODEL.device()), MODEL.tokens(&[&tokens[..448]]).unwrap());
        let hidden = MODEL.forward_with(tokens, start, |layer, inputs| {
            let (queries, keys) = (inputs.queries / gains.clone(), inputs.keys * gains.clone());
            Ok(cache.as_mut()[layer].forward(queries, keys, inputs.values)?)
        });
        MODEL.logits(hidden.unwrap().narrow(1, 128, 320)).into_data().try_to_vec::<f32>().unwrap()
    };
    let (exact, size) = (run("k16v16", 1.0), MODEL.config().vocab_size);
    let [plain, rescaled] = [1.0, 32.0].map(|gain| {
        let own = run("k4v4", gain);
        exact.chunks(size).zip(own.chunks(size)).map(|(exact, own)| kl(exact, own)).sum::<f64>()
    });
    assert!(rescaled < 1.3 * plain, "{rescaled} against {plain}");
    Ok(())
}
