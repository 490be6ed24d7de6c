//! The operations on a cache: each checks its arguments, and then launches.

use crate::arguments::{Arguments, cache_bytes};
use crate::attention::{self, routines};
use crate::common::spec::Spec;
use crate::device::{BINDINGS, LEAST_BINDINGS};
use crate::launcher::Launcher;
use crate::run::{self, Tier};
use crate::step::{COUNTED_ROWS, Outline, Written};
use crate::store;
use crate::{
    Attention, AttentionPlan, CacheBuffers, Capabilities, Chunk, DeviceStep, DeviceTensor,
    Footprint, Geometry, KernelError, Routine, Rows, StepPlan, StorePlan, dequantize, rows,
};
use cubecl::bytes::Bytes;
use cubecl::prelude::*;
use cubecl::server::Handle;
use turboquant_core::{Layout, Precision, Side, StepSequence};

/// The kernels of one layout on one device. Nothing is read back, so any call can be captured in a graph.
pub struct Kernels(pub(crate) Launcher);

impl Kernels {
    /// Uploads the tables of `layout`. Kernels compile when they are first used.
    ///
    /// # Errors
    /// If the kernels lack the format, or the device has too few bindings.
    pub fn new(client: &Client, layout: Layout) -> Result<Self, KernelError> {
        if !layout.format().is_fused() {
            return Err(KernelError::Format { format: layout.format() });
        }
        let (spec, constants) = Spec::new(layout);
        let constants = client.create_from_slice(bytemuck::cast_slice(&constants));
        let launcher = Launcher {
            client: client.clone(),
            capabilities: Capabilities::of(client),
            spec,
            constants,
        };
        launcher.check_bindings(LEAST_BINDINGS).map(|()| Self(launcher))
    }

    /// The same kernels in NVIDIA's geometry, [emulated](Geometry::EmulatedMma). Only a device with MFMA can; any other
    /// is left with no MMA routine.
    #[must_use]
    pub fn with_emulated_mma(mut self) -> Self {
        let geometry = &mut self.0.capabilities.geometry;
        *geometry = geometry.filter(|own| own.is_mfma()).map(|_| Geometry::EmulatedMma);
        self
    }

    /// The same kernels with [cooperative matrices](Geometry::Cooperative), for a stand-in that cannot run their probe.
    #[must_use]
    pub fn with_cooperative_mma(mut self) -> Self {
        self.0.capabilities.geometry = Some(Geometry::Cooperative);
        self
    }

    /// The same kernels as on a device with WebGPU's least limit on buffers.
    #[must_use]
    pub fn with_least_bindings(mut self) -> Self {
        self.0.capabilities.bindings = LEAST_BINDINGS;
        self
    }

    /// The device's client.
    pub fn client(&self) -> &Client {
        &self.0.client
    }

    /// What the device can do.
    pub fn capabilities(&self) -> &Capabilities {
        &self.0.capabilities
    }

    /// The layout of the caches that these kernels serve.
    pub fn layout(&self) -> Layout {
        self.0.spec.layout
    }
}

/// Limits and plans.
impl Kernels {
    /// The bytes of so many pages and of so many slots, if the device can hold them.
    pub fn cache_bytes(
        &self,
        pages: usize,
        slots: usize,
        precision: Precision,
    ) -> Result<[usize; 2], KernelError> {
        cache_bytes(&self.0, pages, slots, precision)
    }

    /// The most pages that a pool on this device can have.
    pub fn max_pool_pages(&self) -> usize {
        self.0.largest_buffer(4) as usize / (4 * self.layout().page_words())
    }

    /// Whether the device can hold a contiguous tensor.
    pub fn check_tensor(
        &self,
        what: &'static str,
        dims: [usize; 4],
        precision: Precision,
    ) -> Result<(), KernelError> {
        self.0.buffer_bytes(what, &dims, precision.bytes()).map(drop)
    }

    /// A contiguous tensor with any contents.
    pub fn allocate(
        &self,
        what: &'static str,
        dims: [usize; 4],
        precision: Precision,
    ) -> Result<DeviceTensor, KernelError> {
        self.0.allocate(what, dims, precision)
    }

    /// Whether the device has the bindings for every optional part of [`Attention`] at once.
    pub fn check_options(&self) -> Result<(), KernelError> {
        self.0.check_bindings(BINDINGS + 1)
    }

    /// Whether the device can run `plan`.
    pub fn check_store_plan(&self, plan: StorePlan) -> Result<(), KernelError> {
        let require = |holds: bool, needs| {
            if holds { Ok(()) } else { Err(KernelError::StorePlan { plan, needs }) }
        };
        require(
            plan.units.is_multiple_of(64)
                && (64..=self.capabilities().max_units).contains(&plan.units),
            "a multiple of 64 units, up to the device's limit",
        )?;
        require(matches!(plan.vector_words, 1 | 2 | 4), "loads of 1, 2 or 4 words")?;
        require((1..=1024).contains(&plan.cubes_per_compute_unit), "1 to 1,024 cubes")
    }

    /// What `plan` takes of the device, if it can run on this layout.
    pub fn check_plan(&self, plan: AttentionPlan) -> Result<Footprint, KernelError> {
        routines::footprint(&self.0, plan)
    }

    /// The tiling that a routine prefers for so many query rows, and then ones that ask less of the device.
    pub fn default_plans(
        &self,
        routine: Routine,
        rows: usize,
    ) -> Result<Vec<AttentionPlan>, KernelError> {
        routines::default_plans(&self.0, routine, rows)
    }

    /// The tilings around `start` for a tuner to check and time.
    pub fn plan_space(
        &self,
        start: AttentionPlan,
        rows: usize,
    ) -> Result<Vec<AttentionPlan>, KernelError> {
        routines::plan_space(&self.0, start, rows)
    }
}

/// Steps.
impl Kernels {
    /// Uploads the descriptor of a step.
    ///
    /// With `lengths`, which is `[sequences, kv_heads]` of `u32`, the step reads those and not the sequences' own,
    /// and adds to them what it appends. It can then run again and again as they grow. Tokens that would pass a
    /// sequence's last page are dropped whole.
    pub fn step(
        &self,
        sequences: &[StepSequence],
        plan: &StepPlan,
        lengths: Option<&Handle>,
    ) -> Result<DeviceStep, KernelError> {
        let Written { outline, extent, mut words, room } =
            self.write(sequences, plan, lengths.is_some())?;
        let bytes = 4 * (outline.records * self.layout().kv_heads()) as u64;
        if lengths.is_some_and(|own| {
            own.size_in_used() < bytes || !own.offset_start.unwrap_or(0).is_multiple_of(4)
        }) {
            return Err(KernelError::Step { reason: "its lengths are too few" });
        }
        let scratch =
            outline.parts.iter().map(|part| attention::launch::scratch_bytes(&self.0, part));
        let scratch_bytes = scratch.collect::<Result<Vec<_>, _>>()?.into_iter().fold(0, usize::max);
        words.resize(room, 0);
        let upload = |words| self.client().create(Bytes::from_elems(words));
        Ok(DeviceStep {
            advances: lengths.is_some(),
            lengths: lengths.cloned().unwrap_or_else(|| upload(self.lengths(&outline, sequences))),
            counters: upload(vec![0; bytes as usize / 4 * COUNTED_ROWS]),
            descriptor: upload(words),
            outline,
            extent,
            scratch_bytes,
        })
    }

    /// Makes `step` into another of the same bucket, in the same buffers, so that a graph of it replays as that.
    pub fn rewrite(
        &self,
        step: &mut DeviceStep,
        sequences: &[StepSequence],
        plan: &StepPlan,
    ) -> Result<(), KernelError> {
        let Written { outline, extent, words, .. } = self.write(sequences, plan, false)?;
        if outline != step.outline
            || step.advances
            || 4 * words.len() as u64 > step.descriptor.size_in_used()
        {
            return Err(KernelError::Step { reason: "it is not of the captured step's bucket" });
        }
        self.client().write(&step.descriptor, Bytes::from_elems(words));
        self.client().write(&step.lengths, Bytes::from_elems(self.lengths(&outline, sequences)));
        step.extent = extent;
        Ok(())
    }

    fn write(
        &self,
        sequences: &[StepSequence],
        plan: &StepPlan,
        grows: bool,
    ) -> Result<Written, KernelError> {
        let mut tile_bytes = Vec::new();
        for part in &plan.parts {
            self.check_store_plan(part.store)?;
            let footprint = part.attention.map(|plan| self.check_plan(plan)).transpose()?;
            tile_bytes.push(footprint.and_then(|footprint| footprint.tile_bytes));
        }
        let written = Written::new(self.0.spec, sequences, plan, &tile_bytes, grows)?;
        self.0.buffer_bytes("a step's descriptor", &[written.room], 4)?;
        Ok(written)
    }

    fn lengths(&self, outline: &Outline, sequences: &[StepSequence]) -> Vec<u32> {
        let heads = self.layout().kv_heads();
        let length = |stream: usize| {
            sequences.get(stream / heads).map_or(0, |sequence| sequence.length as u32)
        };
        (0..outline.records * heads).map(length).collect()
    }

    /// Runs a step on one layer. It takes a `chunk` if the step has one, and `attention` if it has queries. Each
    /// part is up to three launches, or five if a sequence has more than 16 tokens. A staged routine takes two for each slab.
    pub fn run(
        &self,
        step: &DeviceStep,
        cache: &CacheBuffers,
        chunk: Option<&Chunk>,
        attention: Option<&Attention>,
    ) -> Result<(), KernelError> {
        run::one(Tier { kernels: self, step, cache }, chunk, attention)
    }

    /// Gives each sequence's last token the last of its `queries`, as if it had been appended with them.
    pub fn keep_queries(
        &self,
        step: &DeviceStep,
        cache: &CacheBuffers,
        queries: &DeviceTensor,
    ) -> Result<(), KernelError> {
        Arguments::new(&self.0, step, cache)?.queries(queries, None)?;
        if self.layout().format().protects_keys() {
            // SAFETY: they have just been checked.
            unsafe { store::launch::keep_queries(&self.0, step, cache, queries) };
        }
        Ok(())
    }

    /// Writes one side of each sequence to its tokens of the contiguous `output`, as its last query reads them. They
    /// end `behind` its last token.
    pub fn dequantize(
        &self,
        step: &DeviceStep,
        cache: &CacheBuffers,
        side: Side,
        behind: usize,
        output: &DeviceTensor,
    ) -> Result<(), KernelError> {
        Arguments::new(&self.0, step, cache)?.dense(output, self.layout().side(side).dim)?;
        // SAFETY: they have just been checked.
        unsafe { dequantize::launch(&self.0, step, cache, side, behind, Some(output)) };
        Ok(())
    }

    /// Puts what such tokens decode to in their exact slots. They are at most a ring's.
    pub fn refill(
        &self,
        step: &DeviceStep,
        cache: &CacheBuffers,
        behind: usize,
    ) -> Result<(), KernelError> {
        Arguments::new(&self.0, step, cache)?;
        for side in Side::BOTH.into_iter().filter(|_| step.extent.tokens > 0) {
            // SAFETY: it has just been checked.
            unsafe { dequantize::launch(&self.0, step, cache, side, behind, None) };
        }
        Ok(())
    }

    /// Copies some rows, one after another, to `target`.
    pub fn gather(&self, rows: Rows, target: &Handle) -> Result<(), KernelError> {
        rows::copy(&self.0, rows, target, true)
    }

    /// Copies one word to the start of `target`. Unlike [`gather`](Self::gather) it uploads nothing, so a graph can hold it.
    pub fn copy_word(
        &self,
        source: &Handle,
        word: usize,
        target: &Handle,
    ) -> Result<(), KernelError> {
        rows::copy_word(&self.0, source, word, target)
    }

    /// Overwrites some rows with those that lie one after another in `source`.
    pub fn scatter(&self, rows: Rows, source: &Handle) -> Result<(), KernelError> {
        rows::copy(&self.0, rows, source, false)
    }
}
