//! KIVI: even levels over a range, which is a word of two f16, its minimum and its step.
//!
//! A key's channels each have a range in their page's header. A value's row starts with one for each 32
//! channels.

use super::bits::{Reader, Writer};
use super::gain;
use crate::{SEGMENT, ScalarWidth};
use half::f16;

fn range(width: ScalarWidth, values: impl Iterator<Item = f32> + Clone) -> u32 {
    let least = values.clone().fold(f32::MAX, f32::min);
    let step = (values.fold(f32::MIN, f32::max) - least) / ((1 << width.bits()) - 1) as f32;
    bytemuck::cast([least, step].map(f16::from_f32))
}

fn open(range: u32) -> [f32; 2] {
    bytemuck::cast::<u32, [f16; 2]>(range).map(f16::to_f32)
}

/// `channel` gives a channel's values over the page.
pub(in crate::cpu) fn write_channel_ranges<I: Iterator<Item = f32> + Clone>(
    width: ScalarWidth,
    channel: impl Fn(usize) -> I,
    header: &mut [u32],
) {
    header.iter_mut().enumerate().for_each(|(index, word)| *word = range(width, channel(index)));
}

/// `header` is empty for a value.
pub(super) fn encode(width: ScalarWidth, header: &[u32], vector: &[f32], row: &mut [u8]) {
    let mut writer = Writer::new(row);
    let groups = vector.chunks(SEGMENT).filter(|_| header.is_empty());
    let own: Vec<u32> = groups.map(|group| range(width, group.iter().copied())).collect();
    own.iter()
        .flat_map(|range| [range & 0xffff, range >> 16])
        .for_each(|half| writer.put(half, 16));
    for (channel, value) in vector.iter().enumerate() {
        let [least, step] =
            open(header.get(channel).copied().unwrap_or_else(|| own[channel / SEGMENT]));
        let level = ((value - least) * gain(1.0, step)).round_ties_even() as u32;
        writer.put(level.min((1 << width.bits()) - 1), width.bits());
    }
}

pub(super) fn decode(width: ScalarWidth, header: &[u32], row: &[u8], vector: &mut [f32]) {
    let mut reader = Reader::new(row);
    let groups = if header.is_empty() { vector.len() / SEGMENT } else { 0 };
    let own: Vec<u32> = (0..groups).map(|_| reader.take(16) | reader.take(16) << 16).collect();
    for (channel, value) in vector.iter_mut().enumerate() {
        let [least, step] =
            open(header.get(channel).copied().unwrap_or_else(|| own[channel / SEGMENT]));
        *value = least + step * reader.take(width.bits()) as f32;
    }
}
