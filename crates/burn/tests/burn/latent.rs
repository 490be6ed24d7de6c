//! Latent attention: the example's absorbed layer against the expanded form in f64.

#[path = "../../examples/latent/layer.rs"]
mod layer;

use crate::Devices;
use crate::pool::support::batched;
use crate::support::*;
use burn::tensor::{Device, Tensor};
use burn_turboquant::{KvPoolConfig, Mode, QuantizedKvConfig, SparseValues, StepGraphs};
use layer::{HEAD_DIM, HEADS, LATENT_DIM, LatentAttention, ROPE_DIM, Weights};
use turboquant_testkit::{Outcome, register};
use turboquant_verify::{Tolerance, compare_vectors};

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere: the_absorbed_layer_is_the_expanded_one);
    register!(devices.alone: a_pool_serves_a_latent_under_graphs);
    register!(devices.on_cpu: a_latent_is_stored_once, latents_that_cannot_work_are_refused);
}

const WIDTH: usize = 32;

fn doubles<const D: usize>(tensor: &Tensor<D>) -> Vec<f64> {
    tensor.to_data().iter::<f32>().map(f64::from).collect()
}

fn times(vector: &[f64], matrices: &[f64], head: usize, outputs: usize) -> Vec<f64> {
    let mut sums = vec![0.0; outputs];
    let rows = matrices[head * vector.len() * outputs..].chunks(outputs);
    for (value, row) in vector.iter().zip(rows) {
        sums.iter_mut().zip(row).for_each(|(sum, weight)| *sum += value * weight);
    }
    sums
}

fn turned(vector: &[f64], position: usize) -> Vec<f64> {
    let half = ROPE_DIM / 2;
    let channel = |at: usize| {
        let (sin, cos) =
            (position as f64 / 1e4f64.powf((at % half) as f64 / half as f64)).sin_cos();
        vector[at] * cos + if at < half { -vector[at + half] } else { vector[at - half] } * sin
    };
    (0..ROPE_DIM).map(channel).collect()
}

/// Each head has keys and values of its own, as the model is trained.
fn expanded(weights: &Weights, x: &[f64]) -> Vec<f32> {
    let [query, key, value, output] =
        [&weights.query, &weights.key, &weights.value, &weights.output].map(doubles);
    let (down, mut result) = (doubles(&weights.down), vec![0.0; x.len()]);
    for head in 0..HEADS {
        let mut past: Vec<(Vec<f64>, Vec<f64>)> = Vec::new();
        for (position, (x, result)) in x.chunks(WIDTH).zip(result.chunks_mut(WIDTH)).enumerate() {
            let both = times(x, &down, 0, LATENT_DIM + ROPE_DIM);
            let (latent, rope) = both.split_at(LATENT_DIM);
            let norm =
                (latent.iter().map(|x| x * x).sum::<f64>() / LATENT_DIM as f64 + 1e-6).sqrt();
            let latent: Vec<_> = latent.iter().map(|x| x / norm).collect();
            let own = [times(&latent, &key, head, HEAD_DIM), turned(rope, position)].concat();
            past.push((own, times(&latent, &value, head, HEAD_DIM)));

            let q = times(x, &query, head, HEAD_DIM + ROPE_DIM);
            let q = [&q[..HEAD_DIM], &turned(&q[HEAD_DIM..], position)].concat();
            let logit = |key: &[f64]| key.iter().zip(&q).map(|(k, q)| k * q).sum::<f64>();
            let shares: Vec<_> =
                past.iter().map(|(key, _)| (logit(key) / (q.len() as f64).sqrt()).exp()).collect();
            let values: Vec<_> = past.iter().flat_map(|(_, value)| value).copied().collect();
            let projected = times(&times(&shares, &values, 0, HEAD_DIM), &output, head, WIDTH);
            let total: f64 = shares.iter().sum();
            result.iter_mut().zip(projected).for_each(|(sum, own)| *sum += own / total);
        }
    }
    result.into_iter().map(|value| value as f32).collect()
}

fn the_absorbed_layer_is_the_expanded_one(device: &Device) -> Outcome {
    let mut seeds = 1..;
    let mut draws =
        |count| normal([1, 1, 1, count], seeds.next().unwrap(), device).reshape([count]);
    let weights = Weights::random(WIDTH, &mut draws);
    let x = draws(150 * WIDTH).reshape([1, 150, WIDTH]);
    let expected = expanded(&weights, &doubles(&x));
    // Four bits leave a tenth of a vector as error.
    for (format, bound) in [("k16v16", Tolerance::Half.bound()), ("k8v4", 0.15)] {
        let mut layer = LatentAttention::new(weights.clone(), format.parse()?, device)?;
        let outputs = [(0, 140), (140, 1), (141, 8), (149, 1)]
            .map(|(start, count)| layer.forward(x.clone().narrow(1, start, count)).unwrap());
        let given = host(Tensor::cat(outputs.into(), 1).unsqueeze());
        compare_vectors(given.data(), &expected, bound)?;
        assert_eq!(layer.cache.len(), 150);
    }
    Ok(())
}

fn a_pool_serves_a_latent_under_graphs(device: &Device) -> Outcome {
    let config = QuantizedKvConfig::latent(256, 32);
    let all = Tokens {
        queries: normal([1, 16, 262, 288], 1, device),
        keys: normal([1, 1, 262, 32], 2, device),
        values: normal([1, 1, 262, 256], 3, device),
    };
    let mut kv = config.init(device)?;
    let expected = all.clone().forward(&mut kv);

    let mut pool = KvPoolConfig::of_tokens([config], 1024).with_max_sequences(2).init(device)?;
    let mut graphs = StepGraphs::new(|step, [q, k, v]: [Tensor<3>; 3]| step.forward(0, q, k, v));
    let mut sequence = pool.open()?;
    for range in std::iter::once(0..250).chain((250..262).step_by(3).map(|start| start..start + 3))
    {
        let Tokens { queries, keys, values } = all.slice(range.clone());
        let packed = [queries, keys, values].map(|own| own.squeeze_dim::<3>(0).swap_dims(0, 1));
        let output = graphs.run(pool.step(&[(sequence, range.len())])?, &packed)?;
        assert_close(
            batched(output),
            expected.clone().narrow(2, range.start, range.len()),
            tolerance(&kv),
        );
        let session = pool.export(sequence)?;
        pool.close(sequence)?;
        sequence = pool.import(&session)?;
    }
    assert_eq!(graphs.recorded(), usize::from(*device != Device::flex()));
    assert!(<[Tensor<4>; 2]>::from(pool.dequantize(sequence, 0)?).map(host) == contents(&kv));
    Ok(())
}

fn a_latent_is_stored_once(device: &Device) -> Outcome {
    let mut kv = QuantizedKvConfig::latent(512, 64).init(device)?;
    let mut used = || {
        kv.append(normal([1, 1, 1024, 64], 1, device), normal([1, 1, 1024, 512], 2, device))
            .unwrap();
        [kv.memory().used_bytes, kv.memory().bf16_bytes()]
    };
    let (before, after) = (used(), used());
    assert_eq!([0, 1].map(|at| (after[at] - before[at]) / 1024), [328, 1152]);
    Ok(())
}

fn latents_that_cannot_work_are_refused(device: &Device) -> Outcome {
    let latent = || QuantizedKvConfig::latent(512, 64);
    for (config, cause) in [
        (QuantizedKvConfig::latent(300, 64), "300"),
        (latent().with_format("vllm-4bit".parse()?), "vllm-4bit"),
        (latent().with_mode(Mode::PreDequant), "pre-dequant mode cannot go with a latent"),
        (latent().with_sparse_values(SparseValues::default()), "sparse values cannot go"),
    ] {
        let refusal = config.init(device).unwrap_err().to_string();
        assert!(refusal.contains(cause), "`{refusal}` lacks `{cause}`");
    }
    let tokens = |heads, dim| normal([1, heads, 2, dim], 1, device);
    let refusal = latent().init(device)?.forward(tokens(16, 64), tokens(1, 64), tokens(1, 512));
    assert!(refusal.unwrap_err().to_string().contains("576"));
    Ok(())
}
