//! A limit on a kernel's registers, for NVIDIA's assembler. With none it takes more than let two cubes share a compute unit.
//!
//! CubeCL has no such setting, so this is an operation that marks its function and then goes. Only its LLVM compiler can.

use cubecl::prelude::*;

#[cube]
#[allow(unused_variables)]
pub(crate) fn limit(#[comptime] registers: usize) {
    intrinsic!(|scope| {
        scope.register(&operation::LimitOp::new(scope.ctx_mut(), registers));
    })
}

mod operation {
    use cubecl::ir::attributes::IndexAttr;
    use cubecl::ir::prelude::*;
    use cubecl::ir::{CanMaterialize, HasSideEffects};
    use cubecl_cpp::shared::OpToCPP;
    use cubecl_cpp::target::Shared;

    #[cube_op(name = "turboquant.limit_registers")]
    #[result_ty(none)]
    #[op_traits(CanMaterialize, HasSideEffects)]
    pub struct LimitOp {
        pub registers: IndexAttr,
    }

    #[op_interface_impl]
    impl OpToCPP<Shared> for LimitOp {
        fn to_cpp(&self, _: &Context) -> String {
            String::new()
        }
    }

    /// This is pliron's conversion, which runs after CubeCL's and makes the function that can have attributes.
    #[cfg(feature = "cuda")]
    #[op_interface_impl]
    impl pliron_llvm::ToLLVMDialect for LimitOp {
        fn rewrite(
            &self,
            ctx: &mut Context,
            rewriter: &mut DialectConversionRewriter,
            _: &OperandsInfo,
        ) -> Result<()> {
            use pliron_llvm::llvm_attrs::{LlvmAttrValue, LlvmAttributesAttr};
            let parent = self.get_operation().deref(ctx).get_parent_op(ctx);
            let function = parent
                .and_then(|parent| Operation::get_op::<pliron_llvm::ops::FuncOp>(parent, ctx));
            let mut attributes = LlvmAttributesAttr::new();
            attributes.set("nvvm.maxnreg", LlvmAttrValue::Str(self.registers(ctx).0.to_string()));
            function
                .expect("a function is converted before its body")
                .set_attr_llvm_func_attrs(ctx, attributes);
            rewriter.erase_operation(ctx, self.get_operation());
            Ok(())
        }
    }
}
