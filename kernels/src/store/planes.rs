//! The second fields that have planes of their own. Two tokens share each word of one, so a page's are
//! gathered in shared memory, and then each word is written by one unit.

use crate::common::spec::Spec;
use cubecl::prelude::*;

fn has_planes(spec: Spec) -> bool {
    spec.keys.plane().or(spec.values.plane()).is_some()
}

fn plane_of(spec: Spec, side: usize) -> Option<usize> {
    [spec.keys, spec.values][side].plane()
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

    /// Fetches the fields of the row that shares a word with `start`, if that comes before it.
    pub fn open(&mut self, pool: &[u32], block: usize, start: usize) {
        if comptime!(has_planes(self.spec)) {
            if start % 2 == 1 && UNIT_POS == CUBE_DIM - 1 {
                let mut fields = 0u32.runtime();
                #[unroll]
                for side in 0..2usize {
                    let plane = comptime!(plane_of(self.spec, side));
                    if comptime!(plane.is_some()) {
                        let word = pool[block + comptime!(plane.unwrap_or(0)) + start / 2];
                        fields |= (word & 0xffffu32) << comptime!(16 * side as u32);
                    }
                }
                self.fields[start - 1] = fields;
            }
        }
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
                let plane = comptime!(plane_of(self.spec, side));
                if comptime!(plane.is_some()) {
                    let first = block + comptime!(plane.unwrap_or(0));
                    for word in range_stepped(
                        start / 2 + UNIT_POS as usize,
                        (stop + 1) / 2,
                        CUBE_DIM as usize,
                    ) {
                        let shift = comptime!(16 * side as u32);
                        let low = (self.fields[2 * word] >> shift) & 0xffffu32;
                        let high =
                            select(2 * word + 1 < stop, self.fields[2 * word + 1] >> shift, 0u32);
                        pool[first + word] = low | (high << 16);
                    }
                }
            }
        }
    }
}
