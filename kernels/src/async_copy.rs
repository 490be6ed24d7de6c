//! Copies from global to shared memory that take no register and wait for nothing, on NVIDIA GPUs from `sm_80`.
//!
//! CubeCL's default compiler does not lower its own, so these are operations of ours, with a lowering for each of the CUDA
//! compilers. A unit starts some copies, makes them a group, and later waits for its earlier groups.

#![allow(unused_variables, reason = "an intrinsic uses its arguments only when it is traced")]

use cubecl::prelude::*;

/// The 16 bytes of a copy.
pub type Words = Vector<u32, Const<4>>;

/// Starts copying the first of `source` to the first of `destination`, past the first-level cache.
#[cube]
pub fn start(source: &[Words], destination: &mut [Words]) {
    intrinsic!(|scope| {
        // SAFETY: these are the tracer's pointers to the IR's values, which it keeps alive.
        let [source, destination] = unsafe {
            [*source.__expand_as_ptr_method(scope), *destination.__expand_as_ptr_method(scope)]
        }
        .map(|pointer| pointer.value(scope));
        scope.register(&operations::StartOp::new(scope.ctx_mut(), source, destination));
    })
}

/// Makes a group of this unit's copies since the last. It may be empty.
#[cube]
pub fn commit() {
    intrinsic!(|scope| {
        scope.register(&operations::CommitOp::new(scope.ctx_mut()));
    })
}

/// Waits for all but this unit's latest `pending` groups. Other units see their bytes after a barrier.
#[cube]
pub fn wait(#[comptime] pending: usize) {
    intrinsic!(|scope| {
        scope.register(&operations::WaitOp::new(scope.ctx_mut(), pending));
    })
}

mod operations {
    use cubecl::ir::attributes::IndexAttr;
    use cubecl::ir::prelude::*;
    use cubecl::ir::{CanMaterialize, HasSideEffects};
    use cubecl_cpp::shared::{CppValue, OpToCPP};
    use cubecl_cpp::target::Shared;

    #[cube_op(name = "turboquant.copy_start")]
    #[result_ty(none)]
    #[op_traits(CanMaterialize, HasSideEffects)]
    pub struct StartOp {
        #[operand(ptr_read)]
        pub source: Value,
        #[operand(ptr_write)]
        pub destination: Value,
    }

    #[cube_op(name = "turboquant.copy_commit")]
    #[result_ty(none)]
    #[op_traits(CanMaterialize, HasSideEffects)]
    pub struct CommitOp {}

    #[cube_op(name = "turboquant.copy_wait")]
    #[result_ty(none)]
    #[op_traits(CanMaterialize, HasSideEffects)]
    pub struct WaitOp {
        pub pending: IndexAttr,
    }

    #[op_interface_impl]
    impl OpToCPP<Shared> for StartOp {
        fn to_cpp(&self, ctx: &Context) -> String {
            let [source, destination] =
                [self.source(ctx), self.destination(ctx)].map(|pointer| pointer.name(ctx));
            let operands = format!(
                "\"r\"((unsigned)__cvta_generic_to_shared({destination})), \"l\"({source})"
            );
            format!(
                "asm volatile(\"cp.async.cg.shared.global [%0], [%1], 16;\" :: {operands} : \"memory\");\n"
            )
        }
    }

    #[op_interface_impl]
    impl OpToCPP<Shared> for CommitOp {
        fn to_cpp(&self, _: &Context) -> String {
            "asm volatile(\"cp.async.commit_group;\" ::: \"memory\");\n".into()
        }
    }

    #[op_interface_impl]
    impl OpToCPP<Shared> for WaitOp {
        fn to_cpp(&self, ctx: &Context) -> String {
            format!(
                "asm volatile(\"cp.async.wait_group {};\" ::: \"memory\");\n",
                self.pending(ctx).0
            )
        }
    }

    #[cfg(feature = "cuda")]
    mod lowering {
        use super::*;
        use crate::common::lowering::{GLOBAL_SPACE, SHARED_SPACE, in_space, replace_with_call};
        use cubecl_llvm::shared::intrinsic::i32_const_op;
        use cubecl_llvm::shared::to_llvm::{ToLLVMDialect, insert::insert};

        #[op_interface_impl]
        impl ToLLVMDialect for StartOp {
            fn rewrite(
                &self,
                ctx: &mut Context,
                rewriter: &mut DialectConversionRewriter,
                _: &OperandsInfo,
            ) -> Result<()> {
                let pointers =
                    [(self.destination(ctx), SHARED_SPACE), (self.source(ctx), GLOBAL_SPACE)]
                        .map(|(pointer, space)| in_space(ctx, rewriter, pointer, space));
                replace_with_call(
                    self,
                    ctx,
                    rewriter,
                    "llvm.nvvm.cp.async.cg.shared.global.16",
                    pointers.into(),
                )
            }
        }

        #[op_interface_impl]
        impl ToLLVMDialect for CommitOp {
            fn rewrite(
                &self,
                ctx: &mut Context,
                rewriter: &mut DialectConversionRewriter,
                _: &OperandsInfo,
            ) -> Result<()> {
                replace_with_call(
                    self,
                    ctx,
                    rewriter,
                    "llvm.nvvm.cp.async.commit.group",
                    Vec::new(),
                )
            }
        }

        #[op_interface_impl]
        impl ToLLVMDialect for WaitOp {
            fn rewrite(
                &self,
                ctx: &mut Context,
                rewriter: &mut DialectConversionRewriter,
                _: &OperandsInfo,
            ) -> Result<()> {
                let pending = self.pending(ctx).0 as i32;
                let pending = i32_const_op(ctx, pending);
                let arguments = vec![insert(ctx, rewriter, &pending)];
                replace_with_call(self, ctx, rewriter, "llvm.nvvm.cp.async.wait.group", arguments)
            }
        }
    }
}
