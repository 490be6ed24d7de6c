//! Lowering an operation of our own to one of LLVM's intrinsics.

#![cfg_attr(not(feature = "cuda"), allow(dead_code, reason = "only NVIDIA's take pointers"))]

use cubecl::ir::prelude::*;
use cubecl_llvm::shared::intrinsic::call_op;
use cubecl_llvm::shared::to_llvm::insert::insert;
use cubecl_llvm::shared::to_llvm::ty::cube_type_to_llvm;
use pliron_llvm::op_interfaces::CastOpInterface;
use pliron_llvm::ops::AddrSpaceCastOp;
use pliron_llvm::types::{PointerType, VoidType};

pub(crate) const GLOBAL_SPACE: u32 = 1;
pub(crate) const SHARED_SPACE: u32 = 3;

pub(crate) fn in_space(
    ctx: &mut Context,
    rewriter: &mut DialectConversionRewriter,
    pointer: Value,
    space: u32,
) -> Value {
    let wanted: TypeHandle = PointerType::get(ctx, space).into();
    if pointer.get_type(ctx) == wanted {
        return pointer;
    }
    let cast = AddrSpaceCastOp::new(ctx, pointer, wanted);
    insert(ctx, rewriter, &cast)
}

/// For an operation with no result.
pub(crate) fn replace_with_call(
    operation: &impl Op,
    ctx: &mut Context,
    rewriter: &mut DialectConversionRewriter,
    intrinsic: &str,
    arguments: Vec<Value>,
) -> Result<()> {
    let void = VoidType::get(ctx).into();
    let call = call_op(ctx, intrinsic, void, arguments);
    rewriter.insert_op(ctx, &call);
    rewriter.erase_operation(ctx, operation.get_operation());
    Ok(())
}

/// For an operation with one result, whose operands are the intrinsic's.
pub(crate) fn replace_with_value_of(
    operation: &impl OneResultInterface,
    ctx: &mut Context,
    rewriter: &mut DialectConversionRewriter,
    intrinsic: &str,
) -> Result<()> {
    let result = cube_type_to_llvm(ctx, operation.get_result(ctx).get_type(ctx));
    let operands = operation.get_operation().operands(ctx);
    let call = call_op(ctx, intrinsic, result, operands);
    let value = insert(ctx, rewriter, &call);
    rewriter.replace_operation_with_values(ctx, operation.get_operation(), vec![value]);
    Ok(())
}
