//! Bad input: a typed error that says what was expected and what was given, and no change.

use crate::Devices;
use crate::support::*;
use burn::tensor::{DType, Device, DeviceKind, Tensor};
use burn_turboquant::{Error, KvPool, KvPoolConfig, QuantizedKvConfig};
use turboquant_kernels::Runtime;
use turboquant_testkit::{Outcome, register};

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere: bad_tensors_leave_the_cache_unchanged, bad_settings_are_refused);
    let Devices(suite) = devices;
    register!(suite.test: a_pool_larger_than_any_memory_is_refused);
    // A wgpu device may share the host's memory, which is not safe to use up.
    let name = "gpu::a_full_device_costs_no_token";
    match suite.gpus().into_iter().find(|gpu| gpu.runtime != Runtime::Wgpu) {
        Some(gpu) => suite.alone(name, || a_full_device_costs_no_token(&Device::new(gpu.device))),
        None => suite.ignore(name, "it needs CUDA or HIP"),
    }
    register!(suite.test: a_refused_first_append_fixes_nothing, an_absent_device_is_refused);
}

fn bad_tensors_leave_the_cache_unchanged(device: &Device) -> Outcome {
    let mut kv = config().init(device)?;
    Tokens::new(50, device).append(&mut kv)?;
    let before = contents(&kv);

    let (queries, chunk) = ([2, HEADS, 1, DIM], [2, KV_HEADS, 1, DIM]);
    let cases = [
        (
            [queries, [3, 2, 1, 64], chunk],
            "expected keys with batch size 2, got 3 (their shape is [3, 2, 1, 64]",
        ),
        ([queries, [2, 1, 2, 64], chunk], "expected keys with head count 2, got 1"),
        ([queries, chunk, [2, 2, 5, 64]], "expected values with token count 1, got 5"),
        ([queries, chunk, [2, 2, 1, 32]], "expected values with head dim 64, got 32"),
        (
            [queries, [2, 2, 0, 64], chunk],
            "expected keys with at least one element, got shape [2, 2, 0, 64]",
        ),
        ([[2, 6, 2, 64], chunk, chunk], "expected queries with token count 1, got 2"),
        (
            [[2, 7, 1, 64], chunk, chunk],
            "expected a multiple of the 2 KV heads as query heads, got 7",
        ),
    ];
    for (dims, message) in cases {
        let [queries, keys, values] = dims.map(|dims| Tensor::<4>::zeros(dims, device));
        let refusal = kv.forward(queries, keys, values).unwrap_err().to_string();
        assert!(refusal.starts_with(message), "{refusal}");
    }
    let refusal = kv.attend(Tensor::zeros(queries, (device, DType::F16))).unwrap_err();
    assert_eq!(refusal.to_string(), "expected queries of dtype f32, got f16");

    assert_eq!((kv.len(), contents(&kv)), (50, before));
    Ok(())
}

fn bad_settings_are_refused(device: &Device) -> Outcome {
    let refusal = |config: QuantizedKvConfig| config.init(device).unwrap_err().to_string();
    assert_eq!(
        refusal(QuantizedKvConfig::new(8, 63)),
        "expected an even head dim from 2 to 576, got 63"
    );
    assert_eq!(refusal(QuantizedKvConfig::new(0, 64)), "expected 1 to 1024 KV heads, got 0");
    assert_eq!(refusal(config().with_scale(f32::NAN)), "expected a finite scale, got NaN");
    assert_eq!(config().init(device)?.dequantize().unwrap_err(), Error::Empty);
    Ok(())
}

fn a_refused_first_append_fixes_nothing() -> Outcome {
    let device = Device::flex();
    let (tokens, mut kv) = (Tokens::new(5, &device), config().init(&device)?);
    let refusal = tokens.map(|tensor| tensor.cast(DType::F64)).append(&mut kv).unwrap_err();
    assert_eq!(
        refusal.to_string(),
        "expected one of the dtypes f32, f16, bf16 on this device, got f64"
    );
    tokens.map(|tensor| tensor.narrow(0, 0, 1).cast(DType::BF16)).append(&mut kv)?;
    assert_eq!(kv.dims(), [1, KV_HEADS, 5, DIM]);
    Ok(())
}

fn an_absent_device_is_refused() -> Outcome {
    let refusal = config().init(&Device::wgpu(DeviceKind::DiscreteGpu(99))).unwrap_err();
    assert!(
        matches!(&refusal, Error::UnsupportedDevice { reason, .. } if reason.contains("no such device")),
        "{refusal}"
    );
    Ok(())
}

/// Each layer takes `mebibytes` or a little more.
fn pool_of(layers: usize, mebibytes: usize, device: &Device) -> Result<KvPool, Error> {
    let layers = vec![QuantizedKvConfig::new(8, 128); layers];
    KvPoolConfig::of_tokens(layers, mebibytes << 10).with_max_sequences(1).init(device)
}

fn a_pool_larger_than_any_memory_is_refused() -> Outcome {
    let refusal = pool_of(1 << 15, 8 << 10, &Device::flex()).unwrap_err();
    assert!(matches!(refusal, Error::OutOfMemory { needed } if needed > 1 << 48), "{refusal}");
    Ok(())
}

fn a_full_device_costs_no_token(device: &Device) -> Outcome {
    let mut kv = config().init(device)?;
    Tokens::new(50, device).append(&mut kv)?;
    let before = contents(&kv);
    assert!(matches!(pool_of(1024, 1024, device), Err(Error::OutOfMemory { .. })));

    let pools: Vec<KvPool> = (0..1024).map_while(|_| pool_of(1, 1024, device).ok()).collect();
    assert!((1..1024).contains(&pools.len()), "{} GiB fit", pools.len());
    // About 2 GiB.
    let refusal = kv.reserve(1 << 23).unwrap_err();
    assert!(matches!(refusal, Error::OutOfMemory { .. }), "{refusal}");

    drop(pools);
    kv.reserve(1 << 23)?;
    assert_eq!(contents(&kv), before);
    drop(kv);
    device.sync()?;
    device.memory_cleanup();
    Ok(())
}
