//! A mean with its standard error.

use serde::Serialize;

/// A measured mean.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Estimate {
    /// The mean.
    pub mean: f64,
    /// Its standard error; `None` from a single sample.
    pub error: Option<f64>,
}

impl Estimate {
    /// Of independent samples.
    pub fn of(samples: &[f64]) -> Self {
        Self::of_runs(samples, 1)
    }

    /// Of samples that are alike in runs, as neighbouring tokens are. Each run counts as one.
    pub(super) fn of_runs(samples: &[f64], run: usize) -> Self {
        let (count, runs) = (samples.len() as f64, samples.len().div_ceil(run) as f64);
        let mean = samples.iter().sum::<f64>() / count;
        let excess = |run: &[f64]| run.iter().map(|sample| sample - mean).sum::<f64>().powi(2);
        let squares: f64 = samples.chunks(run).map(excess).sum();
        Self { mean, error: (runs > 1.0).then(|| (squares * runs / (runs - 1.0)).sqrt() / count) }
    }

    /// The perplexity of these log-probabilities.
    pub fn perplexity(self) -> Self {
        let mean = (-self.mean).exp();
        Self { mean, error: self.error.map(|error| error * mean) }
    }
}

#[cfg(test)]
mod tests {
    use super::Estimate;

    #[test]
    fn repeating_samples_within_a_run_does_not_shrink_the_error() {
        let expected = Estimate { mean: 2.0, error: Some(1.0) };
        assert_eq!(Estimate::of(&[1.0, 3.0]), expected);
        assert_eq!(Estimate::of_runs(&[1.0, 1.0, 1.0, 3.0, 3.0, 3.0], 3), expected);
        assert_eq!(Estimate::of(&[1.0]).error, None);
    }
}
