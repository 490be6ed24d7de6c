//! Comparing a call with the oracle, on the first and last rows of the first and last streams.

use super::source::Source;
use super::{Cell, TrialError, Work};
use std::ops::Range;
use turboquant_core::{HeadShape, Layout, QueryShape, Side};
use turboquant_verify::{
    HostTensor, Mismatch, Oracle, StoredHead, Tolerance, compare_directions, compare_vectors,
};

const SAMPLED_TOKENS: usize = 64;
/// A code of one bit keeps 0.6 or more, and pages that are empty or hold other tokens have about 0.
const LEAST_COSINE: f64 = 0.4;

struct Row {
    sequence: usize,
    head: usize,
    token: usize,
    output: Vec<f64>,
}

pub(crate) struct Expected {
    rows: Vec<Row>,
    /// The most weight that sparse values may drop.
    dropped: f64,
}

/// What one head of one sequence has stored.
pub(crate) struct Stream {
    /// Its blocks, in order.
    pub pages: Vec<u32>,
    pub exact: Vec<f32>,
}

/// The elements of the exact tokens that are a stream's.
pub(crate) fn exact_row(layout: &Layout, sequence: usize, head: usize) -> Range<usize> {
    let (stream, elements) =
        (sequence * layout.kv_heads() + head, layout.exact_elements_per_head());
    stream * elements..(stream + 1) * elements
}

/// The sequence and KV head of each stream that is checked.
pub(crate) fn checked_streams(cell: &Cell) -> [[usize; 2]; 2] {
    [[0, 0], [cell.batch.sequences() - 1, cell.heads.kv - 1]]
}

/// The oracle attends over what the device stored, so on empty pages it would agree with a device that did nothing.
fn check_filled<'a>(
    stored: &StoredHead,
    length: usize,
    original: impl Fn(Side, usize) -> &'a [f32],
) -> Result<(), Mismatch> {
    let positions =
        (0..SAMPLED_TOKENS).map(|index| (2 * index + 1) * length / (2 * SAMPLED_TOKENS));
    for side in Side::BOTH {
        let read: Vec<f64> =
            positions.clone().flat_map(|at| stored.vector(side, at, length)).collect();
        let given: Vec<f32> =
            positions.clone().flat_map(|at| original(side, at)).copied().collect();
        compare_directions(&read, &given, LEAST_COSINE)
            .map_err(|mismatch| mismatch.at(format_args!("the stored {side:?}")))?;
    }
    Ok(())
}

impl Expected {
    /// Checks what a store wrote, too. `stream` reads a sequence's head.
    pub fn new(
        cell: &Cell,
        source: &Source,
        scale: f32,
        stream: impl Fn(usize, usize) -> Result<Stream, TrialError>,
    ) -> Result<Self, TrialError> {
        let workload = cell.workload();
        let lengths: Vec<usize> = cell.lengths_after().collect();
        let oracle = Oracle::new(cell.format, HeadShape { kv_heads: 1, ..cell.layout()?.shape() });
        let pages: Vec<u32> = (0..cell.layout()?.pages_for(workload.context) as u32).collect();
        let mut rows = Vec::new();
        for [sequence, kv_head] in checked_streams(cell) {
            let original = move |side, position| {
                source.token(side, source.start(side, sequence, kv_head) + position)
            };
            let stream = stream(sequence, kv_head)?;
            let stored = oracle.read_head(
                &stream.pages,
                &pages,
                &stream.exact,
                0,
                lengths[sequence],
                original,
            );
            if cell.work == Work::Store {
                stored.check_stored(|_| None).map_err(TrialError::Wrong)?;
                continue;
            }
            check_filled(&stored, lengths[sequence], original).map_err(TrialError::Wrong)?;
            let shape = QueryShape { tokens: cell.tokens_of(sequence), ..workload.queries };
            for row in [0, shape.rows() - 1] {
                let (head, token) = (kv_head * shape.group + row % shape.group, row / shape.group);
                let query = source.queries.vector(sequence, head, token);
                let output = if cell.work == Work::Tree {
                    let before = lengths[sequence] - cell.queries;
                    stored.attend_draft(query, cell.layout()?, before, &cell.mask(), token, scale)
                } else {
                    stored.attend(query, shape.visible(token, lengths[sequence]), scale)
                };
                rows.push(Row { sequence, head, token, output });
            }
        }
        let threshold = cell.sparse().map_or(0.0, |sparse| f64::from(sparse.threshold()));
        Ok(Self { rows, dropped: threshold * workload.context as f64 })
    }

    /// The largest relative error of `output`, if it is in bounds.
    pub fn compare(&self, output: &HostTensor, tolerance: Tolerance) -> Result<f64, TrialError> {
        self.rows.iter().try_fold(0f64, |worst, Row { sequence, head, token, output: expected }| {
            let given = output.vector(*sequence, *head, *token);
            let error = compare_vectors(given, expected, tolerance.bound().max(self.dropped))
                .map_err(|mismatch| {
                    TrialError::Wrong(
                        mismatch
                            .at(format_args!("sequence {sequence}, head {head}, token {token}")),
                    )
                })?;
            Ok(worst.max(error))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trial::CpuFixture;
    use turboquant_core::Precision;

    fn decode(format: &str) -> Cell {
        let cell = Cell::new(Work::Decode, "2x600".parse().unwrap());
        Cell { heads: "4/2x64".parse().unwrap(), format: format.parse().unwrap(), ..cell }
    }

    #[test]
    fn a_decode_over_empty_pages_is_wrong() {
        for format in ["vllm-4bit", "turbo4", "paper-qjl4", "k4v4", "k16v16"] {
            let cell = decode(format);
            let (layout, source) =
                (cell.layout().unwrap(), Source::new(&cell, Precision::F32).unwrap());
            let empty = |_, _| {
                Ok(Stream {
                    pages: vec![0; layout.pages_for(600) * layout.block_words()],
                    exact: vec![0.0; layout.exact_elements_per_head()],
                })
            };
            let error = Expected::new(&cell, &source, cell.scale(), empty).err().expect(format);
            assert!(error.to_string().contains("the stored Keys"), "{format}: {error}");
        }
    }

    #[test]
    fn the_narrowest_formats_pass_for_filled() {
        for format in ["k2v2", "qjl1/uniform1", "mse1/lloyd1"] {
            let error = CpuFixture::new(&decode(format)).unwrap().check().expect(format);
            assert!(error.is_some_and(|error| error < 1e-4), "{format}");
        }
    }
}
