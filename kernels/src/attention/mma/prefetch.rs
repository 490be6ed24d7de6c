//! Asking for memory early, into the second-level cache, which takes no register and waits for nothing.
//!
//! CubeCL has no such hint, so it is an operation of our own, with a lowering for each of the CUDA compilers. AMD's
//! cards have none.

use crate::Geometry;
use cubecl::prelude::*;

/// Bytes that one hint is sure to bring.
const HINT_BYTES: usize = 64;

/// So many `elements` of a buffer from `first`, which so many neighbouring `units` share out.
#[cube]
pub(super) fn to_l2<T: Scalar>(
    buffer: &[T],
    first: usize,
    #[comptime] elements: usize,
    #[comptime] units: usize,
    #[comptime] geometry: Geometry,
) {
    let size = T::size();
    let stride = comptime!(HINT_BYTES / size);
    #[unroll]
    for pass in 0..comptime!(if geometry.is_amd() { 0 } else { elements.div_ceil(stride * units) })
    {
        let at = first
            + min(
                (comptime!(pass * units) + UNIT_POS as usize % units) * stride,
                comptime!(elements - 1),
            );
        hint(&buffer[at..at + 1]);
    }
}

#[cube]
#[allow(unused_variables)]
fn hint<T: Scalar>(from: &[T]) {
    intrinsic!(|scope| {
        // SAFETY: this is the tracer's pointer to a value of the IR, which it keeps alive.
        let address = unsafe { *from.__expand_as_ptr_method(scope) }.value(scope);
        scope.register(&operation::PrefetchOp::new(scope.ctx_mut(), address));
    })
}

mod operation {
    use cubecl::ir::prelude::*;
    use cubecl::ir::{CanMaterialize, HasSideEffects};
    use cubecl_cpp::shared::{CppValue, OpToCPP};
    use cubecl_cpp::target::Shared;

    #[cube_op(name = "turboquant.prefetch")]
    #[result_ty(none)]
    #[op_traits(CanMaterialize, HasSideEffects)]
    pub struct PrefetchOp {
        #[operand(ptr_read)]
        pub address: Value,
    }

    #[op_interface_impl]
    impl OpToCPP<Shared> for PrefetchOp {
        fn to_cpp(&self, ctx: &Context) -> String {
            format!(
                "asm volatile(\"prefetch.global.L2 [%0];\" :: \"l\"({}));\n",
                self.address(ctx).name(ctx)
            )
        }
    }

    #[cfg(feature = "cuda")]
    #[op_interface_impl]
    impl cubecl_llvm::shared::to_llvm::ToLLVMDialect for PrefetchOp {
        fn rewrite(
            &self,
            ctx: &mut Context,
            rewriter: &mut DialectConversionRewriter,
            _: &OperandsInfo,
        ) -> Result<()> {
            use crate::common::lowering::{GLOBAL_SPACE, in_space};
            use pliron_llvm::{ops::InlineAsmOp, types::VoidType};
            let address = in_space(ctx, rewriter, self.address(ctx), GLOBAL_SPACE);
            // Every card has the instruction, but LLVM's intrinsic for it is a fatal error before `sm_90`.
            let void = VoidType::get(ctx).into();
            let hint =
                InlineAsmOp::new(ctx, void, vec![address], "prefetch.global.L2 [$0];", "l", true);
            rewriter.insert_op(ctx, &hint);
            rewriter.erase_operation(ctx, self.get_operation());
            Ok(())
        }
    }
}
