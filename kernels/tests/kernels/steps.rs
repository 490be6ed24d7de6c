//! Steps of several sequences, and steps that a graph replays.

use crate::fixture::{DIM, Fixture, layout, request};
use cubecl::bytes::Bytes;
use cubecl::client::Graph;
use cubecl::prelude::Client;
use cubecl::server::Handle;
use turboquant_core::{Masking, Operation, PageTable, Workload};
use turboquant_kernels::{DeviceStep, Gpu, KernelError};
use turboquant_runtime::gpu::{BucketPlan, schedule};
use turboquant_runtime::plans::{Plan, default_plan};
use turboquant_runtime::{BucketSize, Request};
use turboquant_testkit::{Outcome, Suite, register};
use turboquant_verify::{HostTensor, Tolerance, compare_vectors};

pub fn register(suite: &mut Suite) {
    register!(suite.alone_on_each_gpu: a_captured_step_replays_as_the_sequence_grows, a_buckets_graph_replays_as_other_batches);
    register!(suite.on_each_gpu: a_chunk_that_does_not_fit_is_dropped, a_ragged_batch_gives_each_sequence_its_own_result);
}

const FORWARD: Operation = Operation::Forward { group: 1 };

fn counted(
    fixture: &Fixture,
    request: &Request,
    lengths: &Handle,
) -> Result<DeviceStep, KernelError> {
    fixture.kernels.step(
        &request.sequences,
        &schedule(&fixture.kernels, request, &fixture.planner)?,
        Some(lengths),
    )
}

fn first_length(client: &Client, lengths: &Handle) -> u32 {
    bytemuck::pod_read_unaligned(&client.read_one(lengths.clone()).unwrap()[..4])
}

/// It runs `work` once.
fn capture(client: &Client, work: impl Fn()) -> Graph {
    client.graph_prepare().unwrap();
    work();
    client.start_capture().unwrap();
    work();
    client.stop_capture().unwrap()
}

fn a_chunk_that_does_not_fit_is_dropped(gpu: &Gpu) -> Outcome {
    let (mut fixture, client) = (Fixture::new(gpu, 2, 1), gpu.device.client());
    fixture.append(&HostTensor::normal([1, 2, 120, DIM], 1))?;
    let (before, lengths) = (fixture.values(), client.create(Bytes::from_elems(vec![120u32; 2])));
    for (tokens, length) in [(9, 120), (400, 120), (8, 128)] {
        assert_eq!(fixture.values(), before);
        let step = counted(&fixture, &fixture.request(Operation::Append, tokens), &lengths)?;
        fixture.kernels.run(
            &step,
            &fixture.cache,
            Some(&fixture.chunk(&HostTensor::normal([1, 2, tokens, DIM], 2))),
            None,
        )?;
        assert_eq!(first_length(&client, &lengths), length);
    }
    Ok(())
}

fn a_captured_step_replays_as_the_sequence_grows(gpu: &Gpu) -> Outcome {
    let (client, token) = (gpu.device.client(), HostTensor::normal([1, 2, 1, DIM], 2));
    let mut results = Vec::new();
    for is_captured in [false, true] {
        let mut fixture = Fixture::new(gpu, 2, 4);
        fixture.append(&HostTensor::normal([1, 2, 200, DIM], 1))?;
        let lengths = client.create(Bytes::from_elems(vec![200u32; 2]));
        let step = counted(&fixture, &fixture.request(FORWARD, 1), &lengths)?;
        let (chunk, attention) = (fixture.chunk(&token), fixture.attention(&token));
        let run =
            || fixture.kernels.run(&step, &fixture.cache, Some(&chunk), Some(&attention)).unwrap();
        if is_captured {
            let graph = capture(&client, run);
            // SAFETY: every buffer of the graph is alive, and used on this thread alone.
            (1..300).try_for_each(|_| unsafe { graph.replay() })?;
        } else {
            (0..300).for_each(|_| run());
        }
        assert_eq!(first_length(&client, &lengths), 500);
        results.push(fixture.download(&attention.output));
    }
    assert_eq!(results[0], results[1]);
    Ok(())
}

const LENGTHS: [usize; 5] = [300, 0, 3000, 17, 1100];

/// With sequences of those lengths, and each of them alone.
fn ragged(gpu: &Gpu) -> (Fixture, Vec<Fixture>) {
    let batch =
        Fixture::of(gpu, layout(2), PageTable::interleaved(LENGTHS.len(), 24).unwrap().shuffled(1));
    let fill = |(sequence, length): (usize, usize)| {
        let mut alone = Fixture::new(gpu, 2, 24);
        if length > 0 {
            let tokens = HostTensor::normal([1, 2, length, DIM], sequence as u64);
            let step = batch.step(&request(
                Operation::Append,
                vec![batch.table.in_step(sequence, 0, 0..length)],
            ));
            batch.kernels.run(&step, &batch.cache, Some(&batch.chunk(&tokens)), None).unwrap();
            alone.append(&tokens).unwrap();
        }
        alone
    };
    let alone = LENGTHS.into_iter().enumerate().map(fill).collect();
    (batch, alone)
}

fn a_ragged_batch_gives_each_sequence_its_own_result(gpu: &Gpu) -> Outcome {
    let ((batch, alone), queries) =
        (ragged(gpu), HostTensor::normal([1, 2, LENGTHS.len(), DIM], 9));
    let in_step =
        |(sequence, length)| batch.table.in_step(sequence, length, sequence..sequence + 1);
    let request = request(
        Operation::Attend { group: 1, masking: Masking::Full },
        LENGTHS.into_iter().enumerate().map(in_step).collect(),
    );
    let plan = default_plan(&batch.kernels, Workload::SMALLEST)?.with_splits(7);
    let planned = schedule(&batch.kernels, &request, &Plan::Attention(plan))?;
    assert_eq!(planned.parts[0].splits, [(0, 1), (1, 1), (2, 7), (3, 1), (4, 3)]);

    let attention = batch.attention(&queries);
    batch.kernels.run(
        &batch.kernels.step(&request.sequences, &planned, None)?,
        &batch.cache,
        None,
        Some(&attention),
    )?;
    let output = batch.download(&attention.output);
    for (sequence, alone) in alone.iter().enumerate() {
        let own = sequence..sequence + 1;
        compare_vectors(
            output.tokens(own.clone()).data(),
            alone.attend(&queries.tokens(own))?.data(),
            Tolerance::of(plan.routine).bound(),
        )?;
    }
    Ok(())
}

fn a_buckets_graph_replays_as_other_batches(gpu: &Gpu) -> Outcome {
    [false, true].into_iter().try_for_each(|is_light| replay_a_bucket(gpu, is_light))
}

fn replay_a_bucket(gpu: &Gpu, is_light: bool) -> Outcome {
    const ROWS: usize = 4;
    let ((batch, mut alone), tokens) = (ragged(gpu), HostTensor::normal([1, 2, ROWS, DIM], 9));
    let (kernels, chunk, attention) =
        (&batch.kernels, batch.chunk(&tokens), batch.attention(&tokens));
    let request_of = |sequences: &[usize], alone: &[Fixture]| {
        let in_step = |(row, &sequence): (usize, &usize)| {
            batch.table.in_step(sequence, alone[sequence].length, row..row + 1)
        };
        request(FORWARD, sequences.iter().enumerate().map(in_step).collect())
    };
    let first = request_of(&[0], &alone);
    let bucket = BucketPlan::new(
        kernels,
        &batch.planner,
        &first,
        BucketSize { rows: ROWS, most_tokens: 1, is_light, ..BucketSize::default() },
    )?;
    let mut step = kernels.step(&first.sequences, &bucket.schedule(kernels, &first)?, None)?;
    let graph = capture(kernels.client(), || {
        kernels.run(&step, &batch.cache, Some(&chunk), Some(&attention)).unwrap()
    });

    for sequences in [&[0][..], &[4, 2, 1, 0], &[3, 1], &[2, 3, 4]] {
        let request = request_of(sequences, &alone);
        let plan = bucket.schedule(kernels, &request)?;
        kernels.rewrite(&mut step, &request.sequences, &plan)?;
        // SAFETY: every buffer of the graph is alive, and used on this thread alone.
        unsafe { graph.replay()? };
        let (output, routine) =
            (batch.download(&attention.output), plan.parts[0].attention.unwrap().routine);
        for (row, &sequence) in sequences.iter().enumerate() {
            let token = tokens.tokens(row..row + 1);
            alone[sequence].append(&token)?;
            compare_vectors(
                output.tokens(row..row + 1).data(),
                alone[sequence].attend(&token)?.data(),
                Tolerance::of(routine).bound(),
            )?;
        }
    }
    let all = request_of(&[0, 1, 2, 3, 4], &alone);
    assert!(
        bucket
            .schedule(kernels, &all)
            .and_then(|plan| kernels.rewrite(&mut step, &all.sequences, &plan))
            .is_err()
    );
    Ok(())
}
