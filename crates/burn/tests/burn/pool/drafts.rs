//! Trees of drafts, against appending each of their paths.

use super::support::*;
use crate::Devices;
use crate::ageing::ageing;
use crate::support::*;
use burn::tensor::Device;
use burn_turboquant::{Error, SequenceId, StepGraphs};
use turboquant_testkit::{Outcome, register};

pub fn register(devices: &mut Devices) {
    register!(devices.alone: a_kept_path_is_as_if_it_had_been_appended);
    register!(devices.on_cpu: drafts_that_cannot_be_kept_are_refused);
}

/// The tokens up to a draft, which has the id `first + draft`.
fn path(parents: &[Option<usize>], last: usize, first: u32) -> Vec<u32> {
    let drafts = std::iter::successors(Some(last), |&draft| parents[draft]);
    let mut tokens: Vec<_> = drafts.map(|draft| first + draft as u32).collect();
    tokens.reverse();
    tokens
}

/// The first sequence crosses a page, and one of its pages ages, in the middle of a tree.
fn a_kept_path_is_as_if_it_had_been_appended(device: &Device) -> Outcome {
    let mut served = Served::new(vec![config().with_sliding_window(90), ageing()], 4096, 4, device);
    let mut chats: Vec<(SequenceId, Vec<u32>)> =
        [ids(0, 189), ids(1000, 250)].map(|tokens| (served.open(&tokens), tokens)).into();
    let bushy: Vec<_> = (0..40usize).map(|draft| draft.checked_sub(2).map(|at| at / 2)).collect();
    let narrow = [None, Some(0), Some(0), Some(2), Some(1), Some(3), None, Some(5)];
    let mut graphs = StepGraphs::new(pass);
    for (round, (trees, kept)) in [
        ([&bushy[..], &narrow], [33, 7]),
        ([&narrow[..], &bushy], [7, 39]),
        ([&bushy[..], &narrow[..3]], [1, 2]),
    ]
    .into_iter()
    .enumerate()
    {
        let firsts = [0, 1].map(|chat| 10_000 * (round as u32 + 1) + 100 * chat);
        let mut rows = [0, 1].map(|chat| ids(firsts[chat], trees[chat].len())).concat();
        rows.resize(48, POISON);
        let mut step = served.pool.draft(&[0, 1].map(|chat| (chats[chat].0, trees[chat])))?;
        step.pad_to(48)?;
        let outputs = graphs.run(step, &[0, 1].map(|layer| inputs(&rows, layer, device)))?;

        for (chat, (sequence, tokens)) in chats.iter().enumerate() {
            served.assert_holds(*sequence, tokens);
            for draft in [0, trees[chat].len() - 2, kept[chat]] {
                let all = [&tokens[..], &path(trees[chat], draft, firsts[chat])].concat();
                for (layer, output) in outputs.iter().enumerate() {
                    let (cold, expected) = served.cold(layer, &all, 1);
                    let given = output.clone().narrow(0, chat * trees[0].len() + draft, 1);
                    assert_close(batched(given), expected, tolerance(&cold));
                }
            }
        }
        served.pool.keep(&[1, 0].map(|chat| (chats[chat].0, kept[chat])))?;
        for (chat, (sequence, tokens)) in chats.iter_mut().enumerate() {
            tokens.extend(path(trees[chat], kept[chat], firsts[chat]));
            served.assert_holds(*sequence, tokens);
        }
    }
    assert_eq!(graphs.recorded(), usize::from(*device != Device::flex()));
    Ok(())
}

fn drafts_that_cannot_be_kept_are_refused(device: &Device) -> Outcome {
    let served = &mut Served::usual(4, device);
    let (sequence, other) = (served.open(&ids(0, 50)), served.open(&ids(100, 5)));
    let draft = |served: &mut Served| {
        let mut step = served.pool.draft(&[(sequence, &[None, Some(0), Some(0)])])?;
        pass(&mut step, [0, 1].map(|layer| inputs(&[7, 8, 9], layer, device)))?;
        step.finish()
    };
    let assert_refused = |result: Result<(), Error>, cause: &str| {
        let refusal = result.unwrap_err().to_string();
        assert!(refusal.contains(cause), "`{refusal}` lacks `{cause}`");
    };
    assert_refused(served.pool.draft(&[(sequence, &[None; 65])]).map(drop), "1 to 64 drafts");
    assert_refused(served.pool.draft(&[(sequence, &[])]).map(drop), "1 to 64 drafts");
    assert_refused(served.pool.draft(&[(sequence, &[None, Some(1)])]).map(drop), "before it");
    assert_refused(served.pool.keep(&[(sequence, 0)]), "not a finished step of drafts");

    draft(served)?;
    assert_refused(served.pool.keep(&[(sequence, 3)]), "had fewer");
    assert_refused(served.pool.keep(&[(other, 0)]), "had none");
    served.pool.keep(&[(sequence, 2)])?;
    assert_refused(served.pool.keep(&[(sequence, 2)]), "not a finished step of drafts");

    draft(served)?;
    served.pool.roll_back(sequence, 1)?;
    assert_refused(served.pool.keep(&[(sequence, 0)]), "not a finished step of drafts");
    served.assert_holds(sequence, &[ids(0, 50), vec![7]].concat());
    Ok(())
}
