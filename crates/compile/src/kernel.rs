//! A kernel for a target, and its source.

use crate::target::Family;
use crate::{CompileError, Target};
use cubecl::{Compiler, CubeKernel};
use cubecl_cpp::shared::CppCompiler;
use cubecl_cpp::target::{Cuda, Hip};
use serde::Serialize;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use turboquant_core::{Layout, PlanSource};
use turboquant_kernels::AttentionPlan;

/// One kernel for one target.
pub struct Kernel {
    pub(crate) name: String,
    pub(crate) plan: Option<AttentionPlan>,
    pub(crate) source: PlanSource,
    pub(crate) is_default: bool,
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

    /// Writes its CUDA C++, HIP C++, SPIR-V or WGSL into `folder`.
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
            Family::Spirv => return self.write_spirv(folder),
            Family::Wgsl => return self.write_wgsl(folder),
        };
        self.write(folder, extension, compiled.to_string().as_bytes(), compiled.shared_memory_size)
    }

    #[cfg(feature = "vulkan")]
    fn write_spirv(&self, folder: &Path) -> Result<Output, CompileError> {
        let vulkan = cubecl::VulkanCompilationOptions {
            supports_fp_fast_math: true,
            supports_explicit_smem: true,
            supports_uniform_standard_layout: true,
            max_spirv_version: (1, 6),
            max_vector_size: 4,
            push_constant_size: 256,
            ..Default::default()
        };
        let options = cubecl::WgpuCompilationOptions { vulkan, ..Default::default() };
        let module = self.compile(cubecl_spirv::SpirvCompiler, &options)?;
        self.write(
            folder,
            "spv",
            bytemuck::cast_slice(&module.assembled_module),
            module.shared_size,
        )
    }

    #[cfg(not(feature = "vulkan"))]
    fn write_spirv(&self, _: &Path) -> Result<Output, CompileError> {
        Err(CompileError::Unavailable {
            what: "SPIR-V".into(),
            needs: "a build with `--features vulkan`".into(),
        })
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
