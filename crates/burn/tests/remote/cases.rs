use crate::worker::{PLAIN, Worker, device_named};
use burn::tensor::{Device, Tensor, TensorData};
use burn_turboquant::{CapturedStep, Error, KvPoolConfig, QuantizedKv, QuantizedKvConfig, Routine};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;
use turboquant_testkit::{Outcome, Suite, register};
use turboquant_verify::{HostTensor, Tolerance, compare_vectors};

pub fn register(suite: &mut Suite) {
    let on_each_device = [
        (
            "two_workers_each_hold_half_of_the_layers",
            two_workers_each_hold_half_of_the_layers as fn(&str) -> Outcome,
        ),
        ("a_pool_forks_rolls_back_and_exports", a_pool_forks_rolls_back_and_exports),
        ("ageing_spans_and_drafts_work", ageing_spans_and_drafts_work),
        ("every_other_call_works", every_other_call_works),
    ];
    for (name, test) in on_each_device {
        suite.test(format!("cpu::{name}"), move || test("cpu"));
        suite.alone_on_each_gpu(name, move |gpu| test(&gpu.label()));
    }
    register!(suite.test: the_pages_do_not_travel, a_dead_worker_is_an_error, a_workers_refusal_is_an_error);
}

fn config() -> QuantizedKvConfig {
    QuantizedKvConfig::new(2, 64)
}

/// Queries, keys and values.
fn inputs(sequences: usize, tokens: usize, device: &Device) -> [Tensor<4>; 3] {
    [(6, 1), (2, 2), (2, 3)].map(|(heads, seed)| {
        let dims = [sequences, heads, tokens, 64];
        let values = HostTensor::normal(dims, seed + 3 * tokens as u64).data().to_vec();
        Tensor::from_data(TensorData::new(values, dims), device)
    })
}

fn forward(
    kv: &mut QuantizedKv,
    [queries, keys, values]: [Tensor<4>; 3],
) -> Result<Tensor<4>, Error> {
    kv.forward(queries, keys, values)
}

fn floats<const D: usize>(tensor: Tensor<D>) -> Vec<f32> {
    tensor.into_data().try_to_vec().unwrap()
}

/// A worker gives what its own device does here. On a GPU the two may have different plans.
fn compare(name: &str, run: impl Fn([&Device; 2]) -> Result<Vec<f32>, Error>) -> Outcome {
    let (workers, own) = ([Worker::start(name), Worker::start(name)], device_named(name));
    let (given, expected) = (run([&workers[0].device, &workers[1].device])?, run([&own; 2])?);
    compare_vectors(&given, &expected, if name == "cpu" { 1e-6 } else { Tolerance::Half.bound() })?;
    Ok(())
}

fn two_workers_each_hold_half_of_the_layers(name: &str) -> Outcome {
    compare(name, |devices| {
        let layer = |index: usize| config().init(devices[index / 2]);
        let (mut layers, mut outputs) =
            ((0..4).map(layer).collect::<Result<Vec<_>, _>>()?, Vec::new());
        // The caches grow on the way.
        for tokens in [250, 1, 10, 1] {
            let mut hidden = inputs(2, tokens, &Device::flex())[0].clone().into_data();
            for kv in &mut layers {
                let (device, x) =
                    (kv.device().clone(), Tensor::<4>::from_data(hidden, kv.device()));
                let [_, keys, values] = inputs(2, tokens, &device);
                hidden = (kv.forward(x.clone(), keys, values)? + x).into_data();
            }
            outputs.extend(hidden.try_to_vec::<f32>().unwrap());
        }
        Ok(outputs)
    })
}

fn a_pool_forks_rolls_back_and_exports(name: &str) -> Outcome {
    compare(name, |devices| {
        let pool_on = |device| KvPoolConfig::of_tokens(vec![config(); 2], 4096).init(device);
        let (mut pools, mut outputs) = ([pool_on(devices[0])?, pool_on(devices[1])?], Vec::new());
        let mut step = |pool: &mut burn_turboquant::KvPool, added: &[(_, usize)]| {
            let tokens = added.iter().map(|(_, tokens)| tokens).sum();
            let packed =
                inputs(1, tokens, pool.device()).map(|own| own.squeeze_dim::<3>(0).swap_dims(0, 1));
            let mut step = pool.step(added)?;
            for layer in 0..2 {
                let [queries, keys, values] = packed.clone();
                outputs.extend(floats(step.forward(layer, queries, keys, values)?));
            }
            step.finish()
        };
        let first = pools[0].open()?;
        step(&mut pools[0], &[(first, 200)])?;
        let second = pools[0].fork(first)?;
        pools[0].roll_back(second, 30)?;
        step(&mut pools[0], &[(first, 1), (second, 20)])?;
        let session = pools[0].export(second)?;
        let moved = pools[1].import(&session)?;
        step(&mut pools[1], &[(moved, 1)])?;
        Ok(outputs)
    })
}

fn ageing_spans_and_drafts_work(name: &str) -> Outcome {
    compare(name, |[device, _]| {
        let config = config().with_format("k4v4+aged=k2v2+age=64".parse().unwrap());
        let mut pool = KvPoolConfig::of_tokens([config], 4096).init(device)?;
        let layer = |mut step: burn_turboquant::Step| {
            let [queries, keys, values] =
                inputs(1, step.rows(), device).map(|own| own.squeeze_dim::<3>(0).swap_dims(0, 1));
            step.forward(0, queries, keys, values).map(floats)
        };
        let sequence = pool.open()?;
        let mut step = pool.step(&[(sequence, 220)])?;
        step.set_spans(sequence, &[3..9, 50..200])?;
        let mut outputs = layer(step)?;
        outputs.extend(layer(pool.draft(&[(sequence, &[None, Some(0), Some(0)])])?)?);
        pool.keep(&[(sequence, 2)])?;
        outputs.extend(layer(pool.step(&[(sequence, 1)])?)?);
        Ok(outputs)
    })
}

fn every_other_call_works(name: &str) -> Outcome {
    compare(name, |[device, other]| {
        let mut kv = config().with_soft_cap(5.0).with_sink_logits(&[0.5; 6]).init(device)?;
        kv.set_left_padding(&[0, 7])?;
        let ([_, keys, values], [queries, ..]) = (inputs(2, 60, device), inputs(2, 1, device));
        kv.append(keys, values)?;
        let partial = kv.attend_partial(queries)?;
        let mut outputs = [partial.output, partial.log_sum_exp].map(floats).concat();
        let example = inputs(2, 1, device);
        let mut step = CapturedStep::new(&mut kv, 100, &example, forward)?;
        outputs.extend(floats(step.replay(&example)?));
        drop(step);
        assert_eq!(kv.len_on_device().into_scalar::<u32>(), 61);
        outputs.extend(floats(kv.to_device(other)?.dequantize()?.1));
        Ok(outputs)
    })
}

fn the_pages_do_not_travel() -> Outcome {
    let worker = Worker::start("cpu");
    let mut kv = config().init(&worker.device)?;
    let [_, keys, values] = inputs(1, 8192, &worker.device);
    kv.append(keys, values)?;
    floats(forward(&mut kv, inputs(1, 1, &worker.device))?);
    let before = worker.bytes_moved();
    floats(forward(&mut kv, inputs(1, 1, &worker.device))?);
    let (moved, tensors) = (worker.bytes_moved() - before, 4 * 64 * (6 + 2 + 2 + 6));
    assert!((tensors..3 * tensors).contains(&moved), "{moved}");
    assert!(kv.memory().used_bytes > 100 * moved && kv.routine() == Routine::Remote);
    Ok(())
}

fn a_dead_worker_is_an_error() -> Outcome {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut worker = Worker::start("cpu");
        let device = worker.device.clone();
        let mut kv = config().init(&device).unwrap();
        floats(forward(&mut kv, inputs(1, 20, &device)).unwrap());
        worker.kill();
        let step = forward(&mut kv, inputs(1, 1, &device)).unwrap().try_into_data().map(drop);
        let growth = forward(&mut kv, inputs(1, 1000, &device)).map(drop);
        sender.send((step, growth, config().init(&device).map(drop))).unwrap();
    });
    let (step, growth, new) = receiver.recv_timeout(Duration::from_secs(120))?;
    assert!(step.is_err());
    assert!(matches!(
        [growth, new],
        [Err(Error::DeviceFailed { .. }), Err(Error::DeviceFailed { .. })]
    ));
    Ok(())
}

fn a_workers_refusal_is_an_error() -> Outcome {
    let refusal = |config: QuantizedKvConfig, worker: &Worker| {
        config.init(&worker.device).unwrap_err().to_string()
    };
    let worker = Worker::start("cpu");
    assert!(refusal(config().with_profile("own.toml"), &worker).contains("its own machine"));
    assert!(
        refusal(config(), &Worker::start(PLAIN)).contains("is no `remote::server` of this release")
    );
    let huge = KvPoolConfig::of_tokens(vec![config(); 512], 1 << 25).init(&worker.device);
    assert!(matches!(huge, Err(Error::OutOfMemory { .. })), "{huge:?}");
    Ok(())
}
