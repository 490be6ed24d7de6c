//! A dense copy of one side of the cache, for inspection.

use crate::DeviceTensor;
use crate::common::bits::low_bf16;
use crate::common::decoder::{Decoder, fill_tables};
use crate::common::descriptor::{Descriptor, FIRST_TOKEN, TOKENS};
use crate::common::rotation::Exchange;
use crate::common::segments::{decode_segment, segment_run};
use crate::common::spec::Spec;
use crate::common::tokens::{balance_of, block_start, coded_end, exact_start};
use crate::common::{cube_index, element_type, whole};
use crate::inputs::CacheBuffers;
use crate::launcher::Launcher;
use crate::step::DeviceStep;
use cubecl::prelude::*;
use turboquant_core::{SEGMENT, Side};

const UNITS: usize = 64;

/// A unit decodes one segment of `output`, which is `[streams, length, dim]`, or in a refill the
/// exact tokens, which then keep no query. A sequence's tokens in it are those that end `behind` its last.
#[cube(launch_unchecked)]
fn dequantize<E: Float, N: Size>(
    codes: &[Vector<u32, N>],
    pool: &[u32],
    exact: &[E],
    constants: &[u32],
    descriptor: &Descriptor,
    lengths: &[u32],
    output: &mut [E],
    streams: usize,
    behind: usize,
    length: usize,
    #[comptime] spec: Spec,
    #[comptime] side: Side,
    #[comptime] is_refill: bool,
    #[define(E)] _element: ElemType,
) {
    let layout = comptime!(spec.layout);
    let part = comptime!(layout.side(side));
    let segments = comptime!(part.segments());
    let unit = UNIT_POS as usize;
    let segment = unit % segments;
    let vector = cube_index() * comptime!(UNITS / segments) + unit / segments;
    let stream = min(vector / length, streams - 1);
    let stored = lengths[stream] as usize;
    let tokens = descriptor.field(stream, TOKENS, layout) as usize;
    let first_token = descriptor.field(stream, FIRST_TOKEN, layout) as usize;
    let active = unit / segments < comptime!(UNITS / segments)
        && vector < streams * length
        && vector % length >= first_token
        && vector % length < first_token + tokens;
    let position = select(active, stored + vector % length - first_token - tokens - behind, 0usize);
    let row = position % comptime!(layout.page_tokens());
    let is_coded = active
        && position >= comptime!(layout.format().sink_tokens())
        && position < coded_end(stored, layout);

    let mut tables = Shared::<[u32]>::new_slice(comptime!(Decoder::shared_words(spec, 1)));
    let mut exchange = Exchange::new(UNITS);
    fill_tables(constants, &mut tables, spec, 1usize, UNITS);
    let block = block_start(descriptor.page(stream, position, layout), stream, layout);
    let (channels, second) = decode_segment(
        codes,
        pool,
        constants,
        &tables,
        &mut exchange,
        block,
        row,
        is_coded,
        spec,
        side,
    );
    // Through the exchange once more, so that the rest can be a plain loop over channels.
    exchange.write(&channels);
    let first = segment * SEGMENT;
    let exact_row = descriptor.exact_row(stream, layout);
    let slot = exact_start(exact_row, position, part, layout);
    let target = if is_refill { slot } else { vector * comptime!(part.dim) };
    let is_written = if is_refill { is_coded } else { active };
    for channel in first..select(is_written, min(first + SEGMENT, comptime!(part.dim)), first) {
        let element = if is_coded {
            let mut value = exchange.read(channel % SEGMENT);
            if comptime!(side == Side::Keys && layout.format().protects_keys()) {
                let factor = if is_refill {
                    output[target + comptime!(layout.sample_start()) + channel] = E::new(0.0f32);
                    balance_of::<E>(&*output, exact_row, channel, layout)
                } else {
                    balance_of::<E>(exact, exact_row, channel, layout)
                };
                let along = channel_at(pool, block + comptime!(layout.direction_start()), channel);
                value = value * f32::cast_from(factor) + second * along;
            }
            if comptime!(side == Side::Keys && layout.format().has_key_offsets()) {
                value += channel_at(pool, block + comptime!(layout.offset_start()), channel);
            }
            E::cast_from(value)
        } else {
            exact[slot + channel]
        };
        output[target + channel] = element;
    }
}

/// A channel of the vector of bf16 that starts at a word of the pool.
#[cube]
fn channel_at(pool: &[u32], start: usize, channel: usize) -> f32 {
    low_bf16(pool[start + channel / 2] >> (channel as u32 % 2 * 16))
}

/// With no `output`, the tokens that are coded go to their exact slots.
///
/// # Safety
/// `cache` has been checked against `step`, and `output` is contiguous and has every sequence's tokens.
pub(crate) unsafe fn launch(
    launcher: &Launcher,
    step: &DeviceStep,
    cache: &CacheBuffers,
    side: Side,
    behind: usize,
    output: Option<&DeviceTensor>,
) {
    let (layout, bytes) = (launcher.spec.layout, cache.precision.bytes());
    let (part, streams) = (layout.side(side), step.outline.records * layout.kv_heads());
    let length = output.map_or(step.extent.tokens, |output| output.dims()[2]);
    // A refill reads through its output, since wgpu would refuse one buffer as both input and output.
    let (exact, target) =
        output.map_or((&cache.pages, &cache.exact), |output| (&cache.exact, output.handle()));
    // SAFETY: a page is clamped to the sequence's, which the cache has, and every position has an exact slot.
    // Units write only channels of vectors that `output` has.
    unsafe {
        dequantize::launch_unchecked(
            &launcher.client,
            launcher.grid((streams * length).div_ceil(UNITS / part.segments())),
            CubeDim::new_1d(UNITS as u32),
            segment_run(launcher.spec, side).vector_words(),
            whole(&cache.pages, 4),
            whole(&cache.pages, 4),
            whole(exact, bytes),
            whole(&launcher.constants, 4),
            step.argument(),
            whole(&step.lengths, 4),
            whole(target, bytes),
            streams,
            behind,
            length,
            launcher.spec,
            side,
            output.is_none(),
            element_type(cache.precision),
        );
    }
}
