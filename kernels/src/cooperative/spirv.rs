//! The product's lowering to SPIR-V.

use super::operation::ProductOp;
use cubecl::ir::prelude::*;
use cubecl_spirv::ops::to_spirv_dialect::ToSpirvDialectOp;
use cubecl_spirv::types::ty_to_spirv_dialect;
use pliron_spirv::ops::khr::CooperativeMatrixMulAddOp;
use pliron_spirv::ops::{CompositeConstructOp, CompositeExtractOp, CompositeInsertOp};
use pliron_spirv::spirv::{CooperativeMatrixUse as Use, Scope};
use pliron_spirv::types::khr::CooperativeMatrixType;

#[op_interface_impl]
impl ToSpirvDialectOp for ProductOp {
    fn to_spirv_dialect(
        &self,
        ctx: &mut Context,
        rewriter: &mut DialectConversionRewriter,
        _: &OperandsInfo,
    ) -> Result<()> {
        let own = self.get_operation().operands(ctx);
        let a = matrix(ctx, rewriter, &own[..8], Use::MatrixAKHR);
        let (b, addends) = own[8..].split_at(own.len() / 2 - 4);
        let element = ty_to_spirv_dialect(ctx, addends[0].get_type(ctx));
        let second_row = addends.len() as u32 / 2;
        let b = matrix(ctx, rewriter, b, Use::MatrixBKHR);
        let addends = matrix(ctx, rewriter, addends, Use::MatrixAccumulatorKHR);
        let whole = addends.get_type(ctx);
        let product = CooperativeMatrixMulAddOp::new(ctx, whole, a, b, addends, None);
        let sums = rewriter.append_op_with_result(ctx, &product);
        let elements = [0, 1, second_row, second_row + 1].map(|index| {
            let read = CompositeExtractOp::new(ctx, element, sums, vec![index.into()]);
            rewriter.append_op_with_result(ctx, &read)
        });
        let (elements, quad) = (elements.to_vec(), self.get_result(ctx).get_type(ctx));
        let quad = CompositeConstructOp::new(ctx, ty_to_spirv_dialect(ctx, quad), elements);
        rewriter.append_op(ctx, &quad);
        rewriter.replace_operation(ctx, self.get_operation(), quad.get_operation());
        Ok(())
    }
}

/// The matrix of 16 rows of which each of 32 lanes has these `elements`.
fn matrix(
    ctx: &mut Context,
    rewriter: &mut DialectConversionRewriter,
    elements: &[Value],
    role: Use,
) -> Value {
    let (element, columns) =
        (ty_to_spirv_dialect(ctx, elements[0].get_type(ctx)), 2 * elements.len() as u32);
    let whole: TypeHandle =
        CooperativeMatrixType::get(ctx, element, Scope::Subgroup, 16, columns, role).into();
    let filled = CompositeConstructOp::new(ctx, whole, vec![elements[0]]);
    let mut matrix = rewriter.append_op_with_result(ctx, &filled);
    for (index, &element) in (0u32..).zip(elements).skip(1) {
        let set = CompositeInsertOp::new(ctx, whole, element, matrix, vec![index.into()]);
        matrix = rewriter.append_op_with_result(ctx, &set);
    }
    matrix
}
