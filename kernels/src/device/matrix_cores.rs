//! The cooperative matrices that a device has.

use crate::common::element_type;
use cubecl::features::MmaConfig;
use cubecl::prelude::*;
use turboquant_core::Precision;

/// Products of square f16 matrices, summed in f32.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixCores {
    /// Rows and columns of a matrix.
    pub(crate) edge: usize,
    pub(crate) plane_width: usize,
    /// Words in the widest store of operands.
    pub(crate) store_words: usize,
    pub(crate) is_emulated: bool,
}

impl MatrixCores {
    /// Cores made of plain arithmetic, which test the routine on any device as if its planes were
    /// `plane_width` wide. They are slow. There are none unless `edge` is 8 or 16, and the width is 8,
    /// 16, 32 or 64.
    pub fn emulated(edge: usize, plane_width: usize) -> Option<Self> {
        let cores = Self { edge, plane_width, store_words: 1, is_emulated: true };
        (matches!(edge, 8 | 16) && matches!(plane_width, 8 | 16 | 32 | 64)).then_some(cores)
    }

    /// The routine has to know how many planes a cube has, so their width must be fixed.
    pub(crate) fn of(client: &Client) -> Option<Self> {
        let hardware = &client.properties().hardware;
        // The MI cards offer theirs only through rocWMMA, which is untested. They have the MMA routines.
        if client.name() == "hip" && hardware.plane_size_max == 64 {
            return None;
        }
        let is_offered = |&edge: &u32| {
            let (half, cd_type) = (element_type(Precision::F16), element_type(Precision::F32));
            let product =
                MmaConfig { a_type: half, b_type: half, cd_type, m: edge, n: edge, k: edge };
            client.features().matmul.cmma.contains(&product)
        };
        let cores = Self {
            edge: [16, 8].into_iter().find(is_offered)? as usize,
            plane_width: hardware.plane_size_max as usize,
            store_words: if hardware.max_vector_size >= 8 { 4 } else { 2 },
            is_emulated: false,
        };
        (hardware.plane_size_min == hardware.plane_size_max && cores.plane_width <= 64)
            .then_some(cores)
    }

    /// The type that operands have in shared memory, and how many make a word.
    pub(crate) fn operand(self) -> (ElemType, usize) {
        if self.is_emulated {
            (ElemType::UInt(cubecl::ir::UIntKind::U32), 1)
        } else {
            (element_type(Precision::F16), 2)
        }
    }
}
