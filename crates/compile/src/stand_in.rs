//! A CubeCL device that has no memory and runs nothing, but keeps the kernels that are launched on it.

use crate::Target;
use cubecl::bytes::Bytes;
use cubecl::dry_run::LaunchMode;
use cubecl::future::DynFut;
use cubecl::logging::ServerLogger;
use cubecl::prelude::Client;
use cubecl::profile::ProfileDuration;
use cubecl::server::{
    BufferBinding, CopyDescriptor, IoError, KernelArguments, ProfileError, ProfilingToken, Server,
    ServerCommunication, ServerError, ServerStorage, ServerUtilities,
};
use cubecl::{CubeCount, CubeKernel, MemoryAllocationMode};
use cubecl_common::device::{DeviceId, DeviceService, ServerUtilitiesHandle, ServiceId};
use cubecl_environment::stream::StreamId;
use cubecl_server::allocator::ContiguousMemoryLayoutPolicy;
use cubecl_server::memory_management::{ManagedMemoryHandle, StreamMemoryReport};
use cubecl_server::storage::{ComputeStorage, ManagedResource, StorageHandle, StorageId};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, mpsc};

const NEVER: &str = "launching reads nothing back, and times nothing";

pub(crate) struct StandIn {
    pub client: Client,
    launched: mpsc::Receiver<Box<dyn CubeKernel>>,
}

impl StandIn {
    pub fn new(target: Target) -> Self {
        static MADE: AtomicU16 = AtomicU16::new(0);
        let id = DeviceId::new(0, MADE.fetch_add(1, Ordering::Relaxed));
        let (utilities, _) = ServerUtilities::init(
            ServiceId::of::<Recorder>(id),
            target.runtime(),
            target.properties(),
            target.fragments(),
            Arc::new(ServerLogger::default()),
            ContiguousMemoryLayoutPolicy::new(256),
        );
        let (sender, launched) = mpsc::channel();
        Self {
            client: Client::init(id, Recorder { utilities: Arc::new(utilities), sender }),
            launched,
        }
    }

    /// Those since the last time, in order.
    pub fn launched(&self) -> Vec<Box<dyn CubeKernel>> {
        cubecl::future::block_on(self.client.sync()).expect("it has nothing to fail at");
        self.launched.try_iter().collect()
    }
}

#[derive(Debug)]
struct Recorder {
    utilities: Arc<ServerUtilities>,
    sender: mpsc::Sender<Box<dyn CubeKernel>>,
}

impl DeviceService for Recorder {
    fn init(_: DeviceId) -> Self {
        unreachable!("it is handed to its client ready made")
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl ServerCommunication for Recorder {}

impl Server for Recorder {
    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        _: CubeCount,
        _: KernelArguments,
        _: StreamId,
        _: LaunchMode,
    ) {
        // Without a receiver nobody wants it.
        let _ = self.sender.send(kernel);
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn initialize_memory(
        &mut self,
        _: ManagedMemoryHandle,
        _: u64,
        _: StreamId,
    ) -> Result<(), ServerError> {
        Ok(())
    }

    fn write(&mut self, _: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {}

    fn sync(&mut self, _: Vec<BufferBinding>, _: StreamId) -> DynFut<Result<(), ServerError>> {
        Box::pin(async { Ok(()) })
    }

    fn check(&mut self, _: Vec<BufferBinding>, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn flush(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn memory_report(&mut self, _: StreamId) -> Option<StreamMemoryReport> {
        None
    }

    fn memory_cleanup(&mut self, _: StreamId) -> Result<(), ServerError> {
        Ok(())
    }

    fn allocation_mode(&mut self, _: MemoryAllocationMode, _: StreamId) {}

    fn read(
        &mut self,
        _: Vec<CopyDescriptor>,
        _: StreamId,
    ) -> DynFut<Result<Vec<Bytes>, ServerError>> {
        unreachable!("{NEVER}")
    }

    fn start_profile(&mut self, _: StreamId) -> Result<ProfilingToken, ServerError> {
        unreachable!("{NEVER}")
    }

    fn end_profile(
        &mut self,
        _: StreamId,
        _: ProfilingToken,
    ) -> Result<ProfileDuration, ProfileError> {
        unreachable!("{NEVER}")
    }
}

impl ServerStorage for Recorder {
    type Storage = NoStorage;

    fn get_resource(
        &mut self,
        _: BufferBinding,
        _: StreamId,
    ) -> Result<ManagedResource<()>, ServerError> {
        unreachable!("{NEVER}")
    }
}

/// A server has to name a type of storage. There is no value of this one.
enum NoStorage {}

impl ComputeStorage for NoStorage {
    type Resource = ();

    fn alignment(&self) -> usize {
        match *self {}
    }

    fn get(&mut self, _: &StorageHandle) -> Result<(), IoError> {
        match *self {}
    }

    fn alloc(&mut self, _: u64) -> Result<StorageHandle, IoError> {
        match *self {}
    }

    fn dealloc(&mut self, _: StorageId) {}

    fn flush(&mut self) {}

    fn bytes_allocated(&self) -> u64 {
        match *self {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;
    use turboquant_core::{
        Format, HeadShape, Layout, Operation, PageTable, Precision, SparseValues,
    };
    use turboquant_kernels::{Attention, CacheBuffers, Chunk, Kernels, Routine};
    use turboquant_runtime::{Request, gpu::schedule};

    /// That hash is all that CubeCL's cache on disk knows a kernel by.
    #[test]
    fn kernels_with_different_options_have_different_hashes() {
        let (device, precision) = (StandIn::new("sm_90".parse().unwrap()), Precision::F32);
        let layout = Layout::new(Format::default(), HeadShape::new(2, 64)).unwrap();
        let kernels = Kernels::new(&device.client, layout).unwrap();
        let [pages, exact] =
            kernels.cache_bytes(1, 1, precision).unwrap().map(|bytes| device.client.empty(bytes));
        let tensor = |dim| kernels.allocate("a tensor", [1, 2, 1, dim], precision).unwrap();
        let (cache, chunk) = (
            CacheBuffers { pages, exact, precision },
            Chunk { keys: tensor(64), values: tensor(64), queries: None },
        );
        let sequences = vec![PageTable::interleaved(1, 1).unwrap().in_step(0, 50, 0..1)];
        let request = Request { sequences, operation: Operation::Forward { group: 1 }, precision };
        for options in 0..64 {
            let [has_cap, has_sinks, has_sums, is_sparse, counts, is_portable] =
                std::array::from_fn(|bit| options >> bit & 1 == 1);
            let mut attention = Attention::new(tensor(64), tensor(64), 1.0);
            (attention.soft_cap, attention.sparse_values) =
                (has_cap.then_some(50.0), is_sparse.then(SparseValues::default));
            (attention.sink_logits, attention.log_sum_exp) =
                (has_sinks.then(|| tensor(1)), has_sums.then(|| tensor(1)));
            let plan = schedule(
                &kernels,
                &request,
                &if is_portable { Routine::Portable } else { Routine::RegisterMma },
            )
            .unwrap();
            let step = kernels
                .step(&request.sequences, &plan, counts.then(|| device.client.empty(8)).as_ref())
                .unwrap();
            kernels.run(&step, &cache, Some(&chunk), Some(&attention)).unwrap();
        }
        let ids: HashSet<_> = device.launched().iter().map(|kernel| kernel.id()).collect();
        assert!(ids.len() > 16);
        assert_eq!(ids.iter().map(|id| id.stable_hash()).collect::<HashSet<_>>().len(), ids.len());
    }
}
