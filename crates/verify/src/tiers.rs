//! Both tiers of an ageing layer together. The cases hold each to the oracle alone, so here the reference is exact attention
//! over what they dequantize to.

use crate::{
    Failure, GpuSubject, HostTensor, Scoring, Tolerance, compare_vectors, download,
    exact_attention, upload,
};
use cubecl::bytes::Bytes;
use turboquant_core::{HeadShape, Layout, Masking, Operation, PageTable, Precision, Side, Variant};
use turboquant_kernels::{
    Attention, CacheBuffers, Chunk, DeviceStep, DeviceTensor, Kernels, Tier, run_tiers,
};
use turboquant_runtime::Request;
use turboquant_runtime::gpu::schedule;

const SEQUENCES: usize = 2;
const HEADS: usize = 4;
const DIM: usize = 64;
const PRECISION: Precision = Precision::F32;
const SINK_LOGIT: f32 = 3.0;
/// The tokens of each step. No page is old in the first two, and one ages in the fifth.
const STEPS: [usize; 7] = [3, 1, 314, 1, 1, 300, 1];

struct Memory<'a> {
    subject: &'a GpuSubject,
    kernels: Kernels,
    cache: CacheBuffers,
    table: PageTable,
}

impl<'a> Memory<'a> {
    /// It starts as NaN.
    fn new(subject: &'a GpuSubject, layout: Layout) -> Result<Self, Failure> {
        let (kernels, pages) = (subject.kernels(layout)?, layout.pages_for(STEPS.iter().sum()));
        let table = PageTable::interleaved(SEQUENCES, pages)?.shuffled(layout.token_bytes() as u64);
        let [pages, exact] = kernels
            .cache_bytes(table.pool_pages(), SEQUENCES, PRECISION)?
            .map(|bytes| subject.client.create(Bytes::from_bytes_vec(vec![0xff; bytes])));
        Ok(Self {
            subject,
            kernels,
            cache: CacheBuffers { pages, exact, precision: PRECISION },
            table,
        })
    }

    fn step(
        &self,
        operation: Operation,
        length: usize,
        tokens: usize,
    ) -> Result<DeviceStep, Failure> {
        let sequences =
            (0..SEQUENCES).map(|index| self.table.in_step(index, length, 0..tokens)).collect();
        let request = Request { sequences, operation, precision: PRECISION };
        let plan = schedule(&self.kernels, &request, &self.subject.routine)?;
        Ok(self.kernels.step(&request.sequences, &plan, None)?)
    }

    fn dequantize(&self, side: Side, length: usize) -> Result<HostTensor, Failure> {
        let dense = self.kernels.allocate("a side", [SEQUENCES, 1, length, DIM], PRECISION)?;
        let step = self.step(Operation::Append, length, length)?;
        self.kernels.dequantize(&step, &self.cache, side, 0, &dense)?;
        Ok(download(&self.subject.client, &dense)?)
    }
}

impl GpuSubject {
    /// Runs prompts and steps on an ageing layer, and checks the last query of each. Returns the largest relative error.
    pub fn check_tiers(&self) -> Result<f64, Failure> {
        let format = "k4v4+aged=k2.5v2+age=64".parse()?;
        let layouts = Layout::tiers(format, HeadShape::new(1, DIM), None, Variant::default())?;
        let tiers = [Memory::new(self, layouts[0])?, Memory::new(self, layouts[1])?];
        let on_device = |tensor: &HostTensor| upload(&self.client, tensor, PRECISION);
        let scoring = Scoring { sink_logit: Some(SINK_LOGIT), ..Scoring::from(0.125) };
        let (mut length, mut largest) = (0, 0.0f64);
        for tokens in STEPS {
            let random = |heads, seed| {
                HostTensor::normal([SEQUENCES, heads, tokens, DIM], 3 * length as u64 + seed)
            };
            let unwritten = |dim| {
                on_device(&HostTensor::from_fn([SEQUENCES, HEADS, tokens, dim], |_| f32::NAN))
            };
            let queries = random(HEADS, 0);
            let mut attention =
                Attention::new(on_device(&queries)?, unwritten(DIM)?, scoring.scale);
            attention.log_sum_exp = Some(unwritten(1)?);
            attention.sink_logits = Some(DeviceTensor::upload(
                &self.client,
                &[SINK_LOGIT; HEADS],
                [1, HEADS, 1, 1],
                PRECISION,
            )?);
            let (keys, values) = (on_device(&random(1, 1))?, on_device(&random(1, 2))?);
            let chunk = Chunk { keys, values, queries: Some(attention.queries.clone()) };
            let step =
                |tier: &Memory| tier.step(Operation::Forward { group: HEADS }, length, tokens);
            let steps = [step(&tiers[0])?, step(&tiers[1])?];
            let tier = |index: usize| Tier {
                kernels: &tiers[index].kernels,
                step: &steps[index],
                cache: &tiers[index].cache,
            };
            run_tiers([tier(0), tier(1)], Some(&chunk), &attention)?;
            length += tokens;

            let joined = |side| {
                let (recent, old) =
                    (tiers[0].dequantize(side, length)?, tiers[1].dequantize(side, length)?);
                Ok::<_, Failure>(recent.map(|[sequence, head, token, channel], own| {
                    if token < layouts[0].first_recent(length) {
                        old.vector(sequence, head, token)[channel]
                    } else {
                        own
                    }
                }))
            };
            let last = |tensor: &HostTensor| tensor.tokens(tokens - 1..tokens);
            let expected = exact_attention(
                &last(&queries),
                &joined(Side::Keys)?,
                &joined(Side::Values)?,
                Masking::Full,
                scoring,
            );
            let output = last(&download(&self.client, &attention.output)?);
            let error = compare_vectors(
                output.data(),
                expected.data(),
                Tolerance::of(self.routine).bound(),
            )
            .map_err(|mismatch| mismatch.at(format_args!("at {length} tokens")))?;
            largest = largest.max(error);
        }
        Ok(largest)
    }
}
