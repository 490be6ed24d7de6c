//! f32 products that keep their bits. NVIDIA's tensor cores round each f32 operand to 11, which is too
//! few where queries and keys have large means.

use burn::tensor::{DType, Device, Tensor};

/// Two terms that add up to an f32 `tensor`, of which those cores round only the small second. `None`
/// where products do not round.
pub fn f32_terms<const D: usize>(tensor: &Tensor<D>) -> Option<[Tensor<D>; 2]> {
    let device = tensor.device();
    // Those cores have bf16 too.
    let rounds = device != Device::flex() && device.supports_dtype(DType::BF16);
    (rounds && tensor.dtype() == DType::F32).then(|| {
        let high = tensor.clone().cast(DType::BF16).cast(DType::F32);
        [high.clone(), tensor.clone() - high]
    })
}

/// The dot products of f32 `[.., rows, dim]` with `[.., columns, dim]`.
pub fn f32_dots(rows: Tensor<4>, columns: Tensor<4>) -> Tensor<4> {
    let (rows, columns) = match (f32_terms(&rows), f32_terms(&columns)) {
        (Some([high, low]), Some([other_high, other_low])) => (
            Tensor::cat(vec![high.clone(), high, low], 3),
            Tensor::cat(vec![other_high, other_low, columns], 3),
        ),
        _ => (rows, columns),
    };
    rows.matmul(columns.swap_dims(2, 3))
}
