//! Running the kernels' launch code over stand-ins for a call's buffers.

use crate::{Action, Buffer, COUNT_PLANES, Call, Error, Event, Recorder, Role};
use cubecl::prelude::Client;
use cubecl::server::{BufferBinding, Handle, KernelArguments, KernelResource, MetadataBindingInfo};
use cubecl::{CubeCount, CubeKernel};
use cubecl_environment::stream::StreamId;
use cubecl_server::memory_management::{ManagedMemoryHandle, ManagedMemoryId};
use std::collections::HashMap;
use turboquant_kernels::{Attention, COUNTED_ROWS, CacheBuffers, Chunk, DeviceTensor, KernelError};
use turboquant_runtime::gpu::{GpuEngine, schedule};
use turboquant_runtime::{Request, Softmax};

const _: () = assert!(COUNT_PLANES == 1 + COUNTED_ROWS);
/// Of each buffer that shares an allocation.
const BUFFER_ALIGNMENT: usize = 256;

/// What a kernel's pointer is into.
#[derive(Clone, Copy, Debug)]
pub(super) enum Base {
    /// One of the cache's buffers.
    Memory(usize),
    Tensor(Role),
    Scratch,
    /// The tables and the descriptor.
    Constants,
}

pub(super) type Pointer = (Base, usize);

pub(super) struct Launch {
    pub kernel: Box<dyn CubeKernel>,
    pub grid: [u32; 3],
    pub pointers: Vec<Pointer>,
    pub scalars: MetadataBindingInfo,
}

/// All that a call does.
#[derive(Default)]
pub(super) struct Launches {
    pub list: Vec<Launch>,
    pub constants: Vec<u8>,
    pub scratch_bytes: usize,
}

/// Adds a buffer to some constants.
pub(super) fn add_constant(constants: &mut Vec<u8>, bytes: &[u8]) -> Pointer {
    let start = constants.len().next_multiple_of(BUFFER_ALIGNMENT);
    constants.resize(start, 0);
    constants.extend(bytes);
    (Base::Constants, start)
}

/// A buffer that the launch code has made.
struct Own {
    memory: ManagedMemoryHandle,
    bytes: usize,
    /// Scratch has none.
    contents: Option<Vec<u8>>,
}

/// A recorder, and those of its buffers that are alive.
pub(super) struct Recording {
    recorder: Recorder,
    own: HashMap<ManagedMemoryId, Own>,
}

type Places = HashMap<ManagedMemoryId, Pointer>;

impl Recording {
    pub fn new(recorder: Recorder) -> Self {
        Self { recorder, own: HashMap::new() }
    }

    pub fn client(&self) -> &Client {
        &self.recorder.client
    }

    /// The addresses of `call` are only those within a widest load.
    pub fn record(
        &mut self,
        engine: &GpuEngine,
        softmax: &Softmax,
        call: &Call,
    ) -> Result<Launches, Error> {
        let (request, mut places) = (call.request(engine.kernels.layout())?, Places::new());
        let outcome = engine.checked(launch(engine, softmax, call, &request, &mut places));
        let mut launches = Launches::default();
        for event in self.recorder.events() {
            match event {
                Event::Allocate(memory, bytes) => {
                    self.own.insert(
                        memory.descriptor().id,
                        Own { memory, bytes: bytes as usize, contents: None },
                    );
                }
                Event::Write(to, bytes) => {
                    self.own
                        .entry(to.memory.id())
                        .and_modify(|own| own.contents = Some(bytes.to_vec()));
                }
                Event::Launch(kernel, count, KernelArguments { resources, info: scalars, .. }) => {
                    let CubeCount::Static(x, y, z) = count else {
                        unreachable!("the host sizes every grid")
                    };
                    let pointer = |resource| match resource {
                        KernelResource::Buffer(buffer) => {
                            self.place(&buffer, &mut places, &mut launches)
                        }
                        KernelResource::TensorMap(_) => unreachable!("no kernel takes one"),
                    };
                    let pointers = resources.into_iter().map(pointer).collect();
                    launches.list.push(Launch { kernel, grid: [x, y, z], pointers, scalars });
                }
            }
        }
        self.own.retain(|_, own| !own.memory.is_free());
        Ok(outcome.map(|()| launches)?)
    }

    fn place(
        &self,
        buffer: &BufferBinding,
        places: &mut Places,
        launches: &mut Launches,
    ) -> Pointer {
        let id = buffer.memory.id();
        let (base, start) = *places.entry(id).or_insert_with(|| match &self.own[&id] {
            Own { contents: Some(bytes), .. } => add_constant(&mut launches.constants, bytes),
            Own { bytes, .. } => {
                let start = launches.scratch_bytes.next_multiple_of(BUFFER_ALIGNMENT);
                launches.scratch_bytes = start + bytes;
                (Base::Scratch, start)
            }
        });
        (base, start.wrapping_add(buffer.range().start as usize))
    }
}

fn launch(
    engine: &GpuEngine,
    softmax: &Softmax,
    call: &Call,
    request: &Request,
    places: &mut Places,
) -> Result<(), KernelError> {
    let kernels = &engine.kernels;
    // The launch code tells a buffer's alignment by its offset.
    let mut lend = |base, Buffer { address, bytes }| {
        let handle = Handle::new(
            kernels.client().service_id(),
            StreamId::current(),
            (address + bytes) as u64,
        );
        places.insert(handle.memory.descriptor().id, (base, address.wrapping_neg()));
        handle.offset_start(address as u64)
    };
    let [pages, exact, lengths] =
        [0, 1, 2].map(|index| lend(Base::Memory(index), call.memory[index]));
    let mut tensor = |role| {
        let view = |own: crate::Tensor| {
            DeviceTensor::new(
                lend(Base::Tensor(role), own.span()),
                own.dims,
                own.strides,
                own.precision,
            )
        };
        call.tensor(role).map(view).transpose()
    };
    let (queries, output) = (tensor(Role::Queries)?, tensor(Role::Output)?);
    let chunk = tensor(Role::Keys)?.zip(tensor(Role::Values)?);
    let (sink_logits, log_sum_exp) = (tensor(Role::SinkLogits)?, tensor(Role::LogSumExp)?);

    let step = kernels.step(
        &request.sequences,
        &schedule(kernels, request, &engine.planner)?,
        Some(&lengths),
    )?;
    // Each cache has its own, so that a program can run on several streams at once.
    let counters = (Base::Memory(2), call.memory[2].bytes / COUNT_PLANES);
    places.insert(step.counters().memory.descriptor().id, counters);
    let cache = CacheBuffers { pages, exact, precision: call.precision };
    match (call.action, &queries, &output) {
        (Action::Dequantize(side), _, Some(output)) => {
            return kernels.dequantize(&step, &cache, side, 0, output);
        }
        (Action::Attend { keeps_queries: true }, Some(queries), _) => {
            kernels.keep_queries(&step, &cache, queries)?
        }
        _ => {}
    }
    let chunk = chunk.map(|(keys, values)| Chunk { keys, values, queries: queries.clone() });
    let attention = queries.zip(output).map(|(queries, output)| {
        let mut attention = Attention::new(queries, output, softmax.scale);
        (attention.sparse_values, attention.soft_cap) = (softmax.sparse_values, softmax.soft_cap);
        (attention.sink_logits, attention.log_sum_exp) = (sink_logits, log_sum_exp);
        attention
    });
    kernels.run(&step, &cache, chunk.as_ref(), attention.as_ref())
}
