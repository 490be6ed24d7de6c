//! The conformance cases. Most are a kind of fault that quantized caches are known for.

mod masks;

use crate::case::Step::{Append, Attend, Forward};
use crate::{Case, Stepping};
use turboquant_core::{Codec, Format, HeadShape, Precision, ScalarWidth, SparseValues, Variant};

fn format(name: &str) -> Format {
    name.parse().expect("cases name real formats")
}

/// A prompt, a decode step, a few queries at once across a page edge, and a long chunk on top.
fn case(name: impl Into<String>) -> Case {
    let unchanged = |_, value| value;
    Case {
        name: name.into(),
        format: Format::default(),
        shape: HeadShape::new(2, 64),
        group: 3,
        sequences: 2,
        precision: Precision::F32,
        stepping: Stepping::Whole,
        splits: None,
        split_tokens: None,
        staged_bytes: None,
        sparse_values: None,
        sliding_window: None,
        variant: Variant::default(),
        soft_cap: None,
        sink_logit: None,
        steps: vec![
            Forward(40),
            Append(101),
            Forward(1),
            Forward(4),
            Attend(2),
            Append(110),
            Forward(21),
        ],
        queries: unchanged,
        keys: unchanged,
        values: unchanged,
        spoiled: None,
        repeats: 0,
    }
}

impl Case {
    /// Every case.
    pub fn all() -> Vec<Self> {
        [
            widths(),
            recipes(),
            shapes(),
            settings(),
            numbers(),
            protection(),
            lengths(),
            slabs(),
            variants(),
            mixed(),
            sparse(),
            repeats(),
            masks::all(),
            masks::latents(),
        ]
        .concat()
    }

    /// Every fused codec of keys with every one of values that a name can give it, and the published
    /// codecs at every width. A GPU compiles each anew.
    pub fn every_format() -> Vec<Self> {
        let by_width =
            Codec::by_width().flat_map(|keys| Codec::by_width().map(move |values| [keys, values]));
        let published = ScalarWidth::ALL.into_iter().flat_map(|width| {
            [[Codec::Qjl(width), Codec::Uniform(width)], [Codec::Lloyd(width), Codec::Mse(width)]]
        });
        let formats =
            by_width.chain(published).flat_map(|[keys, values]| Format::new(keys, values));
        formats.map(|format| Case { format, ..case(format!("format/{format}")) }).collect()
    }
}

/// Each width on each side, at a width of head whose rows end in the middle of a word too.
fn widths() -> Vec<Case> {
    let formats = [
        ("k4v4", 64),
        ("k4v4", 128),
        ("k2v2.5", 96),
        ("k2.5v2", 128),
        ("k3v3", 128),
        ("k3.5v8", 96),
        ("k8v3.5", 128),
        ("k16v16", 64),
    ];
    let width = |(name, dim)| Case {
        format: format(name),
        shape: HeadShape::new(2, dim),
        ..case(format!("width/{name}_dim{dim}"))
    };
    formats.map(width).to_vec()
}

/// Each part of the published recipes: on values far from zero, in padded heads, and beside ours.
fn recipes() -> Vec<Case> {
    let recipes = [
        ("vllm-4bit", 128, 4),
        ("vllm-3bit+sinks=4+window=16+offsets=on", 80, 7),
        ("vllm-k8v4", 64, 3),
        ("paper-qjl3+window=3", 64, 3),
        ("mse2/lloyd1", 64, 3),
    ];
    let recipe = |(name, dim, group): (&str, _, _)| Case {
        format: format(name),
        shape: HeadShape::new(2, dim),
        group,
        sequences: 1,
        keys: |[_, _, token, _], value| if token % 7 == 0 { value / 64.0 } else { value },
        values: |[_, _, token, _], value| value + [0.0, 9.0, -4.0][token % 3],
        ..case(format!("recipe/{}", name.split('+').next().unwrap_or(name).replace('/', "_")))
    };
    recipes.map(recipe).to_vec()
}

fn shapes() -> Vec<Case> {
    let short = |name: String| Case {
        sequences: 1,
        steps: vec![Append(130), Forward(18), Forward(1)],
        ..case(name)
    };
    let dims = [(2, 2), (80, 80), (192, 192), (256, 256), (512, 512), (192, 128), (576, 512)].map(
        |(key_dim, value_dim)| Case {
            shape: HeadShape { kv_heads: 1, key_dim, value_dim },
            ..short(format!("shape/keys{key_dim}_values{value_dim}"))
        },
    );
    let heads = [(7, 4), (6, 4), (24, 2), (71, 1), (1, 8)].map(|(group, kv_heads)| Case {
        shape: HeadShape::new(kv_heads, 64),
        group,
        ..short(format!("shape/heads{}_over{kv_heads}", group * kv_heads))
    });
    [&dims[..], &heads[..]].concat()
}

fn settings() -> Vec<Case> {
    let builder = Format::default().to_builder();
    let settings = [
        ("small_pages_and_another_seed", builder.page_tokens(32).seed(7).sink_tokens(16)),
        ("large_pages_and_a_wide_window", builder.page_tokens(256).window_tokens(100)),
        ("nothing_exact", builder.sink_tokens(0).window_tokens(0).key_offsets(false)),
    ];
    let setting = |(name, builder): (_, turboquant_core::FormatBuilder)| Case {
        format: builder.build().expect("cases have valid settings"),
        ..case(format!("setting/{name}"))
    };
    settings.map(setting).to_vec()
}

fn numbers() -> Vec<Case> {
    let wide = HeadShape::new(2, 128);
    let outlier = |[_, _, token, channel]: [usize; 4], value| {
        if token % 50 == 7 && channel == 3 { -125_000.0 } else { value }
    };
    let special = |[_, _, token, channel]: [usize; 4], _| match token % 3 {
        0 => 0.0,
        1 => 2.5,
        _ => f32::from(channel == token % 64),
    };
    vec![
        Case { precision: Precision::Bf16, shape: wide, group: 4, ..case("number/bf16") },
        Case {
            precision: Precision::Bf16,
            shape: wide,
            values: outlier,
            ..case("number/bf16_outliers")
        },
        Case { precision: Precision::F16, ..case("number/f16") },
        Case {
            precision: Precision::F16,
            keys: |_, _| 6000.0,
            queries: |_, value| value / 64.0,
            ..case("number/f16_keys_all_6000")
        },
        Case { values: outlier, ..case("number/outliers") },
        Case { format: format("k16v16"), values: outlier, ..case("number/outliers_unquantized") },
        Case { keys: |_, _| 1e-8, values: |_, _| 1e-8, ..case("number/tiny") },
        Case { keys: |_, _| 0.0, values: |_, _| 0.0, ..case("number/zeros") },
        Case { keys: special, values: special, ..case("number/zero_constant_and_one_hot") },
        Case {
            keys: |[.., channel], value| if channel >= 60 { value + 300.0 } else { value },
            ..case("number/key_bias_of_600")
        },
        Case {
            keys: |[_, _, token, _], value| value + token as f32 / 16.0,
            queries: |_, value| value / 4.0 + 1.0,
            ..case("number/rising_logits")
        },
        Case {
            keys: |[sequence, ..], value| if sequence == 0 { f32::NAN } else { value },
            values: |[sequence, ..], value| if sequence == 0 { f32::INFINITY } else { value },
            spoiled: Some(0),
            ..case("number/nan_in_one_sequence")
        },
    ]
}

/// Each way that a balance is taken, and corrections that carry weight.
fn protection() -> Vec<Case> {
    fn gain(channel: usize) -> f32 {
        [30.0, 1.0, 1.0, 0.05, 1.0, 5.0, 1.0, 1.0].get(channel % 32).copied().unwrap_or(1.0)
    }
    let uneven = |name: &str| Case {
        keys: |[.., channel], value| value * gain(channel),
        queries: |[.., channel], value| (value + 2.0) / gain(channel),
        steps: vec![
            Forward(40),
            Append(85),
            Forward(30),
            Forward(1),
            Forward(4),
            Attend(2),
            Forward(21),
        ],
        ..case(format!("protection/{name}"))
    };
    vec![
        uneven("uneven_channels"),
        Case {
            precision: Precision::Bf16,
            shape: HeadShape::new(2, 128),
            group: 4,
            ..uneven("uneven_channels_in_bf16")
        },
        Case { format: format("pairs3/uniform4"), ..uneven("beside_uniform_values") },
        Case { steps: vec![Append(150), Forward(1), Forward(21)], ..uneven("with_no_queries") },
        Case {
            steps: [vec![Forward(7); 5], vec![Forward(120)]].concat(),
            ..uneven("in_short_steps")
        },
        Case {
            keys: |[sequence, head, token, channel], value| match token
                < [[9, 30], [131, 175]][sequence][head]
            {
                true => (sequence * channel) as f32 / 7.0,
                false => value * gain(channel),
            },
            ..uneven("after_keys_that_repeat")
        },
        Case {
            keys: |[_, _, token, channel], value| {
                let (sin, cos) = (token as f32 / 40.0).sin_cos();
                value
                    + 50.0
                        * [0.0, cos, sin]
                            [usize::from(channel == 9) + 2 * usize::from(channel == 41)]
            },
            queries: |_, value| value / 8.0,
            ..uneven("a_bias_that_turns")
        },
    ]
}

fn lengths() -> Vec<Case> {
    let growing =
        vec![Attend(1), Append(1), Attend(1), Append(16), Attend(1), Append(183), Attend(1)];
    vec![
        Case { steps: growing, splits: Some(32), ..case("length/0_1_17_200_in_32_splits") },
        Case { steps: vec![Forward(1); 150], sequences: 1, ..case("length/token_by_token") },
        Case {
            steps: vec![Forward(16), Forward(17), Forward(16), Forward(33), Forward(218)],
            ..case("length/chunks_around_the_ring")
        },
        Case {
            steps: vec![Append(4100), Forward(150)],
            splits: Some(1),
            sequences: 1,
            keys: |[_, _, token, channel], value| value + ((token / 128 + channel) % 5) as f32,
            ..case("length/a_long_chunk_over_34_offsets")
        },
        Case {
            steps: vec![Append(4200), Forward(1)],
            splits: Some(1),
            sequences: 1,
            ..case("length/4200_in_one_split")
        },
        Case {
            steps: vec![Append(4200), Forward(3)],
            splits: Some(256),
            sequences: 1,
            ..case("length/4200_in_256_splits")
        },
        // One logit of 0, and 131,071 of -14 that together have 9.8% of the weight.
        Case {
            shape: HeadShape::new(1, 32),
            group: 1,
            sequences: 1,
            steps: vec![Append(131_072), Attend(1)],
            queries: |[.., channel], _| if channel == 0 { 32f32.sqrt() } else { 0.0 },
            keys: |[_, _, token, channel], _| if channel == 0 && token != 50 { -14.0 } else { 0.0 },
            values: |[_, _, token, channel], _| f32::from(channel == usize::from(token == 50)),
            ..case("length/many_small_weights")
        },
    ]
}

/// A few tiles at a time, in one split and in several, for rows that end in different slabs.
fn slabs() -> Vec<Case> {
    let slabs = |name: &str, splits| Case {
        staged_bytes: Some(300 << 10),
        splits: Some(splits),
        steps: vec![Append(500), Forward(400), Forward(1)],
        ..case(format!("slabs/{name}"))
    };
    vec![
        slabs("one_split", 1),
        slabs("three_splits", 3),
        Case { stepping: Stepping::Mixed, sequences: 5, ..slabs("mixed", 2) },
        Case {
            sliding_window: Some(17),
            staged_bytes: Some(0),
            sequences: 1,
            ..slabs("a_tile_of_a_window", 1)
        },
    ]
}

/// Sliding windows, soft caps and learned sinks.
fn variants() -> Vec<Case> {
    vec![
        Case { sliding_window: Some(17), sequences: 1, ..case("variant/window_17") },
        Case {
            format: format("vllm-4bit+page=32+sinks=4+window=16+offsets=on"),
            sliding_window: Some(100),
            soft_cap: Some(2.0),
            sink_logit: Some(5.0),
            sparse_values: Some(SparseValues::default()),
            ..case("variant/all_at_once")
        },
        // The offsets' part of the logits is far past the cap.
        Case {
            soft_cap: Some(50.0),
            keys: |[_, _, token, channel], value| {
                if channel == 0 { value + [800.0, 480.0, -80_000.0][token / 128] } else { value }
            },
            queries: |[.., channel], value| if channel == 0 { 1.0 } else { value },
            sequences: 1,
            ..case("variant/soft_cap_after_offsets")
        },
        Case {
            sink_logit: Some(7.0),
            splits: Some(32),
            ..case("variant/learned_sinks_in_32_splits")
        },
    ]
}

/// What is skipped here has far less weight than the tolerance, so the oracle skips nothing.
fn sparse() -> Vec<Case> {
    let sparse = |name: &str| Case {
        sparse_values: Some(SparseValues::default()),
        queries: |[.., channel], value| if channel == 0 { 8.0 } else { value },
        steps: vec![Forward(40), Append(1200), Forward(1), Forward(4), Attend(2), Forward(21)],
        ..case(format!("sparse/{name}"))
    };
    vec![
        sparse("nothing_to_skip"),
        Case {
            keys: |[_, _, token, channel], value| {
                if channel == 0 && token == 1 { 40.0 } else { value }
            },
            ..sparse("a_sink_has_all_the_weight")
        },
        Case {
            keys: |[_, _, token, channel], value| {
                if channel == 0 && token % 300 == 70 { 40.0 } else { value }
            },
            splits: Some(1),
            ..sparse("a_few_peaks")
        },
    ]
}

/// Decodes, drafts and prompt chunks in one step.
fn mixed() -> Vec<Case> {
    let mixed =
        |name: &str, stepping| Case { stepping, sequences: 5, ..case(format!("mixed/{name}")) };
    let drafts = vec![Append(700), Forward(16), Forward(5), Forward(1), Attend(2), Forward(2)];
    vec![
        mixed("packed", Stepping::Mixed),
        Case { sliding_window: Some(17), ..mixed("padded_in_a_window", Stepping::MixedPadded) },
        Case {
            // A last split is longer than the others, and after the second append shorter.
            steps: vec![Append(1100), Forward(2), Append(350), Forward(1)],
            split_tokens: Some(512),
            ..mixed("uneven_splits", Stepping::Mixed)
        },
        Case { steps: drafts, ..mixed("drafts_in_a_bucket", Stepping::MixedInBucket) },
    ]
}

/// A sum in the order that cubes or planes happen to finish would differ from run to run.
fn repeats() -> Vec<Case> {
    let repeated = |name: &str| Case {
        repeats: 4,
        steps: vec![Append(900), Forward(40), Forward(1), Attend(2)],
        ..case(format!("same_bits/{name}"))
    };
    vec![
        Case { splits: Some(32), ..repeated("in_32_splits") },
        Case { sparse_values: Some(SparseValues::default()), ..repeated("sparse_values") },
    ]
}
