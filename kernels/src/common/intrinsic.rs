//! A call to one of LLVM's intrinsics by its name, which reaches instructions that CubeCL does not have.
//!
//! Only its LLVM compiler lowers this, and the intrinsic must not touch memory.

use cubecl::ir::pliron::builtin::attributes::StringAttr;
use cubecl::ir::prelude::*;
use cubecl::ir::{CanMaterialize, NoMemoryEffect, NoSideEffects};
use cubecl::prelude::*;

#[pliron_op(name = "turboquant.intrinsic", format, attributes = (turboquant_intrinsic: StringAttr), verifier = "succ")]
#[op_traits(CanMaterialize, NoMemoryEffect, NoSideEffects)]
#[op_interfaces(NResultsInterface<1>, OneResultInterface)]
struct IntrinsicOp;

pub(crate) fn call<Result: CubePrimitive>(
    scope: &Scope,
    name: &str,
    operands: Vec<Value>,
) -> NativeExpand<Result> {
    let (kind, result) = (IntrinsicOp::get_concrete_op_info(), Result::__expand_as_type(scope));
    let operation = IntrinsicOp {
        op: Operation::new(scope.ctx_mut(), kind, vec![result], operands, vec![], 0),
    };
    operation.set_attr_turboquant_intrinsic(scope.ctx(), name.to_owned().into());
    scope.register_with_result(&operation).into()
}

#[cfg(feature = "hip")]
#[op_interface_impl]
impl cubecl_llvm::shared::to_llvm::ToLLVMDialect for IntrinsicOp {
    fn rewrite(
        &self,
        ctx: &mut Context,
        rewriter: &mut DialectConversionRewriter,
        _: &OperandsInfo,
    ) -> Result<()> {
        let name =
            String::from(self.get_attr_turboquant_intrinsic(ctx).expect("`call` names it").clone());
        super::lowering::replace_with_value_of(self, ctx, rewriter, &name)
    }
}
