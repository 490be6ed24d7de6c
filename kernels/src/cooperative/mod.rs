//! NVIDIA's `m16n8k16` as a product of Vulkan's cooperative matrices.
//!
//! CubeCL fills those only from memory, which would take every decoded value through it. SPIR-V also lets a lane set and read
//! its own elements, so this is an operation of our own. Which elements a lane has is the driver's choice: see [`probe`].

pub(crate) mod probe;
#[cfg(feature = "vulkan")]
mod spirv;

use crate::common::Quad;
use crate::common::operands::{Operand, Results, set_results};
use cubecl::ir::FloatKind;
use cubecl::prelude::*;

/// Those of the product that drivers offer. In bf16 it is two of the card's instructions, and the results of the second go unread.
pub(crate) fn columns(operands: ElemType) -> usize {
    if operands == ElemType::Float(FloatKind::BF16) { 16 } else { 8 }
}

/// Rounds two floats to bf16, ties away from zero. Vulkan leaves the rounding of a conversion open, and NVIDIA's truncates.
#[cube]
pub(crate) fn rounded_pair(low: f32, high: f32) -> u32 {
    (with_half_a_step(low) >> 16) | (with_half_a_step(high) & 0xffff_0000u32)
}

/// In floats, since adding to the bits would carry NVIDIA's NaN into zero.
#[cube]
fn with_half_a_step(value: f32) -> u32 {
    let power = f32::reinterpret(u32::reinterpret(value) & 0xff80_0000u32);
    u32::reinterpret(fma(power, comptime!(1.0f32 / 256.0).runtime(), value))
}

/// Adds `a × b` to two results.
#[cube]
pub(crate) fn multiply<F: Float>(
    a: &Array<Operand<F>>,
    b: &Array<Operand<F>>,
    results: &mut Array<Results>,
) {
    let (mut elements, mut addends) = (Sequence::<F>::new(), Sequence::<f32>::new());
    // A lane's elements go by rows, where the instruction's registers of `a` go by columns.
    #[unroll]
    for index in 0..8usize {
        elements.push(a[index / 4 + index / 2 % 2 * 2].extract(comptime!(index % 2)));
    }
    let element = elem_type_of::<F>();
    let count = comptime!(columns(element) / 2);
    #[unroll]
    for index in 0..count {
        elements.push(b[index / 2 % 2].extract(comptime!(index % 2)));
        addends.push(results[2 * index / count].extract(comptime!(index % 2)));
    }
    set_results(results, product::<F>(elements, addends));
}

#[cube]
#[allow(unused_variables, reason = "an intrinsic uses its arguments only when it is traced")]
fn product<F: Float>(elements: Sequence<F>, addends: Sequence<f32>) -> Quad {
    intrinsic!(|scope| {
        let elements = elements.iter_cloned().map(|element| element.read_value(scope));
        let addends = addends.iter_cloned().map(|addend| addend.read_value(scope));
        operation::product(scope, elements.chain(addends).collect())
    })
}

mod operation {
    use crate::common::Quad;
    use cubecl::ir::prelude::*;
    use cubecl::ir::{CanMaterialize, NoMemoryEffect, NoSideEffects};
    use cubecl::prelude::*;

    /// Its operands are a lane's eight elements of `a`, and then as many of `b` as addends. It gives the first two sums of each row.
    #[pliron_op(name = "turboquant.cooperative_product", format, verifier = "succ")]
    #[op_traits(CanMaterialize, NoMemoryEffect, NoSideEffects)]
    #[op_interfaces(NResultsInterface<1>, OneResultInterface)]
    pub struct ProductOp;

    pub fn product(scope: &Scope, operands: Vec<Value>) -> NativeExpand<Quad> {
        let (kind, result) = (ProductOp::get_concrete_op_info(), Quad::__expand_as_type(scope));
        let op = Operation::new(scope.ctx_mut(), kind, vec![result], operands, vec![], 0);
        scope.register_with_result(&ProductOp { op }).into()
    }
}
