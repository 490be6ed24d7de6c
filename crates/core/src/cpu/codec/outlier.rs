//! The TurboQuant paper's split of a vector into its large channels and the rest.

use super::bits::{Reader, Writer};
use super::{gain, nearest, norm};
use crate::codebook::lloyd_max_levels;
use crate::{Matrix, SEGMENT, ScalarWidth, Side};
use half::bf16;

/// One channel in this many is an outlier.
const SHARE: usize = 4;

#[derive(Debug)]
struct Group {
    is_marked: bool,
    rotation: Matrix,
    bits: usize,
    levels: Vec<f32>,
}

/// A row has, for the outliers and then for the rest, a bf16 scale and the codes.
#[derive(Debug)]
pub(super) struct Outliers([Group; 2]);

/// Sets the bit in `mask` of each of the channels that have the most energy.
pub(in crate::cpu) fn mark_largest(energies: &[f32], mask: &mut [u32]) {
    let mut channels: Vec<usize> = (0..energies.len()).collect();
    channels.sort_by(|&a, &b| energies[b].total_cmp(&energies[a]));
    mask.fill(0);
    for channel in &channels[..energies.len() / SHARE] {
        mask[channel / SEGMENT] |= 1 << (channel % SEGMENT);
    }
}

impl Group {
    fn channels(&self, mask: &[u32], dim: usize) -> impl Iterator<Item = usize> {
        (0..dim).filter(|channel| {
            (mask[channel / SEGMENT] >> (channel % SEGMENT) & 1 == 1) == self.is_marked
        })
    }
}

impl Outliers {
    pub fn new(seed: u64, side: Side, dim: usize, width: ScalarWidth) -> Self {
        let group = |is_marked, size, bits| Group {
            is_marked,
            rotation: Matrix::rotation(seed, side, size),
            bits,
            levels: lloyd_max_levels(bits),
        };
        Self([
            group(true, dim / SHARE, width.bits()),
            group(false, dim - dim / SHARE, width.bits() - 1),
        ])
    }

    pub fn encode(&self, mask: &[u32], vector: &[f32], row: &mut [u8]) {
        let mut writer = Writer::new(row);
        for group in &self.0 {
            let own: Vec<f32> = group.channels(mask, vector.len()).map(|at| vector[at]).collect();
            let scale = norm(&own) / (group.rotation.size() as f32).sqrt();
            writer.put(bf16::from_f32(scale).to_bits().into(), 16);
            for value in group.rotation.times(&own) {
                writer.put(nearest(&group.levels, value * gain(1.0, scale)), group.bits);
            }
        }
    }

    pub fn decode(&self, mask: &[u32], row: &[u8], vector: &mut [f32]) {
        let mut reader = Reader::new(row);
        for group in &self.0 {
            let scale = bf16::from_bits(reader.take(16) as u16).to_f32();
            let mut own = vec![0.0; group.rotation.size()];
            let rotated =
                (0..own.len()).map(|_| scale * group.levels[reader.take(group.bits) as usize]);
            group.rotation.add_transposed(rotated, &mut own);
            for (channel, value) in group.channels(mask, vector.len()).zip(own) {
                vector[channel] = value;
            }
        }
    }
}
