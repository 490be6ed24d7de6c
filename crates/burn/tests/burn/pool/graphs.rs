//! A pool's steps under graphs, against each sequence alone.

use super::support::*;
use crate::Devices;
use crate::support::*;
use burn::tensor::{Device, Tensor};
use burn_turboquant::{Error, SequenceId, StepGraphs};
use turboquant_testkit::{Outcome, register};

pub fn register(devices: &mut Devices) {
    register!(devices.alone: one_graph_serves_a_changing_batch, pages_age_and_chunks_end_under_a_graph, a_pass_that_fails_under_graphs_changes_nothing);
}

type Graphs = StepGraphs<'static, Inputs, [Tensor<3>; 2]>;

struct Chat {
    sequence: SequenceId,
    tokens: Vec<u32>,
}

impl Chat {
    fn open(served: &mut Served, first: u32, length: usize) -> Self {
        let tokens = ids(first, length);
        let sequence = if length == 0 { served.pool.open().unwrap() } else { served.open(&tokens) };
        Self { sequence, tokens }
    }
}

/// Gives each chat so many tokens that no other has, in a step of 8 rows or more.
fn go_on(
    served: &mut Served,
    graphs: &mut Graphs,
    chats: &mut [Chat],
    counts: &[usize],
) -> Result<(), Error> {
    let (device, mut rows) = (served.pool.device().clone(), Vec::new());
    let added: Vec<_> =
        chats.iter().zip(counts).map(|(chat, &count)| (chat.sequence, count)).collect();
    for (index, (chat, &count)) in chats.iter().zip(counts).enumerate() {
        rows.extend(ids(100_000 * (index as u32 + 1) + chat.tokens.len() as u32, count));
    }
    rows.resize(rows.len().max(8), POISON);
    let mut step = served.pool.step(&added)?;
    step.pad_to(rows.len())?;
    let outputs = graphs.run(step, &[0, 1].map(|layer| inputs(&rows, layer, &device)))?;

    let mut start = 0;
    for (chat, &count) in chats.iter_mut().zip(counts) {
        chat.tokens.extend(&rows[start..start + count]);
        for (layer, output) in outputs.iter().enumerate() {
            let (cold, expected) = served.cold(layer, &chat.tokens, count);
            assert_close(
                batched(output.clone().narrow(0, start, count)),
                expected,
                tolerance(&cold),
            );
        }
        start += count;
    }
    for output in outputs.into_iter().filter(|_| start < rows.len()) {
        assert!(
            host(batched(output.narrow(0, start, rows.len() - start)))
                .data()
                .iter()
                .all(|&value| value == 0.0)
        );
    }
    Ok(())
}

/// The first chat's tokens and codes cross a page, and the second takes its balance.
fn one_graph_serves_a_changing_batch(device: &Device) -> Outcome {
    let layers = vec![config(), config().with_sliding_window(100)];
    let (served, graphs) = (&mut Served::new(layers, 4096, 6, device), &mut Graphs::new(pass));
    let per_size = usize::from(*device != Device::flex());
    let mut chats = vec![Chat::open(served, 0, 126), Chat::open(served, 1000, 141)];
    for _ in 0..3 {
        go_on(served, graphs, &mut chats, &[1, 1])?;
    }

    chats.extend([Chat::open(served, 2000, 700), Chat::open(served, 0, 0)]);
    chats.push(Chat {
        sequence: served.pool.fork(chats[0].sequence)?,
        tokens: chats[0].tokens.clone(),
    });
    for _ in 0..2 {
        go_on(served, graphs, &mut chats, &[1; 5])?;
    }
    served.pool.close(chats.remove(2).sequence)?;
    chats.reverse();
    go_on(served, graphs, &mut chats, &[1; 4])?;
    assert_eq!(graphs.recorded(), per_size);

    // A prompt chunk runs by itself, and drafts have a graph of their own.
    go_on(served, graphs, &mut chats, &[1, 40, 1, 1])?;
    go_on(served, graphs, &mut chats, &[4, 1, 2, 1])?;
    served.pool.roll_back(chats[0].sequence, 3)?;
    let kept = chats[0].tokens.len() - 3;
    chats[0].tokens.truncate(kept);
    go_on(served, graphs, &mut chats, &[1, 1, 1, 4])?;
    go_on(served, graphs, &mut chats, &[1; 4])?;
    assert_eq!(graphs.recorded(), 2 * per_size);
    chats.iter().for_each(|chat| served.assert_holds(chat.sequence, &chat.tokens));
    Ok(())
}

fn pages_age_and_chunks_end_under_a_graph(device: &Device) -> Outcome {
    let layers = vec![crate::ageing::ageing(), config().with_chunked_attention(160)];
    let (served, graphs) = (&mut Served::new(layers, 4096, 4, device), &mut Graphs::new(pass));
    let chats = &mut [Chat::open(served, 0, 186), Chat::open(served, 1000, 315)];
    (0..3).try_for_each(|_| go_on(served, graphs, chats, &[4, 3]))?;
    assert_eq!(graphs.recorded(), usize::from(*device != Device::flex()));
    chats.iter().for_each(|chat| served.assert_holds(chat.sequence, &chat.tokens));
    Ok(())
}

fn a_pass_that_fails_under_graphs_changes_nothing(device: &Device) -> Outcome {
    let served = &mut Served::usual(4, device);
    let chats = &mut [Chat::open(served, 0, 140)];
    let mut forgetful = Graphs::new(|step, [[queries, keys, values], _]| {
        step.forward(0, queries, keys, values).map(|output| [output.clone(), output])
    });
    for _ in 0..2 {
        assert_eq!(go_on(served, &mut forgetful, chats, &[8]), Err(Error::Unfinished { layer: 1 }));
        served.assert_holds(chats[0].sequence, &chats[0].tokens);
    }
    Ok(go_on(served, &mut Graphs::new(pass), chats, &[8])?)
}
