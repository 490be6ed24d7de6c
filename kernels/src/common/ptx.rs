//! Inline PTX, which reaches instructions that CubeCL does not have, under either of its CUDA compilers.

use cubecl::ir::pliron::builtin::attributes::StringAttr;
use cubecl::ir::prelude::*;
use cubecl::ir::{CanMaterialize, HasSideEffects};
use cubecl::prelude::*;
use cubecl_cpp::shared::{CppValue, OpToCPP};
use cubecl_cpp::target::Shared;

/// The constraint of an instruction that reads or writes memory, or orders what does.
pub(crate) const MEMORY: &str = "~{memory}";

#[pliron_op(
    name = "turboquant.ptx",
    format,
    attributes = (turboquant_text: StringAttr, turboquant_constraints: StringAttr),
    verifier = "succ"
)]
#[op_traits(CanMaterialize, HasSideEffects)]
struct PtxOp;

/// Its text and constraints are as LLVM takes them: `=f` or `=r` for each result, and then one for each operand. That of a
/// pointer is `l` in global memory, and `s` in shared memory.
pub(crate) fn ptx(
    scope: &Scope,
    text: &str,
    constraints: &[&str],
    operands: Vec<Value>,
) -> Vec<Value> {
    let result = |constraint: &&str| match *constraint {
        "=f" => Some(f32::__expand_as_type(scope)),
        "=r" => Some(u32::__expand_as_type(scope)),
        _ => None,
    };
    let (kind, results) =
        (PtxOp::get_concrete_op_info(), constraints.iter().map_while(result).collect());
    let operation =
        PtxOp { op: Operation::new(scope.ctx_mut(), kind, results, operands, vec![], 0) };
    operation.set_attr_turboquant_text(scope.ctx(), text.to_owned().into());
    operation.set_attr_turboquant_constraints(scope.ctx(), constraints.join(",").into());
    scope.register(&operation);
    operation.results(scope.ctx())
}

/// The pointer to the first of a slice.
pub(crate) fn pointer_to<T: CubePrimitive>(scope: &Scope, slice: &NativeExpand<[T]>) -> Value {
    // SAFETY: this is the tracer's pointer to a value of the IR, which it keeps alive.
    unsafe { &*slice.__expand_as_ptr_method(scope) }.value(scope)
}

impl PtxOp {
    fn results(&self, ctx: &Context) -> Vec<Value> {
        self.op.deref(ctx).results().collect()
    }

    fn text_and_constraints(&self, ctx: &Context) -> [String; 2] {
        [self.get_attr_turboquant_text(ctx), self.get_attr_turboquant_constraints(ctx)]
            .map(|attribute| attribute.expect("`ptx` sets both").clone().into())
    }
}

#[op_interface_impl]
impl OpToCPP<Shared> for PtxOp {
    fn to_cpp(&self, ctx: &Context) -> String {
        let ([text, constraints], results) = (self.text_and_constraints(ctx), self.results(ctx));
        let (mut declared, mut taken, mut outputs) = (String::new(), String::new(), Vec::new());
        let mut constraints = constraints.split(',');
        for (result, constraint) in results.iter().zip(&mut constraints) {
            let (kind, name) =
                (if constraint == "=f" { "float" } else { "unsigned" }, result.name(ctx));
            declared += &format!("{kind} {name}_out; ");
            taken += &format!("{} = {name}_out;\n", result.fmt_left(ctx));
            outputs.push(format!("\"{constraint}\"({name}_out)"));
        }
        let input = |(operand, constraint): (Value, &str)| match constraint {
            "s" => format!("\"r\"((unsigned)__cvta_generic_to_shared({}))", operand.name(ctx)),
            _ => format!("\"{constraint}\"({})", operand.name(ctx)),
        };
        let inputs: Vec<String> =
            self.op.operands(ctx).into_iter().zip(&mut constraints).map(input).collect();
        let clobbers = if constraints.next() == Some(MEMORY) { " : \"memory\"" } else { "" };
        let (text, outputs, inputs) =
            (text.replace('$', "%"), outputs.join(", "), inputs.join(", "));
        format!("{declared}asm volatile(\"{text}\" : {outputs} : {inputs}{clobbers});\n{taken}")
    }
}

#[cfg(feature = "cuda")]
#[op_interface_impl]
impl cubecl_llvm::shared::to_llvm::ToLLVMDialect for PtxOp {
    fn rewrite(
        &self,
        ctx: &mut Context,
        rewriter: &mut DialectConversionRewriter,
        _: &OperandsInfo,
    ) -> Result<()> {
        use super::lowering::{GLOBAL_SPACE, SHARED_SPACE, in_space};
        use cubecl_llvm::shared::intrinsic::i32_ty;
        use cubecl_llvm::shared::to_llvm::{insert::insert, ty::cube_type_to_llvm};
        use pliron_llvm::op_interfaces::CastOpInterface;
        use pliron_llvm::ops::{ExtractValueOp, InlineAsmOp, PtrToIntOp};
        use pliron_llvm::types::{StructLayout, StructType, VoidType};

        let ([text, constraints], results) = (self.text_and_constraints(ctx), self.results(ctx));
        let mut operands = self.op.operands(ctx);
        for (operand, constraint) in
            operands.iter_mut().zip(constraints.split(',').skip(results.len()))
        {
            if constraint == "l" {
                *operand = in_space(ctx, rewriter, *operand, GLOBAL_SPACE);
            } else if constraint == "s" {
                let (shared, integer) =
                    (in_space(ctx, rewriter, *operand, SHARED_SPACE), i32_ty(ctx));
                let cast = PtrToIntOp::new(ctx, shared, integer);
                *operand = insert(ctx, rewriter, &cast);
            }
        }
        let fields: Vec<_> =
            results.iter().map(|result| cube_type_to_llvm(ctx, result.get_type(ctx))).collect();
        let returned: TypeHandle = match fields[..] {
            [] => VoidType::get(ctx).into(),
            [only] => only,
            _ => StructType::get_unnamed(ctx, (fields, StructLayout::Unpacked)).into(),
        };
        let call =
            InlineAsmOp::new(ctx, returned, operands, &text, &constraints.replace('s', "r"), true);
        let returned = insert(ctx, rewriter, &call);
        let mut values = vec![returned; results.len()];
        for (index, value) in values.iter_mut().enumerate().filter(|_| results.len() > 1) {
            let field = ExtractValueOp::new(ctx, returned, vec![index as u32])?;
            *value = insert(ctx, rewriter, &field);
        }
        rewriter.replace_operation_with_values(ctx, self.op, values);
        Ok(())
    }
}
