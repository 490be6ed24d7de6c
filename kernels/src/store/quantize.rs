//! One vector to its row of codes and its scale, with a unit for each of its segments.

use super::StoreBlueprint;
use crate::common::bits::{
    high_bf16, low_bf16, magnitude_bits, round_into_low_bits, round_to_bf16, to_f16_pair,
    to_fp8_bits,
};
use crate::common::projection::projection_quad;
use crate::common::rotation::{Exchange, Rotator, SEGMENT_QUADS};
use crate::common::spec::{Coding, SideSpec, Spec};
use crate::common::{Quad, is_within, opaque};
use cubecl::prelude::*;
use turboquant_core::codebook::{CELLS_PER_UNIT, ENERGY_STEPS, GRID_CELLS};
use turboquant_core::{Codec, SEGMENT, Side};

const PAIRS: usize = SEGMENT / 2;
const GRID_WORDS: usize = GRID_CELLS * GRID_CELLS / 4;

// What each unit tells the others of its vector: rows of `Quantizer::partials`.
const SQUARES: usize = 0;
const LARGEST: usize = 1;
const ENERGY: usize = 2;
const FIRST_WORD: usize = 3;
const LEAST: usize = 4;
const MOST: usize = 5;

pub(super) fn partials_per_unit(spec: Spec) -> usize {
    1 + if spec.has_centres() { MOST } else { FIRST_WORD }
}

/// What a vector has beside its codes.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Fields {
    pub scale: f32,
    pub second: f32,
}

/// The segment that a unit codes. Units without one still reach every barrier.
#[derive(CubeType, Clone, Copy)]
pub(super) struct Seat {
    pub active: bool,
    pub segment: usize,
    /// Word of the pool at which the page's block starts.
    pub block: usize,
    pub row: usize,
}

#[derive(CubeType)]
pub(super) struct Quantizer {
    exchange: Exchange,
    partials: Shared<[u32]>,
    encoders: Shared<[u32]>,
    #[cube(comptime)]
    blueprint: StoreBlueprint,
}

#[cube]
impl Quantizer {
    pub fn new(constants: &[u32], #[comptime] blueprint: StoreBlueprint) -> Quantizer {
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
            exchange: Exchange::new(units),
            partials: Shared::<[u32]>::new_slice(comptime!(partials_per_unit(spec) * units)),
            encoders,
            blueprint,
        }
    }

    /// Writes the seat's codes, and returns the vector's fields. Every unit of the cube calls it.
    ///
    /// Whatever is read after a barrier here is next written after a later one, so calls can follow
    /// each other with no barrier between.
    pub fn quantize(
        &mut self,
        channels: &mut Array<f32>,
        rotator: &Rotator,
        constants: &[u32],
        pool: &mut [u32],
        seat: &Seat,
        #[comptime] side: Side,
    ) -> Fields {
        let spec = comptime!(self.blueprint.spec.side(side));
        let units = comptime!(self.blueprint.units);
        let unit = UNIT_POS as usize;
        let bits = comptime!(spec.part.codec.code_bits());

        let mut norm = f32::new(0.0f32);
        if comptime!(spec.part.codec.is_rotated()) {
            if seat.active {
                self.share_squares(&*channels);
                rotator.start_forward(channels, &mut self.exchange);
            }
            sync_cube();
            if seat.active {
                rotator.finish_forward(channels, &self.exchange);
                norm = self.norm(seat, spec);
            }
        }
        let is_uniform = comptime!(spec.highest_level().is_some());
        let mut second = f32::new(0.0f32);
        if is_uniform {
            second = self.centre(channels, seat, spec);
        }
        let mut largest = 0u32.runtime();
        if comptime!(spec.table().is_none() || is_uniform) {
            largest = self.largest_magnitude(&*channels, seat, spec);
        }
        // That of the codecs whose scale does not depend on their codes.
        let mut scale = round_to_bf16(if is_uniform {
            f32::reinterpret(largest) / comptime!(spec.highest_level().unwrap_or(1.0))
        } else {
            norm / comptime!((spec.part.padded_dim as f32).sqrt())
        });
        // The power of two that puts the largest value in f16's top binade, as a biased exponent.
        let exponent = max(largest >> 23, 16u32) - 15;

        let mut words = Array::<u32>::new(comptime!((PAIRS * bits).div_ceil(32)));
        #[unroll]
        for word in 0..comptime!((PAIRS * bits).div_ceil(32)) {
            words[word] = 0u32;
        }
        if seat.active {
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
            #[unroll]
            for pair in 0..PAIRS {
                let x = channels[2 * pair] * gain;
                let y = channels[2 * pair + 1] * gain;
                let code = self.code(constants, x, y, &mut energy, side);
                put_code(&mut words, code, pair, bits);
                if comptime!(spec.is_qjl()) {
                    let first = comptime!(spec.table().map_or(0, |table| table.points_start));
                    let point = constants[first + code as usize];
                    channels[2 * pair] -= scale * low_bf16(point);
                    channels[2 * pair + 1] -= scale * high_bf16(point);
                }
            }
            self.partials[ENERGY * units + unit] = energy;
        }
        if comptime!(spec.is_qjl()) {
            second = self.add_signs(&*channels, &mut words, constants, seat, spec);
        }
        if seat.active {
            self.partials[FIRST_WORD * units + unit] = words[0];
        }
        sync_cube();

        if seat.active {
            self.write_codes(&words, pool, seat, spec);
            if comptime!(spec.coding == Coding::Float16) {
                scale = f32::reinterpret(select(
                    largest < 0x7f80_0000u32,
                    exponent << 23,
                    largest | 0x40_0000u32,
                ));
            } else if comptime!(keeps_norm(spec.part.codec)) {
                let mut energy = 0u32.runtime();
                #[unroll]
                for other in 0..comptime!(spec.part.segments()) {
                    energy += self.partial_of(ENERGY, seat, other);
                }
                let step = comptime!(if spec.table().is_some() { 1.0 / ENERGY_STEPS } else { 1.0 });
                scale = norm / (f32::cast_from(max(energy, 1u32)) * step).sqrt();
            }
        }
        Fields { scale, second }
    }

    fn share_squares(&mut self, channels: &Array<f32>) {
        let mut squares = f32::new(0.0f32);
        #[unroll]
        for channel in 0..SEGMENT {
            squares += channels[channel] * channels[channel];
        }
        self.partials[comptime!(SQUARES * self.blueprint.units) + UNIT_POS as usize] =
            u32::reinterpret(squares);
    }

    /// Of the vector whose squares were shared before the last barrier.
    fn norm(&self, seat: &Seat, #[comptime] spec: SideSpec) -> f32 {
        let mut squares = f32::new(0.0f32);
        #[unroll]
        for other in 0..comptime!(spec.part.segments()) {
            squares += f32::reinterpret(self.partial_of(SQUARES, seat, other));
        }
        squares.sqrt()
    }

    /// The middle of the vector's range, as it is stored. It is subtracted from all but the padding.
    fn centre(
        &mut self,
        channels: &mut Array<f32>,
        seat: &Seat,
        #[comptime] spec: SideSpec,
    ) -> f32 {
        let units = comptime!(self.blueprint.units);
        let mut least = channels[0];
        let mut most = channels[0];
        #[unroll]
        for channel in 1..SEGMENT {
            let value = select(is_real(seat, channel, spec), channels[channel], channels[0]);
            least = min(least, value);
            most = max(most, value);
        }
        self.partials[LEAST * units + UNIT_POS as usize] = u32::reinterpret(least);
        self.partials[MOST * units + UNIT_POS as usize] = u32::reinterpret(most);
        sync_cube();
        if seat.active {
            #[unroll]
            for other in 0..comptime!(spec.part.segments()) {
                least = min(least, f32::reinterpret(self.partial_of(LEAST, seat, other)));
                most = max(most, f32::reinterpret(self.partial_of(MOST, seat, other)));
            }
        }
        let centre = round_to_bf16(0.5f32 * least + 0.5f32 * most);
        #[unroll]
        for channel in 0..SEGMENT {
            channels[channel] -= select(is_real(seat, channel, spec), centre, 0.0f32);
        }
        centre
    }

    /// Puts QJL's signs in the top two bits of each code, and returns the residual's norm.
    fn add_signs(
        &mut self,
        residual: &Array<f32>,
        words: &mut Array<u32>,
        constants: &[u32],
        seat: &Seat,
        #[comptime] spec: SideSpec,
    ) -> f32 {
        let bits = comptime!(spec.part.codec.code_bits());
        sync_cube();
        self.share_squares(residual);
        self.exchange.write(residual);
        sync_cube();
        let mut norm = f32::new(0.0f32);
        if seat.active {
            norm = self.norm(seat, spec);
            let mut signs = 0u32.runtime();
            for index in 0..opaque(SEGMENT) {
                let mut sums = Quad::new(0.0f32);
                for quad in 0..comptime!(spec.quads()) {
                    let unit = UNIT_POS as usize - seat.segment + quad / SEGMENT_QUADS;
                    sums += self.exchange.quad(unit, quad % SEGMENT_QUADS)
                        * projection_quad(constants, seat.segment * SEGMENT + index, quad, spec);
                }
                signs |= select(sums.vector_sum() < 0.0f32, 1u32, 0u32) << index as u32;
            }
            #[unroll]
            for pair in 0..PAIRS {
                let both = (signs >> comptime!(2 * pair as u32)) & 3;
                put_code(words, both << comptime!(bits as u32 - 2), pair, bits);
            }
        }
        norm
    }

    /// One of the partials of `segment` of the seat's vector.
    fn partial_of(&self, #[comptime] kind: usize, seat: &Seat, segment: usize) -> u32 {
        let row = comptime!(kind * self.blueprint.units);
        self.partials[row + UNIT_POS as usize - seat.segment + segment]
    }

    fn largest_magnitude(
        &mut self,
        channels: &Array<f32>,
        seat: &Seat,
        #[comptime] spec: SideSpec,
    ) -> u32 {
        let mut largest = 0u32.runtime();
        #[unroll]
        for channel in 0..SEGMENT {
            largest = max(largest, magnitude_bits(channels[channel]));
        }
        self.partials[comptime!(LARGEST * self.blueprint.units) + UNIT_POS as usize] = largest;
        sync_cube();
        if seat.active {
            #[unroll]
            for other in 0..comptime!(spec.part.segments()) {
                largest = max(largest, self.partial_of(LARGEST, seat, other));
            }
        }
        largest
    }

    /// The code of a pair that has its gain. Adds the squared length of its point to `energy`.
    fn code(
        &self,
        constants: &[u32],
        x: f32,
        y: f32,
        energy: &mut u32,
        #[comptime] side: Side,
    ) -> u32 {
        let spec = comptime!(self.blueprint.spec.side(side));
        let coding = comptime!(spec.coding);
        if comptime!(coding == Coding::Float16) {
            to_f16_pair(x, y)
        } else if comptime!(coding == Coding::Fp8) {
            to_fp8_bits(x) | (to_fp8_bits(y) << 8)
        } else if comptime!(spec.highest_level().is_some()) {
            uniform_level(x, spec)
                | (uniform_level(y, spec) << comptime!(spec.part.codec.code_bits() as u32 / 2))
        } else if comptime!(coding == Coding::Int8) {
            let low = round_into_low_bits(x);
            let high = round_into_low_bits(y);
            // The bits above the integer's own add only multiples of 2^22 to its square.
            *energy += (low * low + high * high) & 0xffffu32;
            (low & 0xffu32) | ((high & 0xffu32) << 8)
        } else {
            // The remainders drop the cells' high bits, and keep NaN inside the grid too.
            let row = grid_cell(y);
            let word =
                (row * comptime!(GRID_CELLS as u32) + grid_cell(x)) % comptime!(GRID_WORDS as u32);
            let quarter = row / comptime!(GRID_CELLS as u32 / 4) % 4;
            let point = (self.encoder_word(constants, word, side) >> (8 * quarter)) & 0xffu32;
            let image = with_sign(with_sign(point, y), x);
            let entry = self.encoder_word(constants, comptime!(GRID_WORDS as u32) + image, side);
            *energy += entry >> 8;
            entry & 0xffu32
        }
    }

    fn encoder_word(&self, constants: &[u32], index: u32, #[comptime] side: Side) -> u32 {
        let spec = comptime!(self.blueprint.spec);
        if comptime!(self.blueprint.shared_encoder) {
            self.encoders
                [comptime!(spec.table_start(side, |table| table.encoder_words)) + index as usize]
        } else {
            let start = comptime!(spec.side(side).table().map_or(0, |table| table.encoder_start));
            constants[start + index as usize]
        }
    }

    /// At an odd width a segment ends in the middle of a word. The even segment writes that word,
    /// with the first 16 bits of the odd one after it.
    fn write_codes(
        &self,
        words: &Array<u32>,
        pool: &mut [u32],
        seat: &Seat,
        #[comptime] spec: SideSpec,
    ) {
        let part = comptime!(spec.part);
        let bits = comptime!(part.codec.code_bits());
        let whole = comptime!(PAIRS * bits / 32);
        let first = seat.block
            + comptime!(part.codes_start)
            + seat.row * comptime!(part.row_words())
            + (seat.segment * bits + 1) / 2;
        if comptime!(bits % 2 == 0) {
            #[unroll]
            for word in 0..whole {
                pool[first + word] = words[word];
            }
        } else {
            let is_even = seat.segment % 2 == 0;
            #[unroll]
            for word in 0..whole {
                let shifted = (words[word] >> 16) | (words[word + 1] << 16);
                pool[first + word] = select(is_even, words[word], shifted);
            }
            if is_even {
                let mut shared_word = words[whole];
                if seat.segment + 1 < comptime!(part.segments()) {
                    shared_word |= self.partial_of(FIRST_WORD, seat, seat.segment + 1) << 16;
                }
                pool[first + whole] = shared_word;
            }
        }
    }
}

#[cube]
fn copy_encoder(
    constants: &[u32],
    encoders: &mut Shared<[u32]>,
    #[comptime] side: Side,
    #[comptime] blueprint: StoreBlueprint,
) {
    let table = comptime!(blueprint.spec.side(side).table());
    let words = comptime!(table.map_or(0, |table| table.encoder_words));
    let source = comptime!(table.map_or(0, |table| table.encoder_start));
    let start = comptime!(blueprint.spec.table_start(side, |table| table.encoder_words));
    #[unroll(blueprint.unrolled)]
    for pass in 0..comptime!(words.div_ceil(blueprint.units)) {
        let word = pass * comptime!(blueprint.units) + UNIT_POS as usize;
        if word < words {
            encoders[start + word] = constants[source + word];
        }
    }
}

/// Whether the scale gives the decoded vector the original's norm.
fn keeps_norm(codec: Codec) -> bool {
    matches!(codec, Codec::Pairs(_) | Codec::Lloyd(_) | Codec::Int8)
}

/// Whether a channel of the seat's segment is not padding.
#[cube]
fn is_real(seat: &Seat, #[comptime] channel: usize, #[comptime] spec: SideSpec) -> bool {
    is_within(seat.segment * SEGMENT + channel, comptime!(spec.part.dim), SEGMENT)
}

/// The mask keeps NaN's bits out of the neighbouring codes.
#[cube]
fn uniform_level(steps: f32, #[comptime] spec: SideSpec) -> u32 {
    let highest = comptime!(spec.highest_level().unwrap_or(0.0));
    let level = min(max(steps + highest, 0.0f32), comptime!(2.0 * highest));
    round_into_low_bits(level) & comptime!((2.0 * highest) as u32)
}

/// `numerator / denominator`, or zero for a zero vector.
#[cube]
fn ratio(numerator: f32, denominator: f32) -> f32 {
    select(denominator > 0.0f32, numerator / denominator, 0.0f32)
}

/// The cell is in the low bits, under others that are not zero.
#[cube]
fn grid_cell(value: f32) -> u32 {
    round_into_low_bits(min(value.abs(), comptime!((GRID_CELLS - 1) as f32)))
}

/// One funnel shift.
#[cube]
fn with_sign(bits: u32, value: f32) -> u32 {
    (bits << 1) | (u32::reinterpret(value) >> 31)
}

#[cube]
fn put_code(words: &mut Array<u32>, code: u32, #[comptime] pair: usize, #[comptime] bits: usize) {
    let word = comptime!(pair * bits / 32);
    let shift = comptime!((pair * bits % 32) as u32);
    words[word] |= code << shift;
    if comptime!(shift as usize + bits > 32) {
        words[word + 1] |= code >> comptime!(32 - shift);
    }
}
