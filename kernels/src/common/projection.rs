//! QJL's dense projection, which is among the constants.

use super::Quad;
use super::spec::SideSpec;
use cubecl::prelude::*;

/// A quad of one of its rows.
#[cube]
pub(crate) fn projection_quad(
    constants: &[u32],
    row: usize,
    quad: usize,
    #[comptime] side: SideSpec,
) -> Quad {
    let first = comptime!(side.projection_start) + row * comptime!(side.part.padded_dim) + 4 * quad;
    let mut entries = Quad::empty();
    #[unroll]
    for within in 0..4usize {
        entries.insert(within, f32::reinterpret(constants[first + within]));
    }
    entries
}

/// `value`, negated if bit `index` of `signs` is set.
#[cube]
pub(crate) fn signed(value: f32, signs: u32, index: usize) -> f32 {
    f32::reinterpret(u32::reinterpret(value) ^ ((signs >> index as u32) << 31))
}
