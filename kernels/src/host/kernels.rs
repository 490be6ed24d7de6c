//! The operations on a cache: each checks its arguments, and then launches.

use super::arguments::check_causal;
use super::limits::{LEAST_BINDINGS, check_bindings};
use crate::common::spec::Spec;
use crate::store::Phase;
use crate::{
    AttentionPlan, Capabilities, Chunk, DeviceCache, DeviceTensor, KernelError, MatrixCores,
    Queries,
};
use cubecl::bytes::Bytes;
use cubecl::prelude::*;
use cubecl::server::{Handle, ServerError};
use std::ops::Range;
use turboquant_core::{Format, Layout, Precision, Side};

/// The grid's limit on every axis under wgpu.
const MAX_CUBES_PER_AXIS: usize = 65_535;

/// The kernels of one layout on one device.
///
/// Lengths live on the device and nothing is read back, so a call can be captured in a graph and
/// replayed as the sequences grow. The caller keeps count of them: a chunk that does not fit in
/// [`DeviceCache::capacity`] is dropped whole.
pub struct Kernels {
    pub(crate) client: Client,
    pub(crate) capabilities: Capabilities,
    pub(crate) spec: Spec,
    pub(crate) constants: Handle,
}

impl Kernels {
    /// Uploads the tables of `layout`. Kernels compile when they are first used.
    ///
    /// # Errors
    /// If the kernels lack the format, or the device has too few bindings.
    pub fn new(client: &Client, layout: Layout) -> Result<Self, KernelError> {
        let capabilities = Capabilities::of(client);
        check_bindings(&capabilities, LEAST_BINDINGS)?;
        let (spec, constants) = Spec::new(layout)?;
        Ok(Self {
            client: client.clone(),
            capabilities,
            spec,
            constants: client.create_from_slice(bytemuck::cast_slice(&constants)),
        })
    }

    /// The same kernels on other matrix cores, such as [emulated](MatrixCores::emulated) ones.
    ///
    /// # Errors
    /// If they are neither emulated nor the device's own.
    pub fn with_matrix_cores(mut self, cores: MatrixCores) -> Result<Self, KernelError> {
        if !cores.is_emulated && Some(cores) != Capabilities::of(&self.client).matrix_cores {
            return Err(KernelError::ForeignCores);
        }
        self.capabilities.matrix_cores = Some(cores);
        Ok(self)
    }

    /// The same kernels as on a device with WebGPU's least limit on buffers.
    #[must_use]
    pub fn with_least_bindings(mut self) -> Self {
        self.capabilities.bindings = LEAST_BINDINGS;
        self
    }

    /// The device's client.
    pub fn client(&self) -> &Client {
        &self.client
    }

    /// What the device can do.
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// The layout of the caches that these kernels serve.
    pub fn layout(&self) -> Layout {
        self.spec.layout
    }

    /// Adds `chunk` to the end of every sequence.
    pub fn append(&self, cache: &mut DeviceCache, chunk: &Chunk) -> Result<(), KernelError> {
        self.check_chunk(cache, chunk, cache.sequences())?;
        self.store_around(cache, &self.packed(chunk)?, 0..cache.sequences(), |_| ());
        Ok(())
    }

    /// Adds `chunk`, a batch of one, to the end of one sequence.
    pub fn append_to(
        &self,
        cache: &mut DeviceCache,
        sequence: usize,
        chunk: &Chunk,
    ) -> Result<(), KernelError> {
        self.check_chunk(cache, chunk, 1)?;
        if sequence >= cache.sequences() {
            return Err(KernelError::Sequence { given: sequence, sequences: cache.sequences() });
        }
        let chunk = &self.packed(chunk)?;
        let [keys, values] =
            [&chunk.keys, &chunk.values].map(|side| side.repeated(cache.sequences()));
        let queries = chunk.queries.as_ref().map(|queries| queries.repeated(cache.sequences()));
        self.store_around(
            cache,
            &Chunk { keys, values, queries, ..*chunk },
            sequence..sequence + 1,
            |_| (),
        );
        Ok(())
    }

    /// Appends `chunk`, and returns the attention output of `queries` over the result. They become the
    /// chunk's own if there is one for each of its tokens. A chunk of up to 16 tokens takes three launches,
    /// and a longer one five.
    pub fn forward(
        &self,
        cache: &mut DeviceCache,
        chunk: &Chunk,
        queries: &Queries,
        plan: AttentionPlan,
    ) -> Result<DeviceTensor, KernelError> {
        self.check_chunk(cache, chunk, cache.sequences())?;
        check_causal(queries, chunk.tokens())?;
        let attention = self.prepare_attention(
            cache.sequences(),
            self.check_queries(cache, queries, plan)?,
            plan,
        )?;
        let output = self.attention_output(queries)?;
        let own = (queries.tensor.dims()[2] == chunk.tokens()).then(|| queries.tensor.clone());
        let chunk =
            &Chunk { queries: own.or_else(|| chunk.queries.clone()), ..self.packed(chunk)? };
        self.store_around(cache, chunk, 0..cache.sequences(), |pending| {
            let uncounted = if pending.is_some() || cache.homes() > 0 { chunk.tokens() } else { 0 };
            self.launch_attention(cache, queries, pending, uncounted, &attention, &output)
        });
        Ok(output)
    }

    /// The attention output of `queries` over the tokens stored. Causal queries must be those of
    /// the last 17 tokens or fewer, since earlier ones' exact tokens are gone.
    pub fn attend(
        &self,
        cache: &DeviceCache,
        queries: &Queries,
        plan: AttentionPlan,
    ) -> Result<DeviceTensor, KernelError> {
        check_causal(queries, 0)?;
        let attention = self.prepare_attention(
            cache.sequences(),
            self.check_queries(cache, queries, plan)?,
            plan,
        )?;
        let output = self.attention_output(queries)?;
        self.launch_attention(cache, queries, None, 0, &attention, &output);
        Ok(output)
    }

    /// Gives each sequence's last token the last of `queries`, as if it had been appended with them. The
    /// cache must count its own lengths.
    pub fn keep_queries(
        &self,
        cache: &mut DeviceCache,
        queries: &DeviceTensor,
    ) -> Result<(), KernelError> {
        self.check_layout(cache)?;
        self.check_query_tensor(queries, cache.sequences(), queries.dims()[2], cache)?;
        if cache.homes() > 0 {
            return Err(KernelError::ForeignCache);
        } else if self.layout().format().protects_keys() {
            self.launch_keep_queries(cache, queries);
        }
        Ok(())
    }

    /// Some elements of a cache's exact tokens. It waits for the device.
    pub fn exact_tokens(
        &self,
        cache: &DeviceCache,
        elements: Range<usize>,
    ) -> Result<Vec<f32>, ServerError> {
        let (bytes, size) =
            (self.client.read_one(cache.handles().exact.clone())?, cache.precision().bytes());
        Ok(cache.precision().from_bytes(&bytes[elements.start * size..elements.end * size]))
    }

    /// One side of some positions that every sequence has, as its last query reads them.
    pub fn dequantize(
        &self,
        cache: &DeviceCache,
        side: Side,
        positions: Range<usize>,
    ) -> Result<DeviceTensor, KernelError> {
        self.check_layout(cache)?;
        let dims = [
            cache.sequences(),
            self.layout().kv_heads(),
            positions.len(),
            self.layout().side(side).dim,
        ];
        let output = self.allocate("the dequantized cache", dims, cache.precision())?;
        self.launch_dequantize(cache, side, positions, Some(&output));
        Ok(output)
    }

    /// Sets each stream's length. Tokens that were never stored then read as noise.
    pub fn set_lengths(&self, cache: &DeviceCache, lengths: Vec<u32>) -> Result<(), KernelError> {
        let (streams, capacity) = (cache.streams(), cache.capacity());
        let fit = lengths.iter().all(|&length| length as usize <= capacity);
        if !fit || lengths.len() != streams || cache.homes() > 0 {
            return Err(KernelError::Lengths { streams, capacity });
        }
        self.client.write(&cache.handles().lengths, Bytes::from_elems(lengths));
        Ok(())
    }

    /// Each stream's length. It waits for the device.
    pub fn lengths(&self, cache: &DeviceCache) -> Result<Vec<u32>, ServerError> {
        let bytes = self.client.read_one(cache.handles().lengths.clone())?;
        Ok(bytemuck::pod_collect_to_vec(&bytes[..4 * cache.streams()]))
    }

    /// Puts what some coded positions decode to in their exact slots. They are at most a ring's.
    pub fn refill(
        &self,
        cache: &mut DeviceCache,
        positions: Range<usize>,
    ) -> Result<(), KernelError> {
        self.check_layout(cache)?;
        let positions = positions.start
            ..positions
                .end
                .min(positions.start.saturating_add(self.layout().format().ring_tokens()));
        for side in Side::BOTH.into_iter().filter(|_| !positions.is_empty()) {
            self.launch_dequantize(cache, side, positions.clone(), None);
        }
        Ok(())
    }

    /// Stores `chunk`, and runs `attend` at the point where it has all that it needs.
    fn store_around(
        &self,
        cache: &DeviceCache,
        chunk: &Chunk,
        sequences: Range<usize>,
        attend: impl FnOnce(Option<&Chunk>),
    ) {
        if chunk.tokens() <= Format::SPARE_TOKENS {
            self.launch_store(cache, chunk, &sequences, Phase::All);
            attend(None);
        } else {
            if self.layout().format().protects_keys() {
                self.launch_store(cache, chunk, &sequences, Phase::Balance);
            }
            self.launch_store(cache, chunk, &sequences, Phase::Encode);
            attend(Some(chunk));
            self.launch_store(cache, chunk, &sequences, Phase::Commit);
        }
    }

    fn attention_output(&self, queries: &Queries) -> Result<DeviceTensor, KernelError> {
        let [sequences, heads, tokens, _] = queries.tensor.dims();
        let dims = [sequences, heads, tokens, self.layout().values().dim];
        self.allocate("attention's output", dims, queries.tensor.precision())
    }

    pub(crate) fn allocate(
        &self,
        what: &'static str,
        dims: [usize; 4],
        precision: Precision,
    ) -> Result<DeviceTensor, KernelError> {
        let bytes = self.buffer_bytes(what, &dims, precision.bytes())?;
        DeviceTensor::contiguous(self.client.empty(bytes), dims, precision)
    }

    /// A grid of at least `cubes`, for kernels that use `cube_index`.
    pub(crate) fn grid(&self, cubes: usize) -> CubeCount {
        let rows = cubes.div_ceil(MAX_CUBES_PER_AXIS);
        CubeCount::Static(cubes.div_ceil(rows) as u32, rows as u32, 1)
    }

    /// The most channels per load that suits the exact tokens and all of `tensors`.
    pub(crate) fn vector_width(&self, precision: Precision, tensors: &[&DeviceTensor]) -> usize {
        let shape = self.layout().shape();
        let widest =
            (16 / precision.bytes()).min(self.client.properties().hardware.max_vector_size);
        let suits = |&width: &usize| {
            width <= widest
                && shape.key_dim.is_multiple_of(width)
                && shape.value_dim.is_multiple_of(width)
                && tensors.iter().all(|tensor| tensor.is_vectorized_by(width))
        };
        [8, 4, 2].into_iter().find(suits).unwrap_or(1)
    }
}
