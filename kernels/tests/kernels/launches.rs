//! What the launch code promises: refusals, limits, and replay.

use cubecl::bytes::Bytes;
use turboquant_autotune::default_plan;
use turboquant_core::verify::{HostTensor, compare_vectors};
use turboquant_core::{
    Format, HeadShape, Layout, Masking, PageTable, Precision, QueryShape, Side, Workload,
};
use turboquant_kernels::{
    AttentionPlan, Chunk, DeviceCache, DeviceTensor, Gpu, KernelError, Kernels, Queries,
    SplitTable, StorePlan,
};
use turboquant_testkit::{Outcome, Suite, register};

pub fn register(suite: &mut Suite) {
    register!(suite.alone_on_each_gpu: a_captured_step_replays_as_the_sequence_grows);
    register!(suite.on_each_gpu:
        a_chunk_that_does_not_fit_is_dropped,
        a_pool_past_the_largest_buffer_is_refused,
        a_pool_over_4_gib_has_its_last_page_or_is_refused,
        a_learned_sink_counts_once_in_any_splits,
        scratch_does_not_grow_with_the_context,
        bad_arguments_are_refused,
        a_long_append_codes_its_last_vectors,
        more_rows_than_a_grid_axis_are_all_attended,
        a_ragged_batch_gives_each_sequence_its_own_result,
        every_store_plan_writes_the_same_bytes,
        steps_write_the_bytes_of_a_long_chunk,
        narrower_loads_give_the_same_bits,
    );
}

const DIM: usize = 64;

struct Fixture {
    kernels: Kernels,
    cache: DeviceCache,
}

impl Fixture {
    fn new(gpu: &Gpu, kv_heads: usize, pages: usize) -> Self {
        let layout = Layout::new(Format::default(), HeadShape::new(kv_heads, DIM)).unwrap();
        let kernels = Kernels::new(&gpu.device.client(), layout).unwrap();
        let table = PageTable::interleaved(1, pages).unwrap();
        let cache = DeviceCache::new(&kernels, &table, Precision::F32).unwrap();
        Self { kernels, cache }
    }

    fn upload(&self, tensor: &HostTensor) -> DeviceTensor {
        DeviceTensor::upload(self.kernels.client(), tensor, Precision::F32).unwrap()
    }

    fn download(&self, tensor: &DeviceTensor) -> HostTensor {
        tensor.download(self.kernels.client()).unwrap()
    }

    fn chunk(&self, tokens: &HostTensor) -> Chunk {
        Chunk::new(self.upload(tokens), self.upload(tokens))
    }

    fn append(&mut self, tokens: &HostTensor) -> Result<(), KernelError> {
        let chunk = self.chunk(tokens);
        self.kernels.append(&mut self.cache, &chunk)
    }

    fn queries(&self, queries: &HostTensor, masking: Masking) -> (Queries, AttentionPlan) {
        let [_, heads, tokens, _] = queries.dims();
        let shape = QueryShape { group: heads / self.kernels.layout().kv_heads(), tokens, masking };
        let workload = Workload {
            sequences: 1,
            context: self.cache.capacity(),
            queries: shape,
            precision: Precision::F32,
        };
        (
            Queries::new(self.upload(queries), masking, 0.125),
            default_plan(&self.kernels, workload).unwrap(),
        )
    }

    fn values(&self, length: usize) -> HostTensor {
        self.download(&self.kernels.dequantize(&self.cache, Side::Values, 0..length).unwrap())
    }

    fn length(&self) -> u32 {
        self.kernels.lengths(&self.cache).unwrap()[0]
    }
}

fn a_chunk_that_does_not_fit_is_dropped(gpu: &Gpu) -> Outcome {
    let mut fixture = Fixture::new(gpu, 2, 1);
    fixture.append(&HostTensor::normal([1, 2, 120, DIM], 1))?;
    let before = fixture.values(120);
    for tokens in [9, 400] {
        fixture.append(&HostTensor::normal([1, 2, tokens, DIM], 2))?;
        assert_eq!(fixture.length(), 120);
        assert_eq!(fixture.values(120), before);
    }
    fixture.append(&HostTensor::normal([1, 2, 8, DIM], 2))?;
    assert_eq!(fixture.length(), 128);
    Ok(())
}

fn a_pool_past_the_largest_buffer_is_refused(gpu: &Gpu) -> Outcome {
    let Fixture { kernels, .. } = Fixture::new(gpu, 2, 1);
    let most = kernels.max_pool_pages();
    kernels.check_cache(1, most, Precision::F32)?;
    let refusal = kernels.check_cache(1, most + 1, Precision::F32).unwrap_err();
    assert!(
        matches!(refusal, KernelError::TooLarge { needed, available, .. } if needed > available),
        "{refusal}"
    );
    Ok(())
}

fn a_pool_over_4_gib_has_its_last_page_or_is_refused(gpu: &Gpu) -> Outcome {
    const SEQUENCES: usize = 8000;
    let layout = Layout::new("k4v4+page=1024".parse()?, HeadShape::new(8, DIM))?;
    let kernels = Kernels::new(&gpu.device.client(), layout)?;
    assert!(4 * SEQUENCES * layout.page_words() > 4 << 30);
    let cache =
        match DeviceCache::new(&kernels, &PageTable::interleaved(SEQUENCES, 1)?, Precision::F32) {
            Err(KernelError::TooLarge { available, .. })
                if available == gpu.capabilities.buffer_bytes =>
            {
                return Ok(());
            }
            other => other?,
        };
    let mut fixture = Fixture { kernels, cache };
    let ends = [0, SEQUENCES - 1]
        .map(|sequence| (sequence, HostTensor::normal([1, 8, 40, DIM], sequence as u64)));
    for (sequence, tokens) in &ends {
        let chunk = fixture.chunk(tokens);
        fixture.kernels.append_to(&mut fixture.cache, *sequence, &chunk)?;
    }
    let values =
        fixture.download(&fixture.kernels.dequantize(&fixture.cache, Side::Values, 10..11)?);
    for (sequence, tokens) in &ends {
        compare_vectors(values.vector(*sequence, 7, 0), tokens.vector(0, 7, 10), 0.15)?;
    }
    Ok(())
}

fn a_learned_sink_counts_once_in_any_splits(gpu: &Gpu) -> Outcome {
    let mut fixture = Fixture::new(gpu, 2, 8);
    fixture.append(&HostTensor::from_fn([1, 2, 1024, DIM], |[.., channel]| channel as f32))?;
    let values = fixture.values(1024);
    let half_mean = |channel: usize| {
        (0..1024).map(|token| values.vector(0, 1, token)[channel] / 2048.0).sum::<f32>()
    };
    let (mut queries, plan) =
        fixture.queries(&HostTensor::from_fn([1, 2, 1, DIM], |_| 0.0), Masking::Full);
    queries.sink_logits =
        Some(fixture.upload(&HostTensor::from_fn([1, 2, 1, 1], |_| 1024f32.ln())));
    for splits in [1, 2, 32] {
        let output = fixture.download(&fixture.kernels.attend(
            &fixture.cache,
            &queries,
            plan.with_splits(splits),
        )?);
        compare_vectors(
            output.vector(0, 1, 0),
            &(0..DIM).map(half_mean).collect::<Vec<_>>(),
            plan.routine.tolerance().bound(),
        )?;
    }
    Ok(())
}

/// Scratch is a partial result for each query row and split.
fn scratch_does_not_grow_with_the_context(gpu: &Gpu) -> Outcome {
    let Fixture { kernels, .. } = Fixture::new(gpu, 8, 1);
    let queries = QueryShape { group: 4, tokens: 2048, masking: Masking::Causal };
    let splits = |context| {
        default_plan(&kernels, Workload { context, queries, ..Workload::SMALLEST })
            .map(|plan| plan.splits)
    };
    assert_eq!(splits(131_072)?, splits(8192)?);
    Ok(())
}

fn bad_arguments_are_refused(gpu: &Gpu) -> Outcome {
    let mut fixture = Fixture::new(gpu, 2, 1);
    let refusal = fixture.append(&HostTensor::normal([1, 3, 5, DIM], 1)).unwrap_err();
    assert_eq!(refusal.to_string(), "expected keys of shape [1, 2, 5, 64], got [1, 3, 5, 64]");

    let token = HostTensor::normal([1, 2, 1, DIM], 1);
    let (chunk, (queries, plan)) =
        (fixture.chunk(&token), fixture.queries(&token, Masking::Causal));
    let refusal =
        fixture.kernels.forward(&mut fixture.cache, &chunk, &queries, plan.with_splits(0));
    assert!(matches!(refusal, Err(KernelError::Plan { .. })));
    assert_eq!(fixture.length(), 0);

    let overreach =
        DeviceTensor::contiguous(chunk.keys.handle().clone(), [1, 2, 2, DIM], Precision::F32);
    assert!(matches!(overreach, Err(KernelError::Strides { .. })));
    let misaligned = chunk.keys.handle().clone().offset_start(2);
    let misaligned = DeviceTensor::contiguous(misaligned, [1, 1, 1, DIM], Precision::F32);
    assert!(matches!(misaligned, Err(KernelError::Strides { .. })));

    for lengths in [vec![128, 129], vec![0], vec![0; 3]] {
        let refusal = fixture.kernels.set_lengths(&fixture.cache, lengths);
        assert_eq!(refusal, Err(KernelError::Lengths { streams: 2, capacity: 128 }));
    }
    fixture.kernels.set_lengths(&fixture.cache, vec![128, 7])?;
    assert_eq!(fixture.kernels.lengths(&fixture.cache)?, [128, 7]);
    Ok(())
}

fn a_long_append_codes_its_last_vectors(gpu: &Gpu) -> Outcome {
    let mut fixture = Fixture::new(gpu, 8, 64);
    let tokens = HostTensor::normal([1, 8, 8192, DIM], 1);
    fixture.append(&tokens)?;
    let values = fixture.values(8192);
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
    let attend = |queries| {
        let (queries, plan) = fixture.queries(queries, Masking::Full);
        fixture.download(&fixture.kernels.attend(&fixture.cache, &queries, plan).unwrap())
    };
    let queries = repeated(&query);
    compare_vectors(attend(&queries).data(), repeated(&attend(&query)).data(), 1e-4)?;
    Ok(())
}

fn a_captured_step_replays_as_the_sequence_grows(gpu: &Gpu) -> Outcome {
    let (prompt, token) =
        (HostTensor::normal([1, 2, 200, DIM], 1), HostTensor::normal([1, 2, 1, DIM], 2));
    let [mut eager, mut replayed] = [(); 2].map(|()| Fixture::new(gpu, 2, 4));
    let (chunk, (queries, plan)) = (eager.chunk(&token), eager.queries(&token, Masking::Causal));
    let step = |fixture: &mut Fixture| {
        fixture.kernels.forward(&mut fixture.cache, &chunk, &queries, plan).unwrap()
    };
    eager.append(&prompt)?;
    replayed.append(&prompt)?;

    let client = replayed.kernels.client().clone();
    client.graph_prepare()?;
    step(&mut replayed);
    client.start_capture()?;
    let output = step(&mut replayed);
    let graph = client.stop_capture()?;
    for _ in 0..299 {
        // SAFETY: every buffer of the graph is alive, and used on this thread alone.
        unsafe { graph.replay()? };
    }

    let expected = (0..300).map(|_| step(&mut eager)).last().unwrap();
    assert_eq!(replayed.length(), 500);
    assert_eq!(replayed.download(&output), eager.download(&expected));
    Ok(())
}

fn a_ragged_batch_gives_each_sequence_its_own_result(gpu: &Gpu) -> Outcome {
    let lengths = [300, 0, 3000, 17, 1100];
    let mut batch = Fixture::new(gpu, 2, 1);
    let table = PageTable::interleaved(lengths.len(), 24)?.shuffled(1);
    batch.cache = DeviceCache::new(&batch.kernels, &table, Precision::F32)?;
    let query = HostTensor::normal([1, 2, 1, DIM], 9);

    let mut expected = Vec::new();
    for (sequence, length) in lengths.into_iter().enumerate() {
        let mut alone = Fixture::new(gpu, 2, 24);
        if length > 0 {
            let tokens = HostTensor::normal([1, 2, length, DIM], sequence as u64);
            let chunk = batch.chunk(&tokens);
            batch.kernels.append_to(&mut batch.cache, sequence, &chunk)?;
            alone.append(&tokens)?;
        }
        let (queries, plan) = alone.queries(&query, Masking::Full);
        expected.push(alone.download(&alone.kernels.attend(&alone.cache, &queries, plan)?));
    }

    let repeated = HostTensor::new([lengths.len(), 2, 1, DIM], query.data().repeat(lengths.len()));
    let (mut queries, plan) = batch.queries(&repeated, Masking::Full);
    let plan = plan.with_splits(7);
    queries.split_table = Some(SplitTable::new(&batch.kernels, &lengths, plan)?);
    let output = batch.download(&batch.kernels.attend(&batch.cache, &queries, plan)?);
    for (given, expected) in output.data().chunks(2 * DIM).zip(&expected) {
        compare_vectors(given, expected.data(), plan.routine.tolerance().bound())?;
    }

    let too_few = batch.kernels.attend(&batch.cache, &queries, plan.with_splits(6));
    assert!(matches!(too_few, Err(KernelError::Plan { .. })));
    queries.split_table = Some(SplitTable::new(&batch.kernels, &lengths[1..], plan)?);
    let refusal = batch.kernels.attend(&batch.cache, &queries, plan).unwrap_err();
    assert_eq!(refusal.to_string(), "expected a split table of 5 sequences, got one of 4");
    let chunk = batch.chunk(&query);
    let refusal = batch.kernels.append_to(&mut batch.cache, 5, &chunk).unwrap_err();
    assert_eq!(refusal.to_string(), "there is no sequence 5: the cache has 5");
    Ok(())
}

/// A stream's pages after `chunks` of seeded tokens with their queries, from a pool of zeros.
fn stored_bytes(
    gpu: &Gpu,
    layout: Layout,
    chunks: &[usize],
    plan: StorePlan,
) -> Result<Vec<u8>, Box<dyn std::error::Error + Send + Sync>> {
    let (client, length) = (gpu.device.client(), chunks.iter().sum());
    let kernels = Kernels::new(&client, layout)?;
    let table = PageTable::interleaved(1, layout.pages_for(length))?;
    let mut cache = DeviceCache::new(&kernels, &table, Precision::F32)?;
    client
        .write(cache.pool(), Bytes::from_bytes_vec(vec![0; cache.pool().size_in_used() as usize]));
    let (keys, values) = (layout.keys().dim, layout.values().dim);
    let whole = [(1, keys), (1, values), (3, keys)]
        .map(|(heads, dim)| HostTensor::normal([1, heads, length, dim], (heads + dim) as u64));
    let mut start = 0;
    for &tokens in chunks {
        let [keys, values, queries] = whole.each_ref().map(|tensor| {
            let [_, heads, _, dim] = tensor.dims();
            let part = HostTensor::from_fn([1, heads, tokens, dim], |[_, head, token, channel]| {
                tensor.vector(0, head, start + token)[channel] * (1 + channel % 7 * 2) as f32
            });
            DeviceTensor::upload(&client, &part, Precision::F32).unwrap()
        });
        let mut chunk = Chunk::new(keys, values);
        (chunk.queries, chunk.plan) = (Some(queries), plan);
        kernels.append(&mut cache, &chunk)?;
        start += tokens;
    }
    Ok(client.read_one(cache.pool().clone())?.to_vec())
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
    let layout = Layout::new(Format::default(), HeadShape::new(1, DIM))?;
    let stored = |units, vector_words, shared_tables| {
        let mut plan = StorePlan::default();
        (plan.units, plan.cubes_per_compute_unit) = (units, units / 64);
        (plan.vector_words, plan.shared_tables) = (vector_words, shared_tables);
        stored_bytes(gpu, layout, &[1000], plan)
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
    let (queries, wide) = fixture.queries(&HostTensor::normal([1, 2, 1, DIM], 2), Masking::Full);
    let mut narrow = wide;
    narrow.vector_words = 1;
    assert!(fixture.kernels.check_plan(wide)?.vector_words > 1);
    assert_eq!(fixture.kernels.check_plan(narrow)?.vector_words, 1);
    let [wide, narrow] =
        [wide, narrow].map(|plan| fixture.kernels.attend(&fixture.cache, &queries, plan));
    assert_eq!(fixture.download(&wide?), fixture.download(&narrow?));
    Ok(())
}
