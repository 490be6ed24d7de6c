//! Ragged steps, forks, beams, rollbacks and budgets.

use super::support::*;
use crate::Devices;
use crate::support::*;
use burn::tensor::{Device, Tensor};
use burn_turboquant::{Error, KvPoolConfig, PoolError, QuantizedKvConfig};
use turboquant_testkit::{Outcome, register};
use turboquant_verify::relative_error;

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere:
        one_step_mixes_prompts_and_decodes,
        left_padding_is_not_read,
        a_rollback_of_up_to_16_is_exact,
        a_deeper_rollback_is_close,
        reordered_beams_go_their_own_ways,
        a_fork_outlives_its_parent,
        reused_pages_bring_nothing_of_their_last_owner,
        a_full_pool_changes_nothing,
        an_abandoned_step_is_taken_back,
    );
    register!(devices.on_cpu: nothing_depends_on_the_tokens_that_were_taken_back, layers_of_any_kind_share_one_budget, misuse_of_a_pool_is_refused);
    register!(devices.on_each_gpu: a_layer_past_the_largest_buffer_is_refused);
}

fn one_step_mixes_prompts_and_decodes(device: &Device) -> Outcome {
    let mut served = Served::usual(24, device);
    let lengths = [(1500, 1), (20, 1), (142, 4), (100, 60), (0, 130)];
    let all: Vec<_> =
        lengths.iter().zip(0..).map(|(&(old, new), index)| ids(2000 * index, old + new)).collect();
    let mut start = |(all, (old, _)): (&Vec<u32>, _)| {
        if old == 0 { served.pool.open().unwrap() } else { served.open(&all[..old]) }
    };
    let sequences: Vec<_> = all.iter().zip(lengths).map(|own| (start(own), &own.0[..])).collect();
    served.assert_goes_on(&sequences);
    Ok(())
}

fn left_padding_is_not_read(device: &Device) -> Outcome {
    let mut served = Served::new(vec![config()], 1024, 2, device);
    let (short, long) = (ids(0, 45), ids(100, 60));
    let sequences = [served.pool.open()?, served.pool.open()?];
    let rows = [[&[POISON; 15][..], &short].concat(), long.clone()]
        .map(|row| inputs(&row, 0, device).map(batched));
    let [queries, keys, values] =
        [0, 1, 2].map(|part| Tensor::cat(rows.iter().map(|row| row[part].clone()).collect(), 0));
    let mut step = served.pool.step(&[(sequences[0], 45), (sequences[1], 60)])?;
    assert!(step.positions().into_iter().eq((0..45).chain(0..60)));
    let output = step.forward_padded(0, queries, keys, values)?;
    drop(step);

    let (cold, expected) = served.cold(0, &short, 45);
    let padding = Tensor::zeros([1, HEADS, 15, DIM], device);
    let expected =
        Tensor::cat(vec![Tensor::cat(vec![padding, expected], 2), served.cold(0, &long, 60).1], 0);
    assert_close(output, expected, tolerance(&cold));
    served.assert_holds(sequences[0], &short);
    Ok(())
}

/// At 150 the second page's offset has tokens that are taken back, and at 133 the page's edge is crossed.
fn a_rollback_of_up_to_16_is_exact(device: &Device) -> Outcome {
    let mut served = Served::usual(8, device);
    for (length, back) in [(150, 8), (133, 8), (150, 16), (30, 30)] {
        let sequence = served.open(&ids(0, length));
        served.pool.roll_back(sequence, back)?;
        served.assert_goes_on(&[(sequence, &[ids(0, length - back), ids(500, 2)].concat())]);
        served.assert_goes_on(&[(sequence, &[ids(0, length - back), ids(500, 40)].concat())]);
        served.pool.close(sequence)?;
    }
    Ok(())
}

fn a_deeper_rollback_is_close(device: &Device) -> Outcome {
    let mut served = Served::usual(8, device);
    let sequence = served.open(&ids(0, 400));
    let [coded, _] = served.contents(sequence, 1);
    served.pool.roll_back(sequence, 200)?;
    assert!(
        !served.pool.is_exact(sequence)? && served.contents(sequence, 1)[0] == coded.tokens(0..200)
    );
    assert_eq!(served.pool.usage().available_tokens, 6 * 128);

    let tokens = [ids(0, 200), ids(500, 1)].concat();
    let output = host(batched(served.step(&[(sequence, &tokens[200..])])?.remove(1)));
    let error = relative_error(output.data(), host(served.cold(1, &tokens, 1).1).data());
    assert!(1e-3 < error && error < 0.08, "{error}");
    assert_eq!(
        served.pool.roll_back(sequence, 202),
        Err(PoolError::RollBack { given: 202, most: 201 }.into())
    );
    Ok(())
}

/// Two sequences differ only in what is taken back. The second kind of start has its balance taken late.
fn nothing_depends_on_the_tokens_that_were_taken_back(device: &Device) -> Outcome {
    let formats = ["k4v4", "k3v2+window=40", "vllm-4bit", "paper-outlier", "kivi2+window=32"];
    for (format, alike) in formats.map(|format| (format, 0)).into_iter().chain([("k4v4", 50)]) {
        let layers = vec![config().with_format(format!("{format}+page=32").parse()?)];
        let (mut served, mut refusals) = (Served::new(layers, 512, 2, device), 0);
        for (kept, back) in (1..90).step_by(3).flat_map(|kept| [(kept, 9), (kept, 70)]) {
            let start = &[vec![7; alike], ids(100, 90)].concat()[..kept];
            let pair = [1000, 2000].map(|first| served.open(&[start, &ids(first, back)].concat()));
            let mut taken = back;
            if let Err(error) = served.pool.roll_back(pair[0], back) {
                let Error::Pool(PoolError::Dependent { allowed, .. }) = error else {
                    panic!("{error}")
                };
                (taken, refusals) = (allowed, refusals + 1);
                served.pool.roll_back(pair[0], taken)?;
            }
            served.pool.roll_back(pair[1], taken)?;
            let [first, second] = pair.map(|sequence| {
                served.step(&[(sequence, &ids(500, 60))]).unwrap();
                let contents = served.contents(sequence, 0);
                served.pool.close(sequence).unwrap();
                contents
            });
            assert!(first == second, "{format}: {back} back to {kept}");
        }
        assert!(
            refusals < 40 && (refusals == 0) == (format == "vllm-4bit"),
            "{format}: {refusals}"
        );
    }
    Ok(())
}

fn reordered_beams_go_their_own_ways(device: &Device) -> Outcome {
    let mut served = Served::usual(8, device);
    let old = [0, 1000, 2000].map(|first| ids(first, 150));
    let beams = old.each_ref().map(|tokens| served.open(tokens));
    served.pool.reorder(&beams, &[1, 1, 0])?;
    assert_eq!(served.pool.usage().available_tokens, 4 * 128);
    let new = [(1, 3000), (1, 4000), (0, 5000)]
        .map(|(source, first)| [&old[source][..], &ids(first, 20)].concat());
    served.assert_goes_on(&[0, 1, 2].map(|beam| (beams[beam], &new[beam][..])));
    Ok(())
}

fn a_fork_outlives_its_parent(device: &Device) -> Outcome {
    let mut served = Served::usual(4, device);
    let parent = served.open(&ids(0, 200));
    let child = served.pool.fork(parent)?;
    assert_eq!(served.pool.usage().available_tokens, 2 * 128);
    let own = |count| [ids(0, 200), ids(500, count)].concat();
    served.assert_goes_on(&[(parent, &ids(0, 230)), (child, &own(30))]);
    assert_eq!(served.pool.usage().available_tokens, 128);
    served.pool.close(parent)?;
    served.open(&[POISON; 200]);
    served.assert_goes_on(&[(child, &own(31))]);
    Ok(())
}

fn reused_pages_bring_nothing_of_their_last_owner(device: &Device) -> Outcome {
    let mut served = Served::usual(6, device);
    let longest = served.open(&[POISON; 500]);
    let [first, second] = [0, 1000].map(|first| served.open(&ids(first, 100)));
    served.assert_goes_on(&[(first, &ids(0, 101)), (second, &ids(1000, 101))]);
    served.pool.close(longest)?;
    let third = served.open(&ids(2000, 3));
    served.assert_goes_on(&[
        (first, &ids(0, 300)),
        (second, &ids(1000, 150)),
        (third, &ids(2000, 30)),
    ]);
    Ok(())
}

fn a_full_pool_changes_nothing(device: &Device) -> Outcome {
    let mut served = Served::usual(4, device);
    let [first, second, old] = [0, 1000, 2000].map(|first| served.open(&ids(first, 100)));
    served.pool.retire(old, "", &ids(2000, 100))?;
    let usage = served.pool.usage();
    let refusal = served.step(&[(first, &ids(100, 100)), (second, &ids(1100, 200))]).unwrap_err();
    assert_eq!(
        (refusal, served.pool.usage()),
        (PoolError::Full { needed: 3, available: 2 }.into(), usage)
    );
    served.assert_goes_on(&[(first, &ids(0, 200)), (second, &ids(1000, 200))]);
    assert_eq!((usage.prefixes, served.pool.usage().prefixes), (1, 0));
    Ok(())
}

fn an_abandoned_step_is_taken_back(device: &Device) -> Outcome {
    let mut served = Served::usual(4, device);
    let sequence = served.open(&ids(0, 140));
    let usage = served.pool.usage();
    for added in [16, 200] {
        let [queries, keys, values] = inputs(&vec![POISON; added], 0, device);
        served.pool.step(&[(sequence, added)])?.forward(0, queries, keys, values)?;
        assert_eq!(served.pool.usage(), usage);
        served.assert_holds(sequence, &ids(0, 140));
    }
    served.assert_goes_on(&[(sequence, &ids(0, 200))]);
    Ok(())
}

fn layers_of_any_kind_share_one_budget(device: &Device) -> Outcome {
    let wide =
        QuantizedKvConfig::new(1, 576).with_value_dim(512).with_format("k8v2+page=32".parse()?);
    let layers = [config().with_sliding_window(100), wide, config().with_format("polar".parse()?)];
    let settings =
        KvPoolConfig::of_bytes(layers.clone(), 8 << 20).with_max_sequences(2).with_step_tokens(300);
    let mut pool = settings.init(device)?;
    let (sequence, usage) = (pool.open()?, pool.usage());
    assert!((8_300_000..=8 << 20).contains(&usage.allocated_bytes), "{usage:?}");

    let mut own = layers.map(|layer| layer.init(device).unwrap());
    for chunk in 0..usage.available_tokens as u64 / 300 {
        let mut step = pool.step(&[(sequence, 300)])?;
        for (layer, [heads, key_dim, value_dim]) in
            [[2, 64, 64], [1, 576, 512], [2, 64, 64]].into_iter().enumerate()
        {
            let [keys, values] =
                [key_dim, value_dim].map(|dim| normal([1, heads, 300, dim], chunk, device));
            let expected = own[layer].forward(keys.clone(), keys.clone(), values.clone())?;
            assert!(
                host(step.forward_padded(layer, keys.clone(), keys, values)?) == host(expected)
            );
        }
    }
    assert!(pool.len(sequence)? > 8000 && pool.usage().available_tokens < 300 + 128);
    Ok(())
}

fn misuse_of_a_pool_is_refused(device: &Device) -> Outcome {
    let mut served = Served::new(vec![config(); 2], 256, 1, device);
    let (sequence, foreign) = (served.open(&ids(0, 5)), Served::usual(1, device).pool.open()?);
    let pool = &mut served.pool;
    let [queries, keys, values] = inputs(&[1, 2], 0, device);
    let mut forward = |tokens, layers: &[usize]| {
        let mut step = pool.step(&[(sequence, tokens)])?;
        layers.iter().try_for_each(|&layer| {
            step.forward(layer, queries.clone(), keys.clone(), values.clone()).map(drop)
        })
    };
    let refusals = [
        (forward(3, &[0]), "expected keys with token count 3, got 2"),
        (forward(2, &[2]), "there is no layer 2"),
        (forward(2, &[0, 0]), "layer 0 has already run"),
        (forward(0, &[]), "at least one token"),
        (forward(usize::MAX, &[]), "a sequence has at most"),
        (pool.step(&[(sequence, 1), (sequence, 1)]).map(drop), "named twice"),
        (pool.close(foreign), "another pool's"),
        (pool.fork(sequence).map(drop), "its most sequences, 1"),
        (pool.reorder(&[sequence], &[1]), "a source under 1"),
        (pool.retire(sequence, "", &[1]), "5 tokens, got 1"),
        (KvPoolConfig::of_bytes([config()], 1000).init(device).map(drop), "needs at least"),
        (KvPoolConfig::of_bytes([], 1000).init(device).map(drop), "no layers"),
    ];
    for (result, cause) in refusals {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    served.assert_holds(sequence, &ids(0, 5));
    Ok(())
}

fn a_layer_past_the_largest_buffer_is_refused(device: &Device) -> Outcome {
    let refusal = KvPoolConfig::of_bytes([config()], 20 << 30).init(device).unwrap_err();
    assert!(
        matches!(refusal, Error::TooLarge { needed, available, .. } if available < needed && available <= 16 << 30),
        "{refusal}"
    );
    Ok(())
}
