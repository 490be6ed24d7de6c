//! Each architecture against Transformers, and each GPU against the CPU.

use crate::support::*;
use burn::tensor::{Device, FloatDType};
use serde::Deserialize;
use serde_json::json;
use std::path::Path;
use turboquant_llama::{Checkpoint, Llama};
use turboquant_testkit::{Outcome, Suite, register};
use turboquant_verify::{Tolerance, compare_vectors, relative_error};

pub fn register(suite: &mut Suite) {
    for family in ["gpt_neox", "llama", "mistral", "qwen2", "qwen3", "smollm3"] {
        suite.test(format!("{family}_gives_the_logits_of_transformers"), || {
            matches_transformers(family, &reference(family))
        });
    }
    register!(suite.test: rope_settings_are_read_in_their_older_form, gpt_neox_can_be_sequential);
    suite.on_each_gpu("a_seeded_model_gives_the_logits_of_the_cpu", |gpu| {
        seeded_model_matches_the_cpu(&Device::new(gpu.device.clone()))
    });
}

#[derive(Deserialize)]
struct Expected {
    tokens: Vec<u32>,
    last_logits: Vec<f32>,
}

pub fn matches_transformers(family: &str, folder: &Path) -> Outcome {
    gives_logits(folder, read_json(reference(family).join("expected.json")))
}

fn gives_logits(folder: &Path, expected: Expected) -> Outcome {
    let rows = logits(&load(folder)?, "k16v16", &expected.tokens, &[60, 39, 1]);
    // The cache keeps 11 bits of each f32.
    compare_vectors(&rows[99], &expected.last_logits, 1e-3)?;
    Ok(())
}

fn rope_settings_are_read_in_their_older_form() -> Outcome {
    let scaling = json!({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64});
    let folder = edited(
        "qwen2",
        json!({"rope_parameters": null, "rope_theta": 500, "rope_scaling": scaling}),
    );
    matches_transformers("qwen2", folder.path())?;
    let older = json!({"rope_parameters": null, "rotary_emb_base": 500, "rotary_pct": 0.5, "attention_bias": null});
    matches_transformers("gpt_neox", edited("gpt_neox", older).path())
}

fn gpt_neox_can_be_sequential() -> Outcome {
    let folder =
        edited("gpt_neox", json!({"use_parallel_residual": false, "hidden_act": "gelu_new"}));
    gives_logits(folder.path(), read_json(reference("gpt_neox/sequential.json")))
}

/// On a GPU, the widest layer is multiplied in two slices.
fn seeded_model_matches_the_cpu(gpu: &Device) -> Outcome {
    let shape = json!({"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 6, "head_dim": 64, "vocab_size": 512});
    let checkpoint = Checkpoint::from_folder(edited("qwen3", shape).path())?;
    let tokens: Vec<u32> = (0..200).map(|position| position * position % 509).collect();
    let seeded = |dtype, device| Llama::seeded(checkpoint.config(), 1, dtype, device);
    let cpu = Device::flex();
    let (on_cpu, on_gpu) = (seeded(FloatDType::F32, &cpu)?, seeded(FloatDType::F32, gpu)?);
    let whole = |model, format| logits(model, format, &tokens, &[197, 1, 1, 1]).concat();
    // Tensor cores round the operands of an f32 product to 11 bits.
    let bound = Tolerance::Half.bound();
    let exact = whole(&on_cpu, "k16v16");
    let unquantized = compare_vectors(&whole(&on_gpu, "k16v16"), &exact, bound)?;

    // That rounding would move some pairs to another point, so here both start from the same bytes.
    let mut cache = on_cpu.new_cache("k4v4".parse()?)?;
    logits_after(&on_cpu, &mut cache, &tokens[..184], &[184]);
    let steps =
        |model, cache: &mut _| logits_after(model, cache, &tokens[184..], &[1, 1, 4, 10]).concat();
    let quantized = compare_vectors(
        &steps(&on_gpu, &mut cache.to_device(gpu)?),
        &steps(&on_cpu, &mut cache),
        bound,
    )?;

    // With its own bytes, a GPU loses what the CPU does.
    let loss = relative_error(&whole(&on_cpu, "k4v4"), &exact);
    let own_loss = compare_vectors(&whole(&on_gpu, "k4v4"), &exact, 1.1 * loss)?;
    println!(
        "from the CPU: k16v16 {unquantized:.1e}, k4v4 {quantized:.1e}; loss {own_loss:.3} against {loss:.3}"
    );
    if gpu.supports_dtype(FloatDType::BF16) {
        compare_vectors(&whole(&seeded(FloatDType::BF16, gpu)?, "k4v4"), &exact, 1.1 * loss)?;
    }
    Ok(())
}
