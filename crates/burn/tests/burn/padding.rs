//! A left-padded batch, against each of its sequences alone.

use crate::Devices;
use crate::support::*;
use burn::tensor::{Device, Tensor};
use burn_turboquant::{CapturedStep, Error, Mode, QuantizedKv};
use std::ops::Range;
use turboquant_testkit::{Outcome, register};

pub fn register(devices: &mut Devices) {
    register!(devices.everywhere: a_padded_batch_gives_what_its_sequences_give_alone);
    register!(devices.alone: a_padded_batch_replays);
    register!(devices.on_cpu: padding_that_cannot_be_honoured_is_refused);
}

/// With NaN in the padding, so that any read of it shows.
fn padded(tokens: &Tokens, padding: [usize; 2]) -> Tokens {
    tokens.map(|tensor| {
        let heads = tensor.dims()[1];
        let fill = |tensor: Tensor<4>, (row, count)| match count {
            0 => tensor,
            _ => tensor.slice_fill([row..row + 1, 0..heads, 0..count], f32::NAN),
        };
        padding.into_iter().enumerate().fold(tensor, fill)
    })
}

fn alone(tokens: &Tokens, row: usize, own: Range<usize>) -> (QuantizedKv, Tensor<4>) {
    let mut kv = config().init(&tokens.keys.device()).unwrap();
    let output = tokens.map(|tensor| tensor.narrow(0, row, 1)).slice(own).forward(&mut kv);
    (kv, output)
}

/// The second chunk ends one sequence's padding with a few tokens, and is all of the other's own.
fn a_padded_batch_gives_what_its_sequences_give_alone(device: &Device) -> Outcome {
    let padding = [95, 7];
    let tokens = padded(&Tokens::new(260, device), padding);
    let mut kv = config().init(device)?;
    kv.set_left_padding(&padding)?;
    let chunks = [0..60, 60..100, 100..255, 255..259, 259..260];
    let outputs = Tensor::cat(chunks.map(|chunk| tokens.slice(chunk).forward(&mut kv)).into(), 2);
    assert_eq!((kv.len(), kv.len_on_device().into_scalar::<u32>()), (260, 260));

    let (keys, values) = kv.dequantize()?;
    for (row, count) in padding.into_iter().enumerate() {
        let part = |tensor: &Tensor<4>, range: Range<usize>| {
            tensor.clone().narrow(0, row, 1).narrow(2, range.start, range.len())
        };
        let (own, expected) = alone(&tokens, row, count..260);
        assert_close(part(&outputs, count..260), expected, tolerance(&kv));
        assert!([&keys, &values].map(|side| host(part(side, count..260))) == contents(&own));
        for tensor in [&outputs, &keys, &values] {
            assert!(host(part(tensor, 0..count)).data().iter().all(|&value| value == 0.0));
        }
    }

    kv.reset();
    let tokens = Tokens::new(40, device);
    assert_close(
        tokens.clone().forward(&mut kv),
        tokens.forward(&mut config().init(device)?),
        tolerance(&kv),
    );
    Ok(())
}

fn a_padded_batch_replays(device: &Device) -> Outcome {
    let padding = [0, 100];
    let tokens = padded(&Tokens::new(140, device), padding);
    let mut kv = config().init(device)?;
    kv.set_left_padding(&padding)?;
    let _ = tokens.slice(0..120).forward(&mut kv);
    let inputs = |at: usize| {
        let Tokens { queries, keys, values } = tokens.slice(at..at + 1);
        [queries, keys, values]
    };
    let mut step =
        CapturedStep::new(&mut kv, 140, &inputs(120), |kv, [q, k, v]| kv.forward(q, k, v))?;
    let outputs =
        Tensor::cat((120..140).map(|at| step.replay(&inputs(at))).collect::<Result<_, _>>()?, 2);
    for (row, count) in padding.into_iter().enumerate() {
        let (own, expected) = alone(&tokens, row, count..140);
        assert_close(
            outputs.clone().narrow(0, row, 1),
            expected.narrow(2, 120 - count, 20),
            tolerance(&own),
        );
    }
    Ok(())
}

fn padding_that_cannot_be_honoured_is_refused(device: &Device) -> Outcome {
    let is_refused = |result| matches!(result, Err(Error::Padding { .. }));
    let (mut kv, tokens) = (config().init(device)?, Tokens::new(4, device));
    kv.set_left_padding(&[1, 2, 3])?;
    assert!(is_refused(tokens.clone().append(&mut kv)) && kv.is_empty());
    kv.set_left_padding(&[1, 2])?;
    tokens.append(&mut kv)?;
    assert!(is_refused(kv.set_left_padding(&[0, 0])));
    assert!(is_refused(
        config().with_mode(Mode::PreDequant).init(device)?.set_left_padding(&[1, 2])
    ));
    Ok(())
}
