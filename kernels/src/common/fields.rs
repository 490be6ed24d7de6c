//! The bf16 that each token has beside its codes.

use super::bits::{FP8_SCALE, low_bf16};
use super::spec::{Coding, Spec};
use cubecl::prelude::*;
use turboquant_core::Field;

/// A field of token `row` of a block, in the low half.
#[cube]
pub(crate) fn field_bits(pool: &[u32], block: usize, row: usize, #[comptime] field: Field) -> u32 {
    let half = comptime!(field.first) + row * comptime!(field.stride);
    pool[block + half / 2] >> (half as u32 % 2 * 16)
}

/// The factor on a decoded key, from its token's scale word.
#[cube]
pub(crate) fn key_scale(scales: u32, #[comptime] spec: Spec) -> f32 {
    if comptime!(spec.keys.coding == Coding::Fp8) { f32::new(FP8_SCALE) } else { low_bf16(scales) }
}
