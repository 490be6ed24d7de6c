//! Reading AMD's shared memory at an address that the kernel has worked out whole.
//!
//! An index into a slice costs two more instructions there: one clears the low bits, and one adds the slice's start.

#![allow(unused_variables, reason = "an intrinsic uses its arguments only when it is traced")]

use cubecl::prelude::*;

/// The byte at which shared `words` start.
#[cube]
pub(super) fn address_of(words: &[u32]) -> u32 {
    intrinsic!(|scope| {
        // SAFETY: this is the tracer's pointer to a value of the IR, which it keeps alive.
        let words = unsafe { *words.__expand_as_ptr_method(scope) }.value(scope);
        let zero = NativeExpand::<u32>::from_lit(scope, 0).read_value(scope);
        scope.register_with_result(&operations::AddressOp::new(scope.ctx_mut(), words, zero)).into()
    })
}

/// The word at `address`, which must be one of `words`.
#[cube]
pub(super) fn read(words: &[u32], address: u32) -> u32 {
    intrinsic!(|scope| {
        // SAFETY: as above.
        let words = unsafe { *words.__expand_as_ptr_method(scope) }.value(scope);
        let address = address.read_value(scope);
        scope.register_with_result(&operations::ReadOp::new(scope.ctx_mut(), words, address)).into()
    })
}

mod operations {
    use cubecl::ir::prelude::*;
    use cubecl::ir::{CanMaterialize, HasSideEffects, Pure};

    #[cube_op(name = "turboquant.lds_address")]
    #[result_ty(same_as = like)]
    #[op_traits(CanMaterialize, Pure)]
    pub struct AddressOp {
        pub words: Value,
        pub like: Value,
    }

    #[cube_op(name = "turboquant.lds_read")]
    #[result_ty(same_as = address)]
    #[op_traits(CanMaterialize, HasSideEffects)]
    pub struct ReadOp {
        #[operand(ptr_read)]
        pub words: Value,
        pub address: Value,
    }

    #[cfg(feature = "hip")]
    mod lowering {
        use super::*;
        use crate::common::lowering::{SHARED_SPACE, in_space};
        use cubecl_llvm::shared::intrinsic::i32_ty;
        use cubecl_llvm::shared::to_llvm::{ToLLVMDialect, insert::insert};
        use pliron_llvm::op_interfaces::CastOpInterface;
        use pliron_llvm::ops::{IntToPtrOp, LoadOp, PtrToIntOp};
        use pliron_llvm::types::PointerType;

        #[op_interface_impl]
        impl ToLLVMDialect for AddressOp {
            fn rewrite(
                &self,
                ctx: &mut Context,
                rewriter: &mut DialectConversionRewriter,
                _: &OperandsInfo,
            ) -> Result<()> {
                let (words, integer) =
                    (in_space(ctx, rewriter, self.words(ctx), SHARED_SPACE), i32_ty(ctx));
                let cast = PtrToIntOp::new(ctx, words, integer);
                let address = insert(ctx, rewriter, &cast);
                rewriter.replace_operation_with_values(ctx, self.get_operation(), vec![address]);
                Ok(())
            }
        }

        #[op_interface_impl]
        impl ToLLVMDialect for ReadOp {
            fn rewrite(
                &self,
                ctx: &mut Context,
                rewriter: &mut DialectConversionRewriter,
                _: &OperandsInfo,
            ) -> Result<()> {
                let (shared, integer) = (PointerType::get(ctx, SHARED_SPACE).into(), i32_ty(ctx));
                let cast = IntToPtrOp::new(ctx, self.address(ctx), shared);
                let pointer = insert(ctx, rewriter, &cast);
                let load = LoadOp::new(ctx, pointer, integer);
                let word = insert(ctx, rewriter, &load);
                rewriter.replace_operation_with_values(ctx, self.get_operation(), vec![word]);
                Ok(())
            }
        }
    }
}
