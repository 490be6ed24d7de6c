//! A plane's way through the pages of its span.

use super::lanes::{shuffle, uniform};
use crate::attention::blueprint::Blueprint;
use crate::common::descriptor::Descriptor;
use crate::common::tokens::block_start;
use cubecl::prelude::*;

/// Each lane holds the id of one of the pages ahead, so a new page costs a shuffle and not a load.
#[derive(CubeType)]
pub(super) struct PageWalk {
    /// Word of the pool at which the current page's block starts.
    pub block: usize,
    stream: usize,
    id_ahead: u32,
    /// The lane that holds the current page's id.
    lane: u32,
    #[cube(comptime)]
    blueprint: Blueprint,
}

#[cube]
impl PageWalk {
    pub fn new(
        descriptor: &Descriptor,
        stream: usize,
        position: u32,
        #[comptime] blueprint: Blueprint,
    ) -> PageWalk {
        let id_ahead = load_ids(descriptor, stream, position, blueprint);
        let block = block_of(id_ahead, 0u32, stream, blueprint);
        PageWalk { block, stream, id_ahead, lane: 0u32, blueprint }
    }

    /// Moves on to the next page, which starts at `position`.
    pub fn advance(&mut self, descriptor: &Descriptor, position: u32) {
        self.lane = (self.lane + 1) % comptime!(self.blueprint.geometry.lanes() as u32);
        if self.lane == 0 {
            self.id_ahead = load_ids(descriptor, self.stream, position, self.blueprint);
        }
        self.block = block_of(self.id_ahead, self.lane, self.stream, self.blueprint);
    }
}

#[cube]
fn load_ids(
    descriptor: &Descriptor,
    stream: usize,
    position: u32,
    #[comptime] blueprint: Blueprint,
) -> u32 {
    let layout = comptime!(blueprint.spec.layout);
    descriptor.page(
        stream,
        position as usize + UNIT_POS_X as usize * comptime!(layout.page_tokens()),
        layout,
    ) as u32
}

#[cube]
fn block_of(ids: u32, lane: u32, stream: usize, #[comptime] blueprint: Blueprint) -> usize {
    let geometry = comptime!(blueprint.geometry);
    let id = uniform(shuffle::<u32>(ids, lane, geometry), geometry);
    block_start(id as usize, stream, comptime!(blueprint.spec.layout))
}
