//! The online softmax, with weights in f16.
//!
//! A weight has its value's scale in it, and so can be of any size. Each row therefore keeps two
//! bounds: a reference for its logits, and a peak for those products, which is given the size
//! [`PEAK`]. Raising them means rescaling matrices, which is slow, so they stay until a weight would
//! overflow.

use super::geometry::{Geometry, SEGMENT_OCTETS};
use super::matrix::{Operands, pack};
use super::stage::{Metadata, place_of};
use crate::attention::queries::add_dot;
use crate::attention::work::{Call, Work};
use crate::attention::{MASKED, NO_LOGIT};
use crate::common::bits::{bf16_quad, high_bf16};
use crate::common::fields::key_scale;
use crate::common::{Quad, is_within, largest_of};
use cubecl::prelude::*;
use turboquant_core::Side;

/// Weights down to 1e-7 of it are normal in f16, and up to 117 times it are finite.
const PEAK: f32 = 512.0;
const LARGEST_WEIGHT: f32 = 60_000.0;
/// How far a logit may pass the reference, which matters only if its value is tiny.
const HEADROOM: f32 = 16.0;
/// It keeps `PEAK / peak` finite.
const LEAST_PEAK: f32 = 1.0e-35;

/// A unit's share of one row.
#[derive(CubeType)]
pub(super) struct Softmax {
    row: usize,
    /// Its place among the row's units.
    slot: usize,
    /// Of the coded positions that the row sees.
    begin: u32,
    end: u32,
    /// What the query was divided by, to bring it into the range of f16.
    size: f32,
    /// The logits of the page's key offset, and of its direction.
    page_logits: Array<f32>,
    reference: f32,
    peak: f32,
    /// `PEAK / peak`.
    gain: f32,
    total: f32,
    /// Of the latest tile, which is not yet in the total.
    tile_total: f32,
    /// The same two, of the weighted centres.
    centre_total: f32,
    tile_centres: f32,
    centres: Array<f32>,
    logits: Array<f32>,
    value_scales: Array<f32>,
    exchange: Shared<[f32]>,
    offset_parts: Shared<[f32]>,
    /// The end of the latest tile in which a weight passed its bounds.
    overflow: Shared<[u32]>,
    /// What each row's sums must be multiplied by.
    pub factors: Shared<[f32]>,
    #[cube(comptime)]
    geometry: Geometry,
}

#[cube]
impl Softmax {
    /// A barrier must follow.
    pub fn new(call: &Call, work: &Work, #[comptime] geometry: Geometry) -> Softmax {
        let blueprint = comptime!(geometry.blueprint);
        let row = UNIT_POS as usize / comptime!(geometry.row_units()) % comptime!(blueprint.rows);
        let mut overflow = Shared::<[u32]>::new_slice(1usize);
        if UNIT_POS == 0 {
            overflow[0] = 0u32;
        }
        let mut page_logits = Array::<f32>::new(2usize);
        page_logits[0] = 0.0f32;
        page_logits[1] = 0.0f32;
        Softmax {
            row,
            slot: UNIT_POS as usize % comptime!(geometry.row_units()),
            begin: work.coded_start(call, row, comptime!(blueprint.spec.layout)),
            end: work.coded_end(call, row, comptime!(blueprint.spec.layout)),
            size: 1.0f32,
            page_logits,
            reference: NO_LOGIT,
            peak: LEAST_PEAK,
            gain: comptime!(PEAK / LEAST_PEAK),
            total: 0.0f32,
            tile_total: 0.0f32,
            centre_total: 0.0f32,
            tile_centres: 0.0f32,
            centres: Array::new(comptime!(2 * geometry.own_pairs())),
            logits: Array::new(comptime!(2 * geometry.own_pairs())),
            value_scales: Array::new(comptime!(2 * geometry.own_pairs())),
            exchange: Shared::<[f32]>::new_aligned_slice(comptime!(blueprint.units), 16usize),
            offset_parts: Shared::<[f32]>::new_aligned_slice(
                comptime!(2 * blueprint.rows * geometry.offset_parts()),
                16usize,
            ),
            overflow,
            factors: Shared::<[f32]>::new_slice(comptime!(blueprint.rows)),
            geometry,
        }
    }

    /// Writes the queries, as f16, where the keys will be. A barrier must follow.
    pub fn stage_queries<O: Numeric, W: Size, X: Size>(
        &mut self,
        rotated: &Shared<[Quad]>,
        tiles: &mut Operands<O, W>,
    ) {
        let geometry = comptime!(self.geometry);
        let quads = comptime!(geometry.blueprint.spec.keys.quads());
        let mut largest = Quad::new(1.0e-30f32);
        for quad in range_stepped(self.slot, quads, comptime!(geometry.row_units())) {
            largest = max(largest, rotated[self.row * quads + quad].abs());
        }
        self.size = self.over_row(largest_of(largest), false);
        if self.has_share() {
            for octet in
                range_stepped(self.slot, comptime!(quads / 2), comptime!(geometry.row_units()))
            {
                let mut words = Array::<u32>::new(4usize);
                #[unroll]
                for half in 0..2usize {
                    let quad = rotated[self.row * quads + 2 * octet + half]
                        * Quad::new(1.0f32 / self.size);
                    words[2 * half] =
                        pack(quad.extract(0usize), quad.extract(1usize), comptime!(geometry.cores));
                    words[2 * half + 1] =
                        pack(quad.extract(2usize), quad.extract(3usize), comptime!(geometry.cores));
                }
                let place = place_of(
                    octet / SEGMENT_OCTETS,
                    octet % SEGMENT_OCTETS,
                    comptime!(Side::Keys),
                    geometry,
                );
                tiles.write_octet::<X>(
                    self.row * comptime!(geometry.stride(Side::Keys)) + place,
                    &words,
                );
            }
        }
    }

    /// Starts on the logits of a new page's key offset and direction, in f32. A barrier must follow.
    pub fn share_offset(&mut self, plain: &Shared<[Quad]>, metadata: &Metadata) {
        let parts = comptime!(self.geometry.offset_parts());
        let spec = comptime!(self.geometry.blueprint.spec);
        if self.has_share() && self.slot < parts {
            #[unroll]
            for vector in 0..comptime!(spec.page_vectors()) {
                let mut dot = f32::new(0.0f32);
                #[unroll]
                for step in 0..comptime!(spec.keys.quads() / parts) {
                    // Each row starts at another quad, and so at another bank.
                    let quad =
                        ((step + self.row) * parts + self.slot) % comptime!(spec.keys.quads());
                    let word = comptime!(vector * spec.layout.offset_words()) + 2 * quad;
                    let channels = bf16_quad(metadata.offset[word], metadata.offset[word + 1]);
                    dot = add_dot(
                        dot,
                        plain[self.row * comptime!(spec.keys.quads()) + quad],
                        channels,
                    );
                }
                let at = self.first_part(vector) + self.slot;
                self.offset_parts[at] = dot;
            }
        }
    }

    /// Weighs the tile at `start` within the bounds as they are. After a barrier,
    /// [`has_overflowed`](Self::has_overflowed) tells whether that was right.
    pub fn weigh<O: Numeric, P: Size>(
        &mut self,
        call: &Call,
        scores: &Shared<[f32]>,
        metadata: &Metadata,
        start: u32,
        is_new_page: bool,
        weights: &mut Operands<O, P>,
    ) {
        let geometry = comptime!(self.geometry);
        if self.has_share() {
            self.total += self.tile_total;
            self.centre_total += self.tile_centres;
            if is_new_page {
                #[unroll]
                for vector in 0..comptime!(geometry.blueprint.spec.page_vectors()) {
                    self.page_logits[vector] = 0.0f32;
                    #[unroll]
                    for part in 0..comptime!(geometry.offset_parts()) {
                        self.page_logits[vector] +=
                            self.offset_parts[self.first_part(vector) + part];
                    }
                }
            }
            #[unroll]
            for index in 0..comptime!(2 * geometry.own_pairs()) {
                let token = 2 * self.own_pair(comptime!(index / 2)) + comptime!(index % 2);
                let position = start + token as u32;
                let scales = metadata.scales_at(position);
                let is_seen = position >= self.begin && position < self.end;
                let at = self.row * comptime!(geometry.score_stride()) + token;
                let mut score = scores[at];
                if comptime!(geometry.key_parts() == 2) {
                    score += scores[at + comptime!(geometry.blueprint.tile_tokens)];
                }
                score = score * self.size * key_scale(scales, comptime!(geometry.blueprint.spec));
                if comptime!(geometry.blueprint.spec.corrections().is_some()) {
                    score +=
                        metadata.second_at(position, comptime!(Side::Keys)) * self.page_logits[1];
                }
                self.logits[index] =
                    select(is_seen, call.capped(score + self.page_logits[0]), MASKED);
                self.value_scales[index] = select(is_seen, high_bf16(scales), 0.0f32);
                if comptime!(geometry.blueprint.spec.has_centres()) {
                    self.centres[index] = select(
                        is_seen,
                        metadata.second_at(position, comptime!(Side::Values)),
                        0.0f32,
                    );
                }
            }
            let largest = self.write_weights(weights);
            // Those who write, write the same.
            if largest > LARGEST_WEIGHT || self.largest_logit() - self.reference > HEADROOM {
                self.overflow[0] = start + comptime!(geometry.blueprint.tile_tokens as u32);
            }
        }
    }

    /// The same for every unit of the cube.
    pub fn has_overflowed(&self, start: u32) -> bool {
        self.overflow[0] > start
    }

    /// Raises the bounds to the latest tile's, weighs it again, and sets the factors. It ends with a
    /// barrier.
    pub fn raise<O: Numeric, P: Size>(&mut self, weights: &mut Operands<O, P>) {
        let own = self.largest_logit();
        let raised = max(self.reference, self.over_row(own, false));
        let factor = (self.reference - raised).exp();
        let earlier = self.peak * factor;
        let mut peak = max(earlier, LEAST_PEAK);
        #[unroll]
        for index in 0..comptime!(2 * self.geometry.own_pairs()) {
            peak = max(peak, (self.logits[index] - raised).exp() * self.value_scales[index]);
        }
        self.peak = self.over_row(peak, false);
        self.gain = PEAK / self.peak;
        self.reference = raised;
        self.total *= factor;
        self.centre_total *= factor;
        if self.has_share() {
            self.write_weights(weights);
            if self.slot == 0 {
                self.factors[self.row] = earlier / self.peak;
            }
        }
        sync_cube();
    }

    /// Stores the row's reference and total, and sets the factors that undo the gains. A barrier must
    /// follow.
    pub fn finish(&mut self, partials: &mut [f32], call: &Call, work: &Work) {
        let spec = comptime!(self.geometry.blueprint.spec);
        let own = self.total + self.tile_total;
        let total = self.over_row(own, true);
        let mut centres = self.centre_total + self.tile_centres;
        if comptime!(spec.has_centres()) {
            centres = self.over_row(centres, true);
        }
        if self.has_share() && self.slot == 0 {
            self.factors[self.row] = self.peak / PEAK;
            if work.has_row(call, self.row) {
                let stats = work.partial_start(call, self.row, spec)
                    + comptime!(spec.values.part.padded_dim);
                partials[stats] = self.reference;
                partials[stats + 1] = total;
                if comptime!(spec.has_centres()) {
                    partials[stats + 2] = centres;
                }
            }
        }
    }

    /// A cube may have more units than a tile has pairs of weights.
    fn has_share(&self) -> bool {
        let blueprint = comptime!(self.geometry.blueprint);
        is_within(
            UNIT_POS as usize,
            comptime!(blueprint.rows * self.geometry.row_units()),
            comptime!(blueprint.units),
        )
    }

    fn first_part(&self, #[comptime] vector: usize) -> usize {
        (comptime!(vector * self.geometry.blueprint.rows) + self.row)
            * comptime!(self.geometry.offset_parts())
    }

    fn own_pair(&self, #[comptime] index: usize) -> usize {
        comptime!(index * self.geometry.row_units()) + self.slot
    }

    fn largest_logit(&self) -> f32 {
        let mut largest = self.logits[0];
        #[unroll]
        for index in 1..comptime!(2 * self.geometry.own_pairs()) {
            largest = max(largest, self.logits[index]);
        }
        largest
    }

    /// Returns the largest.
    fn write_weights<O: Numeric, P: Size>(&mut self, weights: &mut Operands<O, P>) -> f32 {
        let geometry = comptime!(self.geometry);
        let mut largest = f32::new(0.0f32);
        self.tile_total = 0.0f32;
        self.tile_centres = 0.0f32;
        #[unroll]
        for pair in 0..comptime!(geometry.own_pairs()) {
            let mut scaled = Array::<f32>::new(2usize);
            #[unroll]
            for half in 0..2usize {
                let weight = (self.logits[2 * pair + half] - self.reference).exp();
                self.tile_total += weight;
                if comptime!(geometry.blueprint.spec.has_centres()) {
                    self.tile_centres += weight * self.centres[2 * pair + half];
                }
                scaled[half] = weight * self.value_scales[2 * pair + half] * self.gain;
                largest = max(largest, scaled[half]);
            }
            let word = pack(scaled[0], scaled[1], comptime!(geometry.cores));
            weights.vectors[self.row * comptime!(geometry.weight_stride()) + self.own_pair(pair)] =
                Vector::<O, P>::reinterpret(word);
        }
        largest
    }

    /// The sum or the largest of what the row's units give.
    fn over_row(&mut self, value: f32, #[comptime] is_sum: bool) -> f32 {
        let count = comptime!(self.geometry.row_units());
        self.exchange[UNIT_POS as usize] = value;
        sync_cube();
        let mut result = self.exchange[self.row * count];
        for slot in 1..count {
            let other = self.exchange[self.row * count + slot];
            result = if comptime!(is_sum) { result + other } else { max(result, other) };
        }
        sync_cube();
        result
    }
}
