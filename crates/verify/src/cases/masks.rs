//! The cases of tiers, masks, drafts and latents.

use super::{case, format};
use crate::case::Step::{Append, Attend, Forward, Reread, Spans, Tree};
use crate::{Case, Stepping};
use turboquant_core::{HeadShape, Precision, SparseValues, Tier, Variant};

pub(super) fn all() -> Vec<Case> {
    // The edge moves within a prompt, within a few queries, and between two steps.
    let ageing = [Forward(200), Append(117), Forward(4), Attend(2), Forward(126), Forward(1)];
    let tier = |name: &str, is_old| Case {
        variant: Variant { tier: Some(Tier { age: 64, is_old }), ..Variant::default() },
        steps: [&ageing[..], &[Append(120), Tree(20)]].concat(),
        sequences: 1,
        ..case(format!("tier/{name}"))
    };
    let trees = vec![Tree(3), Tree(16), Append(105), Tree(9), Tree(64), Forward(1), Tree(1)];
    let spans = vec![
        Spans(60, &[[0, 9], [9, 50]]),
        Reread,
        Spans(12, &[[2, 11]]),
        Reread,
        Spans(150, &[[5, 7], [40, 150]]),
        Forward(1),
    ];
    let chunks = Variant { chunk: Some(70), ..Variant::default() };
    vec![
        tier("recent", false),
        tier("old", true),
        Case { steps: spans.clone(), ..case("mask/spans") },
        Case { steps: trees.clone(), ..case("mask/trees") },
        Case {
            steps: trees.clone(),
            stepping: Stepping::MixedInBucket,
            ..case("mask/trees_in_a_bucket")
        },
        Case {
            steps: vec![
                Forward(150),
                Reread,
                Forward(1),
                Reread,
                Forward(23),
                Reread,
                Append(70),
                Reread,
            ],
            ..case("mask/rereads")
        },
        Case {
            variant: chunks,
            steps: vec![
                Forward(139),
                Forward(1),
                Forward(1),
                Append(67),
                Forward(4),
                Attend(2),
                Forward(80),
            ],
            ..case("mask/chunks")
        },
        Case {
            sliding_window: Some(9),
            sparse_values: Some(SparseValues::default()),
            steps: [trees, spans].concat(),
            ..case("mask/all_under_a_window")
        },
    ]
}

pub(super) fn latents() -> Vec<Case> {
    let latent = |name: &str, value_dim, key_dim| Case {
        format: format("k8v4"),
        shape: HeadShape { kv_heads: 1, key_dim, value_dim },
        variant: Variant { is_latent: true, ..Variant::default() },
        group: 16,
        steps: vec![Forward(5), Append(250), Forward(1), Forward(3), Attend(1), Forward(18)],
        ..case(format!("latent/{name}"))
    };
    vec![
        Case { precision: Precision::Bf16, ..latent("512_and_64_in_bf16", 512, 64) },
        latent("256_and_32", 256, 32),
        Case { format: format("k16v2.5+page=64"), ..latent("exact_rope_in_small_pages", 256, 64) },
        Case {
            group: 40,
            splits: Some(3),
            stepping: Stepping::MixedInBucket,
            ..latent("40_heads", 256, 32)
        },
        Case {
            // Each plane has the largest logit in turn, and the RoPE part a bias that its pages take out.
            keys: |[_, _, token, channel], value| {
                value + [token as f32 / 4.0, 90.0, 0.0][channel.min(2)]
            },
            split_tokens: Some(512),
            steps: vec![Forward(40), Append(900), Forward(1)],
            ..latent("rising_logits", 256, 32)
        },
        Case {
            format: format("k4v3"),
            group: 5,
            soft_cap: Some(3.0),
            steps: vec![Spans(150, &[[20, 90]]), Tree(20), Forward(1), Reread],
            ..latent("narrow_and_masked", 128, 16)
        },
    ]
}
