//! Spans that attend both ways, attention in chunks, and layers that share a cache.

use crate::Devices;
use crate::pool::support::*;
use crate::support::*;
use burn::tensor::{Device, Tensor};
use burn_turboquant::{CapturedStep, Error, KvPoolConfig, Mode, QuantizedKvConfig};
use turboquant_testkit::{Outcome, register};
use turboquant_verify::Tolerance;

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere:
        a_token_in_a_span_sees_all_of_it,
        a_pools_spans_are_those_of_a_cache,
        a_query_sees_only_its_chunk,
        a_layer_reads_the_cache_of_another,
    );
    register!(devices.alone: a_captured_step_passes_from_chunk_to_chunk);
    register!(devices.on_cpu: masks_that_cannot_work_are_refused);
}

/// It differs from dense attention only by rounding to f16.
fn lossless() -> QuantizedKvConfig {
    config().with_format("k16v16".parse().unwrap())
}

fn a_token_in_a_span_sees_all_of_it(device: &Device) -> Outcome {
    let (tokens, mut kv) = (Tokens::new(230, device), lossless().init(device)?);
    let _ = tokens.slice(0..30).forward(&mut kv);
    let spans = [vec![0..3, 10..150], vec![195..197, 197..200]];
    let Tokens { queries, keys, values } = tokens.slice(30..230);
    let output = kv.forward_with_spans(queries, keys, values, &spans)?;
    for (sequence, spans) in spans.iter().enumerate() {
        let sees = |query: usize, key: usize| {
            let has =
                |span: &std::ops::Range<usize>, at| (span.start + 30..span.end + 30).contains(at);
            key <= query || spans.iter().any(|span| has(span, &query) && has(span, &key))
        };
        let own = |tensor: Tensor<4>| tensor.narrow(0, sequence, 1);
        let expected = dense(&tokens.map(own), sees).narrow(2, 30, 200);
        assert_close(own(output.clone()), expected, Tolerance::Half);
    }
    Ok(())
}

fn a_pools_spans_are_those_of_a_cache(device: &Device) -> Outcome {
    let mut served = Served::new(vec![config()], 1024, 4, device);
    let (chat, image) = (served.open(&ids(0, 150)), served.pool.open()?);
    let [queries, keys, values] = inputs(&[ids(150, 1), ids(500, 180)].concat(), 0, device);
    let (mut step, spans) = (served.pool.step(&[(chat, 1), (image, 180)])?, [2..9, 20..170]);
    step.set_spans(image, &spans)?;
    let output = batched(step.forward(0, queries.clone(), keys.clone(), values.clone())?);
    step.finish()?;

    let (cold, expected) = served.cold(0, &ids(0, 151), 1);
    assert_close(output.clone().narrow(2, 0, 1), expected, tolerance(&cold));
    let [queries, keys, values] = [queries, keys, values].map(|own| batched(own.narrow(0, 1, 180)));
    let expected =
        config().init(device)?.forward_with_spans(queries, keys, values, &[spans.into()])?;
    assert_close(output.narrow(2, 1, 180), expected, tolerance(&cold));

    // The same ids may stand for another image.
    served.pool.retire(image, "", &ids(500, 180))?;
    assert_eq!(served.pool.resume("", &ids(500, 181))?.tokens, 0);
    Ok(())
}

fn a_query_sees_only_its_chunk(device: &Device) -> Outcome {
    let (tokens, config) = (Tokens::new(1000, device), lossless().with_chunked_attention(150));
    let expected = dense(&tokens, |query, key| key <= query && key / 150 == query / 150);
    let mut kv = config.init(device)?;
    for count in [1, 9, 139, 1, 1, 40, 59].into_iter().cycle().take(28) {
        let start = kv.len();
        let output = tokens.slice(start..start + count).forward(&mut kv);
        assert_close(output, expected.clone().narrow(2, start, count), Tolerance::Half);
    }
    assert_eq!(kv.dequantize()?.0.dims()[2], 100);
    assert!(kv.memory().allocated_bytes < 1000 * 2 * KV_HEADS * DIM * 4 * 3 / 4);

    let mut served = Served::new(vec![config.with_format("k4v4".parse()?)], 1024, 2, device);
    let sequence = served.open(&ids(0, 295));
    served.assert_goes_on(&[(sequence, &ids(0, 305))]);
    served.pool.roll_back(sequence, 8)?;
    served.assert_goes_on(&[(sequence, &ids(0, 299))]);
    Ok(())
}

fn a_captured_step_passes_from_chunk_to_chunk(device: &Device) -> Outcome {
    let (tokens, config) = (Tokens::new(600, device), config().with_chunked_attention(100));
    let (mut kv, mut whole) = (config.init(device)?, config.init(device)?);
    let _ = tokens.slice(0..40).forward(&mut kv);
    let chunk = |start| tokens.slice(start..start + 8).inputs();
    // A second layer shares the cache.
    let mut step = CapturedStep::new(&mut kv, 600, &chunk(0), |kv, [q, k, v]| {
        let first = kv.forward(q.clone(), k.clone(), v.clone())?;
        Ok::<_, Error>(Tensor::cat(vec![first, kv.attend_causal(q, k, v)?], 0))
    })?;
    let outputs =
        (40..600).step_by(8).map(|start| step.replay(&chunk(start))).collect::<Result<_, _>>()?;
    let expected = tokens.clone().forward(&mut whole).narrow(2, 40, 560);
    assert_close(Tensor::cat(outputs, 2), expected.repeat_dim(0, 2), tolerance(&whole));
    Ok(())
}

fn a_layer_reads_the_cache_of_another(device: &Device) -> Outcome {
    let (tokens, mut kv) = (Tokens::new(261, device), lossless().init(device)?);
    let other = Tokens { queries: normal(tokens.queries.dims(), 7, device), ..tokens.clone() };
    let expected = dense(&other, |query, key| key <= query);

    let pool = |layers: &[_]| KvPoolConfig::of_tokens(layers.to_vec(), 1024).init(device);
    let (alone, mut pool) =
        (pool(&[lossless()])?, pool(&[lossless(), lossless().with_cache_of(0)])?);
    assert_eq!(pool.usage().allocated_bytes, alone.usage().allocated_bytes);
    let sequences = [pool.open()?, pool.open()?];
    for range in [0..150, 150..151, 151..159, 159..260, 260..261] {
        let (count, own, other) =
            (range.len(), tokens.slice(range.clone()), other.slice(range.clone()));
        let expected = expected.clone().narrow(2, range.start, count);
        let _ = own.clone().forward(&mut kv);
        let reread = kv.attend_causal(other.queries.clone(), other.keys, other.values)?;
        assert_close(reread, expected.clone(), Tolerance::Half);

        let mut step = pool.step(&sequences.map(|sequence| (sequence, count)))?;
        step.forward_padded(0, own.queries, own.keys.clone(), own.values.clone())?;
        let reread = step.forward_padded(1, other.queries, own.keys, own.values)?;
        assert_close(reread, expected, Tolerance::Half);
        step.finish()?;
    }
    assert_eq!(2 * pool.memory(sequences[0])?.bf16_bytes(), kv.memory().bf16_bytes());
    Ok(())
}

fn masks_that_cannot_work_are_refused(device: &Device) -> Outcome {
    let tokens = Tokens::new(10, device);
    let with_spans = |config: QuantizedKvConfig, spans: &[Vec<_>]| {
        let (Tokens { queries, keys, values }, mut kv) = (tokens.clone(), config.init(device)?);
        let result = kv.forward_with_spans(queries, keys, values, spans).map(drop);
        assert!(kv.is_empty());
        result
    };
    let pool = |layers: &[_]| KvPoolConfig::of_tokens(layers.to_vec(), 256).init(device);
    let out_of_order = || {
        let mut pool = pool(&[config(), config().with_cache_of(0)])?;
        let (sequence, [queries, keys, values]) = (pool.open()?, inputs(&[1], 0, device));
        pool.step(&[(sequence, 1)])?.forward(1, queries, keys, values).map(drop)
    };
    let other_tokens = || {
        let (mut kv, Tokens { queries, keys, values }) =
            (config().init(device)?, tokens.slice(0..3));
        tokens.clone().append(&mut kv)?;
        kv.attend_causal(queries, keys, values).map(drop)
    };
    let init = |config: QuantizedKvConfig| config.init(device).map(drop);
    let pre_dequant = || config().with_mode(Mode::PreDequant);
    for (result, cause) in [
        (with_spans(config(), &[vec![0..4, 3..6], vec![]]), "in order, apart"),
        (with_spans(config(), &[vec![], vec![0..2, 8..11]]), "among the 10 new tokens"),
        (with_spans(config(), &[vec![]]), "each of the 2 sequences, got 1"),
        (with_spans(pre_dequant(), &[vec![], vec![]]), "pre-dequant mode cannot go with spans"),
        (init(pre_dequant().with_chunked_attention(8)), "cannot go with chunked attention"),
        (init(config().with_chunked_attention(0)), "chunk"),
        (init(config().with_chunked_attention(8).with_sliding_window(8)), "sliding window"),
        (init(config().with_cache_of(0)), "outside a pool"),
        (pool(&[config().with_cache_of(1), config()]).map(drop), "an earlier layer"),
        (pool(&[config(), lossless().with_cache_of(0)]).map(drop), "another format"),
        (out_of_order(), "has not yet run"),
        (other_tokens(), "tokens"),
    ] {
        let refusal = result.unwrap_err().to_string();
        assert!(refusal.contains(cause), "`{refusal}` lacks `{cause}`");
    }
    Ok(())
}
