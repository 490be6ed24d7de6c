//! The kernels as a subject of the cases.

use crate::steps::{Inputs, Layer, Steps};
use crate::{Cache, Case, Failure, HostTensor, Setup, Subject, Tolerance};
use cubecl::bytes::Bytes;
use cubecl::prelude::Client;
use cubecl::server::ServerError;
use turboquant_core::{Layout, Precision, Side, Workload};
use turboquant_kernels::{
    Attention, AttentionPlan, CacheBuffers, Chunk, DeviceTensor, KernelError, Kernels, Routine,
    STAGED_BYTES,
};
use turboquant_runtime::gpu::{BucketPlan, Plans, schedule};
use turboquant_runtime::{BucketSize, Request, Softmax};

/// Copies a tensor to the device, rounded to `precision`.
pub fn upload(
    client: &Client,
    tensor: &HostTensor,
    precision: Precision,
) -> Result<DeviceTensor, KernelError> {
    DeviceTensor::upload(client, tensor.data(), tensor.dims(), precision)
}

/// Copies one to the host, which waits for the kernels that write it.
pub fn download(client: &Client, tensor: &DeviceTensor) -> Result<HostTensor, ServerError> {
    Ok(HostTensor::new(tensor.dims(), tensor.download(client)?))
}

impl Tolerance {
    /// What a routine's results are held to when tensors are f32.
    pub fn of(routine: Routine) -> Self {
        if routine.is_f32() { Self::Single } else { Self::Half }
    }
}

impl Case {
    /// Whether `routine` is meant for such a cache at all. A latent has one of its own, beside the portable one.
    pub fn is_for(&self, routine: Routine) -> bool {
        routine == Routine::Portable || (routine == Routine::LatentMma) == self.variant.is_latent
    }
}

/// One routine on one device.
#[derive(Clone)]
#[non_exhaustive]
pub struct GpuSubject {
    /// The device.
    pub client: Client,
    /// The routine.
    pub routine: Routine,
    /// One of its plans, in place of the heuristic's.
    pub plan: Option<AttentionPlan>,
    /// Whether an AMD card runs the MMA routines in NVIDIA's geometry.
    pub has_emulated_mma: bool,
    /// Whether to bind only as many buffers as WebGPU promises.
    pub has_least_bindings: bool,
}

impl GpuSubject {
    /// The routine on the device as it is.
    pub fn new(client: Client, routine: Routine) -> Self {
        Self { client, routine, plan: None, has_emulated_mma: false, has_least_bindings: false }
    }

    pub(crate) fn kernels(&self, layout: Layout) -> Result<Kernels, KernelError> {
        let kernels = Kernels::new(&self.client, layout)?;
        let kernels = if self.has_least_bindings { kernels.with_least_bindings() } else { kernels };
        Ok(if self.has_emulated_mma { kernels.with_emulated_mma() } else { kernels })
    }

    /// The capability that the device or the routine lacks for a case, if there is one. Any other refusal is left
    /// for the case to fail on.
    pub fn lacks(&self, setup: &Setup) -> Option<KernelError> {
        let check = |kernels: Kernels| {
            kernels.cache_bytes(1, 1, setup.precision)?;
            kernels.default_plans(self.routine, 1)
        };
        self.kernels(setup.layout).and_then(check).err().filter(KernelError::is_missing_capability)
    }
}

impl Subject for GpuSubject {
    fn open(&self, setup: &Setup) -> Result<Box<dyn Cache>, Failure> {
        let (kernels, precision) = (self.kernels(setup.layout)?, setup.precision);
        let bytes =
            kernels.cache_bytes(setup.table.pool_pages(), setup.table.sequences(), precision)?;
        let [pages, exact] =
            bytes.map(|bytes| self.client.create(Bytes::from_bytes_vec(vec![0xff; bytes])));
        let plans = CasePlans {
            routine: self.routine,
            plan: self.plan,
            splits: setup.splits,
            split_tokens: setup.split_tokens,
            staged_bytes: setup.staged_bytes,
        };
        Ok(Box::new(Steps::new(
            GpuLayer { kernels, plans, cache: CacheBuffers { pages, exact, precision } },
            setup,
        )))
    }

    fn tolerance(&self) -> Tolerance {
        Tolerance::of(self.routine)
    }
}

struct CasePlans {
    routine: Routine,
    plan: Option<AttentionPlan>,
    splits: Option<usize>,
    split_tokens: Option<usize>,
    staged_bytes: Option<usize>,
}

impl Plans for CasePlans {
    fn attention(
        &self,
        kernels: &Kernels,
        workload: Workload,
        contexts: &[usize],
    ) -> Result<AttentionPlan, KernelError> {
        let plan =
            self.plan.map_or_else(|| self.routine.attention(kernels, workload, contexts), Ok)?;
        Ok(plan.with_splits(self.splits.unwrap_or(plan.splits)))
    }

    fn split_tokens(
        &self,
        _: &Kernels,
        _: AttentionPlan,
        _: Workload,
        _: &[usize],
    ) -> Option<usize> {
        self.split_tokens
    }

    fn staged_bytes(&self) -> usize {
        self.staged_bytes.unwrap_or(STAGED_BYTES)
    }
}

struct GpuLayer {
    kernels: Kernels,
    plans: CasePlans,
    cache: CacheBuffers,
}

impl GpuLayer {
    fn upload(&self, tensor: &HostTensor) -> Result<DeviceTensor, KernelError> {
        upload(self.kernels.client(), tensor, self.cache.precision)
    }

    fn unwritten(&self, dims: [usize; 4]) -> Result<DeviceTensor, KernelError> {
        self.upload(&HostTensor::from_fn(dims, |_| f32::NAN))
    }

    fn attention(
        &self,
        queries: DeviceTensor,
        softmax: &Softmax,
    ) -> Result<Attention, KernelError> {
        let [rows, heads, tokens, _] = queries.dims();
        let output = self.unwritten([rows, heads, tokens, self.kernels.layout().values().dim])?;
        let mut attention = Attention::new(queries, output, softmax.scale);
        (attention.sparse_values, attention.soft_cap) = (softmax.sparse_values, softmax.soft_cap);
        let upload = |logits| {
            DeviceTensor::upload(self.kernels.client(), logits, [1, heads, 1, 1], Precision::F32)
        };
        attention.sink_logits = softmax.sink_logits.as_deref().map(upload).transpose()?;
        Ok(attention)
    }
}

impl Layer for GpuLayer {
    fn run(
        &mut self,
        request: Request,
        inputs: Inputs,
        softmax: &Softmax,
    ) -> Result<Option<HostTensor>, Failure> {
        let (kernels, queries) =
            (&self.kernels, inputs.queries.map(|queries| self.upload(&queries)).transpose()?);
        let plan = match queries.as_ref().filter(|_| inputs.is_in_bucket) {
            Some(queries) => BucketPlan::new(
                kernels,
                &self.plans,
                &request,
                BucketSize {
                    rows: queries.dims()[2],
                    most_tokens: request.operation.short_tokens(),
                    is_light: false,
                    ..BucketSize::default()
                },
            )?
            .schedule(kernels, &request)?,
            None => schedule(kernels, &request, &self.plans)?,
        };
        let chunk = inputs.chunk.map(|[keys, values]| {
            Ok::<_, KernelError>(Chunk {
                keys: self.upload(&keys)?,
                values: self.upload(&values)?,
                queries: queries.clone(),
            })
        });
        let chunk = chunk.transpose()?;
        let attention = request
            .operation
            .queries(1)
            .and(queries)
            .map(|queries| self.attention(queries, softmax))
            .transpose()?;
        kernels.run(
            &kernels.step(&request.sequences, &plan, None)?,
            &self.cache,
            chunk.as_ref(),
            attention.as_ref(),
        )?;
        Ok(attention.map(|attention| download(kernels.client(), &attention.output)).transpose()?)
    }

    fn dequantize(
        &mut self,
        request: Request,
        side: Side,
        dims: [usize; 4],
    ) -> Result<HostTensor, Failure> {
        let (kernels, output) = (&self.kernels, self.unwritten(dims)?);
        let step =
            kernels.step(&request.sequences, &schedule(kernels, &request, &self.plans)?, None)?;
        kernels.dequantize(&step, &self.cache, side, 0, &output)?;
        Ok(download(kernels.client(), &output)?)
    }

    fn pages(&mut self) -> Result<Vec<u32>, Failure> {
        Ok(bytemuck::pod_collect_to_vec(&self.kernels.client().read_one(self.cache.pages.clone())?))
    }

    fn exact(&mut self) -> Result<Vec<f32>, Failure> {
        Ok(self
            .cache
            .precision
            .from_bytes(&self.kernels.client().read_one(self.cache.exact.clone())?))
    }
}
