//! The kernels that a target is given, and their source.

use crate::target::Family;
use crate::{CompileError, Target};
use cubecl::{Compiler, CubeKernel};
use cubecl_cpp::shared::CppCompiler;
use cubecl_cpp::target::{Cuda, Hip};
use serde::Serialize;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use turboquant_core::{
    Format, Layout, Masking, Operation, PageTable, PlanSource, Precision, QueryShape, Side,
    Workload,
};
use turboquant_kernels::{Attention, AttentionPlan, CacheBuffers, Chunk, Kernels, Routine};
use turboquant_runtime::Request;
use turboquant_runtime::gpu::schedule;
use turboquant_runtime::plans::{Choice, Heads, Planner, default_plan_of};

const CONTEXT: usize = 8192;
const DECODE_BATCH: usize = 32;
const PREFILL_QUERIES: usize = 512;

/// One kernel for one target.
pub struct Kernel {
    name: String,
    plan: Option<AttentionPlan>,
    source: PlanSource,
    is_default: bool,
    pub(crate) target: Target,
    #[cfg_attr(not(feature = "hip"), allow(dead_code, reason = "only AMD's loops are counted"))]
    pub(crate) layout: Layout,
    /// In one step of a cube, if it has a plan.
    #[cfg_attr(not(feature = "hip"), allow(dead_code, reason = "the same"))]
    pub(crate) step_tokens: Option<usize>,
    pub(crate) code: Box<dyn CubeKernel>,
}

/// What each unit of a compiled kernel takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Resources {
    /// Its 32-bit registers. On AMD these are the vector registers.
    pub registers: usize,
    /// Its bytes of memory for what did not fit in them, or could not be kept there.
    pub spill_bytes: usize,
}

/// What the register routine issues on an AMD card, for each 64 bytes of codes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct HotLoop {
    /// Of every kind.
    pub instructions: f64,
    /// Cycles of a compute unit in which it issues those of the vector ALU.
    pub vector_cycles: f64,
    /// Those, as a share of the time that the bytes take at peak bandwidth, with their scales. It is no measurement.
    pub estimated_share: f64,
}

/// A file that was written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Output {
    /// The kernel's name.
    pub kernel: String,
    /// The file.
    pub file: PathBuf,
    /// What a cube takes of its compute unit's shared memory.
    pub shared_bytes: usize,
    /// What a binary takes besides, if there was a tool to tell.
    #[serde(flatten)]
    pub resources: Option<Resources>,
    /// If LLVM's disassembler was there to show it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hot_loop: Option<HotLoop>,
}

/// The kernels of a decode step at 32 × 8K and at 1 × 8K, of a prefill of 512 queries, and of a dense copy. Attention
/// has one for each routine that the target offers. Without a `precision`, tensors are bf16 where it
/// has that.
///
/// # Errors
/// If the heads are not valid, or not even the portable routine fits the target.
pub fn kernels(
    target: Target,
    format: Format,
    heads: Heads,
    precision: Option<Precision>,
) -> Result<Vec<Kernel>, CompileError> {
    let device = target.recorder();
    let kernels = Kernels::new(&device.client, heads.layout(format)?)?;
    let (planner, precision) =
        (Planner::shipped(&kernels), precision.unwrap_or(kernels.capabilities().usual_precision()));
    let mut found: Vec<Kernel> = Vec::new();
    let mut add = |name: String, code: Box<dyn CubeKernel>, plan, source, is_default| {
        if !found.iter().any(|kernel| kernel.code.id() == code.id() && kernel.plan == plan) {
            let step_tokens =
                plan.and_then(|plan| Some(kernels.check_plan(plan).ok()?.step_tokens));
            found.push(Kernel {
                name,
                plan,
                source,
                is_default,
                target,
                layout: kernels.layout(),
                step_tokens,
                code,
            });
        }
    };

    for (call, sequences, tokens) in
        [("decode", DECODE_BATCH, 1), ("step", 1, 1), ("prefill", 1, PREFILL_QUERIES)]
    {
        let table = PageTable::interleaved(sequences, kernels.layout().pages_for(CONTEXT))
            .expect("it has pages");
        let [pages, exact] = kernels
            .cache_bytes(table.pool_pages(), sequences, precision)?
            .map(|bytes| device.client.empty(bytes));
        let cache = CacheBuffers { pages, exact, precision };
        let tensor =
            |count, dim| kernels.allocate("a tensor", [sequences, count, tokens, dim], precision);
        let attention = Attention::new(
            tensor(heads.query, heads.query_dim())?,
            tensor(heads.query, heads.value_dim())?,
            1.0,
        );
        let chunk = Chunk {
            keys: tensor(heads.kv, heads.dim)?,
            values: tensor(heads.kv, heads.value_dim())?,
            queries: Some(attention.queries.clone()),
        };
        let shape = QueryShape { group: heads.query / heads.kv, tokens, masking: Masking::Causal };
        let in_step: Vec<_> = (0..sequences)
            .map(|sequence| table.in_step(sequence, CONTEXT - tokens, 0..tokens))
            .collect();
        let forward = Operation::Forward { group: shape.group };
        let step = |plan: AttentionPlan, operation| {
            let request = Request { sequences: in_step.clone(), operation, precision };
            let mut planned = schedule(&kernels, &request, &planner)?;
            for part in &mut planned.parts {
                part.attention = part.attention.and(Some(plan));
                part.splits.iter_mut().for_each(|(_, splits)| *splits = plan.splits);
            }
            kernels.step(&request.sequences, &planned, None)
        };
        let workload = Workload { sequences, context: CONTEXT, queries: shape, precision };

        let Choice { plan: default, source, .. } = planner.attention(&kernels, workload)?;
        if call == "step" {
            // It has a kernel of its own only where the routine also stores and merges.
            kernels.run(&step(default, forward)?, &cache, Some(&chunk), Some(&attention))?;
            if let Ok([routine]) = <[_; 1]>::try_from(device.launched()) {
                add(format!("{call}-{}", default.routine), routine, Some(default), source, true);
            }
            continue;
        }
        let others = Routine::ALL
            .iter()
            .filter(|&&routine| routine != default.routine && (!routine.is_staged() || tokens > 1));
        let others =
            others.filter_map(|&routine| default_plan_of(&kernels, routine, workload).ok());
        for plan in [default].into_iter().chain(others) {
            if tokens == 1 {
                // Apart, so that the store has a launch of its own whatever the heads.
                let attend = Operation::Attend { group: shape.group, masking: shape.masking };
                kernels.run(&step(plan, Operation::Append)?, &cache, Some(&chunk), None)?;
                kernels.run(&step(plan, attend)?, &cache, None, Some(&attention))?;
            } else {
                kernels.run(&step(plan, forward)?, &cache, Some(&chunk), Some(&attention))?;
            }
            let mut launched = device.launched();
            let pack =
                (kernels.capabilities().has_few_bindings()).then(|| ("pack", launched.remove(0)));
            // Only a long chunk of protected keys has that launch, which comes first.
            let balance =
                (tokens > 1 && format.protects_keys()).then(|| ("balance", launched.remove(0)));
            // A staged routine runs once for each slab, and once more for its splits.
            let (routine, before_or_after) =
                if plan.routine.is_staged() { (2, "expand") } else { (1, "merge") };
            add(
                format!("{call}-{}", plan.routine),
                launched.remove(routine),
                Some(plan),
                if plan == default { source.clone() } else { PlanSource::Heuristic },
                plan == default,
            );
            if plan == default {
                let commit = (tokens > 1).then(|| ("commit", launched.remove(launched.len() - 1)));
                for (role, code) in ["store", before_or_after]
                    .into_iter()
                    .zip(launched)
                    .chain(commit)
                    .chain(balance)
                    .chain(pack)
                {
                    add(format!("{call}-{role}"), code, None, PlanSource::Heuristic, true);
                }
            }
        }
        kernels.dequantize(&step(default, forward)?, &cache, Side::Keys, 0, &chunk.keys)?;
        device
            .launched()
            .into_iter()
            .for_each(|code| add("dequantize".into(), code, None, PlanSource::Heuristic, true));
    }
    Ok(found)
}

impl Kernel {
    /// Such as `decode-portable` or `prefill-expand`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its plan, if it is one of attention's routines.
    pub fn plan(&self) -> Option<AttentionPlan> {
        self.plan
    }

    /// Where that plan is from.
    pub fn plan_source(&self) -> &PlanSource {
        &self.source
    }

    /// Whether the target runs it without being tuned.
    pub fn is_default(&self) -> bool {
        self.is_default
    }

    /// Writes its CUDA C++, HIP C++ or WGSL into `folder`.
    pub fn write_source(&self, folder: &Path) -> Result<Output, CompileError> {
        let options = self.target.cpp_options();
        let (extension, compiled) = match self.target.family {
            Family::Nvidia { .. } => {
                ("cu", self.compile(CppCompiler::<Cuda>::default(), &options)?)
            }
            Family::Amd(_) if self.plan.is_some_and(|plan| !plan.routine.is_f32()) => {
                return Err(CompileError::Unavailable {
                    what: "MFMA".into(),
                    needs: "CubeCL's LLVM compiler, so those kernels have no HIP C++".into(),
                });
            }
            Family::Amd(_) => ("hip", self.compile(CppCompiler::<Hip>::default(), &options)?),
            Family::Wgsl => return self.write_wgsl(folder),
        };
        self.write(folder, extension, compiled.to_string().as_bytes(), compiled.shared_memory_size)
    }

    #[cfg(feature = "wgpu")]
    fn write_wgsl(&self, folder: &Path) -> Result<Output, CompileError> {
        let shader = self.compile(cubecl::wgpu::WgslCompiler, &Default::default())?;
        self.write(folder, "wgsl", shader.to_string().as_bytes(), shader.shared_memory_size)
    }

    #[cfg(not(feature = "wgpu"))]
    fn write_wgsl(&self, _: &Path) -> Result<Output, CompileError> {
        Err(CompileError::Unavailable {
            what: "WGSL".into(),
            needs: "a build with `--features wgpu`".into(),
        })
    }

    pub(crate) fn compile<C: Compiler>(
        &self,
        mut compiler: C,
        options: &C::CompilationOptions,
    ) -> Result<C::Representation, CompileError> {
        compiler.compile(self.code.define(), options).map_err(|error| self.failure(error))
    }

    pub(crate) fn failure(&self, reason: impl Display) -> CompileError {
        CompileError::Compiler { kernel: self.name.clone(), reason: reason.to_string() }
    }

    pub(crate) fn write(
        &self,
        folder: &Path,
        extension: &str,
        bytes: &[u8],
        shared_bytes: usize,
    ) -> Result<Output, CompileError> {
        let file = folder.join(&self.name).with_added_extension(extension);
        match turboquant_core::file::write_whole(&file, bytes) {
            Ok(()) => Ok(Output {
                kernel: self.name.clone(),
                file,
                shared_bytes,
                resources: None,
                hot_loop: None,
            }),
            Err(reason) => Err(CompileError::Write { path: file, reason }),
        }
    }
}
