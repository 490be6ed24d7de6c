//! A cell's queries, keys and values.

use super::{Cell, Data, InvalidInput, require};
use std::ops::Range;
use std::path::Path;
use turboquant_core::{Precision, Side};
use turboquant_verify::{HostTensor, tensor_file};

/// Tokens from one peak to the next. It is prime, so peaks fall everywhere in a tile.
const PERIOD: usize = 509;
/// Periods in a ring of random tokens.
const PERIODS: usize = 17;
/// A peak's logit, above others that are standard normal.
const PEAK: f32 = 24.0;

/// The keys and values of every stream are stretches of one ring of tokens.
pub(crate) struct Source {
    ring: HostTensor,
    /// `[sequences, heads, queries, dim]`.
    pub queries: HostTensor,
    /// In tokens, as are the next two.
    pub sequence_stride: usize,
    pub head_stride: usize,
    side_stride: usize,
    /// Those of a token that a key has, and a value. With a latent they are apart.
    pub channels: [Range<usize>; 2],
}

impl Source {
    pub fn new(cell: &Cell, precision: Precision) -> Result<Self, InvalidInput> {
        let source = match &cell.data {
            Data::File(path) => Self::read(cell, path)?,
            Data::Random | Data::Peaked => Self::random(cell),
        };
        Ok(Self {
            ring: source.ring.rounded(precision),
            queries: source.queries.rounded(precision),
            ..source
        })
    }

    fn random(cell: &Cell) -> Self {
        let (heads, sequences) = (cell.heads, cell.batch.sequences());
        let mut ring = HostTensor::normal([1, 1, PERIODS * PERIOD, heads.query_dim()], 1);
        let mut queries =
            HostTensor::normal([sequences, heads.query, cell.queries, heads.query_dim()], 2);
        if cell.data == Data::Peaked {
            let key = |token: usize| if token.is_multiple_of(PERIOD) { PEAK } else { 0.0 };
            ring = ring
                .map(|[.., token, channel], value| if channel == 0 { key(token) } else { value });
            queries = queries
                .map(|[.., channel], value| if channel == 0 { 1.0 / cell.scale() } else { value });
        }
        // Streams overlap, except in what a timed call reads.
        let head_stride = cell.appended().max(1).next_multiple_of(PERIOD);
        let sequence_stride = heads.kv * head_stride;
        Self {
            ring,
            queries,
            sequence_stride,
            head_stride,
            side_stride: sequences * sequence_stride,
            channels: [heads.latent..heads.query_dim(), 0..heads.value_dim()],
        }
    }

    fn read(cell: &Cell, path: &Path) -> Result<Self, InvalidInput> {
        let [queries, keys, values] = tensor_file::read(path, ["q", "k", "v"])
            .map_err(InvalidInput::because)?
            .map(|stored| stored.tensor);
        let (heads, context) = (cell.heads, cell.workload().context);
        let ([_, query_heads, query_tokens, query_dim], length) = (queries.dims(), keys.dims()[2]);
        require!(
            [keys.dims(), values.dims()] == [[1, heads.kv, length, heads.dim]; 2]
                && [query_heads, query_dim] == [heads.query, heads.dim]
                && heads.latent == 0,
            "{}: expected heads {heads}, got q {:?}, k {:?} and v {:?}",
            path.display(),
            queries.dims(),
            keys.dims(),
            values.dims()
        );
        // The file's queries are those of its last tokens.
        let first_query = (context - cell.queries + query_tokens)
            .checked_sub(length)
            .filter(|_| context <= length);
        let Some(first) = first_query else {
            return Err(InvalidInput::because(format!(
                "{}: its {length} tokens and last {query_tokens} queries do not cover `{cell}`",
                path.display()
            )));
        };
        let sequences = cell.batch.sequences();
        let queries = queries.tokens(first..first + cell.queries).data().repeat(sequences);
        Ok(Self {
            ring: HostTensor::new(
                [1, 1, 2 * heads.kv * length, heads.dim],
                [keys.data(), values.data()].concat(),
            ),
            queries: HostTensor::new([sequences, heads.query, cell.queries, heads.dim], queries),
            sequence_stride: 0,
            head_stride: length,
            side_stride: heads.kv * length,
            channels: [0..heads.dim, 0..heads.dim],
        })
    }

    /// The token at which a stream's side starts, with the ring unrolled.
    pub fn start(&self, side: Side, sequence: usize, head: usize) -> usize {
        side as usize * self.side_stride + sequence * self.sequence_stride + head * self.head_stride
    }

    pub fn token(&self, side: Side, index: usize) -> &[f32] {
        &self.ring.vector(0, 0, index % self.ring.dims()[2])[self.channels[side as usize].clone()]
    }

    /// The bytes of the first `tokens`.
    pub fn unrolled(&self, tokens: usize, precision: Precision) -> Vec<u8> {
        let [_, _, ring_tokens, dim] = self.ring.dims();
        let mut bytes = precision.to_bytes(self.ring.data()).repeat(tokens.div_ceil(ring_tokens));
        bytes.truncate(tokens * dim * precision.bytes());
        bytes
    }
}
