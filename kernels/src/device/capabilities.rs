//! What a device can do. Routines are chosen by these, never by the vendor's name.

use cubecl::features::{Plane, TypeUsage};
use cubecl::prelude::*;
use turboquant_core::Precision;

use super::Geometry;
use super::geometry::has_warpgroups;
use crate::common::element_type;

/// Buffers of a decode routine. The merge has one less, and each optional argument takes one more.
pub(crate) const BINDINGS: usize = 9;
/// Those of every kernel where the device has fewer: WebGPU's eight, less the one of the scalars.
pub(crate) const LEAST_BINDINGS: usize = 7;

/// Assumed of a GPU whose runtime does not count its compute units. Too many cost a small card a few more splits, and too few
/// leave part of a large one idle.
const UNKNOWN_COMPUTE_UNITS: usize = 128;

/// The limits and features of a device that matter to the kernels.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// Streaming multiprocessors, or their equivalent. A guess where the runtime does not say.
    pub compute_units: usize,
    /// The most units in a plane.
    pub plane_width: usize,
    /// The most units in a cube.
    pub max_units: usize,
    /// The most shared memory of a cube.
    pub shared_bytes: usize,
    /// The largest buffer.
    pub buffer_bytes: u64,
    /// The most buffers that a kernel can bind, besides that of its scalars.
    pub bindings: usize,
    /// The float types that queries, keys and values can have.
    pub precisions: Vec<Precision>,
    /// Whether it has NVIDIA's 16-bit `m16n8k16` products.
    pub register_mma: bool,
    /// That of its matrix instructions, if the MMA routines know it.
    #[doc(hidden)]
    pub geometry: Option<Geometry>,
    /// Whether those take a subnormal operand as zero, as an MI200's do.
    pub(crate) flushes_subnormals: bool,
    /// Whether it has plane operations, in planes of at least 32 units.
    #[doc(hidden)]
    pub has_subgroups: bool,
    /// Whether the subgroup routine would spill registers, as LLVM makes it do on RDNA cards. The tuner may still choose it.
    #[doc(hidden)]
    pub spills_subgroups: bool,
    /// Whether it has Hopper's `wgmma`.
    #[doc(hidden)]
    pub has_warpgroups: bool,
    /// Whether it is a driver that runs kernels on the processor.
    pub is_software: bool,
}

impl Capabilities {
    /// Asks a device.
    pub fn of(client: &Client) -> Self {
        let properties = client.properties();
        let hardware = &properties.hardware;
        let is_software = is_software(&properties.identity.name);
        let unknown = if is_software { 2 } else { UNKNOWN_COMPUTE_UNITS };
        // Vulkan's bf16 has no arithmetic, and a driver may truncate to it, which would double an output's error.
        let is_supported = |precision: &Precision| {
            let usage = properties.features.type_usage(element_type(*precision));
            usage.is_superset(TypeUsage::Buffer | TypeUsage::Conversion | TypeUsage::Arithmetic)
        };
        let geometry = Geometry::of(client);
        Self {
            compute_units: hardware
                .num_streaming_multiprocessors
                .map_or(unknown, |count| count as usize),
            plane_width: hardware.plane_size_max as usize,
            // Most cubes are a single row, and Vulkan may allow fewer units there than in all.
            max_units: hardware.max_units_per_cube.min(hardware.max_cube_dim.0) as usize,
            shared_bytes: hardware.max_shared_memory_size,
            buffer_bytes: properties.memory.max_page_size,
            bindings: hardware.max_bindings as usize,
            precisions: Precision::ALL.into_iter().filter(is_supported).collect(),
            register_mma: geometry == Some(Geometry::Mma),
            geometry,
            flushes_subnormals: properties.identity.fingerprint.contains("gfx90a"),
            has_subgroups: properties.features.plane.contains(Plane::Ops)
                && hardware.plane_size_min >= 32,
            spills_subgroups: properties.identity.fingerprint.starts_with("hip-kernel_gfx1"),
            has_warpgroups: has_warpgroups(client),
            is_software,
        }
    }

    /// What it is tuned and timed in: 16 bits where it has them, unless a processor would have to convert those.
    #[doc(hidden)]
    pub fn usual_precision(&self) -> Precision {
        let mut narrow =
            [Precision::Bf16, Precision::F16].into_iter().filter(|_| !self.is_software);
        narrow.find(|precision| self.precisions.contains(precision)).unwrap_or(Precision::F32)
    }

    /// Whether kernels must make do with fewer buffers than is fastest.
    #[doc(hidden)]
    pub fn has_few_bindings(&self) -> bool {
        self.bindings < BINDINGS
    }
}

/// CubeCL does not pass on the adapter's type, but each software driver names itself.
fn is_software(name: &str) -> bool {
    let name = name.to_lowercase();
    ["llvmpipe", "lavapipe", "swiftshader", "basic render driver"]
        .iter()
        .any(|driver| name.contains(driver))
}
