//! A whole model's decode step, with seeded weights: from tokens to the next tokens.

use crate::burn_peer::{BurnDevice, attend, cache_dims};
use anyhow::ensure;
use burn::tensor::{DType, Int, Tensor};
use burn_turboquant::{CapturedStep, KvPoolConfig, QuantizedKv, SequenceId};
use serde::{Deserialize, Serialize};
use std::time::Instant;
use turboquant_autotune::trial::{Cell, Timing};
use turboquant_llama::{AttentionInputs, Llama, LlamaConfig, ModelCache, ModelShape};
use turboquant_verify::compare_vectors;

/// Room for the tokens that the warm-up and the samples append.
const SPARE_TOKENS: usize = 1024;
/// Between a replayed step and a plain one, whose plans may round differently in each layer.
const REPLAY_ERROR: f64 = 0.05;

/// The sizes of a Llama, other than its heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ModelSize {
    pub layers: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub vocab_size: usize,
}

pub(crate) type Timer = fn(&Llama, BurnDevice, &Cell) -> anyhow::Result<Timing>;

pub(crate) fn config(size: ModelSize, cell: &Cell) -> anyhow::Result<LlamaConfig> {
    let ModelSize { layers, hidden_size, intermediate_size, vocab_size } = size;
    let (heads, kv_heads, head_dim) = (cell.heads.query, cell.heads.kv, cell.heads.dim);
    Ok(LlamaConfig::of_shape(ModelShape {
        vocab_size,
        hidden_size,
        intermediate_size,
        layers,
        heads,
        kv_heads,
        head_dim,
    })?)
}

pub(crate) fn get_or_seed<'a>(
    model: &'a mut Option<Llama>,
    burn: BurnDevice,
    size: ModelSize,
    cell: &Cell,
) -> anyhow::Result<&'a Llama> {
    Ok(match model {
        Some(model) => model,
        None => {
            model.insert(Llama::seeded(&config(size, cell)?, 1, burn.dtype().into(), burn.device)?)
        }
    })
}

fn first_tokens(model: &Llama, cell: &Cell) -> anyhow::Result<Tensor<2, Int>> {
    let token = |sequence| [(sequence % model.config().vocab_size) as u32];
    Ok(model.tokens(&(0..cell.batch.sequences()).map(token).collect::<Vec<_>>())?)
}

fn greedy(model: &Llama, hidden: Tensor<3>) -> Tensor<2, Int> {
    model.logits(hidden).argmax(2).flatten(1, 2)
}

fn download<const D: usize>(tensor: Tensor<D>) -> anyhow::Result<Vec<f32>> {
    Ok(tensor.try_into_data()?.convert_dtype(DType::F32).try_to_vec()?)
}

/// Through a [`CapturedStep`], with each step's tokens fed to the next.
pub(crate) fn time_quantized(
    model: &Llama,
    burn: BurnDevice,
    cell: &Cell,
) -> anyhow::Result<Timing> {
    let (dims, mut cache) = (cache_dims(cell), model.new_cache(cell.format)?);
    burn.require_memory(cell, 1)?;
    let (keys, values) = (burn.normal(dims), burn.normal(dims));
    let max_tokens = dims[2] + SPARE_TOKENS;
    let fill = |cache: &mut ModelCache| {
        cache.as_mut().iter_mut().try_for_each(|layer: &mut QuantizedKv| {
            layer.reset();
            layer.reserve(max_tokens)?;
            layer.append(keys.clone(), values.clone())
        })
    };
    let mut tokens = first_tokens(model, cell)?;
    fill(&mut cache)?;
    let expected = download(model.forward(tokens.clone(), &mut cache)?)?;
    fill(&mut cache)?;

    let mut step = CapturedStep::new(&mut cache, max_tokens, &tokens, |cache, tokens| {
        let hidden = model.forward(tokens, cache)?;
        Ok::<_, turboquant_llama::Error>((greedy(model, hidden.clone()), hidden))
    })?;
    ensure!(step.is_graph() || !burn.is_gpu, "the step could not be captured as a graph");
    compare_vectors(&download(step.replay(&tokens)?.1)?, &expected, REPLAY_ERROR)?;
    Timing::measure(|| {
        let (outputs, time) = burn.time_of(|| step.replay(&tokens))?;
        tokens = outputs?.0;
        Ok(time)
    })
}

/// As a server runs it: through a pool and its graphs, with lengths from half of the cell's to one and a half times
/// that. The clock runs from tokens on the host to the next ones there.
pub(crate) fn time_pooled(model: &Llama, burn: BurnDevice, cell: &Cell) -> anyhow::Result<Timing> {
    let [sequences, heads, mean, dim] = cache_dims(cell);
    burn.require_memory(cell, 1)?;
    let config = KvPoolConfig::of_tokens(
        model.cache_configs(&cell.format.into())?,
        sequences * (mean + SPARE_TOKENS),
    );
    let mut pool = config
        .with_dtype(model.dtype())
        .with_max_sequences(sequences)
        .with_step_tokens(2 * mean)
        .init(burn.device)?;
    let mut batch = Vec::new();
    for index in 0..sequences {
        let length =
            if sequences == 1 { mean } else { mean.div_ceil(2) + mean * index / (sequences - 1) };
        let [keys, values] = [(); 2].map(|()| burn.normal([1, length, heads, dim]).squeeze_dim(0));
        let sequence = pool.open()?;
        let mut step = pool.step(&[(sequence, length)])?;
        (0..model.config().layers)
            .try_for_each(|layer| step.append(layer, keys.clone(), values.clone()))?;
        step.finish()?;
        batch.push(sequence);
    }

    let (mut stepper, mut tokens) = (model.stepper(), vec![0; sequences]);
    let expected = download(model.step(&mut pool, &parts(&batch, &tokens))?)?;
    batch.iter().try_for_each(|&sequence| pool.roll_back(sequence, 1))?;
    compare_vectors(
        &download(stepper.step(&mut pool, &parts(&batch, &tokens))?)?,
        &expected,
        REPLAY_ERROR,
    )?;
    ensure!(stepper.graphs() == 1 || !burn.is_gpu, "the step could not be captured as a graph");
    Timing::measure(|| {
        let start = Instant::now();
        tokens = stepper
            .step(&mut pool, &parts(&batch, &tokens))?
            .argmax(1)
            .try_into_data()?
            .iter()
            .collect();
        Ok(start.elapsed().as_secs_f64() * 1e6)
    })
}

fn parts<'a>(batch: &[SequenceId], tokens: &'a [u32]) -> Vec<(SequenceId, &'a [u32])> {
    batch.iter().copied().zip(tokens.chunks(1)).collect()
}

/// As kind to a dense cache as can be: its length is fixed, so it needs no mask, and the new token is
/// not even written to it.
pub(crate) fn time_dense(model: &Llama, burn: BurnDevice, cell: &Cell) -> anyhow::Result<Timing> {
    burn.require_autotune()?;
    burn.require_memory(cell, model.config().layers)?;
    let (dims, tokens) = (cache_dims(cell), first_tokens(model, cell)?);
    let caches: Vec<_> =
        (0..model.config().layers).map(|_| [burn.normal(dims), burn.normal(dims)]).collect();
    let position = Tensor::<1, Int>::full([1], dims[2] as i32, burn.device);
    let attend =
        |layer: usize, inputs: AttentionInputs| Ok(attend(inputs.queries, caches[layer].clone()));
    burn.time_replays(1, || {
        model
            .forward_with(tokens.clone(), position.clone(), attend)
            .map(|hidden| greedy(model, hidden))
    })
}
