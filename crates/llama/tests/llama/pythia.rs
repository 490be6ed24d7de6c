//! A real model whose queries and keys have huge means. These tests download it.

use crate::support::*;
use burn::tensor::{Device, FloatDType};
use burn_turboquant::{Mode, ModelFormat};
use serde::Deserialize;
use std::sync::LazyLock;
use turboquant_llama::quality::{Evaluator, Windows};
use turboquant_llama::{Checkpoint, Llama, Tokenizer};
use turboquant_testkit::{Outcome, Suite, register};

pub fn register(suite: &mut Suite) {
    register!(suite.test:
        pythia_unquantized_gives_the_predictions_of_transformers,
        pythia_at_k4v4_is_close_on_text_and_on_recall,
    );
}

static CHECKPOINT: LazyLock<Checkpoint> =
    LazyLock::new(|| Checkpoint::open("EleutherAI/pythia-160m").unwrap());
static MODEL: LazyLock<Llama> =
    LazyLock::new(|| Llama::load(&CHECKPOINT, FloatDType::F32, &Device::flex()).unwrap());

fn story() -> Vec<u32> {
    Tokenizer::load(&CHECKPOINT).unwrap().encode(include_str!("../reference/story.txt")).unwrap()
}

fn pythia_unquantized_gives_the_predictions_of_transformers() -> Outcome {
    #[derive(Deserialize)]
    struct Expected {
        tokens: Vec<u32>,
        log_probabilities: Vec<f64>,
    }
    let expected: Expected = read_json(reference("pythia.json"));
    assert_eq!(story()[..48], expected.tokens);
    // This window holds every token as it was given.
    let rows = logits(&MODEL, "k16v16+window=64", &expected.tokens, &[46, 1, 1]);
    for (position, wanted) in expected.log_probabilities.into_iter().enumerate() {
        let given = log_softmax(&rows[position])[expected.tokens[position + 1] as usize];
        // Its attention logits reach tens of thousands, where f32 has steps of 0.004.
        assert!((given - wanted).abs() < 0.02, "position {position}: {given}, expected {wanted}");
    }
    Ok(())
}

fn pythia_at_k4v4_is_close_on_text_and_on_recall() -> Outcome {
    let (tokens, formats) =
        (story(), [ModelFormat::default(), "turbo4+sinks=4+window=16+offsets=on".parse()?]);
    let windows = Windows::spread(&tokens, 512, 1)?;
    for windows in [windows.for_recall(), windows] {
        let scores = Evaluator::new(&MODEL, Mode::Packed).on_text(&windows, &formats, || ())?;
        let [protected, unprotected] = [1, 2].map(|index| scores[index].kl.mean);
        println!("KL: k4v4 {protected:.4}, and {unprotected:.4} with offsets alone");
        assert!(protected < 0.05 && unprotected > 10.0 * protected, "{protected}, {unprotected}");
    }
    Ok(())
}
