//! One layer on a device, whose steps a test makes by hand.

use cubecl::bytes::Bytes;
use std::error::Error;
use turboquant_core::{
    Format, HeadShape, Layout, Masking, Operation, PageTable, Precision, Side, StepSequence,
};
use turboquant_kernels::{
    Attention, CacheBuffers, Chunk, DeviceStep, DeviceTensor, Gpu, KernelError, Kernels,
};
use turboquant_runtime::Request;
use turboquant_runtime::gpu::{Plans, schedule};
use turboquant_runtime::plans::Planner;
use turboquant_verify::{HostTensor, download, upload};

pub const DIM: usize = 64;

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

pub struct Fixture {
    pub kernels: Kernels,
    pub planner: Planner,
    pub cache: CacheBuffers,
    pub table: PageTable,
    /// That of the first sequence, which the plain calls are on.
    pub length: usize,
}

pub fn layout(kv_heads: usize) -> Layout {
    Layout::new(Format::default(), HeadShape::new(kv_heads, DIM)).unwrap()
}

pub fn request(operation: Operation, sequences: Vec<StepSequence>) -> Request {
    Request { sequences, operation, precision: Precision::F32 }
}

impl Fixture {
    /// With one sequence.
    pub fn new(gpu: &Gpu, kv_heads: usize, pages: usize) -> Self {
        Self::of(gpu, layout(kv_heads), PageTable::interleaved(1, pages).unwrap())
    }

    /// Its memory starts as zeros.
    pub fn of(gpu: &Gpu, layout: Layout, table: PageTable) -> Self {
        let kernels = Kernels::new(&gpu.device.client(), layout).unwrap();
        let bytes =
            kernels.cache_bytes(table.pool_pages(), table.sequences(), Precision::F32).unwrap();
        let [pages, exact] =
            bytes.map(|bytes| kernels.client().create(Bytes::from_bytes_vec(vec![0; bytes])));
        let cache = CacheBuffers { pages, exact, precision: Precision::F32 };
        Self { planner: Planner::shipped(&kernels), kernels, cache, table, length: 0 }
    }

    pub fn upload(&self, tensor: &HostTensor) -> DeviceTensor {
        upload(self.kernels.client(), tensor, Precision::F32).unwrap()
    }

    pub fn download(&self, tensor: &DeviceTensor) -> HostTensor {
        download(self.kernels.client(), tensor).unwrap()
    }

    /// The same tokens as keys and as values.
    pub fn chunk(&self, tokens: &HostTensor) -> Chunk {
        Chunk { keys: self.upload(tokens), values: self.upload(tokens), queries: None }
    }

    pub fn attention(&self, queries: &HostTensor) -> Attention {
        Attention::new(self.upload(queries), self.upload(&queries.map(|_, _| f32::NAN)), 0.125)
    }

    pub fn step_with(
        &self,
        request: &Request,
        plans: &dyn Plans,
    ) -> std::result::Result<DeviceStep, KernelError> {
        self.kernels.step(&request.sequences, &schedule(&self.kernels, request, plans)?, None)
    }

    pub fn step(&self, request: &Request) -> DeviceStep {
        self.step_with(request, &self.planner).unwrap()
    }

    /// Of the first sequence.
    pub fn request(&self, operation: Operation, tokens: usize) -> Request {
        request(operation, vec![self.table.in_step(0, self.length, 0..tokens)])
    }

    pub fn append(&mut self, tokens: &HostTensor) -> std::result::Result<(), KernelError> {
        let count = tokens.dims()[2];
        self.kernels.run(
            &self.step(&self.request(Operation::Append, count)),
            &self.cache,
            Some(&self.chunk(tokens)),
            None,
        )?;
        self.length += count;
        Ok(())
    }

    pub fn attend_with(&self, attention: &Attention, plans: &dyn Plans) -> Result<HostTensor> {
        let [_, heads, tokens, _] = attention.queries.dims();
        let operation = Operation::Attend {
            group: heads / self.kernels.layout().kv_heads(),
            masking: Masking::Full,
        };
        self.kernels.run(
            &self.step_with(&self.request(operation, tokens), plans)?,
            &self.cache,
            None,
            Some(attention),
        )?;
        Ok(self.download(&attention.output))
    }

    pub fn attend(&self, queries: &HostTensor) -> Result<HostTensor> {
        self.attend_with(&self.attention(queries), &self.planner)
    }

    pub fn values_of(&self, sequence: StepSequence) -> HostTensor {
        let dims = [1, self.kernels.layout().kv_heads(), sequence.tokens.end, DIM];
        let output = self.kernels.allocate("the values", dims, Precision::F32).unwrap();
        let step = self.step(&request(Operation::Append, vec![sequence]));
        self.kernels.dequantize(&step, &self.cache, Side::Values, 0, &output).unwrap();
        self.download(&output)
    }

    pub fn values(&self) -> HostTensor {
        self.values_of(self.table.in_step(0, self.length, 0..self.length))
    }

    pub fn page_bytes(&self) -> Vec<u8> {
        self.kernels.client().read_one(self.cache.pages.clone()).unwrap().to_vec()
    }
}
