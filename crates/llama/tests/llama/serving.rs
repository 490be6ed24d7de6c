//! The model over a shared pool.

use crate::support::*;
use burn::tensor::{Device, FloatDType};
use burn_turboquant::{KvPoolConfig, ModelFormat};
use turboquant_core::verify::{Tolerance, compare_vectors};
use turboquant_llama::{Checkpoint, Llama};
use turboquant_testkit::{Outcome, Suite};

pub fn register(suite: &mut Suite) {
    suite.test("cpu::a_ragged_step_gives_each_sequences_logits", || a_ragged_step(&Device::flex()));
    suite.on_each_gpu("a_ragged_step_gives_each_sequences_logits", |gpu| {
        a_ragged_step(&Device::new(gpu.device.clone()))
    });
}

fn a_ragged_step(device: &Device) -> Outcome {
    let checkpoint = Checkpoint::from_folder(reference("smollm3"))?;
    let model = Llama::load(&checkpoint, FloatDType::F32, device)?;
    let layers = model.cache_configs(&"k16v16".parse::<ModelFormat>()?)?;
    let mut pool = KvPoolConfig::of_tokens(layers, 1024).with_max_sequences(2).init(device)?;
    let (first, second) = (pool.open()?, pool.open()?);
    let tokens: Vec<u32> = (0..100).map(|position| position * position % 47).collect();
    model.step(&mut pool, &[(first, &tokens[..99])])?;
    let given = model.step(&mut pool, &[(first, &tokens[99..]), (second, &tokens[..60])])?;

    let alone = logits(&load(checkpoint.folder())?, "k16v16", &tokens, &[100]);
    let expected = [&alone[99][..], &alone[59]].concat();
    // Tensor cores round the operands of an f32 product to 11 bits.
    let bound = if *device == Device::flex() { 1e-3 } else { Tolerance::Half.bound() };
    compare_vectors(given.into_data().as_slice::<f32>().unwrap(), &expected, bound)?;
    Ok(())
}
