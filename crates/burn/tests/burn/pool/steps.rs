//! A step's padding and its end, cross-attention, and the number of sequences.

use super::support::*;
use crate::Devices;
use crate::support::*;
use burn::tensor::Device;
use burn_turboquant::{Error, KvPoolConfig, PoolError};
use turboquant_testkit::{Outcome, register};

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere: rows_after_a_steps_tokens_are_not_read, a_pool_serves_cross_attention);
    register!(devices.on_cpu: a_step_with_a_layer_left_out_says_so, short_chats_can_fill_a_pool);
}

fn rows_after_a_steps_tokens_are_not_read(device: &Device) -> Outcome {
    let mut served = Served::new(vec![config()], 1024, 2, device);
    let (first, second) = (ids(0, 151), ids(1000, 30));
    let sequences = [served.open(&first[..150]), served.pool.open()?];
    let mut step = served.pool.step(&[(sequences[0], 1), (sequences[1], 30)])?;
    assert_eq!(step.pad_to(30), Err(Error::Rows { tokens: 31, rows: 30 }));
    step.pad_to(40)?;
    assert_eq!(step.positions(), [vec![150], (0..30).collect(), vec![0; 9]].concat());
    let [queries, keys, values] =
        inputs(&[&first[150..], &second, &[POISON; 9]].concat(), 0, device);
    let output = step.forward(0, queries, keys, values)?;
    step.finish()?;

    let rows = |start, count| batched(output.clone().narrow(0, start, count));
    for (all, start, count) in [(&first, 0, 1), (&second, 1, 30)] {
        let (cold, expected) = served.cold(0, all, count);
        assert_close(rows(start, count), expected, tolerance(&cold));
    }
    assert!(host(rows(31, 9)).data().iter().all(|&value| value == 0.0));
    Ok(())
}

fn a_pool_serves_cross_attention(device: &Device) -> Outcome {
    let Served { mut pool, .. } = Served::usual(8, device);
    let (encoded, asked) = ([ids(0, 300), ids(1000, 7)], [ids(2000, 2), ids(3000, 40)]);
    let sequences = [pool.open()?, pool.open()?];
    let queries = |tokens: &[u32], layer| inputs(tokens, layer, device)[0].clone();
    assert_eq!(
        pool.attend(0, &[(sequences[0], 2)], queries(&asked[0], 0)).err(),
        Some(Error::Empty)
    );

    let mut step = pool.step(&[(sequences[0], 300), (sequences[1], 7)])?;
    for layer in 0..2 {
        let [_, keys, values] = inputs(&encoded.concat(), layer, device);
        step.append(layer, keys, values)?;
    }
    step.finish()?;
    for layer in 0..2 {
        let output = pool.attend(
            layer,
            &[(sequences[0], 2), (sequences[1], 40)],
            queries(&asked.concat(), layer),
        )?;
        for (index, start) in [(0, 0), (1, 2)] {
            let ([_, keys, values], mut alone) =
                (inputs(&encoded[index], layer, device).map(batched), config().init(device)?);
            alone.append(keys, values)?;
            let expected = alone.attend(batched(queries(&asked[index], layer)))?;
            assert_close(
                batched(output.clone().narrow(0, start, asked[index].len())),
                expected,
                tolerance(&alone),
            );
        }
    }
    assert_eq!(sequences.map(|sequence| pool.len(sequence)), [Ok(300), Ok(7)]);
    assert_eq!(pool.attend(0, &[], queries(&asked[0], 0)).err(), Some(PoolError::NoTokens.into()));
    assert!(pool.attend(0, &[(sequences[0], 3)], queries(&asked[0], 0)).is_err());
    Ok(())
}

fn a_step_with_a_layer_left_out_says_so(device: &Device) -> Outcome {
    let (mut served, tokens) = (Served::usual(4, device), ids(0, 200));
    let sequence = served.open(&tokens[..150]);
    let mut step = served.pool.step(&[(sequence, 50)])?;
    let [queries, keys, values] = inputs(&tokens[150..], 0, device);
    let _ = step.forward(0, queries, keys, values)?;
    assert_eq!(step.finish(), Err(Error::Unfinished { layer: 1 }));
    served.assert_holds(sequence, &tokens[..150]);
    Ok(())
}

fn short_chats_can_fill_a_pool(device: &Device) -> Outcome {
    let mut pool = KvPoolConfig::of_tokens([config()], 100 * 512).init(device)?;
    let chats = (0..100).map(|_| Ok((pool.open()?, 500))).collect::<Result<Vec<_>, Error>>()?;
    let step = pool.step(&chats)?;
    assert_eq!(step.rows(), 50_000);
    Ok(())
}
