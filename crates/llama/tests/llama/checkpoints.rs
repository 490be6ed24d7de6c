//! Folders as people have them, and ones that must be refused.

use crate::architectures::matches_transformers;
use crate::support::*;
use serde_json::json;
use std::fs;
use turboquant_llama::{Checkpoint, Error};
use turboquant_testkit::{Outcome, Suite, register};

pub fn register(suite: &mut Suite) {
    register!(suite.test:
        a_bad_config_is_refused_with_its_cause,
        bad_weights_are_refused_with_their_file,
        a_config_loads_however_it_was_saved,
        a_field_left_out_has_its_familys_default,
        a_head_of_its_own_is_not_tied,
        a_fingerprint_follows_the_content_alone,
        a_path_that_is_no_folder_is_not_sent_to_the_hub,
    );
}

fn refusal(folder: &tempfile::TempDir) -> String {
    load(folder.path()).err().expect("the folder is refused").to_string()
}

fn a_bad_config_is_refused_with_its_cause() -> Outcome {
    let cases = [
        (
            json!({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "hidden_size": null}),
            "the architecture GPT2LMHeadModel (`gpt2`) is not supported",
        ),
        (json!({"hidden_act": "gelu"}), "the activation `gelu` is not supported"),
        (json!({"quantization_config": {"bits": 4}}), "quantized weights"),
        (json!({"partial_rotary_factor": 0.5}), "`partial_rotary_factor` of 0.5"),
        (json!({"rope_parameters": {"rope_type": "longrope"}}), "RoPE scaling of type `longrope`"),
        (
            json!({"rope_parameters": {"rope_type": "linear"}}),
            "`linear` RoPE scaling needs `factor`",
        ),
        (json!({"rope_parameters": {"rope_theta": 0}}), "not positive and finite"),
        (json!({"num_attention_heads": 0}), "expected `num_attention_heads` from 1"),
        (json!({"num_key_value_heads": 3}), "4 query heads do not divide among 3 KV heads"),
        (json!({"head_dim": 15}), "expected an even head dim"),
        (
            json!({"vocab_size": "48"}),
            "config.json: invalid type: string \"48\", expected usize at line",
        ),
        (json!({"hidden_size": 32}), "`model.embed_tokens.weight` of shape [48, 32], got [48, 16]"),
        (
            json!({"num_hidden_layers": 3, "layer_types": null}),
            "its weights have no `model.layers.2.",
        ),
    ];
    for (changes, cause) in cases {
        let message = refusal(&edited("qwen3", changes));
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}

fn bad_weights_are_refused_with_their_file() -> Outcome {
    let folder = edited("qwen3", json!({}));
    let weights = folder.path().join("model.safetensors");
    let bytes = fs::read(&weights)?;
    for length in [bytes.len() - 1, 5, 0] {
        fs::write(&weights, &bytes[..length])?;
        assert!(refusal(&folder).contains("model.safetensors: it is not a whole safetensors file"));
    }
    fs::remove_file(weights)?;
    assert!(refusal(&folder).contains("weights must be safetensors"));

    let index = folder.path().join("model.safetensors.index.json");
    fs::write(&index, json!({"weight_map": {"a": "absent.safetensors"}}).to_string())?;
    assert!(refusal(&folder).contains("absent.safetensors: "));
    fs::write(&index, json!({"weight_map": {"a": "../outside.safetensors"}}).to_string())?;
    assert!(refusal(&folder).contains("is not a file of the same folder"));
    Ok(())
}

fn a_config_loads_however_it_was_saved() -> Outcome {
    let folder = edited("llama", json!({}));
    let path = folder.path().join("config.json");
    let text = format!("\u{feff}{}", fs::read_to_string(&path)?.replace('\n', "\r\n"));
    let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    for bytes in [text.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        fs::write(&path, bytes)?;
        matches_transformers("llama", folder.path())?;
    }
    Ok(())
}

fn a_field_left_out_has_its_familys_default() -> Outcome {
    let folder = edited("smollm3", json!({}));
    let path = folder.path().join("config.json");
    let mut config: serde_json::Map<_, _> = read_json(path.clone());
    config.retain(|name, _| {
        !["tie_word_embeddings", "rope_parameters", "layer_types"].contains(&&**name)
    });
    fs::write(path, json!(config).to_string())?;
    matches_transformers("smollm3", folder.path())
}

fn a_head_of_its_own_is_not_tied() -> Outcome {
    matches_transformers("mistral", edited("mistral", json!({"tie_word_embeddings": true})).path())
}

fn a_fingerprint_follows_the_content_alone() -> Outcome {
    let of = |folder: &tempfile::TempDir| {
        Checkpoint::from_folder(folder.path()).unwrap().fingerprint().unwrap()
    };
    let (folder, first) =
        (edited("llama", json!({"transformers_version": "6"})), of(&edited("llama", json!({}))));
    assert_eq!(of(&folder), first);
    assert_ne!(of(&edited("llama", json!({"rms_norm_eps": 0.1}))), first);
    let shard = folder.path().join("model-00002-of-00003.safetensors");
    let mut bytes = fs::read(&shard)?;
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(shard, bytes)?;
    assert_ne!(of(&folder), first);
    Ok(())
}

fn a_path_that_is_no_folder_is_not_sent_to_the_hub() -> Outcome {
    for model in ["./absent", "/absent/model", "a/b/c", "", "Cargo.toml"] {
        let error = Checkpoint::open(model).unwrap_err();
        assert!(
            matches!(error, Error::NoSuchModel { reason, .. } if reason.contains("not a model id")),
            "{error}"
        );
    }
    Ok(())
}
