//! The caches of the families that `plan` and `tune` know. The expected layers are Transformers' own.

use serde_json::{Value, json};
use tempfile::TempDir;
use turboquant_core::{Format, HeadShape, Layout, Precision};
use turboquant_llama::{CacheShape, Checkpoint, Error};
use turboquant_testkit::{Outcome, Suite, register};

pub fn register(suite: &mut Suite) {
    register!(suite.test:
        each_family_has_its_own_rules,
        an_unknown_family_or_layer_is_refused_by_name,
        a_sliding_window_is_given_all_the_pages_that_it_can_span,
    );
}

fn shape(config: impl ToString) -> Result<CacheShape, Error> {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Checkpoint::open_cache_shape(folder.path().to_str().unwrap())
}

/// Such as `2 of 8x128/4096`: how many layers have those KV heads, dim and window.
fn summary(config: &Value) -> String {
    let mut kinds = std::collections::BTreeMap::<_, usize>::new();
    for layer in shape(config).unwrap().layers {
        *kinds.entry((layer.window, layer.kv_heads, layer.head_dim)).or_default() += 1;
    }
    let text = |((window, heads, dim), count): ((Option<usize>, _, _), _)| {
        format!(
            "{count} of {heads}x{dim}{}",
            window.map_or(String::new(), |size| format!("/{size}"))
        )
    };
    kinds.into_iter().map(text).collect::<Vec<_>>().join(", ")
}

fn each_family_has_its_own_rules() -> Outcome {
    let cases = [
        ("falcon", json!({}), "32 of 1x64"),
        ("falcon", json!({"new_decoder_architecture": true, "num_kv_heads": 8}), "32 of 8x64"),
        ("falcon", json!({"multi_query": false}), "32 of 71x64"),
        (
            "gpt2",
            json!({"n_layer": 3, "num_hidden_layers": 3, "n_embd": 96, "n_head": 2}),
            "3 of 2x48",
        ),
        (
            "bloom",
            json!({"n_layer": 24, "n_embed": 1024, "num_attention_heads": 16}),
            "24 of 16x64",
        ),
        (
            "chatglm",
            json!({"num_layers": 40, "multi_query_attention": true, "multi_query_group_num": 2}),
            "40 of 2x128",
        ),
        ("glm4", json!({}), "40 of 2x128"),
        ("llama", json!({"sliding_window": 9}), "32 of 32x128"),
        ("mistral", json!({}), "32 of 8x128/4096"),
        ("mistral", json!({"sliding_window": null, "num_key_value_heads": null}), "32 of 32x128"),
        ("qwen2", json!({"sliding_window": 9}), "32 of 32x128"),
        ("qwen2", json!({"use_sliding_window": true}), "28 of 32x128, 4 of 32x128/4096"),
        (
            "smollm3",
            json!({"use_sliding_window": true, "sliding_window": 9}),
            "27 of 4x128, 9 of 4x128/9",
        ),
        ("gemma2", json!({}), "13 of 4x256, 13 of 4x256/4096"),
        (
            "gemma3",
            json!({"text_config": {"num_hidden_layers": 34, "sliding_window": 1024}}),
            "5 of 4x256, 29 of 4x256/1024",
        ),
        ("gemma3n_text", json!({}), "4 of 2x256, 16 of 2x256/512"),
        ("gemma4_text", json!({}), "5 of 4x512, 25 of 4x256/512"),
        (
            "gemma4_text",
            json!({"per_layer_config": {"05": {"num_key_value_heads": 1}}}),
            "1 of 1x256, 4 of 4x256, 25 of 4x256/512",
        ),
        ("gpt_oss", json!({}), "18 of 8x64, 18 of 8x64/128"),
        ("llama4_text", json!({"no_rope_layers": []}), "12 of 8x128, 36 of 8x128/8192"),
        ("qwen3_next", json!({}), "12 of 2x256"),
        ("lfm2", json!({}), "32 of 8x80"),
        ("jamba", json!({}), "4 of 8x128"),
        ("bamba", json!({"attn_layer_indices": [9, 18, 27]}), "3 of 8x128"),
        (
            "lfm2",
            json!({"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}),
            "1 of 8x80",
        ),
        ("nemotron_h", json!({"hybrid_override_pattern": "M-M*-M*"}), "2 of 8x128"),
        ("internvl_chat", json!({"llm_config": {"model_type": "qwen3_moe"}}), "24 of 4x64"),
    ];
    for (family, mut config, expected) in cases {
        config["model_type"] = family.into();
        assert_eq!(summary(&config), expected, "{config}");
    }
    let python =
        r#"{"model_type": "falcon_h1", "note": "NaN \" NaN", "limit": [-Infinity, Infinity, NaN]}"#;
    assert_eq!(shape(python)?.layers.len(), 32);
    Ok(())
}

fn an_unknown_family_or_layer_is_refused_by_name() -> Outcome {
    let cases = [
        (r#"{"model_type": "rwkv"}"#, "the family `rwkv` is not known"),
        (r#"{"num_hidden_layers": 2}"#, "no `model_type`"),
        (r#"{"model_type": "llama", "kv_lora_rank": 512}"#, "latent attention in `llama`"),
        (
            r#"{"model_type": "gemma2", "n_layer": 1, "layer_types": ["sparse"]}"#,
            "unknown type `sparse`",
        ),
        (r#"{"model_type": "granitemoehybrid"}"#, "no layer has attention"),
        (
            r#"{"model_type": "llama", "head_dim": Infinity}"#,
            "\"Infinity\", expected usize at line 1",
        ),
    ];
    for (config, cause) in cases {
        let message = shape(config).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}

fn a_sliding_window_is_given_all_the_pages_that_it_can_span() -> Outcome {
    for window in [1, 100, 128, 512] {
        let config =
            json!({"model_type": "mistral", "num_hidden_layers": 1, "sliding_window": window});
        let layout = Layout::new(Format::default(), HeadShape::new(8, 128))?
            .with_sliding_window(Some(window))?;
        let most = (1..2000).map(|length| layout.kept_pages(length).len()).max().unwrap();
        let bytes = layout.sequence_bytes(most, Precision::Bf16);
        let tokens_in =
            |bytes| shape(&config).unwrap().tokens_in(&Format::default().into(), bytes).unwrap();
        assert!(tokens_in(bytes - 1).is_some() && tokens_in(2 * bytes).is_none(), "{window}");
    }
    Ok(())
}
