//! What the codec loses, measured against the original vectors.

use turboquant_core::codebook::Codebook;
use turboquant_core::{
    Format, HeadShape, Layout, PageTable, PairWidth, Precision, Side, SplitMix64,
};
use turboquant_verify::{Cache, CpuSubject, HostTensor, Setup, Subject, relative_error};

pub fn empty(format: Format, [_, heads, tokens, dim]: [usize; 4]) -> Box<dyn Cache> {
    let layout = Layout::new(format, HeadShape::new(heads, dim)).unwrap();
    let table = PageTable::interleaved(1, layout.pages_for(tokens)).unwrap();
    CpuSubject.open(&Setup::new(layout, table, Precision::F32)).unwrap()
}

pub fn filled(format: Format, keys: &HostTensor, values: &HostTensor) -> Box<dyn Cache> {
    let mut cache = empty(format, keys.dims());
    cache.append(keys, values).unwrap();
    cache
}

/// The squared error of coding every one of `vectors`, relative to their energy.
pub fn distortion(format: &str, vectors: &HostTensor) -> f64 {
    let builder = format.parse::<Format>().unwrap().to_builder();
    let format = builder.sink_tokens(0).window_tokens(0).key_offsets(false).build().unwrap();
    let decoded =
        filled(format, vectors, vectors).dequantize(Side::Values, vectors.dims()[2]).unwrap();
    relative_error(decoded.data(), vectors.data()).powi(2)
}

#[test]
fn gaussian_error_is_within_five_percent_of_unconstrained_k_means() {
    let k_means = [("2", 0.1078), ("2.5", 0.0570), ("3", 0.0297), ("3.5", 0.0152), ("4", 0.00775)];
    for dim in [64, 128] {
        let vectors = HostTensor::normal([1, 1, 4096, dim], 5);
        for (bits, reference) in k_means {
            let error = distortion(&format!("k4v{bits}"), &vectors);
            println!("dim {dim}, {bits} bits: {error:.5}");
            assert!(
                error < 1.05 * reference,
                "{bits} bits at dim {dim}: {error} against {reference}"
            );
        }
        // The largest of 128 normals is near 2.8, and rounding in steps of 2.8 / 127 costs a twelfth
        // of a step squared, 4.1e-5. Rounding the scale to bf16 adds 3e-6.
        let error = distortion("k4v8", &vectors);
        println!("dim {dim}, 8 bits: {error:.2e}");
        assert!(error < 1.05 * 4.4e-5, "8 bits at dim {dim}: {error}");
    }
}

#[test]
fn sixteen_bits_lose_nothing_of_f16_or_bf16() {
    let normal = HostTensor::normal([1, 1, 256, 64], 6);
    let scaled = |factor: f32| normal.map(|_, value| value * factor);
    assert_eq!(distortion("k16v16", &scaled(1e4).rounded(Precision::F16)), 0.0);
    assert_eq!(distortion("k16v16", &scaled(1e-4).rounded(Precision::F16)), 0.0);
    assert_eq!(distortion("k16v16", &scaled(1e12).rounded(Precision::Bf16)), 0.0);
}

#[test]
fn energy_in_any_channels_is_coded_equally_well() {
    for dim in [80, 96, 192, 256, 512, 576] {
        let normal = HostTensor::normal([1, 1, 512, dim], 7);
        for channels in [0..16, dim - 16..dim] {
            let vectors = normal
                .map(|[.., channel], value| if channels.contains(&channel) { value } else { 0.0 });
            let error = distortion("k4v4", &vectors);
            assert!(error < 0.009, "channels {channels:?} of {dim}: {error}");
        }
    }
}

#[test]
fn extreme_vectors_have_the_usual_error() {
    let normal = HostTensor::normal([1, 1, 128, 128], 8);
    let kinds = [
        ("one-hot", normal.map(|[_, _, token, channel], _| f32::from(token == channel))),
        ("constant", normal.map(|_, _| 6000.0)),
        ("tiny", normal.map(|_, value| value * 1e-8)),
        (
            "outlier",
            normal.map(|[.., channel], value| if channel == 9 { -125_000.0 } else { value }),
        ),
    ];
    for (kind, vectors) in kinds {
        let error = distortion("k4v4", &vectors);
        assert!(error < 0.011, "{kind}: {error}");
    }
}

#[test]
fn offsets_cancel_a_bias_in_the_keys() {
    let [keys, values] = [1, 2].map(|seed| HostTensor::normal([1, 1, 1000, 64], seed));
    let biased = keys.map(|[.., channel], value| if channel >= 60 { value + 300.0 } else { value });
    let queries = HostTensor::normal([1, 16, 1, 64], 3);
    let error = |format: Format, keys| {
        let attend = |format, keys| filled(format, keys, &values).attend(&queries, 0.125).unwrap();
        relative_error(attend(format, keys).data(), attend("k16v16".parse().unwrap(), keys).data())
    };
    let plain = error(Format::default(), &keys);
    let with_offsets = error(Format::default(), &biased);
    let without =
        error(Format::default().to_builder().key_offsets(false).build().unwrap(), &biased);
    assert!(with_offsets < 1.2 * plain, "{with_offsets} against {plain}");
    assert!(without > 5.0 * plain, "{without} against {plain}");
}

/// FNV-1a over whole words.
pub fn fingerprint(words: impl IntoIterator<Item = u32>) -> u64 {
    words.into_iter().fold(0xcbf2_9ce4_8422_2325, |hash, word| {
        (hash ^ u64::from(word)).wrapping_mul(0x100_0000_01b3)
    })
}

#[test]
fn the_tables_and_the_generator_are_frozen() {
    let words =
        PairWidth::ALL.into_iter().flat_map(|width| Codebook::of(width).words().iter().copied());
    assert_eq!(
        fingerprint(words),
        18_423_819_042_334_555_353,
        "stored caches depend on the pair tables"
    );

    // The reference implementation's first outputs for seed 0.
    let mut random = SplitMix64::new(0);
    assert_eq!(
        [random.next_u64(), random.next_u64()],
        [0xe220_a839_7b1d_cdaf, 0x6e78_9e6a_a1b9_65f4]
    );
}
