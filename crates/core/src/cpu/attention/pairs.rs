//! Products of a few query rows with pair codes, straight from the table.
//!
//! A vector holds both channels of a pair for each of [`ROWS`] rows. So a code is one load that repeats its point across
//! the vector, and one multiply-add. Nothing is decoded to memory, which pays only where many rows share it.

use super::TILE;
use crate::cpu::codec::PairCodes;
use crate::cpu::simd::ROWS;
use pulp::Simd;
use std::array::from_fn;

/// `[ROWS, 2]`.
type Lanes = [f32; 2 * ROWS];

/// Codes that fill whole bytes at any width, and whose vectors fit in registers.
const GROUP: usize = 8;

/// Whether a processor's vectors are no wider than these.
pub(super) fn suit<S: Simd>() -> bool {
    size_of::<S::f32s>() <= size_of::<Lanes>()
}

/// [`ROWS`] rows, as `[pairs, ROWS, 2]`.
#[derive(Clone)]
pub(super) struct ByPair(Vec<Group>);

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Group([Lanes; GROUP]);

macro_rules! at_its_width {
    ($codes:ident, $self:ident.$method:ident($($argument:expr),*)) => {
        match $codes.bits {
            2 => $self.$method::<S, 2>($($argument),*),
            4 => $self.$method::<S, 4>($($argument),*),
            5 => $self.$method::<S, 5>($($argument),*),
            6 => $self.$method::<S, 6>($($argument),*),
            7 => $self.$method::<S, 7>($($argument),*),
            _ => $self.$method::<S, 8>($($argument),*),
        }
    };
}

impl ByPair {
    pub fn zeros(dim: usize) -> Self {
        Self(vec![Group([[0.0; 2 * ROWS]; GROUP]); dim / 2 / GROUP])
    }

    pub fn of(rows: &[f32]) -> Self {
        let dim = rows.len() / ROWS;
        let lanes = |pair: usize| from_fn(|lane| rows[lane / 2 * dim + 2 * pair + lane % 2]);
        Self(
            (0..dim / 2 / GROUP)
                .map(|group| Group(from_fn(|pair| lanes(group * GROUP + pair))))
                .collect(),
        )
    }

    /// Adds each row, times its factor, to that of `rows`.
    pub fn add_to(&self, factors: [f32; ROWS], rows: &mut [f32]) {
        let dim = rows.len() / ROWS;
        for (pair, lanes) in self.0.iter().flat_map(|group| &group.0).enumerate() {
            for (lane, value) in lanes.iter().enumerate() {
                rows[lane / 2 * dim + 2 * pair + lane % 2] += factors[lane / 2] * value;
            }
        }
    }

    /// Each row's dot product with each of so many tokens.
    #[inline(always)]
    pub fn dots<S: Simd>(&self, simd: S, codes: PairCodes, tokens: usize) -> [[f32; TILE]; ROWS] {
        let mut halves = [[0.0; 2 * ROWS]; TILE];
        at_its_width!(codes, self.add_dots(simd, codes, &mut halves[..tokens]));
        let mut dots = [[0.0; TILE]; ROWS];
        for (token, halves) in halves.iter().enumerate() {
            for row in 0..ROWS {
                dots[row][token] = halves[2 * row] + halves[2 * row + 1];
            }
        }
        dots
    }

    /// Multiplies each row by its factor, and adds so many tokens with their weights.
    #[inline(always)]
    pub fn accumulate<S: Simd>(
        &mut self,
        simd: S,
        factors: [f32; ROWS],
        weights: &[[f32; TILE]; ROWS],
        codes: PairCodes,
        tokens: usize,
    ) {
        let mut by_token = [[0.0; 2 * ROWS]; TILE];
        for (token, lanes) in by_token.iter_mut().enumerate() {
            for row in 0..ROWS {
                [lanes[2 * row], lanes[2 * row + 1]] = [weights[row][token]; 2];
            }
        }
        let factors = bytemuck::cast(factors.map(|factor| [factor; 2]));
        at_its_width!(codes, self.add_weighted(simd, factors, codes, &by_token[..tokens]));
    }

    #[inline(always)]
    fn add_dots<S: Simd, const BITS: usize>(&self, simd: S, codes: PairCodes, sums: &mut [Lanes]) {
        for (group, &Group(queries)) in self.0.iter().enumerate() {
            for (token, sum) in sums.iter_mut().enumerate() {
                let packed = packed::<BITS>(codes, token, group);
                // One chain of multiply-adds would wait on itself.
                let mut chains = [*sum, [0.0; 2 * ROWS]];
                for pair in 0..GROUP {
                    add_product(
                        simd,
                        point::<BITS>(codes, packed, pair),
                        queries[pair],
                        &mut chains[pair % 2],
                    );
                }
                add_product(simd, chains[1], [1.0; 2 * ROWS], &mut chains[0]);
                *sum = chains[0];
            }
        }
    }

    #[inline(always)]
    fn add_weighted<S: Simd, const BITS: usize>(
        &mut self,
        simd: S,
        factors: Lanes,
        codes: PairCodes,
        weights: &[Lanes],
    ) {
        for (group, Group(sums)) in self.0.iter_mut().enumerate() {
            let mut held = [[0.0; 2 * ROWS]; GROUP];
            for pair in 0..GROUP {
                add_product(simd, sums[pair], factors, &mut held[pair]);
            }
            for (token, &weights) in weights.iter().enumerate() {
                let packed = packed::<BITS>(codes, token, group);
                for (pair, held) in held.iter_mut().enumerate() {
                    add_product(simd, point::<BITS>(codes, packed, pair), weights, held);
                }
            }
            *sums = held;
        }
    }
}

/// A group's codes, and perhaps some bytes more. The scales follow the last row, so there are always enough.
#[inline(always)]
fn packed<'a, const BITS: usize>(codes: PairCodes<'a>, token: usize, group: usize) -> &'a [u8; 8] {
    let start = token * codes.row_bytes + group * BITS;
    codes.rows[start..start + 8].try_into().expect("that is eight")
}

#[inline(always)]
fn point<const BITS: usize>(codes: PairCodes, packed: &[u8; 8], pair: usize) -> Lanes {
    let code = match BITS {
        8 => usize::from(packed[pair]),
        _ => (u64::from_le_bytes(*packed) >> (pair * BITS)) as usize % (1 << BITS),
    };
    bytemuck::cast([bytemuck::cast::<_, f64>(codes.points[code]); ROWS])
}

#[inline(always)]
fn add_product<S: Simd>(simd: S, left: Lanes, right: Lanes, sum: &mut Lanes) {
    let (left, right) = (S::as_simd_f32s(&left).0, S::as_simd_f32s(&right).0);
    for (index, sum) in S::as_mut_simd_f32s(sum).0.iter_mut().enumerate() {
        *sum = simd.mul_add_e_f32s(left[index], right[index], *sum);
    }
}
