//! One vector to its row of codes and its scale, with a unit for each of its slices.

mod codes;
mod rotate;
mod sums;

use super::StoreBlueprint;
use super::header::Header;
use crate::common::bits::{magnitude_bits, round_to_bf16};
use crate::common::projection::projection_quad;
use crate::common::rotation::{Exchange, Rotator, quad_of};
use crate::common::spec::{Coding, SideSpec, Spec};
use crate::common::{Quad, dot, opaque};
pub(super) use codes::touch_encoders;
use codes::{copy_encoder, put_code};
use cubecl::prelude::*;
use turboquant_core::codebook::{CELLS_PER_UNIT, ENERGY_STEPS};
use turboquant_core::{Codec, Side};

// What each unit tells the others of its vector: rows of `Quantizer::partials`.
const SQUARES: usize = 0;
const LARGEST: usize = 1;
const ENERGY: usize = 2;
const FIRST_WORD: usize = 3;
const KEY_ALONG: usize = 4;
const POINTS_ALONG: usize = 5;
const LEAST: usize = 6;
const MOST: usize = 7;

pub(super) fn partials_per_unit(spec: Spec) -> usize {
    1 + match (spec.has_centres(), spec.format().protects_keys()) {
        (true, _) => MOST,
        (false, true) => POINTS_ALONG,
        (false, false) => FIRST_WORD,
    }
}

/// What a vector has beside its codes.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Fields {
    pub scale: f32,
    pub second: f32,
}

/// The slice that a unit codes. Units without one still reach every barrier.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Target {
    pub active: bool,
    pub slice: usize,
    /// Word of the pool at which the page's block starts.
    pub block: usize,
    pub row: usize,
}

#[derive(CubeType)]
pub(super) struct Quantizer {
    exchange: Exchange,
    /// The same memory.
    scratch: Shared<[Quad]>,
    partials: Shared<[u32]>,
    encoders: Shared<[u32]>,
    #[cube(comptime)]
    blueprint: StoreBlueprint,
}

#[cube]
impl Quantizer {
    pub fn new(
        constants: &[u32],
        scratch: Shared<[Quad]>,
        #[comptime] blueprint: StoreBlueprint,
    ) -> Quantizer {
        let spec = comptime!(blueprint.spec);
        let units = comptime!(blueprint.units);
        let mut encoders = Shared::<[u32]>::new_slice(comptime!(blueprint.encoder_words()));
        // The first barrier in `quantize` comes before any look-up.
        if comptime!(blueprint.shared_encoder) {
            copy_encoder(constants, &mut encoders, comptime!(Side::Keys), blueprint);
            if comptime!(spec.values.coding != spec.keys.coding) {
                copy_encoder(constants, &mut encoders, comptime!(Side::Values), blueprint);
            }
        }
        Quantizer {
            exchange: Exchange::over(scratch.clone(), units),
            scratch,
            partials: Shared::<[u32]>::new_aligned_slice(
                comptime!(partials_per_unit(spec) * units),
                16usize,
            ),
            encoders,
            blueprint,
        }
    }

    /// Writes the target's codes, and returns the vector's fields. Every unit of the cube calls it.
    ///
    /// Whatever is read after a barrier here is next written after a later one, so calls can follow
    /// each other with no barrier between.
    pub fn quantize(
        &mut self,
        channels: &mut Array<f32>,
        rotator: &Rotator,
        header: &Header,
        constants: &[u32],
        pool: &mut [u32],
        target: &Target,
        #[comptime] side: Side,
    ) -> Fields {
        let spec = comptime!(self.blueprint.spec.side(side));
        let units = comptime!(self.blueprint.units);
        let unit = UNIT_POS as usize;
        let bits = comptime!(spec.part.codec.code_bits());
        let pairs = comptime!(2 * self.blueprint.slice_quads);
        let is_protected =
            comptime!(side == Side::Keys && self.blueprint.spec.format().protects_keys());

        let mut norm = f32::new(0.0f32);
        if comptime!(spec.part.codec.is_rotated()) {
            if target.active {
                self.share_squares(&*channels);
            }
            self.rotate(channels, rotator, target);
            if target.active {
                norm = self.norm(spec);
            }
        }
        let is_uniform = comptime!(spec.highest_level().is_some());
        let mut second = f32::new(0.0f32);
        if is_uniform {
            second = self.centre(channels, target, spec);
        }
        let mut largest = 0u32.runtime();
        if comptime!(spec.table().is_none() || is_uniform) {
            largest = self.largest_magnitude(&*channels, target, spec);
        }
        // That of the codecs whose scale does not depend on their codes.
        let mut scale = round_to_bf16(if is_uniform {
            f32::reinterpret(largest) / comptime!(spec.highest_level().unwrap_or(1.0))
        } else {
            norm / comptime!((spec.part.padded_dim as f32).sqrt())
        });
        // The power of two that puts the largest value in f16's top binade, as a biased exponent.
        let exponent = max(largest >> 23, 16u32) - 15;

        let mut words = Array::<u32>::new(comptime!((pairs * bits).div_ceil(32)));
        #[unroll]
        for word in 0..comptime!((pairs * bits).div_ceil(32)) {
            words[word] = 0u32;
        }
        if target.active {
            let gain = if comptime!(spec.coding == Coding::Float16) {
                f32::reinterpret((254 - exponent) << 23)
            } else if comptime!(spec.coding == Coding::Int8) {
                ratio(127.0f32, f32::reinterpret(largest))
            } else if comptime!(spec.coding == Coding::Fp8) {
                f32::new(1.0f32)
            } else if is_uniform {
                ratio(1.0f32, scale)
            } else {
                ratio(comptime!(CELLS_PER_UNIT * (spec.part.padded_dim as f32).sqrt()), norm)
            };
            let mut energy = 0u32.runtime();
            // The dot products of the key, and of its points, with the page's direction.
            let mut key_along = f32::new(0.0f32);
            let mut points_along = f32::new(0.0f32);
            let mut quad_points = Quad::new(0.0f32);
            #[unroll]
            for pair in 0..pairs {
                let x = channels[2 * pair] * gain;
                let y = channels[2 * pair + 1] * gain;
                let code = self.code(constants, x, y, &mut energy, side);
                put_code(&mut words, code, pair, bits);
                if is_protected {
                    let (x, y) = self.point(constants, code, side);
                    quad_points.insert(comptime!(pair % 2 * 2), x);
                    quad_points.insert(comptime!(pair % 2 * 2 + 1), y);
                    if comptime!(pair % 2 == 1) {
                        let quad = comptime!(pair / 2);
                        let direction = header.direction(target.slice, quad);
                        key_along += dot(quad_of(&*channels, quad), direction);
                        points_along += dot(quad_points, direction);
                    }
                } else if comptime!(spec.is_qjl()) {
                    let (x, y) = self.point(constants, code, side);
                    channels[2 * pair] = fma(-scale, x, channels[2 * pair]);
                    channels[2 * pair + 1] = fma(-scale, y, channels[2 * pair + 1]);
                }
            }
            if is_protected {
                self.partials[KEY_ALONG * units + unit] = u32::reinterpret(key_along);
                self.partials[POINTS_ALONG * units + unit] = u32::reinterpret(points_along);
            }
            self.partials[ENERGY * units + unit] = energy;
        }
        if comptime!(spec.is_qjl()) {
            second = self.add_signs(&*channels, &mut words, constants, target, spec);
        }
        if comptime!(spec.part.codec.is_rotated()) {
            // The sign of a NaN depends on the order of operands, and so would its code.
            let is_finite = magnitude_bits(norm) < comptime!(f32::INFINITY.to_bits());
            #[unroll]
            for word in 0..words.len() {
                words[word] = select(is_finite, words[word], 0u32);
            }
        }
        if target.active {
            self.partials[FIRST_WORD * units + unit] = words[0];
        }
        sync_cube();

        if target.active {
            self.write_codes(&words, pool, target, spec);
            if comptime!(spec.coding == Coding::Float16) {
                scale = f32::reinterpret(select(
                    largest < 0x7f80_0000u32,
                    exponent << 23,
                    largest | 0x40_0000u32,
                ));
            } else if comptime!(keeps_norm(spec.part.codec)) {
                let mut energy = 0u32.runtime();
                #[unroll]
                for other in 0..comptime!(self.blueprint.slices(spec)) {
                    energy += self.partial_of(ENERGY, other);
                }
                let step = comptime!(if spec.table().is_some() { 1.0 / ENERGY_STEPS } else { 1.0 });
                scale = norm / (f32::cast_from(max(energy, 1u32)) * step).sqrt();
            }
            if is_protected {
                let kept = round_to_bf16(scale) * self.sum_of(POINTS_ALONG, spec);
                second = header.correction(self.sum_of(KEY_ALONG, spec) - kept);
            }
        }
        Fields { scale, second }
    }

    /// Puts QJL's signs in the top two bits of each code, and returns the residual's norm.
    fn add_signs(
        &mut self,
        residual: &Array<f32>,
        words: &mut Array<u32>,
        constants: &[u32],
        target: &Target,
        #[comptime] spec: SideSpec,
    ) -> f32 {
        let bits = comptime!(spec.part.codec.code_bits());
        let slice_quads = comptime!(self.blueprint.slice_quads);
        let channels = comptime!(self.blueprint.slice_channels());
        sync_cube();
        self.share_squares(residual);
        self.exchange.write(residual);
        sync_cube();
        let mut norm = f32::new(0.0f32);
        if target.active {
            norm = self.norm(spec);
            let mut signs = 0u32.runtime();
            for index in 0..opaque(channels) {
                let mut sums = Quad::new(0.0f32);
                for quad in 0..comptime!(spec.quads()) {
                    let unit = UNIT_POS as usize - target.slice + quad / slice_quads;
                    let row =
                        projection_quad(constants, target.slice * channels + index, quad, spec);
                    sums = fma(self.exchange.quad(unit, quad % slice_quads), row, sums);
                }
                signs |= select(sums.vector_sum() < 0.0f32, 1u32, 0u32) << index as u32;
            }
            #[unroll]
            for pair in 0..comptime!(channels / 2) {
                let both = (signs >> comptime!(2 * pair as u32)) & 3;
                put_code(words, both << comptime!(bits as u32 - 2), pair, bits);
            }
        }
        norm
    }
}

/// Whether the scale gives the decoded vector the original's norm.
fn keeps_norm(codec: Codec) -> bool {
    matches!(codec, Codec::Pairs(_) | Codec::Lloyd(_) | Codec::Int8)
}

/// `numerator / denominator`, or zero for a zero vector.
#[cube]
fn ratio(numerator: f32, denominator: f32) -> f32 {
    select(denominator > 0.0f32, numerator / denominator, 0.0f32)
}
