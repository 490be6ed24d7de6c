//! Sliding windows, learned sinks, soft caps, and partial results.

use crate::Devices;
use crate::support::*;
use burn::tensor::{Device, Tensor, TensorData};
use burn_turboquant::{CapturedStep, Mode};
use turboquant_testkit::{Outcome, register};
use turboquant_verify::{Tolerance, compare_vectors};

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere:
        a_window_averages_its_values_and_frees_its_pages,
        a_learned_sink_takes_its_share,
        a_soft_cap_bounds_the_logits,
        pre_dequant_has_every_variant,
    );
    register!(devices.on_each_gpu: a_cache_splits_by_heads_across_devices, a_cache_splits_by_tokens_across_devices);
    register!(devices.alone: a_captured_step_goes_round_a_windows_pages);
    register!(devices.on_cpu: bad_variants_are_refused);
}

fn a_window_averages_its_values_and_frees_its_pages(device: &Device) -> Outcome {
    let tokens = Tokens::new(1000, device);
    for (window, pages) in [(17, 3), (300, 5)] {
        let (mut kv, mut whole) =
            (config().with_sliding_window(window).init(device)?, config().init(device)?);
        for chunk in [1, 9, 30, 1, 100, 59, 50].into_iter().cycle().take(28) {
            let own = tokens.slice(kv.len()..kv.len() + chunk);
            own.clone().append(&mut whole)?;
            let output = kv.forward(own.queries.zeros_like(), own.keys, own.values)?;
            let seen = window.min(kv.len());
            let values = whole.dequantize()?.1.narrow(2, kv.len() - seen, seen);
            assert_close(
                output.narrow(2, chunk - 1, 1).narrow(1, 0, 1),
                values.clone().mean_dim(2).narrow(1, 0, 1),
                tolerance(&kv),
            );
            assert!(contents(&kv)[1] == host(values));
        }
        let page = 2 * (KV_HEADS * (128 * 70 + 256) + 4);
        assert_eq!(
            (kv.len(), kv.memory().allocated_bytes),
            (1000, pages * page + 4 * (36 * 768 + 288 + 4))
        );
    }
    Ok(())
}

fn a_captured_step_goes_round_a_windows_pages(device: &Device) -> Outcome {
    let (tokens, config) = (Tokens::new(600, device), config().with_sliding_window(17));
    let (mut kv, mut whole) = (config.init(device)?, config.init(device)?);
    let _ = tokens.slice(0..40).forward(&mut kv);
    let chunk = |start| tokens.slice(start..start + 8).inputs();
    let mut step =
        CapturedStep::new(&mut kv, 1 << 24, &chunk(0), |kv, [q, k, v]| kv.forward(q, k, v))?;
    let outputs =
        (40..600).step_by(8).map(|start| step.replay(&chunk(start))).collect::<Result<_, _>>()?;
    assert!(step.caches().memory().allocated_bytes < 250_000);
    assert_close(
        Tensor::cat(outputs, 2),
        tokens.clone().forward(&mut whole).narrow(2, 40, 560),
        tolerance(&whole),
    );
    Ok(())
}

fn a_learned_sink_takes_its_share(device: &Device) -> Outcome {
    let mut kv = config().with_sink_logits(&[1024f32.ln(); HEADS]).init(device)?;
    let Tokens { queries, keys, values } = Tokens::new(1024, device);
    kv.append(keys, values.narrow(2, 0, 1).repeat_dim(2, 1024))?;
    let output = kv.attend_partial(queries.narrow(2, 0, 1).zeros_like())?;
    assert_close(
        output.output.narrow(1, 0, 1),
        kv.dequantize()?.1.mean_dim(2).narrow(1, 0, 1) / 2.0,
        tolerance(&kv),
    );
    compare_vectors(
        host(output.log_sum_exp).data(),
        &[2048f32.ln(); 2 * HEADS],
        Tolerance::Single.bound(),
    )?;
    Ok(())
}

fn a_soft_cap_bounds_the_logits(device: &Device) -> Outcome {
    // Both tokens are exact here. The conformance cases cap the logits of coded ones.
    for (logits, second_weight) in [([100.0, 60.0], 0.00147), ([-10_000.0, 10_000.0], 1.0)] {
        let mut kv = config().with_soft_cap(50.0).with_scale(1.0 / DIM as f32).init(device)?;
        let each = |values: [f32; 2]| {
            Tensor::<4>::from_data(TensorData::new(values.to_vec(), [1, 1, 2, 1]), device)
                .expand([2, KV_HEADS, 2, DIM])
        };
        kv.append(each(logits), each([0.0, 1.0]))?;
        let output = host(kv.attend(Tensor::ones([2, HEADS, 1, DIM], device))?);
        compare_vectors(output.vector(1, 1, 0), &[second_weight; DIM], 0.005)?;
    }
    Ok(())
}

fn pre_dequant_has_every_variant(device: &Device) -> Outcome {
    let config = config()
        .with_sliding_window(50)
        .with_soft_cap(1.5)
        .with_sink_logits(&[0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);
    let (cpu, bound) = (Device::flex(), tolerance(&crate::support::config().init(device)?));
    let (mut packed, mut dense) =
        (config.init(&cpu)?, config.with_mode(Mode::PreDequant).init(device)?);
    for range in [0..150, 150..300, 300..450] {
        let [own, others] =
            [device, &cpu].map(|device| Tokens::new(450, device).slice(range.clone()));
        let given = dense.forward_partial(own.queries, own.keys, own.values)?;
        let expected = packed.forward_partial(others.queries, others.keys, others.values)?;
        assert_close(given.output, expected.output, bound);
        assert_close(given.log_sum_exp, expected.log_sum_exp, bound);
    }
    Ok(())
}

/// Unquantized, so that the two devices hold the same numbers.
fn exact() -> burn_turboquant::QuantizedKvConfig {
    config().with_format("k16v16+window=0+sinks=0".parse().unwrap())
}

fn a_cache_splits_by_heads_across_devices(gpu: &Device) -> Outcome {
    let cpu = Device::flex();
    let half = |device: &Device, index: usize| {
        let own = Tokens::new(150, device)
            .map(|all| all.clone().narrow(1, index * all.dims()[1] / 2, all.dims()[1] / 2));
        let format = "k16v16+window=0+sinks=0".parse().unwrap();
        own.forward(
            &mut burn_turboquant::QuantizedKvConfig::new(KV_HEADS / 2, DIM)
                .with_format(format)
                .init(device)
                .unwrap(),
        )
    };
    let joined =
        Tensor::cat(vec![half(&cpu, 0), Tensor::from_data(half(gpu, 1).into_data(), &cpu)], 1);
    assert_close(
        joined,
        Tokens::new(150, &cpu).forward(&mut exact().init(&cpu)?),
        Tolerance::Single,
    );
    Ok(())
}

fn a_cache_splits_by_tokens_across_devices(gpu: &Device) -> Outcome {
    let cpu = Device::flex();
    let expected = Tokens::new(200, &cpu).forward(&mut exact().init(&cpu)?).narrow(2, 170, 30);
    for (first, second) in [(&cpu, gpu), (gpu, &cpu)] {
        let (mut early, mut late) = (exact().init(first)?, exact().init(second)?);
        Tokens::new(200, first).slice(0..170).append(&mut early)?;
        let Tokens { queries, keys, values } = Tokens::new(200, second).slice(170..200);
        let other = early.attend_partial(Tokens::new(200, first).slice(170..200).queries)?;
        assert_close(
            late.forward_partial(queries, keys, values)?.merge(other)?.output,
            expected.clone(),
            Tolerance::Single,
        );
    }
    Ok(())
}

fn bad_variants_are_refused(device: &Device) -> Outcome {
    let (mut early, tokens) =
        (config().with_sliding_window(50).init(device)?, Tokens::new(1, device));
    tokens.clone().append(&mut early)?;
    assert_eq!(
        early.attend_partial(tokens.queries).err(),
        Some(burn_turboquant::Error::PartialWindow)
    );

    let configs = [
        (config().with_sliding_window(0), "a sliding window of 1 to"),
        (config().with_soft_cap(0.0), "a finite soft cap above 0, got 0"),
        (config().with_soft_cap(f32::NAN), "got NaN"),
        (config().with_sink_logits(&[f32::INFINITY; HEADS]), "a finite sink logit"),
        (config().with_sink_logits(&[0.0; 4]), "expected queries with head count 4, got 6"),
    ];
    for (config, cause) in configs {
        let Tokens { queries, keys, values } = Tokens::new(1, device);
        let message = config
            .init(device)
            .and_then(|mut kv| kv.forward(queries, keys, values))
            .unwrap_err()
            .to_string();
        assert!(message.contains(cause), "{message}");
    }
    Ok(())
}
