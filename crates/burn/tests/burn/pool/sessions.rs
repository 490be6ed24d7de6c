//! Saving and restoring.

use super::support::*;
use crate::Devices;
use crate::support::*;
use burn::tensor::{DType, Device, Tensor};
use burn_turboquant::{KvPool, KvPoolConfig, QuantizedKvConfig, Session};
use std::fs;
use tempfile::TempDir;
use turboquant_testkit::{Outcome, register};
use turboquant_verify::{Tolerance, compare_vectors};

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere: a_saved_sequence_goes_on_as_if_it_had_stayed);
    register!(devices.on_each_gpu: a_session_moves_between_backends);
    register!(devices.on_cpu:
        a_session_holds_nothing_of_the_pools_other_sequences,
        a_damaged_or_foreign_session_changes_nothing,
        stored_sessions_open_whole_and_go_on,
    );
}

fn a_saved_sequence_goes_on_as_if_it_had_stayed(device: &Device) -> Outcome {
    let (mut served, folder) = (Served::usual(4, device), TempDir::new()?);
    let (sequence, path) = (served.open(&ids(0, 150)), folder.path().join("new/session"));
    let mut session = served.pool.export(sequence)?;
    (session.tokens, session.note) = (ids(0, 150), "a \"note\" ✓".into());
    session.save(&path)?;
    assert!(Session::load(&path)? == session);

    let mut other = Served::usual(5, device);
    other.open(&[POISON; 100]);
    let restored = other.pool.import(&Session::load(&path)?)?;
    other.pool.roll_back(restored, 16)?;
    other.assert_goes_on(&[(restored, &[ids(0, 134), ids(500, 40)].concat())]);
    Ok(())
}

fn a_session_moves_between_backends(gpu: &Device) -> Outcome {
    let [mut on_cpu, mut on_gpu] = [&Device::flex(), gpu].map(|device| Served::usual(4, device));
    let original = on_cpu.open(&ids(0, 150));
    let session = on_cpu.pool.export(original)?;
    let moved = on_gpu.pool.import(&session)?;
    assert!(on_gpu.pool.export(moved)? == session);
    for (given, expected) in on_gpu.contents(moved, 1).iter().zip(on_cpu.contents(original, 1)) {
        compare_vectors(given.data(), expected.data(), Tolerance::Single.bound())?;
    }
    Ok(())
}

fn a_session_holds_nothing_of_the_pools_other_sequences(device: &Device) -> Outcome {
    let layers = vec![config(), config().with_format("vllm-4bit".parse()?)];
    for length in [0, 3, 30, 150] {
        let [clean, used] = [false, true].map(|is_used| {
            let mut served = Served::new(layers.clone(), 256, 1, device);
            if is_used {
                let other = served.open(&ids(1000, 256));
                served.pool.close(other).unwrap();
            }
            let sequence = if length == 0 {
                served.pool.open().unwrap()
            } else {
                served.open(&ids(0, length))
            };
            served.pool.export(sequence).unwrap()
        });
        assert!(clean == used, "at {length} tokens");
    }
    Ok(())
}

fn a_damaged_or_foreign_session_changes_nothing(device: &Device) -> Outcome {
    let (mut served, folder) = (Served::usual(2, device), TempDir::new()?);
    let (sequence, path) = (served.open(&ids(0, 50)), folder.path().join("session"));
    let session = served.pool.export(sequence)?;
    session.save(&path)?;
    let bytes = fs::read(&path)?;
    let refusal = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        Session::load(&path).map(drop).unwrap_err().to_string()
    };
    for at in (0..1200).chain((1200..bytes.len()).step_by(997)).chain([bytes.len() - 1]) {
        let mut flipped = bytes.clone();
        flipped[at] ^= 1 << (at % 8);
        let message = refusal(&flipped);
        assert!(
            ["damaged", "version", "not a session"].iter().any(|cause| message.contains(cause)),
            "{message}"
        );
        assert!(refusal(&bytes[..at]).contains("cut short"));
    }
    let version = bytes.windows(10).position(|text| text == br#"version\":"#).unwrap() + 10;
    assert!(
        refusal(&[&bytes[..version], b"3", &bytes[version + 1..]].concat())
            .contains("it is of version 3")
    );

    let with_format = |name: &str| vec![config().with_format(name.parse().unwrap()); 2];
    let foreign = [
        (
            with_format("k4v4+seed=1"),
            "is `k4v4` with 2 heads of 64/64, and the pool's is `k4v4+seed=1`",
        ),
        (with_format("k4v3"), "the pool's is `k4v3`"),
        (vec![config(), config().with_sliding_window(99)], "layer 1 of the session"),
        (vec![config()], "the session has 2 layers, and the pool 1"),
    ];
    for (layers, cause) in foreign {
        let mut other = Served::new(layers, 256, 2, device);
        let (live, usage) = (other.open(&ids(0, 50)), other.pool.usage());
        let message = other.pool.import(&session).unwrap_err().to_string();
        assert!(message.contains(cause) && other.pool.usage() == usage, "{message}");
        other.assert_holds(live, &ids(0, 50));
    }
    Ok(())
}

/// The files must never be written again: they stand for what users have stored.
fn stored_sessions_open_whole_and_go_on(device: &Device) -> Outcome {
    // Each format, with the error that it has on normal values.
    let files: [(_, _, &[(&str, f64)]); 3] = [
        (
            "1-own",
            DType::F32,
            &[("k4v4", 0.1), ("k2.5v8", 0.25), ("k3v3.5", 0.18), ("k16v2", 0.35)],
        ),
        (
            "2-own",
            DType::BF16,
            &[
                ("k4v4", 0.1),
                ("int8/uniform4", 0.1),
                ("q4_0-rotated", 0.1),
                ("fp8", 0.04),
                ("kivi4+window=32", 0.09),
            ],
        ),
        (
            "1-published",
            DType::BF16,
            &[
                ("vllm-3bit", 0.2),
                ("vllm-k8v4", 0.1),
                ("paper-qjl4+rotation=dense", 0.25),
                ("paper-outlier", 0.32),
                ("polar", 0.19),
                ("q8_0/q4_0", 0.1),
            ],
        ),
    ];
    for (name, dtype, formats) in files {
        let layer = |(name, _): &(&str, f64)| {
            QuantizedKvConfig::new(1, 32)
                .with_sliding_window(50)
                .with_format(format!("{name}+page=32").parse().unwrap())
        };
        let path = format!("tests/files/session-{name}.safetensors");
        let mut pool = KvPoolConfig::of_tokens(formats.iter().map(layer), 256)
            .with_max_sequences(1)
            .with_dtype(dtype)
            .init(device)?;
        let original = normal([1, 1, 110, 32], 1, device).cast(dtype);
        let session = Session::load(path)?;
        assert_eq!(
            (session.len(), &session.tokens, &*session.note),
            (110, &ids(0, 110), &name[2..])
        );
        let sequence = pool.import(&session)?;
        let check = |pool: &KvPool, all: Tensor<4>| -> Outcome {
            let expected = host(all.clone().narrow(2, all.dims()[2] - 50, 50));
            for (layer, (format, error)) in formats.iter().enumerate() {
                for side in <[_; 2]>::from(pool.dequantize(sequence, layer)?) {
                    compare_vectors(host(side).data(), expected.data(), *error)
                        .map_err(|error| error.at(format))?;
                }
            }
            Ok(())
        };
        check(&pool, original.clone())?;

        // These finish a page that the file began, and open two more.
        let more = normal([1, 1, 40, 32], 2, device).cast(dtype);
        let mut step = pool.step(&[(sequence, 40)])?;
        for layer in 0..formats.len() {
            let output = step.forward_padded(layer, more.clone(), more.clone(), more.clone())?;
            assert!(host(output).data().iter().all(|value| value.is_finite()));
        }
        drop(step);
        check(&pool, Tensor::cat(vec![original, more], 2))?;
    }
    Ok(())
}
