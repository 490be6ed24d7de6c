//! The frozen tables of 2-D points, and the look-up that finds a pair's nearest one.

mod frozen;

use crate::{Codec, PairWidth, ScalarWidth};
use half::bf16;
use std::sync::OnceLock;

/// Cells along each axis of the encoder's grid.
pub const GRID_CELLS: usize = 128;
/// Cells per standard deviation. Snapping to them adds `1 / (12 × 32²)` to the squared error, which
/// is 1% of it at 4 bits.
pub const CELLS_PER_UNIT: f32 = 32.0;
/// An entry counts its point's squared length in steps of `1 / ENERGY_STEPS`. Integer sums do not
/// depend on their order, so a vector's scale does not depend on how the work was split.
pub const ENERGY_STEPS: f32 = 65536.0;

/// The positive Lloyd-Max levels of the standard normal, at 0 to 4 bits (Max, 1960).
const LLOYD_MAX: [&[f32]; 5] = [
    &[],
    &[0.7979],
    &[0.4528, 1.5104],
    &[0.2451, 0.7560, 1.3439, 2.1519],
    &[0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326],
];

/// All levels of the Lloyd-Max quantizer of 0 to 4 bits, in order and rounded to bf16.
pub fn lloyd_max_levels(bits: usize) -> Vec<f32> {
    let positive = LLOYD_MAX[bits].iter().map(|&level| bf16::from_f32(level).to_f32());
    let zero = (bits == 0).then_some(0.0);
    positive.clone().rev().map(|level| -level).chain(zero).chain(positive).collect()
}

/// One codec's table, with the encoder's look-ups.
///
/// A table is symmetric in both signs. So a grid over the first quadrant gives the nearest point up
/// to its signs, and a second look-up with the signs gives the code.
#[derive(Debug)]
pub struct Codebook {
    words: Vec<u32>,
    points: Box<[[f32; 2]; 256]>,
    grid: Vec<u8>,
    entries: Vec<u32>,
}

impl Codebook {
    /// The table of `width`.
    pub fn of(width: PairWidth) -> &'static Self {
        static CODEBOOKS: [OnceLock<Codebook>; PairWidth::ALL.len()] =
            [const { OnceLock::new() }; _];
        CODEBOOKS[width as usize].get_or_init(|| {
            Self::new(match width {
                PairWidth::Two => &frozen::POINTS_16,
                PairWidth::TwoAndHalf => &frozen::POINTS_32,
                PairWidth::Three => &frozen::POINTS_64,
                PairWidth::ThreeAndHalf => &frozen::POINTS_128,
                PairWidth::Four => &frozen::POINTS_256,
            })
        })
    }

    /// The table of a codec that has one. A QJL code has two signs above its index in it.
    pub fn of_codec(codec: Codec) -> Option<&'static Self> {
        static LLOYD: [OnceLock<Codebook>; LLOYD_MAX.len()] = [const { OnceLock::new() }; _];
        static UNIFORM: [OnceLock<Codebook>; ScalarWidth::ALL.len()] =
            [const { OnceLock::new() }; _];
        let lloyd = |bits: usize| LLOYD[bits].get_or_init(|| Self::square(&lloyd_max_levels(bits)));
        Some(match codec {
            Codec::Pairs(width) => Self::of(width),
            Codec::Lloyd(width) | Codec::Mse(width) => lloyd(width.bits()),
            Codec::Qjl(width) => lloyd(width.bits() - 1),
            Codec::Uniform(width) => UNIFORM[width as usize].get_or_init(|| {
                let level = |index| index as f32 - highest_uniform_level(width);
                Self::square(&(0..1 << width.bits()).map(level).collect::<Vec<_>>())
            }),
            _ => return None,
        })
    }

    /// A scalar quantizer, as the table of all pairs of its levels. The low bits of a code are x's.
    fn square(levels: &[f32]) -> Self {
        let row = |y: &f32| {
            let high = y.to_bits();
            levels.iter().map(move |x| x.to_bits() >> 16 | high)
        };
        Self::new(&levels.iter().flat_map(row).collect::<Vec<_>>())
    }

    fn new(words: &[u32]) -> Self {
        let mut points = Box::new([[0.0; 2]; 256]);
        for (point, &word) in points.iter_mut().zip(words) {
            *point = unpack_bf16(word);
        }
        let table = &points[..words.len()];
        let quadrant: Vec<[f32; 2]> =
            table.iter().copied().filter(|[x, y]| *x >= 0.0 && *y >= 0.0).collect();

        let nearest = |cell: usize| {
            let centre = [cell % GRID_CELLS, cell / GRID_CELLS].map(|i| i as f32 / CELLS_PER_UNIT);
            let distance = |&index: &usize| {
                let [x, y] = quadrant[index];
                (x - centre[0]).powi(2) + (y - centre[1]).powi(2)
            };
            let nearest = (0..quadrant.len()).min_by(|a, b| distance(a).total_cmp(&distance(b)));
            nearest.expect("the quadrant has points") as u8
        };
        let grid = (0..GRID_CELLS * GRID_CELLS).map(nearest).collect();

        let entry = |[x, y]: [f32; 2]| {
            let code = table.iter().position(|point| *point == [x, y]);
            let energy = ((x * x + y * y) * ENERGY_STEPS).round() as u32;
            energy << 8 | code.expect("the table is symmetric") as u32
        };
        let images = |&[x, y]: &[f32; 2]| [[x, y], [-x, y], [x, -y], [-x, -y]].map(entry);
        let entries = quadrant.iter().flat_map(images).collect();
        Self { words: words.to_vec(), points, grid, entries }
    }

    /// The point of each code: two bf16, with x in the low half.
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    /// The point of each code, and zeros after the last, so that any byte is an index.
    pub fn points(&self) -> &[[f32; 2]; 256] {
        &self.points
    }

    /// `[GRID_CELLS, GRID_CELLS]` by `|y|`, then `|x|`: the first quadrant's nearest point.
    pub fn grid(&self) -> &[u8] {
        &self.grid
    }

    /// `[quadrant point, y < 0, x < 0]`: the code in the low byte, and the energy above it.
    pub fn entries(&self) -> &[u32] {
        &self.entries
    }

    /// The entry for a pair given in grid cells.
    #[inline]
    pub fn entry(&self, x: f32, y: f32) -> u32 {
        // Adding 2^23 leaves the nearest integer in the low bits.
        let cell = |value: f32| {
            (value.abs().min((GRID_CELLS - 1) as f32) + 8_388_608.0).to_bits() as usize % GRID_CELLS
        };
        let point = usize::from(self.grid[cell(y) * GRID_CELLS + cell(x)]);
        let signs = 2 * usize::from(y.is_sign_negative()) + usize::from(x.is_sign_negative());
        self.entries[4 * point + signs]
    }
}

/// Uniform levels are whole steps apart, and lie evenly around zero.
pub fn highest_uniform_level(width: ScalarWidth) -> f32 {
    ((1 << width.bits()) - 1) as f32 / 2.0
}

/// The two bf16 of a word, low half first.
#[inline]
pub(crate) fn unpack_bf16(word: u32) -> [f32; 2] {
    [f32::from_bits(word << 16), f32::from_bits(word & 0xffff_0000)]
}
