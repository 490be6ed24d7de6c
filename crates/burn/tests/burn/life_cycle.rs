//! Growing, reserving, resetting and copying.

use crate::Devices;
use crate::support::*;
use burn::tensor::Device;
use burn_turboquant::{Error, Memory};
use turboquant_testkit::{Outcome, register};

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere:
        memory_counts_what_is_stored,
        reserved_room_is_allocated_once,
        a_budget_refuses_what_does_not_fit,
        a_reset_cache_is_a_new_one,
        a_copy_goes_its_own_way,
    );
}

fn memory_counts_what_is_stored(device: &Device) -> Outcome {
    let mut kv = config().init(device)?;
    assert_eq!((kv.dims(), kv.memory()), ([0, KV_HEADS, 0, DIM], Memory::default()));
    Tokens::new(1000, device).append(&mut kv)?;
    let memory = kv.memory();
    assert_eq!(kv.dims(), [2, KV_HEADS, 1000, DIM]);
    // Four streams, each of 980 coded tokens, 8 offsets and 36 exact tokens in f32.
    assert_eq!(memory.used_bytes, 4 * (980 * 70 + 8 * 256 + 36 * 768 + 288));
    assert_eq!(memory.allocated_bytes, 4 * (8 * (128 * 70 + 256) + 36 * 768 + 288 + 4) + 16 * 4);
    assert_eq!((memory.dense_bytes, memory.bf16_bytes()), (4 * 1000 * 512, 4 * 1000 * 256));
    Ok(())
}

fn reserved_room_is_allocated_once(device: &Device) -> Outcome {
    let (tokens, mut kv) = (Tokens::new(100, device), config().init(device)?);
    for total in [1000, 3000] {
        kv.reserve(total)?;
        tokens.clone().append(&mut kv)?;
        let allocated = kv.memory().allocated_bytes;
        while kv.len() < total {
            tokens.clone().append(&mut kv)?;
        }
        assert_eq!(kv.memory().allocated_bytes, allocated);
        assert!(allocated < kv.memory().used_bytes * 105 / 100);
    }
    assert!(matches!(kv.reserve(usize::MAX), Err(Error::Capacity { needed: usize::MAX, .. })));
    Ok(())
}

fn a_budget_refuses_what_does_not_fit(device: &Device) -> Outcome {
    let tokens = Tokens::new(300, device);
    for (config, available) in
        [(config().with_max_tokens(200), 200), (config().with_max_bytes(200_000), 256)]
    {
        let mut kv = config.init(device)?;
        tokens.slice(0..100).append(&mut kv)?;
        let (before, memory) = (contents(&kv), kv.memory());
        assert!(memory.allocated_bytes <= 200_000);

        assert_eq!(
            tokens.slice(100..300).append(&mut kv),
            Err(Error::Budget { needed: 300, available })
        );
        assert_eq!((contents(&kv), kv.memory()), (before, memory));
        tokens.slice(100..available).append(&mut kv)?;
        assert_eq!(kv.memory().allocated_bytes, memory.allocated_bytes);
    }
    Ok(())
}

fn a_reset_cache_is_a_new_one(device: &Device) -> Outcome {
    let (tokens, mut kv) = (Tokens::new(150, device), config().init(device)?);
    tokens.map(|tensor| tensor * f32::NAN).append(&mut kv)?;
    for tokens in [tokens.slice(0..60), tokens.map(|tensor| tensor.narrow(0, 0, 1))] {
        kv.reset();
        assert_eq!(kv.attend(tokens.queries.clone()).unwrap_err(), Error::Empty);
        assert_eq!(
            host(tokens.clone().forward(&mut kv)),
            host(tokens.forward(&mut config().init(device)?))
        );
    }
    Ok(())
}

fn a_copy_goes_its_own_way(device: &Device) -> Outcome {
    let (tokens, mut parent) = (Tokens::new(120, device), config().init(device)?);
    tokens.slice(0..60).append(&mut parent)?;
    let mut child = parent.to_device(device)?;
    tokens.slice(60..120).append(&mut child)?;
    tokens.slice(0..60).append(&mut parent)?;

    let mut cold = config().init(device)?;
    tokens.append(&mut cold)?;
    assert_eq!(contents(&child), contents(&cold));
    assert_ne!(contents(&parent), contents(&cold));
    Ok(())
}
