//! The exponential of the tensor-core routines, which a prefill takes once for every score.
//!
//! CUDA's own is eight instructions, and AMD's fourteen. This one is two, and within 2^-22 plus the rounding of a product. CubeCL
//! has no base-2 exponential, so it is an operation of our own, with a lowering for each compiler.

use crate::Geometry;
use cubecl::prelude::*;

/// Zero for a result under 2^-126. The geometry that runs under any compiler has that compiler's own.
#[cube]
pub(super) fn exp(x: f32, #[comptime] geometry: Geometry) -> f32 {
    if comptime!(geometry == Geometry::Fma) { x.exp() } else { exp2(x * std::f32::consts::LOG2_E) }
}

#[cube]
#[allow(unused_variables)]
pub(super) fn exp2(x: f32) -> f32 {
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

    #[cfg(feature = "vulkan")]
    #[op_interface_impl]
    impl cubecl_spirv::ops::to_spirv_dialect::ToSpirvDialectOp for Exp2Op {
        fn to_spirv_dialect(
            &self,
            ctx: &mut Context,
            rewriter: &mut DialectConversionRewriter,
            _: &OperandsInfo,
        ) -> Result<()> {
            let (input, result) = (self.input(ctx), self.get_result(ctx).get_type(ctx));
            let result = cubecl_spirv::types::ty_to_spirv_dialect(ctx, result);
            let power = pliron_spirv::ext::gl::Exp2Op::new(ctx, result, input);
            rewriter.append_op(ctx, &power);
            rewriter.replace_operation(ctx, self.get_operation(), power.get_operation());
            Ok(())
        }
    }

    #[cfg(any(feature = "cuda", feature = "hip"))]
    #[op_interface_impl]
    impl cubecl_llvm::shared::to_llvm::ToLLVMDialect for Exp2Op {
        fn rewrite(
            &self,
            ctx: &mut Context,
            rewriter: &mut DialectConversionRewriter,
            _: &OperandsInfo,
        ) -> Result<()> {
            let intrinsic = match cubecl_llvm::target::CtxTarget::target(ctx) {
                #[cfg(feature = "hip")]
                cubecl_llvm::LlvmTarget::AmdGpu => "llvm.amdgcn.exp2.f32",
                _ => "llvm.nvvm.ex2.approx.ftz.f32",
            };
            crate::common::lowering::replace_with_value_of(self, ctx, rewriter, intrinsic)
        }
    }
}
