use crate::Devices;
use crate::support::*;
use burn::tensor::{Device, Tensor};
use burn_turboquant::{CapturedStep, Error, QuantizedKv, Routine};
use turboquant_testkit::{Outcome, register};

pub fn register(devices: &mut Devices) {
    register!(devices.alone:
        replays_give_what_plain_steps_give,
        a_step_captured_at_200_replays_up_to_4097,
        a_replay_takes_the_balance,
        a_replay_that_is_refused_changes_nothing,
        a_step_that_cannot_be_captured_changes_nothing,
    );
    register!(devices.alone_on_each_gpu: burns_own_capture_is_refused);
}

fn filled(tokens: &Tokens, length: usize) -> QuantizedKv {
    let mut kv = config().init(&tokens.keys.device()).unwrap();
    tokens.slice(0..length).append(&mut kv).unwrap();
    kv
}

/// The step uses the position, and its eight tokens would wrap the ring if a warm-up were kept.
fn replays_give_what_plain_steps_give(device: &Device) -> Outcome {
    let tokens = Tokens::new(300, device);
    let step = |kv: &mut QuantizedKv, [queries, keys, values]: [Tensor<4>; 3]| {
        let position = kv.len_on_device();
        let gain = position.clone().float().reshape([1, 1, 1, 1]) / 200.0;
        Ok::<_, Error>((kv.forward(queries * gain, keys, values)?, position))
    };
    let [mut plain, mut replayed] = [(); 2].map(|()| filled(&tokens, 132));
    let is_gpu = plain.routine() != Routine::Cpu;

    let mut captured = CapturedStep::new(&mut replayed, 300, &tokens.slice(0..8).inputs(), step)?;
    assert_eq!(captured.is_graph(), is_gpu);
    assert_eq!(contents(captured.caches()), contents(&plain));
    let allocated = captured.caches().memory().allocated_bytes;

    let starts = (132..300).step_by(8);
    let chunk = |start: usize| tokens.slice(start..start + 8).inputs();
    let results: Vec<_> = starts.clone().map(|start| captured.replay(&chunk(start))).collect();
    assert_eq!(captured.caches().memory().allocated_bytes, allocated);
    drop(captured);

    for (start, result) in starts.zip(results) {
        let (output, position) = result?;
        assert_eq!(position.into_data().try_to_vec::<u32>().unwrap(), [start as u32]);
        assert_close(output, step(&mut plain, chunk(start))?.0, tolerance(&plain));
    }
    // The cache is free to grow again.
    for kv in [&mut plain, &mut replayed] {
        tokens.clone().append(kv)?;
    }
    assert_eq!((replayed.len(), contents(&replayed)), (600, contents(&plain)));
    Ok(())
}

fn a_step_captured_at_200_replays_up_to_4097(device: &Device) -> Outcome {
    let tokens = Tokens::new(4097, device);
    let chunk = |start: usize| tokens.slice(start..start + 9).inputs();
    let [mut plain, mut replayed] = [(); 2].map(|()| filled(&tokens, 200));
    let _ = tokens.slice(200..4088).forward(&mut plain);
    let mut step =
        CapturedStep::new(&mut replayed, 4097, &chunk(0), |kv, [q, k, v]| kv.forward(q, k, v))?;
    (200..4088).step_by(9).try_for_each(|start| step.replay(&chunk(start)).map(drop))?;
    assert_close(
        step.replay(&chunk(4088))?,
        tokens.slice(4088..4097).forward(&mut plain),
        tolerance(&plain),
    );
    assert!(step.caches().len() == 4097 && contents(step.caches()) == contents(&plain));
    Ok(())
}

/// It is captured before any token is coded. Its warm-up takes a balance from other tokens, which must not stay.
fn a_replay_takes_the_balance(device: &Device) -> Outcome {
    let mut tokens = Tokens::new(64, device);
    let gains = (normal([1, 1, 1, DIM], 9, device) * 1.5).exp();
    (tokens.keys, tokens.queries) = (tokens.keys * gains.clone(), tokens.queries / gains);
    let [mut plain, mut replayed] = [(); 2].map(|()| config().init(device).unwrap());
    let _ = [tokens.clone().forward(&mut plain), tokens.slice(0..8).forward(&mut replayed)];
    let other = Tokens::new(8, device).inputs();
    let mut step =
        CapturedStep::new(&mut replayed, 64, &other, |kv, [q, k, v]| kv.forward(q, k, v))?;
    (8..64)
        .step_by(8)
        .try_for_each(|start| step.replay(&tokens.slice(start..start + 8).inputs()).map(drop))?;
    assert_eq!(contents(step.caches()), contents(&plain));
    Ok(())
}

fn a_replay_that_is_refused_changes_nothing(device: &Device) -> Outcome {
    let tokens = Tokens::new(40, device);
    let (mut kv, token) = (filled(&tokens, 39), tokens.slice(39..40).inputs());
    let mut step = CapturedStep::new(&mut kv, 40, &token, |kv, [q, k, v]| kv.forward(q, k, v))?;
    let refusal = step.replay(&tokens.slice(0..2).inputs()).unwrap_err().to_string();
    assert!(
        refusal.contains("[2, 6, 1, 64] in f32") && refusal.contains("got [2, 6, 2, 64]"),
        "{refusal}"
    );
    step.replay(&token)?;
    assert_eq!(step.replay(&token).unwrap_err(), Error::Budget { needed: 41, available: 40 });
    assert_eq!(contents(step.caches()), contents(&filled(&tokens, 40)));
    Ok(())
}

fn a_step_that_cannot_be_captured_changes_nothing(device: &Device) -> Outcome {
    type Step = fn(&mut QuantizedKv, [Tensor<4>; 3]) -> Result<Tensor<4>, Error>;
    let tokens = Tokens::new(60, device);
    let (mut kv, chunk) = (filled(&tokens, 50), tokens.slice(0..30).inputs());
    let before = contents(&kv);
    let appends_twice: Step =
        |kv, [q, k, v]| kv.append(k.clone(), v.clone()).and_then(|()| kv.forward(q, k, v));
    let resets: Step = |kv, [q, k, v]| {
        kv.reset();
        kv.forward(q, k, v)
    };
    for (step, expected) in [
        (appends_twice, Error::Budget { needed: 110, available: 100 }),
        (resets, Error::Capture { reason: "it resets or replaces a cache" }),
    ] {
        assert_eq!(CapturedStep::new(&mut kv, 100, &chunk, step).err(), Some(expected));
        assert_eq!(contents(&kv), before);
    }
    kv.reset();
    assert_eq!(CapturedStep::new(&mut kv, 100, &chunk, resets).err(), Some(Error::Empty));
    Ok(())
}

/// It runs its closure several times, and its replays would pass the cache by.
fn burns_own_capture_is_refused(device: &Device) -> Outcome {
    let tokens = Tokens::new(101, device);
    let mut kv = filled(&tokens, 100);
    let before = contents(&kv);
    let mut results = Vec::new();
    drop(burn::tensor::capture(device, || results.push(tokens.slice(100..101).append(&mut kv))));
    assert!(
        !results.is_empty()
            && results.iter().all(|result| matches!(result, Err(Error::Capture { .. }))),
        "{results:?}"
    );
    assert_eq!((kv.len(), contents(&kv)), (100, before));
    Ok(tokens.slice(100..101).append(&mut kv)?)
}
