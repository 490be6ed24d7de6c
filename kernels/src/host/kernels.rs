//! The operations on a cache: each checks its arguments, and then launches.

use crate::common::spec::Spec;
use crate::store::Phase;
use crate::{
    AttentionPlan, Capabilities, Chunk, DeviceCache, DeviceTensor, Footprint, KernelError,
    MatrixCores, Queries, StorePlan,
};
use cubecl::prelude::*;
use cubecl::server::Handle;
use std::ops::Range;
use turboquant_core::{Format, Layout, Masking, Precision, QueryShape, Side};

/// Buffers of the kernels that have the most. Each optional argument takes one more.
const BINDINGS: usize = 8;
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
        check_bindings(client, BINDINGS)?;
        let (spec, constants) = Spec::new(layout)?;
        Ok(Self {
            client: client.clone(),
            capabilities: Capabilities::of(client),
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
        self.store_around(cache, chunk, 0..cache.sequences(), |_| ());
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
        let [keys, values] =
            [&chunk.keys, &chunk.values].map(|side| side.repeated(cache.sequences()));
        self.store_around(cache, &Chunk { keys, values, ..*chunk }, sequence..sequence + 1, |_| ());
        Ok(())
    }

    /// Appends `chunk`, and returns the attention output of `queries` over the result. A chunk of up
    /// to 16 tokens takes three launches, and a longer one four.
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

    /// Whether the device can hold a cache of this size and precision.
    pub fn check_cache(
        &self,
        sequences: usize,
        pages_per_sequence: usize,
        precision: Precision,
    ) -> Result<(), KernelError> {
        if !self.capabilities.precisions.contains(&precision) {
            return Err(KernelError::UnsupportedPrecision { precision });
        }
        let layout = self.layout();
        let exact = [sequences, layout.kv_heads(), layout.exact_elements_per_head()];
        self.buffer_bytes(
            "the page pool",
            &[sequences, pages_per_sequence, layout.page_words()],
            4,
        )?;
        self.buffer_bytes("the exact tokens", &exact, precision.bytes()).map(drop)
    }

    /// The most pages that a pool on this device can have.
    pub fn max_pool_pages(&self) -> usize {
        self.largest_buffer(4) as usize / (4 * self.layout().page_words())
    }

    /// Whether the device can run `plan`.
    pub fn check_store_plan(&self, plan: StorePlan) -> Result<(), KernelError> {
        plan.check(&self.capabilities)
    }

    /// What `plan` takes of the device, if it can run on this layout.
    pub fn check_plan(&self, plan: AttentionPlan) -> Result<Footprint, KernelError> {
        Ok(plan.routine.footprint(plan.blueprint(self.spec, &self.capabilities)?))
    }

    /// Whether the device can run `plan`, and hold the scratch and output of such a call.
    pub fn check_attention(
        &self,
        sequences: usize,
        shape: QueryShape,
        plan: AttentionPlan,
    ) -> Result<(), KernelError> {
        // The output is smaller than the scratch.
        self.prepare_attention(sequences, shape, plan).map(drop)
    }

    /// Whether the device has the bindings for every optional part of [`Queries`] at once.
    pub fn check_options(&self) -> Result<(), KernelError> {
        check_bindings(&self.client, BINDINGS + 3)
    }

    /// Whether the device can hold a contiguous tensor.
    pub fn check_tensor(
        &self,
        what: &'static str,
        dims: [usize; 4],
        precision: Precision,
    ) -> Result<(), KernelError> {
        self.buffer_bytes(what, &dims, precision.bytes()).map(drop)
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
            self.launch_store(cache, chunk, &sequences, Phase::Both);
            attend(None);
        } else {
            self.launch_store(cache, chunk, &sequences, Phase::Encode);
            attend(Some(chunk));
            self.launch_store(cache, chunk, &sequences, Phase::Commit);
        }
    }

    fn check_layout(&self, cache: &DeviceCache) -> Result<(), KernelError> {
        if cache.layout() == self.layout() { Ok(()) } else { Err(KernelError::ForeignCache) }
    }

    fn check_chunk(
        &self,
        cache: &DeviceCache,
        chunk: &Chunk,
        sequences: usize,
    ) -> Result<(), KernelError> {
        self.check_layout(cache)?;
        self.check_store_plan(chunk.plan)?;
        let shape = self.layout().shape();
        let dims = |dim| [sequences, shape.kv_heads, chunk.tokens(), dim];
        check_argument("keys", &chunk.keys, dims(shape.key_dim), cache.precision())?;
        check_argument("values", &chunk.values, dims(shape.value_dim), cache.precision())
    }

    fn check_queries(
        &self,
        cache: &DeviceCache,
        queries: &Queries,
        plan: AttentionPlan,
    ) -> Result<QueryShape, KernelError> {
        self.check_layout(cache)?;
        if let Some(table) = &queries.split_table {
            table.check(cache.sequences(), plan)?;
        }
        let count = |extras: [bool; 2]| extras.into_iter().filter(|&is_there| is_there).count();
        let in_merge = count([queries.sink_logits.is_some(), queries.log_sum_exp.is_some()]);
        let extras = usize::from(queries.split_table.is_some())
            + in_merge.max(queries.sparse_values.is_some().into());
        check_bindings(&self.client, BINDINGS + extras)?;
        let shape = self.layout().shape();
        let [_, heads, tokens, _] = queries.tensor.dims();
        let group = heads.div_ceil(shape.kv_heads);
        let expected = [cache.sequences(), group * shape.kv_heads, tokens, shape.key_dim];
        check_argument("queries", &queries.tensor, expected, cache.precision())?;
        let sinks = ("sink logits", &queries.sink_logits, [1, heads, 1, 1]);
        let sums = ("the log-sum-exp", &queries.log_sum_exp, [cache.sequences(), heads, tokens, 1]);
        for (what, tensor, dims) in [sinks, sums] {
            if let Some(tensor) = tensor {
                check_argument(what, tensor, dims, Precision::F32)?;
                // The merge takes no strides of these.
                DeviceTensor::contiguous(tensor.handle().clone(), dims, Precision::F32)?;
            }
        }
        Ok(QueryShape { group, tokens, masking: queries.masking })
    }

    fn attention_output(&self, queries: &Queries) -> Result<DeviceTensor, KernelError> {
        let [sequences, heads, tokens, _] = queries.tensor.dims();
        let dims = [sequences, heads, tokens, self.layout().values().dim];
        self.allocate("attention's output", dims, queries.tensor.precision())
    }

    fn allocate(
        &self,
        what: &'static str,
        dims: [usize; 4],
        precision: Precision,
    ) -> Result<DeviceTensor, KernelError> {
        let bytes = self.buffer_bytes(what, &dims, precision.bytes())?;
        DeviceTensor::contiguous(self.client.empty(bytes), dims, precision)
    }

    /// Kernels index with 32 bits, which is faster.
    fn largest_buffer(&self, element_bytes: usize) -> u64 {
        self.capabilities.buffer_bytes.min(u64::from(u32::MAX) * element_bytes as u64)
    }

    /// The size of a buffer with these dimensions, if the device can hold it.
    pub(crate) fn buffer_bytes(
        &self,
        what: &'static str,
        dims: &[usize],
        element_bytes: usize,
    ) -> Result<usize, KernelError> {
        let needed =
            dims.iter().fold(element_bytes as u64, |bytes, &dim| bytes.saturating_mul(dim as u64));
        let available = self.largest_buffer(element_bytes);
        if needed <= available {
            Ok(needed as usize)
        } else {
            Err(KernelError::TooLarge { what, needed, available })
        }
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

fn check_bindings(client: &Client, needed: usize) -> Result<(), KernelError> {
    let available = client.properties().hardware.max_bindings as usize;
    if needed <= available { Ok(()) } else { Err(KernelError::Bindings { needed, available }) }
}

/// The ring has the windows of the tokens just added, or else of the last few.
fn check_causal(queries: &Queries, added: usize) -> Result<(), KernelError> {
    let (given, most) = (queries.tensor.dims()[2], added.max(Format::SPARE_TOKENS + 1));
    if queries.masking == Masking::Causal && given > most {
        Err(KernelError::CausalQueries { given, most })
    } else {
        Ok(())
    }
}

fn check_argument(
    what: &'static str,
    tensor: &DeviceTensor,
    dims: [usize; 4],
    precision: Precision,
) -> Result<(), KernelError> {
    if tensor.dims() != dims {
        Err(KernelError::Shape { what, expected: dims, given: tensor.dims() })
    } else if tensor.precision() != precision {
        Err(KernelError::Precision { what, expected: precision, given: tensor.precision() })
    } else {
        Ok(())
    }
}
