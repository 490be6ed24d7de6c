//! The exponential of the tensor-core routines, which a prefill takes once for every score.
//!
//! CUDA's own is eight instructions. This one is two, and within 2^-22 plus the rounding of a product. CubeCL
//! has no base-2 exponential, so it is an operation of our own, with a lowering for each of the CUDA compilers.

use cubecl::prelude::*;

/// Zero for a result under 2^-126.
#[cube]
pub(super) fn exp(x: f32) -> f32 {
    exp2(x * std::f32::consts::LOG2_E)
}

#[cube]
#[allow(unused_variables)]
fn exp2(x: f32) -> f32 {
    intrinsic!(|scope| {
        let operation = operation::Exp2Op::new(scope.ctx_mut(), x.read_value(scope));
        scope.register_with_result(&operation).into()
    })
}

mod operation {
    use cubecl::ir::prelude::*;
    use cubecl::ir::{CanMaterialize, Pure};
    use cubecl_cpp::shared::{CppValue, OpToCPP};
    use cubecl_cpp::target::Shared;

    #[cube_op(name = "turboquant.exp2")]
    #[result_ty(same_as = input)]
    #[op_traits(CanMaterialize, Pure)]
    pub struct Exp2Op {
        pub input: Value,
    }

    #[op_interface_impl]
    impl OpToCPP<Shared> for Exp2Op {
        fn to_cpp(&self, ctx: &Context) -> String {
            format!(
                "{} = exp2f({});\n",
                self.get_result(ctx).fmt_left(ctx),
                self.input(ctx).name(ctx)
            )
        }
    }

    #[cfg(feature = "cuda")]
    #[op_interface_impl]
    impl cubecl_llvm::shared::to_llvm::ToLLVMDialect for Exp2Op {
        fn rewrite(
            &self,
            ctx: &mut Context,
            rewriter: &mut DialectConversionRewriter,
            _: &OperandsInfo,
        ) -> Result<()> {
            use cubecl_llvm::shared::intrinsic::call_op;
            use cubecl_llvm::shared::to_llvm::insert::insert;
            let input = self.input(ctx);
            let float = input.get_type(ctx);
            let call = call_op(ctx, "llvm.nvvm.ex2.approx.ftz.f32", float, vec![input]);
            let result = insert(ctx, rewriter, &call);
            rewriter.replace_operation_with_values(ctx, self.get_operation(), vec![result]);
            Ok(())
        }
    }
}
