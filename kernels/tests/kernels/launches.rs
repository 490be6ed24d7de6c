//! What the launch code promises: refusals, limits, and the same bytes under any plan.

use crate::fixture::{DIM, Fixture, Result, layout, request};
use turboquant_core::{
    HeadShape, Layout, Mask, Masking, Operation, PageTable, Precision, StepSequence, Workload,
};
use turboquant_kernels::{
    CacheBuffers, Chunk, DeviceTensor, Gpu, KernelError, Kernels, STAGED_BYTES, StorePlan,
};
use turboquant_runtime::gpu::schedule;
use turboquant_runtime::plans::{Plan, default_plan};
use turboquant_testkit::{Outcome, Suite, register};
use turboquant_verify::{HostTensor, Tolerance, compare_vectors};

const LARGE_POOL: u64 = 4 << 30;

pub fn register(suite: &mut Suite) {
    register!(suite.on_each_gpu:
        a_pool_past_the_largest_buffer_is_refused,
        a_learned_sink_counts_once_in_any_splits,
        scratch_does_not_grow_with_the_context,
        bad_arguments_are_refused,
        a_long_append_codes_its_last_vectors,
        more_rows_than_a_grid_axis_are_all_attended,
        every_store_plan_writes_the_same_bytes,
        steps_write_the_bytes_of_a_long_chunk,
        narrower_loads_give_the_same_bits,
    );
    for gpu in suite.gpus() {
        let name = format!("{}::a_pool_over_4_gib_has_its_last_page", gpu.label());
        if gpu.capabilities.buffer_bytes > LARGE_POOL + (8 << 20) {
            suite.test(name, move || a_pool_over_4_gib_has_its_last_page(&gpu));
        } else {
            suite.ignore(name, "the device has no buffer over 4 GiB");
        }
    }
}

fn a_pool_past_the_largest_buffer_is_refused(gpu: &Gpu) -> Outcome {
    let Fixture { kernels, .. } = Fixture::new(gpu, 2, 1);
    let most = kernels.max_pool_pages();
    kernels.cache_bytes(most, 1, Precision::F32)?;
    let refusal = kernels.cache_bytes(most + 1, 1, Precision::F32).unwrap_err();
    assert!(
        matches!(refusal, KernelError::TooLarge { needed, available, .. } if needed > available),
        "{refusal}"
    );
    Ok(())
}

fn a_pool_over_4_gib_has_its_last_page(gpu: &Gpu) -> Outcome {
    let mut fixture = Fixture::of(gpu, layout(8), PageTable::interleaved(2, 1)?);
    let last = LARGE_POOL.div_ceil(4 * layout(8).page_words() as u64) as u32;
    let [bytes, _] = fixture.kernels.cache_bytes(last as usize + 1, 2, Precision::F32)?;
    fixture.cache.pages = fixture.kernels.client().empty(bytes);
    let ends = [(0, 0), (1, last)].map(|(slot, page)| {
        (
            StepSequence { slot, pages: vec![page], length: 0, tokens: 0..40, mask: Mask::Causal },
            HostTensor::normal([1, 8, 40, DIM], page.into()),
        )
    });
    for (sequence, tokens) in &ends {
        let step = fixture.step(&request(Operation::Append, vec![sequence.clone()]));
        fixture.kernels.run(&step, &fixture.cache, Some(&fixture.chunk(tokens)), None)?;
    }
    for (sequence, tokens) in ends {
        let values = fixture.values_of(StepSequence { length: 40, ..sequence });
        compare_vectors(values.vector(0, 7, 10), tokens.vector(0, 7, 10), 0.15)?;
    }
    Ok(())
}

fn a_learned_sink_counts_once_in_any_splits(gpu: &Gpu) -> Outcome {
    let mut fixture = Fixture::new(gpu, 2, 8);
    fixture.append(&HostTensor::from_fn([1, 2, 1024, DIM], |[.., channel]| channel as f32))?;
    let values = fixture.values();
    let half_mean = |channel: usize| {
        (0..1024).map(|token| values.vector(0, 1, token)[channel] / 2048.0).sum::<f32>()
    };
    let plan = default_plan(&fixture.kernels, Workload::SMALLEST)?;
    for splits in [1, 2, 32] {
        let mut attention = fixture.attention(&HostTensor::from_fn([1, 2, 1, DIM], |_| 0.0));
        attention.sink_logits =
            Some(fixture.upload(&HostTensor::from_fn([1, 2, 1, 1], |_| 1024f32.ln())));
        let output = fixture.attend_with(&attention, &Plan::Attention(plan.with_splits(splits)))?;
        compare_vectors(
            output.vector(0, 1, 0),
            &(0..DIM).map(half_mean).collect::<Vec<_>>(),
            Tolerance::of(plan.routine).bound(),
        )?;
    }
    Ok(())
}

fn scratch_does_not_grow_with_the_context(gpu: &Gpu) -> Outcome {
    let fixture = Fixture::new(gpu, 8, 1);
    let scratch = |length: usize| {
        let sequence = StepSequence {
            slot: 0,
            pages: vec![0; length / 128 + 16],
            length,
            tokens: 0..2048,
            mask: Mask::Causal,
        };
        fixture.step(&request(Operation::Forward { group: 4 }, vec![sequence])).scratch_bytes()
    };
    // A partial result for each query, of its output and a little more, in at most a few splits. Or one slab beside that.
    let output = 4 * 2048 * 32 * DIM;
    let slab = if gpu.capabilities.geometry.is_some() { STAGED_BYTES } else { 0 };
    for length in [1 << 20, 1 << 22] {
        assert!((output + slab * 9 / 10..5 * output + slab).contains(&scratch(length)));
    }
    assert!(scratch(8192) <= scratch(1 << 20));
    assert!(slab > 0 || scratch(8192) == scratch(1 << 20));
    Ok(())
}

fn bad_arguments_are_refused(gpu: &Gpu) -> Outcome {
    let mut fixture = Fixture::new(gpu, 2, 1);
    let refusal = fixture.append(&HostTensor::normal([1, 3, 5, DIM], 1)).unwrap_err();
    assert_eq!(refusal.to_string(), "expected keys of shape [1, 2, 5, 64], got [1, 3, 5, 64]");

    let (kernels, token) = (&fixture.kernels, HostTensor::normal([1, 2, 1, DIM], 1));
    let (chunk, forward) =
        (fixture.chunk(&token), fixture.request(Operation::Forward { group: 1 }, 1));
    let no_splits = Plan::Attention(default_plan(kernels, Workload::SMALLEST)?.with_splits(0));
    assert!(matches!(fixture.step_with(&forward, &no_splits), Err(KernelError::Plan { .. })));
    assert!(matches!(
        kernels.run(&fixture.step(&forward), &fixture.cache, Some(&chunk), None),
        Err(KernelError::Step { .. })
    ));

    let fits = fixture.table.in_step(0, 0, 0..1);
    let append = |sequence: StepSequence, cache: &CacheBuffers| {
        kernels.run(
            &fixture.step(&request(Operation::Append, vec![sequence])),
            cache,
            Some(&chunk),
            None,
        )
    };
    for outside in
        [StepSequence { slot: 1, ..fits.clone() }, StepSequence { pages: vec![1], ..fits.clone() }]
    {
        assert_eq!(append(outside, &fixture.cache), Err(KernelError::ForeignCache));
    }
    let refusal =
        append(StepSequence { tokens: 1..2, ..fits.clone() }, &fixture.cache).unwrap_err();
    assert_eq!(refusal.to_string(), "expected keys of shape [1, 2, 2, 64], got [1, 2, 1, 64]");
    let other = Kernels::new(kernels.client(), layout(1))?;
    assert_eq!(
        other.refill(&fixture.step(&forward), &fixture.cache, 0),
        Err(KernelError::ForeignCache)
    );

    let mut twice = schedule(kernels, &forward, &fixture.planner)?;
    twice.parts.push(twice.parts[0].clone());
    assert!(matches!(
        kernels.step(&forward.sequences, &twice, None),
        Err(KernelError::Step { .. })
    ));
    let old_queries = fixture.request(Operation::Attend { group: 1, masking: Masking::Causal }, 18);
    assert!(
        fixture
            .step_with(&old_queries, &fixture.planner)
            .unwrap_err()
            .to_string()
            .contains("are gone")
    );

    let overreach =
        DeviceTensor::contiguous(chunk.keys.handle().clone(), [1, 2, 2, DIM], Precision::F32);
    assert!(matches!(overreach, Err(KernelError::Strides { .. })));
    let misaligned = chunk.keys.handle().clone().offset_start(2);
    let misaligned = DeviceTensor::contiguous(misaligned, [1, 1, 1, DIM], Precision::F32);
    assert!(matches!(misaligned, Err(KernelError::Strides { .. })));
    assert!(fixture.page_bytes().iter().all(|&byte| byte == 0));
    Ok(())
}

fn a_long_append_codes_its_last_vectors(gpu: &Gpu) -> Outcome {
    let mut fixture = Fixture::new(gpu, 8, 64);
    let tokens = HostTensor::normal([1, 8, 8192, DIM], 1);
    fixture.append(&tokens)?;
    let values = fixture.values();
    // 4 bits lose 9% of a vector on average.
    compare_vectors(values.data(), tokens.data(), 0.095)?;
    compare_vectors(values.vector(0, 7, 8175), tokens.vector(0, 7, 8175), 0.15)?;
    assert_eq!(values.vector(0, 7, 8191), tokens.vector(0, 7, 8191));
    Ok(())
}

fn more_rows_than_a_grid_axis_are_all_attended(gpu: &Gpu) -> Outcome {
    let mut fixture = Fixture::new(gpu, 2, 1);
    fixture.append(&HostTensor::normal([1, 2, 30, DIM], 1))?;
    let query = HostTensor::normal([1, 2, 1, DIM], 2);
    let repeated = |tensor: &HostTensor| {
        HostTensor::from_fn([1, 2, 33_001, DIM], |[_, head, _, channel]| {
            tensor.vector(0, head, 0)[channel]
        })
    };
    // Left to the planner, so many rows would get another routine than one does.
    let routine = default_plan(&fixture.kernels, Workload::SMALLEST)?.routine;
    let attend = |queries: &HostTensor| fixture.attend_with(&fixture.attention(queries), &routine);
    compare_vectors(attend(&repeated(&query))?.data(), repeated(&attend(&query)?).data(), 1e-4)?;
    Ok(())
}

/// A stream's pages after `chunks` of seeded tokens of uneven channels, with their queries.
fn stored_bytes(gpu: &Gpu, layout: Layout, chunks: &[usize], plan: StorePlan) -> Result<Vec<u8>> {
    let (length, dim) = (chunks.iter().sum(), layout.keys().dim);
    let mut fixture =
        Fixture::of(gpu, layout, PageTable::interleaved(1, layout.pages_for(length))?);
    let whole = [(1, 1), (1, 2), (3, 3)].map(|(heads, seed)| {
        HostTensor::normal([1, heads, length, dim], seed)
            .map(|[.., channel], value| value * (1 + channel % 7 * 2) as f32)
    });
    for &tokens in chunks {
        let [keys, values, queries] = whole
            .each_ref()
            .map(|tensor| fixture.upload(&tensor.tokens(fixture.length..fixture.length + tokens)));
        let step =
            fixture.step_with(&fixture.request(Operation::Append, tokens), &Plan::Store(plan))?;
        fixture.kernels.run(
            &step,
            &fixture.cache,
            Some(&Chunk { keys, values, queries: Some(queries) }),
            None,
        )?;
        fixture.length += tokens;
    }
    Ok(fixture.page_bytes())
}

fn assert_same_bytes(given: &[u8], expected: &[u8], what: &str) {
    assert!(
        expected.iter().filter(|&&byte| byte != 0).count() > expected.len() / 3,
        "{what} is empty"
    );
    assert_eq!(
        given.iter().zip(expected).position(|(given, expected)| given != expected),
        None,
        "{what}"
    );
}

fn every_store_plan_writes_the_same_bytes(gpu: &Gpu) -> Outcome {
    let stored = |units, vector_words, shared_tables| {
        let mut plan = StorePlan::default();
        (plan.units, plan.cubes_per_compute_unit) = (units, units / 64);
        (plan.vector_words, plan.shared_tables) = (vector_words, shared_tables);
        stored_bytes(gpu, layout(1), &[1000], plan)
    };
    assert_same_bytes(&stored(64, 1, false)?, &stored(256, 4, true)?, "the pool");
    for refusal in [stored(100, 4, true), stored(64, 0, true)] {
        assert!(matches!(refusal.unwrap_err().downcast_ref(), Some(KernelError::StorePlan { .. })));
    }
    Ok(())
}

/// The two are coded by different kernels.
fn steps_write_the_bytes_of_a_long_chunk(gpu: &Gpu) -> Outcome {
    let steps = [1, 16, 3, 1, 7, 2].repeat(33);
    for (format, dim) in [("k4v4", DIM), ("k3.5v2.5", 80)] {
        let layout = Layout::new(format.parse()?, HeadShape::new(1, dim))?;
        let stored = |chunks| stored_bytes(gpu, layout, chunks, StorePlan::default());
        assert_same_bytes(&stored(&steps)?, &stored(&[990])?, format);
    }
    Ok(())
}

fn narrower_loads_give_the_same_bits(gpu: &Gpu) -> Outcome {
    let mut fixture = Fixture::new(gpu, 2, 4);
    fixture.append(&HostTensor::normal([1, 2, 500, DIM], 1))?;
    let wide = default_plan(&fixture.kernels, Workload { context: 500, ..Workload::SMALLEST })?;
    let mut narrow = wide;
    narrow.vector_words = 1;
    assert!(fixture.kernels.check_plan(wide)?.vector_words > 1);
    assert_eq!(fixture.kernels.check_plan(narrow)?.vector_words, 1);
    let queries = HostTensor::normal([1, 2, 1, DIM], 2);
    let [wide, narrow] = [wide, narrow]
        .map(|plan| fixture.attend_with(&fixture.attention(&queries), &Plan::Attention(plan)));
    assert_eq!(wide?, narrow?);
    Ok(())
}
