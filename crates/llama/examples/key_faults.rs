//! What the default format loses when a model's keys are given a fault that leaves its function as it is.
//!
//! usage: key_faults MODEL TEXT WINDOWS DEVICE. It prints JSON, as `benches/quality/run.sh` keeps it.

use burn::tensor::activation::{log_softmax, softmax};
use burn::tensor::{Device, FloatDType, Int, Tensor, TensorData};
use burn_turboquant::QuantizedKv;
use serde_json::json;
use std::error::Error;
use turboquant_kernels::Gpu;
use turboquant_llama::quality::Windows;
use turboquant_llama::{AttentionInputs, Checkpoint, Llama, Tokenizer};

const CONTEXT: usize = 2048;

type Attend = fn(&mut QuantizedKv, AttentionInputs) -> Result<Tensor<4>, turboquant_llama::Error>;

fn plain(
    cache: &mut QuantizedKv,
    inputs: AttentionInputs,
) -> Result<Tensor<4>, turboquant_llama::Error> {
    Ok(cache.forward(inputs.queries, inputs.keys, inputs.values)?)
}

/// Two slow RoPE pairs of each key times 30, and of each query over 30.
fn rescaled(
    cache: &mut QuantizedKv,
    inputs: AttentionInputs,
) -> Result<Tensor<4>, turboquant_llama::Error> {
    let half = inputs.keys.dims()[3] / 2;
    let gains =
        table(
            1,
            &inputs.keys,
            |_, channel| if [2, 7].contains(&(half - channel % half)) { 30.0 } else { 1.0 },
        );
    Ok(cache.forward(inputs.queries / gains.clone(), inputs.keys * gains, inputs.values)?)
}

/// A bias of 50 usual spreads on one pair, which turns a radian in a page. It is taken out again of what
/// the cache decodes to.
fn turning(
    cache: &mut QuantizedKv,
    inputs: AttentionInputs,
) -> Result<Tensor<4>, turboquant_llama::Error> {
    let AttentionInputs { queries, keys, values, .. } = inputs;
    let ([_, heads, tokens, dim], kv_heads) = (queries.dims(), keys.dims()[1]);
    let wave = table(tokens, &keys, |token, channel| {
        let (sin, cos) = (token as f32 / 128.0).sin_cos();
        cos * f32::from(channel == dim / 4) + sin * f32::from(channel == dim / 4 + dim / 2)
    });
    let bias = wave * keys.clone().var(2).sqrt().sort(3).narrow(3, dim / 2, 1) * 50.0;
    let _ = cache.forward(queries.clone(), keys.clone() + bias.clone(), values.clone())?;
    let (coded_keys, coded_values) = cache.dequantize()?;

    let (format, rows) = (cache.format(), heads / kv_heads * tokens);
    let positions = Tensor::<1, Int>::arange(0..tokens as i64, &keys.device());
    let of_key = positions.clone().reshape([1, 1, 1, tokens]).expand([1, kv_heads, rows, tokens]);
    let age = positions.repeat_dim(0, heads / kv_heads).reshape([1, 1, rows, 1]) - of_key.clone();
    let is_coded = (age.clone().greater_equal_elem(format.window_tokens() as i64))
        .bool_and(of_key.greater_equal_elem(format.sink_tokens() as i64));
    let queries = queries.reshape([1, kv_heads, rows, dim]) / (dim as f32).sqrt();
    let [exact, coded] =
        [keys.clone(), coded_keys - bias].map(|keys| queries.clone().matmul(keys.swap_dims(2, 3)));
    let logits = exact.mask_where(is_coded.clone(), coded).mask_fill(age.lower_elem(0), f32::MIN);
    let weights = softmax(logits, 3);
    let on_exact = weights.clone().mask_fill(is_coded, 0.0);
    let output = (weights - on_exact.clone()).matmul(coded_values) + on_exact.matmul(values);
    Ok(output.reshape([1, heads, tokens, dim]))
}

/// `[1, 1, tokens, dim]`, from each token and channel.
fn table(tokens: usize, like: &Tensor<4>, value: impl Fn(usize, usize) -> f32) -> Tensor<4> {
    let dim = like.dims()[3];
    let values = (0..tokens * dim).map(|index| value(index / dim, index % dim));
    Tensor::from_data(TensorData::new(values.collect(), [1, 1, tokens, dim]), &like.device())
}

/// Log-probabilities after the second half of a window.
fn predict(
    model: &Llama,
    window: &[u32],
    format: &str,
    attend: Attend,
) -> Result<Tensor<3>, Box<dyn Error>> {
    let (mut cache, start) =
        (model.new_cache(format.parse()?)?, Tensor::zeros([1], model.device()));
    let tokens = model.tokens(&[window])?;
    let hidden = model
        .forward_with(tokens, start, |layer, inputs| attend(&mut cache.as_mut()[layer], inputs))?;
    Ok(log_softmax(model.logits(hidden.narrow(1, CONTEXT / 2 - 1, CONTEXT / 2)), 2))
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [name, path, count, device] = &arguments[..] else {
        return Err("usage: key_faults MODEL TEXT WINDOWS DEVICE".into());
    };
    let (checkpoint, count) = (Checkpoint::open(name)?, count.parse()?);
    let tokenizer = Tokenizer::load(&checkpoint)?;
    let tokens = tokenizer.encode(&std::fs::read_to_string(path)?)?;
    let windows =
        Windows::spread(&tokens, CONTEXT, count)?.starting_with(&tokenizer.start_tokens()?);
    let device =
        if device == "cpu" { Device::flex() } else { Device::new(Gpu::named(device)?.device) };
    let model = Llama::load(&checkpoint, FloatDType::F32, &device)?;

    let faults: [(&str, Attend); 3] =
        [("none", plain), ("rescaled", rescaled), ("turning", turning)];
    let mut sums = [[0.0; 2]; 3];
    for (text, windows) in [windows.clone(), windows.for_recall()].iter().enumerate() {
        for window in windows.iter() {
            let exact = predict(&model, &window, "k16v16", plain)?;
            for (sums, (_, attend)) in sums.iter_mut().zip(faults) {
                let gap = exact.clone() - predict(&model, &window, "k4v4", attend)?;
                sums[text] += (exact.clone().exp() * gap).sum_dim(2).mean().into_scalar::<f32>()
                    / count as f32;
            }
        }
    }
    let row = |((fault, _), [kl, recall]): (&(&str, _), [f32; 2])| json!({"fault": fault, "kl": kl, "recall_kl": recall});
    println!("{:#}", json!(faults.iter().zip(sums).map(row).collect::<Vec<_>>()));
    Ok(())
}
