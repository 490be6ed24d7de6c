//! The kernels as a subject of the conformance cases.

use crate::{
    AttentionPlan, Chunk, DeviceCache, DeviceTensor, KernelError, Kernels, MatrixCores, Queries,
    Routine,
};
use cubecl::bytes::Bytes;
use cubecl::prelude::*;
use turboquant_core::verify::{Cache, Failure, HostTensor, Setup, Subject, Tolerance};
use turboquant_core::{Masking, Precision, QueryShape, Side, Workload};

/// Chooses a plan of one routine.
type PlanOf = fn(&Kernels, Routine, Workload) -> Result<AttentionPlan, KernelError>;

/// One routine on one device.
#[derive(Clone)]
#[non_exhaustive]
pub struct KernelSubject {
    /// The device.
    pub client: Client,
    /// The routine.
    pub routine: Routine,
    /// Where its plans come from.
    pub planner: PlanOf,
    /// Cores to use in place of the device's own.
    pub matrix_cores: Option<MatrixCores>,
    /// Whether to bind only as many buffers as WebGPU promises.
    pub has_least_bindings: bool,
}

impl KernelSubject {
    /// The routine on the device as it is.
    pub fn new(client: Client, routine: Routine, planner: PlanOf) -> Self {
        Self { client, routine, planner, matrix_cores: None, has_least_bindings: false }
    }

    fn kernels(&self, setup: &Setup) -> Result<Kernels, KernelError> {
        let kernels = Kernels::new(&self.client, setup.layout)?;
        let kernels = if self.has_least_bindings { kernels.with_least_bindings() } else { kernels };
        self.matrix_cores.into_iter().try_fold(kernels, Kernels::with_matrix_cores)
    }

    /// Whether the device and routine can run a case at all.
    pub fn supports(&self, setup: &Setup) -> Result<(), KernelError> {
        let kernels = self.kernels(setup)?;
        kernels.check_cache(
            setup.table.sequences(),
            setup.table.pages_per_sequence(),
            setup.precision,
        )?;
        (self.planner)(&kernels, self.routine, Workload::SMALLEST).map(drop)
    }
}

impl Routine {
    /// What its results are held to when tensors are f32.
    #[doc(hidden)]
    pub fn tolerance(self) -> Tolerance {
        match self {
            Self::Portable => Tolerance::Single,
            Self::RegisterMma | Self::StagedMma | Self::Cooperative => Tolerance::Half,
        }
    }
}

impl Subject for KernelSubject {
    fn open(&self, setup: &Setup) -> Result<Box<dyn Cache>, Failure> {
        let kernels = self.kernels(setup)?;
        let cache = DeviceCache::new(&kernels, &setup.table, setup.precision)?;
        for handle in [&cache.handles().pool, &cache.handles().exact] {
            self.client
                .write(handle, Bytes::from_bytes_vec(vec![0xff; handle.size_in_used() as usize]));
        }
        Ok(Box::new(KernelCache { subject: self.clone(), kernels, cache, setup: setup.clone() }))
    }

    fn tolerance(&self) -> Tolerance {
        self.routine.tolerance()
    }
}

struct KernelCache {
    subject: KernelSubject,
    kernels: Kernels,
    cache: DeviceCache,
    setup: Setup,
}

impl KernelCache {
    fn upload(&self, tensor: &HostTensor) -> Result<DeviceTensor, KernelError> {
        DeviceTensor::upload(self.kernels.client(), tensor, self.cache.precision())
    }

    fn chunk(&self, keys: &HostTensor, values: &HostTensor) -> Result<Chunk, KernelError> {
        Ok(Chunk::new(self.upload(keys)?, self.upload(values)?))
    }

    fn prepare(
        &self,
        queries: &HostTensor,
        masking: Masking,
        scale: f32,
    ) -> Result<(Queries, AttentionPlan), KernelError> {
        let [sequences, heads, tokens, _] = queries.dims();
        let shape = QueryShape { group: heads / self.kernels.layout().kv_heads(), tokens, masking };
        let KernelSubject { routine, planner, .. } = self.subject;
        let workload = Workload {
            sequences,
            context: self.cache.capacity(),
            queries: shape,
            precision: self.cache.precision(),
        };
        let plan = planner(&self.kernels, routine, workload)?;
        let plan = AttentionPlan { splits: self.setup.splits.unwrap_or(plan.splits), ..plan };
        let queries = Queries::new(self.upload(queries)?, masking, scale);
        let upload = |logits: &Vec<f32>| {
            let logits = HostTensor::new([1, logits.len(), 1, 1], logits.clone());
            DeviceTensor::upload(self.kernels.client(), &logits, Precision::F32)
        };
        let sink_logits = self.setup.sink_logits.as_ref().map(upload).transpose()?;
        let Setup { sparse_values, soft_cap, .. } = self.setup;
        Ok((Queries { sparse_values, soft_cap, sink_logits, ..queries }, plan))
    }
}

impl Cache for KernelCache {
    fn append_with(
        &mut self,
        queries: Option<&HostTensor>,
        keys: &HostTensor,
        values: &HostTensor,
    ) -> Result<(), Failure> {
        let queries = queries.map(|queries| self.upload(queries)).transpose()?;
        let chunk = Chunk { queries, ..self.chunk(keys, values)? };
        Ok(self.kernels.append(&mut self.cache, &chunk)?)
    }

    fn forward(
        &mut self,
        queries: &HostTensor,
        keys: &HostTensor,
        values: &HostTensor,
        scale: f32,
    ) -> Result<HostTensor, Failure> {
        let (queries, plan) = self.prepare(queries, Masking::Causal, scale)?;
        let chunk = self.chunk(keys, values)?;
        Ok(self
            .kernels
            .forward(&mut self.cache, &chunk, &queries, plan)?
            .download(self.kernels.client())?)
    }

    fn attend(&mut self, queries: &HostTensor, scale: f32) -> Result<HostTensor, Failure> {
        let (queries, plan) = self.prepare(queries, Masking::Full, scale)?;
        Ok(self.kernels.attend(&self.cache, &queries, plan)?.download(self.kernels.client())?)
    }

    fn dequantize(&mut self, side: Side, length: usize) -> Result<HostTensor, Failure> {
        Ok(self
            .kernels
            .dequantize(&self.cache, side, 0..length)?
            .download(self.kernels.client())?)
    }

    fn pool(&mut self) -> Result<Vec<u32>, Failure> {
        Ok(bytemuck::pod_collect_to_vec(
            &self.kernels.client().read_one(self.cache.handles().pool.clone())?,
        ))
    }

    fn exact(&mut self) -> Result<Vec<f32>, Failure> {
        let elements = self.cache.streams() * self.setup.layout.exact_elements_per_head();
        Ok(self.kernels.exact_tokens(&self.cache, 0..elements)?)
    }
}
