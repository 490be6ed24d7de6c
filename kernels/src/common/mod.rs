//! The device code that several kernels share.

pub(crate) mod bits;
pub(crate) mod codes;
pub(crate) mod decoder;
pub(crate) mod descriptor;
pub(crate) mod fields;
pub(crate) mod intrinsic;
#[cfg(any(feature = "cuda", feature = "hip"))]
pub(crate) mod lowering;
pub(crate) mod operands;
pub(crate) mod projection;
pub(crate) mod ptx;
pub(crate) mod registers;
pub(crate) mod rotation;
pub(crate) mod segments;
pub(crate) mod small_rotation;
pub(crate) mod spec;
pub(crate) mod tokens;

use cubecl::ir::FloatKind;
use cubecl::prelude::*;
use cubecl::server::Handle;
use turboquant_core::Precision;

/// Four floats: the widest access to shared memory.
pub(crate) type Quad = Vector<f32, Const<4>>;

/// The index of this cube in a grid made by `Kernels::grid`. The grid may have a few too many.
#[cube]
pub(crate) fn cube_index() -> usize {
    (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) as usize
}

/// `left - right`, or zero.
#[cube]
pub(crate) fn excess(left: usize, right: usize) -> usize {
    max(left, right) - right
}

/// Whether `index` is under `count`, in a loop whose every pass covers `units` more. Where the
/// passes come out even there is no test, and so no branch to keep loads from overlapping.
#[cube]
pub(crate) fn is_within(index: usize, #[comptime] count: usize, #[comptime] units: usize) -> bool {
    if comptime!(count.is_multiple_of(units)) { true.runtime() } else { index < count }
}

#[cube]
pub(crate) fn largest_of(quad: Quad) -> f32 {
    max(
        max(quad.extract(0usize), quad.extract(1usize)),
        max(quad.extract(2usize), quad.extract(3usize)),
    )
}

/// `count`, where no compiler can see it: a cube's z is always zero.
#[cube]
pub(crate) fn opaque(count: usize) -> usize {
    count + CUBE_POS_Z as usize
}

/// The same values in other registers.
#[cube]
pub(crate) fn copy<T: Scalar>(values: &Array<T>) -> Array<T> {
    let mut copied = Array::<T>::new(values.len());
    #[unroll]
    for index in 0..values.len() {
        copied[index] = values[index];
    }
    copied
}

/// The `index`th quad of some vectors of at most four channels.
#[cube]
pub(crate) fn widen_quad<E: Float, N: Size>(
    vectors: &Array<Vector<E, N>>,
    #[comptime] index: usize,
) -> Quad {
    let width = N::value();
    let mut quad = Quad::empty();
    #[unroll]
    for within in 0..4usize {
        let vector = vectors[comptime!((4 * index + within) / width)];
        quad.insert(within, f32::cast_from(vector.extract(comptime!(within % width))));
    }
    quad
}

/// With explicit multiply-adds, which leave a compiler no choice of rounding.
#[cube]
pub(crate) fn dot(left: Quad, right: Quad) -> f32 {
    let mut sum = left.extract(0usize) * right.extract(0usize);
    #[unroll]
    for index in 1..4usize {
        sum = fma(left.extract(index), right.extract(index), sum);
    }
    sum
}

/// All of a buffer, as a kernel's argument.
pub(crate) fn whole(handle: &Handle, element_bytes: usize) -> BufferArg {
    // SAFETY: the length is the buffer's own.
    unsafe {
        BufferArg::from_raw_parts(handle.clone(), handle.size_in_used() as usize / element_bytes)
    }
}

pub(crate) fn element_type(precision: Precision) -> ElemType {
    ElemType::Float(match precision {
        Precision::F32 => FloatKind::F32,
        Precision::F16 => FloatKind::F16,
        Precision::Bf16 => FloatKind::BF16,
    })
}
