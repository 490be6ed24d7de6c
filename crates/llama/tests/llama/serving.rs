//! The model over a shared pool, and over a padded batch.

use crate::support::*;
use burn::tensor::{DType, Device, FloatDType, Int, Tensor};
use burn_turboquant::{KvPool, KvPoolConfig, ModelFormat};
use serde_json::json;
use turboquant_llama::{AttentionInputs, Checkpoint, Error, Llama};
use turboquant_testkit::{Outcome, Suite, register};
use turboquant_verify::{Tolerance, compare_vectors};

/// Four roundings to 8 bits, where a weight and each step of a block add one.
const BF16_ERROR: f64 = 4.0 / 256.0;

type Test = fn(&Device) -> Outcome;

pub fn register(suite: &mut Suite) {
    let tests: [(_, Test); _] = [
        ("a_ragged_step_gives_each_sequences_logits", a_ragged_step),
        ("graphs_give_the_logits_of_each_sequence_alone", steps_under_graphs),
        ("a_padded_batch_gives_each_sequences_logits", a_padded_batch),
    ];
    for (name, test) in tests {
        suite.test(format!("cpu::{name}"), move || test(&Device::flex()));
        suite.alone_on_each_gpu(name, move |gpu| test(&Device::new(gpu.device.clone())));
    }
    for gpu in suite.gpus() {
        let (name, device) = (
            format!("{}::bf16_steps_of_any_size_match_the_cpu", gpu.label()),
            Device::new(gpu.device),
        );
        if device.supports_dtype(FloatDType::BF16) && gpu.capabilities.register_mma {
            suite.alone(&name, move || bf16_steps(&device));
        } else {
            suite.ignore(name, "the device has no tensor cores for bf16");
        }
    }
    register!(suite.test: tensors_that_do_not_suit_the_model_are_refused);
}

fn text(seed: u32, length: u32) -> Vec<u32> {
    (0..length).map(|position| (position * position + seed * position) % 47).collect()
}

fn model_on(device: &Device) -> Result<Llama, Error> {
    Llama::load(&Checkpoint::from_folder(reference("smollm3"))?, FloatDType::F32, device)
}

fn pool_of(model: &Llama, sequences: usize) -> KvPool {
    let layers = model.cache_configs(&"k16v16".parse::<ModelFormat>().unwrap()).unwrap();
    let config = KvPoolConfig::of_tokens(layers, 256 * sequences).with_dtype(model.dtype());
    config.with_max_sequences(sequences).init(model.device()).unwrap()
}

/// The logits after each of the tokens, on the CPU.
fn alone(tokens: &[u32]) -> Vec<Vec<f32>> {
    logits(&model_on(&Device::flex()).unwrap(), "k16v16", tokens, &[tokens.len()])
}

fn host<const D: usize>(logits: Tensor<D>) -> Vec<f32> {
    logits.into_data().convert_dtype(DType::F32).try_to_vec().unwrap()
}

#[track_caller]
fn assert_close<const D: usize>(given: Tensor<D>, expected: &[Vec<f32>]) {
    // Tensor cores round the operands of an f32 product to 11 bits.
    let bound = if given.device() == Device::flex() { 1e-3 } else { Tolerance::Half.bound() };
    compare_vectors(&host(given), &expected.concat(), bound).unwrap();
}

fn a_ragged_step(device: &Device) -> Outcome {
    let (model, tokens) = (model_on(device)?, text(0, 100));
    let (mut pool, expected) = (pool_of(&model, 2), alone(&tokens));
    let (first, second) = (pool.open()?, pool.open()?);
    model.step(&mut pool, &[(first, &tokens[..95])])?;
    let last = model.step(&mut pool, &[(first, &tokens[95..96]), (second, &tokens[..60])])?;
    assert_close(last, &[&expected[95..96], &expected[59..60]].concat());
    let all = model.step_all(&mut pool, &[(second, &tokens[60..63]), (first, &tokens[96..])])?;
    assert_close(all, &[&expected[60..63], &expected[96..]].concat());
    Ok(())
}

fn steps_under_graphs(device: &Device) -> Outcome {
    let model = model_on(device)?;
    let (mut pool, mut stepper) = (pool_of(&model, 3), model.stepper());
    let texts = [0, 1, 2].map(|seed| text(seed, 140));
    let expected = texts.each_ref().map(|tokens| alone(tokens));
    let sequences = [pool.open()?, pool.open()?, pool.open()?];
    for counts in [[125, 30, 0], [1, 1, 0], [1, 1, 1], [0, 1, 1], [3, 0, 4], [1, 1, 1], [4, 2, 1]] {
        let (mut parts, mut wanted) = (Vec::new(), Vec::new());
        for (index, count) in counts.into_iter().enumerate().filter(|&(_, count)| count > 0) {
            let length = pool.len(sequences[index])?;
            parts.push((sequences[index], &texts[index][length..length + count]));
            wanted.extend_from_slice(&expected[index][length..length + count]);
        }
        assert_close(stepper.step_all(&mut pool, &parts)?, &wanted);
    }
    assert_eq!(stepper.graphs(), if *device == Device::flex() { 0 } else { 2 });
    Ok(())
}

fn a_padded_batch(device: &Device) -> Outcome {
    let (model, long, short) = (model_on(device)?, text(0, 100), text(1, 35));
    let mut cache = model.new_cache("k16v16".parse()?)?;
    cache.set_left_padding(&[0, 65])?;
    let tokens = model.tokens(&[&long, &[vec![3; 65], short.clone()].concat()])?;
    let mut run = |start, count| model.forward(tokens.clone().narrow(1, start, count), &mut cache);
    let given = model.logits(Tensor::cat(vec![run(0, 99)?, run(99, 1)?], 1));
    assert_close(given.clone().narrow(0, 0, 1), &alone(&long));
    assert_close(given.narrow(0, 1, 1).narrow(1, 65, 35), &alone(&short));
    Ok(())
}

/// With the `cuda` feature the products, norms, RoPE and gates are kernels of our own: one up to 64 rows, and one past that.
fn bf16_steps(gpu: &Device) -> Outcome {
    for (family, hidden) in [("llama", 2112), ("qwen2", 192), ("qwen3", 192)] {
        let shape = json!({"hidden_size": hidden, "intermediate_size": 320, "num_attention_heads": 4, "head_dim": 64, "vocab_size": 192});
        let checkpoint = Checkpoint::from_folder(edited(family, shape).path())?;
        let seeded = |dtype, device| Llama::seeded(checkpoint.config(), 1, dtype, device);
        let (model, tokens) = (seeded(FloatDType::BF16, gpu)?, text(3, 195));
        let exact =
            logits(&seeded(FloatDType::F32, &Device::flex())?, "k16v16", &tokens, &[195]).concat();
        for chunks in [&[195][..], &[64, 1, 5, 13, 30, 7, 75]] {
            let error = compare_vectors(
                &logits(&model, "k16v16", &tokens, chunks).concat(),
                &exact,
                BF16_ERROR,
            )?;
            println!("{family}, chunks of {chunks:?}: {error:.4}");
        }

        let (mut pool, mut stepper) = (pool_of(&model, 1), model.stepper());
        let sequence = pool.open()?;
        let steps = tokens
            .chunks(15)
            .map(|chunk| stepper.step_all(&mut pool, &[(sequence, chunk)]).map(host));
        compare_vectors(&steps.collect::<Result<Vec<_>, _>>()?.concat(), &exact, BF16_ERROR)?;
        assert_eq!(stepper.graphs(), 1);
    }
    Ok(())
}

fn tensors_that_do_not_suit_the_model_are_refused() -> Outcome {
    let (device, model) = (Device::flex(), model_on(&Device::flex())?);
    let tokens = model.tokens(&[[1, 2, 3], [1, 2, 3]])?;
    let at = |positions: &[i32]| Tensor::<1, Int>::from_data(positions, &device);
    let run = |positions| {
        model.forward_with(tokens.clone(), at(positions), |_, AttentionInputs { queries, .. }| {
            Ok(queries)
        })
    };
    let each = [run(&[5])?.narrow(0, 0, 1), run(&[40])?.narrow(0, 0, 1)].map(host);
    assert_ne!(each[0], each[1]);
    assert_close(run(&[5, 40])?, &each);

    assert!(matches!(run(&[1, 2, 3]), Err(Error::Tensor { what: "the positions", .. })));
    let too_few_heads = model.forward_with(tokens.clone(), at(&[0]), |_, inputs| Ok(inputs.keys));
    assert!(matches!(too_few_heads, Err(Error::Tensor { what: "attention's output", .. })));
    Ok(())
}
