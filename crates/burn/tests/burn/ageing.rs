//! Formats whose old pages are narrower.

use crate::Devices;
use crate::pool::support::*;
use crate::support::*;
use burn::tensor::{Device, Tensor};
use burn_turboquant::{CapturedStep, Error, Mode, PoolError, QuantizedKvConfig, Session};
use tempfile::TempDir;
use turboquant_testkit::{Outcome, register};

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere:
        each_page_is_read_in_the_format_of_its_age,
        an_ageing_sequence_forks_rolls_back_and_is_saved,
    );
    register!(devices.alone: pages_age_under_a_captured_step);
    register!(devices.on_cpu:
        a_long_prompt_takes_the_memory_of_its_old_pages,
        a_pool_takes_back_the_wide_pages,
        what_cannot_age_is_refused,
    );
}

pub fn ageing() -> QuantizedKvConfig {
    config().with_format("k4v4+aged=k2v2+age=64".parse().unwrap())
}

fn each_page_is_read_in_the_format_of_its_age(device: &Device) -> Outcome {
    let tokens = Tokens::new(600, device);
    let narrow = config().with_format("k2v2".parse()?);
    let mut caches = [ageing(), narrow, config()].map(|config| config.init(device).unwrap());
    for (end, old) in [(191, 0), (192, 128), (193, 128), (447, 256), (448, 384), (600, 512)] {
        let chunk = tokens.slice(caches[0].len()..end);
        let [output, ..] = caches.each_mut().map(|kv| chunk.clone().forward(kv));
        let [aged, narrow, wide] = caches.each_ref().map(|kv| kv.dequantize().unwrap());
        let joined = |narrow: Tensor<4>, wide: Tensor<4>| {
            let recent = wide.narrow(2, old, end - old);
            if old == 0 { recent } else { Tensor::cat(vec![narrow.narrow(2, 0, old), recent], 2) }
        };
        let (keys, values) = (joined(narrow.0, wide.0), joined(narrow.1, wide.1));
        assert!([aged.0, aged.1].map(host) == [keys.clone(), values.clone()].map(host), "at {end}");

        let last = Tokens { queries: tokens.slice(end - 1..end).queries, keys, values };
        let count = output.dims()[2];
        assert_close(
            output.narrow(2, count - 1, 1),
            dense(&last, |_, _| true),
            tolerance(&caches[0]),
        );
    }
    Ok(())
}

fn pages_age_under_a_captured_step(device: &Device) -> Outcome {
    let tokens = Tokens::new(740, device);
    let (mut kv, mut whole) = (ageing().init(device)?, ageing().init(device)?);
    let _ = tokens.slice(0..100).forward(&mut kv);
    let chunk = |start| tokens.slice(start..start + 16).inputs();
    let mut step = CapturedStep::new(&mut kv, 740, &chunk(0), |kv, [q, k, v]| kv.forward(q, k, v))?;
    assert_eq!(step.is_graph(), *device != Device::flex());
    let outputs =
        (100..740).step_by(16).map(|start| step.replay(&chunk(start))).collect::<Result<_, _>>()?;
    let expected = tokens.clone().forward(&mut whole).narrow(2, 100, 640);
    assert_close(Tensor::cat(outputs, 2), expected, tolerance(&whole));
    assert!(contents(step.caches()) == contents(&whole));
    Ok(())
}

fn a_long_prompt_takes_the_memory_of_its_old_pages(device: &Device) -> Outcome {
    let tokens = Tokens::new(8001, device);
    let [aged, narrow, wide] =
        [ageing(), config().with_format("k2v2".parse()?), config()].map(|config| {
            let mut kv = config.with_max_tokens(8192).init(device).unwrap();
            tokens.slice(0..8000).append(&mut kv).unwrap();
            tokens.slice(8000..8001).append(&mut kv).unwrap();
            kv.memory()
        });
    assert_eq!(aged.bf16_bytes(), wide.bf16_bytes());
    // The recent tier is at most four pages, and its exact tokens.
    let recent = wide.allocated_bytes * 8 / 64;
    assert!((1..recent).contains(&(aged.allocated_bytes - narrow.allocated_bytes)), "{aged:?}");
    assert!((1..recent).contains(&(aged.used_bytes - narrow.used_bytes)), "{aged:?}");
    Ok(())
}

fn an_ageing_sequence_forks_rolls_back_and_is_saved(device: &Device) -> Outcome {
    let layers = vec![ageing(), config()];
    let (mut served, folder) = (Served::new(layers.clone(), 4096, 4, device), TempDir::new()?);
    let first = served.open(&ids(0, 440));
    let second = served.pool.fork(first)?;
    let other = [ids(0, 440), ids(1000, 15)].concat();
    served.assert_goes_on(&[(first, &ids(0, 600)), (second, &other)]);

    // The third page has just aged, and is recent again.
    served.pool.roll_back(second, 16)?;
    served.assert_holds(second, &ids(0, 439));
    let path = folder.path().join("session");
    served.pool.export(second)?.save(&path)?;
    let mut restored = Served::new(layers, 4096, 4, device);
    let sequence = restored.pool.import(&Session::load(&path)?)?;
    restored.assert_goes_on(&[(sequence, &[ids(0, 439), ids(2000, 150)].concat())]);

    let refusal = served.pool.roll_back(first, 300).unwrap_err();
    assert!(matches!(refusal, Error::Pool(PoolError::RollBack { .. })), "{refusal}");
    served.assert_holds(first, &ids(0, 600));
    let plain = &mut Served::usual(8, device).pool;
    assert!(matches!(plain.import(&Session::load(&path)?), Err(Error::Session(_))));
    Ok(())
}

fn a_pool_takes_back_the_wide_pages(device: &Device) -> Outcome {
    let [aged, narrow, wide] =
        [ageing(), config().with_format("k2v2".parse()?), config()].map(|config| {
            let mut served = Served::new(vec![config], 4096, 2, device);
            let sequence = served.open(&ids(0, 3000));
            served.step(&[(sequence, &[1])]).unwrap();
            served.pool.usage().live_bytes
        });
    // Of 24 pages, two are recent.
    assert_eq!(aged, narrow + 2 * wide / 24);
    Ok(())
}

fn what_cannot_age_is_refused(device: &Device) -> Outcome {
    for (config, cause) in [
        (ageing().with_mode(Mode::PreDequant), "pre-dequant mode cannot go with an ageing format"),
        (ageing().with_max_bytes(1 << 20), "`with_max_bytes` cannot go with an ageing format"),
    ] {
        let refusal = config.init(device).unwrap_err().to_string();
        assert!(refusal.starts_with(cause), "{refusal}");
    }
    Ok(())
}
