//! A batch's lengths, as people write them.

use serde_with::{DeserializeFromStr, SerializeDisplay};
use std::{fmt, str::FromStr};
use turboquant_runtime::plans::{InvalidInput, Tokens, check_batch};

const TIMES: [char; 3] = ['x', 'X', '×'];
/// The lengths of a batch's sequences, written `32x8K`, or `1x128K+31x1K` if they differ.
#[derive(Clone, Debug, PartialEq, Eq, SerializeDisplay, DeserializeFromStr)]
pub struct Batch {
    lengths: Vec<usize>,
}

impl Batch {
    /// So many sequences of one length.
    ///
    /// # Errors
    /// If either is 0 or far too large.
    pub fn even(sequences: usize, length: usize) -> Result<Self, InvalidInput> {
        Self { lengths: Vec::new() }.with_more(sequences, length)
    }

    fn with_more(mut self, sequences: usize, length: usize) -> Result<Self, InvalidInput> {
        check_batch(sequences, length)?;
        check_batch(self.sequences().saturating_add(sequences), length)?;
        self.lengths.resize(self.sequences() + sequences, length);
        Ok(self)
    }

    /// Tokens in each sequence.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// How many there are.
    pub fn sequences(&self) -> usize {
        self.lengths.len()
    }

    /// Tokens in the longest.
    pub fn longest(&self) -> usize {
        self.lengths.iter().copied().fold(0, usize::max)
    }

    /// Whether they differ.
    pub fn is_ragged(&self) -> bool {
        self.lengths.iter().any(|&length| length != self.lengths[0])
    }
}

impl FromStr for Batch {
    type Err = InvalidInput;

    fn from_str(text: &str) -> Result<Self, InvalidInput> {
        text.split('+').try_fold(Self { lengths: Vec::new() }, |batch, run| {
            let sizes = run.split_once(TIMES).and_then(|(count, length)| {
                Some((count.trim().parse().ok()?, length.parse().ok()?))
            });
            let (count, Tokens(length)) = sizes.ok_or_else(|| {
                InvalidInput::because(format_args!(
                    "expected a batch such as 32x8K or 1x128K+31x1K, got `{text}`"
                ))
            })?;
            batch.with_more(count, length)
        })
    }
}

impl fmt::Display for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |run: &[usize]| format!("{}x{}", run.len(), Tokens(run[0]));
        f.pad(&self.lengths.chunk_by(usize::eq).map(describe).collect::<Vec<_>>().join("+"))
    }
}
