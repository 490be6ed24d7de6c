//! PolarQuant. Each pair becomes an angle and a radius, and so again each pair of radii, until 16
//! coordinates are one radius and 15 angles.

use super::bits::{Reader, Writer};
use super::nearest;
use half::bf16;
use std::f32::consts::TAU;

const GROUP: usize = 16;
/// First-level angles are uniform, and so are their levels.
const FIRST_BITS: usize = 4;
const LATER_BITS: usize = 2;

/// Lloyd-Max levels of the later angles. That between two radii of `n` normal coordinates each has a
/// density in proportion to `sin(2θ)^(n - 1)`; these are for `n` of 2, 4 and 8.
const LATER_ANGLES: [[f32; 4]; 3] = [
    [0.3098, 0.6340, 0.9368, 1.2610],
    [0.4262, 0.6744, 0.8964, 1.1446],
    [0.5242, 0.7059, 0.8649, 1.0466],
];

/// A group is its radius as bf16, and then the angles, from the last level to the first.
pub(super) fn encode(vector: &[f32], row: &mut [u8]) {
    let mut writer = Writer::new(row);
    for group in vector.as_chunks::<GROUP>().0 {
        // A binary tree in an array: node `i` has the children `2i` and `2i + 1`.
        let mut tree = [0.0; 2 * GROUP];
        tree[GROUP..].copy_from_slice(group);
        for node in (1..GROUP).rev() {
            tree[node] = tree[2 * node].hypot(tree[2 * node + 1]);
        }
        writer.put(bf16::from_f32(tree[1]).to_bits().into(), 16);
        for node in 1..GROUP {
            let angle = tree[2 * node + 1].atan2(tree[2 * node]);
            match later_angles(node) {
                Some(levels) => writer.put(nearest(levels, angle), LATER_BITS),
                None => {
                    let level = (angle / TAU * (1 << FIRST_BITS) as f32).floor() as i32;
                    writer.put(level.rem_euclid(1 << FIRST_BITS) as u32, FIRST_BITS);
                }
            }
        }
    }
}

pub(super) fn decode(row: &[u8], vector: &mut [f32]) {
    let mut reader = Reader::new(row);
    for group in vector.as_chunks_mut::<GROUP>().0 {
        let mut tree = [0.0; 2 * GROUP];
        tree[1] = bf16::from_bits(reader.take(16) as u16).to_f32();
        for node in 1..GROUP {
            let angle = match later_angles(node) {
                Some(levels) => levels[reader.take(LATER_BITS) as usize],
                None => (reader.take(FIRST_BITS) as f32 + 0.5) * TAU / (1 << FIRST_BITS) as f32,
            };
            let (sin, cos) = angle.sin_cos();
            (tree[2 * node], tree[2 * node + 1]) = (tree[node] * cos, tree[node] * sin);
        }
        group.copy_from_slice(&tree[GROUP..]);
    }
}

/// The levels of a node whose children are radii.
fn later_angles(node: usize) -> Option<&'static [f32; 4]> {
    LATER_ANGLES.iter().rev().nth(node.ilog2() as usize)
}
