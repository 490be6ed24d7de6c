//! The matrix instructions that a device has, for the routines that feed them from registers.

use crate::common::element_type;
use crate::cooperative;
use cubecl::cmma::MatrixLayout;
use cubecl::features::MmaConfig;
use cubecl::prelude::*;
use turboquant_core::Precision;

/// How the lanes of a plane hold the fragments of a 16-bit matrix product.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Geometry {
    /// NVIDIA's `m16n8k16`, in 32 lanes.
    #[default]
    Mma,
    /// The same, as Vulkan's cooperative matrices, and with none of CUDA's other instructions.
    Cooperative,
    /// The same, made of plain arithmetic in each half of an AMD wave. It is slow, and only for tests.
    EmulatedMma,
    /// The same lanes with no matrix instruction: f32 arithmetic and shuffles, in planes of any multiple of 32.
    Fma,
    /// AMD's MFMA `16x16x16`, in 64 lanes: MI200 and MI300.
    Mfma16,
    /// MFMA `16x16x32`: MI350 and MI355.
    Mfma32,
}

impl Geometry {
    pub(crate) fn of(client: &Client) -> Option<Self> {
        if has_mma(client) {
            Some(Self::Mma)
        } else if has_cooperative_mma(client) {
            Some(Self::Cooperative)
        } else {
            mfma_of(client)
        }
    }

    pub(crate) fn is_mfma(self) -> bool {
        matches!(self, Self::Mfma16 | Self::Mfma32)
    }

    pub(crate) fn lanes(self) -> usize {
        4 * self.rows()
    }

    /// The lanes are so many rows of four columns.
    pub(crate) fn rows(self) -> usize {
        if self.is_mfma() { 16 } else { 8 }
    }

    /// Terms that a product sums.
    pub(crate) fn depth(self) -> usize {
        if self == Self::Mfma32 { 32 } else { 16 }
    }

    /// The rows of a block of 16 that a lane has results of.
    pub(crate) fn own_rows(self) -> usize {
        16 / self.rows()
    }

    /// Terms in four registers of each lane, for 16 rows.
    pub(crate) fn fragment_depth(self) -> usize {
        32 / self.own_rows()
    }

    /// The 32-bit registers of a compute unit that has it.
    pub fn registers(self) -> usize {
        if matches!(self, Self::Mma | Self::Cooperative | Self::Fma) { 1 << 16 } else { 1 << 17 }
    }
}

/// The `m16n8k16` of both 16-bit types.
fn products() -> [MmaConfig; 2] {
    [Precision::F16, Precision::Bf16].map(|operands| {
        let (operands, cd_type) = (element_type(operands), element_type(Precision::F32));
        MmaConfig { a_type: operands, b_type: operands, cd_type, m: 16, n: 8, k: 16 }
    })
}

fn has_mma(client: &Client) -> bool {
    let fragments = &client.target_properties().mma;
    products().iter().all(|product| client.features().matmul.mma.contains(product))
        && fragments.const_plane_size == 32
        && fragments.register_layout_a == MatrixLayout::RowMajor
        && fragments.register_layout_b == MatrixLayout::ColMajor
        && fragments.register_layout_acc == MatrixLayout::RowMajor
        && fragments.register_duplication_a == 1
}

fn has_cooperative_mma(client: &Client) -> bool {
    let hardware = &client.properties().hardware;
    let is_offered = |product: MmaConfig| {
        let n = cooperative::columns(product.a_type) as u32;
        client.features().matmul.cmma.contains(&MmaConfig { n, ..product })
    };
    cfg!(feature = "vulkan")
        && (hardware.plane_size_min, hardware.plane_size_max) == (32, 32)
        && products().into_iter().all(is_offered)
        && cooperative::probe::has_nvidias_layout(client)
}

/// CubeCL has no feature for MFMA. LLVM ends the process at an intrinsic that the card lacks, so only the cards named
/// here get one, and only under that compiler.
#[cfg(feature = "hip")]
fn mfma_of(client: &Client) -> Option<Geometry> {
    use cubecl::hip::compiler::HipBackend;
    let target = client.properties().identity.fingerprint.strip_prefix("hip-kernel_")?;
    let geometry = match cubecl_ir::amd::GfxArch::parse(target).name() {
        "gfx90a" | "gfx942" => Geometry::Mfma16,
        "gfx950" => Geometry::Mfma32,
        _ => return None,
    };
    (HipBackend::default() == HipBackend::Llvm).then_some(geometry)
}

#[cfg(not(feature = "hip"))]
fn mfma_of(_: &Client) -> Option<Geometry> {
    None
}

/// Neither older cards nor newer ones have `wgmma`.
pub(super) fn has_warpgroups(client: &Client) -> bool {
    client.properties().identity.fingerprint == "ptx_sm90"
}
