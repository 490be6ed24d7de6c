//! The GPUs that can be compiled for, as CubeCL's runtimes would describe them.

use crate::CompileError;
use cubecl::cmma::MatrixLayout;
use cubecl::features::{Plane, TypeUsage};
use cubecl::ir::amd::AMDArchitecture;
use cubecl::ir::{
    AddressType, ContiguousElements, DeviceIdentity, DeviceProperties, ElemType, FloatKind,
    HardwareProperties, IntKind, MemoryDeviceProperties, MmaProperties, TargetProperties, UIntKind,
};
use cubecl::profile::TimingMethod;
use cubecl_cpp::cuda::arch::CudaArchitecture;
use cubecl_cpp::cuda::mma::manual::contiguous_elements_cuda;
use cubecl_cpp::shared::{CompilationOptions, CppSupportedFeatures, register_mma_features};
use std::{fmt, str::FromStr};
use turboquant_foreign::Recorder;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Nvidia { version: u32 },
    Amd(AMDArchitecture),
    Spirv,
    Wgsl,
}

/// A kind of GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    name: &'static str,
    pub(crate) family: Family,
    /// As its driver names one such card, which finds its shipped profile.
    card: &'static str,
    compute_units: Option<u32>,
    shared_kib: usize,
}

impl Target {
    /// Every target. `spirv` is an NVIDIA card under Vulkan, and `wgsl` is any adapter, with the least that WebGPU promises.
    pub const ALL: &[Self] = &[
        Self::new("sm_80", Family::Nvidia { version: 80 }, "NVIDIA A100-SXM4-80GB", Some(108), 163),
        Self::new("sm_90", Family::Nvidia { version: 90 }, "NVIDIA H100 80GB HBM3", Some(132), 227),
        Self::new(
            "gfx90a",
            Family::Amd(AMDArchitecture::GFX90A),
            "AMD Instinct MI210",
            Some(104),
            64,
        ),
        Self::new(
            "gfx942",
            Family::Amd(AMDArchitecture::GFX94),
            "AMD Instinct MI300X",
            Some(304),
            64,
        ),
        Self::new(
            "gfx950",
            Family::Amd(AMDArchitecture::GFX94),
            "AMD Instinct MI355X",
            Some(256),
            160,
        ),
        Self::new(
            "gfx1100",
            Family::Amd(AMDArchitecture::GFX11),
            "Radeon RX 7900 XTX",
            Some(48),
            64,
        ),
        Self::new("spirv", Family::Spirv, "NVIDIA H200", None, 48),
        Self::new("wgsl", Family::Wgsl, "WebGPU", None, 16),
    ];

    const fn new(
        name: &'static str,
        family: Family,
        card: &'static str,
        compute_units: Option<u32>,
        shared_kib: usize,
    ) -> Self {
        Self { name, family, card, compute_units, shared_kib }
    }

    /// The most shared memory of a cube.
    pub fn shared_bytes(self) -> usize {
        self.shared_kib << 10
    }

    /// A compute unit's share of the peak bandwidth, at the peak clock, as AMD publishes them.
    #[cfg(feature = "hip")]
    pub(crate) fn bytes_a_cycle(self) -> Option<f64> {
        let (gigabytes_a_second, gigahertz) = match self.name {
            "gfx90a" => (1638.0, 1.7),
            "gfx942" => (5300.0, 2.1),
            "gfx950" => (8000.0, 2.4),
            _ => return None,
        };
        Some(gigabytes_a_second / gigahertz / f64::from(self.compute_units?))
    }

    pub(crate) fn runtime(self) -> &'static str {
        match self.family {
            Family::Nvidia { .. } => "cuda",
            Family::Amd(_) => "hip",
            Family::Spirv | Family::Wgsl => "wgpu",
        }
    }

    pub(crate) fn plane_width(self) -> u32 {
        match self.family {
            Family::Amd(architecture) => architecture.plane_dim().expect("each target's is known"),
            Family::Nvidia { .. } | Family::Spirv | Family::Wgsl => 32,
        }
    }

    /// A stand-in for one such card.
    pub(crate) fn recorder(self) -> Recorder {
        Recorder::new(self.runtime(), self.properties(), self.fragments())
    }

    fn properties(self) -> DeviceProperties {
        let is_wgsl = self.family == Family::Wgsl;
        let units = if is_wgsl { 256 } else { 1024 };
        let hardware = HardwareProperties {
            load_width: 128,
            vector_register_count: None,
            plane_size_min: self.plane_width(),
            plane_size_max: self.plane_width(),
            // The scalars take the eighth.
            max_bindings: if is_wgsl { 7 } else { 1024 },
            max_shared_memory_size: self.shared_bytes(),
            max_cube_count: (65_535, 65_535, 65_535),
            max_units_per_cube: units,
            max_cube_dim: (units, units, 64),
            num_streaming_multiprocessors: self.compute_units,
            num_tensor_cores: None,
            min_tensor_cores_dim: None,
            num_cpu_cores: None,
            last_level_cache_size: None,
            max_vector_size: if self.runtime() == "wgpu" { 4 } else { usize::MAX },
            cube_mma_reserved_shared_memory: 0,
        };
        let identity = DeviceIdentity {
            name: self.card.into(),
            fingerprint: match self.family {
                Family::Nvidia { version } => format!("ptx_sm{version}"),
                _ => format!("{}-kernel_{}", self.runtime(), self.name),
            },
            physical: None,
        };
        let memory = MemoryDeviceProperties::new(16 << 30, 256);
        let mut device = DeviceProperties::new(
            Default::default(),
            memory,
            hardware,
            TimingMethod::Device,
            identity,
        );
        match self.family {
            Family::Nvidia { version } => {
                let architecture = CudaArchitecture { version, tensor_cores: true };
                register_mma_features(
                    cubecl_cpp::cuda::supported_mma_combinations(&architecture),
                    &mut device,
                );
            }
            Family::Amd(_) | Family::Spirv => {}
            Family::Wgsl => {
                device.register_address_type(AddressType::U32);
                let numbers = [
                    ElemType::UInt(UIntKind::U32),
                    ElemType::Int(IntKind::I32),
                    ElemType::Float(FloatKind::F32),
                ];
                for element in numbers.into_iter().chain([ElemType::Index, ElemType::Bool]) {
                    device.register_type_usage(element, TypeUsage::all());
                }
                return device;
            }
        }
        cubecl_cpp::register_supported_types(&mut device);
        let is_native = self.family != Family::Spirv;
        (device.features.memory_reinterpret, device.features.alignment) = (is_native, is_native);
        if !is_native {
            let usage = TypeUsage::Buffer | TypeUsage::Conversion;
            device.features.types.elem.insert(ElemType::Float(FloatKind::BF16), usage);
        }
        device.features.plane.insert(Plane::Ops);
        device
    }

    /// Only NVIDIA's layout of fragments is ever used.
    fn fragments(self) -> TargetProperties {
        let mma = MmaProperties {
            register_size_bits: 32,
            const_plane_size: 32,
            register_layout_a: MatrixLayout::RowMajor,
            register_layout_b: MatrixLayout::ColMajor,
            register_layout_acc: MatrixLayout::RowMajor,
            register_duplication_a: 1,
            register_duplication_b: 1,
            register_duplication_acc: 1,
            contiguous_elements: ContiguousElements::new(contiguous_elements_cuda),
        };
        TargetProperties { mma }
    }

    pub(crate) fn cpp_options(self) -> CompilationOptions {
        let (grid_constants, amd_wmma) = match self.family {
            Family::Amd(architecture) => (false, architecture.wmma_generation()),
            Family::Nvidia { .. } | Family::Spirv | Family::Wgsl => (true, None),
        };
        let supports_features =
            CppSupportedFeatures { grid_constants, fast_math: true, ..Default::default() };
        CompilationOptions { warp_size: self.plane_width() as usize, supports_features, amd_wmma }
    }
}

impl FromStr for Target {
    type Err = CompileError;

    /// In either case, and with or without the features that ROCm puts after a colon.
    fn from_str(name: &str) -> Result<Self, CompileError> {
        let plain = |name: &str| {
            name.split(':').next().unwrap_or_default().trim().replace('_', "").to_lowercase()
        };
        let found = Self::ALL.iter().find(|target| plain(target.name) == plain(name));
        found.copied().ok_or_else(|| CompileError::UnknownTarget { name: name.to_owned() })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;
    use turboquant_core::{
        Format, HeadShape, Layout, Masking, Operation, PageTable, Precision, QueryShape,
        SparseValues, Workload,
    };
    use turboquant_kernels::{Attention, AttentionPlan, CacheBuffers, Chunk, Kernels, Routine};
    use turboquant_runtime::{Request, gpu::schedule, plans::Occupancy};

    /// An H100 runs two of these cubes on a compute unit. Their shared memory allows no third with 32 copies of the
    /// tables, and the registers that `ptxas` gives them allow none with 16.
    #[test]
    fn small_cubes_get_the_splits_that_fill_waves() {
        let device = "sm_90".parse::<Target>().unwrap().recorder();
        let layout = Layout::new(Format::default(), HeadShape::new(8, 128)).unwrap();
        let kernels = Kernels::new(&device.client, layout).unwrap();
        let queries = QueryShape { group: 8, tokens: 1, masking: Masking::Causal };
        for (tile, copies) in [(16, 32), (32, 32), (32, 16)] {
            let plan = AttentionPlan::new(Routine::RegisterMma, 8, 128, tile).with_copies(copies);
            let splits = [6, 20, 32].map(|sequences| {
                let workload = Workload { sequences, context: 8192, queries, ..Workload::SMALLEST };
                Occupancy::new(&kernels, plan, workload).unwrap().splits()
            });
            assert_eq!(splits, [5, 3, 1], "{plan}");
        }
    }

    /// That hash is all that CubeCL's cache on disk knows a kernel by.
    #[test]
    fn kernels_with_different_options_have_different_hashes() {
        let (device, precision) = ("sm_90".parse::<Target>().unwrap().recorder(), Precision::F32);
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
