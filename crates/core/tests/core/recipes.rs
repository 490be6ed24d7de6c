//! The published recipes, against their sources' figures.

use crate::codec::{distortion, filled, fingerprint};
use turboquant_core::{Format, HeadShape, Layout, Preset, Side};
use turboquant_verify::{HostTensor, relative_error};

fn layout(name: &str) -> Layout {
    Layout::new(name.parse().unwrap(), HeadShape::new(1, 128)).unwrap()
}

fn decoded_keys(name: &str, keys: &HostTensor) -> HostTensor {
    filled(name.parse().unwrap(), keys, keys).dequantize(Side::Keys, keys.dims()[2]).unwrap()
}

#[test]
fn tokens_take_the_published_bytes() {
    let sizes = [
        ("vllm-4bit", 134),
        ("vllm-k3v4", 118),
        ("vllm-3bit", 102),
        ("vllm-k8v4", 196),
        ("turbo3", 100),
        ("paper-qjl3", 102),
        ("polar", 124),
        ("paper-outlier", 80),
        ("q8_0", 272),
        ("q4_0", 144),
        ("q4_0-rotated", 144),
        ("fp8", 256),
        ("kivi2", 32 + 32 + 16),
    ];
    for (name, bytes) in sizes {
        assert_eq!(layout(name).token_bytes(), bytes, "{name}");
    }
    assert_eq!(layout("polar").page_bits_per_value(), 3.875);
}

#[test]
fn lloyd_max_has_its_known_error_under_each_rotation() {
    let vectors = HostTensor::normal([1, 1, 2048, 128], 1);
    for (bits, expected) in [(1, 0.3634), (2, 0.1175), (3, 0.0345), (4, 0.0095)] {
        for rotation in ["signed-hadamard", "hadamard", "dense"] {
            let error = distortion(&format!("mse{bits}/mse{bits}+rotation={rotation}"), &vectors);
            assert!((error / expected - 1.0).abs() < 0.04, "{bits} bits, {rotation}: {error}");
        }
    }
}

#[test]
fn a_dense_rotation_spreads_what_a_plain_hadamard_gathers() {
    let constant = HostTensor::from_fn([1, 1, 32, 128], |_| 1.0);
    assert!(distortion("paper-mse4+rotation=dense", &constant) < 0.015);
    assert!(distortion("paper-mse4+rotation=hadamard", &constant) > 0.3);
}

/// Over seeds, as the paper's claims are. Each key is tried against itself, where a bias shows most,
/// and against an unrelated query.
#[test]
fn qjl_is_unbiased_and_has_the_papers_error() {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>();
    let measure = |codec: &str| {
        let (mut gain, mut error, mut count) = (0.0, 0.0, 0.0);
        for seed in 0..32 {
            let [keys, queries] =
                [0, 1].map(|which| HostTensor::normal([1, 1, 256, 128], 2 * seed + which));
            let decoded = decoded_keys(
                &format!("{codec}/mse4+sinks=0+window=0+offsets=off+seed={seed}"),
                &keys,
            );
            for token in 0..256 {
                let [key, query, decoded] =
                    [&keys, &queries, &decoded].map(|all| all.vector(0, 0, token));
                gain += dot(key, decoded) / dot(key, key);
                error += (dot(query, decoded) - dot(query, key)).powi(2)
                    / dot(key, key)
                    / dot(query, query);
                count += 1.0;
            }
        }
        (gain / count, 128.0 * error / count)
    };
    // The paper rounds the 3-bit error of 0.0345 down to 0.03, and so gives 0.047 and not 0.054.
    for (bits, paper, slack) in
        [(1, 1.57, 0.05), (2, 0.56, 0.05), (3, 0.18, 0.05), (4, 0.047, 0.18)]
    {
        let (gain, error) = measure(&format!("qjl{bits}"));
        println!("{bits} bits: gain {gain:.4}, d × error {error:.4}");
        assert!((gain - 1.0).abs() < 0.005, "{bits} bits: a gain of {gain}");
        assert!((error / paper - 1.0).abs() < slack, "{bits} bits: {error} against {paper}");
    }
    assert!(measure("mse2").0 < 0.9, "without its signs the code is biased");
}

#[test]
fn block_formats_have_llama_cpps_bytes() {
    let ramp = HostTensor::from_fn([1, 1, 1, 32], |[.., channel]| channel as f32 / 2.0 - 8.0);
    let bytes = |name: &str| -> Vec<u8> {
        let pool = filled(name.parse().unwrap(), &ramp, &ramp).pool().unwrap();
        pool.into_iter().flat_map(u32::to_le_bytes).collect()
    };
    // A scale of 1, and then values 0 and 16, 1 and 17, ...
    assert_eq!(bytes("q4_0")[..6], [0x00, 0x3c, 0x80, 0x91, 0x91, 0xa2]);
    assert_eq!(bytes("q4_0")[17], 0xf8);
    // 8 / 127 as f16, and then -127 and -119.
    assert_eq!(bytes("q8_0")[..4], [0x08, 0x2c, 0x81, 0x89]);
}

#[test]
fn the_other_codecs_have_the_error_that_their_bits_allow() {
    let vectors = HostTensor::normal([1, 1, 1024, 128], 2);
    let bounds = [
        ("q8_0", 2e-5..4e-5),
        ("q4_0", 6e-3..9e-3),
        ("q4_0-rotated", 6e-3..9e-3),
        ("fp8", 6e-4..8e-4),
        ("vllm-4bit", 9e-3..1.1e-2),
        ("vllm-3bit", 4e-2..5e-2),
        ("polar", 2.5e-2..3.5e-2),
        ("paper-outlier", 8e-2..1e-1),
    ];
    for (name, bounds) in bounds {
        let error = distortion(name, &vectors);
        assert!(bounds.contains(&error), "{name}: {error}");
    }
    let fp8 = relative_error(decoded_keys("vllm-k8v4", &vectors).data(), vectors.data()).powi(2);
    assert!((6e-4..8e-4).contains(&fp8), "{fp8}");
}

#[test]
fn a_rotation_spreads_large_channels_over_llama_cpps_blocks() {
    let keys = HostTensor::normal([1, 1, 256, 64], 3)
        .map(|[.., channel], value| value + 20.0 * f32::from(channel % 32 == 30));
    for name in ["q4_0", "q8_0"] {
        let [plain, rotated] = [name.to_owned(), format!("{name}+rotation=hadamard")]
            .map(|name| distortion(&name, &keys));
        assert!(rotated < 0.5 * plain, "{name}: {rotated} against {plain}");
    }
}

/// Of 32 normal values the range is near 4.1, and rounding in 15 steps of it costs a twelfth of a step squared.
#[test]
fn kivi_has_a_range_for_each_channel_of_keys_and_each_token_of_values() {
    let normal = HostTensor::normal([1, 1, 640, 64], 5);
    let gains = [|[.., channel]: [usize; 4]| channel, |[_, _, token, _]: [usize; 4]| token]
        .map(|axis| move |index| 3f32.powi(axis(index) as i32 % 7));
    let [keys, values] = gains.map(|gain| normal.map(|index, value| value * gain(index)));
    let mut cache = filled("kivi4".parse().unwrap(), &keys, &values);
    for (side, gain) in Side::BOTH.into_iter().zip(gains) {
        let decoded = cache
            .dequantize(side, 640)
            .unwrap()
            .tokens(0..512)
            .map(|index, value| value / gain(index));
        let error = relative_error(decoded.data(), normal.tokens(0..512).data()).powi(2);
        assert!((5.5e-3..6.5e-3).contains(&error), "{side}: {error}");
    }
}

#[test]
fn turboquant_plus_widens_only_the_values_of_its_boundary() {
    let layers =
        "turbo2-boundary-v".parse::<turboquant_core::ModelFormat>().unwrap().layers(5).unwrap();
    let bits = |layer: usize| [layers[layer].keys().bits(), layers[layer].values().bits()];
    assert_eq!([bits(1), bits(2)], [[2.0, 8.0], [2.0, 2.0]]);
}

#[test]
fn the_outlier_split_finds_the_large_channels() {
    let normal = HostTensor::normal([1, 1, 1024, 128], 3);
    let uneven =
        normal.map(|[.., channel], value| if channel % 4 == 1 { 10.0 * value } else { value });
    let error = distortion("paper-outlier", &uneven);
    assert!(error < 0.042, "{error} is not near the 0.0345 of 3 bits");
}

#[test]
fn no_preset_depends_on_chunking() {
    let tokens = HostTensor::normal([1, 2, 300, 80], 4);
    for format in Preset::all().iter().flat_map(|preset| preset.name.parse::<Format>()) {
        let mut stepped = crate::codec::empty(format, tokens.dims());
        for range in [0..1, 1..128, 128..129, 129..300] {
            stepped.append(&tokens.tokens(range.clone()), &tokens.tokens(range)).unwrap();
        }
        assert!(
            stepped.pool().unwrap() == filled(format, &tokens, &tokens).pool().unwrap(),
            "{format}"
        );
    }
}

#[test]
fn the_presets_are_frozen() {
    let describe = |preset: &Preset| {
        let layers = preset.format().layers(5).unwrap();
        let text = |layer: usize| {
            let text = toml::to_string(&layers[layer]).unwrap();
            // The fingerprint has vLLM's rotation also in the layers that rotate nothing.
            if preset.name.starts_with("vllm") && layers[layer].keys().bits() >= 8.0 {
                text.replace("signed-hadamard", "hadamard")
            } else {
                text
            }
        };
        preset.name.clone() + &text(0) + &text(2)
    };
    let text: String = Preset::all()[..25].iter().map(describe).collect();
    assert_eq!(
        fingerprint(text.bytes().map(u32::from)),
        2_030_374_557_124_979_125,
        "stored files name these presets"
    );
}
