//! A CubeCL device that has no memory and runs nothing, but notes what it is asked to do.

use cubecl::bytes::Bytes;
use cubecl::dry_run::LaunchMode;
use cubecl::future::DynFut;
use cubecl::ir::{DeviceProperties, TargetProperties};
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

/// What a device was asked to do.
pub enum Event {
    /// To make a buffer of so many bytes.
    Allocate(ManagedMemoryHandle, u64),
    /// To copy these bytes to the start of one.
    Write(BufferBinding, Bytes),
    /// To run a kernel.
    Launch(Box<dyn CubeKernel>, CubeCount, KernelArguments),
}

/// A stand-in for a device, with its limits and features.
pub struct Recorder {
    /// What launch code takes for the device.
    pub client: Client,
    events: mpsc::Receiver<Event>,
}

impl Recorder {
    /// For such a device of the CubeCL runtime with this name.
    pub fn new(runtime: &'static str, device: DeviceProperties, target: TargetProperties) -> Self {
        static MADE: AtomicU16 = AtomicU16::new(0);
        // Of a type that no runtime has, so that it shares no real device's thread.
        let id = DeviceId::new(u16::MAX, MADE.fetch_add(1, Ordering::Relaxed));
        let (utilities, _) = ServerUtilities::init(
            ServiceId::of::<Service>(id),
            runtime,
            device,
            target,
            Arc::new(ServerLogger::default()),
            ContiguousMemoryLayoutPolicy::new(256),
        );
        let (sender, events) = mpsc::channel();
        Self {
            client: Client::init(id, Service { utilities: Arc::new(utilities), sender }),
            events,
        }
    }

    /// Those since the last time, in order.
    pub fn events(&self) -> Vec<Event> {
        cubecl::future::block_on(self.client.sync()).expect("it has nothing to fail at");
        self.events.try_iter().collect()
    }

    /// The kernels among those.
    pub fn launched(&self) -> Vec<Box<dyn CubeKernel>> {
        let kernel = |event| match event {
            Event::Launch(kernel, ..) => Some(kernel),
            Event::Allocate(..) | Event::Write(..) => None,
        };
        self.events().into_iter().filter_map(kernel).collect()
    }
}

#[derive(Debug)]
struct Service {
    utilities: Arc<ServerUtilities>,
    sender: mpsc::Sender<Event>,
}

impl Service {
    fn note(&self, event: Event) {
        // Without a receiver nobody wants it.
        let _ = self.sender.send(event);
    }
}

impl DeviceService for Service {
    fn init(_: DeviceId) -> Self {
        unreachable!("it is handed to its client ready made")
    }

    fn utilities(&self) -> ServerUtilitiesHandle {
        self.utilities.clone()
    }
}

impl ServerCommunication for Service {}

impl Server for Service {
    unsafe fn launch(
        &mut self,
        kernel: Box<dyn CubeKernel>,
        count: CubeCount,
        arguments: KernelArguments,
        _: StreamId,
        _: LaunchMode,
    ) {
        self.note(Event::Launch(kernel, count, arguments));
    }

    fn logger(&self) -> Arc<ServerLogger> {
        self.utilities.logger.clone()
    }

    fn utilities(&self) -> Arc<ServerUtilities> {
        self.utilities.clone()
    }

    fn initialize_memory(
        &mut self,
        memory: ManagedMemoryHandle,
        bytes: u64,
        _: StreamId,
    ) -> Result<(), ServerError> {
        self.note(Event::Allocate(memory, bytes));
        Ok(())
    }

    fn write(&mut self, copies: Vec<(CopyDescriptor, Bytes)>, _: StreamId) {
        copies.into_iter().for_each(|(to, bytes)| self.note(Event::Write(to.handle, bytes)));
    }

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

impl ServerStorage for Service {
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
