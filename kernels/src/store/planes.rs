//! The second fields that have planes of their own. Two tokens share each word of one, so a page's are
//! gathered in shared memory, and then each word is written by one unit.

use crate::common::spec::Spec;
use cubecl::prelude::*;

fn has_planes(spec: Spec) -> bool {
    spec.keys.plane().or(spec.values.plane()).is_some()
}

pub(super) fn shared_words(spec: Spec) -> usize {
    if has_planes(spec) { spec.layout.page_tokens() } else { 1 }
}

#[derive(CubeType)]
pub(super) struct Planes {
    /// By row: the key's field in the low half, and the value's in the high.
    fields: Shared<[u32]>,
    #[cube(comptime)]
    spec: Spec,
}

#[cube]
impl Planes {
    pub fn new(#[comptime] spec: Spec) -> Planes {
        Planes { fields: Shared::<[u32]>::new_slice(comptime!(shared_words(spec))), spec }
    }

    pub fn set(&mut self, row: usize, fields: u32) {
        if comptime!(has_planes(self.spec)) {
            self.fields[row] = fields;
        }
    }

    /// Stores those of the rows from `start` up to `stop`. Every unit of the cube calls it.
    pub fn write(&self, pool: &mut [u32], block: usize, start: usize, stop: usize) {
        if comptime!(has_planes(self.spec)) {
            sync_cube();
            #[unroll]
            for side in 0..2usize {
                let plane = comptime!([self.spec.keys, self.spec.values][side].plane());
                if comptime!(plane.is_some()) {
                    let first = block + comptime!(plane.unwrap_or(0));
                    for word in range_stepped(
                        start / 2 + UNIT_POS as usize,
                        (stop + 1) / 2,
                        CUBE_DIM as usize,
                    ) {
                        let mut both = pool[first + word];
                        #[unroll]
                        for half in 0..2usize {
                            let row = 2 * word + half;
                            if row >= start && row < stop {
                                let field =
                                    (self.fields[row] >> comptime!(16 * side as u32)) & 0xffffu32;
                                both = (both & comptime!(0xffff_0000u32 >> (16 * half)))
                                    | (field << comptime!(16 * half as u32));
                            }
                        }
                        pool[first + word] = both;
                    }
                }
            }
        }
    }
}
