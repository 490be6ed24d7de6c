//! A plane's way through the pages of its span.

use super::LANES;
use crate::common::descriptor::Descriptor;
use crate::common::tokens::block_start;
use cubecl::prelude::*;
use turboquant_core::Layout;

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
    layout: Layout,
}

#[cube]
impl PageWalk {
    pub fn new(
        descriptor: &Descriptor,
        stream: usize,
        position: u32,
        #[comptime] layout: Layout,
    ) -> PageWalk {
        let id_ahead = load_ids(descriptor, stream, position, layout);
        let block = block_start(plane_shuffle(id_ahead, 0u32) as usize, stream, layout);
        PageWalk { block, stream, id_ahead, lane: 0u32, layout }
    }

    /// Moves on to the next page, which starts at `position`.
    pub fn advance(&mut self, descriptor: &Descriptor, position: u32) {
        self.lane = (self.lane + 1) % comptime!(LANES as u32);
        if self.lane == 0 {
            self.id_ahead = load_ids(descriptor, self.stream, position, self.layout);
        }
        self.block =
            block_start(plane_shuffle(self.id_ahead, self.lane) as usize, self.stream, self.layout);
    }
}

#[cube]
fn load_ids(
    descriptor: &Descriptor,
    stream: usize,
    position: u32,
    #[comptime] layout: Layout,
) -> u32 {
    descriptor.page(
        stream,
        position as usize + UNIT_POS_X as usize * comptime!(layout.page_tokens()),
        layout,
    ) as u32
}
