//! The scales and corrections of a round's tokens, and their page's offset and direction.
//!
//! They load with the round's codes. The softmax needs them while the next round's are on their way, so they wait for it in shared
//! memory.

use super::softmax::own_tokens;
use crate::attention::blueprint::Blueprint;
use crate::common::Quad;
use crate::common::bits::{bf16_quad, high_bf16, low_bf16};
use cubecl::prelude::*;

/// `[planes, loads, lanes]`: each plane has its own copy.
pub(super) fn words(blueprint: Blueprint) -> usize {
    loads(blueprint) * blueprint.units
}

/// The first loads, which have a token to a lane.
fn kinds(blueprint: Blueprint) -> usize {
    1 + usize::from(blueprint.spec.corrections().is_some())
}

fn page_words(blueprint: Blueprint) -> usize {
    blueprint.spec.page_vectors() * blueprint.spec.layout.offset_words()
}

pub(super) fn loads(blueprint: Blueprint) -> usize {
    kinds(blueprint) + page_words(blueprint).div_ceil(blueprint.geometry.lanes())
}

#[cube]
fn start_of(#[comptime] load: usize, #[comptime] blueprint: Blueprint) -> usize {
    (UNIT_POS_Y as usize * comptime!(loads(blueprint)) + load)
        * comptime!(blueprint.geometry.lanes())
}

/// Starts loading the lane's words of the round at `first_row` of a block.
#[cube]
pub(super) fn load(
    pool: &[u32],
    block: usize,
    first_row: u32,
    own: &mut Array<u32>,
    #[comptime] blueprint: Blueprint,
) {
    let (spec, row) = (comptime!(blueprint.spec), (first_row + UNIT_POS_X) as usize);
    own[0] = pool[block + comptime!(spec.layout.scales_start()) + row];
    if comptime!(spec.corrections().is_some()) {
        own[1] = pool[block + comptime!(spec.corrections().unwrap()) + row / 2];
    }
    #[unroll]
    for pass in 0..comptime!(loads(blueprint) - kinds(blueprint)) {
        let word = comptime!(pass * blueprint.geometry.lanes()) + UNIT_POS_X as usize;
        let first = block + comptime!(spec.layout.offset_start());
        own[comptime!(kinds(blueprint) + pass)] =
            pool[first + word % comptime!(page_words(blueprint))];
    }
}

/// A `quad` of the page's offset, or of its direction if `vector` is 1.
#[cube]
pub(super) fn of_page(
    shared: &Shared<[u32]>,
    #[comptime] vector: usize,
    quad: usize,
    #[comptime] blueprint: Blueprint,
) -> Quad {
    let first = start_of(comptime!(kinds(blueprint)), blueprint)
        + comptime!(vector * blueprint.spec.layout.offset_words());
    bf16_quad(shared[first + 2 * quad], shared[first + 2 * quad + 1])
}

/// A barrier must follow, at least of the plane.
#[cube]
pub(super) fn share(
    own: &Array<u32>,
    shared: &mut Shared<[u32]>,
    #[comptime] blueprint: Blueprint,
) {
    #[unroll]
    for load in 0..own.len() {
        shared[start_of(load, blueprint) + UNIT_POS_X as usize] = own[load];
    }
}

/// Those of the tokens whose logits a lane has.
#[derive(CubeType)]
pub(super) struct Fields {
    pub rope_scales: Array<f32>,
    pub latent_scales: Array<f32>,
    pub corrections: Array<f32>,
}

#[cube]
impl Fields {
    pub fn read(shared: &Shared<[u32]>, #[comptime] blueprint: Blueprint) -> Fields {
        let tokens = comptime!(own_tokens(blueprint));
        let first = start_of(0usize, blueprint) + UNIT_POS_X as usize % 16 * tokens;
        let mut own = Fields {
            rope_scales: Array::new(tokens),
            latent_scales: Array::new(tokens),
            corrections: Array::new(tokens),
        };
        #[unroll]
        for token in 0..tokens {
            own.rope_scales[token] = low_bf16(shared[first + token]);
            own.latent_scales[token] = high_bf16(shared[first + token]);
            if comptime!(kinds(blueprint) > 1) {
                let word = shared[first + comptime!(blueprint.geometry.lanes() + token / 2 * 2)];
                own.corrections[token] =
                    if comptime!(token % 2 == 0) { low_bf16(word) } else { high_bf16(word) };
            }
        }
        own
    }
}
