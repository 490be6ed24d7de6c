//! Skipping values that have next to no weight.

/// Lets attention skip the values of a tile whose softmax weights are all under a threshold.
///
/// The skipped tokens still count in the softmax's total. So with `n` tokens a row loses less than
/// `n × threshold` of its weight, and its output moves by less than that times the longest value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SparseValues {
    threshold: f32,
}

/// A threshold that is not a weight.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("expected a threshold above 0 and below 1, got {given}")]
pub struct ThresholdError {
    given: f32,
}

impl SparseValues {
    /// One with another threshold than the default.
    ///
    /// # Errors
    /// If `threshold` is not between 0 and 1.
    pub fn new(threshold: f32) -> Result<Self, ThresholdError> {
        if threshold > 0.0 && threshold < 1.0 {
            Ok(Self { threshold })
        } else {
            Err(ThresholdError { given: threshold })
        }
    }

    /// The weight under which a value may be skipped.
    pub const fn threshold(self) -> f32 {
        self.threshold
    }
}

impl Default for SparseValues {
    /// A threshold of 1e-6.
    fn default() -> Self {
        Self { threshold: 1e-6 }
    }
}
