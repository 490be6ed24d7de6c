//! The sizes of the cooperative routine's buffers, and who works on what.

use crate::MatrixCores;
use crate::attention::blueprint::Blueprint;
use crate::common::codes::Run;
use crate::common::decoder::Decoder;
use turboquant_core::{Field, SEGMENT, Side};

/// An octet is eight f16: the widest store, and one row of the smallest matrix.
pub(super) const SEGMENT_OCTETS: usize = SEGMENT / 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::attention) struct Geometry {
    pub(super) blueprint: Blueprint,
    pub(super) cores: MatrixCores,
}

impl Geometry {
    pub fn new(blueprint: Blueprint) -> Self {
        Self { blueprint, cores: blueprint.cores.expect("the plan was checked") }
    }

    /// A unit decodes one segment of a token at a time.
    pub fn run(self, side: Side) -> Run {
        Run::new(self.blueprint.spec.side(side).part, SEGMENT / 2, self.blueprint.vector_words)
    }

    pub fn shared_bytes(self) -> usize {
        let Blueprint { spec, rows, units, table_copies, .. } = self.blueprint;
        let words = Decoder::shared_words(spec, table_copies)
            + 4 * self.tile_octets()
            + self.padded_rows() * self.weight_stride()
            + self.score_floats()
            + self.field_words()
            + self.page_words()
            + units
            + rows * (2 * self.offset_parts() + 1);
        // The rest is for the flag, and for aligning each buffer.
        crate::attention::queries::shared_bytes(self.blueprint) + 4 * words + 256
    }

    /// An estimate: the queries, the sums, two tiles' codes, the logits, and the addresses.
    pub fn registers(self) -> usize {
        let per_matrix = self.cores.edge.pow(2) / self.cores.plane_width;
        let codes: usize =
            Side::BOTH.map(|side| self.passes(side) * self.run(side).words()).iter().sum();
        per_matrix * (self.own_key_blocks() / 2 + self.own_value_blocks())
            + 2 * codes
            + 4 * self.own_pairs()
            + 72
    }

    pub(super) fn segments(self, side: Side) -> usize {
        self.blueprint.spec.side(side).part.segments()
    }

    /// Segments of a tile that each unit decodes.
    pub(super) fn passes(self, side: Side) -> usize {
        (self.blueprint.tile_tokens * self.segments(side)).div_ceil(self.blueprint.units)
    }

    /// Octets from one token to the next. The spare one puts neighbours in other banks.
    pub(super) fn stride(self, side: Side) -> usize {
        self.segments(side) * SEGMENT_OCTETS + 1
    }

    /// Octets of a segment that stay together in a row. The order of channels is free, and this one
    /// gives the eight units that store at once eight different banks.
    pub(super) fn kept_together(self, side: Side) -> usize {
        (8 >> self.segments(side).ilog2().min(3)).min(SEGMENT_OCTETS)
    }

    /// The octet at which a side's tile starts.
    pub(super) fn start(self, side: Side) -> usize {
        if side == Side::Keys { 0 } else { self.blueprint.tile_tokens * self.stride(Side::Keys) }
    }

    /// The queries pass through the same memory first.
    pub(super) fn tile_octets(self) -> usize {
        let tiles =
            self.start(Side::Values) + self.blueprint.tile_tokens * self.stride(Side::Values);
        tiles.max(self.padded_rows() * self.stride(Side::Keys))
    }

    /// The scale words of two tiles, and then each of their second fields.
    pub(super) fn field_words(self) -> usize {
        2 * self.blueprint.tile_tokens * (1 + self.second_fields().len())
    }

    /// Any correction, and then any centre.
    pub(super) fn second_fields(self) -> Vec<Field> {
        let spec = self.blueprint.spec;
        spec.keys.part.second.into_iter().chain(spec.values.part.second).collect()
    }

    /// Of a page's key offset and direction.
    pub(super) fn page_words(self) -> usize {
        self.blueprint.spec.page_vectors() * self.blueprint.spec.layout.offset_words()
    }

    /// In words of two weights.
    pub(super) fn weight_stride(self) -> usize {
        self.blueprint.tile_tokens / 2 + 4
    }

    pub(super) fn score_stride(self) -> usize {
        self.key_parts() * self.blueprint.tile_tokens + 8
    }

    /// Each plane's sums pass through the same memory.
    pub(super) fn score_floats(self) -> usize {
        (self.padded_rows() * self.score_stride()).max(self.planes() * self.cores.edge.pow(2))
    }

    pub fn planes(self) -> usize {
        self.blueprint.units / self.cores.plane_width
    }

    pub fn row_blocks(self) -> usize {
        self.blueprint.rows.div_ceil(self.cores.edge)
    }

    /// The rows past the plan's hold anything, which reaches no other row and is never read.
    pub(super) fn padded_rows(self) -> usize {
        self.row_blocks() * self.cores.edge
    }

    /// Planes that share a block of rows. They divide its tokens, and then its channels.
    pub(super) fn team(self) -> usize {
        self.planes() / self.row_blocks()
    }

    /// Matrices across a side's channels.
    pub(super) fn blocks(self, side: Side) -> usize {
        self.segments(side) * SEGMENT / self.cores.edge
    }

    pub(super) fn token_blocks(self) -> usize {
        self.blueprint.tile_tokens / self.cores.edge
    }

    /// With few rows and many units, two planes each take half of a key's channels. That keeps every
    /// plane busy, and halves the registers that hold the queries.
    pub fn key_parts(self) -> usize {
        let Blueprint { rows, units, tile_tokens, .. } = self.blueprint;
        if rows <= 16 && units >= 4 * tile_tokens { 2 } else { 1 }
    }

    pub(super) fn own_key_blocks(self) -> usize {
        self.blocks(Side::Keys) / self.key_parts()
    }

    pub(super) fn own_value_blocks(self) -> usize {
        self.blocks(Side::Values).div_ceil(self.team())
    }

    /// Units that share a row's softmax.
    pub(super) fn row_units(self) -> usize {
        (self.blueprint.units / self.blueprint.rows).min(self.blueprint.tile_tokens / 2)
    }

    /// Pairs of tokens that each of them weighs.
    pub(super) fn own_pairs(self) -> usize {
        self.blueprint.tile_tokens / 2 / self.row_units()
    }

    /// Those of them that multiply the row by a page's key offset and direction.
    pub(super) fn offset_parts(self) -> usize {
        self.row_units().min(8)
    }
}
